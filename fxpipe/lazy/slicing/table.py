"""`slicer_for`: chooses the slicer for a call."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from weakref import WeakValueDictionary

import numpy as np
import torch

from fxpipe.ir.axis_rules.axis_map import AxisMap, Reduction
from fxpipe.ir.axis_rules.kinds import AdvancedIndex, Along, Fill
from fxpipe.ir.axis_rules.operator_table import OperatorTable
from fxpipe.ir.axis_rules.reshape import Reshape
from fxpipe.ir.axis_rules.table import rule_for
from fxpipe.ir.graph import AtenCall, InnerTensor, leaves_of
from fxpipe.lazy.graph import Call, Signature, Value, per_signature
from fxpipe.lazy.slicing.attention import AttentionSlicer, RowSlicer, VisibleKeysSlicer
from fxpipe.lazy.slicing.constants import HostArray, read
from fxpipe.lazy.slicing.indexing import LOOKUPS, advanced_index_slicer
from fxpipe.lazy.slicing.labelled import (
    DenseSlicer,
    LabelledSlicer,
    SizedSlicer,
    TemplateSlicer,
    in_signature_order,
)
from fxpipe.lazy.slicing.lookups import BagSlicer
from fxpipe.lazy.slicing.losses import ClassLossSlicer, CtcLossSlicer
from fxpipe.lazy.slicing.masks import is_along_keys, visibility_of_scores, visibility_of_weights
from fxpipe.lazy.slicing.moves import MOVES
from fxpipe.lazy.slicing.pieces import aten_of
from fxpipe.lazy.slicing.reshapes import ReinterpretSlicer, ReshapeSlicer
from fxpipe.lazy.slicing.slicer import Slicer
from fxpipe.lazy.slicing.visibility import Visibility

# Gives a call's slicer from its constants, or None if they tell nothing.
ValueRule = Callable[[Call, AtenCall], Slicer | None]


def slicer_for(call: Call) -> Slicer:
    """Calls with one signature get the same slicer, if the constants that it reads are equal.

    Call this within `constants.reading_once`, or it reads them anew for each call.
    """
    signature = call.signature
    rule, plain = _rules_for(signature)
    if plain is None:
        return signature.target.slicer(call)  # type: ignore[attr-defined]
    return (rule and rule(call, aten_of(signature))) or plain


@per_signature
def _rules_for(signature: Signature) -> tuple[ValueRule | None, Slicer | None]:
    """The rule that reads values, and the slicer without them. A foreign call has its own."""
    if hasattr(signature.target, "slicer"):
        return None, None
    call = signature.aten
    if call is None or not call.inputs or not call.outputs:
        return None, Slicer(signature)
    return _VALUE_RULES.find(call.op), _plain_slicer(signature, call)


# Slicers that follow from the signature

_LABELLED: OperatorTable[Callable[[Signature, AxisMap], Slicer]] = OperatorTable()
_LABELLED.register("expand affine_grid_generator")(SizedSlicer)
_LABELLED.register(
    "native_group_norm nll_loss2d_forward _cdist_forward max_unpool2d max_unpool3d "
    "lstm gru rnn_tanh rnn_relu"
)(DenseSlicer)
_LABELLED.register(
    "fill zero empty_like zeros_like ones_like full_like rand_like randn_like "
    "new_empty new_zeros new_ones new_full"
)(TemplateSlicer)
_LABELLED.register("cudnn_affine_grid_generator")(lambda signature, _: Slicer(signature))
_COUNTS = "any", "count_nonzero", "nansum"  # they add up as sums do; for booleans that is "or"


def _plain_slicer(signature: Signature, call: AtenCall) -> Slicer:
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
            axis_map = in_signature_order(rule.axis_map(call), call)
    return (_LABELLED.find(call.op) or LabelledSlicer)(signature, axis_map)


def _plain(signature: Signature) -> Slicer:
    return _rules_for(signature)[1] or Slicer(signature)


def _axis_map(signature: Signature) -> AxisMap:
    plain = _plain(signature)
    assert isinstance(plain, LabelledSlicer), signature.target
    return plain.axis_map


# Slicers that follow from values. Each lives only as long as its users keep it.

_VALUE_RULES: OperatorTable[ValueRule] = OperatorTable()
_in_use: WeakValueDictionary[Hashable, Slicer] = WeakValueDictionary()


def _shared(make: Callable[..., Slicer], *arguments: Hashable) -> Slicer:
    key = make, *arguments
    if (slicer := _in_use.get(key)) is None:
        slicer = _in_use[key] = make(*arguments)
    return slicer


def _input(call: Call, tensor: InnerTensor) -> Value:
    return call.inputs[tensor.id]


@_VALUE_RULES.register("addmm baddbmm mv addmv")
def _layer(call: Call, aten: AtenCall) -> Slicer | None:
    """A layer reads its weights whole, so that their gradients are ordinary ones."""
    weights = tuple(index for index, value in enumerate(call.inputs) if value.weight is not None)
    return _shared(_with_whole_weights, call.signature, weights) if weights else None


def _with_whole_weights(signature: Signature, weights: tuple[int, ...]) -> Slicer:
    return LabelledSlicer(signature, _axis_map(signature), pinned=weights)


@_VALUE_RULES.register("matmul bmm mm")
def _product(call: Call, aten: AtenCall) -> Slicer | None:
    if (layer := _layer(call, aten)) or len(aten.inputs[1].shape) < 2:
        return layer
    visible = visibility_of_weights(_input(call, aten.inputs[0]))
    return _shared(_weighted_sum, call.signature, visible) if visible else None


def _weighted_sum(signature: Signature, visible: Visibility) -> Slicer:
    return VisibleKeysSlicer(signature, _axis_map(signature), visible)


@_VALUE_RULES.register("scaled_dot_product_attention")
def _attention(call: Call, aten: AtenCall) -> Slicer:
    if aten.arguments["attn_mask"] is None:
        return _shared(AttentionSlicer, call.signature, None, False)
    mask = _input(call, aten.arguments["attn_mask"])
    visible = visibility_of_scores(mask)
    return _shared(AttentionSlicer, call.signature, visible, mask.constant is not None)


@_VALUE_RULES.register("_softmax _safe_softmax max amax logsumexp")
def _across_scores(call: Call, aten: AtenCall) -> Slicer | None:
    visible = visibility_of_scores(call.inputs[0]) if is_along_keys(aten) else None
    return _shared(RowSlicer, call.signature, visible) if visible else None


@_VALUE_RULES.register("sum")
def _sum(call: Call, aten: AtenCall) -> Slicer | None:
    """Only a softmax that is spelt out, since other sums have terms."""
    weights = call.inputs[0]
    origin = weights.call and weights.call.signature.aten
    if not origin or origin.name != "exp" or not is_along_keys(aten):
        return None
    visible = visibility_of_weights(weights)
    return _shared(RowSlicer, call.signature, visible) if visible else None


@_VALUE_RULES.register("cross_entropy_loss nll_loss_forward nll_loss2d_forward")
def _class_loss(call: Call, aten: AtenCall) -> Slicer | None:
    target, logits = _input(call, aten.arguments["target"]).constant, aten.inputs[0]
    if target is None or target.is_floating_point() or len(logits.shape) < 2:
        return None
    return _shared(ClassLossSlicer, call.signature, read(target))


@_VALUE_RULES.register("ctc_loss")
def _ctc_loss(call: Call, aten: AtenCall) -> Slicer | None:
    lengths = aten.arguments["target_lengths"]
    if len(aten.inputs[0].shape) < 3:
        return None
    if not isinstance(lengths, InnerTensor):
        return _shared(CtcLossSlicer, call.signature, HostArray(np.array(lengths)))
    constant = _input(call, lengths).constant
    return None if constant is None else _shared(CtcLossSlicer, call.signature, read(constant))


@_VALUE_RULES.register("_embedding_bag _embedding_bag_forward_only")
def _bags(call: Call, aten: AtenCall) -> Slicer | None:
    offsets = _input(call, aten.arguments["offsets"]).constant
    if offsets is None or aten.arguments["scale_grad_by_freq"]:
        return None
    return _shared(BagSlicer, call.signature, read(offsets))


@_VALUE_RULES.register(" ".join(LOOKUPS.entries))
def _lookup(call: Call, aten: AtenCall) -> Slicer | None:
    if not aten.inputs[0].shape or not all(all(tensor.shape) for tensor in aten.inputs):
        return None
    if call.inputs[0].weight is not None and aten.name in ("embedding", "index", "index_select"):
        return _layer(call, aten) if aten.name == "embedding" else None  # it reads a table
    given = [aten.arguments.get(name) for name in ("index", "indices", "mask")]
    indices = {tensor.id: _input(call, tensor).constant for tensor in leaves_of(given, InnerTensor)}
    known = tuple((i, read(index)) for i, index in indices.items() if index is not None)
    return _shared(_with_indices, call.signature, known, len(known) == len(indices))


def _with_indices(
    signature: Signature, known: tuple[tuple[int, HostArray], ...], is_complete: bool
) -> Slicer:
    op, indices = aten_of(signature).op, {index: values.array for index, values in known}
    describe = LOOKUPS.find(op) if is_complete else None
    if describe and (slicer := describe(_plain(signature), indices)):
        return slicer
    if isinstance(rule_for(op), AdvancedIndex):
        return advanced_index_slicer(signature, indices)
    return _plain(signature)
