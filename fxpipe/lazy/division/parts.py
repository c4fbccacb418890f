"""`Parts`: the regions of one tensor that the micro-batches own or need."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from fxpipe.lazy.regions import Region, as_array, overlap, positions_of, size_of, union, whole

# (micro-batch, region), in ascending order. A micro-batch that has no part is left out.
Parts = tuple[tuple[int, Region], ...]


def merge(first: Parts, second: Parts) -> Parts:
    """For each micro-batch, the smallest region that contains its part of both."""
    if not first or first == second:
        return second
    return _merge(first, second) if second else first


@lru_cache(maxsize=1024)
def _merge(first: Parts, second: Parts) -> Parts:
    regions = dict(first)
    for microbatch, region in second:
        regions[microbatch] = union(regions.get(microbatch), region) or region
    return tuple(sorted(regions.items(), key=lambda part: part[0]))


def total_size(parts: Parts) -> int:
    return sum(size_of(region) for _, region in parts)


@lru_cache(maxsize=1024)
def are_disjoint(parts: Parts) -> bool:
    pairs = itertools.combinations((region for _, region in parts), 2)
    return not any(itertools.starmap(overlap, pairs))


@lru_cache(maxsize=1024)
def as_partition(parts: Parts, shape: tuple[int, ...]) -> Parts:
    """Enlarges disjoint parts until every element is in exactly one. Empty if that fails."""
    parts = tuple(part for part in parts if size_of(part[1]))
    everything = whole(shape)
    if len(parts) <= 1:
        return tuple((microbatch, everything) for microbatch, _ in parts)
    for axis in range(len(shape)):
        if owners := _divide_axis(parts, axis, everything):
            return owners
    is_partition = total_size(parts) == size_of(everything) and are_disjoint(parts)
    return parts if is_partition else ()


def _divide_axis(parts: Parts, axis: int, everything: Region) -> Parts:
    """Divides only this axis, if the parts are disjoint along it. A gap joins the part before."""
    length = len(everything[axis])
    if sum(len(region[axis]) for _, region in parts) > length:
        return ()
    owners = np.full(length, -1)
    for microbatch, region in parts:
        positions = as_array(region[axis])
        if (owners[positions] >= 0).any():
            return ()
        owners[positions] = microbatch
    owned = np.flatnonzero(owners >= 0)
    nearest = np.maximum(np.searchsorted(owned, np.arange(length), side="right") - 1, 0)
    owners = owners[owned[nearest]]
    return tuple(
        (microbatch, along(everything, axis, np.flatnonzero(owners == microbatch)))
        for microbatch, _ in parts
    )


def along(region: Region, axis: int, positions: Sequence[int] | np.ndarray) -> Region:
    """The region with these positions along one axis."""
    return (*region[:axis], positions_of(np.asarray(positions)), *region[axis + 1 :])
