"""Follows constant masks through the graph, to the scores and the weights of an attention.

A finite penalty hides a key only if no score can outweigh it. Products of queries and keys cannot.
But a learnt bias may be -inf for all other keys, so beside one only a penalty of -inf counts.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxpipe.ir.graph import AtenCall, leaves_of
from fxpipe.lazy.graph import Signature, Value
from fxpipe.lazy.slicing.constants import SameMemory, once, unexpanded
from fxpipe.lazy.slicing.visibility import Visibility, summarise
from fxpipe.passes.unpad.masks import hiding_gap

# Operators, as `AtenCall.name` has them
_RESHAPES = {"reshape", "view", "unsafe_view", "squeeze", "unsqueeze"}
_COPIES = {"clone", "alias", "detach", "to_copy"}
_VIEWS = _RESHAPES | {"expand", "permute", "transpose", "t", "slice", "select"}
_MOVES = {"embedding", "index", "index_select", "gather", "cat", "constant_pad_nd", "repeat"}
# Whatever these read, their results hide no key.
_SCORES = {"matmul", "bmm", "mm", "linear", "addmm", "convolution", "tanh", "sigmoid"}
# These take scores to scores, and do to a mask among them what they would do to the mask alone.
_POINTWISE = _COPIES | {
    *("add", "sub", "mul", "div", "neg", "masked_fill", "where", "maximum", "minimum", "clamp"),
    *("clamp_min", "clamp_max"),
}
_DEEPEST = 12  # calls that a mask is followed through
_LARGE = 1e9  # a factor that may turn scores into a mask
_MOST_ELEMENTS = 2**28  # of a mask that is put together from smaller ones


def visibility_of_scores(value: Value) -> Visibility | None:
    """For a mask, or for scores to which masks have been applied."""
    shape = value.meta.shape
    if len(shape) < 2 or shape[-1] < 2 or 0 in shape:
        return None
    call, inputs = _origin(value)
    if call is not None and _keeps_rows_of_scores(call):
        inner = visibility_of_scores(inputs[0])
        return inner and inner.reshaped(shape[:-1])
    if call is not None and call.name == "cat" and is_along_keys(call):
        inner = visibility_of_scores(inputs[0])  # the others are attention sinks
        if inner is not None and not inner.shared:
            return replace(inner, shared=range(inputs[0].meta.shape[-1], shape[-1]))
    if _subtracts_maximum(value):
        return visibility_of_scores(inputs[0])
    mask = _mask_in(value, _DEEPEST)
    return None if isinstance(mask, _Scores) else once(_visibility, mask, shape, value.meta.dtype)


def visibility_of_weights(value: Value, depth: int = _DEEPEST) -> Visibility | None:
    """For a value that is exactly zero at the hidden keys, such as the softmax of masked scores."""
    shape = value.meta.shape
    for _ in range(depth):  # the calls in between may merge or split the last axis
        call, inputs = _origin(value)
        if call is None or not _keeps_order(call):
            break
        value = inputs[0]
    if len(shape) < 2 or 0 in shape or value.meta.shape[-1:] != shape[-1:] or not depth:
        return None
    inner = _zeros_of(value, depth - 1) if len(value.meta.shape) > 1 else None
    return inner and inner.reshaped(shape[:-1])


def is_along_keys(call: AtenCall) -> bool:
    return call.named_axes in ([-1], [len(call.inputs[0].shape) - 1])


def _zeros_of(value: Value, depth: int) -> Visibility | None:
    shape = value.meta.shape
    call, inputs = _origin(value)
    if call is None or not inputs:
        return None if value.constant is None else _where(value, shape, is_zero=False)
    first, given = inputs[0], call.arguments
    match call.name:
        case "softmax" | "safe_softmax" if is_along_keys(call):
            return visibility_of_scores(first)
        case "exp" if _subtracts_maximum(first):
            return visibility_of_scores(first)
        case "slice" if not given["start"] and given["step"] == 1:  # which may drop the sinks
            inner = visibility_of_weights(first, depth) if is_along_keys(call) else None
            if inner is not None and inner.shared == range(shape[-1], first.meta.shape[-1]):
                return replace(inner, shared=range(0))
        case "dropout" | "native_dropout" if value.index == 0:
            return visibility_of_weights(first, depth)
        case "div" if first.meta.shape == shape and _is_alike_for_all_keys(inputs[1:]):
            return visibility_of_weights(first, depth)
        case "masked_fill" if first.meta.shape == shape and given["value"] == 0:
            return visibility_of_weights(first, depth) or _where(inputs[1], shape, is_zero=True)
        case "mul":
            inner = visibility_of_weights(first, depth) if first.meta.shape == shape else None
            return inner or _where(inputs[-1], shape, is_zero=False)
    return None


def _where(mask: Value, shape: tuple[int, ...], is_zero: bool) -> Visibility | None:
    """For weights that a constant makes zero: where it is true if `is_zero`, or else where not."""
    if mask.constant is None or mask.meta.shape[-1:] != shape[-1:]:
        return None
    return once(_visibility_of_factor, SameMemory(mask.constant), shape, is_zero)


def _visibility_of_factor(
    key: SameMemory, shape: tuple[int, ...], is_zero: bool
) -> Visibility | None:
    factor = unexpanded(key.tensor)[(None,) * (len(shape) - key.tensor.dim())]
    return summarise(factor == 0 if is_zero else factor != 0, shape)


def _is_alike_for_all_keys(values: Sequence[Value]) -> bool:
    return all(value.meta.shape[-1:] in ((), (1,)) for value in values)


def _subtracts_maximum(value: Value) -> bool:
    """Whether it is `scores - scores.amax(-1, keepdim=True)`, which changes no softmax."""
    call, inputs = _origin(value)
    if call is None or call.name != "sub" or call.arguments["alpha"] != 1:
        return False
    scores, maximum = inputs[0], _undetached(inputs[-1])
    call, inputs = _origin(maximum)
    if call is None or call.name not in ("max", "amax") or not is_along_keys(call):
        return False
    return call.arguments["keepdim"] and maximum.index == 0 and _undetached(inputs[0]) is scores


def _undetached(value: Value) -> Value:
    call, inputs = _origin(value)
    return inputs[0] if call is not None and call.name == "detach" else value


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
    tensor = _evaluate(mask, max(constants, key=Tensor.numel).device)
    gap = hiding_gap(dtype) if is_bounded else math.inf
    return None if tensor is None else summarise(tensor, shape, gap)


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
