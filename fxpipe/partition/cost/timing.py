"""How long each unit of a program takes: on its device, and in Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch.fx import Node

from fxpipe.ir.graph import info, value
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.partition.cost.memory import ByteTally
from fxpipe.partition.cost.profile import DeviceProfile
from fxpipe.partition.cost.roofline import has_backward, python_seconds, total_bytes
from fxpipe.partition.hardware.devices import Device
from fxpipe.partition.parallelism import Parallelism
from fxpipe.passes.layer_weights import deferrable_weight, embedding_weight
from fxpipe.passes.tensor_parallel.collectives import Redistribute, TensorCollective


class TimeModel:
    def __init__(
        self, program: Program, unit_of: Mapping[Node, int], parallelism: Parallelism
    ) -> None:
        self._program, self._units, self._parallelism = program, len(program.units), parallelism
        # The first call of its kind stands for each, so repeated blocks are priced once.
        first: dict[object, Node] = {}
        nodes = (*program.prologue, *program.body, *program.tail)
        like = {node: first.setdefault(_kind(node), node) for node in nodes if info(node).op}
        self._calls = Counter(like.values())
        self._outside = Counter(kind for node, kind in like.items() if node not in unit_of)
        kinds: dict[Node, int] = {}
        rows = [(unit_of[n], kinds.setdefault(like[n], len(kinds))) for n in unit_of if n in like]
        self._unit, self._kind = np.array(rows, int).reshape(-1, 2).T
        self._kinds = list(kinds)
        # With few tokens a layer still reads all of its weight.
        self._shares = np.array([0.1 + 0.9 * program.share(n) for n in unit_of if n in like])
        # Autograd adds up a value's gradients, one from each reader after the first.
        sums = (
            (unit_of[reader], meta)
            for node in unit_of
            if (meta := info(node).value) and meta.requires_grad
            for reader in [user for user in node.users if user in unit_of][:-1]
        )
        self._summed = ByteTally(sums, self._units)
        self.python = self._by_unit(python_seconds)

    def measure(
        self, profile: DeviceProfile, batch: SizePoint, samples: Sequence[SizePoint]
    ) -> None:
        alone = {n: count for n, count in self._calls.items() if not _needs_peers(n)}
        profile.learn(alone, batch, samples)

    def seconds(self, profile: DeviceProfile, point: SizePoint) -> np.ndarray:
        """[unit, pass], for one micro-batch."""
        busy = self._by_unit(partial(profile.seconds, point=point), self._shares[:, None])
        if self._parallelism.tensor > 1:
            ring = self._parallelism.tensor_ring(profile.device)
            busy += self._by_unit(partial(_exchanging, point=point, cost=ring.seconds))
        busy[:, 1] += 3 * self._summed.nbytes(point) / profile.device.bandwidth
        if not profile.device.asynchronous:
            return busy + self.python
        # Python runs ahead of an accelerator, and shows only by as much as it is the slower.
        python = np.maximum(self.python.sum(axis=0), 1e-12)
        return busy + self.python * np.maximum(1 - busy.sum(axis=0) / python, 0)

    def exchanged_bytes(self, device: Device, point: SizePoint) -> np.ndarray:
        """[unit, (forward, backward)], for one micro-batch."""
        ring = self._parallelism.tensor_ring(device)
        return self._by_unit(partial(_exchanging, point=point, cost=ring.sent))[:, :2]

    def serial_seconds(self, profile: DeviceProfile, batch: SizePoint) -> float:
        """The prologue, the joining of results and the tail, during which no stage runs."""
        calls = (
            count * (profile.seconds(kind, batch) + python_seconds(kind)).sum()
            for kind, count in self._outside.items()
        )
        joined = total_bytes(map(value, self._program.joined), batch)
        return float(sum(calls) + 2 * joined / profile.device.bandwidth)

    def _by_unit(self, passes: Callable[[Node], np.ndarray], shares: Any = 1) -> np.ndarray:
        table = np.reshape([passes(kind) for kind in self._kinds], (-1, 3))
        table[:, 1] += table[:, 0] * [_runs_again(kind) for kind in self._kinds]
        total = np.zeros((self._units, 3))
        np.add.at(total, self._unit, table[self._kind] * shares)
        return total


def _needs_peers(node: Node) -> bool:
    return isinstance(node.target, TensorCollective)


def _exchanging(node: Node, point: SizePoint, cost: Callable[[float], float]) -> np.ndarray:
    """What a call's collectives cost in each pass. Nothing overlaps them."""
    if not isinstance(node.target, Redistribute):
        return np.zeros(3)
    forward, backward = node.target.rounds()
    whole = max(meta.nbytes(point) for meta in (value(node), value(info(node).operands[0])))
    return cost(whole) * np.array([forward, backward * has_backward(node), 0.0])


def _kind(node: Node) -> object:
    about, layer = info(node), deferrable_weight(node) or embedding_weight(node)
    return about.op, about.context[:2], _runs_again(node), layer is None


def _runs_again(node: Node) -> bool:
    """Whether the model's own checkpointing repeats this call in the backward pass."""
    return info(node).context.checkpoint is not None and has_backward(node)
