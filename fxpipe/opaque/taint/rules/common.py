"""The table of taint rules, the call that a rule is given, and the steps that rules share."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from torch import Tensor

from fxpipe.ir.axis_rules import table
from fxpipe.ir.axis_rules.operator_table import OperatorTable
from fxpipe.ir.graph import AtenCall
from fxpipe.opaque.taint.bits import Taint, bits_of, normalize, uniform, union
from fxpipe.opaque.taint.shadow_memory import ShadowMemory


@dataclass
class TaintedCall:
    """One ATen operation that has run on real tensors. Indexing gives an argument by its name."""

    aten: AtenCall
    memory: ShadowMemory

    def __getitem__(self, name: str) -> Any:
        return self.aten.arguments.get(name)

    @property
    def name(self) -> str:
        return self.aten.name

    @property
    def inputs(self) -> list[Tensor]:
        return list(self.aten.inputs)  # type: ignore[arg-type]

    @property
    def outputs(self) -> list[Tensor]:
        return list(self.aten.outputs)  # type: ignore[arg-type]

    def taint(self, item: Any) -> Taint:
        """That of an argument. Anything but a tensor has none."""
        return self.memory[item] if isinstance(item, Tensor) else uniform(0, ())

    def for_each_output(self, taint: Taint | int) -> list[Taint]:
        return [np.asarray(taint, np.int32)] * len(self.outputs)


# Gives the taints of a call's results, each of which broadcasts to its tensor's shape.
TaintRule = Callable[[TaintedCall], list[Taint]]
TAINT_RULES: OperatorTable[TaintRule] = OperatorTable()
rule = TAINT_RULES.register


def from_all_inputs(call: TaintedCall) -> list[Taint]:
    """The safe default: any element of a result may depend on any element of an input."""
    return call.for_each_output(
        normalize(np.asarray(bits_of(*map(call.taint, call.inputs)), np.int32))
    )


def join(taints: Sequence[Taint]) -> Taint:
    """The elementwise union of taints, with broadcasting."""
    return np.asarray(reduce(operator.or_, taints, uniform(0, ())))


def across_axes(call: TaintedCall, core: dict[str, set[int]]) -> list[Taint]:
    """For an operation that works across each input's `core` axes, and loops over the others."""
    reduced = {name: union(call.taint(call[name]), axes) for name, axes in core.items()}
    if table.names_its_axes(call.aten):
        taint, axes = normalize(join([*reduced.values()])), next(iter(core.values()))
        return [drop_axes(taint, axes, output) for output in call.outputs]
    looped = [drop_axes(reduced[name], axes) for name, axes in core.items()]
    rank = max(taint.ndim for taint in looped)
    looped = [taint[(None,) * (rank - taint.ndim)] for taint in looped]
    return [
        normalize(join([_align_leading(taint, output.shape) for taint in looped]))
        for output in call.outputs
    ]


def drop_axes(taint: Taint, axes: set[int], output: Tensor | None = None) -> Taint:
    """Removes the reduced axes, unless `output` has kept them."""
    if not taint.ndim or (output is not None and output.dim() == taint.ndim):
        return taint
    return taint.squeeze(tuple(axes))


def _align_leading(taint: Taint, shape: Sequence[int]) -> Taint:
    """Lines axes up with the first of `shape`, and reduces those of another size."""
    odd = [a for a, size in enumerate(taint.shape) if a >= len(shape) or size != shape[a]]
    taint = union(taint, odd)
    return taint.reshape((*taint.shape, *[1] * len(shape))[: len(shape)])
