"""Taints: for each element of a real tensor, the rows of the batch that its value follows from.

A taint is a set of bits, one for each row and a few flags. They are kept in shadow memory, element
for element beside a tensor's storage, so views and writes in place need no rules of their own.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from functools import reduce

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, UntypedStorage

Taint = NDArray[np.int32]

ROW_BITS = 16  # a larger batch uses them in turn
ROWS = 2**ROW_BITS - 1

# Statistics of the batch. An element with one of these has no row bits.
MIXED = 1 << 16  # any function of several rows
TOTAL = 1 << 17  # a sum with one term for each row, as the gradient of a weight is
COUNT = 1 << 18  # set beside TOTAL where no term is negative, as for an expert's tokens
SOME = 1 << 19  # true if some row has a property
NONE = 1 << 20  # true if no row has it
STATISTIC = MIXED | TOTAL | COUNT | SOME | NONE

POSITION = 1 << 21  # a place among the rows, or their number: fine as an index, but not as a value
PACKED = 1 << 22  # its place depends on other rows, as after `nonzero` or a sort
ROUTED = 1 << 23  # follows from a discrete choice that its row made
UNKNOWN = 1 << 24  # code that torch does not see may have written it


def of_rows(rows: int) -> Taint:
    return 1 << np.arange(rows, dtype=np.int32) % ROW_BITS


def uniform(bits: int, shape: Iterable[int]) -> Taint:
    return np.broadcast_to(np.int32(bits), tuple(shape))


def union(taint: Taint, axes: Iterable[int] | None = None) -> Taint:
    """The bits found along `axes`, which are kept with a size of one; by default, along all."""
    axes = tuple(range(taint.ndim) if axes is None else axes) if taint.ndim else ()
    repeated = (axis in axes and stride == 0 for axis, stride in enumerate(taint.strides))
    distinct = taint[tuple(slice(1 if skip else None) for skip in repeated)]
    return np.asarray(np.bitwise_or.reduce(distinct, axes, keepdims=True), np.int32)


def bits_of(*taints: Taint) -> int:
    return reduce(int.__or__, (union(taint).item() for taint in taints), 0)


def has_several_rows(taint: Taint) -> NDArray[np.bool_]:
    rows = taint & ROWS
    return rows & (rows - 1) != 0


def varies_along(taint: Taint, axis: int) -> bool:
    """Whether elements of different rows lie along an axis."""
    return bool(taint.ndim and has_several_rows(union(taint, [axis % taint.ndim])).any())


def normalize(taint: Taint, keeps: int = 0, several: int = MIXED) -> Taint:
    """The taint of a value that is computed from elements with these bits.

    A statistic stays what it is if its flags are among `keeps`, and is otherwise `MIXED`. Where
    rows meet, the value gets the flags `several`.
    """
    if not bits_of(taint) & STATISTIC and not has_several_rows(taint).any():
        return taint
    statistic, rows = taint & STATISTIC, taint & ROWS
    met = has_several_rows(taint) | ((statistic != 0) & (rows != 0))
    statistic = np.where(statistic & ~(keeps | COUNT), MIXED, statistic & keeps)
    statistic = np.where(met, statistic | several, statistic)
    statistic = np.where(statistic & MIXED, MIXED, statistic)
    return np.where(statistic, statistic | taint & UNKNOWN, taint).astype(np.int32)


class ShadowMemory:
    def __init__(self) -> None:
        # For each storage: its taints, and the bytes that one of them covers.
        self._shadows: weakref.WeakKeyDictionary[UntypedStorage, tuple[Taint, int]]
        self._shadows = weakref.WeakKeyDictionary()

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._shadows

    def __getitem__(self, tensor: Tensor) -> Taint:
        """It may be a view of the shadow memory."""
        if tensor not in self:
            return uniform(0, tensor.shape)
        parts = self._view(tensor)
        return (
            parts[..., 0]
            if parts.shape[-1] == 1
            else normalize(union(parts, [tensor.dim()]))[..., 0]
        )

    def __setitem__(self, tensor: Tensor, taint: Taint | int) -> None:
        self._view(tensor)[...] = np.asarray(taint)[..., None]

    def _view(self, tensor: Tensor) -> Taint:
        """Has one more axis: memory that is read as several dtypes is kept by the narrowest."""
        storage, width = tensor.untyped_storage(), tensor.itemsize
        shadow, unit = self._shadows.get(storage, (np.zeros(0, np.int32), width))
        if width < unit:
            shadow, unit = shadow.repeat(unit // width), width
        if (missing := storage.nbytes() // unit - len(shadow)) > 0:
            shadow = np.concatenate([shadow, np.zeros(missing, np.int32)])
        self._shadows[storage] = shadow, unit
        parts = width // unit
        if not tensor.numel():
            return np.zeros((*tensor.shape, parts), np.int32)
        step = parts * shadow.itemsize
        strides = (*(stride * step for stride in tensor.stride()), shadow.itemsize)
        offset = int(tensor.storage_offset()) * step
        return np.ndarray((*tensor.shape, parts), np.int32, shadow.data, offset, strides)
