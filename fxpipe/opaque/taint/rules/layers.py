"""Taint rules for matrix products, normalisation, losses and recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir.axis_rules import table
from fxpipe.ir.graph import leaves_of
from fxpipe.opaque.taint.bits import (
    COUNT,
    MIXED,
    PACKED,
    POSITION,
    ROWS,
    STATISTIC,
    TOTAL,
    UNKNOWN,
    Taint,
    bits_of,
    has_several_rows,
    normalize,
    uniform,
    union,
)
from fxpipe.opaque.taint.rules.common import TaintedCall, from_all_inputs, join, rule
from fxpipe.opaque.taint.rules.elementwise import pointwise


@rule("_embedding_bag _embedding_bag_forward_only")
def _embedding_bag(call: TaintedCall) -> list[Taint]:
    """Each bag depends on its own items."""
    others = (call.taint(call[name]) for name in ("weight", "offsets"))
    if bits_of(*others) & ~POSITION or call["scale_grad_by_freq"]:
        return from_all_inputs(call)
    items = call.taint(call["indices"]) | call.taint(call["per_sample_weights"])
    bags = np.split(items, call["offsets"].tolist())[1 : 1 + len(call.outputs[0])]
    taint = normalize(np.array([bits_of(bag) for bag in bags], np.int32))
    return [taint[:, None], *call.for_each_output(UNKNOWN)[1:]]


@rule("mm addmm bmm baddbmm mv addmv")
def _matmul(call: TaintedCall) -> list[Taint]:
    """A product that sums over rows is a `TOTAL`, as the gradient of a weight is."""
    *bias, left, right = map(call.taint, call.inputs)
    is_vector = right.ndim == 1
    right = right[:, None] if is_vector else right
    factors = [union(left, [left.ndim - 1]), union(right, [right.ndim - 2])]
    terms = union(left, [left.ndim - 2]) | union(right, [right.ndim - 1]).swapaxes(-1, -2)
    # Each term of the sum has to come from one row, or from one total and a constant.
    found = [bits_of(left), bits_of(right)]
    scales = not all(bits & (ROWS | STATISTIC) for bits in found)
    is_linear = scales or not (has_several_rows(terms).any() or (found[0] | found[1]) & STATISTIC)
    product = normalize(join(factors), TOTAL if scales else 0, TOTAL if is_linear else MIXED)
    product = product[..., 0] if is_vector else product
    return [normalize(join([product, *bias]), 0 if bias else TOTAL)]


@rule("_grouped_mm")
def _grouped_mm(call: TaintedCall) -> list[Taint]:
    """Each token is multiplied by its group's matrix, if the groups are not cut short."""
    left, right, offsets = (call.taint(call[name]) for name in ("self", "mat2", "offs"))
    if bits_of(offsets) & STATISTIC not in (0, TOTAL | COUNT) or bits_of(left, right) & MIXED:
        return call.for_each_output(MIXED)
    if left.ndim == right.ndim == 2:  # the gradient of the matrices
        return call.for_each_output(TOTAL)
    if bits_of(right, call.taint(call["bias"])) or not bits_of(offsets) & (COUNT | UNKNOWN):
        return from_all_inputs(call)
    return [normalize(union(left, [left.ndim - 1]))]


@rule(table.BATCH_NORMS)
def _batch_norm(call: TaintedCall) -> list[Taint]:
    """In training, each channel depends on all of its elements."""
    taint, *others = map(call.taint, call.inputs)
    if call["training"]:
        taint = union(taint, [axis for axis in range(taint.ndim) if axis != 1])
    channels = join(others).reshape(-1, *[1] * (taint.ndim - 2))
    return [normalize(taint | channels), *call.for_each_output(UNKNOWN)[1:]]


@rule(table.POINTWISE_LOSSES)
def _loss(call: TaintedCall) -> list[Taint]:
    return pointwise(call) if call["reduction"] == 0 else from_all_inputs(call)


@rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(call: TaintedCall) -> list[Taint]:
    scores, (whole, total_weight) = call.taint(call["self"]), from_all_inputs(call)
    if call["reduction"] != 0 or scores.ndim < 2:
        return [whole, total_weight]
    others = call.taint(call["target"]) | bits_of(call.taint(call["weight"]))
    return [normalize(union(scores, [1])[:, 0] | others), total_weight]


def _by_sequence(call: TaintedCall, inputs: dict[str, int], outputs: Sequence[int]) -> list[Taint]:
    """For a layer that treats sequences independently, given their axis in each input and
    result."""
    taints = []
    for name, item in call.aten.arguments.items():
        for taint in map(call.taint, leaves_of(item, Tensor)):
            kept = inputs[name] % taint.ndim if name in inputs else None
            taints.append(union(taint, set(range(taint.ndim)) - {kept}).reshape(-1))  # type: ignore[arg-type]
    taint, results = normalize(join(taints)), call.for_each_output(UNKNOWN)
    for i, (axis, output) in enumerate(zip(outputs, call.outputs, strict=False)):
        if output.numel():
            results[i] = taint.reshape(-1, *[1] * (output.dim() - 1 - axis % output.dim()))
    return results


@rule("mkldnn_rnn_layer")
def _rnn_layer(call: TaintedCall) -> list[Taint]:
    return _by_sequence(call, {"input": 1, "hx_": -2, "cx_": -2}, (1, -2, -2))


@rule("_cudnn_rnn miopen_rnn")
def _rnn(call: TaintedCall) -> list[Taint]:
    if call["batch_sizes"]:  # packed sequences, whose lengths come as Python numbers
        return call.for_each_output(UNKNOWN)
    axis = 0 if call["batch_first"] else 1
    return _by_sequence(call, {"input": axis, "hx": 1, "cx": 1}, (axis, 1, 1))


@rule("_ctc_loss")
def _ctc_loss(call: TaintedCall) -> list[Taint]:
    if call["targets"].dim() < 2:
        return from_all_inputs(call)
    axes = {"log_probs": 1, "targets": 0, "input_lengths": 0, "target_lengths": 0}
    return _by_sequence(call, axes, (0,))


@rule("_pack_padded_sequence")
def _pack(call: TaintedCall) -> list[Taint]:
    taint = torch.from_numpy(call.taint(call["input"]).copy())
    packed, _ = call.aten.op(taint, call["lengths"], call["batch_first"])
    return [packed.numpy() | PACKED, uniform(TOTAL | COUNT, ())]
