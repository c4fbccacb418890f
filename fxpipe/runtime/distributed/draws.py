"""Passes the state of `random` and numpy from stage to stage, for opaque modules that draw there.

The stages then draw what the unsplit model would, and not the same numbers in every process. The
processes also end with one state, so that their next shuffles agree.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING, Any

from fxpipe.runtime.compiled import Compiled
from fxpipe.runtime.mesh import PIPELINE, TENSOR
from fxpipe.tracer.program import has_effects

if TYPE_CHECKING:
    from fxpipe.runtime.distributed.processes import Processes


class Draws:
    def __init__(self, crew: Processes, compiled: Compiled) -> None:
        self._crew, self._cells = crew, compiled.program.trace.state.generators
        stages = [s for s in compiled.stages if any(map(has_effects, s.segment.nodes))]
        steps = [(a, b) for a, b in pairwise(stages) if a.rank != b.rank]
        self._next = {a.index: crew.peers[b.rank] for a, b in steps}
        self._previous = {b.index: crew.peers[a.rank] for a, b in steps}
        self._last = stages[-1].rank if stages else 0
        self._kept: list[Any] | None = None  # this replica's own state, while it uses another's

    def begin(self) -> None:
        """Every rank of a replica starts from the first one's state.

        Replicas whose modules run on the whole batch all borrow the first replica's.
        """
        crew = self._crew
        team = crew.mesh.team(PIPELINE, TENSOR)
        state = crew.world.gather("draws", self._read(), team)[0]
        if crew.replicas and crew.replicas.scopes.mixing:
            self._kept = state if crew.replicas.index else None
            state = crew.replicas.gather("draws for all replicas", state)[0]
        self._write(state)

    @contextmanager
    def turn(self, stage: int) -> Iterator[None]:
        """Surrounds a stage's first forward pass."""
        if stage in self._previous:
            self._write(self._crew.world.hear(self._previous[stage]))
        yield
        if stage in self._next:
            self._crew.world.tell(self._next[stage], self._read())

    def end(self) -> None:
        crew = self._crew
        last = crew.world.gather("has drawn", self._read(), crew.peers)[self._last]
        self._write(self._kept or last)

    def _read(self) -> list[Any]:
        return [cell.read() for cell in self._cells]

    def _write(self, states: list[Any]) -> None:
        for cell, state in zip(self._cells, states, strict=True):
            cell.write(state)
