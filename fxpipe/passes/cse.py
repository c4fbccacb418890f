"""Common subexpression elimination, for parameter-free values such as each block's mask."""

from __future__ import annotations

from collections.abc import Hashable

from torch.fx import Node

from fxpipe.ir.builder import redirect
from fxpipe.ir.graph import info, is_overwritten
from fxpipe.ir.trace import Trace
from fxpipe.passes.context import PassContext


def eliminate_common_subexpressions(trace: Trace, context: PassContext) -> Trace:
    """Makes the readers of a repeated call read its first occurrence."""
    first: dict[Hashable, Node] = {}
    for node in filter(_is_pure, trace.graph.nodes):
        original = first.setdefault(_key(node), node)
        if original is node:
            continue
        for user in list(node.users):
            if original not in user.all_input_nodes:  # a call's operands must stay distinct
                redirect(user, node, original)
    return trace


def _key(node: Node) -> Hashable:
    """Calls share a `CallSummary` only if they differ in nothing but their operands' values."""
    return info(node).op, info(node).operands


def _is_pure(node: Node) -> bool:
    """Whether a call is parameter-free, and gives a tensor that is always the same and stays so."""
    about, op = info(node), info(node).op
    if not (about.parameter_free and about.value and op and op.steps is not None):
        return False
    return not (op.random or op.writes or about.value.requires_grad or is_overwritten(node))
