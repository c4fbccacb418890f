"""Divides a batch's tensors into micro-batches, and joins the micro-batches' results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe import kernels
from fxpipe.ir.fake_tensors import memory_order
from fxpipe.ir.layouts import PARTIAL_MEAN, REPLICATE, BatchLayout, BatchShard, MicrobatchInput
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint, evaluate


class Microbatches:
    """One division of a batch into runs of consecutive rows. `rows` has the length of each.

    `first_row` is the number that the batch's first row has among the rows of all replicas.
    """

    def __init__(
        self, program: Program, point: SizePoint, rows: Sequence[int], first_row: int = 0
    ) -> None:
        self.rows = rows
        self.count = len(rows)
        self.total = sum(rows)
        self._program = program
        self._point = point
        self._first_row = first_row
        symbol, sizes = program.batching.symbol, program.trace.sizes
        points = {
            count: point if symbol is None else sizes.vary(point, {symbol.name: count})
            for count in set(rows)
        }
        self.points = [points[count] for count in rows]  # each micro-batch's symbolic sizes

    @classmethod
    def even(
        cls, program: Program, point: SizePoint, count: int, first_row: int = 0
    ) -> Microbatches:
        """`count` micro-batches. The first ones take a row more if the batch does not divide."""
        symbol = program.batching.symbol
        size, spare = divmod(1 if symbol is None else point[symbol.name], count)
        return cls(program, point, [size + 1] * spare + [size] * (count - spare), first_row)

    def split(
        self, whole: Mapping[MicrobatchInput, Tensor]
    ) -> dict[MicrobatchInput, Sequence[Tensor]]:
        """Each micro-batch's part of each tensor. One that has no rows goes whole to all."""
        pieces: dict[MicrobatchInput, Sequence[Tensor]] = {
            key: [tensor] * self.count for key, tensor in whole.items()
        }
        if self.count == 1 and not self._first_row:
            return pieces
        layouts = {key: key.layout for key in whole if isinstance(key.layout, BatchShard)}
        tensors = [self._unflatten(whole[key], layout) for key, layout in layouts.items()]
        axes = [_row_axis(layout) for layout in layouts.values()]
        extents = [
            [tensor.shape[axis] // self.total * rows for rows in self.rows]
            for tensor, axis in zip(tensors, axes, strict=True)
        ]
        divided = kernels.split(tensors, axes, extents)
        for (key, layout), parts in zip(layouts.items(), divided, strict=True):
            if layout.numbered:  # an index of rows counts from the start of its own micro-batch
                starts = accumulate([self._first_row, *self.rows[:-1]])
                parts = [part - start for part, start in zip(parts, starts, strict=True)]
            pieces[key] = [_flatten(part, layout) for part in parts]
        return pieces

    def join(self, pieces: Mapping[Node, Sequence[Tensor]]) -> dict[Node, Tensor]:
        """The whole batch's values: rows are concatenated, and totals are weighted and summed."""
        if self.count == 1:
            return {node: parts[0] for node, parts in pieces.items()}
        layouts = {node: self._program.layout(node) for node in pieces}
        sharded = {node: each for node, each in layouts.items() if isinstance(each, BatchShard)}
        groups = [
            [self._unflatten(part, layout) for part in pieces[node]]
            for node, layout in sharded.items()
        ]
        joined = kernels.concat(groups, [_row_axis(layout) for layout in sharded.values()])
        whole = {
            node: _flatten(tensor, layout)
            for (node, layout), tensor in zip(sharded.items(), joined, strict=True)
        }
        for node in pieces.keys() - whole.keys():
            whole[node] = _weighted_sum(pieces[node], self.weights(layouts[node]))
        return whole

    def weights(self, layout: BatchLayout) -> list[float]:
        """The factor by which each micro-batch's value enters a value that has no rows."""
        if layout is REPLICATE:
            return [1.0] + [0.0] * (self.count - 1)
        return [rows / self.total if layout is PARTIAL_MEAN else 1 for rows in self.rows]

    def _unflatten(self, tensor: Tensor, layout: BatchShard) -> Tensor:
        """A view in which each row is one run along `_row_axis`."""
        if layout.outer == 1:
            return tensor
        return tensor.unflatten(layout.axis, (round(evaluate(layout.outer, self._point)), -1))


def _row_axis(layout: BatchShard) -> int:
    return layout.axis if layout.outer == 1 else layout.axis + 1


def _flatten(tensor: Tensor, layout: BatchShard) -> Tensor:
    """The inverse of `Microbatches._unflatten`."""
    return tensor if layout.outer == 1 else tensor.flatten(layout.axis, layout.axis + 1)


def _weighted_sum(parts: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    pairs = zip(parts, weights, strict=True)
    terms = [part if weight == 1 else part * weight for part, weight in pairs if weight]
    return terms[0] if len(terms) == 1 else torch.stack(terms).sum(0, dtype=terms[0].dtype)


def dense(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if its elements overlap or have gaps, which a trace assumes not."""
    if tensor.permute(memory_order(tensor)).is_contiguous():
        return tensor
    return tensor.contiguous() if 0 in tensor.stride() else tensor.clone()
