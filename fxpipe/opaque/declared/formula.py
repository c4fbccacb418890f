"""The notation of `declare_rows`: that of `Einsum`, with labels that also give the sizes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fxpipe.ir.axis_rules.axis_map import Label, Labels, Reduction, right_aligned
from fxpipe.ir.sizes import Dim

_ANY_AXES, _ANY_SIZE = "...", "_"
_REDUCTIONS = {"sum": Reduction.SUM, "mean": Reduction.MEAN}
_DTYPES = {
    name: getattr(torch, name)
    for name in ("bool", "int32", "int64", "bfloat16", "float16", "float32", "float64")
}
_EXAMPLE = "'x: t k, weight: n k -> t n'"


class ResultTerm(NamedTuple):
    """What a formula says about one result."""

    words: list[str]  # one for each axis
    dtype: torch.dtype | None  # None: that of the first argument
    reduction: Reduction | None  # over the rows, which it then lacks


@dataclass
class DeclaredAxes:
    """A formula, applied to the shapes of one call. Only axes that may be divided have labels."""

    arguments: dict[str, Labels] = field(default_factory=dict)
    results: list[Labels] = field(default_factory=list)  # of those that are not None
    shapes: list[tuple[Dim, ...]] = field(default_factory=list)
    sizes: dict[Label, Dim] = field(default_factory=dict)


class Formula:
    """A parsed formula. It raises `ValueError`, with a text that lacks the function's name."""

    def __init__(self, text: str, rows: str | None = None) -> None:
        self.text = text
        self.arguments: dict[str, list[str]] = {}
        self.offsets: dict[str, str] = {}  # for each such argument, the label that it is about
        self.longest: dict[str, str] = {}
        left, arrow, right = text.partition("->")
        named = [argument.partition(":") for argument in left.split(",")]
        if not arrow or not all(colon for _, colon, _ in named):
            raise ValueError(f"it is not a formula like {_EXAMPLE}")
        for name, _, term in named:
            self._add_argument(name.strip(), term.strip())
        self.results = [_result(term.split()) for term in right.split(",")]
        self.tensors = [result for result in self.results if result is not None]
        first = next(iter(self.arguments.values()), [])
        self.rows = {*(first[:1] if rows is None else rows.split()), *self.offsets.values()}
        self._check_labels()

    def _add_argument(self, name: str, term: str) -> None:
        if name in (*self.arguments, *self.offsets, *self.longest):
            raise ValueError(f"it names {name} twice")
        if match := re.fullmatch(r"(offsets|longest)\(\s*(\w+)\s*\)", term):
            (self.offsets if match[1] == "offsets" else self.longest)[name] = match[2]
        else:
            self.arguments[name] = _axes(term.split())

    def _check_labels(self) -> None:
        known = {word for term in self.arguments.values() for word in term} - {_ANY_SIZE}
        if not self.tensors:
            raise ValueError("none of its results is a tensor")
        for word in (*sorted(self.rows), *(word for term in self.tensors for word in term.words)):
            if word not in known and not word.isdigit():
                raise ValueError(f"no argument has an axis {word!r} to give its size")
        for name, label in self.longest.items():
            if label not in self.offsets.values():
                raise ValueError(f"it has '{name}: longest({label})', but no 'offsets({label})'")
        if self.offsets and any(term.reduction for term in self.tensors):
            raise ValueError("it has both offsets and a sum or mean; return the terms instead")
        for term in self.tensors:
            has = self.rows & set(term.words)
            if term.reduction and has:
                raise ValueError(f"a sum or mean over the rows still has the axis {min(has)!r}")
            lacks = self.rows - has - set(self.offsets.values())
            if not term.reduction and (lacks or (self.rows and not has)):
                raise ValueError(
                    f"a result lacks the rows' axis {min(lacks or self.rows)!r}. Give it that "
                    "axis, call it a 'sum' or a 'mean', or name other axes with rows="
                )

    def apply(
        self, shapes: Mapping[str, tuple[Dim, ...]], equal: Callable[[Dim, Dim], bool]
    ) -> DeclaredAxes:
        """`shapes` has the arguments that are tensors. `equal` compares two sizes."""
        found = DeclaredAxes()
        named = {name: self._spelt(name, shapes[name]) for name in self.arguments if name in shapes}
        for name, labels in named.items():
            for label, size in zip(labels, shapes[name], strict=True):
                known = found.sizes.setdefault(label, int(label) if _is_number(label) else size)
                if known == 1 and not _is_number(label):
                    found.sizes[label] = size
                elif label != _ANY_SIZE and size != 1 and not equal(known, size):
                    raise ValueError(
                        f"{name} has the shape {list(shapes[name])}, but the axis {label!r} has "
                        f"the size {known}"
                    )
        for name, labels in named.items():
            found.arguments[name] = tuple(
                self._if_rows(label) if size != 1 or found.sizes[label] == 1 else None
                for label, size in zip(labels, shapes[name], strict=True)
            )
        leading = right_aligned(sum(isinstance(label, int) for label in found.sizes))
        for term in self.tensors:
            axes: list[Any] = []
            for word in term.words:
                axes += leading if word == _ANY_AXES else [word]
            if missing := [a for a in axes if a not in found.sizes and not _is_number(a)]:
                raise ValueError(f"no tensor of this call gives the size of {missing[0]!r}")
            found.shapes.append(tuple(int(a) if _is_number(a) else found.sizes[a] for a in axes))
            found.results.append(tuple(map(self._if_rows, axes)))
        return found

    def _spelt(self, name: str, shape: tuple[Dim, ...]) -> list:
        """A label for each axis of an argument. The axes of `...` get numbers."""
        term = self.arguments[name]
        leading = right_aligned(len(shape) - len(term) + 1)
        labels = [a for word in term for a in (leading if word == _ANY_AXES else (word,))]
        if len(labels) < len(shape):
            raise ValueError(
                f"{name} has {len(shape)} axes, and not {len(labels)}. Write '...' for any number"
            )
        return labels[len(labels) - len(shape) :]  # a tensor with fewer axes is broadcast

    def _if_rows(self, label: Label | None) -> Label | None:
        return label if (_ANY_AXES if isinstance(label, int) else label) in self.rows else None


def _is_number(label: Label | None) -> bool:
    return isinstance(label, str) and label.isdigit()


def _axes(words: list[str]) -> list[str]:
    for word in words:
        if not re.fullmatch(r"\w+|\.\.\.", word):
            raise ValueError(f"{word!r} is not a label")
        if words.count(word) > 1 and word != _ANY_SIZE and not word.isdigit():
            raise ValueError(f"it gives two axes of one tensor the label {word!r}")
    return words


def _result(words: list[str]) -> ResultTerm | None:
    if words == ["None"]:
        return None
    return ResultTerm(
        _axes([word for word in words if word not in _DTYPES and word not in _REDUCTIONS]),
        next((_DTYPES[word] for word in words if word in _DTYPES), None),
        next((_REDUCTIONS[word] for word in words if word in _REDUCTIONS), None),
    )
