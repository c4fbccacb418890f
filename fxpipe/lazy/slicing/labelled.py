"""Slices the calls that loop over labelled axes, as the table in `ir/axis_rules` describes them."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fxpipe.ir.axis_rules.axis_map import AxisMap, Label, Labels, Reduction
from fxpipe.ir.graph import AtenCall, TensorMeta
from fxpipe.lazy.graph import Signature
from fxpipe.lazy.regions import Positions, Region, shape_of, size_of, union
from fxpipe.lazy.slicing.pieces import (
    PartSlicer,
    Run,
    aten_of,
    filled,
    no_part,
    on_contiguous,
    with_arguments,
)
from fxpipe.lazy.slicing.slicer import Regions, SlicedCall

# A part of a call's loops. A label that is left out is whole, and so is None.
Chosen = dict[Label | None, Positions]


class LabelledSlicer(PartSlicer):
    """Runs the call on pieces of the axes that it loops over, and keeps the other axes whole.

    `axis_map` has the inputs in the order of `signature.inputs`. The labels of the inputs in
    `pinned` stay whole too.
    """

    sets_sizes = False  # whether it can tell the call the length of an axis that no input has

    def __init__(self, signature: Signature, axis_map: AxisMap, pinned: Iterable[int] = ()) -> None:
        super().__init__(signature)
        lengths: dict[Label | None, set[int]] = defaultdict(set)
        tensors = (*signature.inputs, *signature.outputs)
        for meta, labels in zip(tensors, (*axis_map.inputs, *axis_map.outputs), strict=True):
            for label, length in zip(labels, meta.shape, strict=True):
                lengths[label].add(length)
        fixed = {label for index in pinned for label in axis_map.inputs[index]}
        if not self.sets_sizes:
            fixed |= set(lengths).difference(*axis_map.inputs)
        # A label has several lengths where one tensor reads just the start of another.
        self.lengths: dict[Label | None, int] = {
            label: min(found)
            for label, found in lengths.items()
            if label is not None and label not in fixed and len(found) == 1
        }
        results = [
            labels
            for index, labels in enumerate(axis_map.outputs)
            if index not in axis_map.auxiliary_outputs
        ]
        self.axis_map = axis_map
        self._kept = set(self.lengths).intersection(*results)
        self._summed: dict[Label | None, Reduction] = {
            label: reduction
            for label, reduction in axis_map.reductions.items()
            if label in self.lengths and reduction is not Reduction.CONTRACTION
            if not any(label in labels for labels in results)
        }

    def slice_nonempty(self, wanted: Regions) -> SlicedCall:
        return self.restricted(self.choose(wanted))

    def choose(self, wanted: Regions) -> Chosen:
        """The positions to loop over, for these regions of the outputs."""
        chosen: Chosen = {}
        for region, labels in zip(wanted, self.axis_map.outputs, strict=True):
            if region is None:
                continue
            for label, positions in zip(labels, region, strict=True):
                if label in self._kept:
                    include(chosen, label, positions)
        return chosen

    def restricted(self, chosen: Chosen) -> SlicedCall:
        """The call that loops over only these positions."""
        inputs = _regions(self.signature.inputs, self.axis_map.inputs, chosen)
        outputs = _regions(self.signature.outputs, self.axis_map.outputs, chosen)
        return SlicedCall(inputs, outputs, self.run_for(inputs, outputs))

    def run_for(self, inputs: Sequence[Region], outputs: Sequence[Region]) -> Run:
        """The function from these pieces of the inputs to those of the outputs."""
        return self.signature.run

    def image(self, owned: Regions) -> Regions | None:
        chosen = self.owned_loops(owned, self._kept)
        if chosen is None:
            return None
        if not all(map(len, chosen.values())):
            return no_part([meta.shape for meta in self.signature.outputs])
        return _regions(self.signature.outputs, self.axis_map.outputs, chosen)

    def partial(self, owned: Regions) -> SlicedCall | None:
        chosen = self.owned_loops(owned, self._kept | set(self._summed)) if self._summed else None
        if chosen is None:
            return None
        if not all(map(len, chosen.values())):
            everything = _regions(self.signature.outputs, self.axis_map.outputs, {})
            return filled(self.signature, everything, 0)
        share = math.prod(
            len(positions) / self.lengths[label]
            for label, positions in chosen.items()
            if self._summed.get(label) is Reduction.MEAN
        )
        term = self.restricted(chosen)
        return term if share == 1 else term._replace(run=self._scaled(term.run, share))

    def owned_loops(self, owned: Regions, allowed: set[Label | None]) -> Chosen | None:
        """The part of the loops that goes with these regions, if they divide only `allowed` labels.

        The input with the most positions along those decides. Where none of it is owned, some
        label has no positions.
        """
        given = [
            (region, labels, meta.shape)
            for region, labels, meta in zip(
                owned, self.axis_map.inputs, self.signature.inputs, strict=True
            )
            if region is not None and all(meta.shape)
        ]
        if not given:
            return None
        spans = [
            math.prod(self.lengths[label] for label in allowed.intersection(labels))
            for _, labels, _ in given
        ]
        lead, lead_labels, _ = given[spans.index(max(spans))]
        divisible = allowed.intersection(lead_labels)
        for region, labels, shape in given:
            axes = zip(region, labels, shape, strict=True)
            if size_of(region) and any(
                len(p) < n and label not in divisible for p, label, n in axes
            ):
                return None
        if not size_of(lead):
            return {"nothing": range(0)}
        pairs = zip(lead_labels, lead, strict=True)
        return {label: positions for label, positions in pairs if label in divisible}

    def _scaled(self, run: Run, share: float) -> Run:
        """A piece's mean as its share of the whole mean, which is rounded only once."""

        def scaled(pieces: Sequence[Any], device: torch.device) -> list[Tensor]:
            means = run([_widened(piece) for piece in pieces], device)
            pairs = zip(means, self.signature.outputs, strict=True)
            return [(mean * share).to(meta.dtype) for mean, meta in pairs if mean is not None]

        return scaled


