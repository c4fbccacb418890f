"""Builds one tensor rank's graph beside the model's, moving values to where calls need them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
from torch.fx import Graph, Node, map_arg

from fxpipe.partition.tensor.collectives import Exchange, Team
from fxpipe.partition.tensor.shapes import LocalShapes
from fxpipe.partition.tensor.splits import COPIED, WHOLE, Placement, Split
from fxpipe.tracer import layouts
from fxpipe.tracer.graph import Meta, Op, info, pick, value
from fxpipe.tracer.layouts import Layout
from fxpipe.tracer.rows import Batching, Verdict
from fxpipe.tracer.sizes import Dim, Size, depends_on_data


class LocalGraph:
    """Its methods take nodes of the model's graph, and return nodes of this one."""

    def __init__(self, batching: Batching, team: Team, shapes: LocalShapes) -> None:
        self.graph, self._whole, self._team, self._shapes = Graph(), batching, team, shapes
        self.batching = replace(batching, layouts={}, verdicts={}, weights=set(), middle=[])
        self.nodes: dict[Node, Node] = {}  # the latest that stands for each
        self.placements: dict[Node, Placement] = {}
        self._groups: dict[Node | None, Node] = {}
        self._moved: dict[Any, Node] = {}

    def copy(
        self,
        node: Node,
        operands: Mapping[Node, Node],
        placement: Placement,
        op: Op | None = None,
        call: tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]] | None = None,
    ) -> Node:
        """`node` on these `operands`, perhaps as another `call`, which may leave some out."""
        about, shapes = info(node), self._shapes
        target, args, kwargs = call or (node.target, node.args, node.kwargs)
        args, kwargs = map_arg((args, kwargs), lambda n: operands.get(n) or self.nodes[n])
        new = self.graph.create_node(node.op, target, args, kwargs, node.name)
        kept = [index for index, operand in enumerate(about.operands) if operand in operands]
        new.meta["info"] = replace(
            about,
            value=about.value and shapes.meta(about.value, placement),
            op=op or about.op,
            operands=tuple(operands[about.operands[index]] for index in kept),
            base=about.base and _memory_of(_viewed(node, new)),
            group=about.group and self._groups.setdefault(about.group, new),
        )
        if verdict := self._whole.verdicts.get(node):
            needs = tuple(verdict.operands[index] for index in kept) or verdict.operands
            self.batching.verdicts[new] = replace(verdict, operands=needs)
        self._note(node, new, placement)
        self.nodes[node], self.placements[node] = new, placement
        return new

    def fetch(self, node: Node, wanted: Placement, reader: Node) -> Node:
        """`node` as `reader` wants it. Readers that want the same share one exchange."""
        about, placement = info(reader), self.placements[node]
        if wanted is COPIED and not (about.context.grad and value(node).requires_grad):
            wanted = WHOLE
        if wanted == placement:
            return self.nodes[node]
        # An exchange in the middle of a write goes wherever the write does.
        group, layout = self._groups.get(about.group), self.layout_for(node, reader)
        key = node, wanted, about.context, layout, group and reader
        if key not in self._moved:
            source = self.nodes[node]
            if isinstance(placement, Split) and wanted not in (WHOLE, COPIED):
                source, placement = self.fetch(node, WHOLE, reader), WHOLE
            self._moved[key] = self._exchange(node, source, placement, wanted, reader, layout)
        return self._moved[key]

    def settle(self, node: Node, wanted: Placement) -> None:
        """Moves a result as soon as it is made, for all its readers."""
        layout = self._whole.layouts.get(node, layouts.SHARED)
        moved = self._exchange(node, self.nodes[node], self.placements[node], wanted, node, layout)
        self.nodes[node], self.placements[node] = moved, wanted

    def gathered(self, node: Node) -> Node:
        layout = self._whole.layouts.get(node, layouts.SHARED)
        return self._exchange(node, self.nodes[node], self.placements[node], WHOLE, node, layout)

    def layout_for(self, node: Node, reader: Node) -> Layout:
        """A value that is known before the step is cut into micro-batches as its reader needs."""
        verdict, operands = self._whole.verdicts.get(reader), info(reader).operands
        if verdict and info(node).free and node in operands:
            return verdict.operands[operands.index(node)]
        return self._whole.layouts.get(node, layouts.SHARED)

    def add(
        self,
        target: Any,
        operands: Mapping[Node, Layout],
        sizes: Sequence[Dim],
        result: Meta,
        beside: Node,
        copies: bool = True,
    ) -> Node:
        """A call that the model does not make, in the module and the modes of one that it does."""
        args = *operands, *map(argument, sizes)
        new = self.graph.create_node("call_function", target, args, name=target.__name__)
        op = self._shapes.mover(target, value(next(iter(operands))), result, copies)
        new.meta["info"] = replace(
            info(beside),
            value=result,
            op=op,
            operands=tuple(operands),
            free=False,
            base=None if copies else _memory_of(args[0]),
            group=self._groups.get(info(beside).group, new),
            stores=None,
            read_late=any(info(operand).read_late for operand in operands),
        )
        needs = tuple(operands.values())
        self.batching.verdicts[new] = Verdict(needs, needs[:1])
        self.batching.layouts[new] = needs[0]
        return new

    def _exchange(
        self, node: Node, source: Node, old: Placement, new: Placement, beside: Node, layout: Layout
    ) -> Node:
        split = next((p for p in (old, new) if isinstance(p, Split)), None)
        exchange = Exchange(self._team, old, new, self._shapes.order(value(node)))
        sizes = (split.outer, split.count) if split else ()
        result, copies = self._shapes.meta(value(node), new), (old, new) != (WHOLE, COPIED)
        moved = self.add(exchange, {source: layout}, sizes, result, beside, copies)
        self._note(node, moved, new, layout)
        return moved

    def _note(
        self, node: Node, new: Node, placement: Placement, layout: Layout | None = None
    ) -> None:
        if layout := layout or self._whole.layouts.get(node):
            self.batching.layouts[new] = self._shapes.layout(layout, placement)
        if node in self._whole.weights:
            self.batching.weights.add(new)


def _memory_of(node: Node) -> Node:
    return info(node).base or node


def _viewed(view: Node, local: Node) -> Node:
    """The operand that `local` is a view of, which may be a gathered copy of the model's."""
    calls = (n.args[0] if n.target is pick else n for n in (view, local))
    operands, copies = (call.all_input_nodes for call in calls)  # type: ignore[union-attr]
    pairs = zip(operands, copies, strict=False)
    return next((copy for n, copy in pairs if _memory_of(n) is info(view).base), copies[0])


def argument(size: Dim) -> Any:
    """A size that depends on the data is left for the call to work out."""
    if depends_on_data([size]):
        return -1
    return Size(size) if isinstance(size, sympy.Basic) else size
