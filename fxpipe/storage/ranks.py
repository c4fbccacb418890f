"""Work on files that every rank takes part in, and that one process does alone in the same way."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from fxpipe.comm.group import Group

T = TypeVar("T")
_PATIENCE = 3600.0  # seconds; one rank may download or write far more than another


class Ranks:
    def __init__(self, world: Group) -> None:
        self.rank, self.size, self._world = world.rank, world.size, world

    def each(self, what: str, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one refuses its input or its files, all raise that error."""
        return self._world.run_on_each(what, work, _PATIENCE)

    def decide(self, what: str, work: Callable[[], T]) -> T:
        """The first rank does the work, and all get its result."""
        return self._world.run_on_first(what, work, _PATIENCE)
