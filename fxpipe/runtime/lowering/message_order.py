"""Adds communication to a schedule: one order for all its messages, which every rank follows.

Messages are ordered by when a simulated run of the schedule sends them. Each rank posts its own
sends and receives in that order, so both ends of a pair agree without tags.

That cannot deadlock, even if every operation blocks, as under NCCL. Take the earliest message that
has not finished. Whatever its sender needs first is earlier still, and so is whatever either end
has posted before it. All of those have finished, so both ends reach it.

A message between two stages of one rank needs no instruction.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

from fxpipe.partition.schedule.actions import Action, ActionKind, Schedule, completion_order
from fxpipe.runtime.lowering.instructions import (
    Compute,
    Instruction,
    PostRecv,
    Route,
    Send,
    WaitRecv,
)

_POSTED_AHEAD = 2  # receives that a rank posts before it needs them


class MessageOrder:
    """The global order of the messages in one pass through a schedule.

    `ranks` and `seconds` have each stage's rank and time. `links` has each (source, destination)
    pair of stages that exchange something, in the order in which a stage sends its messages.
    """

    def __init__(
        self,
        schedule: Schedule,
        ranks: Sequence[int],
        links: Iterable[tuple[int, int]],
        seconds: Sequence[float],
    ) -> None:
        self._sources: dict[int, list[int]] = {stage: [] for stage in range(len(ranks))}
        self._destinations: dict[int, list[int]] = {stage: [] for stage in range(len(ranks))}
        for source, destination in links:
            if ranks[source] != ranks[destination]:
                self._sources[destination].append(source)
                self._destinations[source].append(destination)

        self._operations: list[list[Send | PostRecv]] = [[] for _ in schedule]
        for action in completion_order(schedule, seconds):
            for route in self._sent_by(action):
                sender, receiver = ranks[route.source], ranks[route.destination]
                self._operations[sender].append(Send(route, receiver))
                self._operations[receiver].append(PostRecv(route, sender))

    def insert(self, rank: int, instructions: Iterable[Instruction]) -> list[Instruction]:
        """A rank's list, with its sends and receives around the compute instructions."""
        writer = _ListWriter(self._operations[rank])
        for instruction in instructions:
            if not isinstance(instruction, Compute):
                writer.instructions.append(instruction)
                continue
            for route in self._received_by(instruction.action):
                writer.wait_for(route)
            writer.instructions.append(instruction)
            for route in self._sent_by(instruction.action):
                writer.send(route)
        return writer.instructions

    def _sent_by(self, action: Action) -> list[Route]:
        kind, stage, microbatch = action
        routes = (Route(stage, other, microbatch) for other in self._destinations[stage])
        return [route for route in routes if _belongs_to(route, kind)]

    def _received_by(self, action: Action) -> list[Route]:
        kind, stage, microbatch = action
        routes = (Route(other, stage, microbatch) for other in self._sources[stage])
        return [route for route in routes if _belongs_to(route, kind)]


def _belongs_to(route: Route, kind: ActionKind) -> bool:
    """Whether actions of this kind send and receive such a message."""
    if route.carries_gradients:
        return kind in (ActionKind.BACKWARD, ActionKind.INPUT_GRAD)
    return kind is ActionKind.FORWARD


class _ListWriter:
    """Writes one rank's list, and keeps its sends and receives in the global order."""

    def __init__(self, operations: Iterable[Send | PostRecv]) -> None:
        self.instructions: list[Instruction] = []
        self._remaining = deque(operations)
        self._posted: set[Route] = set()  # and not yet waited for
        self._post_ahead()

    def send(self, route: Route) -> None:
        while self._remaining[0].route != route:
            self._post_next()
        self.instructions.append(self._remaining.popleft())
        self._post_ahead()

    def wait_for(self, route: Route) -> None:
        while route not in self._posted:
            self._post_next()
        self._posted.remove(route)
        self._post_ahead()
        self.instructions.append(WaitRecv(route))

    def _post_ahead(self) -> None:
        while self._remaining and len(self._posted) < _POSTED_AHEAD:
            if isinstance(self._remaining[0], Send):
                return
            self._post_next()

    def _post_next(self) -> None:
        operation = self._remaining.popleft()
        assert isinstance(operation, PostRecv), f"{operation} belongs to an earlier action"
        self.instructions.append(operation)
        self._posted.add(operation.route)
