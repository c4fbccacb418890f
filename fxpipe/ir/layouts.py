"""Layouts: how a whole value relates to the pieces that micro-batches or tensor ranks hold.

The words are DTensor's. A value is *sharded* along an axis, *replicated*, or *partial*, which means
that the pieces still have to be reduced. Data-parallel replicas use the micro-batches' layouts.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.axis_rules.size_comparer import SizeComparer
from fxpipe.ir.graph import leaves_of
from fxpipe.ir.sizes import Dim, SizePoint, SymbolicSize, TraceSizes, depends_on_data, evaluate


@dataclass(frozen=True)
class BatchShard:
    """Each micro-batch has its own rows of `axis`, which reads as [outer, batch, inner]."""

    axis: int
    outer: Dim = 1
    numbered: bool = False  # each row holds its own number, as in `arange(batch)`

    def offset(self, row: int, rows: int, length: int) -> int:
        """Where `row` begins among the `length` positions that all `rows` take up."""
        return length // rows * row


@dataclass(frozen=True)
class TensorShard:
    """Each tensor rank has a run of the `count` in `axis`, which reads as [outer, count, inner].

    Features are sharded evenly, and their count is the number of ranks. Tokens may not divide, so
    the last ranks are padded with copies of the last token, which get no gradient.
    """

    axis: int
    outer: Dim
    count: Dim


class Unsharded(enum.Enum):
    """The layouts in which every piece has the whole value's shape."""

    REPLICATE = "every piece is the value"
    PARTIAL_SUM = "the value is the sum of the pieces"
    PARTIAL_MEAN = "the value is the mean of the micro-batches' pieces, weighted by their rows"
    # Megatron's "copy to the tensor-parallel region". In the layouts above, every tensor rank has
    # the whole gradient.
    REPLICATE_PARTIAL_GRAD = "every tensor rank has the value, and a term of its gradient"


REPLICATE = Unsharded.REPLICATE
PARTIAL_SUM = Unsharded.PARTIAL_SUM
PARTIAL_MEAN = Unsharded.PARTIAL_MEAN
REPLICATE_PARTIAL_GRAD = Unsharded.REPLICATE_PARTIAL_GRAD

BatchLayout = BatchShard | Unsharded
TensorLayout = TensorShard | Unsharded


@dataclass(frozen=True)
class MicrobatchInput:
    """A value of the prologue, with the layout in which the body needs it divided."""

    node: Node
    layout: BatchLayout
    on_host: bool = False  # Python reads it, and should not have to wait for a device


def unflatten_rows(tensor: Tensor, layout: BatchShard, point: SizePoint, rows: int) -> Tensor:
    """A view with the axes [outer, batch, inner] in place of the one that holds the rows."""
    return tensor.unflatten(layout.axis, (round(evaluate(layout.outer, point)), rows, -1))


def take_rows(
    tensor: Tensor, layout: BatchLayout, point: SizePoint, rows: int, start: int, stop: int
) -> Tensor:
    """Rows `start` to `stop` of a tensor that holds `rows` of them. Others are returned whole."""
    if not isinstance(layout, BatchShard):
        return tensor
    axis = layout.axis
    blocks = tensor.unflatten(axis, (round(evaluate(layout.outer, point)), -1))
    first, last = (layout.offset(row, rows, blocks.shape[axis + 1]) for row in (start, stop))
    return blocks.narrow(axis + 1, first, last - first).flatten(axis, axis + 1)


def is_numbered(layout: BatchLayout | None) -> bool:
    return isinstance(layout, BatchShard) and layout.numbered


class MixesRows(Exception):
    """A result needs more than one row of the batch."""


class BatchSize(SizeComparer):
    """The symbol that stands for the batch size, and how other sizes depend on it."""

    def __init__(self, sizes: TraceSizes, symbol: sympy.Symbol) -> None:
        super().__init__(sizes)
        self.symbol = symbol
        self._other_batches = {
            n: sizes.vary(sizes.hints, {symbol.name: n}) for n in (2, 3, 64, 1001)
        }
        self._scales: dict[Dim, bool | None] = {}

    def scales(self, dim: Dim) -> bool | None:
        """True if a size is proportional to the batch size, False if it is constant, else None."""
        if not isinstance(dim, sympy.Basic):
            return False
        if dim not in self._scales:
            sizes = {rows: evaluate(dim, point) for rows, point in self._other_batches.items()}
            if len(set(sizes.values())) == 1:
                self._scales[dim] = False
            elif len({size / rows for rows, size in sizes.items()}) == 1:
                self._scales[dim] = True
            else:
                self._scales[dim] = None
        return self._scales[dim]

    def varies(self, arguments: Any) -> bool:
        """Whether a size among a call's arguments depends on the batch size."""
        sizes = leaves_of(arguments, SymbolicSize)
        return any(self.scales(size.expr) is not False for size in sizes)

    def axis(self, shape: Sequence[Dim]) -> int | None:
        """The axis that grows with the batch, if any.

        Raises `MixesRows` if there are two, if it is not proportional, or if data decides a size.
        """
        axes = [axis for axis, dim in enumerate(shape) if self.scales(dim) is not False]
        if len(axes) > 1 or (axes and not self.scales(shape[axes[0]])) or depends_on_data(shape):
            raise MixesRows
        return axes[0] if axes else None

    def fits(self, size: Dim, outer: Dim) -> bool:
        """Whether an axis of this size can be read as [outer, batch, inner]."""
        for length, blocks, rows in zip(*map(self.values, (size, outer, self.symbol)), strict=True):
            is_whole_number = blocks > 0.5 and abs(blocks - round(blocks)) <= 1e-6
            if not is_whole_number or length % (round(blocks) * rows):
                return False
        return True
