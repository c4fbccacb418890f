"""Runs one call of the graph alone on real tensors, to learn how it treats their rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe._torch.remote_parameters import has_values
from fxpipe.ir import graph
from fxpipe.ir.graph import concrete_arguments, info, reachable, value
from fxpipe.ir.layouts import BatchLayout, BatchSize, take_rows
from fxpipe.ir.sizes import SizePoint
from fxpipe.opaque.probe import Prober, ProbeRun

_MOST_GRADIENTS = 2**26  # elements of stand-ins, whose gradients take their full room
_MOST_UPSTREAM = 2**30  # bytes of weights and activations, to compute a call's true operands


@dataclass(frozen=True)
class RowExperiment:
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
        """The activations that the traced batch gives, if its weights are here and small enough."""
        prober, point, device = self.prober, self.point, self.device
        wanted = [n for n in self.operands if not info(n).parameter_free and n.op != "get_attr"]
        nodes = sorted(
            reachable(wanted, lambda n: () if info(n).parameter_free else n.all_input_nodes)
        )
        if sum(value(n).nbytes(point) for n in nodes if info(n).value) > _MOST_UPSTREAM:
            return {}
        known: Any = {
            n: prober.real(n) for n in nodes if info(n).parameter_free or n.op == "get_attr"
        }
        if not all(isinstance(tensor, Tensor) and has_values(tensor) for tensor in known.values()):
            return {}
        known = {node: tensor.detach().to(device) for node, tensor in known.items()}

        def compute() -> list[Tensor]:
            for node in (node for node in nodes if node not in known):
                args, kwargs = concrete_arguments(
                    (node.args, node.kwargs), known.__getitem__, point, device
                )
                known[node] = graph.run_node(node, args, kwargs, device)
            return [known[node].detach().clone() for node in wanted]

        with prober.state.sandbox():
            found = prober.run(compute, ((), {}), ProbeRun(point, {}, device)).result
        pairs = zip(wanted, found, strict=True)
        return {node: tensor.requires_grad_(value(node).requires_grad) for node, tensor in pairs}

    def take(self, tensor: Tensor, layout: BatchLayout, part: range) -> Tensor:
        return take_rows(tensor, layout, self.point, self.rows, part.start, part.stop)

    def run(
        self,
        inputs: dict[Node, Tensor],
        part: range | None = None,
        around: Callable[[dict[Node, Tensor], Callable[[], Any]], Any] | None = None,
    ) -> ProbeRun:
        """On all rows, or on a `part`. `around` is given the operands and a function to call."""
        node, point = self.node, self.point
        if part is not None:
            inputs = {n: self.take(t, self.operands[n], part) for n, t in inputs.items()}
            point = self.batch.sizes.vary(point, {self.batch.symbol.name: len(part)})

        def call(args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
            run = partial(graph.run_node, node, args, kwargs, self.device)
            return around(dict(zip(inputs, tensors, strict=True)), run) if around else run()

        arguments: Any = (node.args, node.kwargs, list(inputs)), {}
        with self.prober.state.sandbox():  # or the first run might initialise the module for all
            trial = ProbeRun(point, inputs, self.device)
            return self.prober.run(call, arguments, trial, quiet=graph.is_random_node(node))

    def differentiated(self, inputs: dict[Node, Tensor]) -> set[Tensor]:
        """The inputs whose gradients are looked at: all, but for the largest stand-ins."""
        trained = sorted((t for t in inputs.values() if t.requires_grad), key=Tensor.numel)
        costs = [tensor.numel() * (tensor in self.prober.stand_ins) for tensor in trained]
        totals = zip(trained, costs, accumulate(costs), strict=True)
        return {tensor for tensor, cost, total in totals if not cost or total <= _MOST_GRADIENTS}


def finite_norm(tensor: Tensor) -> float:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return float(tensor.detach().to_dense().nan_to_num(0, 0, 0).to(wide).norm())


def is_close(expected: Tensor, found: Tensor, floor: float = 0) -> bool:
    """Equal to rounding, with the same NaNs and infinities."""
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
