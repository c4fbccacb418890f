"""The sizes of one rank's part of a value, and of the calls that work on such parts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch

from fxpipe._torch import compat
from fxpipe.ir.graph import AtenCall, CallSummary, InnerTensor, TensorMeta, map_leaves
from fxpipe.ir.layouts import BatchLayout, BatchShard
from fxpipe.ir.pytree import flatten
from fxpipe.ir.sizes import Dim, evaluate
from fxpipe.passes.tensor_parallel.propagation import Algebra, TensorLayout, TensorShard


class LocalShapes:
    """Repeated blocks get the same objects, so the planner still prices each kind of call once."""

    def __init__(self, algebra: Algebra) -> None:
        self._algebra = algebra
        self.meta, self.order, self.mover = cache(self._meta), cache(self._order), cache(_mover)
        self._size = cache(self._part_of)

    def shape(self, shape: tuple[Dim, ...], placement: TensorLayout | None) -> tuple[Dim, ...]:
        if not isinstance(placement, TensorShard):
            return shape
        axis = placement.axis
        return *shape[:axis], self._size(shape[axis], placement.count), *shape[axis + 1 :]

    def layout(self, layout: BatchLayout, placement: TensorLayout | None) -> BatchLayout:
        """Where the batch lies in a part. It may share its axis with the split, and come second."""
        if isinstance(layout, BatchShard) and isinstance(placement, TensorShard):
            before = self._algebra.quotient(layout.outer, placement.outer * placement.count)
            if layout.axis == placement.axis and before is not None:
                return replace(layout, outer=self._size(layout.outer, placement.count))
        return layout

    def op(self, op: CallSummary, slots: Mapping[int, TensorLayout]) -> CallSummary:
        def local(item: Any) -> Any:
            if not isinstance(item, InnerTensor):
                return item
            return replace(item, shape=self.shape(item.shape, slots.get(item.id)))

        steps = (
            AtenCall(step.op, *map_leaves(local, (step.arguments, step.inputs, step.outputs)))
            for step in op.steps or ()
        )
        outputs = zip(op.outputs, map(slots.get, op.output_ids), strict=True)
        return replace(
            op,
            outputs=tuple(self.meta(meta, placement) for meta, placement in outputs),
            steps=tuple(steps),
            saved=tuple(map(local, op.saved)),
        )

    def _part_of(self, size: Dim, count: Dim) -> Dim:
        ranks, each = self._algebra.ranks, self._algebra.quotient(size, count)
        if each is None:  # only inside attention, where nothing but a cost depends on it
            return size
        if isinstance(count, int):
            return each * -(-count // ranks)
        return each * compat.FloorDiv(count + ranks - 1, ranks)

    def _order(self, meta: TensorMeta) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory."""
        steps = [evaluate(step, self._algebra.sizes.hints) for step in meta.stride]
        axes = range(len(steps))
        return tuple(axes if 0 in steps else sorted(axes, key=lambda axis: -steps[axis]))

    def _meta(self, meta: TensorMeta, placement: TensorLayout | None) -> TensorMeta:
        if not isinstance(placement, TensorShard):
            return meta
        shape = self.shape(meta.shape, placement)
        return TensorMeta.dense(shape, self.order(meta), meta.dtype, meta.requires_grad)


def _mover(kind: Any, source: TensorMeta, result: TensorMeta, copies: bool) -> CallSummary:
    """A call of some `kind` that only moves values about, as a copy or an alias does."""
    given, made = (
        InnerTensor(0, source.shape, source.dtype),
        InnerTensor(1, result.shape, result.dtype),
    )
    like = torch.ops.aten.clone if copies else torch.ops.aten.alias
    step = AtenCall(like.default, {"self": given}, (given,), (made,))
    spec = flatten(torch.empty(0))[1]
    return CallSummary(spec, (result,), steps=(step,), operand_ids=(0,), output_ids=(1,))
