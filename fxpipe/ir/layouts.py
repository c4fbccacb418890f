"""How a value of the whole batch relates to the micro-batches' values."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sympy
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.graph import leaves_of
from fxpipe.ir.sizes import Dim, SizePoint, SymbolicSize, TraceSizes, depends_on_data, evaluate


@dataclass(frozen=True)
class BatchShard:
    """The batch lies along `axis`, which reads as [outer, batch, inner]."""

    axis: int
    outer: Dim = 1
    numbered: bool = False  # each row holds its own number, as in `arange(batch)`


class Rowless(enum.Enum):
    SHARED = "the same for every micro-batch"
    SUM = "the sum of the micro-batches' values"
    MEAN = "their mean, weighted by rows"


REPLICATE, PARTIAL_SUM, PARTIAL_MEAN = Rowless.SHARED, Rowless.SUM, Rowless.MEAN
BatchLayout = BatchShard | Rowless


@dataclass(frozen=True)
class MicrobatchInput:
    """A value of the prologue, cut as the body needs it."""

    node: Node
    layout: BatchLayout
    on_host: bool = False  # Python reads it, and should not have to wait for a device


def unflatten_rows(tensor: Tensor, layout: BatchShard, point: SizePoint, rows: int) -> Tensor:
    """A view with the axes [outer, batch, inner] in place of the one that holds the rows."""
    return tensor.unflatten(layout.axis, (round(evaluate(layout.outer, point)), rows, -1))


def take_rows(
    tensor: Tensor, layout: BatchLayout, point: SizePoint, rows: int, start: int, stop: int
) -> Tensor:
    if not isinstance(layout, BatchShard):
        return tensor
    part = unflatten_rows(tensor, layout, point, rows).narrow(layout.axis + 1, start, stop - start)
    return part.flatten(layout.axis, layout.axis + 2)


def is_numbered(layout: BatchLayout | None) -> bool:
    return isinstance(layout, BatchShard) and layout.numbered


class MixesRows(Exception):
    """A result needs more than one row."""


class BatchSize:
    """Answers questions about size expressions by evaluating them, which beats algebra."""

    def __init__(self, sizes: TraceSizes, symbol: sympy.Symbol) -> None:
        self.sizes, self.symbol = sizes, symbol
        self._points = sizes.hints, sizes.stretched
        self._counts = [(n, sizes.vary(sizes.hints, {symbol.name: n})) for n in (2, 3, 64, 1001)]
        self._known: dict[Dim, bool | None] = {}

    def scales(self, dim: Dim) -> bool | None:
        """True if a size is proportional to the batch, False if it is constant, else None."""
        if not isinstance(dim, sympy.Basic):
            return False
        if dim not in self._known:
            seen = [(n, evaluate(dim, point)) for n, point in self._counts]
            constant = len({size for _, size in seen}) == 1
            linear = len({size / n for n, size in seen}) == 1
            self._known[dim] = False if constant else True if linear else None
        return self._known[dim]

    def varies(self, item: Any) -> bool:
        return any(self.scales(size.expr) is not False for size in leaves_of(item, SymbolicSize))

    def axis(self, shape: Sequence[Dim]) -> int | None:
        axes = [axis for axis, dim in enumerate(shape) if self.scales(dim) is not False]
        if len(axes) > 1 or (axes and not self.scales(shape[axes[0]])) or depends_on_data(shape):
            raise MixesRows
        return axes[0] if axes else None

    def equal(self, a: Dim, b: Dim) -> bool:
        return a == b or all(abs(evaluate(a, p) - evaluate(b, p)) < 1e-6 for p in self._points)

    def fits(self, size: Dim, outer: Dim) -> bool:
        """Whether an axis can be read as [outer, batch, inner]."""
        for point in self._points:
            count = evaluate(outer, point)
            if abs(count - round(count)) > 1e-6 or count < 0.5:
                return False
            if evaluate(size, point) % (round(count) * point[self.symbol.name]):
                return False
        return True
