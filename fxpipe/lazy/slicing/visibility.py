"""Which keys each query of an attention sees, as far as constant masks decide it.

A finite penalty hides a key only if no score can outweigh it. Products of queries and keys cannot.
But a learnt bias may be -inf for all other keys, so beside one only a penalty of -inf counts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir.graph import AtenCall, leaves_of
from fxpipe.lazy.graph import Signature, Value
from fxpipe.lazy.regions import Positions, Region, as_array, positions_of
from fxpipe.lazy.slicing.constants import HostArray, SameMemory, once, unexpanded
from fxpipe.lazy.slicing.slicer import Documents
from fxpipe.passes.unpad.masks import hiding_gap

# Operators, as `AtenCall.name` has them
_RESHAPES = {"reshape", "view", "unsafe_view", "squeeze", "unsqueeze"}
_COPIES = {"clone", "alias", "detach", "to_copy"}
_VIEWS = _RESHAPES | {"expand", "permute", "transpose", "t", "slice", "select"}
# Whatever these read, their results hide no key.
_SCORES = {"matmul", "bmm", "mm", "linear", "addmm", "convolution", "tanh", "sigmoid"}
# These take scores to scores, and do to a mask among them what they would do to the mask alone.
_POINTWISE = _COPIES | {
    *("add", "sub", "mul", "div", "neg", "masked_fill", "where", "maximum", "minimum", "clamp"),
    *("clamp_min", "clamp_max"),
}
_MOVES = {
    "embedding",
    "index",
    "index_select",
    "gather",
    "cat",
    "constant_pad_nd",
    "repeat",
    "flip",
}
_DEEPEST = 12  # calls between the scores and their softmax
_LARGE = 1e9  # a factor that may turn scores into a mask
_CHUNK = 2**24  # elements of a mask that are examined at once
_MOST_ELEMENTS = 2**28  # of a mask that is put together from smaller ones


@dataclass(frozen=True)
class Visibility:
    """For each query, a span of keys outside of which all of its weights are exactly zero."""

    shape: tuple[int, ...]  # of the queries: that of the scores without its last axis
    # Broadcasts to [4, *shape]: the span's start and stop; whether the mask does nothing but select
    # that span; and whether it hides every key, which a finite penalty makes all alike.
    table: HostArray
    shared: range = range(0)  # more keys, which every query sees

    def spans(self, queries: Region) -> np.ndarray:
        """The table for a region of the queries."""
        table = self.table.array
        for axis, positions in enumerate(queries, start=1):
            if table.shape[axis] > max(len(positions), 1):
                table = table.take(as_array(positions), axis)
        return table

    def keys(self, queries: Region) -> Positions:
        """The keys that any of these queries sees. For those that see none, any key will do."""
        start, stop = self.spans(queries)[:2].reshape(2, -1)
        ended = np.bincount(stop)
        seen = np.flatnonzero(np.cumsum(np.bincount(start, minlength=len(ended)) - ended))
        seen = seen if len(seen) else start[:1]
        return positions_of(np.concatenate([seen, as_array(self.shared)]))

    def broadcast_to(self, shape: tuple[int, ...]) -> Visibility:
        table = self.table.array
        padded = table.reshape(4, *[1] * (len(shape) - len(self.shape)), *table.shape[1:])
        return replace(self, shape=shape, table=HostArray(padded))

    def reshaped(self, shape: tuple[int, ...]) -> Visibility:
        if shape == self.shape:
            return self
        table = np.broadcast_to(self.table.array, (4, *self.shape)).reshape(4, *shape)
        return replace(self, shape=shape, table=HostArray(_collapsed(table)))

    def documents(self) -> Documents | None:
        """For self-attention, whose output has the axes of the scores."""
        table, length, leading = self.table.array, self.shape[-1], self.shape[:-1]
        if table.shape[-1] != length:
            return None
        varying = [axis for axis in range(len(leading)) if table.shape[axis + 1] > 1]
        row_axis = varying[0] if varying else 0 if len(leading) > 1 else None
        rows = leading[row_axis] if row_axis is not None else 1
        table = np.moveaxis(table, row_axis + 1, 1) if row_axis else table
        start, stop, _, is_blind = table.reshape(4, rows if varying else 1, -1, length)
        # A query that is masked out is padding, which stays with the document before it.
        start = np.where(is_blind, length, start).min(1)
        stop = np.where(is_blind, 0, stop).max(1)
        latest = np.maximum.accumulate(stop, axis=1)[:, :-1]
        earliest = np.minimum.accumulate(start[:, ::-1], axis=1)[:, ::-1][:, 1:]
        cuts = np.arange(1, length)
        is_cut = (latest > 0) & (latest <= cuts) & (earliest >= cuts) & (stop[:, 1:] > 0)
        if not is_cut.any():
            return None
        offsets = [np.array([0, *cuts[row], length]) for row in is_cut]
        return Documents(row_axis, len(leading), offsets * (rows // len(offsets)))


def visibility_of_scores(value: Value) -> Visibility | None:
    """For a mask, or for scores to which masks have been applied."""
    shape = value.meta.shape
    if len(shape) < 2 or shape[-1] < 2 or 0 in shape:
        return None
    call, inputs = _origin(value)
    if call is not None and _keeps_rows_of_scores(call):
        inner = visibility_of_scores(inputs[0])
        return inner and inner.reshaped(shape[:-1])
    if call is not None and call.name == "cat" and call.arguments["dim"] in (-1, len(shape) - 1):
        inner = visibility_of_scores(inputs[0])  # the others are attention sinks
        if inner is not None and not inner.shared:
            return replace(inner, shared=range(inputs[0].meta.shape[-1], shape[-1]))
    if call is not None and call.name == "sub" and _is_maximum_of(inputs[-1], inputs[0]):
        return visibility_of_scores(inputs[0])
    mask = _mask_in(value, _DEEPEST)
    return None if isinstance(mask, _Scores) else once(_visibility, mask, shape, value.meta.dtype)


def visibility_of_weights(value: Value) -> Visibility | None:
    """For the result of a softmax, and for what keeps its zeros."""
    shape = value.meta.shape
    for _ in range(_DEEPEST):
        call, inputs = _origin(value)
        if call is None or not inputs:
            return None
        source, result = inputs[0].meta.shape, value.meta.shape
        if is_row_softmax(call) and result[-1:] == shape[-1:]:
            inner = visibility_of_scores(inputs[0])
            return inner and inner.reshaped(shape[:-1])
        if call.name == "slice" and source[-1] > result[-1] == shape[-1]:
            is_prefix = not call.arguments["start"] and call.arguments["step"] == 1
            inner = visibility_of_weights(inputs[0]) if is_prefix else None
            if inner is None or inner.shared != range(result[-1], source[-1]):
                return None
            return replace(inner, shared=range(0)).reshaped(shape[:-1])  # it drops the sinks
        if not (_keeps_order(call) or (source == result and _keeps_zeros(call, value.index))):
            return None
        value = inputs[0]
    return None


def _origin(value: Value) -> tuple[AtenCall | None, Sequence[Value]]:
    """The operator that computes a value, and its inputs in the order of its schema."""
    if value.call is None or (call := value.call.signature.aten) is None:
        return None, ()
    return call, [value.call.inputs[tensor.id] for tensor in call.inputs]


def _keeps_order(call: AtenCall) -> bool:
    """Whether a call gives its input's elements in the same order, perhaps rounded."""
    if len(call.inputs) != 1 or not call.outputs[0].dtype.is_floating_point:
        return False
    source, result = call.inputs[0].shape, call.outputs[0].shape
    if call.name in ("permute", "transpose") and source:
        order = [axis for axis in call.axis_order if source[axis] != 1]
        return order == sorted(order)
    if call.name in ("expand", "slice"):
        return math.prod(source) == math.prod(result)
    is_reshape = call.name in _RESHAPES and call.inputs[0].dtype == call.outputs[0].dtype
    return is_reshape or call.name in _COPIES


