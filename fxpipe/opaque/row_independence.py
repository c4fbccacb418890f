"""Whether a call keeps rows apart, where its shapes do not tell: an opaque module, for one.

The evidence is in its ATen operations, which are watched as it runs. Running it whole and in parts
can only refute that. Code that cannot be watched has nothing but that comparison, so it is made on
the real batch, at its real size.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe.ir import graph
from fxpipe.ir.graph import Untraceable, info
from fxpipe.ir.layouts import BatchLayout, BatchShard, BatchSize, unflatten_rows
from fxpipe.opaque.probe import Prober, ProbeRun, probe_sizes
from fxpipe.opaque.row_experiment import RowExperiment, finite_norm, is_close
from fxpipe.opaque.taint.dependence import RowDependence, find_dependence

_LEAST_ROWS = 4
# (scale, shift) of the first row, then of the others. A statistic of the batch comes out very
# differently for the first row alone, and like rows crowd into one expert.
_PLAIN, _CROWDED = ((1, 0), (1, 0)), ((0.01, -2), (0.01, 5))
_CONTRASTS = [_PLAIN, ((1, 3), (4, -6)), _CROWDED, ((0.02, 0), (0.05, 0)), ((0.1, 0.5), (30, 0))]


def independent_outputs(
    node: Node,
    operands: Sequence[BatchLayout],
    outputs: Sequence[BatchLayout],
    batch: BatchSize,
    prober: Prober,
) -> RowDependence | None:
    """For each output, whether it and its gradients are the same when computed in parts.

    None if the call as a whole needs every row.
    """
    op = info(node).op
    assert op
    layouts = dict(zip(info(node).operands, operands, strict=True))
    if op.outputs and all(0 in meta.shape for meta in op.outputs):
        return None  # there is nothing to compare, as when a call only saves its inputs
    sizes, name = batch.sizes, batch.symbol.name
    small = probe_sizes(info(node).operands, sizes.independent, sizes.hints)
    rows = max(small.get(name, sizes.hints[name]), _LEAST_ROWS)
    options = {**small, name: rows}, {name: min(rows, 2 * _LEAST_ROWS)}
    # An ATen operation that fails on the CPU was given bad data.
    devices = prober.devices if graph.is_probed(node) else prober.devices[:1]
    for device, changes in product([prober.device] if op.needs_accelerator else devices, options):
        point = sizes.vary(sizes.hints, changes)
        experiment = RowExperiment(node, layouts, outputs, batch, prober, device, point)
        try:
            with prober.state.sandbox():
                return _examine(experiment)
        except (Exception, Untraceable):
            continue
    return None


def _examine(experiment: RowExperiment) -> RowDependence | None:
    found = find_dependence(experiment, experiment.sample(0))
    if found is None:
        return None
    has_numbers = not found.apart
    for comparison, with_gradients in _comparisons(experiment, found.unseen):
        found.apart = [ok and comparison.output_agrees(i) for i, ok in enumerate(found.apart)]
        has_numbers |= any(output.isfinite().any() for output in comparison.whole.outputs)
        if not comparison.writes_agree() or comparison.shares_noise():
            return None
        if found.apart and not any(found.apart):
            return None
        if with_gradients and not comparison.gradients_agree(found.apart):
            return None
    return found if has_numbers else None


def _comparisons(
    experiment: RowExperiment, at_real_size: bool
) -> Iterator[tuple[_Comparison, bool]]:
    """Each with whether to compare gradients too."""
    for seed, contrast in enumerate(_CONTRASTS):
        inputs = _contrasted(experiment, experiment.sample(seed), contrast)
        yield _Comparison(experiment, inputs, 1), seed == 0
    if at_real_size:
        real = replace(
            experiment, point=experiment.batch.sizes.hints, device=experiment.prober.device
        )
        inputs = real.sample(0) | real.true_operands()
        yield _Comparison(real, inputs, real.rows // 2), True
        yield _Comparison(real, _contrasted(real, inputs, _CROWDED), 1), False


def _contrasted(
    experiment: RowExperiment, inputs: dict[Node, Tensor], contrast: Any
) -> dict[Node, Tensor]:
    for node, tensor in inputs.items():
        layout = experiment.operands[node]
        if (
            isinstance(layout, BatchShard)
            and tensor.is_floating_point()
            and not info(node).parameter_free
        ):
            blocks = unflatten_rows(tensor.data, layout, experiment.point, experiment.rows)
            first_and_others = blocks.tensor_split([1], layout.axis + 1)
            for block, (scale, shift) in zip(first_and_others, contrast, strict=True):
                block.mul_(scale).add_(shift)
    return inputs


class _Comparison:
    """A call on all rows, and on those before and after a cut."""

    def __init__(self, experiment: RowExperiment, inputs: dict[Node, Tensor], cut: int) -> None:
        self.experiment, self.inputs = experiment, inputs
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
        return all(
            is_close(
                self.experiment.take(written, self.experiment.operands[node], part),
                piece.writes.get(node, piece.inputs[node]),
            )
            for node, written in self.whole.writes.items()
            for part, piece in self.pieces.items()
        )

    def shares_noise(self) -> bool:
        """Such noise is drawn again for each part. In a traced call, that is seen to."""
        draws = sum(piece.draws for piece in self.pieces.values())
        return graph.is_probed(self.experiment.node) and draws > self.whole.draws

    def gradients_agree(self, apart: list[bool]) -> bool:
        """A custom backward pass, or a hook on it, can mix rows that the forward pass did not."""
        experiment, whole = self.experiment, self.whole
        sources = list(experiment.differentiated(self.inputs))
        chosen = [i for i, output in enumerate(whole.outputs) if apart[i] and output.requires_grad]
        if not sources or not chosen:
            return True
        generator, seeds, shares = torch.Generator().manual_seed(0), [], []
        for index in chosen:
            output, layout = whole.outputs[index], experiment.outputs[index]
            seeds.append(seed := torch.randn(output.shape, generator=generator).to(output))
            if isinstance(layout, BatchShard):
                shares += [experiment.take(seed, layout, part) for part in self.pieces]
            else:  # it gets a part of its gradient from each micro-batch
                share = torch.randn(output.shape, generator=generator).to(output)
                shares += [share, seed - share]

        def gradients(trials: Sequence[ProbeRun], seeds: list[Tensor]) -> ProbeRun:
            outputs = [trial.outputs[index] for index in chosen for trial in trials]
            roots = [pair for pair in zip(outputs, seeds, strict=True) if pair[0].requires_grad]
            outputs, seeds = map(list, zip(*roots, strict=True))
            backward = partial(torch.autograd.grad, outputs, sources, seeds, materialize_grads=True)
            trial, quiet = (
                ProbeRun(whole.point, {}, whole.device),
                graph.is_random_node(experiment.node),
            )
            return experiment.prober.run(backward, ((), {}), trial, quiet)

        expected, found = gradients([whole], seeds), gradients([*self.pieces.values()], shares)
        floor = 0.01 * max(map(finite_norm, expected.outputs))  # a tiny one is all rounding
        pairs = zip(expected.outputs, found.outputs, strict=True)
        has_effects = expected.effects or expected.changes
        return not has_effects and all(is_close(*pair, floor) for pair in pairs)
