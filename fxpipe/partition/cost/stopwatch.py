"""Times one node's three passes on temporary tensors, as a stage would run them.

The model is never touched, so it may be on the meta device, or too large for this one.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from fxpipe import ops
from fxpipe._torch import patches
from fxpipe._torch.rng import StepSeed, reseeded
from fxpipe.ir.graph import TensorMeta, concrete_arguments, info, op_of, run_node, value
from fxpipe.ir.pytree import flatten
from fxpipe.ir.sizes import SizePoint, depends_on_data, evaluate
from fxpipe.ops.substitution import substitute
from fxpipe.passes.layer_weights import embedding_weight, layer_weight

_LONG = 0.1  # seconds; a CPU's first run is not much slower than later ones, once they last this
_ENOUGH = 0.02  # seconds of runs after the first
_MOST_RUNS = 5
_READS_SIZES = ("grouped_mm", "repeat_interleave")  # from integers, which cannot be made up


def can_time(node: Node) -> bool:
    """Whether the call is plain arithmetic, which is harmless to run on made-up values."""
    op = op_of(node)
    if op.steps is None or op.effects or embedding_weight(node):
        return False
    # The user's own code, such as an autograd.Function, might do anything.
    owner = getattr(node.target, "function", node.target)
    owner = getattr(owner, "__objclass__", owner)
    library = (getattr(owner, "__module__", None) or "torch").partition(".")[0]
    metas = [*map(value, info(node).operands), *op.outputs]
    return (
        library in ("torch", "fxpipe", "_operator")
        and all(step.op.namespace == "aten" and step.name not in _READS_SIZES for step in op.steps)
        and not any(depends_on_data(meta.shape) for meta in metas)
    )


@contextmanager
def stopwatch(
    device: torch.device, threads: int
) -> Iterator[Callable[[Node, SizePoint], np.ndarray]]:
    """Yields a function that gives the seconds of a node's three passes.

    It runs in a thread like a rank's, where none of the caller's modes and hooks apply.
    """
    bench = _Bench(device, threads)
    cores = torch.get_num_threads()

    def seconds(node: Node, point: SizePoint) -> np.ndarray:
        return worker.submit(bench.time, node, point).result()

    try:
        with ThreadPoolExecutor(1, "fxpipe-profile", bench.set_up_thread) as worker:
            yield seconds
    finally:
        patches.set_thread_count(cores)  # A thread's setting is also the default for new threads.


class _Bench:
    """Times calls on one device. Its methods run in the profiling thread."""

    def __init__(self, device: torch.device, threads: int) -> None:
        self.device = device
        self.threads = threads

    def set_up_thread(self) -> None:
        torch.get_num_threads()  # lets torch initialise this thread before its count is set
        patches.set_thread_count(self.threads)
        torch.autograd.set_multithreading_enabled(False)
        if self.device.type != "cpu":
            torch.accelerator.set_device_index(self.device)

    def time(self, node: Node, point: SizePoint) -> np.ndarray:
        """The least time of each pass over a few runs, after one to warm up if it is short."""
        call = _Call(node, point, self.device, lambda meta: self._tensor(meta, point))
        timed = partial(self._timed, cold=layer_weight(node) is not None)
        with reseeded(self.device, 0) if op_of(node).random else nullcontext():
            runs = [call.passes(self._timed)]
            if self.device.type != "cpu" or runs[0].sum() < _LONG:
                runs = [call.passes(timed)]
                while len(runs) < _MOST_RUNS and np.sum(runs) < _ENOUGH:
                    runs.append(call.passes(timed))
        return np.min(runs, axis=0)  # whatever disturbs a run makes it longer

    def _timed(self, work: Callable[[], None], cold: bool = False) -> float:
        """The seconds that `work` takes. With `cold`, a CPU's caches are flushed first."""
        if self.device.type == "cpu":
            if cold:  # In a stage, other layers push a weight out of the cache between its uses.
                self._large_buffer.sum()
            # One thread's own clock is not disturbed by whatever else the machine is doing.
            clock = time.thread_time if self.threads == 1 else time.perf_counter
            began = clock()
            work()
            return clock() - began
        # Queued behind this, the kernels run back to back, so Python's time does not show.
        for _ in range(16):
            self._large_buffer.add_(1)
        start, end = (torch.Event(self.device, enable_timing=True) for _ in range(2))
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000

    @cached_property
    def _large_buffer(self) -> Tensor:
        return torch.zeros(2**24, device=self.device)

    @cached_property
    def _random_values(self) -> Tensor:
        """Valid for a logarithm or a probability. Repeating them is quicker than drawing more."""
        values = torch.empty(2**14).uniform_(0.1, 0.9, generator=torch.Generator().manual_seed(0))
        return values.to(self.device)

    def _tensor(self, meta: TensorMeta, point: SizePoint) -> Tensor:
        """A made-up tensor. Integers are zero, which is a valid index, and masks hide nothing."""
        shape, stride = ([evaluate(d, point) for d in dims] for dims in (meta.shape, meta.stride))
        extent = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, stride, strict=True))
        memory = self._random_values.to(meta.dtype).repeat(extent // len(self._random_values) + 1)
        return memory.as_strided(shape, stride)


class _Call:
    """A node with its made-up tensors."""

    def __init__(
        self,
        node: Node,
        point: SizePoint,
        device: torch.device,
        make: Callable[[TensorMeta], Tensor],
    ) -> None:
        self.node = node
        self.point = point
        self.device = device
        self.layer = substitute(node, device)
        self.context = ops.StageContext(StepSeed(), device, defers_weight_grads=True)
        self.operands = {
            operand: make(meta).requires_grad_(meta.requires_grad)
            for operand in info(node).operands
            if (meta := value(operand))
        }
        # A weight's gradient is added to the sum so far, and autocast copies it once per step.
        for operand, tensor in self.operands.items():
            if operand.op == "get_attr" and tensor.requires_grad:
                tensor.grad = torch.zeros_like(tensor)
        if weight := layer_weight(node):
            tensor, dtype = self.operands[weight], value(node).dtype
            self.context.casts[tensor, dtype] = tensor.detach().to(dtype)

    def passes(self, timed: Callable[[Callable[[], None]], float]) -> np.ndarray:
        """Runs the forward, input-gradient and weight-gradient passes once, each under `timed`."""
        written = [info(self.node).operands[index] for index in op_of(self.node).writes]
        tensors = self.operands | {operand: self.operands[operand].clone() for operand in written}
        args, kwargs = concrete_arguments(
            (self.node.args, dict(self.node.kwargs)), tensors.__getitem__, self.point, self.device
        )
        call = self.layer and partial(self.layer.layer, *self.layer.first)
        results: list[Any] = [tensors[operand] for operand in written]
        deferred: list[ops.DeferredWeightGrad] = []
        with ops.use_context(replace(self.context, deferred_grads=deferred)):
            forward = timed(
                lambda: results.append(run_node(self.node, args, kwargs, self.device, call))
            )
            outputs = (t for t in flatten(results)[0] if isinstance(t, Tensor) and t.requires_grad)
            roots = {output: torch.ones_like(output) for output in outputs}
            backward = partial(torch.autograd.backward, [*roots], [*roots.values()])
            inputs = timed(backward) if roots else 0.0
        weights = timed(lambda: ops.compute_weight_grads(deferred)) if deferred else 0.0
        for operand, tensor in self.operands.items():
            if operand.op != "get_attr":
                tensor.grad = None
        return np.array([forward, inputs, weights])
