"""Tests whether a call with no rule keeps rows apart, by running it whole and in parts."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate, product
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe.tracer import graph
from fxpipe.tracer.graph import Untraceable, info
from fxpipe.tracer.layouts import Batch, Layout, Rows, take_rows, unflatten_rows
from fxpipe.tracer.probe import Prober, Trial, shrunk
from fxpipe.tracer.sizes import Point

_LEAST_ROWS = 4
_MOST_GRADIENTS = 2**26  # elements of stand-ins, whose gradients take their full room
# (scale, shift) of the first row, then of the others. A statistic of the batch comes out very
# differently for the first row alone, and like rows crowd into one expert.
_CONTRASTS = [
    ((1, 0), (1, 0)),
    ((1, 3), (4, -6)),
    ((0.01, -2), (0.01, 5)),
    ((0.02, 0), (0.05, 0)),
    ((0.1, 0.5), (30, 0)),
]


def independent_outputs(
    node: Node, operands: Sequence[Layout], outputs: Sequence[Layout], batch: Batch, prober: Prober
) -> list[bool] | None:
    """For each output, whether it and its gradients are the same when computed in parts.

    None if the call as a whole needs every row.
    """
    op = info(node).op
    if op and op.outputs and all(0 in meta.shape for meta in op.outputs):
        return None  # there is nothing to compare, as when a call only saves its inputs
    sizes, name = batch.sizes, batch.symbol.name
    small = shrunk(info(node).operands, sizes.independent, sizes.hints)
    rows = max(small.get(name, sizes.hints[name]), _LEAST_ROWS)
    options = {**small, name: rows}, {name: min(rows, 2 * _LEAST_ROWS)}
    # An ATen operation that fails on the CPU was given bad data.
    devices = prober.devices if graph.is_probed(node) else prober.devices[:1]
    if op and op.needs_accelerator:
        devices = [prober.device]
    for device, changes in product(devices, options):
        try:
            with prober.state.sandbox():
                test = _Test(node, operands, outputs, name, prober, device)
                return test.run(sizes.vary(sizes.hints, changes), sizes.vary)
        except (Exception, Untraceable):
            continue
    return None


class _Test:
    def __init__(
        self,
        node: Node,
        operands: Sequence[Layout],
        outputs: Sequence[Layout],
        symbol: str,
        prober: Prober,
        device: torch.device,
    ) -> None:
        self.device = device
        self.node, self.outputs, self.symbol, self.prober = node, outputs, symbol, prober
        self.operands = dict(zip(info(node).operands, operands, strict=True))
        self.noisy = graph.is_noisy(node)
        self.apart = [True] * len(outputs)

    def run(self, point: Point, vary: Any) -> list[bool] | None:
        rows, compared = point[self.symbol], False
        parts = [(0, 1), (1, rows)]
        for seed, contrast in enumerate(_CONTRASTS):
            inputs = {
                n: self._sample(n, point, 100 * seed + i, contrast)
                for i, n in enumerate(self.operands)
            }
            whole = self._call(inputs, point)
            pieces = [
                self._call(
                    {
                        n: take_rows(t, self.operands[n], point, rows, *part)
                        for n, t in inputs.items()
                    },
                    vary(point, {self.symbol: part[1] - part[0]}),
                )
                for part in parts
            ]
            if whole.reads - {torch.bool} or (whole.reads and self._branch_matters(inputs, whole)):
                return None
            if not self._writes_agree(whole, pieces, parts):
                return None
            # Noise that rows share is drawn again for each part. In a traced call, that is seen to.
            if graph.is_probed(self.node) and sum(p.draws for p in pieces) > whole.draws:
                return None
            for index, layout in enumerate(self.outputs):
                expected = whole.outputs[index]
                compared |= bool(expected.isfinite().any())
                for part, piece in zip(parts, pieces, strict=True):
                    mine = take_rows(expected, layout, point, rows, *part)
                    self.apart[index] &= _close(mine, piece.outputs[index])
            agree = seed > 0 or self._gradients_agree(inputs, whole, pieces, parts)
            if not agree or (self.apart and not any(self.apart)):
                return None
        return [ok and compared for ok in self.apart]

    def _writes_agree(self, whole: Trial, pieces: list[Trial], parts: Any) -> bool:
        point, rows = whole.point, whole.point[self.symbol]
        return all(
            _close(
                take_rows(written, self.operands[node], point, rows, *part),
                piece.writes.get(node, piece.inputs[node]),
            )
            for node, written in whole.writes.items()
            for part, piece in zip(parts, pieces, strict=True)
        )

    def _branch_matters(self, inputs: dict[Node, Tensor], usual: Trial) -> bool:
        """A branch on the batch is harmless if the other way only raises, or changes nothing."""
        try:
            other = self._call(inputs, usual.point, contrary=True)
        except Exception:
            return False
        return len(other.outputs) != len(usual.outputs) or not all(
            map(_close, usual.outputs, other.outputs)
        )

    def _sample(self, node: Node, point: Point, seed: int, contrast: Any) -> Tensor:
        tensor, layout = self.prober.sample(node, point, seed, self.device), self.operands[node]
        if isinstance(layout, Rows) and tensor.is_floating_point() and not info(node).free:
            blocks = unflatten_rows(tensor.data, layout, point, point[self.symbol])
            for block, (scale, shift) in zip(
                blocks.tensor_split([1], layout.axis + 1), contrast, strict=True
            ):
                block.mul_(scale).add_(shift)
        return tensor

    def _call(self, inputs: dict[Node, Tensor], point: Point, contrary: bool = False) -> Trial:
        node, device = self.node, self.device

        def call(*args: Any, **kwargs: Any) -> Any:
            return graph.run(node, args, kwargs, device)

        with self.prober.state.sandbox():  # or the first run might initialise the module for all
            return self.prober.run(
                call,
                (node.args, node.kwargs),
                Trial(point, inputs, device, contrary),
                quiet=self.noisy,
            )

    def _gradients_agree(
        self, inputs: dict[Node, Tensor], whole: Trial, pieces: list[Trial], parts: Any
    ) -> bool:
        """A custom backward pass, or a hook on it, can mix rows that the forward pass did not."""
        point, rows = whole.point, whole.point[self.symbol]
        trained = [tensor for tensor in inputs.values() if tensor.requires_grad]
        trained.sort(key=Tensor.numel)
        costs = accumulate(t.numel() * (t in self.prober.stand_ins) for t in trained)
        sources = [t for t, cost in zip(trained, costs, strict=True) if cost <= _MOST_GRADIENTS]
        sources += [t for t in trained[len(sources) :] if t not in self.prober.stand_ins]
        chosen = [i for i, out in enumerate(whole.outputs) if self.apart[i] and out.requires_grad]
        if not sources or not chosen:
            return True
        generator, seeds, shares = torch.Generator().manual_seed(0), [], []
        for index in chosen:
            output, layout = whole.outputs[index], self.outputs[index]
            a, b = (torch.randn(output.shape, generator=generator).to(output) for _ in "ab")
            seeds.append(a)
            # A result without rows gets a part of its gradient from each micro-batch.
            divided = [take_rows(a, layout, point, rows, *part) for part in parts]
            shares += divided if isinstance(layout, Rows) else [b, a - b]

        def gradients(trials: Sequence[Trial], seeds: list[Tensor]) -> Trial:
            outputs = [trial.outputs[index] for index in chosen for trial in trials]
            roots = [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad]
            outputs, seeds = map(list, zip(*roots, strict=True))
            backward = partial(torch.autograd.grad, outputs, sources, seeds, materialize_grads=True)
            return self.prober.run(
                backward, ((), {}), Trial(point, {}, self.device), quiet=self.noisy
            )

        expected, found = gradients([whole], seeds), gradients(pieces, shares)
        floor = 0.01 * max(_norm(grad) for grad in expected.outputs)  # a tiny one is all rounding
        pairs = zip(expected.outputs, found.outputs, strict=True)
        return not (expected.effects or expected.changes) and all(
            _close(*pair, floor) for pair in pairs
        )


def _norm(tensor: Tensor) -> float:
    wide = torch.promote_types(tensor.dtype, torch.float32)
    return float(tensor.detach().to_dense().nan_to_num(0, 0, 0).to(wide).norm())


def _close(expected: Tensor, found: Tensor, floor: float = 0) -> bool:
    if expected.shape != found.shape:
        return False
    if not (expected.is_floating_point() or expected.is_complex()):
        return torch.equal(expected, found.to(expected.device))
    tolerance = torch.finfo(expected.dtype).eps ** 0.5
    return _norm(expected - found) <= tolerance * max(_norm(expected), floor)
