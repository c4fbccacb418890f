"""Builds one tensor rank's graph, and redistributes values to the layouts that calls need."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fxpipe.ir.annotations import Batching, BatchVerdict
from fxpipe.ir.graph import CallSummary, TensorMeta, base_of, info, pick, value
from fxpipe.ir.layouts import (
    PARTIAL_SUM,
    REPLICATE,
    REPLICATE_PARTIAL_GRAD,
    BatchLayout,
    TensorLayout,
    TensorShard,
)
from fxpipe.ir.sizes import Dim, SymbolicSize, depends_on_data
from fxpipe.passes.tensor_parallel.collectives import Redistribute, TensorGroup
from fxpipe.passes.tensor_parallel.local_shapes import LocalShapes


class NodeCall(NamedTuple):
    """A call to make in place of a node's own. Its arguments hold nodes of the model's graph."""

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class LocalGraph:
    """One rank's graph, with its `batching`. Methods take the model's nodes, and return its own."""

    def __init__(self, batching: Batching, group: TensorGroup, shapes: LocalShapes) -> None:
        self.graph = Graph()
        self.batching = replace(
            batching, layouts={}, verdicts={}, weights=set(), cross_batch_nodes=[]
        )
        self.nodes: dict[Node, Node] = {}  # the latest local node for each of the model's
        self.layouts: dict[Node, TensorLayout] = {}  # and the layout that it has
        self._model_batching = batching
        self._group = group
        self._shapes = shapes
        self._node_groups: dict[Node | None, Node] = {}  # the local `NodeInfo.group` for each
        self._redistributed: dict[Hashable, Node] = {}

    def copy(
        self,
        node: Node,
        operands: Mapping[Node, Node],
        layout: TensorLayout,
        op: CallSummary | None = None,
        call: NodeCall | None = None,
    ) -> Node:
        """Adds `node` on these `operands`, perhaps as another `call`, which may leave some out."""
        about = info(node)
        target, args, kwargs = call or (node.target, node.args, node.kwargs)
        args, kwargs = map_arg((args, kwargs), lambda n: operands.get(n) or self.nodes[n])
        new = self.graph.create_node(node.op, target, args, kwargs, node.name)
        kept = [index for index, operand in enumerate(about.operands) if operand in operands]
        new.meta["info"] = replace(
            about,
            value=about.value and self._shapes.meta(about.value, layout),
            op=op or about.op,
            operands=tuple(operands[about.operands[index]] for index in kept),
            base=about.base and base_of(_viewed_operand(node, new)),
            group=about.group and self._node_groups.setdefault(about.group, new),
        )
        if verdict := self._model_batching.verdicts.get(node):
            needs = tuple(verdict.operands[index] for index in kept) or verdict.operands
            self.batching.verdicts[new] = replace(verdict, operands=needs)
        self._record_batching(node, new, layout, self._model_batching.layouts.get(node))
        self.nodes[node] = new
        self.layouts[node] = layout
        return new

    def fetch(self, node: Node, wanted: TensorLayout, reader: Node) -> Node:
        """`node` in the layout that `reader` wants. Like readers share one redistribution."""
        about, layout = info(reader), self.layouts[node]
        if wanted is REPLICATE_PARTIAL_GRAD:
            has_gradient = about.context.grad and value(node).requires_grad
            wanted = wanted if has_gradient else REPLICATE
        if wanted == layout:
            return self.nodes[node]
        # One that lies among the nodes of a write goes wherever the write does, so is not shared.
        owner = reader if about.group in self._node_groups else None
        rows = self.batch_layout(node, reader)
        key = node, wanted, about.context, rows, owner
        if key not in self._redistributed:
            source = self.nodes[node]
            if isinstance(layout, TensorShard) and wanted not in (
                REPLICATE,
                REPLICATE_PARTIAL_GRAD,
            ):
                source = self.fetch(node, REPLICATE, reader)
                layout = REPLICATE
            self._redistributed[key] = self._redistribute(node, source, layout, wanted, reader)
        return self._redistributed[key]

    def reduce(self, node: Node, wanted: TensorLayout) -> None:
        """Reduces a partial result as soon as it is made, for all its readers."""
        self.nodes[node] = self._redistribute(node, self.nodes[node], PARTIAL_SUM, wanted, node)
        self.layouts[node] = wanted

    def gathered(self, node: Node) -> Node:
        """A replicated copy of a result, which leaves the node as it is for other readers."""
        return self._redistribute(node, self.nodes[node], self.layouts[node], REPLICATE, node)

    def batch_layout(self, node: Node, reader: Node) -> BatchLayout:
        """A value of the prologue is divided into micro-batches as its reader needs."""
        verdict, operands = self._model_batching.verdicts.get(reader), info(reader).operands
        if verdict and info(node).parameter_free and node in operands:
            return verdict.operands[operands.index(node)]
        return self._model_batching.layouts.get(node, REPLICATE)

    def add(
        self,
        target: Callable[..., Tensor],
        operands: Mapping[Node, BatchLayout],
        result: TensorMeta,
        beside: Node,
        sizes: Sequence[Dim] = (),
        copies: bool = True,
    ) -> Node:
        """Adds a call that the model does not make, in the module and modes of one that it does.

        `operands` are local nodes, and `sizes` further arguments. Unless it `copies`, the result is
        a view of the first operand.
        """
        first = next(iter(operands))
        args: tuple[Any, ...] = *operands, *map(size_argument, sizes)
        new = self.graph.create_node("call_function", target, args, name=target.__name__)
        new.meta["info"] = replace(
            info(beside),
            value=result,
            op=self._shapes.copy_op(target, value(first), result, copies),
            operands=tuple(operands),
            parameter_free=False,
            base=None if copies else base_of(first),
            group=self._node_groups.get(info(beside).group, new),
            stores=None,
            read_late=any(info(operand).read_late for operand in operands),
        )
        needs = tuple(operands.values())
        self.batching.verdicts[new] = BatchVerdict(needs, needs[:1])
        self.batching.layouts[new] = needs[0]
        return new

    def _redistribute(
        self, node: Node, source: Node, old: TensorLayout, new: TensorLayout, reader: Node
    ) -> Node:
        """Adds the collective that takes `source`, which holds `node`, from `old` to `new`."""
        meta, rows = value(node), self.batch_layout(node, reader)
        collective = Redistribute(self._group, old, new, self._shapes.memory_order(meta))
        shard = collective.shard
        result = self.add(
            collective,
            {source: rows},
            self._shapes.meta(meta, new),
            beside=reader,
            sizes=(shard.outer, shard.count) if shard else (),
            copies=(old, new) != (REPLICATE, REPLICATE_PARTIAL_GRAD),
        )
        self._record_batching(node, result, new, rows)
        return result

    def _record_batching(
        self, node: Node, new: Node, layout: TensorLayout, rows: BatchLayout | None
    ) -> None:
        if rows is not None:
            self.batching.layouts[new] = self._shapes.batch_layout(rows, layout)
        if node in self._model_batching.weights:
            self.batching.weights.add(new)


def size_argument(size: Dim) -> int | SymbolicSize:
    """A size as an argument of a node. One that depends on the data is left to be inferred."""
    if depends_on_data([size]):
        return -1
    return SymbolicSize(size) if isinstance(size, sympy.Basic) else size


def _viewed_operand(view: Node, local: Node) -> Node:
    """The operand that `local` is a view of, which may be a gathered copy of the model's."""
    calls = (node.all_input_nodes[0] if node.target is pick else node for node in (view, local))
    operands, local_operands = (call.all_input_nodes for call in calls)
    for operand, local_operand in zip(operands, local_operands, strict=False):
        if base_of(operand) is info(view).base:
            return local_operand
    return local_operands[0]
