"""Finds the layers whose weight gradient can be computed apart from their input gradient.

The schedule then decides when that part runs: zero-bubble schedules put it off.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch.fx import Node

from fxpipe._torch import compat
from fxpipe.ir.graph import OpaqueTarget, info, op_of, value
from fxpipe.ir.trace import Trace
from fxpipe.opaque.work.products import MATMULS, TRANSPOSES
from fxpipe.passes.context import PassContext

# The position of the weight among each function's arguments.
_WEIGHT_POSITION: dict[object, int] = {
    F.linear: 1,
    torch.addmm: 2,
    torch.conv1d: 1,
    torch.conv2d: 1,
    torch.conv3d: 1,
}


def defer_weight_gradients(trace: Trace, context: PassContext) -> Trace:
    """Sets `defers_weight_grad` on each linear, convolution and embedding layer that is trained,
    and on each opaque module that has such products inside."""
    for node in trace.graph.nodes:
        if weight := layer_weight(node) or _embedding_table(node) or _stack_part(node):
            info(node).defers_weight_grad = info(node).context.grad and value(weight).requires_grad
        elif isinstance(node.target, OpaqueTarget) and (work := op_of(node).work):
            info(node).defers_weight_grad = work.deferred_flops > 0 and not op_of(node).effects
    return trace


def deferrable_weight(node: Node) -> Node | None:
    """The weight of a linear or convolution layer, if its gradient is deferred."""
    return layer_weight(node) if info(node).defers_weight_grad else None


def embedding_weight(node: Node) -> Node | None:
    """The table of an embedding layer, if its gradient is deferred."""
    return _embedding_table(node) if info(node).defers_weight_grad else None


def deferrable_stack(node: Node) -> Node | None:
    """The matrices from a stack of experts that a product reads, if their gradient is deferred."""
    return _stack_part(node) if info(node).defers_weight_grad else None


def leads_to_deferrable_stack(node: Node) -> bool:
    """Whether a call takes or transposes the matrices that such a product reads."""
    return _is_from_stack(node) and any(
        deferrable_stack(user) is node or leads_to_deferrable_stack(user) for user in node.users
    )


def layer_weight(node: Node) -> Node | None:
    """The weight of a linear or convolution layer, whether or not it is trained."""
    position = _WEIGHT_POSITION.get(node.target)
    if position is None or node.kwargs:
        return None
    weight, data = node.args[position], node.args[position - 1]
    assert isinstance(weight, Node) and isinstance(data, Node)
    meta = value(weight)
    plain = meta.dtype.is_floating_point and len(meta.shape) > 1 and data is not weight
    if len(meta.shape) > 2:  # a convolution: batched, and with its padding in numbers
        plain &= len(node.args) == 7 and not isinstance(node.args[4], str)
        plain &= len(value(data).shape) == len(meta.shape)
    return weight if plain and weight.op == "get_attr" else None


def _embedding_table(node: Node) -> Node | None:
    """The table of a lookup whose gradient is nonzero only in the rows that were read."""
    if node.target is not F.embedding or len(node.args) != 2:
        return None
    weight = node.args[1]
    assert isinstance(weight, Node)
    special = any(node.kwargs.get(key) for key in ("max_norm", "scale_grad_by_freq", "sparse"))
    return weight if weight.op == "get_attr" and not special else None


def _stack_part(node: Node) -> Node | None:
    if node.target not in (*MATMULS, compat.grouped_mm):
        return None
    operands = (each for each in reversed(node.args[:2]) if isinstance(each, Node))
    return next(filter(_is_from_stack, operands), None)


def _is_from_stack(node: object) -> bool:
    """Whether it is a weight with three axes, or that indexed once, perhaps transposed."""
    while isinstance(node, Node) and node.target in TRANSPOSES and node.args:
        node = node.args[0]
    if isinstance(node, Node) and node.target is torch.Tensor.__getitem__:
        node = node.args[0] if isinstance(node.args[1], (int, Node)) else None
    return isinstance(node, Node) and node.op == "get_attr" and len(value(node).shape) == 3
