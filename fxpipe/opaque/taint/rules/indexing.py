"""Taint rules for selecting, sorting and indexing, which take rows apart and put them back.

This is how a mixture of experts routes its tokens. The rules move taints as the operation moves the
values, mark what has left its place as `PACKED`, and clear that mark when it returns.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir.axis_rules.axis_map import named_axes
from fxpipe.opaque.taint.bits import (
    COUNT,
    MIXED,
    NONE,
    PACKED,
    POSITION,
    ROWS,
    SOME,
    STATISTIC,
    TOTAL,
    UNKNOWN,
    Taint,
    bits_of,
    has_several_rows,
    normalize,
    uniform,
    union,
    varies_along,
)
from fxpipe.opaque.taint.rules.common import TaintedCall, from_all_inputs, join, rule


@rule("sort")
def _sort(call: TaintedCall) -> list[Taint]:
    """Elements of several rows keep their own taints, and their indices are a `POSITION`."""
    taint, axis = call.taint(call["self"]), call["dim"]
    if not varies_along(taint, axis) or bits_of(taint) & STATISTIC:
        return call.for_each_output(normalize(union(taint, named_axes(call.aten))))
    moved = np.take_along_axis(taint, call.outputs[1].numpy(force=True), axis)
    # Sorting a permutation gives its inverse, which puts the elements back in their places.
    moved = moved & ~PACKED if bits_of(taint) & POSITION else moved | PACKED
    return [moved, moved | POSITION]


@rule("repeat_interleave")
def _repeat_interleave(call: TaintedCall) -> list[Taint]:
    """The result is a list of indices into `repeats`."""
    taint = call.taint(call["repeats"])
    if bits_of(taint) & STATISTIC == TOTAL | COUNT:
        return call.for_each_output(PACKED)
    if not varies_along(taint, 0):
        return from_all_inputs(call)
    return [taint[call.outputs[0].numpy(force=True)] | POSITION | PACKED]


class _Index(NamedTuple):
    """One index tensor, and its taint."""

    values: Any  # an array of integers
    taint: Taint


def _mask_coordinates(mask: Tensor, taint: Taint) -> list[_Index]:
    """The coordinates of a mask's true elements."""
    places = np.nonzero(np.atleast_1d((mask != 0).numpy(force=True)))
    taint, found = np.atleast_1d(taint), bits_of(taint)
    if found & STATISTIC in (SOME, NONE, TOTAL | COUNT) and not found & ROWS:
        return [_Index(place, uniform(PACKED, place.shape)) for place in places]
    if found & (STATISTIC | POSITION):
        return [_Index(place, uniform(MIXED, place.shape)) for place in places]
    varying = [varies_along(taint, axis) for axis in range(taint.ndim)]
    chosen = taint[places] | PACKED if any(varying) else uniform(found, places[0].shape)
    return [
        _Index(place, chosen | POSITION if varies else chosen)
        for place, varies in zip(places, varying, strict=True)
    ]


@rule("nonzero")
def _nonzero(call: TaintedCall) -> list[Taint]:
    columns = [index.taint for index in _mask_coordinates(call["self"], call.taint(call["self"]))]
    return [np.stack(columns, -1)[:, : call["self"].dim()]]


class _Indexing:
    """Any of the indexing operations, as NumPy's advanced indexing of one tensor."""

    def __init__(self, call: TaintedCall, tensor: Tensor) -> None:
        self.call = call
        self.taint = np.atleast_1d(call.taint(tensor))  # of the tensor that is indexed
        per_axis = self._indices_per_axis(tensor)
        self.key: Any = tuple(slice(None) if index is None else index.values for index in per_axis)
        self.axes = [axis for axis, index in enumerate(per_axis) if index is not None]
        self.indices = [index for index in per_axis if index is not None]  # for those axes
        self.index_taint = join([index.taint for index in self.indices])

    def _indices_per_axis(self, tensor: Tensor) -> list[_Index | None]:
        """None for an axis that is taken whole."""
        call = self.call
        if call["mask"] is not None:
            mask = call["mask"].expand(torch.broadcast_shapes(call["mask"].shape, tensor.shape))
            self.taint = np.broadcast_to(self.taint, mask.shape or (1,))
            return [*_mask_coordinates(mask, call.taint(mask))]
        if call["index"] is None:
            given = call["indices"] if isinstance(call["indices"], list) else [call["indices"]]
            return [index for item in given for index in self._expand(item)]
        axis, (index,) = call["dim"] % self.taint.ndim, self._expand(call["index"])
        assert index is not None
        index = _Index(*map(np.atleast_1d, index))
        if not call.name.startswith(("gather", "scatter")):
            return [*[None] * axis, index]
        grid = np.indices(index.values.shape, sparse=True)
        others = [_Index(values, uniform(0, values.shape)) for values in grid]
        return [*others[:axis], index, *others[axis + 1 :]]

    def _expand(self, item: Tensor | None) -> Sequence[_Index | None]:
        if item is None:
            return [None]
        if item.dtype in (torch.bool, torch.uint8):
            return _mask_coordinates(item, self.call.taint(item))
        return [_Index(item.numpy(force=True), self.call.taint(item))]

    def spread_index_taint(self) -> Taint:
        """The indices' taint, shaped to broadcast against the indexed elements."""
        are_adjacent = self.axes[-1] - self.axes[0] < len(self.axes)
        before = self.axes[0] if are_adjacent else 0
        after = self.taint.ndim - len(self.axes) - before
        return self.index_taint.reshape((*[1] * before, *self.index_taint.shape, *[1] * after))

    def addresses_rows_by_value(self) -> bool:
        """Whether a row's own data says which row to read or write."""
        return any(
            bits_of(index.taint) & ROWS
            and not bits_of(index.taint) & POSITION
            and varies_along(self.taint, axis)
            for axis, index in zip(self.axes, self.indices, strict=True)
        )

    def may_collide(self) -> bool:
        """Whether two rows could name one element, even if in this batch they do not."""
        if bits_of(self.index_taint) & POSITION:
            return False
        # An index that depends on no row, such as an `arange`, keeps rows apart along its axes.
        fixed = [index.values.shape for index in self.indices if not bits_of(index.taint) & ROWS]
        apart = np.broadcast_shapes(*fixed, (1,) * self.index_taint.ndim)
        return any(size == 1 and varies_along(self.index_taint, a) for a, size in enumerate(apart))


