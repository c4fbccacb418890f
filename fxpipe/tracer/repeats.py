"""Computes once what every block works out again from the same inputs, such as its mask."""

from __future__ import annotations

from typing import Any

from torch.fx import Graph, Node

from fxpipe.tracer.graph import info, writable


def share_repeats(graph: Graph) -> None:
    first: dict[Any, Node] = {}
    for node in filter(_is_repeatable, graph.nodes):
        # Calls share an `Op` only if they differ in nothing but the values of their operands.
        twin = first.setdefault((info(node).op, info(node).operands), node)
        for user in [] if twin is node else list(node.users):
            if twin not in user.all_input_nodes:
                user.replace_input_with(node, twin)
                info(user).operands = tuple(twin if n is node else n for n in info(user).operands)


def _is_repeatable(node: Node) -> bool:
    about, op = info(node), info(node).op
    if not (about.free and about.value and op and op.steps is not None) or op.random or op.writes:
        return False
    is_written = any(user.target is writable for user in (about.base or node).users)
    return not is_written and not about.value.requires_grad
