"""Slices the calls that move elements along each axis by itself, such as `split` and `cat`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fxpipe.ir.axis_rules.operator_table import OperatorTable
from fxpipe.ir.graph import AtenCall
from fxpipe.lazy.graph import Signature
from fxpipe.lazy.regions import (
    Positions,
    Region,
    as_array,
    positions_of,
    shape_of,
    size_of,
    take,
    union,
)
from fxpipe.lazy.slicing.pieces import (
    Index,
    PartSlicer,
    aten_of,
    closure,
    no_part,
    pick,
    replaced,
    shifted,
)
from fxpipe.lazy.slicing.slicer import Documents, Regions, SlicedCall

# For each axis that moves: where in the input each position of the output comes from.
Sources = Mapping[int, Index]


class _Selected(NamedTuple):
    """How one output's piece follows from a piece of the input."""

    needed: Region | None
    convert: Callable[[Any, torch.device], Tensor]


class SelectionSlicer(PartSlicer):
    """Each output takes positions along the axes of the first input.

    Axes count from the end, and an output with more of them sees leading axes of size 1. The
    outputs lack the axis `dropped`. A position outside of the input has the value `fill`.
    """

    def __init__(
        self,
        signature: Signature,
        sources: Sequence[Sources],
        dropped: int | None = None,
        fill: Any = None,
    ) -> None:
        super().__init__(signature)
        self._sources, self._dropped, self._fill = sources, dropped, fill
        shape = signature.inputs[0].shape
        self._added = max([len(meta.shape) - len(shape) for meta in signature.outputs] + [0])
        self._shape = (1,) * self._added + shape

    def slice_nonempty(self, wanted: Regions) -> SlicedCall:
        selected = [self._select(output, region) for output, region in enumerate(wanted)]
        held = None
        for each in filter(None, selected):
            held = union(held, each.needed)
        inputs = (held and held[self._added :], *(None for _ in self.signature.inputs[1:]))
        if self._is_plain(wanted, held):
            return SlicedCall(inputs, wanted, self.signature.run)

        regions = [each.needed for each in selected if each and each.needed]

        def run(pieces: Sequence[Any], device: torch.device) -> list[Tensor | None]:
            parts = iter(self._parts(pieces[0], held, regions) if held else ())
            return [
                each and each.convert(next(parts) if each.needed else None, device)
                for each in selected
            ]

        return SlicedCall(inputs, wanted, run)

    def image(self, owned: Regions) -> Regions | None:
        if owned[0] is None or 0 in self._shape:
            return None
        outputs: list[Region | None] = []
        for sources, meta in zip(self._sources, self.signature.outputs, strict=True):
            region = (range(1),) * self._added + owned[0]
            for axis, index in sources.items():
                region = replaced(region, axis, _readers(index, region[axis], self._shape[axis]))
            if not size_of(region):
                outputs += no_part([meta.shape])
            elif self._dropped is None:
                outputs.append(region)
            else:
                outputs.append(region[: self._dropped] + region[self._dropped + 1 :])
        return tuple(outputs)

    def _parts(self, piece: Tensor, held: Region, regions: Sequence[Region]) -> Sequence[Tensor]:
        """The pieces that the outputs read. Several of them follow one another along one axis."""
        if len(regions) == 1:
            return [piece[(None,) * self._added] if self._added else piece]
        (axis,) = self._sources[0]
        # The backward pass of one `split` is one `cat`, while each `narrow` would fill in zeros.
        parts = piece.split([len(region[axis]) for region in regions], axis)
        return [
            take(part, replaced(held, axis, region[axis]), region)
            for part, region in zip(parts, regions, strict=True)
        ]

    def _is_plain(self, wanted: Regions, held: Region | None) -> bool:
        """Whether the call itself does the work, since it is not sliced along a moving axis."""
        if held is None or None in wanted or len(self.signature.inputs) > 1:
            return False
        for sources, region in zip(self._sources, wanted, strict=True):
            plain = held
            for axis, index in sources.items():
                if len(held[axis]) < self._shape[axis]:
                    return False
                plain = replaced(plain, axis, range(len(index)))
            if plain != self._with_dropped(region or ()):
                return False
        return True

    def _with_dropped(self, region: Region) -> Region:
        if self._dropped is None:
            return region
        return (*region[: self._dropped], range(1), *region[self._dropped :])

    def _select(self, output: int, wanted: Region | None) -> _Selected | None:
        if wanted is None:
            return None
        shape, dtype = shape_of(wanted), self.signature.outputs[output].dtype
        needed, picks, padding = self._with_dropped(wanted), {}, [0] * (2 * len(self._shape))
        for axis, sources in self._sources[output].items():
            index, length = _at(sources, needed[axis]), self._shape[axis]
            if self._fill is not None:
                before, inside = np.searchsorted(np.asarray(index), (0, length)).tolist()
                padding[-2 * axis - 2], padding[-2 * axis - 1] = before, len(index) - inside
                index = index[before:inside]
            (positions,), places = closure(index, [length]) if len(index) else ((range(0),), index)
            needed, picks[axis % len(needed)] = replaced(needed, axis, positions), places
        if not size_of(needed):
            value = self._fill or 0
            return _Selected(None, lambda _, on: torch.full(shape, value, dtype=dtype, device=on))

        def convert(piece: Tensor, _: torch.device) -> Tensor:
            for axis, places in picks.items():
                piece = pick(piece, axis, places)
            if any(padding):
                return F.pad(piece, padding, value=self._fill)
            return piece if self._dropped is None else piece.squeeze(self._dropped)

        return _Selected(needed, convert)


