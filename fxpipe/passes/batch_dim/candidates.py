"""Which input axes may be the batch, given what the user has said and earlier traces found."""

from __future__ import annotations

from collections.abc import Mapping

import sympy

from fxpipe._text import did_you_mean
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.sizes import Dim, TraceSizes

InputAxis = tuple[str, int]  # (input name, axis)


class BatchAxisCandidates:
    """Proposes size symbols for the batch size.

    `stated` is the user's `batch_axes`, and `found` the batch axis of an earlier trace.
    """

    def __init__(
        self,
        inputs: Inputs,
        sizes: TraceSizes,
        stated: Mapping[str, int | None],
        found: InputAxis | None,
    ) -> None:
        self.sizes = sizes
        self._found = found
        names = inputs.names
        self._shapes = {name: t.shape for name, t in zip(names, inputs.tensors, strict=True)}
        self._dims: dict[InputAxis, Dim] = {
            (names[index], axis): sizes.resolved[symbol]
            for symbol, (index, axis) in sizes.axes.items()
        }
        self._stated = [
            (name, axis % len(self._shapes[name]))
            for name, axis in stated.items()
            if axis is not None and name in self._shapes
        ]
        # The inputs that may have rows.
        self._names = [n for n in names if self._shapes[n] and stated.get(n, 0) is not None]

    def candidates(self) -> list[sympy.Symbol]:
        """The stated axis; or else each axis of the first input, then the others' first axes."""
        # Another input's inner axis would leave the first input whole, and divide little work.
        places = self._stated[:1] or [
            (name, axis)
            for name in self._names
            for axis in range(len(self._shapes[name]) if name == self._names[0] else 1)
        ]
        dims = (self._dims.get(place) for place in places)
        return list(dict.fromkeys(dim for dim in dims if isinstance(dim, sympy.Symbol)))

    def fallback(self) -> Dim:
        """The batch size to assume when rows mix along every candidate."""
        if self._stated:
            return self._dims.get(self._stated[0])
        if self._found and self._found[0] in self._shapes:
            return self._dims.get(self._found)
        return self._dims.get((self._names[0], 0)) if self._names else None

    def rival(self, chosen: Dim, mixes_least: Dim) -> InputAxis | None:
        """An axis that could be the batch in place of the fallback, which is `chosen`."""
        if self._stated or self._found:
            return None
        if mixes_least != chosen:
            return next(place for place, dim in self._dims.items() if dim == mixes_least)
        name = self._names[0]
        shape = self._shapes[name]
        return (name, 1) if len(shape) == 3 and shape[1] == 1 else None  # [length, 1, features]


def input_batch_axes(inputs: Inputs, stated: Mapping[str, int | None]) -> list[tuple[int, int]]:
    """Each input's index with its batch axis: the first, unless the user has said otherwise.

    Replicas need this. An input that the model only sums or indexes can go whole to every
    micro-batch, but each replica has just its own rows of it.
    """
    places = []
    for index, (name, tensor) in enumerate(zip(inputs.names, inputs.tensors, strict=True)):
        axis = stated.get(name, 0)
        if axis is not None and tensor.dim():
            places.append((index, axis % tensor.dim()))
    return places


def check_batch_axes(inputs: Inputs, stated: Mapping[str, int | None]) -> None:
    """Raises `ValueError` unless the user's `batch_axes` suit these inputs."""
    shapes = {name: t.shape for name, t in zip(inputs.names, inputs.tensors, strict=True)}
    rows = {}
    for name, axis in stated.items():
        if name not in shapes and name not in (*inputs.positional, "target"):
            raise ValueError(
                f"batch_axes names {name!r}, but the tensor inputs are {list(shapes)}."
                + did_you_mean(name, shapes, cutoff=0)
            )
        if name in shapes and axis is not None:
            if not isinstance(axis, int) or not -len(shapes[name]) <= axis < len(shapes[name]):
                raise ValueError(
                    f"batch_axes gives axis {axis!r} for {name!r}, whose shape is "
                    f"{list(shapes[name])}. Give one of its axes, or None if it has no rows."
                )
            rows[name] = shapes[name][axis]
    if len(set(rows.values())) > 1:
        raise ValueError(
            f"The inputs disagree on the batch size: {rows}. Give each the same number of rows, "
            "or correct batch_axes."
        )
