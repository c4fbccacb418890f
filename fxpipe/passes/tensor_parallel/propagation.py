"""Carries tensor-parallel layouts through the ATen calls of one node, by their axis rules.

An operator whose rule lacks `tensor_parallel` simply runs whole, on gathered operands.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from fxpipe.ir.axis_rules.axis_map import AxisMap, Labels, Reduction, named_axes
from fxpipe.ir.axis_rules.kinds import Slice
from fxpipe.ir.axis_rules.reshape import Reshape
from fxpipe.ir.axis_rules.size_comparer import SizeComparer
from fxpipe.ir.axis_rules.table import rule_for
from fxpipe.ir.graph import AtenCall, CallSummary
from fxpipe.ir.layouts import PARTIAL_SUM, REPLICATE, TensorLayout, TensorShard
from fxpipe.ir.sizes import depends_on_data

_OPEN_ENDS = (None, 2**63 - 1)  # of a slice that goes to the end of its axis


class NotShardable(Exception):
    """A rank's shard of the result needs more than its shards of the operands."""


@dataclass(frozen=True)
class ShardPropagator:
    """Finds the layouts of the tensors inside a node, when it runs on `ranks` tensor ranks."""

    sizes: SizeComparer
    ranks: int

    def follow(
        self, op: CallSummary, operands: Sequence[TensorLayout], trusted: bool = False
    ) -> dict[int, TensorLayout]:
        """The layout of each tensor that is not replicated, by its id. Raises `NotShardable`.

        `trusted`: the node is known to work on shards, and its inside matters only for its costs.
        """
        given = zip(op.operand_ids, operands, strict=True)
        layouts = {key: layout for key, layout in given if layout is not REPLICATE}
        for call in op.steps or ():
            inputs = [layouts.get(tensor.id, REPLICATE) for tensor in call.inputs]
            if all(layout is REPLICATE for layout in inputs):
                if torch.Tag.nondeterministic_seeded in call.op.tags and not trusted:
                    # The ranks would need equal random numbers here, and their own elsewhere.
                    raise NotShardable
                continue
            try:
                outputs = self.output_layouts(call, inputs, trusted)
            except NotShardable:
                if trusted:
                    continue
                raise
            for tensor, layout in zip(call.outputs, outputs, strict=True):
                if layout is not REPLICATE:
                    layouts[tensor.id] = layout
        return layouts

    def output_layouts(
        self, call: AtenCall, inputs: Sequence[TensorLayout], trusted: bool = False
    ) -> list[TensorLayout]:
        """For one ATen call, of which some input is sharded or partial."""
        rule = rule_for(call.op)
        if rule is None or not (rule.tensor_parallel or trusted):
            raise NotShardable
        if isinstance(rule, Reshape):
            return [self._reshaped(call, rule, inputs[0])]
        if not any(isinstance(layout, TensorShard) for layout in inputs):
            return [_through_linear(call, inputs)]
        axis_map = rule.axis_map(call)
        if _needs_whole_matrix(call, axis_map, inputs):
            raise NotShardable
        if isinstance(rule, Slice) and _states_sharded_size(call, inputs[0]):
            raise NotShardable
        return self._follow_label(axis_map, inputs, trusted)

    def _follow_label(
        self, axis_map: AxisMap, inputs: Sequence[TensorLayout], trusted: bool
    ) -> list[TensorLayout]:
        """Every axis with the label of the first sharded axis has to be sharded alike."""
        labelled = list(zip(inputs, axis_map.inputs, strict=True))
        shard, label = next(
            (layout, labels[layout.axis])
            for layout, labels in labelled
            if isinstance(layout, TensorShard)
        )
        if label is None:
            raise NotShardable
        unsharded = REPLICATE  # the layout of the tensors that lack the label
        if reduction := axis_map.reductions.get(label):
            # Only features are contracted. A rank's tokens may be padded with copies.
            if reduction is not Reduction.CONTRACTION or shard.count != self.ranks:
                raise NotShardable
            unsharded = PARTIAL_SUM

        def layout_for(labels: Labels) -> TensorLayout:
            return replace(shard, axis=labels.index(label)) if label in labels else unsharded

        for layout, labels in labelled:
            if layout != layout_for(labels) and not (trusted and layout is REPLICATE):
                raise NotShardable
        return [layout_for(labels) for labels in axis_map.outputs]

    def _reshaped(self, call: AtenCall, rule: Reshape, layout: TensorLayout) -> TensorLayout:
        """The first axis of the output that can be read as [outer, count, inner] in its turn."""
        if "dtype" in call.arguments:
            raise NotShardable
        if not isinstance(layout, TensorShard):
            return _through_linear(call, [layout])
        for axis, size in enumerate(call.outputs[0].shape):
            outer = self.sizes.quotient(rule.outer_after(call, layout.axis, layout.outer, axis), 1)
            if outer is None or depends_on_data([outer]):
                continue
            if self.sizes.quotient(size, outer * layout.count) is not None:
                return TensorShard(axis, outer, layout.count)
        raise NotShardable


def _through_linear(call: AtenCall, inputs: Sequence[TensorLayout]) -> TensorLayout:
    """A partial sum stays one when it is copied, reshaped, or added to another."""
    copies = call.name in ("clone", "to_copy", "expand") or isinstance(rule_for(call.op), Reshape)
    adds = call.name == "add" and len(inputs) == 2
    if not (copies or adds) or any(layout is not PARTIAL_SUM for layout in inputs):
        raise NotShardable
    return PARTIAL_SUM


def _needs_whole_matrix(call: AtenCall, axis_map: AxisMap, inputs: Sequence[TensorLayout]) -> bool:
    """Whether a product or a lookup would be slow: it would all-reduce its matrix's gradient.

    That happens when only the tokens are sharded. A sparse gradient cannot be sharded either.
    """
    if call.name == "embedding":
        return call.arguments["sparse"] or not isinstance(inputs[0], TensorShard)
    is_product = Reduction.CONTRACTION in axis_map.reductions.values()
    return is_product and not isinstance(inputs[-1], TensorShard)


def _states_sharded_size(call: AtenCall, layout: TensorLayout) -> bool:
    """Whether a slice gives an end for the sharded axis, which would be wrong for a shard."""
    is_sharded_axis = isinstance(layout, TensorShard) and layout.axis in named_axes(call)
    return is_sharded_axis and call.arguments["end"] not in _OPEN_ENDS
