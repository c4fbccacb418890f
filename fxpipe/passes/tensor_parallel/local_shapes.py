"""The shapes of one tensor rank's shards, and of the calls that work on them."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from fxpipe._torch import compat
from fxpipe.ir.axis_rules.size_comparer import SizeComparer
from fxpipe.ir.graph import AtenCall, CallSummary, InnerTensor, TensorMeta, map_leaves
from fxpipe.ir.layouts import BatchLayout, BatchShard, TensorLayout, TensorShard
from fxpipe.ir.pytree import flatten
from fxpipe.ir.sizes import Dim, evaluate


class LocalShapes:
    """Turns whole values' descriptions into those of their shards.

    Repeated blocks get the same objects, so the planner still prices each kind of call once.
    """

    def __init__(self, sizes: SizeComparer, ranks: int) -> None:
        self._sizes = sizes
        self._ranks = ranks
        self.meta = cache(self._meta)
        self.memory_order = cache(self._memory_order)
        self.copy_op = cache(_copy_op)
        self._shard_size = cache(self._compute_shard_size)

    def shape(self, shape: tuple[Dim, ...], layout: TensorLayout | None) -> tuple[Dim, ...]:
        if not isinstance(layout, TensorShard):
            return shape
        axis = layout.axis
        return *shape[:axis], self._shard_size(shape[axis], layout.count), *shape[axis + 1 :]

    def batch_layout(self, rows: BatchLayout, layout: TensorLayout) -> BatchLayout:
        """Where the batch lies in a shard. It may lie inside the sharded axis, and come second."""
        if isinstance(rows, BatchShard) and isinstance(layout, TensorShard):
            comes_second = self._sizes.quotient(rows.outer, layout.outer * layout.count) is not None
            if rows.axis == layout.axis and comes_second:
                return replace(rows, outer=self._shard_size(rows.outer, layout.count))
        return rows

    def op(self, op: CallSummary, layouts: Mapping[int, TensorLayout]) -> CallSummary:
        """A call's summary when its tensors have these layouts, by their ids."""

        def local(item: Any) -> Any:
            if not isinstance(item, InnerTensor):
                return item
            return replace(item, shape=self.shape(item.shape, layouts.get(item.id)))

        calls = (
            AtenCall(call.op, *map_leaves(local, (call.arguments, call.inputs, call.outputs)))
            for call in op.steps or ()
        )
        outputs = zip(op.outputs, map(layouts.get, op.output_ids), strict=True)
        return replace(
            op,
            outputs=tuple(self.meta(meta, layout) for meta, layout in outputs),
            steps=tuple(calls),
            saved=tuple(map(local, op.saved)),
        )

    def _compute_shard_size(self, size: Dim, count: Dim) -> Dim:
        """Each rank has `count / ranks` positions, rounded up."""
        ranks, each = self._ranks, self._sizes.quotient(size, count)
        if each is None:  # only inside attention, where nothing but a cost depends on it
            return size
        if isinstance(count, int):
            return each * -(-count // ranks)
        return each * compat.FloorDiv(count + ranks - 1, ranks)

    def _memory_order(self, meta: TensorMeta) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory."""
        strides = [evaluate(stride, self._sizes.sizes.hints) for stride in meta.stride]
        axes = range(len(strides))
        return tuple(axes if 0 in strides else sorted(axes, key=lambda axis: -strides[axis]))

    def _meta(self, meta: TensorMeta, layout: TensorLayout | None) -> TensorMeta:
        if not isinstance(layout, TensorShard):
            return meta
        shape = self.shape(meta.shape, layout)
        return TensorMeta.dense(shape, self.memory_order(meta), meta.dtype, meta.requires_grad)


def _copy_op(target: Hashable, source: TensorMeta, result: TensorMeta, copies: bool) -> CallSummary:
    """Summarises a collective as a copy or an alias. `target` is only a key for the cache."""
    given = InnerTensor(0, source.shape, source.dtype)
    made = InnerTensor(1, result.shape, result.dtype)
    op = torch.ops.aten.clone if copies else torch.ops.aten.alias
    call = AtenCall(op.default, {"self": given}, (given,), (made,))
    _, one_tensor = flatten(torch.empty(0))
    return CallSummary(one_tensor, (result,), steps=(call,), operand_ids=(0,), output_ids=(1,))
