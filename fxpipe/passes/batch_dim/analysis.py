"""Finds the batch axis of every value, and the nodes at which rows meet."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
from torch.fx import Graph, Node

from fxpipe._torch import compat
from fxpipe.ir.axis_rules import table
from fxpipe.ir.axis_rules.table import NoRule, Site
from fxpipe.ir.graph import (
    LOSS,
    AtenCall,
    CallSummary,
    ancestors,
    info,
    pick,
    value,
    where,
    writable,
    written,
)
from fxpipe.ir.layouts import (
    PARTIAL_MEAN,
    PARTIAL_SUM,
    REPLICATE,
    BatchLayout,
    BatchShard,
    BatchSize,
    MixesRows,
    is_numbered,
)
from fxpipe.ir.pytree import leaf_paths
from fxpipe.ir.sizes import Dim, TraceSizes, evaluate
from fxpipe.opaque.module import OpaqueModule
from fxpipe.opaque.probe import Prober
from fxpipe.opaque.row_independence import independent_outputs
from fxpipe.passes.batch_dim.candidates import BatchAxisCandidates


@dataclass(frozen=True)
class BatchVerdict:
    """How one node runs on a micro-batch."""

    operands: tuple[
        BatchLayout, ...
    ]  # what it needs; an operand known before the step is cut to suit
    outputs: tuple[BatchLayout, ...]
    mixes: bool = False
    counts_rows: bool = False  # it uses the batch size as a number, which stays the whole batch's
    reads_row_numbers: bool = False  # as values, and not just to index the batch or to pass them on
    mixed_outputs: frozenset[int] = frozenset()  # where only some of an opaque call's results mix
    size_bound: bool = False  # it rests on a comparison, which says nothing about a larger batch


@dataclass(eq=False)
class Batching:
    sizes: TraceSizes
    symbol: sympy.Symbol | None = None  # the batch size; None if the graph cannot be divided
    layouts: dict[Node, BatchLayout] = field(default_factory=dict)
    verdicts: dict[Node, BatchVerdict] = field(default_factory=dict)
    weights: set[Node] = field(default_factory=set)  # parameters, and what they alone give
    pinned: str | None = None  # why there is no symbol, if the model is to blame
    divides: bool = False  # whether any layer sees rows
    middle: list[Node] = field(default_factory=list)  # rows meet here, with weights still to come
    rival: tuple[str, int] | None = None  # another input axis that may just as well be the batch

    def is_cross_batch(self, node: Node) -> bool:
        """Whether the node needs the whole batch: it mixes rows, or reads a total, or stores."""
        verdict = self.verdicts.get(node)
        sources = (source for source in node.all_input_nodes if not info(source).parameter_free)
        totals = any(self.layouts.get(source) in (PARTIAL_SUM, PARTIAL_MEAN) for source in sources)
        return bool(totals or info(node).stores or (verdict and verdict.mixes))

    def has_rows(self, node: Node) -> bool:
        verdict = self.verdicts.get(node, BatchVerdict((), ()))
        return any(isinstance(layout, BatchShard) for layout in verdict.operands + verdict.outputs)

    def obstacle(self, live: Container[Node]) -> str | None:
        """Why micro-batches would change what these nodes compute, if they would."""
        if not (middle := [node for node in self.middle if node in live]):
            return self.pinned
        node = next((n for n in middle if not info(n).stores), middle[0])
        about = info(node)
        if isinstance(node.target, OpaqueModule) and about.op and about.op.effects:
            return f"{where(about.module, about.line)} has side effects"
        cause = "updates its own state" if about.stores else "mixes the rows of the batch"
        return f"{where(about.module, about.line)} {cause}"


def choose_batching(graph: Graph, axes: BatchAxisCandidates, prober: Prober) -> Batching:
    """Takes the lowest axis of the first input along which rows stay apart."""
    tried: dict[sympy.Symbol, Batching] = {}
    for symbol in axes.candidates():
        tried[symbol] = _Analysis(BatchSize(axes.sizes, symbol), prober).run(graph)
        if tried[symbol].divides and not tried[symbol].middle:
            chosen = tried[symbol]
            break
    else:
        tried = {symbol: batching for symbol, batching in tried.items() if batching.divides}
        if (chosen := tried.get(axes.fallback())) is None:  # type: ignore[assignment]
            return Batching(axes.sizes)
        fewest = min(tried.values(), key=lambda batching: len(batching.middle))
        # Batch normalisation, the usual cause, takes the first axis for the batch.
        if not any(info(node).stores for node in chosen.middle):
            chosen.rival = axes.rival(chosen.symbol, fewest.symbol)
    _separate_mixed_outputs(graph, chosen)
    chosen.sizes = replace(chosen.sizes, limits=_size_limits(chosen))
    return chosen


class _Analysis:
    def __init__(self, batch: BatchSize, prober: Prober) -> None:
        self.batch, self.prober = batch, prober
        self.batching = Batching(batch.sizes, batch.symbol)
        self._known: dict[Any, BatchVerdict] = {}
        self._weights = self.batching.weights

    def run(self, graph: Graph) -> Batching:
        batching, layouts = self.batching, self.batching.layouts
        for node in graph.nodes:
            if _is_weight(node, self._weights):
                self._weights.add(node)
            if node.op != "call_function":
                layouts[node] = self._by_shape(value(node).shape, REPLICATE)
            elif node.target in (writable, written):
                source = node.all_input_nodes[0]
                layouts[node] = _unnumbered(layouts[source])
                if not info(node).parameter_free:
                    batching.verdicts[node] = self._copy(source, layouts[node])
            elif node.target is pick:
                source = node.all_input_nodes[0]
                layouts[node] = batching.verdicts[source].outputs[output_index(node)]
            else:
                verdict = batching.verdicts[node] = self._judge(node)
                if info(node).value:
                    layouts[node] = verdict.outputs[0]
        calls = [
            node for node in graph.nodes if not info(node).parameter_free and node.op != "get_attr"
        ]
        layers = list(filter(self._applies_weights, calls))
        batching.divides = any(map(batching.has_rows, layers or calls))
        before_weights = ancestors(layers)
        batching.middle = [n for n in calls if n in before_weights and batching.is_cross_batch(n)]
        return batching

    def _copy(self, source: Node, layout: BatchLayout) -> BatchVerdict:
        try:
            self.batch.axis(value(source).shape)
        except MixesRows:
            return BatchVerdict((REPLICATE,), (layout,), mixes=True)
        return BatchVerdict((layout,), (layout,))

    def _applies_weights(self, node: Node) -> bool:
        """A layer, as opposed to a loss's temperature or a penalty on the weights."""
        if info(node).module == LOSS:
            return False
        operands = info(node).operands
        matrices = any(len(value(n).shape) > 1 for n in operands if n in self._weights)
        return matrices and node not in self._weights

    def _by_shape(self, shape: Sequence[Any], otherwise: BatchLayout) -> BatchLayout:
        with contextlib.suppress(MixesRows):
            if (axis := self.batch.axis(shape)) is not None:
                return BatchShard(axis)
        return otherwise

    def _judge(self, node: Node) -> BatchVerdict:
        about = info(node)
        assert about.op
        operands = tuple(self._demands(node))
        passed_count = self.batch.varies((node.args, node.kwargs))
        key = about.op, operands, passed_count, about.parameter_free
        if key not in self._known:
            self._known[key] = self._decide(node, about.op, operands, passed_count)
        return self._known[key]

    def _demands(self, node: Node) -> Iterator[BatchLayout]:
        """An operand known before the step can be cut to match those that are not."""
        layouts, operands, same = self.batching.layouts, info(node).operands, self.batch.equal
        settled = [
            (value(other).shape[rows.axis], rows.outer)
            for other in operands
            if isinstance(rows := layouts[other], BatchShard) and not info(other).parameter_free
        ]
        for operand in operands:
            layout = layouts[operand]
            if not info(operand).parameter_free:
                yield layout
            elif isinstance(layout, BatchShard):
                size = value(operand).shape[layout.axis]
                outer = next((outer for other, outer in settled if same(other, size)), layout.outer)
                yield layout if same(outer, layout.outer) else BatchShard(layout.axis, outer)
            else:
                yield REPLICATE

    def _decide(
        self, node: Node, op: CallSummary, operands: tuple[BatchLayout, ...], passed_count: bool
    ) -> BatchVerdict:
        guessed = BatchVerdict(
            tuple(map(_unnumbered, operands)),
            tuple(self._guess(node, meta.shape, operands) for meta in op.outputs),
        )
        try:
            if op.effects or PARTIAL_SUM in operands or PARTIAL_MEAN in operands:
                raise MixesRows
            for operand in info(node).operands:
                self.batch.axis(value(operand).shape)
            return self._follow(node, op, operands, passed_count)
        except MixesRows:
            return replace(guessed, mixes=True)
        except NoRule:
            return self._test(node, guessed)

    def _test(self, node: Node, guessed: BatchVerdict) -> BatchVerdict:
        """Where shapes do not tell, the call is watched as it runs."""
        is_opaque = isinstance(node.target, OpaqueModule)
        if info(node).parameter_free or (is_opaque and info(node).module == LOSS):
            return replace(guessed, mixes=True)
        found = independent_outputs(
            node, guessed.operands, guessed.outputs, self.batch, self.prober
        )
        if found is None or not (is_opaque or all(found.apart)):
            return replace(guessed, mixes=True)
        mixed = frozenset(index for index, apart in enumerate(found.apart) if not apart)
        return replace(guessed, mixed_outputs=mixed, size_bound=found.unseen)

    def _guess(
        self, node: Node, shape: Sequence[Any], operands: Sequence[BatchLayout]
    ) -> BatchLayout:
        """From shapes alone: rows where the batch size is, laid out like an operand's."""
        layout = self._by_shape(shape, REPLICATE)
        for operand, rows in zip(info(node).operands, operands, strict=True):
            if isinstance(layout, BatchShard) and isinstance(rows, BatchShard):
                size = value(operand).shape[rows.axis]
                if self.batch.equal(size, shape[layout.axis]):
                    return BatchShard(layout.axis, rows.outer)
        return layout

    def _follow(
        self, node: Node, op: CallSummary, operands: tuple[BatchLayout, ...], passed_count: bool
    ) -> BatchVerdict:
        """Carries layouts through the call's ATen steps."""
        if op.steps is None:
            raise NoRule
        layouts = dict(zip(op.operand_ids, operands, strict=True))
        steps = op.steps if op.writes else _contributing(op.steps, op.output_ids)
        unknown = (slot for step in steps if not table.covers(step) for slot in step.outputs)
        if any(self._by_shape(slot.shape, REPLICATE) is not REPLICATE for slot in unknown):
            raise NoRule  # the steps that prepare for it may only seem to mix
        as_number = any(table.uses_batch_as_number(step, self.batch) for step in steps)
        as_size = any(table.uses_batch_as_size(step, self.batch) for step in steps)
        if as_number and (as_size or not passed_count):
            raise MixesRows
        row_indices: Counter[int] = Counter()
        for step in steps:
            outputs = table.apply(Site(step, layouts, self.batch))
            layouts.update(zip((slot.id for slot in step.outputs), outputs, strict=True))
            row_indices.update(_row_numbers(Site(step, layouts, self.batch)))
        if not layouts.keys() >= set(op.output_ids):
            raise NoRule
        uses = Counter(slot.id for step in steps for slot in step.inputs)
        if any(uses[i] > count for i, count in row_indices.items()):
            raise MixesRows  # as in `x[rows, 0] = rows`: an index starts afresh, but a value does not
        numbers_used = set(row_indices)
        outputs = [layouts[output] for output in op.output_ids]
        pairs = list(zip(op.operand_ids, operands, strict=True))
        numbered = {i for i, layout in pairs if is_numbered(layout)}
        if info(node).parameter_free:
            passes_on = bool(outputs) and all(map(is_numbered, outputs))
            reads = not (passes_on or numbered <= numbers_used)
            return BatchVerdict(
                operands, tuple(outputs), counts_rows=as_number, reads_row_numbers=reads
            )
        # Row numbers are counted afresh in each micro-batch only where they index the batch.
        if numbered and numbers_used - set(op.operand_ids):
            raise MixesRows
        operands = tuple(x if i in numbers_used else _unnumbered(x) for i, x in pairs)
        return BatchVerdict(operands, tuple(map(_unnumbered, outputs)), counts_rows=as_number)


