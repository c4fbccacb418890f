"""Turns the model's trace into the trace of one tensor rank.

Splits start at the weights and flow forward for as long as calls can work on parts:

    x ── share ── colwise ── heads, attention ── rowwise ── all-reduce ── residual, norm ──
    x ── gather ─ colwise ── heads, attention ── rowwise ── scatter ───── the same, on some tokens

The result is an ordinary trace on plain tensors, with the same shapes on every rank, so it is
planned, cut, generated and run like any other.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby, takewhile
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe._torch import compat
from fxpipe.ir.graph import CallSummary, TracedWeights, info, pick, value, where, writable, written
from fxpipe.ir.layouts import BatchShard
from fxpipe.ir.sizes import Dim, depends_on_data
from fxpipe.ir.trace import Trace
from fxpipe.opaque.module import OpaqueModule
from fxpipe.partition.cost.roofline import op_of
from fxpipe.passes.batch_dim.analysis import output_index
from fxpipe.passes.tensor_parallel.collectives import (
    OwnRows,
    TensorGroup,
    VocabParallelCrossEntropy,
)
from fxpipe.passes.tensor_parallel.local_graph import LocalGraph, argument
from fxpipe.passes.tensor_parallel.local_shapes import LocalShapes
from fxpipe.passes.tensor_parallel.propagation import (
    COPIED,
    PARTIAL,
    WHOLE,
    Algebra,
    TensorLayout,
    TensorShard,
)
from fxpipe.passes.tensor_parallel.strategies import SHAPED_LIKE, Arrangement, Chooser
from fxpipe.passes.unpad.analysis import TokenPacking

_SERIALS = 2**32  # between two ranks' numbers for the same random operation


class LocalWeights(TracedWeights):
    """A parameter that is a DTensor is read as its local part, through which its gradient flows."""

    def __init__(self, trace: Trace) -> None:
        self.update(trace.weights)
        self.parts, self._traced = trace.weights.parts, trace.weights
        self._captured = trace.captured

    def __getitem__(self, name: str) -> Tensor:
        # A replay may have put another tensor under a name.
        weight = self._traced[name] if name in self._captured else super().__getitem__(name)
        return weight.to_local() if compat.is_dtensor(weight) else weight  # type: ignore[attr-defined]


def localise(trace: Trace, axes: Mapping[str, int], team: TensorGroup, sequence: bool) -> Trace:
    """`axes` has the split axis of some weights. With `sequence`, sums are scattered by token."""
    return _Localiser(trace, axes, team, sequence).run()


def unshardable_weights(trace: Trace) -> dict[str, str]:
    """The weights that have to stay whole, each with the module that is the cause."""
    found = {}
    for node in trace.graph.nodes:
        if isinstance(node.target, OpaqueModule):
            found.update(dict.fromkeys(node.target.parameters, node.target.reason))
        elif stored := info(node).stores:
            found[stored] = f"{where(info(node).module, info(node).line)} writes to a weight"
    return found


class _Localiser:
    def __init__(
        self, trace: Trace, axes: Mapping[str, int], team: TensorGroup, sequence: bool
    ) -> None:
        self.trace, self.axes, self.team, self.sequence = trace, axes, team, sequence
        self.algebra = Algebra(trace.sizes, team.size)
        self.shapes = LocalShapes(self.algebra)
        # A trace without a batch axis has not marked its weights.
        parameters = {
            n for n in trace.graph.nodes if n.op == "get_attr" and not info(n).parameter_free
        }
        self.chooser = Chooser(self.algebra, trace.batching.weights | parameters)
        self.local = LocalGraph(trace.batching, team, self.shapes)
        self._choices: dict[Node, Arrangement] = {}
        self._ops: dict[Any, CallSummary] = {}

    def run(self) -> Trace:
        trace, local = self.trace, self.local
        for name, cause in unshardable_weights(trace).items():
            if name in self.axes:
                raise ValueError(
                    f"{name} is split over the tensor ranks, but this call needs it whole: {cause}."
                    " Plan from an example of this call, or leave the module out of tp_plan."
                )
        assert self.axes.keys().isdisjoint(map(trace.weights.whole, trace.weights.parts))
        wanted = {*trace.results, trace.loss, *trace.updates.values(), *trace.kept}
        whole: dict[Any, Node] = {}
        nodes = list(trace.graph.nodes)  # a graph's own iterator starts again once it has ended
        for _, run in groupby(nodes, lambda node: info(node).group or node):
            group = list(run)
            self._add_group(group)
            for node in group:
                if local.placements[node] is WHOLE:
                    whole[node] = local.nodes[node]
                elif node in wanted:
                    whole[node] = local.gathered(node)
        local.batching.middle = [local.nodes[node] for node in trace.batching.middle]
        return replace(
            trace,
            graph=local.graph,
            needed=TokenPacking(),  # every token is computed
            batching=local.batching,
            weights=LocalWeights(trace),
            placeholders=[whole[node] for node in trace.placeholders],
            results=[whole[leaf] if isinstance(leaf, Node) else leaf for leaf in trace.results],
            loss=whole.get(trace.loss),
            updates={index: whole[node] for index, node in trace.updates.items()},
            kept=[whole[node] for node in trace.kept],
            guards=[replace(guard, node=whole[guard.node]) for guard in trace.guards],
            returns=[
                (path, [whole[node] for node in takewhile(whole.__contains__, nodes)])
                for path, nodes in trace.returns
            ],
        )

    def _add_group(self, group: list[Node]) -> None:
        local, first = self.local, group[0]
        if first.op != "call_function":
            axis = self.axes.get(str(first.target)) if first.op == "get_attr" else None
            local.copy(first, {}, WHOLE if axis is None else TensorShard(axis, 1, self.team.size))
        elif first.target is writable and not self._writes_parts(group):
            for node in group:
                self._add_whole(node)
        else:
            for node in group:
                self._add(node)

    def _writes_parts(self, group: list[Node]) -> bool:
        """Whether a write can go to each rank's part. One that goes through a view never does."""
        target, write, *rest = group
        if len(rest) != 1 or not info(write).op or self.trace.batching.is_cross_batch(write):
            return False
        placements = self.local.placements
        given = [placements[target.args[0] if n is target else n] for n in info(write).operands]  # type: ignore[index]
        return bool(self.chooser.choose(write, given).slots)

    def _add(self, node: Node) -> None:
        local = self.local
        given = [local.placements[operand] for operand in info(node).operands]
        source: Any = node.args[0] if node.args else None
        if node.target in (writable, written):
            local.copy(node, {}, local.placements[source])
        elif node.target is pick and source in self._choices:
            local.copy(node, {}, self._choices[source].result(op_of(source), output_index(node)))
        elif all(placement is WHOLE for placement in given):
            self._add_whole(node)
        elif not (self._add_lookup(node, given) or self._add_cross_entropy(node, given)):
            if self.trace.batching.is_cross_batch(node):
                self._add_whole(node)
            else:
                self._add_call(node, self.chooser.choose(node, given))
        if local.placements[node] is PARTIAL:
            local.settle(node, self._tokens(node) if self.sequence else WHOLE)

    def _add_whole(self, node: Node) -> None:
        operands = {n: self.local.fetch(n, WHOLE, node) for n in node.all_input_nodes}
        self.local.copy(node, operands, WHOLE)

    def _add_call(self, node: Node, choice: Arrangement) -> None:
        local, about, op = self.local, info(node), op_of(node)
        operands = {}
        for operand, wanted in zip(about.operands, choice.operands, strict=True):
            if wanted is not None:
                shared = wanted is WHOLE and choice.slots
                operands[operand] = local.fetch(operand, COPIED if shared else wanted, node)
            elif node.target not in SHAPED_LIKE:
                operands[operand] = local.nodes[operand]
        placement = choice.result(op, 0) if about.value else WHOLE
        call: Any = None
        if node.target in SHAPED_LIKE and value(node).dtype == value(about.operands[0]).dtype:
            shape = self.shapes.shape(value(node).shape, placement)
            call = SHAPED_LIKE[node.target], (about.operands[0], tuple(map(argument, shape))), {}
        new = local.copy(node, operands, placement, self._op(op, choice.slots), call)
        if op.random and choice.slots:  # each part needs noise of its own
            info(new).serial += _SERIALS * self.team.rank
        self._choices[node] = choice

    def _add_lookup(self, node: Node, given: list[TensorLayout]) -> bool:
        """In a table that is split by rows, each rank finds its own, and zeros for the others."""
        if node.target is not F.embedding or not _is_along(given[-1], 0, self.team.size):
            return False
        options = _arguments(node)
        ids, table, padding = map(options.pop, ("input", "weight", "padding_idx"))
        if options["max_norm"] or options["scale_grad_by_freq"] or options["sparse"]:
            return False
        local, rows = self.local, value(table).shape[0]
        ends = OwnRows(self.team, rows // self.team.size, padding and padding % rows)
        asked = {local.fetch(ids, WHOLE, node): local.layout_for(ids, node)}
        operands = {ids: local.add(ends, asked, (), value(ids), node), table: local.nodes[table]}
        call = F.embedding, (ids, table), {"padding_idx": None, **options}
        found = local.copy(node, operands, PARTIAL, call=call)
        layout = local.layout_for(node, node)
        local.nodes[node] = local.add(ends, asked | {found: layout}, (), value(node), node)
        return True

    def _add_cross_entropy(self, node: Node, given: list[TensorLayout]) -> bool:
        """Logits that are split by class are never gathered for it."""
        if node.target is not F.cross_entropy or not _is_along(given[0], 1, self.team.size):
            return False
        options, op = _arguments(node), op_of(node)
        logits, target, reduction = options["input"], options["target"], options["reduction"]
        unusual = ("weight", "size_average", "reduce")
        if any(options[name] is not None for name in unusual) or options["label_smoothing"]:
            return False
        if reduction == "mean" or value(target).dtype.is_floating_point:
            return False
        loss = VocabParallelCrossEntropy(
            self.team, options["ignore_index"], reduction, value(node).dtype
        )
        operands = {logits: self.local.nodes[logits], target: self.local.fetch(target, WHOLE, node)}
        inside = (slot for step in op.steps or () for slot in (*step.inputs, *step.outputs))
        slots = {slot.id: given[0] for slot in inside if slot.shape == value(logits).shape}
        self.local.copy(node, operands, WHOLE, self._op(op, slots), (loss, (logits, target), {}))
        return True

    def _op(self, op: CallSummary, slots: Mapping[int, TensorLayout]) -> CallSummary:
        if (key := (op, *slots.items())) not in self._ops:
            self._ops[key] = self.shapes.op(op, slots) if slots else op
        return self._ops[key]

    def _tokens(self, node: Node) -> TensorLayout:
        """A split along the sequence: the last axis before the features that is not the batch."""
        shape, batching = value(node).shape, self.trace.batching
        rows = batching.layouts.get(node)
        for axis in reversed(range(len(shape) - 1)):
            outer: Dim = 1
            count = self.trace.sizes.resolve(shape[axis])
            if (
                isinstance(rows, BatchShard) and rows.axis == axis
            ):  # tokens flattened with the batch
                if rows.outer == 1:
                    outer, count = batching.symbol, self.algebra.quotient(count, batching.symbol)
                else:
                    count = self.algebra.quotient(rows.outer, 1)
            known = count not in (None, 1) and not depends_on_data([count])
            if known and self.algebra.quotient(shape[axis], outer * count) is not None:
                return TensorShard(axis, outer, count)
        return WHOLE


def _is_along(placement: TensorLayout, axis: int, ranks: int) -> bool:
    return placement == TensorShard(axis, 1, ranks)


def _arguments(node: Node) -> dict[str, Any]:
    call = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
    call.apply_defaults()
    return call.arguments