class DenseSlicer(LabelledSlicer):
    """For a kernel that takes only contiguous tensors."""

    def run_for(self, inputs: Sequence[Region], outputs: Sequence[Region]) -> Run:
        signature = self.signature
        if "N" in aten_of(signature).arguments:  # the size of the batch
            signature = with_arguments(signature, N=len(inputs[0][0]))
        return on_contiguous(signature.run)


class SizedSlicer(LabelledSlicer):
    """For an operator that is told the size of its output."""

    sets_sizes = True

    def run_for(self, inputs: Sequence[Region], outputs: Sequence[Region]) -> Run:
        given, shape = aten_of(self.signature).arguments, shape_of(outputs[0])
        if "theta" in given:  # the size is that of the images which the grid is for
            shape = (shape[0], *given["size"][1:])
        return with_arguments(self.signature, size=list(shape)).run


class TemplateSlicer(LabelledSlicer):
    """For an operator that takes only a shape and a dtype from its first input, as `zeros_like`."""

    sets_sizes = True

    def restricted(self, chosen: Chosen) -> SlicedCall:
        inputs, outputs, _ = super().restricted(chosen)
        signature, dtype, shape = self.signature, self.signature.inputs[0].dtype, inputs[0]
        if "size" in aten_of(signature).arguments:
            signature, shape = with_arguments(signature, size=list(shape_of(outputs[0] or ()))), ()

        def run(pieces: Sequence[Any], device: torch.device) -> Sequence[Tensor]:
            template = torch.empty(shape_of(shape or ()), dtype=dtype, device=device)
            return signature.run([template, *pieces[1:]], device)

        return SlicedCall((None, *inputs[1:]), outputs, run)


def include(chosen: Chosen, label: Label | None, positions: Positions) -> None:
    """Adds to the positions that have been chosen so far."""
    (chosen[label],) = union((chosen.get(label, positions),), (positions,)) or ()


def in_signature_order(axis_map: AxisMap, call: AtenCall) -> AxisMap:
    """A map for the inputs in the order of the operator's schema, as the axis rules give it."""
    labels = {tensor.id: own for tensor, own in zip(call.inputs, axis_map.inputs, strict=True)}
    return replace(axis_map, inputs=tuple(labels[index] for index in range(len(labels))))


def _regions(
    metas: Sequence[TensorMeta], labels: Sequence[Labels], chosen: Chosen
) -> tuple[Region, ...]:
    return tuple(
        tuple(chosen.get(label, range(n)) for label, n in zip(own, meta.shape, strict=True))
        for meta, own in zip(metas, labels, strict=True)
    )


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.dtype.itemsize < 4 else tensor
