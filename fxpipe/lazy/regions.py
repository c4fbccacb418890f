"""Parts of tensors. A *region* is a set of positions along each axis, and its *piece* is the
tensor that has just those positions, in ascending order."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


class ScatteredPositions:
    """Positions that are no single run. `positions_of` makes them."""

    __slots__ = ("_hash", "array")

    def __init__(self, array: np.ndarray) -> None:
        self.array = array  # ascending
        self._hash = hash(array.tobytes())

    def __len__(self) -> int:
        return len(self.array)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ScatteredPositions) or self._hash != other._hash:
            return False
        return self is other or np.array_equal(self.array, other.array)

    def __repr__(self) -> str:
        return np.array2string(self.array, threshold=12)


Positions = range | ScatteredPositions  # a run is always a range, so equal sets compare equal
Region = tuple[Positions, ...]


def whole(shape: Iterable[int]) -> Region:
    return tuple(map(range, shape))


def shape_of(region: Region) -> tuple[int, ...]:
    """The shape of a region's piece."""
    return tuple(map(len, region))


def size_of(region: Region | None) -> int:
    return 0 if region is None else math.prod(map(len, region))


def positions_of(indices: np.ndarray) -> Positions:
    """The distinct numbers in an array of any shape."""
    array = np.array(indices, dtype=np.int64).ravel()
    if not (array[1:] > array[:-1]).all():
        array = np.unique(array)
    if len(array) == 0:
        return range(0)
    first, last = int(array[0]), int(array[-1])
    return range(first, last + 1) if last - first + 1 == len(array) else ScatteredPositions(array)


def as_array(positions: Positions) -> np.ndarray:
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop)
    return positions.array


def union(first: Region | None, second: Region | None) -> Region | None:
    """The smallest region that contains both. None stands for nothing."""
    if first is None or second is None or first == second:
        return second if first is None else first
    return tuple(map(_union_along_axis, first, second))


def _union_along_axis(first: Positions, second: Positions) -> Positions:
    if first == second or not len(second):
        return first
    if not len(first):
        return second
    if isinstance(first, range) and isinstance(second, range):
        span = range(min(first.start, second.start), max(first.stop, second.stop))
        if len(span) <= len(first) + len(second):  # they touch
            return span
    return positions_of(np.concatenate([as_array(first), as_array(second)]))


def contains(outer: Region, inner: Region) -> bool:
    return union(outer, inner) == outer


def overlap(first: Region, second: Region) -> bool:
    """Whether two regions have an element in common."""
    return all(map(_overlap_along_axis, first, second))


def _overlap_along_axis(first: Positions, second: Positions) -> bool:
    if isinstance(first, range) and isinstance(second, range):
        return max(first.start, second.start) < min(first.stop, second.stop)
    return len(np.intersect1d(as_array(first), as_array(second), assume_unique=True)) > 0


def take(piece: Tensor, held: Region, wanted: Region) -> Tensor:
    """The piece for `wanted`, from that for a region which contains it."""
    if held == wanted:
        return piece
    for axis, places in _places(held, wanted):
        if isinstance(places, range):
            piece = piece.narrow(axis, places.start, len(places))
        else:
            piece = piece.index_select(axis, _index(places, piece.device))
    return piece


def embed(piece: Tensor, held: Region, larger: Region) -> Tensor:
    """The piece for a region that contains `held`, with zeros at the other positions."""
    for axis, places in _places(larger, held):
        shape = list(piece.shape)
        shape[axis] = len(larger[axis])
        piece = piece.new_zeros(shape).index_copy(axis, _index(places, piece.device), piece)
    return piece


def join(shape: Sequence[int], pieces: Sequence[tuple[Region, Tensor]]) -> Tensor:
    """The sum of these pieces, each at its own positions. It is differentiable."""
    regions, tensors = zip(*pieces, strict=True)
    everything = whole(shape)
    axes = {
        axis for region in regions for axis, own in enumerate(everything) if region[axis] != own
    }
    if len(axes) == 1:
        (axis,) = axes
        order = np.concatenate([as_array(region[axis]) for region in regions])
        if np.array_equal(order, np.arange(shape[axis])):
            return torch.cat(tensors, axis)
    terms = [embed(tensor, region, everything) for region, tensor in pieces]
    if len(terms) == 1:
        return terms[0]
    if axes or terms[0].dtype == torch.bool:  # where nothing overlaps, nothing is rounded
        return sum(terms[1:], start=terms[0])
    return torch.stack(terms).sum(0, dtype=terms[0].dtype)


@lru_cache(maxsize=4096)
def _places(held: Region, wanted: Region) -> list[tuple[int, Positions]]:
    """For each axis along which they differ, where the wanted positions lie among those held."""
    places: list[tuple[int, Positions]] = []
    for axis, (have, want) in enumerate(zip(held, wanted, strict=True)):
        if have == want:
            continue
        if isinstance(have, range) and isinstance(want, range) and len(want):
            assert have.start <= want.start and want.stop <= have.stop, (held, wanted)
            places.append((axis, range(want.start - have.start, want.stop - have.start)))
        else:
            found = np.searchsorted(as_array(have), as_array(want))
            assert np.array_equal(as_array(have)[found], as_array(want)), (held, wanted)
            places.append((axis, positions_of(found)))
    # Ranges come first, since they copy nothing.
    return sorted(places, key=lambda place: not isinstance(place[1], range))


def _index(positions: Positions, device: torch.device) -> Tensor:
    return torch.from_numpy(as_array(positions)).to(device, non_blocking=True)
