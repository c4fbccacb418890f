"""Slicers for calls whose inside is unknown, from what a declaration or a probe says of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir.axis_rules.axis_map import Label, Reduction
from fxpipe.lazy.graph import Signature
from fxpipe.lazy.regions import (
    Positions,
    Region,
    as_array,
    positions_of,
    shape_of,
    size_of,
    union,
    whole,
)
from fxpipe.lazy.slicing.pieces import PartSlicer
from fxpipe.lazy.slicing.slicer import Documents, Regions, SlicedCall, Slicer

# An axis as a product of sizes, outermost first, such as rows and their tokens. The positions of a
# factor that has a label are independent.
Factors = tuple[tuple[Label | None, int], ...]
TensorAxes = tuple[Factors, ...]
Cuts = dict[Label, Positions]  # a label that is missing is whole


class RunsPieces(Protocol):
    """The target of a foreign call."""

    def run(
        self,
        tensors: Sequence[Any],
        shapes: Sequence[tuple[int, ...] | None],
        changes: Mapping[str, Any],
    ) -> list[Tensor]:
        """Makes the call, with `changes` to its arguments. Its results must have these shapes."""


class IndependentAxesSlicer(PartSlicer):
    """Runs the call on any positions of its labels.

    Unlike an operator, it may have rows and tokens on one axis, and outputs that mix them.
    """

    def __init__(
        self, signature: Signature, inputs: Sequence[TensorAxes], outputs: Sequence[TensorAxes]
    ) -> None:
        super().__init__(signature)
        self.inputs = inputs
        self.outputs = outputs
        self.target: RunsPieces = signature.target  # type: ignore[assignment]

    def slice_nonempty(self, wanted: Regions) -> SlicedCall:
        needs = [
            _projections(region, axes)
            for region, axes in zip(wanted, self.outputs, strict=True)
            if region is not None and size_of(region)
        ]
        labels = set.intersection(*map(set, needs))
        return self.sliced({label: _union([cuts[label] for cuts in needs]) for label in labels})

    def image(self, owned: Regions) -> Regions | None:
        if (cuts := self._owned_cuts(owned)) is None:
            return None
        outputs = self._outputs(cuts)
        return outputs if any(region is not None for region in outputs) else None

    def sliced(self, cuts: Cuts) -> SlicedCall:
        """A call that computes at least these positions."""
        return self.restricted(cuts, lambda device: {})

    def restricted(
        self, cuts: Cuts, changes: Callable[[torch.device], Mapping[Any, Any]]
    ) -> SlicedCall:
        """The call on just these positions, with `changes` to its other arguments."""
        outputs = self._outputs(cuts)
        inputs = tuple(_region(axes, cuts) for axes in self.inputs)
        return SlicedCall(
            inputs, outputs, lambda pieces, device: self._run(outputs, pieces, changes(device))
        )

    def _run(
        self, outputs: Regions, pieces: Sequence[Any], changes: Mapping[str, Any]
    ) -> list[Tensor | None]:
        shapes = [None if region is None else shape_of(region) for region in outputs]
        results = zip(self.target.run(pieces, shapes, changes), outputs, strict=True)
        return [None if region is None else result for result, region in results]

    def _outputs(self, cuts: Cuts) -> Regions:
        """An output that lacks a divided label comes out wrong, and is left out."""
        divided = {label for label, positions in cuts.items() if len(positions) < self.sizes[label]}
        return tuple(
            _region(axes, cuts) if divided <= _labels(axes).keys() else None
            for axes in self.outputs
        )

    def _owned_cuts(self, owned: Regions) -> Cuts | None:
        """The positions that the first owned input has, unless it is divided in some other way."""
        for region, axes in zip(owned, self.inputs, strict=True):
            if region is not None and not size_of(region):
                return dict.fromkeys(self.sizes, range(0)) if self.sizes else None
            if region is not None:
                cuts = _projections(region, axes)
                return cuts if _region(axes, cuts) == region else None
        return None

    @cached_property
    def sizes(self) -> dict[Label, int]:
        return {label: size for axes in self.inputs for label, size in _labels(axes).items()}


class LossSlicer(IndependentAxesSlicer):
    """For a call with results that are a sum or a mean over the labelled axes."""

    def __init__(
        self,
        signature: Signature,
        inputs: Sequence[TensorAxes],
        outputs: Sequence[TensorAxes],
        reductions: Sequence[Reduction | None],
        weights: Callable[[], np.ndarray | None],
    ) -> None:
        """`weights` gives each row's weight in a mean, with an axis for each label in the order of
        the inputs; or None if they are not known before the step."""
        super().__init__(signature, inputs, outputs)
        self._reductions = reductions
        self._find_weights = weights

    def partial(self, owned: Regions) -> SlicedCall | None:
        if (cuts := self._owned_cuts(owned)) is None:
            return None
        share = self._share(cuts) if Reduction.MEAN in self._reductions else 1.0
        if share is None:
            return None
        # A mean over nothing is NaN, so that term is left out.
        outputs = tuple(
            None if reduction is Reduction.MEAN and not share else _region(axes, cuts)
            for axes, reduction in zip(self.outputs, self._reductions, strict=True)
        )
        if not all(map(len, cuts.values())) or all(region is None for region in outputs):
            nothing = (None,) * len(outputs)
            return SlicedCall((None,) * len(self.inputs), nothing, lambda pieces, device: nothing)

        def run(pieces: Sequence[Any], device: torch.device) -> list[Tensor | None]:
            results = zip(self._run(outputs, pieces, {}), self._reductions, strict=True)
            return [
                result * share if result is not None and reduction is Reduction.MEAN else result
                for result, reduction in results
            ]

        return SlicedCall(tuple(_region(axes, cuts) for axes in self.inputs), outputs, run)

    def _share(self, cuts: Cuts) -> float | None:
        """These positions' share of the weights."""
        if self._weights is None or not (total := self._weights.sum()):
            return None
        index = [as_array(cuts.get(label, range(size))) for label, size in self.sizes.items()]
        return float(self._weights[np.ix_(*index)].sum() / total)

    @cached_property
    def _weights(self) -> np.ndarray | None:
        return self._find_weights()


