"""Which tokens of a call's operands are needed, given those that are needed of its results.

A *token* is a position along some axes of a tensor, with everything along the others. Needs travel
backwards through a call's ATen steps. Wherever no rule applies, all of an operand is needed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fxpipe._torch import compat
from fxpipe.ir.axis_rules import table
from fxpipe.ir.graph import AtenCall, CallSummary, InnerTensor
from fxpipe.ir.sizes import Dim, TraceSizes, numel
from fxpipe.passes.unpad import masks
from fxpipe.passes.unpad.masks import Reason, sized

RESHAPES = {"view", "unsafe_view", "reshape_alias", "squeeze", "unsqueeze"}
_COPIES = {"alias", "clone", "detach", "to_copy"}
_ALONG_AXES = {
    *("softmax", "log_softmax", "sum", "mean", "amax", "amin", "var", "linalg_vector_norm"),
    *("cat", "split", "split_with_sizes", "unbind", "gather", "roll", "glu"),
}
_NORMS = {"native_layer_norm", "fused_rms_norm"}


@dataclass(frozen=True)
class Some:
    """The tokens along `axes` for which any of the reasons holds."""

    axes: tuple[int, ...]  # ascending, and without those of size 1
    reasons: frozenset[Reason]


Need = Some | None  # None: the whole tensor


def some(shape: Sequence[Dim], axes: Iterable[int], *reasons: Reason) -> Need:
    axes = tuple(axis for axis in axes if shape[axis] != 1)
    return Some(axes, frozenset(reasons)) if axes else None


def either(first: Need, second: Need) -> Need:
    if first is None or second is None or first.axes != second.axes:
        return None
    # Other slices bring other tokens together, so a call that reads both could not be packed.
    if any(reason.func is masks.within for reason in first.reasons ^ second.reasons):
        return None
    return Some(first.axes, first.reasons | second.reasons)


class Shapes:
    """Compares sizes by evaluating them at two points."""

    def __init__(self, sizes: TraceSizes) -> None:
        self._points = sizes.hints, sizes.stretched
        self._known: dict[tuple[Dim, ...], tuple[Any, ...]] = {}

    def size(self, *dims: Dim) -> tuple[Any, ...]:
        if dims not in self._known:
            self._known[dims] = tuple(numel(dims, point) for point in self._points)
        return self._known[dims]

    def equal(self, first: Sequence[Dim], second: Sequence[Dim]) -> bool:
        return [*map(self.size, first)] == [*map(self.size, second)]


class Walk:
    """One call, walked backwards."""

    def __init__(self, op: CallSummary, results: dict[int, Need], shapes: Shapes) -> None:
        self.tokenwise = True  # whether the call could just as well be given only some tokens
        self._shapes, self._needs = shapes, {op.output_ids[i]: n for i, n in results.items()}
        assert op.steps is not None
        for step in reversed(op.steps):
            needs = [self._needs[slot.id] for slot in step.outputs if slot.id in self._needs]
            if needs:
                self._step(step, needs[0] if len(set(needs)) == 1 else self._merged(needs))
            elif compat.schema(step.op).is_mutable:  # it may reach a result through a view
                self._needs, self.tokenwise = dict.fromkeys(op.operand_ids), False
                break
        found = enumerate(op.operand_ids)
        self.operands = {index: self._needs[key] for index, key in found if key in self._needs}

    def _merged(self, needs: list[Need]) -> Need:
        merged = needs[0]
        for need in needs[1:]:
            merged, self.tokenwise = either(merged, need), self.tokenwise and merged == need
        return merged

    def _step(self, step: AtenCall, need: Need) -> None:
        if step.name in ("slice", "select"):
            found = [self._part(step, need)]
        elif need is None:
            found = [None] * len(step.inputs)
        elif (found := self._inputs(step, need)) is None:  # type: ignore[assignment]
            found, self.tokenwise = [None] * len(step.inputs), False
        for slot, wanted in zip(step.inputs, found, strict=True):
            self._needs[slot.id] = self._merged([self._needs.get(slot.id, wanted), wanted])

    def _inputs(self, step: AtenCall, need: Some) -> list[Need] | None:
        name, given, result = step.name, step.arguments, step.outputs[0]
        if name in RESHAPES and "dtype" not in given:
            return [self._reshaped(step.inputs[0], result, need)]
        if name in ("permute", "transpose", "t"):
            axes = tuple(step.axis_order[axis] for axis in need.axes)
            return [replace(need, axes=axes)] if list(axes) == sorted(axes) else None
        if name == "cat" and len(step.inputs) == 1:  # as an empty cache is filled
            return [need]
        if name in _COPIES or name == "expand" or table.is_elementwise(step):
            self.tokenwise &= name != "expand"
            return [self._broadcast(slot, result, need) for slot in step.inputs]
        if name in ("mm", "addmm") and need.axes == (0,):
            return [*(self._broadcast(bias, result, need) for bias in step.inputs[:-2]), need, None]
        rank = len(step.inputs[0].shape) if step.inputs else 0
        if name in _NORMS and need.axes[-1] < rank - len(given["normalized_shape"]):
            return [need] + [None] * (len(step.inputs) - 1)
        if name in _ALONG_AXES and rank:
            named, tokens = step.named_axes, slice(need.axes[-1] + 1)
            alike = (self._shapes.equal(s.shape[tokens], result.shape[tokens]) for s in step.inputs)
            if named and min(axis % rank for axis in named) > need.axes[-1] and all(alike):
                return [need] * len(step.inputs)
        return None

    def _broadcast(self, slot: InnerTensor, result: InnerTensor, need: Some) -> Need:
        axes = tuple(axis + len(slot.shape) - len(result.shape) for axis in need.axes)
        sizes = [slot.shape[axis] if axis >= 0 else 1 for axis in axes]
        if self._shapes.equal(sizes, [result.shape[axis] for axis in need.axes]):
            return replace(need, axes=axes)
        self.tokenwise &= all(size == 1 for size in sizes)
        return None

    def _reshaped(self, source: InnerTensor, result: InnerTensor, need: Some) -> Need:
        """Each run of token axes must begin and end where axes of the source do."""
        size, axes = self._shapes.size, list[int]()
        before = {size(*source.shape[:axis]): axis for axis in range(len(source.shape) + 1)}
        runs = itertools.groupby(enumerate(need.axes), lambda pair: pair[1] - pair[0])
        for run in ([axis for _, axis in pairs] for _, pairs in runs):
            start, stop = (before.get(size(*result.shape[:end])) for end in (run[0], run[-1] + 1))
            if start is None or stop is None:
                self.tokenwise = False
                return None
            axes += range(start, stop)
        return some(source.shape, axes, *need.reasons)

    def _part(self, step: AtenCall, need: Need) -> Need:
        given, shape = step.arguments, step.inputs[0].shape
        axis = given["dim"] % len(shape)
        if self._shapes.equal(shape, step.outputs[0].shape):
            return need
        drops = step.name == "select"
        takes_one = drops or step.outputs[0].shape[axis] == 1
        takes_token = takes_one and (len(shape), axis) == (3, 1) and need and need.axes == (0,)
        if need and (drops or axis not in need.axes) and not takes_token:
            self.tokenwise &= axis > need.axes[-1]
            return replace(need, axes=tuple(a + (drops and a >= axis) for a in need.axes))
        self.tokenwise = False
        if need is None and axis == len(shape) - 1:  # some features, and not some tokens
            return None
        axes = need.axes if need and not takes_token else tuple(range(axis + 1))
        part = given["index"] if drops else slice(given["start"], given["end"], given["step"])
        where = sized(shape[a] for a in axes), axes.index(axis), part
        return some(shape, axes, Reason.of(masks.within, need and need.reasons, *where, masks.HERE))
