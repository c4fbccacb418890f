"""Runs one node of the graph alone on real tensors, to learn how it treats their rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe._torch.remote_parameters import has_values
from fxpipe.ir.graph import concrete_arguments, info, is_random_node, reachable, run_node, value
from fxpipe.ir.layouts import BatchLayout, BatchSize, take_rows
from fxpipe.ir.sizes import SizePoint
from fxpipe.opaque.probe import Prober, ProbeRun

_MAX_GRADIENT_ELEMENTS = 2**26  # of periodic weights, whose gradients take their full memory
_MAX_UPSTREAM_BYTES = 2**30  # of weights and activations, to compute a call's true operands

# Is given a run's operands, and a function that makes the call on them.
CallWrapper = Callable[[dict[Node, Tensor], Callable[[], Any]], Any]


@dataclass(frozen=True)
class RowExperiment:
    """A node, the layouts that its operands and outputs are supposed to have, and where and at
    which sizes to run it."""

    node: Node
    operands: dict[Node, BatchLayout]
    outputs: Sequence[BatchLayout]
    batch: BatchSize
    prober: Prober
    device: torch.device
    point: SizePoint

    @property
    def rows(self) -> int:
        return self.point[self.batch.symbol.name]

    def sample(self, seed: int) -> dict[Node, Tensor]:
        return {
            node: self.prober.sample(node, self.point, 100 * seed + i, self.device)
            for i, node in enumerate(self.operands)
        }

    def true_operands(self) -> dict[Node, Tensor]:
        """The activations that the traced batch gives; none unless the weights that they need are
        in this process, and small enough."""
        point, device = self.point, self.device

        def is_known(node: Node) -> bool:
            return info(node).parameter_free or node.op == "get_attr"

        wanted = [node for node in self.operands if not is_known(node)]
        nodes = sorted(
            reachable(wanted, lambda node: () if is_known(node) else node.all_input_nodes)
        )
        if any(node.op == "placeholder" and not is_known(node) for node in nodes):
            return {}  # of a lazy call, whose activations have yet to be computed
        if sum(value(n).nbytes(point) for n in nodes if info(n).value) > _MAX_UPSTREAM_BYTES:
            return {}
        known: Any = {node: self.prober.real(node) for node in filter(is_known, nodes)}
        if not all(isinstance(tensor, Tensor) and has_values(tensor) for tensor in known.values()):
            return {}
        known = {node: tensor.detach().to(device) for node, tensor in known.items()}

        def compute() -> list[Tensor]:
            for node in nodes:
                if node not in known:
                    arguments = node.args, node.kwargs
                    args, kwargs = concrete_arguments(arguments, known.__getitem__, point, device)
                    known[node] = run_node(node, args, kwargs, device)
            return [known[node].detach().clone() for node in wanted]

        with self.prober.state.sandbox():
            found = self.prober.run_closure(compute, device).result
        pairs = zip(wanted, found, strict=True)
        return {node: tensor.requires_grad_(value(node).requires_grad) for node, tensor in pairs}

    def take(self, tensor: Tensor, layout: BatchLayout, part: range) -> Tensor:
        """The rows of a tensor that lie in `part`."""
        return take_rows(tensor, layout, self.point, self.rows, part.start, part.stop)

    def run(
        self,
        inputs: dict[Node, Tensor],
        part: range | None = None,
        wrapper: CallWrapper | None = None,
    ) -> ProbeRun:
        """Runs the node on all rows, or on those in `part`. Random operations are constant."""
        node, point = self.node, self.point
        if part is not None:
            inputs = {n: self.take(t, self.operands[n], part) for n, t in inputs.items()}
            point = self.batch.sizes.vary(point, {self.batch.symbol.name: len(part)})

        def call(args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
            run = partial(run_node, node, args, kwargs, self.device)
            return wrapper(dict(zip(inputs, tensors, strict=True)), run) if wrapper else run()

        arguments: Any = (node.args, node.kwargs, list(inputs)), {}
        with self.prober.state.sandbox():  # or the first run might initialise the module for all
            run = ProbeRun(point, inputs, self.device)
            return self.prober.run(call, arguments, run, constant_rng=is_random_node(node))

    def differentiated(self, inputs: dict[Node, Tensor]) -> set[Tensor]:
        """The inputs whose gradients are checked: all, but for the largest periodic weights."""
        chosen, elements = set(), 0
        for tensor in sorted((t for t in inputs.values() if t.requires_grad), key=Tensor.numel):
            is_periodic = tensor in self.prober.periodic_weights
            if is_periodic:
                elements += tensor.numel()
            if not is_periodic or elements <= _MAX_GRADIENT_ELEMENTS:
                chosen.add(tensor)
        return chosen


def finite_norm(tensor: Tensor) -> float:
    """The norm of a tensor's finite elements."""
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return float(tensor.detach().to_dense().nan_to_num(0, 0, 0).to(wide).norm())


def is_close(expected: Tensor, found: Tensor, floor: float = 0) -> bool:
    """Equal to rounding, with the same NaNs and infinities. A norm counts as at least `floor`."""
    if expected.shape != found.shape:
        return False
    expected, found = expected.detach().to_dense(), found.detach().to_dense().to(expected.device)
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(expected, found)
    odd = ~(expected.isfinite() & found.isfinite())
    if not torch.isclose(expected[odd], found[odd].to(expected.dtype), equal_nan=True).all():
        return False
    tolerance = torch.finfo(expected.dtype).eps ** 0.5
    return finite_norm(expected - found) <= tolerance * max(finite_norm(expected), floor)
