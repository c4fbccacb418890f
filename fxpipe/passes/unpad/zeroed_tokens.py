"""Says which calls may compute on the zeros that unpacking leaves for dead tokens.

Nothing needs their results there. But a NaN, as from 0 / 0, would outlast a multiplication with a
mask's zero, and would reach the gradients.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxpipe.ir.axis_rules.table import is_pointwise
from fxpipe.ir.graph import AtenCall, InnerTensor, info, value

# Pointwise operators whose results and derivatives are finite wherever their operands are.
_FINITE_POINTWISE = {
    *("add", "sub", "rsub", "mul", "neg", "abs", "addcmul", "lerp", "maximum", "minimum"),
    *("clamp", "clamp_min", "clamp_max", "where", "masked_fill", "copy", "to_copy", "clone"),
    *("sin", "cos", "tanh", "erf", "sigmoid", "softplus", "hardtanh", "hardswish", "hardsigmoid"),
    *("relu", "leaky_relu", "elu", "gelu", "silu", "mish", "eq", "ne", "lt", "le", "gt", "ge"),
    *("bitwise_and", "bitwise_or", "bitwise_not", "logical_and", "logical_or", "logical_not"),
}
# The same for operators that work on whole axes. Liveness stops at any other, such as `std` or a
# matrix inverse, so that one never sees a zeroed token.
ACCEPT_ZEROED_TOKENS = {
    *("softmax", "log_softmax", "sum", "mean", "amax", "amin", "var", "linalg_vector_norm"),
    *("cat", "split", "split_with_sizes", "unbind", "gather", "roll", "glu"),
    *("mm", "addmm", "native_layer_norm", "fused_rms_norm"),
}
_IGNORE_DEAD_TOKENS = {F.scaled_dot_product_attention, F.cross_entropy, F.nll_loss}


def is_safe_on_zeros(node: Node, zeroed: Iterable[Node]) -> bool:
    """Whether a call stays finite whatever finite values the `zeroed` operands hold."""
    op = info(node).op
    if op is None or op.steps is None or node.target in _IGNORE_DEAD_TOKENS:
        return True
    if any(not (value(n).dtype.is_floating_point or value(n).dtype == torch.bool) for n in zeroed):
        return False  # An integer may be an index or a divisor.
    if node.target in (F.layer_norm, F.rms_norm):
        return bool(node.kwargs.get("eps") != 0)
    if _only_call(node, "sqrt", "rsqrt", "div") and _is_positive(info(node).operands[-1]):
        return True
    return all(map(_is_finite, op.steps))


def _is_positive(node: Node) -> bool:
    """Recognises a norm's `mean(x ** 2) + eps`, and its root."""
    if _only_call(node, "sqrt"):
        return _is_positive(info(node).operands[0])
    add = _only_call(node, "add")
    if add is None or not isinstance(eps := add.arguments["other"], float):
        return False
    if eps * add.arguments["alpha"] < torch.finfo(value(node).dtype).tiny ** 0.5:
        return False  # The derivative of `rsqrt` could overflow.
    term = info(node).operands[0]
    if _only_call(term, "mean", "sum"):
        term = info(term).operands[0]
    power = _only_call(term, "pow")
    return bool(_only_call(term, "var") or (power and power.arguments["exponent"] == 2))


def _only_call(node: Node, *names: str) -> AtenCall | None:
    """A node's ATen call, if it makes just one and that has one of these names."""
    op = info(node).op
    calls = op.steps if op else None
    return calls[0] if calls and len(calls) == 1 and calls[0].name in names else None


def _is_finite(call: AtenCall) -> bool:
    if call.name == "div":
        return not isinstance(call.arguments["other"], InnerTensor)
    if call.name == "pow":
        return call.arguments["exponent"] in (1, 2, 3, 4)
    if call.name == "linalg_vector_norm":
        return call.arguments["ord"] >= 1
    return call.name in _FINITE_POINTWISE or not is_pointwise(call)
