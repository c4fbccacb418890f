"""Finds the part of an attention mask that hides keys, though a learnt bias is mixed in."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.graph import info, pick, value
from fxpipe.passes.unpad.masks import hiding_gap

_MOVES = {"clone", "to_copy", "index", "unsafe_view"}


class Barring(NamedTuple):
    mask: Node  # needs no weight
    bars: bool  # whether it is true for the keys that are hidden
    # The weight that the bias is read from. A finite mask hides nothing from a query whose other
    # keys have a bias of -inf, so each step checks that there is no such entry.
    table: Node | None = None


def find_barring(mask: Any, dtype: torch.dtype) -> Barring | None:
    """`dtype` is that of the queries."""
    if not isinstance(mask, Node):
        return None
    if is_free(mask):
        return Barring(mask, bars=False)
    target, args = mask.target, mask.args
    if target is Tensor.contiguous:
        return find_barring(args[0], dtype)
    if target in (Tensor.add, torch.add) and len(args) == 2 and not mask.kwargs:
        bias, added = args if is_free(args[1]) else args[::-1]
        is_additive = is_free(added) and value(added).dtype.is_floating_point  # type: ignore[arg-type]
        table = _table(bias)
        return Barring(added, False, table) if is_additive and table else None  # type: ignore[arg-type]
    bars = target in (Tensor.masked_fill, torch.masked_fill)
    if not (bars or target is torch.where) or len(args) != 3:
        return None
    (bias, condition), fill = args[:2] if bars else args[1::-1], args[2]
    if not is_free(condition) or not isinstance(fill, float) or not fill <= -hiding_gap(dtype):
        return None
    assert isinstance(condition, Node)
    if fill == -math.inf:
        return Barring(condition, bars)
    return Barring(condition, bars, table) if (table := _table(bias)) else None


def is_free(item: Any) -> bool:
    """Whether it is a tensor that is known before the step, and has no gradient."""
    return isinstance(item, Node) and info(item).parameter_free and not value(item).requires_grad


def _table(node: Any) -> Node | None:
    """The weight of whose entries a value consists, if there is one."""
    while isinstance(node, Node) and not info(node).parameter_free:
        if node.op == "get_attr":
            return node
        steps = op.steps if (op := info(node).op) else None
        moves = steps is not None and all(s.op.is_view or s.name in _MOVES for s in steps)
        if node.target is F.embedding and len(node.args) == 2:
            node = node.args[1]
        else:
            node = node.all_input_nodes[0] if moves or node.target is pick else None
    return None
