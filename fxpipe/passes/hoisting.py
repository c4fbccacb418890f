"""Moves a model's upkeep of its own weights ahead of the step, where it happens once.

A step counter, a clamp on a weight and spectral norm's power iteration read no input. Left among
the stages they would run for every micro-batch, and so rule micro-batches out.
"""

from __future__ import annotations

from torch.fx import Graph, Node

from fxpipe.ir.graph import ancestors, info, written
from fxpipe.passes.switches import Rewrite


def hoist_upkeep(graph: Graph) -> None:
    if not Rewrite.HOISTING.enabled:
        return
    versions: dict[str, list[Node]] = {}
    for node in graph.nodes:
        if node.target is written and (name := info(node).stores):
            versions.setdefault(name, []).append(node)
    # A write that nothing reads, such as batch norm's count, can stay where it is.
    upkeep = ancestors(nodes[-1] for nodes in versions.values() if _is_upkeep(nodes[-1]))
    upkeep |= {user for node in upkeep for user in node.users if info(user).group in upkeep}
    stored = {info(node).stores for node in upkeep} - {None}
    outdated = [node for node in upkeep if node.op == "get_attr" and node.target in stored]
    outdated += [node for name in stored for node in versions[str(name)][:-1]]
    outdated += [node for node in upkeep if info(node).base in outdated]
    if all(user in upkeep or _is_unread_view(user) for node in outdated for user in node.users):
        for node in upkeep:
            info(node).parameter_free |= node.op != "get_attr"


def _is_unread_view(node: Node) -> bool:
    return info(node).base is not None and not node.users


def _is_upkeep(write: Node) -> bool:
    if not write.users:
        return False
    sources = ancestors([write])
    effects = any((op := info(node).op) and op.effects for node in sources)
    return not effects and all(node.op != "placeholder" for node in sources)
