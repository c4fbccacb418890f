"""Rewrites a trace, node by node, into the trace that one tensor rank runs."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe._torch import compat
from fxpipe.ir.annotations import TokenPacking
from fxpipe.ir.axis_rules.size_comparer import SizeComparer
from fxpipe.ir.graph import (
    CallSummary,
    TracedWeights,
    bound_arguments,
    info,
    op_of,
    pick,
    value,
    where,
    writable,
    written,
)
from fxpipe.ir.layouts import (
    PARTIAL_SUM,
    REPLICATE,
    REPLICATE_PARTIAL_GRAD,
    BatchShard,
    TensorLayout,
    TensorShard,
)
from fxpipe.ir.sizes import Dim, depends_on_data
from fxpipe.ir.trace import Trace
from fxpipe.opaque.module import OpaqueModule
from fxpipe.passes.batch_dim.analysis import output_index
from fxpipe.passes.tensor_parallel.collectives import (
    TensorGroup,
    VocabParallelCrossEntropy,
    VocabParallelLookup,
)
from fxpipe.passes.tensor_parallel.local_graph import LocalGraph, NodeCall, size_argument
from fxpipe.passes.tensor_parallel.local_shapes import LocalShapes
from fxpipe.passes.tensor_parallel.strategies import GIVEN_SHAPE, ShardingStrategy, StrategyChooser

_SERIALS_PER_RANK = 2**32  # between two ranks' numbers for the same random operation


@dataclass(frozen=True)
class TensorParallelContext:
    """What the tensor-parallel pass is given besides the trace."""

    split_axes: Mapping[str, int]  # the sharded axis of each sharded weight, by its name
    group: TensorGroup
    sequence: bool  # whether partial sums are reduce-scattered by token, or else all-reduced


def shard_tensors(trace: Trace, context: TensorParallelContext) -> Trace:
    """Returns a new trace for the rank `context.group.rank`, and leaves the given one as it is."""
    for name, cause in unshardable_weights(trace).items():
        if name in context.split_axes:
            raise ValueError(
                f"{name} is split over the tensor ranks, but this call needs it whole: {cause}."
                " Plan from an example of this call, or leave the module out of tp_plan."
            )
    sliced = map(trace.weights.whole, trace.weights.parts)
    assert context.split_axes.keys().isdisjoint(sliced)
    return _Rewriter(trace, context).run()


def unshardable_weights(trace: Trace) -> dict[str, str]:
    """The weights that have to stay whole, each with the cause."""
    causes = {}
    for node in trace.graph.nodes:
        if isinstance(node.target, OpaqueModule):
            causes.update(dict.fromkeys(node.target.parameters, node.target.reason))
        elif stored := info(node).stores:
            causes[stored] = f"{where(info(node).module, info(node).line)} writes to a weight"
    return causes


class _LocalWeights(TracedWeights):
    """Reads a parameter that is a DTensor as its local shard, through which its gradient flows."""

    def __init__(self, trace: Trace) -> None:
        self.update(trace.weights)
        self.parts = trace.weights.parts
        self._traced = trace.weights
        self._captured = trace.captured

    def __getitem__(self, name: str) -> Tensor:
        # A replay may have put another tensor under a captured name.
        weight = self._traced[name] if name in self._captured else super().__getitem__(name)
        return weight.to_local() if compat.is_dtensor(weight) else weight  # type: ignore[attr-defined]


class _Rewriter:
    """Adds each of the model's nodes to a `LocalGraph`, on shards where it can."""

    def __init__(self, trace: Trace, context: TensorParallelContext) -> None:
        self._trace = trace
        self._context = context
        self._ranks = context.group.size
        self._sizes = SizeComparer(trace.sizes)
        self._shapes = LocalShapes(self._sizes, self._ranks)
        self._local = LocalGraph(trace.batching, context.group, self._shapes)
        # A trace without a batch axis has not marked its weights.
        stored = (node for node in trace.graph.nodes if node.op == "get_attr")
        weights = trace.batching.weights | {n for n in stored if not info(n).parameter_free}
        self._chooser = StrategyChooser(self._sizes, self._ranks, weights)
        self._strategies: dict[Node, ShardingStrategy] = {}
        self._local_ops: dict[Hashable, CallSummary] = {}

    def run(self) -> Trace:
        trace, local = self._trace, self._local
        results = {*trace.results, trace.loss, *trace.updates.values(), *trace.kept}
        whole: dict[Any, Node] = {}  # the local nodes that hold the model's values whole
        nodes = list(trace.graph.nodes)  # a graph's own iterator starts again once it has ended
        for _, members in groupby(nodes, lambda node: info(node).group or node):
            group = list(members)
            self._add_group(group)
            for node in group:
                if local.layouts[node] is REPLICATE:
                    whole[node] = local.nodes[node]
                elif node in results:
                    whole[node] = local.gathered(node)
        cross_batch_nodes = [local.nodes[node] for node in trace.batching.cross_batch_nodes]
        return replace(
            trace,
            graph=local.graph,
            needed=TokenPacking(),  # every token is computed
            batching=replace(local.batching, cross_batch_nodes=cross_batch_nodes),
            weights=_LocalWeights(trace),
            placeholders=[whole[node] for node in trace.placeholders],
            results=[whole[leaf] if isinstance(leaf, Node) else leaf for leaf in trace.results],
            loss=whole.get(trace.loss),
            updates={index: whole[node] for index, node in trace.updates.items()},
            kept=[whole[node] for node in trace.kept],
            guards=[replace(guard, node=whole[guard.node]) for guard in trace.guards],
            returns=[
                (path, [whole[node] for node in takewhile(whole.__contains__, returned)])
                for path, returned in trace.returns
            ],
        )

    def _add_group(self, group: list[Node]) -> None:
        """Adds an input, a weight, a call with its picks, or the nodes of a write in place."""
        first = group[0]
        if first.op == "get_attr" and first.target in self._context.split_axes:
            axis = self._context.split_axes[str(first.target)]
            self._local.copy(first, {}, self._evenly_along(axis))
        elif first.op != "call_function":
            self._local.copy(first, {}, REPLICATE)
        elif first.target is writable and not self._writes_shards(group):
            for node in group:
                self._add_replicated(node)
        else:
            for node in group:
                self._add(node)

    def _writes_shards(self, group: list[Node]) -> bool:
        """Whether a write can go to each rank's shard. One that goes through a view never does."""
        target, write, *rest = group
        if len(rest) != 1 or not info(write).op or self._trace.batching.is_cross_batch(write):
            return False
        operands = (target.all_input_nodes[0] if n is target else n for n in info(write).operands)
        given = [self._local.layouts[operand] for operand in operands]
        return self._chooser.choose(write, given).is_sharded

    def _add(self, node: Node) -> None:
        local = self._local
        given = [local.layouts[operand] for operand in info(node).operands]
        source: Any = node.args[0] if node.args else None
        if node.target in (writable, written):
            local.copy(node, {}, local.layouts[source])
        elif node.target is pick and source in self._strategies:
            layout = self._strategies[source].output_layout(op_of(source), output_index(node))
            local.copy(node, {}, layout)
        elif all(layout is REPLICATE for layout in given):
            self._add_replicated(node)
        elif self._is_vocab_parallel_lookup(node, given):
            self._add_lookup(node)
        elif self._is_vocab_parallel_loss(node, given):
            self._add_cross_entropy(node, given[0])
        elif self._trace.batching.is_cross_batch(node):
            self._add_replicated(node)
        else:
            self._add_call(node, self._chooser.choose(node, given))
        if local.layouts[node] is PARTIAL_SUM:
            local.reduce(node, self._by_token(node) if self._context.sequence else REPLICATE)

    def _add_replicated(self, node: Node) -> None:
        operands = {n: self._local.fetch(n, REPLICATE, node) for n in node.all_input_nodes}
        self._local.copy(node, operands, REPLICATE)

    def _add_call(self, node: Node, strategy: ShardingStrategy) -> None:
        local, about, op = self._local, info(node), op_of(node)
        operands = {}
        for operand, wanted in zip(about.operands, strategy.operands, strict=True):
            if wanted is REPLICATE and strategy.is_sharded:
                operands[operand] = local.fetch(operand, REPLICATE_PARTIAL_GRAD, node)
            elif wanted is not None:
                operands[operand] = local.fetch(operand, wanted, node)
            elif node.target not in GIVEN_SHAPE:
                operands[operand] = local.nodes[operand]
        layout = strategy.output_layout(op, 0) if about.value else REPLICATE
        call = None
        if node.target in GIVEN_SHAPE and value(node).dtype == value(about.operands[0]).dtype:
            shape = tuple(map(size_argument, self._shapes.shape(value(node).shape, layout)))
            call = NodeCall(GIVEN_SHAPE[node.target], (about.operands[0], shape), {})
        new = local.copy(node, operands, layout, self._local_op(op, strategy.layouts), call)
        if op.random and strategy.is_sharded:  # each shard needs random numbers of its own
            info(new).serial += _SERIALS_PER_RANK * self._context.group.rank
        self._strategies[node] = strategy

    def _is_vocab_parallel_lookup(self, node: Node, given: list[TensorLayout]) -> bool:
        if node.target is not F.embedding or given[-1] != self._evenly_along(0):
            return False
        options = bound_arguments(node)
        return not (options["max_norm"] or options["scale_grad_by_freq"] or options["sparse"])

    def _add_lookup(self, node: Node) -> None:
        """In a table that is sharded by rows, each rank finds its own, and zeros for the others."""
        local, options = self._local, bound_arguments(node)
        ids, table, padding = map(options.pop, ("input", "weight", "padding_idx"))
        rows = value(table).shape[0]
        lookup = VocabParallelLookup(
            self._context.group,
            count=rows // self._ranks,
            padding=None if padding is None else padding % rows,
        )
        all_ids = {local.fetch(ids, REPLICATE, node): local.batch_layout(ids, node)}
        local_ids = local.add(lookup, all_ids, value(ids), beside=node)
        call = NodeCall(F.embedding, (ids, table), {"padding_idx": None, **options})
        found = local.copy(
            node, {ids: local_ids, table: local.nodes[table]}, PARTIAL_SUM, call=call
        )
        operands = all_ids | {found: local.batch_layout(node, node)}
        local.nodes[node] = local.add(lookup, operands, value(node), beside=node)

    def _is_vocab_parallel_loss(self, node: Node, given: list[TensorLayout]) -> bool:
        if node.target is not F.cross_entropy or given[0] != self._evenly_along(1):
            return False
        options = bound_arguments(node)
        return (
            all(options[name] is None for name in ("weight", "size_average", "reduce"))
            and not options["label_smoothing"]
            and options["reduction"] != "mean"
            and not value(options["target"]).dtype.is_floating_point
        )

    def _add_cross_entropy(self, node: Node, layout: TensorLayout) -> None:
        """Logits that are sharded by class are never gathered for their loss."""
        local, options, op = self._local, bound_arguments(node), op_of(node)
        logits, target = options["input"], options["target"]
        loss = VocabParallelCrossEntropy(
            self._context.group, options["ignore_index"], options["reduction"], value(node).dtype
        )
        operands = {logits: local.nodes[logits], target: local.fetch(target, REPLICATE, node)}
        # For its costs, every tensor in it that is shaped like the logits is sharded like them.
        # The summary may spell their sizes with other symbols than the node does.
        inner = [tensor for call in op.steps or () for tensor in (*call.inputs, *call.outputs)]
        logits_id = op.operand_ids[info(node).operands.index(logits)]
        shapes = {tensor.shape for tensor in inner if tensor.id == logits_id}
        layouts = {tensor.id: layout for tensor in inner if tensor.shape in shapes}
        call = NodeCall(loss, (logits, target), {})
        local.copy(node, operands, REPLICATE, self._local_op(op, layouts), call)

    def _local_op(self, op: CallSummary, layouts: Mapping[int, TensorLayout]) -> CallSummary:
        if (key := (op, *layouts.items())) not in self._local_ops:
            self._local_ops[key] = self._shapes.op(op, layouts) if layouts else op
        return self._local_ops[key]

    def _evenly_along(self, axis: int) -> TensorShard:
        return TensorShard(axis, outer=1, count=self._ranks)

    def _by_token(self, node: Node) -> TensorLayout:
        """Sharded along the sequence: the last axis before the features that is not the batch."""
        shape, batching, quotient = value(node).shape, self._trace.batching, self._sizes.quotient
        rows = batching.layouts.get(node)
        for axis in reversed(range(len(shape) - 1)):
            outer: Dim = 1
            count = self._trace.sizes.resolve(shape[axis])
            if isinstance(rows, BatchShard) and rows.axis == axis:
                if rows.outer == 1:  # flattened from [batch, token]
                    outer = batching.symbol
                    count = quotient(count, batching.symbol)
                else:  # flattened from [token, batch]
                    count = quotient(rows.outer, 1)
            is_known = count not in (None, 1) and not depends_on_data([count])
            if is_known and quotient(shape[axis], outer * count) is not None:
                return TensorShard(axis, outer, count)
        return REPLICATE