class JoinSlicer(PartSlicer):
    """For `cat` and `stack`. It needs nothing of the inputs that lie outside the wanted region."""

    def __init__(self, signature: Signature) -> None:
        super().__init__(signature)
        call, rank = aten_of(signature), len(signature.outputs[0].shape)
        self._axis = call.arguments["dim"] % rank
        self._stacks = call.name == "stack"
        lengths = [  # `cat` skips an empty vector
            1 if self._stacks else meta.shape[self._axis] if len(meta.shape) == rank else 0
            for meta in signature.inputs
        ]
        ends = itertools.accumulate(lengths, initial=0)
        self._windows = list(itertools.starmap(range, itertools.pairwise(ends)))

    def slice_nonempty(self, wanted: Regions) -> SlicedCall:
        region, axis = wanted[0] or (), self._axis
        inputs = []
        for window in self._windows:
            positions = shifted(region[axis], window)
            own = () if self._stacks else (positions,)
            inputs.append((*region[:axis], *own, *region[axis + 1 :]) if len(positions) else None)
        if None not in inputs:
            return SlicedCall(tuple(inputs), wanted, self.signature.run)
        join, dtype = torch.stack if self._stacks else torch.cat, self.signature.outputs[0].dtype

        def run(pieces: Sequence[Any], _: torch.device) -> list[Tensor]:
            parts = [piece.to(dtype) for piece in pieces if piece is not None]
            return [parts[0] if len(parts) == 1 and not self._stacks else join(parts, axis)]

        return SlicedCall(tuple(inputs), wanted, run)

    def image(self, owned: Regions) -> Regions | None:
        """An input without an owner goes with the nearest position before it, or else after it."""
        shape, axis = self.signature.outputs[0].shape, self._axis
        given = [
            (window, (*region[:axis], range(1), *region[axis:]) if self._stacks else region, meta)
            for window, region, meta in zip(
                self._windows, owned, self.signature.inputs, strict=True
            )
            if region is not None and window and all(meta.shape)
        ]
        if not given:
            return None
        limits = [0, *(window.start for window, _, _ in given[1:]), shape[axis]]
        parts = [
            replaced(region, axis, _readers(sources, region[axis], len(window), start))
            for (window, region, _), (start, stop) in zip(
                given, itertools.pairwise(limits), strict=True
            )
            if size_of(region) and (sources := range(start - window.start, stop - window.start))
        ]
        found = None
        for part in parts:
            found = union(found, part)
        if found is None:
            return no_part([shape])
        return (found,) if size_of(found) == sum(map(size_of, parts)) else None

    def documents(self) -> Documents | None:
        """A loop over the documents of one row ends in a `cat` along the tokens."""
        shape, axis = self.signature.outputs[0].shape, self._axis
        if self._stacks or axis == len(shape) - 1 or (axis > 0 and shape[0] > 1):
            return None
        offsets = np.unique([0, *(window.stop for window in self._windows)])
        return Documents(None, axis, [offsets], is_attention=False)


