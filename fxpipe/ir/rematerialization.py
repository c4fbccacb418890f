"""Finds the values that need no parameter, but are too large to compute for the whole batch.

A [batch, 1, length, length] attention mask follows from [batch, length] padding. Whatever reads the
mask rematerializes it for its own rows, from the small values that the prologue has computed. It is
never built whole, and never sent between stages.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from fxpipe.ir.annotations import Batching
from fxpipe.ir.graph import (
    concrete_arguments,
    descendants,
    info,
    inputs_of,
    pick,
    reachable,
    run_node,
    value,
    writable,
    written,
)
from fxpipe.ir.layouts import (
    REPLICATE,
    BatchLayout,
    BatchShard,
    MicrobatchInput,
    is_numbered,
    take_rows,
)
from fxpipe.ir.sizes import SizePoint, depends_on_data, evaluate, numel, symbols_in

_LONG = 2**16  # a trace serves any length, so sizes are judged at a long one
_GROWTH = 256  # rotary tables grow by a head's width at most, and masks by the length
_MARGIN = 16  # the same at the sizes that are traced, which may be short
_SMALL = 2**18  # elements; a value no larger is always computed whole


def outgrows_inputs(node: Node, point: SizePoint) -> bool:
    """A rough test for a large value, for use while tracing, when the rows are not yet known."""
    shape = value(node).shape
    if node.op != "call_function" or not info(node).parameter_free or depends_on_data(shape):
        return False
    inputs = node.graph.find_nodes(op="placeholder")
    given = max((numel(value(source).shape, point) for source in inputs), default=0)
    return numel(shape, point) > max(_MARGIN * given, _SMALL)


class Rematerialization:
    """Decides which parameter-free values the stages compute for their own rows."""

    def __init__(self, graph: Graph, batching: Batching) -> None:
        self._batching = batching
        self.nodes: set[Node] = set()  # the large values, and what is computed from them by rows
        self._row_numbers: set[Node] = set()  # such as `arange(batch)`, with which they index rows
        if batching.symbol is not None:
            self._find(graph)

    def source(self, reader: Node, operand: Node) -> Node | MicrobatchInput:
        """What a node that runs on a micro-batch reads for one of its operands."""
        if operand.op == "get_attr" or not info(operand).parameter_free:
            return operand
        layout = self._needed_layout(reader, operand)
        if operand in self._row_numbers and info(reader).parameter_free:
            return operand  # counted from the micro-batch's first row
        if operand in self.nodes and layout == self._batching.layouts.get(operand, REPLICATE):
            return operand
        return MicrobatchInput(operand, layout)

    def recipe(self, node: Node) -> Recipe:
        """The calls that compute one of the `nodes` from values of the prologue."""
        nodes = sorted(reachable([node], self.read_by))
        sources = {
            (n, operand): self.source(n, operand) for n in nodes for operand in n.all_input_nodes
        }
        return Recipe(node, nodes, sources, self._batching)

    def read_by(self, reader: Node) -> list[Node]:
        """The operands that are rematerialized for a node."""
        calls = (
            n for n in reader.all_input_nodes if n.op == "call_function" and info(n).parameter_free
        )
        return [operand for operand in calls if self.source(reader, operand) is operand]

    def _needed_layout(self, reader: Node, operand: Node) -> BatchLayout:
        if (verdict := self._batching.verdicts.get(reader)) is None:
            # A pick, or an end of a write in place, which passes its operand on as it is.
            return (
                self._batching.layouts.get(operand, REPLICATE)
                if info(reader).parameter_free
                else REPLICATE
            )
        operands = info(reader).operands or reader.all_input_nodes[:1]
        return verdict.operands[list(operands).index(operand)]

    def _find(self, graph: Graph) -> None:
        """Goes through the parameter-free calls in order, a group at a time."""
        free = [node for node in graph.nodes if info(node).parameter_free]
        # A buffer that the model writes may have changed by the time a stage reads it.
        stored = {info(node).stores for node in graph.nodes}
        effects = any((op := info(node).op) and op.effects for node in graph.nodes)
        buffers = (node for node in free if node.op == "get_attr")
        changing = descendants(node for node in buffers if effects or node.target in stored)
        calls = (node for node in free if node.op == "call_function")
        for _, members in groupby(calls, lambda node: info(node).group):
            group = list(members)
            if not changing.isdisjoint(group) or not all(map(self._is_rowwise, group)):
                continue
            follows = any(source in self.nodes for node in group for source in node.all_input_nodes)
            if any(is_numbered(self._batching.layouts.get(node)) for node in group):
                self._row_numbers.update(group)
            elif follows or any(map(self._is_large, group)):
                self.nodes.update(group)

    def _is_rowwise(self, node: Node) -> bool:
        """Whether a call gives the same rows whenever it runs, and with whichever other rows."""
        about, layouts = info(node), self._batching.layouts
        if about.value and (about.value.requires_grad or not isinstance(layouts[node], BatchShard)):
            return False
        numbered = {source for source in node.all_input_nodes if is_numbered(layouts.get(source))}
        if not numbered <= self._row_numbers:
            return False
        if node.target in (pick, writable, written):
            return not numbered
        op, verdict = about.op, self._batching.verdicts[node]
        if op is None or op.steps is None or op.random or not (op.outputs or op.writes):
            return False
        return not (verdict.mixes or verdict.counts_rows or verdict.reads_row_numbers)

    def _is_large(self, node: Node) -> bool:
        """Whether it far exceeds one value for each token, and the inputs that it follows from."""
        sizes, rows = self._batching.sizes, self._batching.layouts.get(node)
        if not isinstance(rows, BatchShard):
            return False
        dims = value(node).shape
        lengths = symbols_in(map(sizes.resolve, dims)) & sizes.axes.keys() - {self._batching.symbol}
        point = sizes.vary(sizes.hints, {length.name: _LONG for length in lengths})
        shape = [evaluate(dim, point) for dim in dims]
        count = math.prod(shape)
        tokens = shape.pop(rows.axis) * max(shape, default=1)
        return count > _GROWTH * tokens and all(
            count > _GROWTH * numel(value(source).shape, point) for source in inputs_of(node)
        )


@dataclass(eq=False)
class Recipe:
    """The calls that rematerialize one value."""

    result: Node
    nodes: list[Node]
    sources: Mapping[tuple[Node, Node], Node | MicrobatchInput]  # by reader and operand
    batching: Batching

    @cached_property
    def inputs(self) -> list[Node]:
        """Values of the prologue, and buffers."""
        outside = (
            s for s in self.sources.values() if isinstance(s, MicrobatchInput) or s.op == "get_attr"
        )
        return list(dict.fromkeys(s.node if isinstance(s, MicrobatchInput) else s for s in outside))

    def compute(
        self, inputs: Mapping[Node, Tensor], point: SizePoint, rows: range, device: torch.device
    ) -> Tensor:
        """Some rows of the value, from `inputs` for the whole batch at `point`."""
        symbol = self.batching.symbol
        known: dict[Node, Any] = dict(inputs)
        assert symbol is not None
        own_point = self.batching.sizes.vary(point, {symbol.name: len(rows)})
        total = point[symbol.name]

        def read(source: Node | MicrobatchInput) -> Any:
            if isinstance(source, MicrobatchInput):
                whole = inputs[source.node]
                return take_rows(whole, source.layout, point, total, rows.start, rows.stop)
            return known[source]

        for node in self.nodes:
            operands = {
                operand: read(self.sources[node, operand]) for operand in node.all_input_nodes
            }
            call = node.args, node.kwargs
            args, kwargs = concrete_arguments(call, operands.__getitem__, own_point, device)
            known[node] = run_node(node, args, kwargs, device)
        return known[self.result]
