"""`slicer_for`: chooses the slicer for a call."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import lru_cache
from weakref import WeakValueDictionary

import numpy as np
import torch

from fxpipe.ir.axis_rules.axis_map import AxisMap, Reduction
from fxpipe.ir.axis_rules.kinds import AdvancedIndex, Along, Fill
from fxpipe.ir.axis_rules.reshape import Reshape
from fxpipe.ir.axis_rules.table import rule_for
from fxpipe.ir.graph import AtenCall, InnerTensor, leaves_of
from fxpipe.lazy.graph import Call, Signature
from fxpipe.lazy.slicing.attention import AttentionSlicer, RowSlicer, VisibleKeysSlicer
from fxpipe.lazy.slicing.constants import HostArray, read
from fxpipe.lazy.slicing.indexing import INDEX_ARGUMENTS, LOOKUPS, advanced_index_slicer
from fxpipe.lazy.slicing.labelled import LabelledSlicer, SizedSlicer, TemplateSlicer, axis_map_of
from fxpipe.lazy.slicing.losses import ClassLossSlicer, CtcLossSlicer
from fxpipe.lazy.slicing.moves import MOVES
from fxpipe.lazy.slicing.pieces import aten_of
from fxpipe.lazy.slicing.reshapes import ReinterpretSlicer, ReshapeSlicer
from fxpipe.lazy.slicing.slicer import Slicer
from fxpipe.lazy.slicing.visibility import (
    Visibility,
    is_row_maximum,
    is_row_softmax,
    visibility_of_scores,
    visibility_of_weights,
)

# Operators, as `AtenCall.name` has them
_CLASS_LOSSES = {"cross_entropy_loss", "nll_loss_forward", "nll_loss2d_forward"}
_SIZED = {"expand", "native_group_norm", "affine_grid_generator"}
_TEMPLATED = {
    *("fill", "zero", "empty_like", "zeros_like", "ones_like", "full_like", "rand_like"),
    *("randn_like", "new_empty", "new_zeros", "new_ones", "new_full"),
}
_NOT_SLICED = {"cudnn_affine_grid_generator"}
_COUNTS = {
    "any",
    "count_nonzero",
    "nansum",
}  # they add up as sums do, where a sum of booleans is "or"

# A slicer that has read constants lives only as long as its users keep it.
_in_use: WeakValueDictionary[Hashable, Slicer] = WeakValueDictionary()


def slicer_for(call: Call) -> Slicer:
    """Calls with one signature get the same slicer, if the constants that it reads are equal.

    Call this within `constants.reading_once`, or it reads them anew for each call.
    """
    signature = call.signature
    if hasattr(signature.target, "slicer"):
        return signature.target.slicer(call)
    aten = signature.aten
    if aten is None or not aten.inputs or not aten.outputs:
        return _by_signature(signature)
    weights = tuple(index for index, value in enumerate(call.inputs) if value.weight is not None)
    return _by_values(call, aten, weights) or _by_signature(signature, weights)


def _by_values(call: Call, aten: AtenCall, weights: tuple[int, ...]) -> Slicer | None:
    """The slicer for a call whose indices, mask or targets are constants."""
    signature, name, first = call.signature, aten.name, call.inputs[aten.inputs[0].id]
    if name == "scaled_dot_product_attention":
        mask = aten.arguments["attn_mask"] and call.inputs[aten.arguments["attn_mask"].id]
        visible = visibility_of_scores(mask) if mask else None
        return _shared(
            AttentionSlicer, signature, visible, bool(mask) and mask.constant is not None
        )
    if name in ("matmul", "bmm") and all(len(tensor.shape) > 1 for tensor in aten.inputs):
        visible = visibility_of_weights(first)
        return visible and _shared(_weighted_sum, signature, visible)
    if is_row_softmax(aten) or is_row_maximum(aten):
        visible = visibility_of_scores(first)
        return visible and _shared(RowSlicer, signature, visible)
    if name in _CLASS_LOSSES:
        target = call.inputs[aten.arguments["target"].id].constant
        if (
            target is None
            or target.is_floating_point()
            or target.dim() + 1 != len(first.meta.shape)
        ):
            return None
        return _shared(_class_loss, signature, read(target)) if target.dim() else None
    if name == "ctc_loss" and len(first.meta.shape) == 3:
        lengths = aten.arguments["target_lengths"]
        if not isinstance(lengths, InnerTensor):
            return _shared(_ctc_loss, signature, HostArray(np.array(lengths)))
        constant = call.inputs[lengths.id].constant
        return None if constant is None else _shared(_ctc_loss, signature, read(constant))
    if LOOKUPS.find(aten.op) and first.meta.shape and all(all(t.shape) for t in aten.inputs):
        tensors = leaves_of([aten.arguments.get(key) for key in INDEX_ARGUMENTS], InnerTensor)
        constants = {tensor.id: call.inputs[tensor.id].constant for tensor in tensors}
        if first.weight is not None and name in ("embedding", "index", "index_select"):
            return None  # a table of weights is read whole, so that its gradient is an ordinary one
        known = tuple((i, read(tensor)) for i, tensor in constants.items() if tensor is not None)
        return _shared(_lookup, signature, known, len(known) == len(tensors))
    return None


def _shared(make: Callable[..., Slicer], *arguments: Hashable) -> Slicer:
    key = make, *arguments
    if (slicer := _in_use.get(key)) is None:
        slicer = _in_use[key] = make(*arguments)
    return slicer


def _weighted_sum(signature: Signature, visible: Visibility) -> Slicer:
    rule = rule_for(aten_of(signature).op)
    assert rule is not None
    return VisibleKeysSlicer(signature, axis_map_of(signature, rule), visible)


def _class_loss(signature: Signature, target: HostArray) -> Slicer:
    return ClassLossSlicer(signature, target.array)


def _ctc_loss(signature: Signature, target_lengths: HostArray) -> Slicer:
    return CtcLossSlicer(signature, target_lengths.array)


def _lookup(
    signature: Signature, known: tuple[tuple[int, HostArray], ...], is_complete: bool
) -> Slicer:
    op, indices = aten_of(signature).op, {index: values.array for index, values in known}
    describe = LOOKUPS.find(op) if is_complete else None
    if describe and (slicer := describe(_by_signature(signature), indices)):
        return slicer
    if isinstance(rule_for(op), AdvancedIndex):
        return advanced_index_slicer(signature, indices)
    return _by_signature(signature)


@lru_cache(maxsize=8192)
def _by_signature(signature: Signature, weights: tuple[int, ...] = ()) -> Slicer:
    """The slicer that reads no values. `weights` has the inputs that are parameters."""
    call = signature.aten
    if call is None or not call.inputs or not call.outputs or call.name in _NOT_SLICED:
        return Slicer(signature)
    move = MOVES.find(call.op) if call.inputs[0].shape or call.name == "stack" else None
    if move and (slicer := move(signature)):
        return slicer
    is_count = call.name in _COUNTS and call.outputs[0].dtype != torch.uint8
    match rule := Along(Reduction.SUM) if is_count else rule_for(call.op):
        case None:
            return Slicer(signature)
        case Reshape():
            return (ReinterpretSlicer if rule.reinterprets(call) else ReshapeSlicer)(signature)
        case AdvancedIndex():
            return advanced_index_slicer(signature, {})
        case Fill():
            inputs = tuple((None,) * len(meta.shape) for meta in signature.inputs)
            axis_map = AxisMap(inputs, (tuple(range(len(call.outputs[0].shape))),))
        case _:
            axis_map = axis_map_of(signature, rule)
    if call.name in _TEMPLATED:
        return TemplateSlicer(signature, axis_map)
    if call.name in _SIZED:
        return SizedSlicer(signature, axis_map)
    # A layer reads its weights whole, so that their gradients are ordinary ones.
    is_layer = call.name == "embedding" or Reduction.CONTRACTION in axis_map.reductions.values()
    return LabelledSlicer(signature, axis_map, pinned=weights if is_layer else ())
