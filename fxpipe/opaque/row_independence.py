"""Whether a call keeps the rows of the batch independent, where no axis rule can tell.

The evidence comes from taint tracking of its ATen operations. Comparing a run on all rows with runs
on parts of them can only refute that. Code that cannot be tracked has nothing but that comparison,
so for such code it is also made on the real batch, at its real size.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.graph import Untraceable, info, is_probed, is_random_node
from fxpipe.ir.layouts import BatchLayout, BatchShard, BatchSize, unflatten_rows
from fxpipe.opaque.declared.traced import declared_independence
from fxpipe.opaque.probe import Prober, ProbeRun, probe_sizes
from fxpipe.opaque.row_experiment import RowExperiment, finite_norm, is_close
from fxpipe.opaque.taint.dependence import RowDependence, find_dependence

_MIN_ROWS = 4
# (scale, shift) of the first row's activations, then of the others'. A statistic of the batch comes
# out very differently for the first row alone, and similar rows crowd into one expert.
_Contrast = tuple[tuple[float, float], tuple[float, float]]
_PLAIN: _Contrast = (1, 0), (1, 0)
_CROWDED: _Contrast = (0.01, -2), (0.01, 5)
_CONTRASTS = [_PLAIN, ((1, 3), (4, -6)), _CROWDED, ((0.02, 0), (0.05, 0)), ((0.1, 0.5), (30, 0))]


def independent_outputs(
    node: Node,
    operands: Sequence[BatchLayout],
    outputs: Sequence[BatchLayout],
    batch: BatchSize,
    prober: Prober,
) -> RowDependence | None:
    """For each output, whether it and its gradients are the same when computed in micro-batches.

    None if the call as a whole needs every row.
    """
    op = info(node).op
    assert op
    layouts = dict(zip(info(node).operands, operands, strict=True))
    if (declared := declared_independence(node, layouts, outputs)) is not None:
        return RowDependence([True] * len(outputs)) if declared else None
    if op.outputs and all(0 in meta.shape for meta in op.outputs):
        return None  # there is nothing to compare, as when a call only saves its inputs
    sizes, name = batch.sizes, batch.symbol.name
    small = probe_sizes(info(node).operands, sizes.independent, sizes.hints)
    rows = max(small.get(name, sizes.hints[name]), _MIN_ROWS)
    size_choices = {**small, name: rows}, {name: min(rows, 2 * _MIN_ROWS)}
    if op.needs_accelerator:
        devices = [prober.device]
    elif is_probed(node):
        devices = prober.devices
    else:  # An ATen operation that fails on the CPU was given bad data.
        devices = prober.devices[:1]
    for device, changes in product(devices, size_choices):
        point = sizes.vary(sizes.hints, changes)
        experiment = RowExperiment(node, layouts, outputs, batch, prober, device, point)
        try:
            with prober.state.sandbox():
                return _examine(experiment)
        except (Exception, Untraceable):
            continue
    return None


def _examine(experiment: RowExperiment) -> RowDependence | None:
    """Tracks taints, and then tries to refute their verdict by comparisons."""
    found = find_dependence(experiment, experiment.sample(0))
    if found is None:
        return None
    has_evidence = not found.independent  # results that are all NaN agree, but show nothing
    for comparison, with_gradients in _comparisons(experiment, at_real_size=found.untracked):
        found.independent = [
            ok and comparison.output_agrees(index) for index, ok in enumerate(found.independent)
        ]
        has_evidence |= any(output.isfinite().any() for output in comparison.whole.outputs)
        if not comparison.writes_agree() or comparison.shares_random_numbers():
            return None
        if found.independent and not any(found.independent):
            return None
        if with_gradients and not comparison.gradients_agree(found.independent):
            return None
    return found if has_evidence else None


def _comparisons(
    experiment: RowExperiment, at_real_size: bool
) -> Iterator[tuple[_Comparison, bool]]:
    """The comparisons to make, each with whether to compare gradients too."""
    for seed, contrast in enumerate(_CONTRASTS):
        inputs = _contrasted(experiment, experiment.sample(seed), contrast)
        yield _Comparison(experiment, inputs, cut=1), seed == 0
    if at_real_size:
        point, device = experiment.batch.sizes.hints, experiment.prober.device
        real = replace(experiment, point=point, device=device)
        inputs = real.sample(0) | real.true_operands()
        yield _Comparison(real, inputs, cut=real.rows // 2), True
        yield _Comparison(real, _contrasted(real, inputs, _CROWDED), cut=1), False


def _contrasted(
    experiment: RowExperiment, inputs: dict[Node, Tensor], contrast: _Contrast
) -> dict[Node, Tensor]:
    """Scales and shifts, in place, the rows of the inputs that are activations."""
    for node, tensor in inputs.items():
        layout = experiment.operands[node]
        is_activation = tensor.is_floating_point() and not info(node).parameter_free
        if isinstance(layout, BatchShard) and is_activation:
            blocks = unflatten_rows(tensor.data, layout, experiment.point, experiment.rows)
            first_and_others = blocks.tensor_split([1], layout.axis + 1)
            for block, (scale, shift) in zip(first_and_others, contrast, strict=True):
                block.mul_(scale).add_(shift)
    return inputs


class _Comparison:
    """A call on all rows, and on those before and after a cut."""

    def __init__(self, experiment: RowExperiment, inputs: dict[Node, Tensor], cut: int) -> None:
        self.experiment = experiment
        self.inputs = inputs
        self.whole = experiment.run(inputs)
        parts = range(cut), range(cut, experiment.rows)
        self.pieces = {part: experiment.run(inputs, part) for part in parts}

    def output_agrees(self, index: int) -> bool:
        expected, layout = self.whole.outputs[index], self.experiment.outputs[index]
        return all(
            is_close(self.experiment.take(expected, layout, part), piece.outputs[index])
            for part, piece in self.pieces.items()
        )

    def writes_agree(self) -> bool:
        """Whether the inputs that it changes in place end up the same."""
        return all(
            is_close(
                self.experiment.take(written, self.experiment.operands[node], part),
                piece.input_writes.get(node, piece.inputs[node]),
            )
            for node, written in self.whole.input_writes.items()
            for part, piece in self.pieces.items()
        )

    def shares_random_numbers(self) -> bool:
        """Whether rows share a draw, which each micro-batch would make anew. For a traced call the
        batch analysis deals with that."""
        in_parts = sum(piece.random_numbers for piece in self.pieces.values())
        return is_probed(self.experiment.node) and in_parts > self.whole.random_numbers

    def gradients_agree(self, independent: list[bool]) -> bool:
        """A custom backward pass, or a hook on it, can mix rows that the forward pass did not."""
        experiment, whole = self.experiment, self.whole
        sources = list(experiment.differentiated(self.inputs))
        chosen = [i for i, out in enumerate(whole.outputs) if independent[i] and out.requires_grad]
        if not sources or not chosen:
            return True

        def gradients(runs: Sequence[ProbeRun], grad_outputs: list[Tensor]) -> ProbeRun:
            outputs = [run.outputs[index] for index in chosen for run in runs]
            pairs = [p for p in zip(outputs, grad_outputs, strict=True) if p[0].requires_grad]
            roots, grads = map(list, zip(*pairs, strict=True))
            backward = partial(torch.autograd.grad, roots, sources, grads, materialize_grads=True)
            is_random = is_random_node(experiment.node)
            return experiment.prober.run_closure(backward, whole.device, constant_rng=is_random)

        for_whole, for_pieces = self._random_grad_outputs(chosen)
        expected = gradients([whole], for_whole)
        found = gradients([*self.pieces.values()], for_pieces)
        floor = 0.01 * max(map(finite_norm, expected.outputs))  # a tiny gradient is all rounding
        if expected.has_effects or expected.state_writes:
            return False
        pairs = zip(expected.outputs, found.outputs, strict=True)
        return all(is_close(*pair, floor) for pair in pairs)

    def _random_grad_outputs(self, chosen: list[int]) -> tuple[list[Tensor], list[Tensor]]:
        """A gradient for each chosen output of the whole, and its shares for the two pieces."""
        generator = torch.Generator().manual_seed(0)
        for_whole, for_pieces = [], []
        for index in chosen:
            output, layout = self.whole.outputs[index], self.experiment.outputs[index]
            grad = torch.randn(output.shape, generator=generator).to(output)
            for_whole.append(grad)
            if isinstance(layout, BatchShard):
                for_pieces += [self.experiment.take(grad, layout, part) for part in self.pieces]
            else:  # it gets a part of its gradient from each micro-batch
                share = torch.randn(output.shape, generator=generator).to(output)
                for_pieces += [share, grad - share]
        return for_whole, for_pieces
