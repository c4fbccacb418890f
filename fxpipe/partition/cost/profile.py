"""Measured costs, where the hardware is present: what to time, and what follows for other sizes.

A measurement is kept as a correction, the measured time over the roofline's, and belongs to an
operation whatever its batch size and sequence length. Between the sizes that were timed the
correction is interpolated, and beyond them the roofline whole_device does the scaling.
"""

from __future__ import annotations

import math
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx import Node

from fxpipe import ops
from fxpipe.ir.graph import info, map_leaves, op_of, value
from fxpipe.ir.sizes import SizePoint, SymbolicSize
from fxpipe.partition.cost import measurements
from fxpipe.partition.cost.measurements import Record
from fxpipe.partition.cost.roofline import data_of, estimate, total_bytes
from fxpipe.partition.cost.stopwatch import can_time, stopwatch
from fxpipe.partition.hardware.devices import Cluster, Device
from fxpipe.partition.hardware.local import inspect_device, product_name
from fxpipe.passes.layer_weights import deferrable_weight

# These bounds apply to estimates, never to a clock, so that a request always times the same things.
_SMALL_STEP = 0.03  # seconds on one CPU core; a batch with less work is profiled on no device
_SMALL_CALL = 10  # launch overheads
_SMALL_SHARE = 0.001  # of the batch's work, for all calls of one kind together
_BUDGET = 10.0  # seconds, for one run of everything that is timed
_ROOM = 1 / 16  # of a rank's memory, for one call's tensors; their gradients take as much again


class DeviceProfile:
    """What is known about one device's speed. It serves every trace of one model."""

    def __init__(self, device: Device, cluster: Cluster) -> None:
        self.device = device
        self._cluster = cluster
        self._known: dict[str, list[Record]] = {}  # by signature, in order of size

    @property
    def measured(self) -> bool:
        return any(self._known.values())

    def seconds(self, node: Node, point: SizePoint) -> np.ndarray:
        """The device's time for each pass."""
        seconds = estimate(node, point, self.device)
        if known := self._known and self._known.get(_signature(node)):
            sizes, *corrections = zip(*known, strict=True)
            return seconds * [np.interp(_log_size(node, point), sizes, c) for c in corrections]
        return seconds

    def learn(
        self, calls: Mapping[Node, int], batch: SizePoint, samples: Sequence[SizePoint]
    ) -> None:
        """Times, at each of `samples`, those calls that significant and are not yet known.

        `calls` says how many there are of each kind, and `batch` gives the whole batch's sizes.
        """
        if not self._cluster.present:
            return
        chosen = [
            (node, point)
            for node, point in self._worth_timing(calls, batch, samples)
            if _signature(node) not in self._known
        ]
        if not chosen:
            return
        place = self._timing_device()
        threads = self._cluster.threads(self.device)
        setting = _setting(place, threads)
        # A record serves for sizes near its own, so a slightly longer batch finds it too.
        keys = [f"{setting} | {_signature(n)} | {round(_log_size(n, p))}" for n, p in chosen]
        wanted = dict(zip(keys, chosen, strict=True))
        stored = measurements.load()
        if missing := {key: call for key, call in wanted.items() if key not in stored}:
            measurements.add(dict(_measure(missing, place, threads)))
            stored = measurements.load()
        for key, (node, _) in wanted.items():
            known = self._known.setdefault(_signature(node), [])
            known[:] = sorted([*known, stored[key]])

    def _timing_device(self) -> torch.device:
        """The torch device on which to take the measurements.

        The current accelerator is used for any of its kind, and for any that another process owns:
        a correction from another kind is better than none.
        """
        place = torch.device(self.device.name)
        if place.type == "cpu":
            return place
        current = torch.device(place.type, torch.accelerator.current_device_index())
        if self._cluster.one_process and product_name(current) != product_name(place):
            return place
        return current

    def _worth_timing(
        self, calls: Mapping[Node, int], batch: SizePoint, samples: Sequence[SizePoint]
    ) -> Iterator[tuple[Node, SizePoint]]:
        """The calls to time and their sizes, costliest first, within the bounds above."""
        one_core = inspect_device(torch.device("cpu"), threads=1)
        if sum(_estimated_work(calls, batch, one_core).values()) < _SMALL_STEP:
            return
        work = _estimated_work(calls, batch, self.device)
        least = _SMALL_SHARE * sum(work.values())
        budget = _BUDGET
        room = _ROOM * self.device.available
        significant = [node for node in work if work[node] > least and can_time(node)]
        for point in samples:
            for node in sorted(significant, key=work.__getitem__, reverse=True):
                seconds = estimate(node, point, self.device).sum()
                tensors = (*map(value, info(node).operands), *op_of(node).outputs)
                if seconds < budget and total_bytes(tensors, point) < room:
                    budget -= seconds
                    yield node, point


