"""Taints: for each element of a real tensor, the rows of the batch that its value depends on.

A taint is a set of bits, one for each row and a few flags.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import reduce

import numpy as np
from numpy.typing import NDArray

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
ROUTED = 1 << 23  # depends on a discrete choice that its row made
UNKNOWN = 1 << 24  # code that torch does not see may have written it


def of_rows(rows: int) -> Taint:
    """The bit of each row of a batch."""
    return 1 << np.arange(rows, dtype=np.int32) % ROW_BITS


def uniform(bits: int, shape: Iterable[int]) -> Taint:
    """The same bits for every element."""
    return np.broadcast_to(np.int32(bits), tuple(shape))


def union(taint: Taint, axes: Iterable[int] | None = None) -> Taint:
    """The bits found along `axes`, which are kept with a size of one; by default, along all."""
    axes = tuple(range(taint.ndim) if axes is None else axes) if taint.ndim else ()
    is_broadcast = (axis in axes and stride == 0 for axis, stride in enumerate(taint.strides))
    distinct = taint[tuple(slice(1 if skip else None) for skip in is_broadcast)]
    return np.asarray(np.bitwise_or.reduce(distinct, axes, keepdims=True), np.int32)


def bits_of(*taints: Taint) -> int:
    """The bits that any element has."""
    return reduce(int.__or__, (union(taint).item() for taint in taints), 0)


def has_several_rows(taint: Taint) -> NDArray[np.bool_]:
    """For each element, whether it has more than one row's bit."""
    rows = taint & ROWS
    return rows & (rows - 1) != 0


def varies_along(taint: Taint, axis: int) -> bool:
    """Whether elements of different rows lie along an axis."""
    return bool(taint.ndim and has_several_rows(union(taint, [axis % taint.ndim])).any())


def normalize(taint: Taint, keeps: int = 0, several: int = MIXED) -> Taint:
    """The taint of a value that is computed from elements with these bits.

    A statistic stays what it is if its flags are among `keeps`, and is otherwise `MIXED`. A value
    that depends on several rows gets the flags `several` in place of their bits.
    """
    if not bits_of(taint) & STATISTIC and not has_several_rows(taint).any():
        return taint
    statistic, rows = taint & STATISTIC, taint & ROWS
    combines_rows = has_several_rows(taint) | ((statistic != 0) & (rows != 0))
    statistic = np.where(statistic & ~(keeps | COUNT), MIXED, statistic & keeps)
    statistic = np.where(combines_rows, statistic | several, statistic)
    statistic = np.where(statistic & MIXED, MIXED, statistic)
    return np.where(statistic, statistic | taint & UNKNOWN, taint).astype(np.int32)


def existence_flag(test: Callable[[int], object]) -> int:
    """`SOME` or `NONE` if a test of a count only asks whether it is zero; else `MIXED`."""
    at_zero, *elsewhere = (bool(test(count)) for count in (0, 1, 2**62))
    if at_zero in elsewhere:
        return MIXED
    return NONE if at_zero else SOME
