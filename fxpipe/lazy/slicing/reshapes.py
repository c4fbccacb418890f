"""Slices reshapes. Each group of axes that is merged or split is followed by itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fxpipe.ir.axis_rules.axis_map import AxisMap
from fxpipe.lazy.graph import Signature
from fxpipe.lazy.regions import Region, shape_of, size_of, whole
from fxpipe.lazy.slicing.labelled import LabelledSlicer
from fxpipe.lazy.slicing.pieces import (
    Index,
    PartSlicer,
    Run,
    changing,
    closure,
    flat_positions,
    index_of,
    is_whole,
    no_part,
    on_contiguous,
    pick,
)
from fxpipe.lazy.slicing.slicer import Regions, SlicedCall


class ReshapeSlicer(PartSlicer):
    """For the calls that keep the elements in row-major order."""

    def slice_nonempty(self, wanted: Regions) -> SlicedCall:
        (source,), (result,) = self.signature.inputs, self.signature.outputs
        needed, convert = reshaping(source.shape, result.shape, wanted[0] or ())
        return SlicedCall((needed,), wanted, lambda pieces, _: [convert(pieces[0])])

    def image(self, owned: Regions) -> Regions | None:
        (source,), (result,), (region,) = self.signature.inputs, self.signature.outputs, owned
        if region is not None and not size_of(region):
            return no_part([result.shape])
        found = None if region is None else same_elements(region, source.shape, result.shape)
        return None if found is None else (found,)


class ReinterpretSlicer(LabelledSlicer):
    """For the views that read the last axis as elements of another dtype."""

    def __init__(self, signature: Signature) -> None:
        ranks = len(signature.inputs[0].shape), len(signature.outputs[0].shape)
        shared = min(ranks) if ranks[0] != ranks[1] else ranks[0] - 1
        source, result = (tuple(a if a < shared else None for a in range(rank)) for rank in ranks)
        super().__init__(signature, AxisMap((source,), (result,)))

    def run_for(self, inputs: Sequence[Region], outputs: Sequence[Region]) -> Run:
        signature = self.signature
        if signature.outputs[0].dtype.itemsize < signature.inputs[0].dtype.itemsize:
            return on_contiguous(signature.run)
        # A copy is aligned for the wider elements too.
        return changing(signature.run, 0, lambda x: x.clone(memory_format=torch.contiguous_format))


def reshaping(
    source: Sequence[int], result: Sequence[int], wanted: Region
) -> tuple[Region, Callable[[Tensor], Tensor]]:
    """The smallest region of shape `source` that has the wanted elements of its reshape, and the
    function from its piece to the wanted one. `wanted` is not empty."""
    groups = [
        _follow(source[before], result[after], wanted[after])
        for before, after in _groups(source, result)
    ]
    needed = tuple(positions for group in groups for positions in group.needed)
    shape = shape_of(wanted)
    if size_of(needed) == size_of(wanted):
        return needed, lambda piece: piece if piece.shape == shape else piece.reshape(shape)
    blocks = [n for group in groups for n in (size_of(group.needed) // group.block, group.block)]

    def convert(piece: Tensor) -> Tensor:
        piece = piece.reshape(blocks)
        for number, group in enumerate(groups):
            piece = pick(piece, 2 * number, group.places)
        return piece.reshape(shape)

    return needed, convert


def same_elements(region: Region, shape: Sequence[int], other: Sequence[int]) -> Region | None:
    """The region of another shape that has exactly the elements of this one, if there is one."""
    found, _ = reshaping(other, shape, region)
    return found if size_of(found) == size_of(region) else None


class _Group(NamedTuple):
    needed: Region
    block: int  # the elements that always go together, such as a token's features
    places: Index  # of the wanted blocks, in the flattened piece of `needed`


def _groups(source: Sequence[int], result: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that have equally many elements. No size is zero."""
    start = start_after = stop = stop_after = 0
    while stop < len(source) and stop_after < len(result):
        count, count_after = source[stop], result[stop_after]
        stop, stop_after = stop + 1, stop_after + 1
        while count != count_after:
            if count < count_after:
                count, stop = count * source[stop], stop + 1
            else:
                count_after, stop_after = count_after * result[stop_after], stop_after + 1
        yield slice(start, stop), slice(start_after, stop_after)
        start, start_after = stop, stop_after
    yield slice(start, None), slice(start_after, None)  # axes of size 1


def _follow(source: Sequence[int], result: Sequence[int], wanted: Region) -> _Group:
    if is_whole(wanted, result):
        return _Group(whole(source), size_of(wanted), range(1))
    if source == result:
        return _Group(wanted, size_of(wanted), range(1))
    # Whole blocks at the ends of both shapes are divided out, so the cost is free of their size.
    outer, outer_after, outer_wanted = list(source), list(result), list(wanted)
    axis, axis_after, block = len(outer) - 1, len(outer_after) - 1, 1
    while len(outer_wanted[axis_after]) == outer_after[axis_after]:
        factor = math.gcd(outer[axis], outer_after[axis_after])
        outer[axis] //= factor
        outer_after[axis_after] //= factor
        outer_wanted[axis_after], block = range(outer_after[axis_after]), block * factor
        if outer_after[axis_after] == 1:
            axis_after -= 1
        elif outer[axis] == 1:
            axis -= 1
        else:
            break
    flat = flat_positions(tuple(outer_wanted), outer_after)
    coarse, places = closure(index_of(flat), outer)
    needed = tuple(
        flat_positions((positions, range(length // count)), (count, length // count))
        for positions, count, length in zip(coarse, outer, source, strict=True)
    )
    return _Group(needed, block, places)
