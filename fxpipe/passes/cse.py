"""Computes once what every block works out again from the same inputs, such as its mask."""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, Node

from fxpipe.ir.graph import info, writable
from fxpipe.passes.switches import Rewrite


def share_repeats(graph: Graph) -> None:
    if not Rewrite.CSE.enabled:
        return
    first: dict[Any, Node] = {}
    for node in filter(_is_repeatable, graph.nodes):
        twin = first.setdefault(_identity(node), node)
        if twin is not node:
            for user in [user for user in node.users if twin not in user.all_input_nodes]:
                _redirect(user, node, twin)


def _identity(node: Node) -> Any:
    """Calls share an `CallSummary` only if they differ in nothing but the values of their operands."""
    return info(node).op, info(node).operands


def _redirect(user: Node, old: Node, new: Node) -> None:
    user.replace_input_with(old, new)
    info(user).operands = tuple(new if node is old else node for node in info(user).operands)


def _is_repeatable(node: Node) -> bool:
    about, op = info(node), info(node).op
    if (
        not (about.parameter_free and about.value and op and op.steps is not None)
        or op.random
        or op.writes
    ):
        return False
    return not is_overwritten(node) and not about.value.requires_grad


def is_overwritten(node: Node) -> bool:
    """Whether the model goes on to write in place to this tensor's memory."""
    return any(user.target is writable for user in (info(node).base or node).users)
