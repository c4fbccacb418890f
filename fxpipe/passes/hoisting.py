"""Moves a model's updates of its own weights into the prologue, where they happen once a step.

A step counter, a clamp on a weight and spectral norm's power iteration read no input. Left among
the stages they would run for every micro-batch, and so rule micro-batches out.
"""

from __future__ import annotations

from torch.fx import Node

from fxpipe.ir.graph import ancestors, info, written
from fxpipe.ir.trace import Trace
from fxpipe.passes.context import PassContext


def hoist_weight_updates(trace: Trace, context: PassContext) -> Trace:
    """Marks the updates as parameter-free, unless other code reads a weight's older value."""
    versions: dict[str, list[Node]] = {}  # of each weight, after each write
    for node in trace.graph.nodes:
        if node.target is written and (name := info(node).stores):
            versions.setdefault(name, []).append(node)
    hoisted = ancestors(nodes[-1] for nodes in versions.values() if _can_hoist(nodes[-1]))
    hoisted |= {user for node in hoisted for user in node.users if info(user).group in hoisted}
    updated = {name for node in hoisted if (name := info(node).stores)}
    outdated = [node for node in hoisted if node.op == "get_attr" and node.target in updated]
    outdated += [node for name in updated for node in versions[name][:-1]]
    outdated += [node for node in hoisted if info(node).base in outdated]
    if all(user in hoisted or _is_unread_view(user) for node in outdated for user in node.users):
        for node in hoisted:
            if node.op != "get_attr":
                info(node).parameter_free = True
    return trace


def _can_hoist(write: Node) -> bool:
    """Whether a weight's final value is read, and depends on no input and no side effect."""
    if not write.users:  # as batch norm's count, which can stay where it is
        return False
    sources = ancestors([write])
    has_effects = any((op := info(node).op) and op.effects for node in sources)
    return not has_effects and all(node.op != "placeholder" for node in sources)


def _is_unread_view(node: Node) -> bool:
    return info(node).base is not None and not node.users