def _at(index: Index, positions: Positions) -> Index:
    if isinstance(positions, range):
        return index[positions.start : positions.stop]
    if isinstance(index, range):
        return index.start + index.step * positions.array
    return index[positions.array]


def _readers(index: Index, owned: Positions, length: int, first: int = 0) -> Positions:
    """Where, counted from `first`, an index reads owned positions. Padding reads the nearest."""
    if len(owned) in (0, length):
        return range(first, first + len(index)) if len(owned) and len(index) else range(0)
    sources = np.arange(index.start, index.stop, index.step) if isinstance(index, range) else index
    is_owned = np.zeros(length, dtype=bool)
    is_owned[as_array(owned)] = True
    return positions_of(first + np.flatnonzero(is_owned[sources.clip(0, length - 1)]))


# Each takes a call whose first input has an axis, and gives None if it cannot describe it.
MOVES: OperatorTable[Callable[[Signature], PartSlicer | None]] = OperatorTable()
MOVES.register("cat stack")(JoinSlicer)


def _axis_and_length(call: AtenCall, dim: int) -> tuple[int, int]:
    shape = call.inputs[0].shape
    return dim % len(shape) - len(shape), shape[dim]


@MOVES.register("slice")
def _slice(signature: Signature) -> PartSlicer:
    call = aten_of(signature)
    given = call.arguments
    axis, length = _axis_and_length(call, given["dim"])
    window = range(length)[given["start"] : given["end"] : given["step"]]
    return SelectionSlicer(signature, [{axis: window}])


@MOVES.register("select unbind")
def _select(signature: Signature) -> PartSlicer:
    call = aten_of(signature)
    axis, length = _axis_and_length(call, call.arguments["dim"])
    chosen = [call.arguments["index"] % length] if call.name == "select" else range(length)
    sources = [{axis: range(position, position + 1)} for position in chosen]
    return SelectionSlicer(signature, sources, dropped=axis % len(call.inputs[0].shape))


@MOVES.register("split split_with_sizes unsafe_split unsafe_split_with_sizes")
def _split(signature: Signature) -> PartSlicer:
    call = aten_of(signature)
    axis, _ = _axis_and_length(call, call.arguments["dim"])
    ends = itertools.accumulate((output.shape[axis] for output in call.outputs), initial=0)
    return SelectionSlicer(signature, [{axis: range(*pair)} for pair in itertools.pairwise(ends)])


@MOVES.register("flip")
def _flip(signature: Signature) -> PartSlicer:
    call = aten_of(signature)
    axes = (_axis_and_length(call, dim) for dim in call.arguments["dims"])
    return SelectionSlicer(signature, [{axis: range(length)[::-1] for axis, length in axes}])


@MOVES.register("roll")
def _roll(signature: Signature) -> PartSlicer | None:
    call = aten_of(signature)
    if not call.arguments["dims"]:  # it rolls the flattened tensor
        return None
    sources: dict[int, np.ndarray] = {}
    for dim, shift in zip(call.arguments["dims"], call.arguments["shifts"], strict=True):
        axis, length = _axis_and_length(call, dim)
        sources[axis] = np.roll(sources.get(axis, np.arange(length)), shift)
    return SelectionSlicer(signature, [sources])


@MOVES.register("repeat")
def _repeat(signature: Signature) -> PartSlicer:
    call = aten_of(signature)
    sources = {
        axis: np.arange(length) % max(length // max(count, 1), 1)
        for axis, length, count in zip(
            itertools.count(-1, -1), call.outputs[0].shape[::-1], call.arguments["repeats"][::-1]
        )
        if count != 1
    }
    return SelectionSlicer(signature, [sources])


@MOVES.register("constant_pad_nd")
def _pad(signature: Signature) -> PartSlicer:
    call = aten_of(signature)
    amounts, shape = call.arguments["pad"], call.inputs[0].shape
    sources = {
        axis: range(-before, shape[axis] + after)
        for axis, before, after in zip(itertools.count(-1, -1), amounts[::2], amounts[1::2])
        if before or after
    }
    return SelectionSlicer(signature, [sources], fill=call.arguments["value"])