def _size_limits(batching: Batching) -> tuple[Dim, ...]:
    """Code that could only be compared is compared again for more rows, or twice the elements."""
    sizes, verdicts = batching.sizes, batching.verdicts
    compared = [node for node in verdicts if verdicts[node].size_bound and batching.has_rows(node)]
    if not compared or batching.middle:
        return ()
    shapes = {value(operand).shape for node in compared for operand in info(node).operands}
    counts = {sizes.resolve(sympy.Mul(*shape)) for shape in shapes}
    limits = [count <= 2 * evaluate(count, sizes.hints) for count in counts if count.free_symbols]
    return batching.symbol <= evaluate(batching.symbol, sizes.hints), *limits


def _contributing(steps: Sequence[AtenCall], outputs: Iterable[int]) -> list[AtenCall]:
    """Leaves out the steps that only check a call's arguments."""
    needed, kept = set(outputs), []
    for step in reversed(steps):
        if compat.schema(step.op).is_mutable:  # it may reach a result through a view
            return list(steps)
        if any(slot.id in needed for slot in step.outputs):
            needed.update(slot.id for slot in step.inputs)
            kept.append(step)
    return kept[::-1]


def _row_numbers(site: Site) -> list[int]:
    """The index with which a step picks each row by its own number."""
    rows, indices = site.rows(site["self"]) if site["indices"] else None, site["indices"]
    if not rows or not isinstance(indices, list) or rows.axis >= len(indices):
        return []
    own = site.rows(indices[rows.axis])
    return [indices[rows.axis].id] if own and own.numbered else []


