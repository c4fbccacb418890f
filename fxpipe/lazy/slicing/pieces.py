"""What the rules share: arithmetic on positions, and ways to rearrange pieces."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir.graph import AtenCall
from fxpipe.lazy.graph import Signature
from fxpipe.lazy.regions import Positions, Region, as_array, positions_of, shape_of, size_of, whole
from fxpipe.lazy.slicing.slicer import Regions, SlicedCall, Slicer

Index = range | np.ndarray  # positions in any order, perhaps repeated
Run = Callable[[Sequence[Any], torch.device], Sequence[Tensor | None]]


class PartSlicer(Slicer):
    """A slicer that can compute parts. It needs no input for a part without elements."""

    def slice(self, wanted: Regions) -> SlicedCall:
        if not any(map(size_of, wanted)):
            return filled(self.signature, wanted, 0)
        return self.slice_nonempty(wanted)

    def slice_nonempty(self, wanted: Regions) -> SlicedCall:
        """As `slice`. At least one of the regions has elements."""
        raise NotImplementedError


def filled(signature: Signature, outputs: Regions, *values: Any) -> SlicedCall:
    """A call that reads nothing, and fills each output with its value. The last value repeats."""

    def run(_: Sequence[Any], device: torch.device) -> list[Tensor | None]:
        return [
            None
            if region is None
            else torch.full(shape_of(region), value, dtype=meta.dtype, device=device)
            for region, meta, value in zip(outputs, signature.outputs, each, strict=False)
        ]

    each = [*values, *values[-1:] * len(outputs)]
    return SlicedCall((None,) * len(signature.inputs), outputs, run)


def aten_of(signature: Signature) -> AtenCall:
    """The call of a signature whose target is known to be an operator."""
    assert signature.aten is not None, signature.target
    return signature.aten


def with_arguments(signature: Signature, **changes: Any) -> Signature:
    """The call of the same operator with some other arguments, which are given by their names."""
    names = list(aten_of(signature).arguments)
    args = tuple(changes.pop(name, item) for name, item in zip(names, signature.args, strict=False))
    return replace(signature, args=args, kwargs=signature.kwargs | changes)


def changing(run: Run, index: int, change: Callable[[Tensor], Tensor]) -> Run:
    """`run`, with the piece of one input changed first."""
    return lambda pieces, device: run(
        [*pieces[:index], change(pieces[index]), *pieces[index + 1 :]], device
    )


def on_contiguous(run: Run) -> Run:
    """`run`, for a kernel that takes only contiguous tensors."""
    return lambda pieces, device: run([p if p is None else p.contiguous() for p in pieces], device)


def only(count: int, regions: dict[int, Region | None]) -> Regions:
    """Regions for `count` tensors, of which just these have one."""
    return tuple(map(regions.get, range(count)))


def replaced(region: Region, axis: int, positions: Positions) -> Region:
    axis %= len(region)
    return (*region[:axis], positions, *region[axis + 1 :])


def no_part(shapes: Sequence[Sequence[int]]) -> Regions:
    """The image of nothing. A scalar has no empty region."""
    return tuple(whole(0 for _ in shape) if shape else None for shape in shapes)


def shifted(positions: Positions, window: range) -> Positions:
    """The positions that lie in a window, counted from its start."""
    if isinstance(positions, range):
        start, stop = max(positions.start, window.start), min(positions.stop, window.stop)
        return range(start - window.start, stop - window.start) if start < stop else range(0)
    start, stop = np.searchsorted(positions.array, (window.start, window.stop))
    return positions_of(positions.array[start:stop] - window.start)


def flat_positions(region: Region, shape: Sequence[int]) -> Positions:
    """The places of a region's elements in row-major order."""
    size = size_of(region)
    if not size:
        return range(0)
    first = last = 0
    for positions, length in zip(region, shape, strict=True):
        ends = positions if isinstance(positions, range) else positions.array
        first, last = first * length + int(ends[0]), last * length + int(ends[-1])
    if last - first + 1 == size:
        return range(first, last + 1)
    return positions_of(np.ravel_multi_index(np.ix_(*map(as_array, region)), shape))


def closure(index: Index, shape: Sequence[int]) -> tuple[Region, Index]:
    """The smallest region that has the elements at these places in row-major order, and their
    places in its piece. `index` is not empty."""
    if isinstance(index, range):
        if (region := _region_of_run(index, shape)) is not None:
            return region, range(len(index))
        index = np.arange(index.start, index.stop, index.step)
    if not shape:
        return (), compact(index)
    coordinates = np.unravel_index(index, shape)
    region = tuple(map(positions_of, coordinates))
    places = np.zeros_like(index)
    for positions, along in zip(region, coordinates, strict=True):
        places = places * len(positions) + np.searchsorted(as_array(positions), along)
    return region, compact(places)


def _region_of_run(run: range, shape: Sequence[int]) -> Region | None:
    """The region that has exactly these places, if it is a block."""
    if run.step != 1:
        return None
    region, start, last = [], run.start, run.stop - 1
    for length in reversed(shape):
        (start, low), (last, high) = divmod(start, length), divmod(last, length)
        if start != last and (low, high) != (0, length - 1):
            return None
        region.append(range(low, high + 1))
    return tuple(reversed(region))


def compact(index: np.ndarray) -> Index:
    """The same index, as a range if it is a run."""
    start = int(index[0]) if len(index) else 0
    is_run = np.array_equal(index, np.arange(start, start + len(index)))
    return range(start, start + len(index)) if is_run else index


def index_of(positions: Positions) -> Index:
    return positions if isinstance(positions, range) else positions.array


def on_device(index: Index, device: torch.device) -> Tensor:
    if isinstance(index, range):
        return torch.arange(index.start, index.stop, index.step, device=device)
    return torch.from_numpy(index).to(device, non_blocking=True)


def pick(piece: Tensor, axis: int, index: Index) -> Tensor:
    """`index_select`, as a view where that can be."""
    length = piece.shape[axis]
    if isinstance(index, range):
        return piece if len(index) == length else piece.narrow(axis, index.start, len(index))
    if length == 1:
        return piece.expand(*piece.shape[:axis], len(index), *piece.shape[axis + 1 :])
    return piece.index_select(axis, on_device(index, piece.device))


def is_whole(region: Region, shape: Sequence[int]) -> bool:
    return size_of(region) == math.prod(shape)
