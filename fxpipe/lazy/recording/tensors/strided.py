"""Reads and writes a view, given only its place in its base's memory, by calls that can be sliced.

So no view needs an inverse of its own, and it need not have been taken while recording.
"""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from fxpipe.ir.graph import TensorMeta
from fxpipe.lazy.graph import Value
from fxpipe.lazy.recording.builder import CallBuilder
from fxpipe.lazy.recording.signatures import describe

aten = torch.ops.aten
Sizes = tuple[int, ...]


class Geometry(NamedTuple):
    """Where a tensor's elements lie in its memory."""

    shape: Sizes
    stride: Sizes
    dtype: torch.dtype
    offset: int = 0  # in bytes

    @classmethod
    def of(cls, meta: TensorMeta, offset: int = 0) -> Geometry:
        return cls(meta.shape, meta.stride, meta.dtype, offset)  # type: ignore[arg-type]

    @property
    def start(self) -> int:
        """The offset in elements."""
        return self.offset // self.dtype.itemsize

    @property
    def order(self) -> list[int]:
        """The axes from outermost to innermost. Those of size 1 stay where they are."""
        axes = range(len(self.shape))
        long = iter(sorted((a for a in axes if self.shape[a] != 1), key=lambda a: -self.stride[a]))
        return [axis if self.shape[axis] == 1 else next(long) for axis in axes]

    @property
    def is_dense(self) -> bool:
        """Whether its elements fill a range of memory, each once."""
        dense = TensorMeta.dense(self.shape, self.order, self.dtype, False)
        return all(
            n <= 1 or a == b for n, a, b in zip(self.shape, self.stride, dense.stride, strict=True)
        )


def geometry_of(tensor: Tensor) -> Geometry:
    offset = int(tensor.storage_offset()) * tensor.element_size()
    return Geometry(tuple(tensor.shape), tensor.stride(), tensor.dtype, offset)


class _Box(NamedTuple):
    """A view as a range of each axis of the memory, once that has been given the shape `grid`."""

    grid: Sizes
    ranges: tuple[range, ...]