class OffsetsSlicer(IndependentAxesSlicer):
    """For a call on sequences of different lengths, which lie one after another along an axis."""

    def __init__(
        self,
        signature: Signature,
        inputs: Sequence[TensorAxes],
        outputs: Sequence[TensorAxes],
        offsets: Mapping[Label, np.ndarray],
        describe: Callable[[Mapping[Label, np.ndarray], torch.device], Mapping[str, Any]],
        replaced: Sequence[int],
    ) -> None:
        """`offsets` has as many sequences for each label. `describe` gives the arguments for other
        offsets, which take the place of the `replaced` inputs."""
        super().__init__(signature, inputs, outputs)
        self._offsets = offsets
        self._describe = describe
        self._replaced = replaced

    def documents(self) -> Documents | None:
        for axis, ((label, _), *_) in enumerate(self.outputs[0]):
            if label is not None and label in self._offsets:
                return Documents(None, axis, [np.unique(self._offsets[label])])
        return None

    def sliced(self, cuts: Cuts) -> SlicedCall:
        offsets = self._offsets
        touched = [sequences_with(offsets[label], cuts[label]) for label in offsets.keys() & cuts]
        if not touched:
            return Slicer.slice(self, ())
        chosen = np.unique(np.concatenate(touched))
        cuts = cuts | {label: positions_in(each, chosen) for label, each in offsets.items()}
        rebased = {
            label: np.r_[0, np.diff(each)[chosen].cumsum()] for label, each in offsets.items()
        }
        call = self.restricted(cuts, partial(self._describe, rebased))
        inputs = [None if i in self._replaced else region for i, region in enumerate(call.inputs)]
        return call._replace(inputs=tuple(inputs))

    def _outputs(self, cuts: Cuts) -> Regions:
        """A result has just one of the labels that have offsets."""
        return tuple(_region(axes, cuts) for axes in self.outputs)


def plain_axes(labels: Sequence[Label | None], shape: Sequence[int]) -> TensorAxes:
    """For a tensor with at most one label for each axis."""
    return tuple((factor,) for factor in zip(labels, shape, strict=True))


def sequences_with(offsets: np.ndarray, positions: Positions) -> np.ndarray:
    """The numbers of the sequences in which these positions lie."""
    return np.unique(np.searchsorted(offsets, as_array(positions), side="right") - 1)


def positions_in(offsets: np.ndarray, sequences: np.ndarray) -> Positions:
    """All the positions of these sequences."""
    is_chosen = np.isin(np.arange(len(offsets) - 1), sequences)
    return positions_of(np.flatnonzero(is_chosen.repeat(np.diff(offsets))))


def _labels(axes: TensorAxes) -> dict[Label, int]:
    return {label: size for factors in axes for label, size in factors if label is not None}


def _union(several: Sequence[Positions]) -> Positions:
    region: Region | None = None
    for positions in several:
        region = union(region, (positions,))
    return region[0] if region else range(0)


def _projections(region: Region, axes: TensorAxes) -> Cuts:
    """The positions of each label that a region touches."""
    cuts: Cuts = {}
    for positions, factors in zip(region, axes, strict=True):
        labels, sizes = zip(*factors, strict=True)
        parts = [positions]
        if len(factors) > 1:
            parts = list(map(positions_of, np.unravel_index(as_array(positions), sizes)))
        cuts.update(
            (label, part) for label, part in zip(labels, parts, strict=True) if label is not None
        )
    return cuts


def _region(axes: TensorAxes, cuts: Mapping[Any, Positions]) -> Region:
    """The part of a tensor that has these positions of its labels."""
    region = []
    for factors in axes:
        sizes = [size for _, size in factors]
        parts = tuple(cuts.get(label, range(size)) for label, size in factors)
        if len(parts) == 1:
            region.append(parts[0])
        elif parts == whole(sizes):
            region.append(range(math.prod(sizes)))
        else:
            region.append(positions_of(np.ravel_multi_index(np.ix_(*map(as_array, parts)), sizes)))
    return tuple(region)
