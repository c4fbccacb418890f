"""Compares the symbolic sizes of a trace, for all analyses that follow axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import sympy

from fxpipe.ir.sizes import Dim, TraceSizes, evaluate


class SizeComparer:
    """Tests sizes for equality by evaluating them, which is faster and more general than algebra.

    It uses two points: the traced sizes, and others at which sizes equal by chance differ.
    """

    def __init__(self, sizes: TraceSizes) -> None:
        self.sizes = sizes
        self._points = sizes.hints, sizes.stretched
        self._values: dict[Dim, tuple[float, ...]] = {}

    def values(self, size: Dim) -> tuple[float, ...]:
        """A size at each of the points."""
        if size not in self._values:
            self._values[size] = tuple(evaluate(size, point) for point in self._points)
        return self._values[size]

    def numel(self, shape: Sequence[Dim]) -> tuple[float, ...]:
        """The number of elements at each of the points. Equal results mean equal numbers."""
        return tuple(map(math.prod, zip(*map(self.values, (1, *shape)), strict=True)))

    def equal(self, a: Dim, b: Dim) -> bool:
        if a == b:
            return True
        return all(abs(x - y) < 1e-6 for x, y in zip(self.values(a), self.values(b), strict=True))

    def equal_shapes(self, a: Sequence[Dim], b: Sequence[Dim]) -> bool:
        return len(a) == len(b) and all(map(self.equal, a, b))

    def quotient(self, a: Dim, b: Dim) -> Dim | None:
        """`a / b`, if that is a whole number at every size.

        This needs algebra: a length that is even at both points may be odd in the next batch.
        """
        if isinstance(a, int) and isinstance(b, int):
            return a // b if b and a % b == 0 else None
        ratio = self.sizes.resolve(sympy.S(a)) / self.sizes.resolve(sympy.S(b))
        if not ratio.is_integer:
            ratio = sympy.cancel(ratio)
        if ratio.is_Integer:
            return int(ratio)
        return ratio if ratio.is_integer else None
