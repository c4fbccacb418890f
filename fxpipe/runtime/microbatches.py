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
    def __init__(self, program: Program, point: SizePoint, rows: Sequence[int]) -> None:
        self._program, self._point, self.rows = program, point, rows
        self.count, self.total = len(rows), sum(rows)
        self.first_row = 0  # the number that the batch's first row has, among all replicas' rows
        symbol, sizes = program.batching.symbol, program.trace.sizes
        points = {
            rows: point if symbol is None else sizes.vary(point, {symbol.name: rows})
            for rows in set(self.rows)
        }
        self.points = [points[rows] for rows in self.rows]

    @classmethod
    def even(cls, program: Program, point: SizePoint, count: int) -> Microbatches:
        """The first micro-batches take one row more where the batch does not divide evenly."""
        symbol = program.batching.symbol
        total = 1 if symbol is None else point[symbol.name]
        return cls(program, point, [total // count + (i < total % count) for i in range(count)])

    def split(
        self, whole: Mapping[MicrobatchInput, Tensor]
    ) -> dict[MicrobatchInput, Sequence[Tensor]]:
        pieces: dict[MicrobatchInput, Sequence[Tensor]] = {
            f: [t] * self.count for f, t in whole.items()
        }
        cuts = self.count > 1 or self.first_row
        divided = {f: f.layout for f in whole if isinstance(f.layout, BatchShard) and cuts}
        tensors = [self._open(whole[feed], rows) for feed, rows in divided.items()]
        axes = [self._axis(rows) for rows in divided.values()]
        extents = [
            [tensor.shape[axis] // self.total * rows for rows in self.rows]
            for tensor, axis in zip(tensors, axes, strict=True)
        ]
        for (feed, rows), parts in zip(
            divided.items(), kernels.split(tensors, axes, extents), strict=True
        ):
            if rows.numbered:  # an index of rows counts from the start of its own micro-batch
                starts = accumulate([self.first_row, *self.rows[:-1]])
                parts = [part - start for part, start in zip(parts, starts, strict=True)]
            pieces[feed] = [self._close(part, rows) for part in parts]
        return pieces

    def join(self, pieces: Mapping[Node, Sequence[Tensor]]) -> dict[Node, Tensor]:
        if self.count == 1:
            return {node: parts[0] for node, parts in pieces.items()}
        layouts = {node: self._program.layout(node) for node in pieces}
        divided = {node: rows for node, rows in layouts.items() if isinstance(rows, BatchShard)}
        groups = [[self._open(part, rows) for part in pieces[n]] for n, rows in divided.items()]
        joined = kernels.concat(groups, [self._axis(rows) for rows in divided.values()])
        whole = {
            n: self._close(t, rows) for (n, rows), t in zip(divided.items(), joined, strict=True)
        }
        for node in pieces.keys() - whole.keys():
            weighted = zip(self.weights(layouts[node]), pieces[node], strict=True)
            terms = [part if weight == 1 else part * weight for weight, part in weighted if weight]
            whole[node] = torch.stack(terms).sum(0, dtype=terms[0].dtype) if terms[1:] else terms[0]
        return whole

    def weights(self, layout: BatchLayout) -> list[float]:
        """What each micro-batch's value counts for in a value that has no rows."""
        if layout is REPLICATE:
            return [1.0] + [0.0] * (self.count - 1)
        return [rows / self.total if layout is PARTIAL_MEAN else 1 for rows in self.rows]

    def _axis(self, rows: BatchShard) -> int:
        return rows.axis + (rows.outer != 1)

    def _open(self, tensor: Tensor, rows: BatchShard) -> Tensor:
        """Makes each row one run along one axis."""
        if rows.outer == 1:
            return tensor
        return tensor.unflatten(rows.axis, (round(evaluate(rows.outer, self._point)), -1))

    def _close(self, tensor: Tensor, rows: BatchShard) -> Tensor:
        return tensor if rows.outer == 1 else tensor.flatten(rows.axis, rows.axis + 1)


def dense(tensor: Tensor) -> Tensor:
    """The trace assumed inputs without gaps."""
    if tensor.permute(memory_order(tensor)).is_contiguous():
        return tensor
    return tensor.contiguous() if 0 in tensor.stride() else tensor.clone()
