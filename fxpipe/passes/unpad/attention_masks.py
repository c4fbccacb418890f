"""Finds the part of an attention mask that hides keys, even where a learnt bias is mixed in."""

from __future__ import annotations

import math
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.graph import info, pick, value
from fxpipe.passes.unpad.masks import hiding_gap

# Besides views, these operators return only entries of their first input.
_SELECT_ENTRIES = {"clone", "to_copy", "index", "unsafe_view"}


class KeyMask(NamedTuple):
    """A parameter-free mask that hides keys from queries."""

    mask: Node
    true_hides: bool  # for a boolean mask, whether it is true for the keys that are hidden
    # The weight that a bias is read from. A finite mask hides nothing from a query whose other keys
    # have a bias of -inf, so each step checks that the table has no such entry.
    bias_table: Node | None = None


def find_key_mask(attn_mask: Any, dtype: torch.dtype) -> KeyMask | None:
    """Takes apart the `attn_mask` of an attention call whose queries have this `dtype`."""
    if is_constant(attn_mask):
        return KeyMask(attn_mask, true_hides=False)
    if not isinstance(attn_mask, Node):
        return None
    target, args = attn_mask.target, attn_mask.args
    if target is Tensor.contiguous:
        return find_key_mask(args[0], dtype)
    if target in (Tensor.add, torch.add) and len(args) == 2 and not attn_mask.kwargs:
        return _added_to_bias(*args) if is_constant(args[1]) else _added_to_bias(*args[::-1])
    if target in (Tensor.masked_fill, torch.masked_fill) and len(args) == 3:
        bias, condition, fill = args
        return _filled_into_bias(bias, condition, fill, dtype, true_hides=True)
    if target is torch.where and len(args) == 3:
        condition, bias, fill = args
        return _filled_into_bias(bias, condition, fill, dtype, true_hides=False)
    return None


def is_constant(item: Any) -> TypeGuard[Node]:
    """Whether an argument is a tensor that the prologue computes, and that has no gradient."""
    return isinstance(item, Node) and info(item).parameter_free and not value(item).requires_grad


def _added_to_bias(bias: Any, added: Any) -> KeyMask | None:
    if is_constant(added) and value(added).dtype.is_floating_point and (table := _table_of(bias)):
        return KeyMask(added, true_hides=False, bias_table=table)
    return None


def _filled_into_bias(
    bias: Any, condition: Any, fill: Any, dtype: torch.dtype, true_hides: bool
) -> KeyMask | None:
    if not (is_constant(condition) and isinstance(fill, float) and fill <= -hiding_gap(dtype)):
        return None
    if fill == -math.inf:  # no bias can outweigh it
        return KeyMask(condition, true_hides)
    table = _table_of(bias)
    return KeyMask(condition, true_hides, table) if table else None


def _table_of(node: Any) -> Node | None:
    """The weight of whose entries a value consists, if there is one."""
    while isinstance(node, Node) and not info(node).parameter_free:
        if node.op == "get_attr":
            return node
        if node.target is F.embedding and len(node.args) == 2:
            node = node.args[1]
        elif node.target is pick or _selects_entries(node):
            node = node.all_input_nodes[0]
        else:
            break
    return None


def _selects_entries(node: Node) -> bool:
    op = info(node).op
    if op is None or op.steps is None:
        return False
    return all(call.op.is_view or call.name in _SELECT_ENTRIES for call in op.steps)
