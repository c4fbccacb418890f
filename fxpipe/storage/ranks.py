"""Work on files that every rank takes part in, and that one process does alone in the same way."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from fxpipe.comm.world import World

T = TypeVar("T")
_PATIENCE = 3600.0  # seconds; one rank may download or write far more than another


class Ranks:
    def __init__(self, world: World | None = None) -> None:
        self.rank, self.size = (world.rank, world.size) if world else (0, 1)
        self._world = world

    def each(self, what: str, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one refuses its input or its files, all raise that error."""
        if self._world is None:
            return [work()]
        with self._world.together(_PATIENCE):
            return self._world.each(what, work)

    def decide(self, what: str, work: Callable[[], T]) -> T:
        """The first rank does the work, and all get its result."""
        return self.each(what, work if self.rank == 0 else lambda: None)[0]  # type: ignore
