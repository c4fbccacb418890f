"""Builds one tensor rank's graph beside the model's, moving values to where calls need them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import sympy
from torch.fx import Graph, Node, map_arg

from fxpipe.ir import layouts
from fxpipe.ir.graph import CallSummary, TensorMeta, info, pick, value
from fxpipe.ir.layouts import BatchLayout
from fxpipe.ir.sizes import Dim, SymbolicSize, depends_on_data
from fxpipe.passes.batch_dim.analysis import Batching, BatchVerdict
from fxpipe.passes.tensor_parallel.collectives import Redistribute, TensorGroup
from fxpipe.passes.tensor_parallel.local_shapes import LocalShapes
from fxpipe.passes.tensor_parallel.propagation import COPIED, WHOLE, TensorLayout, TensorShard


class LocalGraph:
    """Its methods take nodes of the model's graph, and return nodes of this one."""

    def __init__(self, batching: Batching, team: TensorGroup, shapes: LocalShapes) -> None:
        self.graph, self._whole, self._team, self._shapes = Graph(), batching, team, shapes
        self.batching = replace(batching, layouts={}, verdicts={}, weights=set(), middle=[])
        self.nodes: dict[Node, Node] = {}  # the latest that stands for each
        self.placements: dict[Node, TensorLayout] = {}
        self._groups: dict[Node | None, Node] = {}
        self._moved: dict[Any, Node] = {}

    def copy(
        self,
        node: Node,
        operands: Mapping[Node, Node],
        placement: TensorLayout,
        op: CallSummary | None = None,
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

    def fetch(self, node: Node, wanted: TensorLayout, reader: Node) -> Node:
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
            if isinstance(placement, TensorShard) and wanted not in (WHOLE, COPIED):
                source, placement = self.fetch(node, WHOLE, reader), WHOLE
            self._moved[key] = self._exchange(node, source, placement, wanted, reader, layout)
        return self._moved[key]

    def settle(self, node: Node, wanted: TensorLayout) -> None:
        """Moves a result as soon as it is made, for all its readers."""
        layout = self._whole.layouts.get(node, layouts.REPLICATE)
        moved = self._exchange(node, self.nodes[node], self.placements[node], wanted, node, layout)
        self.nodes[node], self.placements[node] = moved, wanted

    def gathered(self, node: Node) -> Node:
        layout = self._whole.layouts.get(node, layouts.REPLICATE)
        return self._exchange(node, self.nodes[node], self.placements[node], WHOLE, node, layout)

    def layout_for(self, node: Node, reader: Node) -> BatchLayout:
        """A value that is known before the step is cut into micro-batches as its reader needs."""
        verdict, operands = self._whole.verdicts.get(reader), info(reader).operands
        if verdict and info(node).parameter_free and node in operands:
            return verdict.operands[operands.index(node)]
        return self._whole.layouts.get(node, layouts.REPLICATE)

    def add(
        self,
        target: Any,
        operands: Mapping[Node, BatchLayout],
        sizes: Sequence[Dim],
        result: TensorMeta,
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
            parameter_free=False,
            base=None if copies else _memory_of(args[0]),
            group=self._groups.get(info(beside).group, new),
            stores=None,
            read_late=any(info(operand).read_late for operand in operands),
        )
        needs = tuple(operands.values())
        self.batching.verdicts[new] = BatchVerdict(needs, needs[:1])
        self.batching.layouts[new] = needs[0]
        return new

    def _exchange(
        self,
        node: Node,
        source: Node,
        old: TensorLayout,
        new: TensorLayout,
        beside: Node,
        layout: BatchLayout,
    ) -> Node:
        split = next((p for p in (old, new) if isinstance(p, TensorShard)), None)
        exchange = Redistribute(self._team, old, new, self._shapes.order(value(node)))
        sizes = (split.outer, split.count) if split else ()
        result, copies = self._shapes.meta(value(node), new), (old, new) != (WHOLE, COPIED)
        moved = self.add(exchange, {source: layout}, sizes, result, beside, copies)
        self._note(node, moved, new, layout)
        return moved

    def _note(
        self, node: Node, new: Node, placement: TensorLayout, layout: BatchLayout | None = None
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
    return SymbolicSize(size) if isinstance(size, sympy.Basic) else size
