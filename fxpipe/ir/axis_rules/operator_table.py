"""A mapping from operators to rules."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

from fxpipe._torch import compat

T = TypeVar("T")


class OperatorTable(Generic[T]):
    """Holds an entry for each operator, which all of its overloads share.

    Operators are known by their full names, so `mylib::gelu` never gets the entry of `aten::gelu`.
    """

    def __init__(self) -> None:
        self.entries: dict[str, T] = {}

    def register(self, names: str) -> Callable[[T], T]:
        """A decorator. `names` has spaces between them, and one without a namespace is ATen's."""

        def add(entry: T) -> T:
            for name in names.split():
                self.entries[name if "::" in name else f"aten::{name}"] = entry
            return entry

        return add

    def find(self, op: compat.OpOverload) -> T | None:
        """An in-place ATen operator, such as `add_`, shares the entry of `add`."""
        name = compat.schema(op).name
        if name not in self.entries and op.namespace == "aten":
            name = name.removesuffix("_")
        return self.entries.get(name)
