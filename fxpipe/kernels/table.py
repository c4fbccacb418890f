"""Turns strided copies into the table of integers that the kernel reads.

A copy is cut into tiles, one for each program of the launch. A tile is a box whose edges are
powers of two, so a thread finds its place in it with shifts and masks, never a division. Each
thread then moves several words, a box apart along one dimension:

    box of 2 x 4 threads, repeated twice along the rows     0 1 2 3 0 1 2 3
                                                            4 5 6 7 4 5 6 7

The table holds every copy's first tile, and then a row for each copy:

    mover, source offset, target offset,
    and for each dimension: size, tiles, period, edge, shift, source stride, target stride

Offsets are in bytes, and sizes and strides in words. The repeated dimension comes first. A
tile's place along a dimension is `tile // period % tiles`, and a thread's is
`thread >> shift & edge - 1`.
"""

import math
from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import NamedTuple

import torch

from fxpipe.kernels.signature import StridedSpec

THREADS = 128  # Per program.
VECTOR_BYTES = 16  # The widest access that a thread can make.
BYTES_IN_FLIGHT = 64  # What a thread loads before it stores, to hide the memory's latency...
MAX_REPEATS = 16  # ...unless that takes more loads than this.

_CASTABLE = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
)


def can_cast(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether the kernel gives the bits that torch gives for this conversion."""
    # Torch 2.11 rounds these twice, by way of float32, and torch 2.16 rounds them once.
    if source == torch.float64 and target in (torch.float16, torch.bfloat16):
        return False
    return source == target or {source, target} <= _CASTABLE


class MemoryRegion(NamedTuple):
    """Strided memory that begins `offset` bytes into tensor number `slot`."""

    slot: int
    offset: int
    spec: StridedSpec


class StridedCopy(NamedTuple):
    """Two regions of one shape; `can_cast` holds for their dtypes."""

    source: MemoryRegion
    target: MemoryRegion


class Mover(NamedTuple):
    """One branch of the kernel: it moves words of `width` adjacent elements."""

    source: torch.dtype
    target: torch.dtype
    width: int

    @property
    def repeats(self) -> int:
        word = self.width * max(self.source.itemsize, self.target.itemsize)
        return min(BYTES_IN_FLIGHT // word, MAX_REPEATS)


# Without a cast only the word's size matters. Every build of the kernel has all of these, so that
# a change of shape or alignment rarely compiles anything.
_RAW_MOVERS = {
    16: Mover(torch.int32, torch.int32, 4),
    8: Mover(torch.int64, torch.int64, 1),
    4: Mover(torch.int32, torch.int32, 1),
    2: Mover(torch.int16, torch.int16, 1),
    1: Mover(torch.int8, torch.int8, 1),
}


class CopyTable(NamedTuple):
    """The kernel's table, with the numbers that its launch needs."""

    values: list[int]
    copies: int
    tiles: int
    rank: int
    movers: tuple[Mover, ...]


class _Dim(NamedTuple):
    """One dimension of a copy: its size, and its stride on each side."""

    size: int
    source: int
    target: int


def build_table(copies: Sequence[StridedCopy], skews: Sequence[int]) -> CopyTable:
    """The table for copies, none empty, where slot i lies `skews[i]` bytes past an alignment."""
    words = [_as_words(copy, skews[copy.source.slot], skews[copy.target.slot]) for copy in copies]
    casts = {mover for mover, _ in words}.difference(_RAW_MOVERS.values())
    movers = (*_RAW_MOVERS.values(), *sorted(casts, key=str))
    rank = max(2, *(len(dims) for _, dims in words))

    counts, rows = [], []
    for (source, target), (mover, dims) in zip(copies, words, strict=True):
        count, geometry = _tile(dims + [_Dim(1, 0, 0)] * (rank - len(dims)), mover.repeats)
        counts.append(count)
        rows += [movers.index(mover), source.offset, target.offset, *geometry]
    *firsts, tiles = accumulate(counts, initial=0)
    return CopyTable(firsts + rows, len(copies), tiles, rank, movers)


def _as_words(copy: StridedCopy, source_skew: int, target_skew: int) -> tuple[Mover, list[_Dim]]:
    """The widest mover that the copy's alignment allows, and its dimensions, innermost first."""
    (_, source_offset, source), (_, target_offset, target) = copy
    source_offset += source_skew
    target_offset += target_skew
    if source.dtype == target.dtype:
        run, dims = _merge(source, target, scale=source.dtype.itemsize)
        width = _common_width(VECTOR_BYTES, run, dims, source_offset, target_offset)
        mover = _RAW_MOVERS[width]
    else:
        run, dims = _merge(source, target, scale=1)
        sizes = source.dtype.itemsize, target.dtype.itemsize
        widest = VECTOR_BYTES // max(sizes)
        starts = source_offset // sizes[0], target_offset // sizes[1]
        width = widest if _common_width(widest, run, dims, *starts) == widest else 1
        mover = Mover(source.dtype, target.dtype, width)
    outer = [_Dim(dim.size, dim.source // width, dim.target // width) for dim in dims]
    return mover, [_Dim(run // width, 1, 1), *outer] if run > width else outer


def _merge(source: StridedSpec, target: StridedSpec, scale: int) -> tuple[int, list[_Dim]]:
    """The run that is contiguous on both sides and the fewest dimensions around it.

    Both count `scale` units to an element.
    """
    dims = [_Dim(scale, 1, 1)]
    strides = zip(target.strides, source.strides, source.shape, strict=True)
    for target_stride, source_stride, size in sorted(strides):
        dim, last = _Dim(size, source_stride * scale, target_stride * scale), dims[-1]
        if dim.source == last.size * last.source and dim.target == last.size * last.target:
            dims[-1] = _Dim(last.size * size, last.source, last.target)
        elif size > 1:
            dims.append(dim)
    return dims[0].size, dims[1:]


def _common_width(widest: int, run: int, dims: list[_Dim], *starts: int) -> int:
    return math.gcd(widest, run, *starts, *(math.gcd(dim.source, dim.target) for dim in dims))


def _tile(dims: list[_Dim], repeats: int) -> tuple[int, list[int]]:
    """The number of tiles and their geometry. Inner dimensions get threads first, to coalesce."""
    edges, spare = [], THREADS
    for dim in dims[:-1]:
        edges.append(min(spare, 1 << (dim.size - 1).bit_length()))
        spare //= edges[-1]
    edges.append(spare)
    shifts = list(accumulate((edge.bit_length() - 1 for edge in edges), initial=0))

    boxes = [-(-dim.size // edge) for dim, edge in zip(dims, edges, strict=True)]
    repeated = min(range(len(dims)), key=lambda d: -(-boxes[d] // repeats) / boxes[d])
    boxes[repeated] = -(-boxes[repeated] // repeats)

    # Tiles follow the order of memory, so that those which share a cache line run together.
    *periods, count = accumulate(boxes, mul, initial=1)
    geometry = []
    for d in sorted(range(len(dims)), key=lambda d: d != repeated):
        size, source, target = dims[d]
        geometry += [size, boxes[d], periods[d], edges[d], shifts[d], source, target]
    return count, geometry