@rule("index _unsafe_index index_select gather masked_select embedding")
def _gather(call: TaintedCall) -> list[Taint]:
    """Each element that is read carries its own taint, and that of its index."""
    if not call.outputs[0].numel():
        return call.for_each_output(0)
    indexing = _Indexing(call, call.inputs[0])
    if indexing.addresses_rows_by_value() or call["scale_grad_by_freq"]:
        return from_all_inputs(call)
    source, index = bits_of(indexing.taint), indexing.spread_index_taint()
    taken = indexing.taint[indexing.key] if source else np.int32(0)
    is_all_zeros = not source and call.inputs[0] in call.memory and not call.inputs[0].any()
    if (source & (ROWS | UNKNOWN) or is_all_zeros) and bits_of(index) & POSITION:  # a new order
        taken, index = taken & ~PACKED, index & ~POSITION
    taint = normalize(np.asarray(taken | index), 0 if bits_of(index) & STATISTIC else STATISTIC)
    return [taint if call.outputs[0].dim() else taint.reshape(())]


@rule(
    "index_put _index_put_impl _unsafe_index_put index_add index_copy index_fill index_reduce "
    "scatter scatter_add scatter_reduce masked_scatter"
)
def _scatter(call: TaintedCall) -> list[Taint]:
    """Each element that is written gets the taints of its value and its index. If several rows
    could add to one element, the result is a `TOTAL`."""
    target, name = call["self"], call.name
    indexing = _Indexing(call, target)
    given = next(call[key] for key in ("values", "source", "src", "value") if call[key] is not None)
    values, found = call.taint(given), bits_of(indexing.index_taint)
    if name == "masked_scatter":
        values = values.reshape(-1)[: indexing.index_taint.size]
    elif name.startswith("scatter") and values.ndim:
        values = values[tuple(map(slice, call["index"].shape or (1,)))]
    adds = name.endswith("add") or call["accumulate"] or call["reduce"] in ("add", "sum")
    if (
        found & STATISTIC
        or indexing.addresses_rows_by_value()
        or _assigns_in_order(indexing, values)
    ):
        return call.for_each_output(MIXED)
    if indexing.may_collide():
        total = TOTAL if bits_of(values) & (ROWS | TOTAL) else TOTAL | COUNT
        mixed = (bits_of(values, indexing.taint) & (MIXED | POSITION)) or not adds
        return call.for_each_output(MIXED if mixed else total)
    index, taint = indexing.spread_index_taint(), indexing.taint.copy()
    if found & POSITION:  # the elements go back to their own places
        values, index = values & ~PACKED, index & ~(POSITION | PACKED)
    if not adds and not call["reduce"]:
        taint[indexing.key] = 0
    if taint[indexing.key].size:
        values = values | index
        np.bitwise_or.at(
            taint, indexing.key, values.reshape(values.shape[-taint[indexing.key].ndim :])
        )
    if adds:
        taint = normalize(taint, keeps=TOTAL | COUNT, several=TOTAL)
    else:
        taint = normalize(taint, keeps=0 if call["reduce"] else STATISTIC)
    return [taint.reshape(target.shape)]


def _assigns_in_order(indexing: _Indexing, values: Taint) -> bool:
    """Whether a plain list of values goes to selected places in order, as images to their tokens.
    Which value a row gets then depends on the rows before it."""
    call, index = indexing.call, indexing.spread_index_taint()
    if call.name == "masked_scatter":  # even if this batch selects nothing
        source = call.taint(call["source"])
        is_selection = bits_of(source) & PACKED or not source.size
        return not is_selection and bool(has_several_rows(union(call.taint(call["mask"]))).any())
    if not bits_of(index) & PACKED or bits_of(values) & (PACKED | POSITION | UNKNOWN):
        return False
    axes = range(-min(values.ndim, index.ndim), 0)
    return any(values.shape[axis] > 1 and varies_along(index, axis) for axis in axes)
