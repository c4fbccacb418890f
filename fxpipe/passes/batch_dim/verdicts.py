"""Decides how one node runs on a micro-batch: by axis rules, or else by probing it."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch.fx import Node

from fxpipe._torch import compat
from fxpipe.ir.annotations import BatchVerdict
from fxpipe.ir.axis_rules.table import rule_for
from fxpipe.ir.graph import LOSS, AtenCall, OpaqueTarget, info, op_of, value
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
from fxpipe.ir.sizes import Dim
from fxpipe.opaque.probe import Prober
from fxpipe.opaque.row_independence import independent_outputs
from fxpipe.passes.batch_dim.propagation import NoAxisRule, cuts_axis, output_layouts

# The batch size in one of these arguments shapes a result, and becomes the micro-batch's size. In
# any other it is a number, and stays the whole batch's.
_SIZE_ARGUMENTS = {"size", "shape", "output_size", "repeats", "end", "stride", "N"}


def layout_by_shape(shape: Sequence[Dim], batch: BatchSize) -> BatchLayout:
    """Sharded along the axis that grows with the batch, if exactly one does."""
    with contextlib.suppress(MixesRows):
        if (axis := batch.axis(shape)) is not None:
            return BatchShard(axis)
    return REPLICATE


class NodeJudge:
    """Gives each node its verdict. The caller keeps the earlier nodes' layouts in `layouts`."""

    def __init__(
        self, batch: BatchSize, prober: Prober, layouts: Mapping[Node, BatchLayout]
    ) -> None:
        self._batch = batch
        self._prober = prober
        self._layouts = layouts
        self._known: dict[Hashable, BatchVerdict] = {}  # repeated blocks share verdicts

    def verdict(self, node: Node) -> BatchVerdict:
        operands = tuple(self._operand_layouts(node))
        is_given_batch_size = self._batch.varies((node.args, node.kwargs))
        key = op_of(node), operands, is_given_batch_size, info(node).parameter_free
        if key not in self._known:
            self._known[key] = self._decide(node, operands, is_given_batch_size)
        return self._known[key]

    def copy_verdict(self, source: Node) -> BatchVerdict:
        """For `writable` and `written`, which pass `source` on as it is."""
        layout = _unnumbered(self._layouts[source])
        try:
            self._batch.axis(value(source).shape)
        except MixesRows:
            return BatchVerdict((REPLICATE,), (layout,), mixes=True)
        return BatchVerdict((layout,), (layout,))

    def _operand_layouts(self, node: Node) -> Iterator[BatchLayout]:
        """The prologue computes a parameter-free operand whole, so it can match the others."""
        operands, equal = info(node).operands, self._batch.equal
        fixed = [
            (value(operand).shape[shard.axis], shard.outer)
            for operand in operands
            if isinstance(shard := self._layouts[operand], BatchShard)
            and not info(operand).parameter_free
        ]
        for operand in operands:
            layout = self._layouts[operand]
            if not info(operand).parameter_free:
                yield layout
            elif isinstance(layout, BatchShard):
                size = value(operand).shape[layout.axis]
                outer = next((outer for other, outer in fixed if equal(other, size)), layout.outer)
                yield layout if equal(outer, layout.outer) else BatchShard(layout.axis, outer)
            else:
                yield REPLICATE

    def _decide(
        self, node: Node, operands: tuple[BatchLayout, ...], is_given_batch_size: bool
    ) -> BatchVerdict:
        op = op_of(node)
        guessed = BatchVerdict(
            tuple(map(_unnumbered, operands)),
            tuple(self._guess(node, meta.shape, operands) for meta in op.outputs),
        )
        try:
            if op.effects or PARTIAL_SUM in operands or PARTIAL_MEAN in operands:
                raise MixesRows
            for operand in info(node).operands:
                self._batch.axis(value(operand).shape)  # raises if its shape alone shows mixing
            return self._by_rules(node, operands, is_given_batch_size)
        except MixesRows:
            return replace(guessed, mixes=True)
        except NoAxisRule:
            return self._by_probing(node, guessed)

    def _guess(
        self, node: Node, shape: Sequence[Dim], operands: Sequence[BatchLayout]
    ) -> BatchLayout:
        """An output's layout from its shape, with the `outer` of an operand of the same size."""
        layout = layout_by_shape(shape, self._batch)
        if not isinstance(layout, BatchShard):
            return layout
        for operand, shard in zip(info(node).operands, operands, strict=True):
            if isinstance(shard, BatchShard):
                size = value(operand).shape[shard.axis]
                if self._batch.equal(size, shape[layout.axis]):
                    return BatchShard(layout.axis, shard.outer)
        return layout

    def _by_probing(self, node: Node, guessed: BatchVerdict) -> BatchVerdict:
        """Runs a call that has no rule under taint tracking, and compares it with its parts."""
        is_opaque = isinstance(node.target, OpaqueTarget)
        if info(node).parameter_free or (is_opaque and info(node).module == LOSS):
            return replace(guessed, mixes=True)
        found = independent_outputs(
            node, guessed.operands, guessed.outputs, self._batch, self._prober
        )
        if found is None or not (is_opaque or all(found.independent)):
            return replace(guessed, mixes=True)
        mixed = frozenset(index for index, is_apart in enumerate(found.independent) if not is_apart)
        return replace(guessed, mixed_outputs=mixed, size_bound=found.untracked)

    def _by_rules(
        self, node: Node, operands: tuple[BatchLayout, ...], is_given_batch_size: bool
    ) -> BatchVerdict:
        """Carries layouts through the node's ATen calls."""
        op = op_of(node)
        calls = self._calls_with_rules(node)
        counts_rows = self._counts_rows(calls, is_given_batch_size)
        layouts = dict(zip(op.operand_ids, operands, strict=True))
        uses_as_row_index: Counter[int] = Counter()
        for call in calls:
            ids = [output.id for output in call.outputs]
            layouts.update(zip(ids, output_layouts(call, layouts, self._batch), strict=True))
            uses_as_row_index.update(_row_indices(call, layouts))
        if not layouts.keys() >= set(op.output_ids):
            raise NoAxisRule
        outputs = tuple(layouts[key] for key in op.output_ids)

        # Row numbers restart in each micro-batch where they index the batch, and nowhere else.
        uses = Counter(tensor.id for call in calls for tensor in call.inputs)
        if any(uses[key] > count for key, count in uses_as_row_index.items()):
            raise MixesRows  # one tensor would have to be both, as in `x[rows, 0] = rows`
        given = list(zip(op.operand_ids, operands, strict=True))
        numbered = {key for key, layout in given if is_numbered(layout)}
        row_indices = set(uses_as_row_index)
        if info(node).parameter_free:
            passes_on = bool(outputs) and all(map(is_numbered, outputs))
            reads = not (passes_on or numbered <= row_indices)
            return BatchVerdict(operands, outputs, counts_rows=counts_rows, reads_row_numbers=reads)
        if numbered and row_indices - set(op.operand_ids):
            raise MixesRows
        needs = tuple(
            layout if key in row_indices else _unnumbered(layout) for key, layout in given
        )
        return BatchVerdict(needs, tuple(map(_unnumbered, outputs)), counts_rows=counts_rows)

    def _calls_with_rules(self, node: Node) -> Sequence[AtenCall]:
        """The ATen calls that reach a node's results. Raises if one makes rows without a rule.

        That is checked first, since the calls that prepare for such a one may only seem to mix.
        """
        op = op_of(node)
        if op.steps is None:
            raise NoAxisRule
        calls = op.steps if op.writes else _contributing(op.steps, op.output_ids)
        unknown = (tensor for call in calls if rule_for(call.op) is None for tensor in call.outputs)
        if any(layout_by_shape(tensor.shape, self._batch) is not REPLICATE for tensor in unknown):
            raise NoAxisRule
        return calls

    def _counts_rows(self, calls: Sequence[AtenCall], is_given_batch_size: bool) -> bool:
        """Whether the batch size is used as a number.

        A stage can then pass the whole batch's size, but only if the node takes it as an argument,
        and does not use it as a size too. Otherwise this raises `MixesRows`.
        """
        as_number = as_size = False
        for call in calls:
            if names := {name for name, item in call.arguments.items() if self._batch.varies(item)}:
                axis = self._batch.axis(call.inputs[0].shape) if call.inputs else None
                sizes = names if axis is not None and cuts_axis(call, axis) else _SIZE_ARGUMENTS
                as_number |= bool(names - sizes)
                as_size |= bool(names & sizes)
        if as_number and (as_size or not is_given_batch_size):
            raise MixesRows
        return as_number


def _contributing(calls: Sequence[AtenCall], output_ids: Iterable[int]) -> Sequence[AtenCall]:
    """Leaves out the ATen calls that only check a node's arguments."""
    needed = set(output_ids)
    kept = []
    for call in reversed(calls):
        if compat.schema(call.op).is_mutable:  # it may reach a result through a view
            return calls
        if any(tensor.id in needed for tensor in call.outputs):
            needed.update(tensor.id for tensor in call.inputs)
            kept.append(call)
    return kept[::-1]


def _row_indices(call: AtenCall, layouts: Mapping[int, BatchLayout]) -> list[int]:
    """The id of the index with which a call picks each row by its own number, if it does."""
    indices, target = call.arguments.get("indices"), call.arguments.get("self")
    if not isinstance(indices, list) or target is None:
        return []
    shard = layouts.get(target.id)
    if not isinstance(shard, BatchShard) or shard.axis >= len(indices):
        return []
    index = indices[shard.axis]
    return [index.id] if index is not None and is_numbered(layouts.get(index.id)) else []


def _unnumbered(layout: BatchLayout) -> BatchLayout:
    return replace(layout, numbered=False) if isinstance(layout, BatchShard) else layout
