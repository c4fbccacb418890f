"""Guesses which axes of a call's tensors vary with the batch, and which of those belong together.

A recorded call has only numbers for sizes. A wrong guess does no harm, since probes then find that
the size cannot change, or that its positions are not independent.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fxpipe.ir.graph import TensorMeta

PatternSize = int | tuple[int, ...]  # a constant, or a product of variables by their numbers


class SizePattern(NamedTuple):
    """The shapes of a call's tensors in terms of variables, and the value of each."""

    shapes: tuple[tuple[PatternSize, ...], ...]
    sizes: tuple[int, ...]


def guess_pattern(
    metas: Sequence[TensorMeta], data: Sequence[int], main: int | None
) -> SizePattern:
    """The variables are the leading axes of the `main` tensor. Only the tensors numbered in `data`
    may have them."""
    if main is None:
        return SizePattern(tuple(meta.shape for meta in metas), ())
    leading = metas[main].shape[: _leading_axes(metas[main])]
    axes = [axis for axis, size in enumerate(leading) if size > 1]
    sizes = tuple(leading[axis] for axis in axes)
    shapes = tuple(
        _match(meta, sizes, axes if len(meta.shape) == len(metas[main].shape) else [])
        if index in data
        else meta.shape
        for index, meta in enumerate(metas)
    )
    return SizePattern(shapes, sizes)


def _leading_axes(meta: TensorMeta) -> int:
    """The last axis of a matrix of real numbers is taken for features."""
    return len(meta.shape) - (meta.dtype.is_floating_point and len(meta.shape) > 1)


def _match(
    meta: TensorMeta, sizes: Sequence[int], places: Sequence[int]
) -> tuple[PatternSize, ...]:
    """Finds the variables in a shape, in their order. `places` has the axis to expect each at."""
    shape: list[PatternSize] = list(meta.shape)
    unused = list(range(len(sizes)))
    for axis, size in enumerate(meta.shape[: _leading_axes(meta)]):
        same = [(number,) for number in unused if sizes[number] == size]
        expected = [(number,) for (number,) in same if places and places[number] == axis]
        prefixes = (tuple(range(count)) for count in range(2, len(sizes) + 1) if axis == 0)
        flattened = [numbers for numbers in prefixes if math.prod(sizes[: len(numbers)]) == size]
        if found := expected or same or flattened:
            shape[axis] = found[0]
            unused = [number for number in unused if number > found[0][-1]]
    if len(shape) > 2 and meta.shape[-1] == meta.shape[-2] and meta.shape[1] == 1:
        shape[-1] = shape[-2]  # an attention mask
    return tuple(shape)
