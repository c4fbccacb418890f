"""Adds communication to a schedule: one order for all its messages, which every rank follows.

Messages are ordered by when an unhurried run of the schedule sends them. Each rank posts its own
sends and receives in that order, so both ends of a pair agree without tags. And the earliest
message that is still open can always finish: what its sender needs first is earlier still, and so
is whatever either end has posted before it. That holds if every operation blocks, as under NCCL.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

from fxpipe.comm import Message, MessageSpec
from fxpipe.comm.group import Group
from fxpipe.partition.schedule.actions import Action, B, F, I, Schedule, inputs_of

_AHEAD = 2  # receives that a rank posts before it needs them


class Route(NamedTuple):
    """Names one message of a step. Gradients travel from a later stage to an earlier one."""

    source: int
    destination: int
    microbatch: int


class Leg(NamedTuple):
    """One rank's end of a message."""

    route: Route
    peer: int
    sends: bool


@lru_cache(64)
def itinerary(
    schedule: Schedule,
    ranks: Sequence[int],
    links: Collection[tuple[int, int]],
    seconds: Sequence[float],
) -> list[list[Leg]]:
    """`links` has each pair of stages that exchange something; `seconds`, each stage's time."""
    legs: list[list[Leg]] = [[] for _ in schedule]
    for kind, stage, microbatch in _by_end(schedule, seconds):
        for source, destination in links:
            sent = kind is F if source < destination else kind in (B, I)
            if source == stage and sent and ranks[source] != ranks[destination]:
                route = Route(source, destination, microbatch)
                legs[ranks[source]].append(Leg(route, ranks[destination], True))
                legs[ranks[destination]].append(Leg(route, ranks[source], False))
    return legs


def _by_end(schedule: Schedule, seconds: Sequence[float]) -> list[Action]:
    present = {action for actions in schedule for action in actions}
    queues = [list(reversed(actions)) for actions in schedule]
    clocks, ends = [0.0] * len(schedule), dict[Action, float]()
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                awaited = [ends.get(a) for a in inputs_of(queue[-1]) if a in present]
                if None in awaited:
                    break
                action = queue.pop()
                length = seconds[action.stage] * (2 if action.kind is B else 1)
                clocks[rank] = ends[action] = max([clocks[rank], *awaited]) + length  # type: ignore[operator,type-var]
    return sorted(ends, key=ends.__getitem__)  # stable, so a tie keeps a cause before its effect


class Post:
    """Sends and receives by route, for one rank and one pass over its legs."""

    def __init__(
        self,
        group: Group,
        legs: Sequence[Leg],
        manifest: Callable[[Route], MessageSpec],
    ) -> None:
        self._group, self._manifest = group, manifest
        self._legs = list(reversed(legs))
        self._remote = {leg.route for leg in legs}
        self._posted: dict[Route, Callable[[], Message]] = {}
        self._local: dict[Route, Message] = {}  # between two stages of this rank
        self._post_ahead()

    def send(self, route: Route, tensors: list[Tensor | None]) -> None:
        if route not in self._remote:
            self._local[route] = tensors
            return
        while self._legs[-1].route != route:
            self._post()
        self._group.send(self._legs.pop().peer, tensors, self._manifest(route))
        self._post_ahead()

    def receive(self, route: Route) -> Message:
        if route not in self._remote:
            return self._local.pop(route)
        while route not in self._posted:
            self._post()
        receipt = self._posted.pop(route)
        self._post_ahead()
        return receipt()

    def _post_ahead(self) -> None:
        while self._legs and not self._legs[-1].sends and len(self._posted) < _AHEAD:
            self._post()

    def _post(self) -> None:
        route, peer, sends = self._legs.pop()
        assert not sends, f"{route} was to be sent earlier"
        self._posted[route] = self._group.recv(peer, self._manifest(route))
