"""Carries the batch axis through one ATen call, by the call's axis rule.

A tensor has rows exactly when its shape mentions the batch size. The rule shows whether the call
keeps those rows apart, and the shapes have to agree with it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from fxpipe.ir.axis_rules.axis_map import AxisMap, Label, Reduction, named_axes
from fxpipe.ir.axis_rules.kinds import AdvancedIndex, Arange, Concat, Expand, Fill, Tile
from fxpipe.ir.axis_rules.reshape import Reshape
from fxpipe.ir.axis_rules.table import rule_for
from fxpipe.ir.graph import AtenCall, InnerTensor
from fxpipe.ir.layouts import (
    PARTIAL_MEAN,
    PARTIAL_SUM,
    REPLICATE,
    BatchLayout,
    BatchShard,
    BatchSize,
    MixesRows,
)
from fxpipe.ir.sizes import Dim, SymbolicSize

# A contraction over the batch, as in `x.T @ x`, counts as mixing rows.
_PARTIAL: dict[Reduction | None, BatchLayout] = {
    Reduction.SUM: PARTIAL_SUM,
    Reduction.MEAN: PARTIAL_MEAN,
}
# Operators that are linear in their only input.
_KEEP_PARTIAL = {"to_copy", "view", "squeeze", "unsqueeze", "detach", "clone", "neg"}


class NoAxisRule(Exception):
    """The table of axis rules does not cover an operator."""


def output_layouts(
    call: AtenCall, layouts: Mapping[int, BatchLayout], batch: BatchSize
) -> list[BatchLayout]:
    """The layouts of a call's outputs, given those of its inputs by their ids.

    Raises `MixesRows` or `NoAxisRule`.
    """
    given = [layouts.get(tensor.id, REPLICATE) for tensor in call.inputs]
    if PARTIAL_SUM in given or PARTIAL_MEAN in given:
        return [_through_linear(call, given)]
    sharded = [
        (tensor, layout)
        for tensor, layout in zip(call.inputs, given, strict=True)
        if isinstance(layout, BatchShard)
    ]
    batch_axes = [batch.axis(tensor.shape) for tensor in (*call.inputs, *call.outputs)]
    if not sharded and all(axis is None for axis in batch_axes):
        return [REPLICATE] * len(call.outputs)
    return _ShardedCall(call, sharded, batch).output_layouts()


def cuts_axis(call: AtenCall, axis: int) -> bool:
    """Whether a call takes a part of an axis, or divides it into parts."""
    if call.name not in ("slice", "split_with_sizes") or named_axes(call) != {axis}:
        return False
    return any(output.shape != call.inputs[0].shape for output in call.outputs)


def _dim(argument: Dim | SymbolicSize) -> Dim:
    return argument.expr if isinstance(argument, SymbolicSize) else argument


def _through_linear(call: AtenCall, given: list[BatchLayout]) -> BatchLayout:
    """A partial value stays one when it is scaled or added to its like, as in label smoothing."""
    first, *others = given
    scales = (
        call.name in ("mul", "div")
        and set(others) <= {REPLICATE}
        and not call.arguments.get("rounding_mode")
    )
    adds = call.name in ("add", "sub") and others == [first]
    is_linear = call.name in _KEEP_PARTIAL or scales or adds
    if first not in (PARTIAL_SUM, PARTIAL_MEAN) or not is_linear:
        raise MixesRows
    return first


@dataclass
class _ShardedCall:
    """A call that reads or makes a tensor with a batch axis."""

    call: AtenCall
    sharded: list[tuple[InnerTensor, BatchShard]]  # the inputs that have one
    batch: BatchSize

    def output_layouts(self) -> list[BatchLayout]:
        match rule := rule_for(self.call.op):
            case None:
                raise NoAxisRule
            case Fill():
                return [self._filled()]
            case Arange():
                return [self._row_numbers()]
            case Expand() | Tile() if not self.sharded:  # every row is the same
                return [self._output_shard(outer=1)]
            case Tile():
                return [self._tiled()]
            case Reshape():
                return [self._reshaped(rule)]
            case Concat() if self._joins_batch_axes():
                return [self._concatenated()]
            case _ if self.sharded and cuts_axis(self.call, self.sharded[0][1].axis):
                return self._cut()
            case AdvancedIndex():
                return [self._indexed()]
            case _:
                return self._follow(rule.axis_map(self.call), rule.copies_elements)

    def _follow(self, axis_map: AxisMap, copies_elements: bool) -> list[BatchLayout]:
        """The rows go to the axes that have the same label as the inputs' batch axes."""
        size, shard = self._common_shard(self.sharded)
        label = self._batch_label(axis_map)
        partial = _PARTIAL.get(axis_map.reductions.get(label))
        layouts: list[BatchLayout] = []
        for index, output in enumerate(self.call.outputs):
            axis, labels = self.batch.axis(output.shape), axis_map.outputs[index]
            if axis is not None:
                if labels[axis] != label or not self.batch.equal(output.shape[axis], size):
                    raise MixesRows
                numbered = shard.numbered and copies_elements and output.dtype != torch.bool
                layouts.append(BatchShard(axis, shard.outer, numbered))
            elif partial and label not in labels:
                layouts.append(partial)
            elif 0 in output.shape or index in axis_map.auxiliary_outputs:
                layouts.append(REPLICATE)
            else:
                raise MixesRows
        return layouts

    def _batch_label(self, axis_map: AxisMap) -> Label:
        """The label that every input's batch axis has, and no other axis of an input."""
        inputs = list(zip(map(self._shard_of, self.call.inputs), axis_map.inputs, strict=True))
        label, *others = {labels[shard.axis] for shard, labels in inputs if shard}
        # An input without rows must not have the label. Grouped heads, say, would go by position.
        if label is None or others or any(label in labels for shard, labels in inputs if not shard):
            raise MixesRows
        return label

    def _common_shard(
        self, sharded: list[tuple[InnerTensor, BatchShard]]
    ) -> tuple[Dim, BatchShard]:
        """The size and the layout of the batch axis, which these inputs must all hold alike."""
        if not sharded:
            raise MixesRows  # a batch axis out of nowhere, as in `table[:batch]`
        first, shard = sharded[0]
        size, equal = first.shape[shard.axis], self.batch.equal
        for tensor, other in sharded[1:]:
            if not (equal(tensor.shape[other.axis], size) and equal(other.outer, shard.outer)):
                raise MixesRows
        return size, shard

    def _shard_of(self, tensor: InnerTensor) -> BatchShard | None:
        return next((shard for other, shard in self.sharded if other.id == tensor.id), None)

    def _output_shard(self, outer: Dim) -> BatchShard:
        """The output's batch axis, if that can be read as [outer, batch, inner]."""
        shape = self.call.outputs[0].shape
        axis = self.batch.axis(shape)
        if axis is None or not self.batch.fits(shape[axis], outer):
            raise MixesRows
        return BatchShard(axis, outer)

    def _filled(self) -> BatchLayout:
        """Any layout is right for a filled tensor. An input's is the likeliest to suit readers."""
        shape = self.call.outputs[0].shape
        if (axis := self.batch.axis(shape)) is None:
            return REPLICATE
        alike = (s for t, s in self.sharded if self.batch.equal(t.shape[s.axis], shape[axis]))
        return self._output_shard(next((shard.outer for shard in alike), 1))

    def _row_numbers(self) -> BatchShard:
        """Only `arange(batch)` has rows that a micro-batch can make for itself."""
        given, length = self.call.arguments, self.call.outputs[0].shape[0]
        counts_from_zero = given.get("start") in (None, 0) and given.get("step") in (None, 1)
        if not counts_from_zero or not self.batch.equal(length, self.batch.symbol):
            raise MixesRows
        return BatchShard(0, numbered=True)

    def _tiled(self) -> BatchShard:
        ((tensor, shard),) = self.sharded
        times = self.call.arguments["repeats"][shard.axis - len(tensor.shape)]
        if self.batch.varies(times):
            raise MixesRows
        return self._output_shard(shard.outer * _dim(times))

    def _reshaped(self, rule: Reshape) -> BatchLayout:
        axis = self.batch.axis(shape := self.call.outputs[0].shape)
        if 0 in shape:  # such as a modality that this batch lacks: there is nothing to mix
            return REPLICATE if axis is None else self._output_shard(outer=1)
        if not self.sharded or axis is None:
            raise MixesRows
        ((_, shard),) = self.sharded
        outer = rule.outer_after(self.call, shard.axis, shard.outer, axis)
        result = self._output_shard(1 if self.batch.equal(outer, 1) else outer)
        return replace(result, numbered=shard.numbered and not rule.reinterprets(self.call))

    def _joins_batch_axes(self) -> bool:
        all_sharded = len(self.sharded) == len(self.call.inputs)
        return all_sharded and self.sharded[0][1].axis in named_axes(self.call)

    def _concatenated(self) -> BatchShard:
        """Batches that are joined end to end add to `outer`, if their rows are equal in size."""
        blocks = [tensor.shape[shard.axis] / shard.outer for tensor, shard in self.sharded]
        if not all(self.batch.equal(block, blocks[0]) for block in blocks):
            raise MixesRows
        return self._output_shard(sum(shard.outer for _, shard in self.sharded))

    def _cut(self) -> list[BatchLayout]:
        """Pieces of the batch axis have rows if each has the same part of every row."""
        ((tensor, shard),) = self.sharded
        given, batch, size = self.call.arguments, self.batch, tensor.shape[shard.axis]
        lengths = [output.shape[shard.axis] for output in self.call.outputs]
        start, step = _dim(given.get("start") or 0), _dim(given.get("step", 1))
        if step != 1:  # every other one, say, of the positions that each row has
            inner = batch.quotient(size, shard.outer * batch.symbol * step)
            is_regular = isinstance(start, int) and isinstance(step, int) and 0 <= start < step
            if not (is_regular and inner is not None and batch.equal(lengths[0] * step, size)):
                raise MixesRows
            return [self._output_shard(shard.outer)]
        # Otherwise the pieces begin and end between the `outer` blocks, as those of a `cat` do.
        blocks = [batch.quotient(each * shard.outer, size) for each in (start, *lengths)]
        if any(count is None or batch.scales(count) is not False for count in blocks):
            raise MixesRows
        if 0 in blocks[1:]:
            raise MixesRows
        return [BatchShard(shard.axis, count) for count in blocks[1:]]

    def _indexed(self) -> BatchLayout:
        """Advanced indexing moves axes about, so the output's shape says where the rows went."""
        size, shard = self._common_shard(self._sources_of_indexed_rows())
        shape = self.call.outputs[0].shape
        axis = self.batch.axis(shape)
        if axis is None and 0 in shape:
            return REPLICATE
        if axis is None or not self.batch.equal(shape[axis], size):
            raise MixesRows
        return BatchShard(axis, shard.outer)

    def _sources_of_indexed_rows(self) -> list[tuple[InnerTensor, BatchShard]]:
        """The inputs whose rows become the output's in advanced indexing.

        The batch axis of `self` must be left alone, masked row by row, or indexed by row numbers.
        """
        given = self.call.arguments
        target, values = given["self"], given.get("values")
        indices = [index for index in given["indices"] if index is not None]
        if (shard := self._shard_of(target)) is None:
            if values is not None:
                raise MixesRows  # all rows would write to one tensor
            return self.sharded
        if (found := _index_of_axis(given["indices"], shard.axis)) is None:
            if any(map(self._shard_of, indices)):
                raise MixesRows
            return self.sharded

        index, first_axis = found
        own, is_mask = self._shard_of(index), index.dtype == torch.bool
        if own is None or indices.count(index) > 1:  # row numbers may not index another axis too
            raise MixesRows
        masks_rows = (
            is_mask
            and own.axis == shard.axis - first_axis
            and values is not None
            and len(values.shape) <= len(target.shape) - len(index.shape)  # they broadcast
        )
        picks_rows = own.numbered and self.batch.equal(target.shape[shard.axis], self.batch.symbol)
        if not (masks_rows or picks_rows):
            raise MixesRows
        if values is None:  # the output has the index's rows, however many elements each has
            return [(tensor, layout) for tensor, layout in self.sharded if tensor.id != target.id]
        return self.sharded


def _index_of_axis(indices: list[InnerTensor | None], axis: int) -> tuple[InnerTensor, int] | None:
    """The index that applies to `axis`, and the first axis that it spans. A mask spans several."""
    first = 0
    for index in indices:
        span = len(index.shape) if index is not None and index.dtype == torch.bool else 1
        if index is not None and first <= axis < first + span:
            return index, first
        first += span
    return None