def _keeps_rows_of_scores(call: AtenCall) -> bool:
    if not _keeps_order(call) or not call.inputs[0].dtype.is_floating_point:
        return False
    return call.inputs[0].shape[-1:] == call.outputs[0].shape[-1:]


def _keeps_zeros(call: AtenCall, output: int) -> bool:
    if call.name == "masked_fill":
        return call.arguments["value"] == 0
    return output == 0 and call.name in ("dropout", "native_dropout", "mul")


def _is_maximum_of(value: Value, scores: Value) -> bool:
    call, inputs = _origin(value)
    return call is not None and is_row_maximum(call) and value.index == 0 and inputs[0] is scores


def is_row_softmax(call: AtenCall) -> bool:
    return call.name in ("softmax", "safe_softmax") and _is_along_rows(call)


def is_row_maximum(call: AtenCall) -> bool:
    return call.name in ("max", "amax") and _is_along_rows(call) and call.arguments["keepdim"]


def _is_along_rows(call: AtenCall) -> bool:
    return call.named_axes in ([-1], [len(call.inputs[0].shape) - 1])


# The mask among some scores is what the same calls would give if all scores were zero.


@dataclass(frozen=True)
class _Scores:
    """A value in which no mask is known. Unless it is `bounded`, it may have one all the same."""

    rank: int
    dtype: torch.dtype
    bounded: bool


class _Applied(NamedTuple):
    signature: Signature
    inputs: tuple[Any, ...]


_Mask = SameMemory | _Scores | _Applied


