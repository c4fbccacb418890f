"""The arithmetic in an ATen call. Only matrix products count: the rest is bound by memory."""

from __future__ import annotations

from fxpipe.ir.graph import AtenCall, InnerTensor, TensorMeta
from fxpipe.ir.sizes import SizePoint, evaluate, numel

_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "mv", "addmv")
_NO_KERNEL = ("unsafe_view", "empty", "empty_like")
LOOKUPS = ("embedding", "index", "gather", "nll_loss_forward")  # read only what they return


def flops(step: AtenCall, point: SizePoint) -> float:
    given = step.arguments
    produced = numel(step.outputs[0].shape, point)
    if step.name in (*_PRODUCTS, "grouped_mm"):
        left = step.inputs[-2 if step.name in _PRODUCTS else 0]
        return 2 * produced * evaluate(left.shape[-1], point)
    if step.name == "convolution":
        positions = numel(given["input"].shape, point) if given["transposed"] else produced
        return 2 * positions * numel(given["weight"].shape[1:], point)
    if step.name.startswith("scaled_dot_product") and "key" in given:
        return attention_flops(step.outputs[0], given["key"], given.get("is_causal"), point)
    return 0


def attention_flops(
    result: TensorMeta | InnerTensor,
    key: TensorMeta | InnerTensor,
    causal: object,
    point: SizePoint,
) -> int:
    return (2 if causal else 4) * numel(result.shape, point) * evaluate(key.shape[-2], point)


def is_kernel(step: AtenCall) -> bool:
    return not step.op.is_view and step.name not in _NO_KERNEL