@lru_cache(maxsize=4096)
def _box(base: Geometry, view: Geometry) -> _Box | None:
    """None if the view is no box, as a diagonal or overlapping windows are not."""
    lengths = {step: n for n, step in zip(view.shape, view.stride, strict=True) if n > 1}
    if 0 in lengths or math.prod(lengths.values()) != math.prod(view.shape):
        return None
    base_steps = {step for n, step in zip(base.shape, base.stride, strict=True) if n > 1}
    for steps in ({*lengths, *base_steps}, lengths):  # the base's own axes are kept if they can be
        levels = [math.prod(base.shape), *sorted({*steps, 1}, reverse=True)]
        if any(outer % inner for outer, inner in pairwise(levels)):
            continue
        grid = tuple(outer // inner for outer, inner in pairwise(levels))
        starts = [view.start % outer // inner for outer, inner in pairwise(levels)]
        ranges = tuple(
            range(start, start + lengths.get(step, 1))
            for start, step in zip(starts, levels[1:], strict=True)
        )
        if all(each.stop <= size for each, size in zip(ranges, grid, strict=True)):
            return _Box(grid, ranges)
    return None


class StridedAccess:
    """Takes a view of a dense base's value, or writes one into it."""

    def __init__(self, builder: CallBuilder) -> None:
        self._builder = builder
        self._call = builder.call

    def read(self, value: Value, base: Geometry, view: Geometry) -> Value:
        """The value of `view`, if `base` has `value`."""
        if view == base:
            return value
        self._check(base)
        if view.dtype != base.dtype:
            flat = self._reinterpret(self._in_memory_order(value, base, [-1]), view.dtype)
            return self.read(flat, Geometry(flat.meta.shape, (1,), view.dtype), view)  # type: ignore[arg-type]
        distinct = tuple(
            n if step else min(n, 1) for n, step in zip(view.shape, view.stride, strict=True)
        )
        if distinct != view.shape:
            once = self.read(value, base, view._replace(shape=distinct))
            return self._call(aten.expand.default, once, list(view.shape))
        if 0 in view.shape or (box := _box(base, view)) is None:
            flat = self._in_memory_order(value, base, [-1])
            return self._call(aten.index.Tensor, flat, [self._positions(view)])
        value = self._in_memory_order(value, base, box.grid)
        for axis, part in enumerate(box.ranges):
            value = self._slice(value, axis, part)
        return self._from_memory_order(value, view)

    def write(self, value: Value, base: Geometry, view: Geometry, new: Value) -> Value:
        """The value of `base`, which had `value`, once `view` has been given `new`."""
        if view == base:
            return new
        if 0 in view.shape:
            return value
        self._check(base)
        if view.dtype != base.dtype:
            flat = self._reinterpret(self._in_memory_order(value, base, [-1]), view.dtype)
            flat = self.write(flat, Geometry(flat.meta.shape, (1,), view.dtype), view, new)  # type: ignore[arg-type]
            value = self._reinterpret(flat, base.dtype)
        elif base.dtype.is_complex or (box := _box(base, view)) is None:  # no complex slice_scatter
            flat = self._in_memory_order(value, base, [-1])
            value = self._call(aten.index_put.default, flat, [self._positions(view)], new)
        else:
            new = self._in_memory_order(new, view, [*map(len, box.ranges)])
            value = self._scatter(self._in_memory_order(value, base, box.grid), box.ranges, new)
        return self._from_memory_order(value, base)

    def _check(self, base: Geometry) -> None:
        if not base.is_dense:
            raise self._builder.refusal("writes through a view of a tensor that has gaps")

    def _scatter(self, value: Value, ranges: tuple[range, ...], new: Value, axis: int = 0) -> Value:
        if axis == len(ranges):
            return new
        part = ranges[axis]
        new = self._scatter(self._slice(value, axis, part), ranges, new, axis + 1)
        if len(part) == value.meta.shape[axis]:
            return new
        return self._call(aten.slice_scatter.default, value, new, axis, part.start, part.stop)

    def _in_memory_order(self, value: Value, geometry: Geometry, shape: Sizes | list[int]) -> Value:
        return self._reshape(self._permute(value, geometry.order), shape)

    def _from_memory_order(self, value: Value, geometry: Geometry) -> Value:
        order = geometry.order
        value = self._reshape(value, [geometry.shape[axis] for axis in order])
        return self._permute(value, [order.index(axis) for axis in range(len(order))])

    def _slice(self, value: Value, axis: int, part: range) -> Value:
        if len(part) == value.meta.shape[axis]:
            return value
        return self._call(aten.slice.Tensor, value, axis, part.start, part.stop)

    def _permute(self, value: Value, order: list[int]) -> Value:
        return value if order == sorted(order) else self._call(aten.permute.default, value, order)

    def _reshape(self, value: Value, shape: Sizes | list[int]) -> Value:
        if tuple(shape) == (-1,):
            shape = [math.prod(value.meta.shape)]
        if tuple(shape) == value.meta.shape:
            return value
        return self._call(aten.reshape.default, value, list(shape))

    def _reinterpret(self, flat: Value, dtype: torch.dtype) -> Value:
        """The same bytes as elements of another type."""
        flat = self._call(aten.clone.default, flat, memory_format=torch.contiguous_format)
        if flat.meta.dtype.is_complex and dtype == flat.meta.dtype.to_real():
            return self._reshape(self._call(aten.view_as_real.default, flat), [-1])
        if dtype.is_complex and flat.meta.dtype == dtype.to_real():
            return self._call(aten.view_as_complex.default, self._reshape(flat, [-1, 2]))
        return self._call(aten.view.dtype, flat, dtype)

    def _positions(self, view: Geometry) -> Value:
        """Where each element of a view lies in its memory."""
        with self._builder.paused():
            positions = torch.full(view.shape, view.start, device="cpu")
            for axis, (size, step) in enumerate(zip(view.shape, view.stride, strict=True)):
                positions.movedim(axis, -1).add_(torch.arange(size, device="cpu"), alpha=step)
            return Value(describe(positions), tensor=positions)
