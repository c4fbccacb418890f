"""Finds what forbids `microbatches=N` for a model whose rows mix.

With that option each micro-batch stands for the batch, and must get what the unsplit model would
give it on its own inputs. The stages' own calls meet that. It fails where a value of the whole
batch reaches a stage, or where the micro-batches' results cannot be joined.
"""

from __future__ import annotations

import inspect
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

import numpy as np
from torch.fx import Node

from fxpipe.ir.graph import LOSS, ancestors, descendants, info, leaves_of, reachable, value, where
from fxpipe.ir.layouts import (
    PARTIAL_MEAN,
    PARTIAL_SUM,
    REPLICATE,
    BatchShard,
    BatchSize,
    MicrobatchInput,
)
from fxpipe.ir.program import Program
from fxpipe.ir.pytree import Constant, Leaf, TreeSpec, children
from fxpipe.ir.sizes import (
    SizePoint,
    SymbolicSize,
    depends_on_data,
    evaluate,
    python_source,
    symbols_in,
)
from fxpipe.ir.trace import ValueGuard
from fxpipe.opaque.module import OpaqueModule
from fxpipe.opaque.op_inference import ProbedOp


class MicrobatchHazards:
    """Searches a program that runs `per_microbatch` for reasons why it would be wrong."""

    def __init__(self, program: Program, rowless: Container[str]) -> None:
        """`rowless` names the inputs that the user has said to have no batch axis."""
        self.program = program
        self.batching = program.batching
        self.rowless = rowless
        assert self.batching.symbol is not None
        self.batch = BatchSize(self.batching.sizes, self.batching.symbol)
        # A loss_fn is applied to the joined outputs, so it may read the whole batch.
        self.body = [node for node in program.body if info(node).module != LOSS]
        self.tail = [node for node in program.tail if info(node).module != LOSS]
        self.mixing = list(filter(self.batching.is_cross_batch, self.body))
        self.mixed = descendants(self.mixing)

    def first(self, point: SizePoint, counts: Iterable[int]) -> str | None:
        """Describes a hazard in dividing the batch at `point` into any of these `counts`."""
        searches = (
            self._undivided_inputs(point),
            self._undivided_arguments(point[self.batch.symbol.name]),
            self._whole_batch_values(),
            self._whole_batch_factors(),
            self._branches(),
            self._size_conditions(point, counts),
            self._injected_gradients(),
            self._unjoinable_results(),
        )
        return next((hazard for search in searches for hazard in search), None)

    def _undivided_inputs(self, point: SizePoint) -> Iterator[str]:
        """Inputs, such as images or labels, that belong to rows in a way that no shape shows.

        One is suspect if it takes part in mixing, or if it is as long as the batch.
        """
        for source in self.program.trace.placeholders:
            name, shape = source.target, value(source).shape
            is_stated = name in self.rowless and not self._has_batch_size(source)
            if not shape or is_stated or isinstance(self.batching.layouts[source], BatchShard):
                continue
            mixers = filter(self._combines_rows, self.body)
            readers = [n for n in mixers if source in self._rowless_ancestors(n.all_input_nodes)]
            if not readers and evaluate(shape[0], point) == point[self.batch.symbol.name]:
                readers = sorted(n for n in ancestors(self.body + self.tail) if _reads(n, source))
            if readers:
                yield (
                    f"{_place(readers[0])} reads the input {name!r}, which cannot be divided among "
                    "the micro-batches. If all of it belongs to every row, pass "
                    f"batch_axes={{{name!r}: None}}"
                )

    def _undivided_arguments(self, rows: int) -> Iterator[str]:
        """Python values that an opaque module is passed, and that may describe each row."""
        for node in self.mixing:
            if isinstance(node.target, OpaqueModule):
                groups = children(node.target.arguments).values()  # positional, and by keyword
                arguments = (each for group in groups for each in children(group).values())
                if any(_may_hold_rows(argument, rows) for argument in arguments):
                    yield (
                        f"{_place(node)} is passed a list, array or closure that may describe the "
                        "whole batch, and only tensors can be divided"
                    )

    def _whole_batch_values(self) -> Iterator[str]:
        """Values that stages read from the prologue, and that depend on the whole batch."""
        layouts = self.batching.layouts
        fed = []
        for node in self.body:
            if (verdict := self.batching.verdicts.get(node)) and verdict.counts_rows:
                yield f"{_place(node)} computes with the size of the whole batch"
            for operand in filter(_is_in_prologue, node.all_input_nodes):
                source, own = self.program.source(node, operand), layouts[operand]
                if (
                    isinstance(source, MicrobatchInput)
                    and isinstance(own, BatchShard)
                    and source.layout != own
                ):
                    yield f"{_place(node)} depends on a row's place in the whole batch"
                fed.append(operand)
        for node in sorted(ancestors(fed)):
            if info(node).stores:
                yield f"{_place(node)} updates a weight once for the whole batch"
            elif self._reads_whole_batch(node):
                yield f"{_place(node)} computes a value from the whole batch's inputs"

    def _whole_batch_factors(self) -> Iterator[str]:
        """The same for the tail, which may divide by a count to weigh the micro-batches."""
        for node in self.tail:
            op = info(node).op
            divides = op and op.steps and any(step.name == "div" for step in op.steps)
            sources = ancestors(filter(_is_in_prologue, node.all_input_nodes))
            for source in sorted(filter(self._reads_whole_batch, sources)):
                mixes = self.batching.verdicts[source].mixes and self.batching.has_rows(source)
                if mixes or not divides:
                    yield f"{_place(source)} computes a value from the whole batch's inputs"

    def _branches(self) -> Iterator[str]:
        """Python branches on values, which a micro-batch might take the other way."""
        for guard in self.program.trace.guards:
            if not (guard.shortcut or info(guard.node).module == LOSS or self._holds_by_row(guard)):
                yield f"{_place(guard.node)} reads a value of the whole batch in Python"

    def _size_conditions(self, point: SizePoint, counts: Iterable[int]) -> Iterator[str]:
        """Conditions on sizes that a micro-batch would not meet as the whole batch did."""
        sizes, symbol = self.batch.sizes, self.batch.symbol
        # A micro-batch may take another kernel. But a guard such as `rows >= 16` also makes the
        # length of `x[:8]` a constant, so it counts if any call does away with the batch axis.
        if all(map(self._returns_rows, filter(self.batching.has_rows, self.mixing))):
            others = (guard for guard in sizes.guards if guard not in sizes.kernel_choices)
            sizes = replace(sizes, guards=tuple(others))
        total, guards = point[symbol.name], sizes.readable_guards(may_be_one=symbol)
        for rows in sorted({n for count in counts for n in (total // count, -(-total // count))}):
            part = sizes.vary(point, {symbol.name: rows})
            for test, line in self.program.trace.size_conditions.items():
                if evaluate(test, part) != evaluate(test, point):
                    yield f"{line} would take another branch for a micro-batch of size {rows}"
            for guard in guards:
                if not evaluate(guard, part):
                    condition = python_source(guard).replace(symbol.name, "rows")
                    yield (
                        f"the model relies on {condition}, which is false for a micro-batch of "
                        f"size {rows}"
                    )

    def _injected_gradients(self) -> Iterator[str]:
        """Opaque calls that add a gradient of their own, as some auxiliary losses do."""
        for node in self.mixing:
            if isinstance(op := info(node).op, ProbedOp) and op.injects_gradient:
                yield (
                    f"{_place(node)} adds a gradient of its own in the backward pass, and would "
                    "add it again for each micro-batch"
                )

    def _unjoinable_results(self) -> Iterator[str]:
        """Results that can be neither concatenated as rows, nor added, nor averaged."""
        layouts = self.batching.layouts
        joined = [n for n in self.program.joined if n in self.mixed and layouts[n] is REPLICATE]
        for node in joined:
            if self._has_batch_size(node) or _is_integer(node):
                yield f"{_place(node)} gives a result that cannot be joined from micro-batches"
        for node in sorted(self._rowless_ancestors(joined).intersection(self.mixing)):
            if isinstance(info(node).op, ProbedOp) and not self._returns_rows(node):
                yield (
                    f"{_place(node)} returns only a total, and there is no telling whether the "
                    "micro-batches' totals should be added or averaged"
                )

    def _rowless_ancestors(self, nodes: Iterable[Node]) -> set[Node]:
        """These nodes and their sources, as far back as none has rows."""

        def rowless(some: Iterable[Node]) -> list[Node]:
            return [n for n in some if not isinstance(self.batching.layouts.get(n), BatchShard)]

        return reachable(rowless(nodes), lambda node: rowless(node.all_input_nodes))

    def _combines_rows(self, node: Node) -> bool:
        """Whether a node mixes rows, or looks something up with indices that mixing has given."""
        indices = (n for n in node.all_input_nodes if n in self.mixed and _is_integer(n))
        return self.batching.is_cross_batch(node) or any(indices)

    def _reads_whole_batch(self, node: Node) -> bool:
        """Whether a call would give a row another result in a smaller batch."""
        verdict = self.batching.verdicts.get(node)
        if not verdict or not (
            self.batching.has_rows(node) or self.batch.varies((node.args, node.kwargs))
        ):
            return False
        totals = PARTIAL_SUM in verdict.outputs or PARTIAL_MEAN in verdict.outputs
        return totals or verdict.mixes or verdict.counts_rows or verdict.reads_row_numbers

    def _holds_by_row(self, guard: ValueGuard) -> bool:
        """Whether a guard holds for any part of the batch if it holds for the whole.

        An assertion does: what is true of all rows, or of none, is so for any of them.
        """
        sources = [guard.node]
        if isinstance(guard.value, bool) and len(read := guard.node.all_input_nodes) == 1:
            op = info(read[0]).op
            if op and op.steps and op.steps[-1].name == ("all" if guard.value else "any"):
                sources = read[0].all_input_nodes
        return not any(map(self._reads_whole_batch, ancestors(sources)))

    def _has_batch_size(self, node: Node) -> bool:
        shape = value(node).shape
        return depends_on_data(shape) or any(self.batch.scales(d) is not False for d in shape)

    def _returns_rows(self, node: Node) -> bool:
        return any(
            isinstance(layout, BatchShard) for layout in self.batching.verdicts[node].outputs
        )


def _may_hold_rows(spec: TreeSpec, rows: int) -> bool:
    """Whether a Python value has one item for each row, or could hide such a thing."""
    if isinstance(spec, Leaf):
        return False
    if isinstance(spec, Constant):
        if isinstance(spec.value, np.ndarray):
            return rows in spec.value.shape
        return inspect.isfunction(spec.value) and bool(spec.value.__closure__)
    items = list(children(spec).values())
    is_list = issubclass(spec.kind, (list, tuple)) and not any(isinstance(i, Leaf) for i in items)
    return (is_list and len(items) == rows) or any(_may_hold_rows(item, rows) for item in items)


def _reads(node: Node, source: Node) -> bool:
    """Whether a call is passed a tensor, or its length."""
    sizes = (size.expr for size in leaves_of((node.args, node.kwargs), SymbolicSize))
    return source in node.all_input_nodes or bool(
        symbols_in(sizes) & symbols_in(value(source).shape[:1])
    )


def _is_in_prologue(node: Node) -> bool:
    return node.op == "call_function" and info(node).parameter_free


def _is_integer(node: Node) -> bool:
    meta = info(node).value
    return meta is not None and not (meta.dtype.is_floating_point or meta.dtype.is_complex)


def _place(node: Node) -> str:
    return where(info(node).module, info(node).line)
