"""Slices the losses whose rules need the values of their targets, or of their lengths."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir.axis_rules.axis_map import AxisMap, Labels, Reduction
from fxpipe.lazy.graph import Signature
from fxpipe.lazy.regions import Region, as_array, embed, positions_of, size_of, whole
from fxpipe.lazy.slicing.constants import HostArray
from fxpipe.lazy.slicing.labelled import DenseSlicer, LabelledSlicer
from fxpipe.lazy.slicing.pieces import (
    Run,
    aten_of,
    changing,
    compact,
    filled,
    on_contiguous,
    on_device,
    only,
    pick,
    with_arguments,
)
from fxpipe.lazy.slicing.slicer import Regions, SlicedCall

_NO_REDUCTION, _MEAN, _SUM = range(3)  # the values of ATen's `reduction` argument


class ClassLossSlicer(DenseSlicer):
    """For `cross_entropy_loss` and the `nll_loss` kernels, which also give the targets' weight."""

    def __init__(self, signature: Signature, target: HostArray) -> None:
        given = aten_of(signature).arguments
        self._logits, self._target, self._weight = given["self"], given["target"], given["weight"]
        self._reduction = given["reduction"]
        self._classes = np.broadcast_to(target.array, self._target.shape)
        self._is_scored = self._classes != given["ignore_index"]
        self._axes = axes = tuple(range(len(self._target.shape)))
        labels = {self._logits.id: (0, None, *axes[1:]), self._target.id: axes}
        inputs = tuple(labels.get(index, (None,)) for index in range(len(signature.inputs)))
        outputs = (axes if self._reduction == _NO_REDUCTION else (), ())
        axis_map = AxisMap(inputs, outputs[: len(signature.outputs)], auxiliary_outputs=[1])
        super().__init__(signature, axis_map)
        self._all_counts = self._counts(whole(self._target.shape))

    def slice_nonempty(self, wanted: Regions) -> SlicedCall:
        everything = whole(self._target.shape)
        if self._reduction != _NO_REDUCTION:
            return self._term(everything)
        if any(region is not None for region in wanted[1:]):
            return self.restricted({})
        region = wanted[0] or ()
        if (scored := self._scored_part(region)) is None:
            return filled(self.signature, wanted, 0)
        inputs, _, losses = self.restricted(dict(enumerate(scored)))

        def run(pieces: Sequence[Any], device: torch.device) -> list[Tensor | None]:
            found: Any = losses(pieces, device)[0]
            return [embed(found, scored, region), *(None for _ in wanted[1:])]

        return SlicedCall(inputs, wanted, run)

    def image(self, owned: Regions) -> Regions | None:
        outputs = super().image(owned) if self._reduction == _NO_REDUCTION else None
        return outputs and only(len(outputs), {0: outputs[0]})

    def partial(self, owned: Regions) -> SlicedCall | None:
        if self._reduction == _NO_REDUCTION:
            return None
        if (chosen := self.owned_loops(owned, set(self._axes))) is None:
            return None
        is_empty = not all(map(len, chosen.values()))
        everything = whole(0 if is_empty else length for length in self._target.shape)
        return self._term(tuple(map(chosen.get, self._axes, everything)))

    def _term(self, region: Region) -> SlicedCall:
        """What these targets add to the loss, and to their total weight."""
        signature, is_mean = self.signature, self._reduction == _MEAN
        outputs = ((),) * len(signature.outputs)
        if (scored := self._scored_part(region)) is None:
            is_undefined = is_mean and not self._is_scored.any()
            return filled(signature, outputs, math.nan if is_undefined else 0, 0)
        dtype = signature.outputs[0].dtype
        wide = torch.promote_types(dtype, torch.float32)  # a sum in half precision may overflow
        reduction = _SUM if dtype == wide else _NO_REDUCTION
        losses = on_contiguous(with_arguments(signature, reduction=reduction).run)
        counts = self._counts(scored) if len(outputs) > 1 else None

        def run(pieces: Sequence[Any], device: torch.device) -> list[Tensor]:
            weight = pieces[self._weight.id].to(wide) if self._weight else None
            total: Any = losses(pieces, device)[0]
            total = total if dtype == wide else total.sum(dtype=wide)
            if is_mean:
                total = total / _total_weight(self._all_counts, weight)
            if counts is None:
                return [total.to(dtype)]
            own = torch.zeros((), dtype=wide, device=device) + _total_weight(counts, weight)
            return [total.to(dtype), own.to(dtype)]

        return SlicedCall(self.restricted(dict(enumerate(scored))).inputs, outputs, run)

    def _scored_part(self, region: Region) -> Region | None:
        """The smallest region that has all of this one's targets that are not ignored."""
        if not size_of(region):
            return None
        positions = [as_array(along) for along in region]
        found = np.nonzero(self._is_scored[np.ix_(*positions)])
        if not len(found[0]):
            return None
        return tuple(positions_of(along[at]) for along, at in zip(positions, found, strict=True))

    def _counts(self, region: Region) -> tuple[np.ndarray, np.ndarray]:
        """The classes of the scored targets in a region, and how often each occurs."""
        index = np.ix_(*map(as_array, region))
        return np.unique(self._classes[index][self._is_scored[index]], return_counts=True)


class CtcLossSlicer(LabelledSlicer):
    """For `ctc_loss`, whose targets may be joined in one vector, and whose lengths may be lists."""

    def __init__(self, signature: Signature, target_lengths: HostArray) -> None:
        self._given = given = aten_of(signature).arguments
        self._lengths = np.broadcast_to(target_lengths.array, given["log_probs"].shape[1:2])
        labels: dict[int, Labels] = {
            given["log_probs"].id: (None, "row", None),
            given["targets"].id: ("row", None)[-len(given["targets"].shape) :],
        }
        inputs = tuple(labels.get(index, ("row",)) for index in range(len(signature.inputs)))
        if given["reduction"] == _NO_REDUCTION:
            axis_map = AxisMap(inputs, (("row",),))
        else:
            reduction = Reduction.MEAN if given["reduction"] == _MEAN else Reduction.SUM
            axis_map = AxisMap(inputs, ((),), {"row": reduction})
        super().__init__(signature, axis_map)

    def run_for(self, inputs: Sequence[Region], outputs: Sequence[Region]) -> Run:
        given, targets = self._given, self._given["targets"]
        rows = as_array(inputs[given["log_probs"].id][1])
        lists = {
            name: [given[name][row] for row in rows]
            for name in ("input_lengths", "target_lengths")
            if isinstance(given[name], list | tuple)
        }
        losses = with_arguments(self.signature, **lists).run
        if len(targets.shape) == 2:
            return losses
        row_of_target = np.repeat(np.arange(len(self._lengths)), self._lengths)
        own = compact(np.flatnonzero(np.isin(row_of_target, rows)))
        return changing(losses, targets.id, lambda piece: pick(piece, 0, own))


def _total_weight(counts: tuple[np.ndarray, np.ndarray], weight: Tensor | None) -> Tensor | int:
    classes, times = counts
    if weight is None:
        return int(times.sum())
    chosen = weight.detach().index_select(0, on_device(classes, weight.device))
    return (chosen * on_device(times, weight.device)).sum()