def _mask_in(value: Value, depth: int) -> _Mask:
    if value.constant is not None:
        return SameMemory(value.constant)
    unknown = _Scores(len(value.meta.shape), value.meta.dtype, bounded=False)
    call, inputs = _origin(value)
    if value.call is None or call is None or not value.meta.dtype.is_floating_point or not depth:
        return unknown
    if call.name in _SCORES or (call.name == "baddbmm" and call.arguments["beta"] == 0):
        return replace(unknown, bounded=True)
    if call.name == "baddbmm" and call.arguments["beta"] == 1:
        return _mask_in(inputs[0], depth - 1) if len(inputs[0].meta.shape) == 3 else unknown
    if call.name not in _POINTWISE and call.name not in _VIEWS and call.name not in _MOVES:
        return unknown
    is_move = call.name in _MOVES
    data = [each for each in value.call.inputs if each.meta.dtype.is_floating_point or not is_move]
    masks = [_mask_in(each, depth - 1) for each in data]
    scores = [mask for mask in masks if isinstance(mask, _Scores)]
    if any(not mask.dtype.is_floating_point for mask in scores):  # as a condition is
        return unknown
    if call.name == "div" and len(masks) > 1 and not isinstance(masks[1], SameMemory):
        return unknown
    if len(scores) == len(masks):
        is_small = all(abs(number) < _LARGE for number in leaves_of(call.arguments, float))
        return replace(unknown, bounded=is_small and all(mask.bounded for mask in scores))
    is_product = call.name == "mul" and not any(isinstance(mask, SameMemory) for mask in masks)
    if is_move or (is_product and len(masks) > 1):
        return unknown
    return _Applied(value.call.signature, tuple(masks))


def _visibility(mask: _Mask, shape: tuple[int, ...], dtype: torch.dtype) -> Visibility | None:
    constants = [key.tensor for key in leaves_of(mask, SameMemory)]
    is_bounded = all(scores.bounded for scores in leaves_of(mask, _Scores))
    gap = hiding_gap(dtype) if is_bounded else math.inf
    tensor = _evaluate(mask, max(constants, key=Tensor.numel).device)
    if tensor is None or tensor.shape[-1] == 1:
        return None
    tensor = unexpanded(tensor)
    rows = tensor.expand(*tensor.shape[:-1], shape[-1]).flatten(0, -2)
    chunks = rows.split(max(_CHUNK // shape[-1], 1))
    table = torch.cat([_summary(chunk, gap) for chunk in chunks], dim=1).cpu().numpy()
    table = table.reshape(4, *tensor.shape[:-1])
    own_key = np.arange(table.shape[-1]).clip(max=shape[-1] - 1)
    table[:2] = np.where(table[1] > table[0], table[:2], own_key)  # an empty span in its document
    return Visibility(shape[:-1], HostArray(_collapsed(table)))


def _evaluate(mask: _Mask, device: torch.device) -> Tensor | None:
    """The mask, with size 1 along the axes that it is broadcast along. None if it is too large."""
    if isinstance(mask, SameMemory):
        return unexpanded(mask.tensor).to(device)
    if isinstance(mask, _Scores):
        return torch.zeros((1,) * mask.rank, dtype=mask.dtype, device=device)
    call, tensors = mask.signature.aten, [_evaluate(each, device) for each in mask.inputs]
    known = [tensor for tensor in tensors if tensor is not None]
    if call is None or len(known) < len(tensors):
        return None
    if call.name in _VIEWS:
        size = math.prod(call.inputs[0].shape)
        if call.name in _RESHAPES and size > _MOST_ELEMENTS:  # it may have to copy
            return None
        known = [known[0].expand(call.inputs[0].shape)]
    else:
        size = math.prod(torch.broadcast_shapes(*(tensor.shape for tensor in known)))
        if size > max(_MOST_ELEMENTS, *map(Tensor.numel, known)):
            return None
    return unexpanded(mask.signature.run(known, device)[0])


def _summary(rows: Tensor, gap: float) -> Tensor:
    """The table of a `Visibility`, for a matrix that has each query's mask."""
    if rows.dtype == torch.bool:
        visible = untouched = rows
        is_blind = ~rows.any(1)
    else:
        rows = rows.to(torch.promote_types(rows.dtype, torch.float32))
        highest = rows.amax(1, keepdim=True)
        visible = ~((rows == -math.inf) | (highest - rows >= gap))
        untouched, is_blind = rows == 0, highest[:, 0] <= -gap
    sees, length = visible.any(1), rows.shape[1]
    start = visible.to(torch.uint8).argmax(1)
    stop = torch.where(sees, length - visible.flip(1).to(torch.uint8).argmax(1), start)
    is_plain = sees & ((visible & untouched).sum(1) == stop - start)
    return torch.stack([start, stop, is_plain.long(), is_blind.long()])


def _collapsed(table: np.ndarray) -> np.ndarray:
    """A copy with size 1 along each axis of the queries along which it does not vary."""
    for axis in range(1, table.ndim):
        first = table.take([0], axis)
        table = first if (table == first).all() else table
    return np.array(table)
