"""Which input axes may be the batch, given what the user has said and earlier traces found."""

from __future__ import annotations

import difflib
from collections.abc import Mapping

import sympy

from fxpipe.ir.inputs import Inputs
from fxpipe.ir.sizes import Dim, TraceSizes

Place = tuple[str, int]  # (input name, axis)


class BatchAxisCandidates:
    def __init__(
        self,
        inputs: Inputs,
        sizes: TraceSizes,
        stated: Mapping[str, int | None],
        found: Place | None,
    ) -> None:
        self.sizes, self._found = sizes, found
        names = inputs.names
        self._shapes = {name: t.shape for name, t in zip(names, inputs.tensors, strict=True)}
        self._dims: dict[Place, Dim] = {
            (names[index], axis): sizes.resolved[symbol]
            for symbol, (index, axis) in sizes.axes.items()
        }
        self._stated = [
            (name, axis % len(self._shapes[name]))
            for name, axis in stated.items()
            if axis is not None and name in self._shapes
        ]
        self._names = [n for n in names if self._shapes[n] and stated.get(n, 0) is not None]

    def candidates(self) -> list[sympy.Symbol]:
        # Another input's inner axis would leave the first input whole, and divide little work.
        places = self._stated[:1] or [
            (name, axis)
            for name in self._names
            for axis in range(len(self._shapes[name]) if name == self._names[0] else 1)
        ]
        dims = (self._dims.get(place) for place in places)
        return list(dict.fromkeys(dim for dim in dims if isinstance(dim, sympy.Symbol)))

    def fallback(self) -> Dim:
        """The batch size when rows mix along every axis."""
        first = [(name, 0) for name in self._names[:1]]
        known = [self._found] if self._found and self._found[0] in self._shapes else []
        return next((self._dims.get(place) for place in self._stated + known + first), None)

    def rival(self, chosen: Dim, mixes_least: Dim) -> Place | None:
        """An axis that could be the batch in place of the fallback."""
        if self._stated or self._found:
            return None
        if mixes_least != chosen:
            return self.place(mixes_least)
        name = self._names[0]
        return (name, 1) if len(self._shapes[name]) == 3 and self._shapes[name][1] == 1 else None

    def place(self, symbol: Dim) -> Place:
        return next(place for place, dim in self._dims.items() if dim == symbol)


def input_batch_axes(inputs: Inputs, stated: Mapping[str, int | None]) -> list[tuple[int, int]]:
    """Each input with its batch axis: the first, unless the user has said otherwise.

    An input that the model only sums or indexes can go whole to every micro-batch. Between replicas
    it cannot: each has just its own rows of it.
    """
    axes = (
        (i, stated.get(name, 0), inputs.tensors[i].dim()) for i, name in enumerate(inputs.names)
    )
    return [(index, axis % rank) for index, axis, rank in axes if axis is not None and rank]


def check_batch_axes(inputs: Inputs, stated: Mapping[str, int | None]) -> None:
    shapes = {name: t.shape for name, t in zip(inputs.names, inputs.tensors, strict=True)}
    rows = {}
    for name, axis in stated.items():
        if name not in shapes and name not in (*inputs.positional, "target"):
            near = difflib.get_close_matches(name, shapes, n=1, cutoff=0)
            raise ValueError(
                f"batch_axes names {name!r}, but the tensor inputs are {list(shapes)}."
                + "".join(f" Did you mean {match!r}?" for match in near)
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