def _unnumbered(layout: BatchLayout) -> BatchLayout:
    return replace(layout, numbered=False) if isinstance(layout, BatchShard) else layout


def _is_weight(node: Node, weights: set[Node]) -> bool:
    """A parameter, or something made from parameters and buffers alone."""
    derived = all(source in weights or source.op == "get_attr" for source in node.all_input_nodes)
    return derived and not info(node).parameter_free


def output_index(picked: Node) -> int:
    source, route = picked.args
    return leaf_paths(info(source).op.result).index(route.steps)  # type: ignore[arg-type,union-attr]


def _separate_mixed_outputs(graph: Graph, batching: Batching) -> None:
    """An expert layer may also return a balancing loss, which a second call computes whole."""
    for node, verdict in list(batching.verdicts.items()):
        picks = [p for p in node.users if verdict.mixed_outputs and p.target is pick]
        picks = [p for p in picks if output_index(p) in verdict.mixed_outputs]
        if picks:
            with graph.inserting_after(max(node.users)):
                twin = graph.node_copy(node)
            twin.meta["info"] = replace(info(node), group=twin)
            batching.verdicts[twin] = replace(verdict, mixes=True)
            for picked in picks:
                picked.replace_input_with(node, twin)
                info(picked).group = twin
                twin.append(picked)
