"""Says which calls may compute on the zeros that stand for the tokens that are left out.

Nothing needs their results there. But a NaN, as from 0 / 0, would outlast a multiplication with a
mask's zero, and would reach the gradients.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxpipe.ir.axis_rules import table
from fxpipe.ir.graph import AtenCall, InnerTensor, info, value

# Elementwise operations whose results and derivatives are finite wherever their operands are.
_FINITE = {
    *("add", "sub", "rsub", "mul", "neg", "abs", "addcmul", "lerp", "maximum", "minimum"),
    *("clamp", "clamp_min", "clamp_max", "where", "masked_fill", "copy", "to_copy", "clone"),
    *("sin", "cos", "tanh", "erf", "sigmoid", "softplus", "hardtanh", "hardswish", "hardsigmoid"),
    *("relu", "leaky_relu", "elu", "gelu", "silu", "mish", "eq", "ne", "lt", "le", "gt", "ge"),
    *("bitwise_and", "bitwise_or", "bitwise_not", "logical_and", "logical_or", "logical_not"),
}
_IGNORE_TOKENS = {F.scaled_dot_product_attention, F.cross_entropy, F.nll_loss}


def is_safe(node: Node, blanked: list[Node]) -> bool:
    """Whether a call stays finite whatever finite values these operands hold."""
    op = info(node).op
    if op is None or op.steps is None or node.target in _IGNORE_TOKENS:
        return True
    if any(not (value(n).dtype.is_floating_point or value(n).dtype == torch.bool) for n in blanked):
        return False  # It may be an index or a divisor.
    if node.target in (F.layer_norm, F.rms_norm):
        return bool(node.kwargs.get("eps") != 0)
    if _only_step(node, "sqrt", "rsqrt", "div") and _is_positive(info(node).operands[-1]):
        return True
    return all(map(_is_finite, op.steps))


def _is_positive(node: Node) -> bool:
    """Recognises a norm's `mean(x ** 2) + eps`, and its root."""
    if _only_step(node, "sqrt"):
        return _is_positive(info(node).operands[0])
    if not (add := _only_step(node, "add")) or not isinstance(eps := add.arguments["other"], float):
        return False
    if eps * add.arguments["alpha"] < torch.finfo(value(node).dtype).tiny ** 0.5:
        return False  # The derivative of `rsqrt` could overflow.
    term = info(node).operands[0]
    term = info(term).operands[0] if _only_step(term, "mean", "sum") else term
    power = _only_step(term, "pow")
    return bool(_only_step(term, "var") or (power and power.arguments["exponent"] == 2))


def _only_step(node: Node, *names: str) -> AtenCall | None:
    steps = op.steps if (op := info(node).op) else None
    return steps[0] if steps and len(steps) == 1 and steps[0].name in names else None


def _is_finite(step: AtenCall) -> bool:
    if step.name == "div":
        return not isinstance(step.arguments["other"], InnerTensor)
    if step.name == "pow":
        return step.arguments["exponent"] in (1, 2, 3, 4)
    if step.name == "linalg_vector_norm":
        return step.arguments["ord"] >= 1
    return step.name in _FINITE or not table.is_elementwise(step)
