"""Where a reshape takes an axis.

A reshape keeps the elements in row-major order. So wherever a boundary between two axes lies, or a
boundary inside one axis, the product of the sizes before it is the same in both shapes.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

import sympy

from fxpipe.ir.axis_rules.axis_map import AxisRule
from fxpipe.ir.axis_rules.size_comparer import SizeComparer
from fxpipe.ir.graph import AtenCall
from fxpipe.ir.sizes import Dim


class Reshape(AxisRule):
    """Gives its input another shape, and keeps the elements in order."""

    def outer_after(self, call: AtenCall, axis: int, outer: Dim, new_axis: int) -> Dim:
        """Follows the boundary in an input `axis` that reads as [outer, rest].

        Returns the `outer` that marks the same boundary in `new_axis` of the output. That is a
        divisor of the axis's size only if the boundary really lies there.
        """
        before = Counter([*call.inputs[0].shape[:axis], outer])
        after = Counter(call.outputs[0].shape[:new_axis])
        numerator = sympy.Mul(*(before - after).elements())
        denominator = sympy.Mul(*(after - before).elements())
        if denominator == 0:
            return 0
        ratio = numerator / denominator
        return int(ratio) if ratio.is_Integer else ratio

    def axes_before(
        self, call: AtenCall, new_axes: Sequence[int], sizes: SizeComparer
    ) -> list[int] | None:
        """The axes of the input that hold exactly what `new_axes` of the output do, if any."""
        source, result = call.inputs[0].shape, call.outputs[0].shape
        boundaries = {sizes.numel(source[:axis]): axis for axis in range(len(source) + 1)}
        axes: list[int] = []
        for _, pairs in itertools.groupby(enumerate(new_axes), lambda pair: pair[1] - pair[0]):
            adjacent = [axis for _, axis in pairs]
            start = boundaries.get(sizes.numel(result[: adjacent[0]]))
            stop = boundaries.get(sizes.numel(result[: adjacent[-1] + 1]))
            if start is None or stop is None:
                return None
            axes += range(start, stop)
        return axes

    def reinterprets(self, call: AtenCall) -> bool:
        """Whether the output reads the input's memory as elements of another dtype."""
        return call.inputs[0].dtype != call.outputs[0].dtype