def _estimated_work(
    calls: Mapping[Node, int], batch: SizePoint, device: Device
) -> dict[Node, float]:
    """The estimated seconds of each kind of call, for those that are more than their overhead."""
    each = {node: estimate(node, batch, device).sum() for node in calls}
    return {n: calls[n] * each[n] for n in calls if each[n] > _SMALL_CALL * device.launch_overhead}


def _measure(
    calls: Mapping[str, tuple[Node, SizePoint]], place: torch.device, threads: int
) -> Iterator[tuple[str, Record]]:
    """Times each call, and yields its key with its corrections to the estimate."""
    whole_device = inspect_device(place, threads)  # A rank may have only a share of this.
    with stopwatch(place, threads) as seconds:
        # A call's sizes are timed together, so that a machine's changing pace favours neither.
        for key, (node, point) in sorted(calls.items()):
            expected = estimate(node, point, whole_device)
            corrections = np.ones(3)
            # A call may refuse made-up values, or find no memory: then its estimate stands.
            with suppress(Exception):
                measured = seconds(node, point)
                if expected[2] and not measured[2]:  # Timed alone, it had no weight to defer.
                    measured[1:] = measured[1] * expected[1:] / expected[1:].sum()
                np.divide(measured, expected, out=corrections, where=expected > 0)
            forward, inputs, weights = np.maximum(corrections, 0.01).round(4).tolist()
            yield key, (round(_log_size(node, point), 4), forward, inputs, weights)


def _log_size(node: Node, point: SizePoint) -> float:
    return math.log2(1 + total_bytes(data_of(node), point))


def _signature(node: Node) -> str:
    """Names a call in any process. Sizes that follow the input's are left out."""

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, Node):
            meta = value(leaf)
            shape = ",".join(str(dim) if isinstance(dim, int) else "n" for dim in meta.shape)
            innermost = [axis for axis, step in enumerate(meta.stride) if step == 1]
            grad = "+" if meta.requires_grad else ""
            return f"{meta.dtype}[{shape}]{innermost[-1:]}{grad}"
        if isinstance(leaf, SymbolicSize):
            return "n"
        return leaf if isinstance(leaf, (int, float, str, torch.dtype)) else type(leaf).__name__

    steps = " ".join(step.name for step in op_of(node).steps or ())
    arguments = map_leaves(describe, (node.args, dict(node.kwargs)))
    context = info(node).context
    modes = context.grad, context.autocast, deferrable_weight(node) is not None
    return f"{steps} {arguments} {modes}".replace("torch.", "").replace("'", "")


def _setting(place: torch.device, threads: int) -> str:
    """The part of a key that names whatever changes a time, other than the call itself."""
    if place.type == "cpu":
        kernels = "plug-in" if ops.cpu_plugin_enabled() else "torch"
        return f"{_processor()}, {threads} threads, {kernels} kernels, torch {torch.__version__}"
    precision = torch.backends.cuda.matmul.fp32_precision
    return f"{product_name(place) or place.type}, {precision}, torch {torch.__version__}"


@cache
def _processor() -> str:
    """The name of this machine's CPU."""
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        name = (
            " ".join(re.findall(r"^(?:model(?: name)?|cpu family)\s*: (.*)", first, re.M)) or name
        )
    return name
