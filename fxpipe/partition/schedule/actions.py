"""A schedule is data: for each rank, the actions it runs, in order.

Sends never block and an action waits for its inputs. One micro-batch visits the stages like this:

    stage 0   F . . . . B        B may be split into I, which the stage before waits for, and W,
    stage 1   . F . . B .        which nothing waits for. A stage that recomputes runs R at some
    stage 2   . . F B . .        point between its F and its B or I.

A value that skips stages only removes waits from this picture, so a schedule that does not deadlock
here runs every model.
"""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple


class ActionKind(StrEnum):
    """The passes that a stage can run. Their letters are what users write and plans store."""

    FORWARD = "F"
    BACKWARD = "B"  # input and weight gradients at once
    INPUT_GRAD = "I"
    WEIGHT_GRAD = "W"
    RECOMPUTE = "R"  # reruns, with gradients, an F that kept only its inputs


F, B, I, W, R = ActionKind  # noqa: E741
_KINDS = {str(kind): kind for kind in ActionKind}

# What an action of each kind waits for, if the schedule has it: a kind, and its stage's offset.
_DEPENDENCIES = {
    F: [(F, -1)],
    R: [(F, 0)],
    B: [(F, 0), (R, 0), (B, 1), (I, 1)],
    I: [(F, 0), (R, 0), (B, 1), (I, 1)],
    W: [(I, 0)],
}
_MOST_RANKS_IN_ERROR = 8


class Action(NamedTuple):
    """One pass of one micro-batch through one stage."""

    kind: ActionKind
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind}(stage {self.stage}, micro-batch {self.microbatch})"


Schedule = tuple[tuple[Action, ...], ...]
ActionLists = Iterable[Iterable[Any]]  # as users write a schedule: (kind, stage, micro-batch)


def as_schedule(lists: ActionLists) -> Schedule:
    """Converts one list per rank of (kind, stage, micro-batch), or raises ValueError."""
    try:
        return tuple(tuple(map(_as_action, actions)) for actions in lists)
    except TypeError:
        raise ValueError(
            f"{reprlib.repr(lists)} is not a schedule: give a name, or one list of actions for "
            "each rank."
        ) from None


def placement_and_microbatches(schedule: Schedule) -> tuple[tuple[int, ...], int]:
    """The rank of each stage, and the number of micro-batches."""
    ranks = {action.stage: rank for rank, actions in enumerate(schedule) for action in actions}
    for stage in range(max(len(ranks), 1)):
        if stage not in ranks:
            raise ValueError(f"The schedule never runs stage {stage}: number stages from 0 up.")
    microbatches = 1 + max(0, *(action.microbatch for actions in schedule for action in actions))
    return tuple(ranks[stage] for stage in range(len(ranks))), microbatches


def recomputing_stages(schedule: Schedule) -> frozenset[int]:
    return frozenset(stage for actions in schedule for kind, stage, _ in actions if kind is R)


def with_recomputation(schedule: Schedule, stages: Collection[int]) -> Schedule:
    """Puts R just before each backward pass of `stages`, where it overlaps the wait for it."""
    if not stages:
        return schedule

    def expand(action: Action) -> tuple[Action, ...]:
        if action.kind in (B, I) and action.stage in stages:
            return Action(R, action.stage, action.microbatch), action
        return (action,)

    return tuple(tuple(a for action in actions for a in expand(action)) for actions in schedule)


def forwards_first(schedule: Schedule) -> bool:
    """Whether every rank runs all its forward passes before anything else."""
    for actions in schedule:
        forwards = sum(action.kind is F for action in actions)
        if any(action.kind is F for action in actions[forwards:]):
            return False
    return True


def dependency_order(schedule: Schedule) -> list[Action]:
    """Replays the schedule: lists all ranks' actions, each after everything that it waits for.

    Raises ValueError if the schedule deadlocks. Finishing an action never blocks another, so if
    this one order of events reaches the end, every order does.
    """
    unfinished = {action for actions in schedule for action in actions}
    queues = [list(reversed(actions)) for actions in schedule]
    blocked_ranks: dict[tuple[ActionKind, int, int], list[int]] = {}  # by the action they wait for

    def awaited_by(action: Action) -> tuple[ActionKind, int, int] | None:
        kind, stage, microbatch = action
        for earlier, offset in _DEPENDENCIES[kind]:
            if (dependency := (earlier, stage + offset, microbatch)) in unfinished:
                return dependency
        return None

    order = []
    runnable_ranks = list(range(len(queues)))
    while runnable_ranks:
        rank = runnable_ranks.pop()
        queue = queues[rank]
        while queue:
            if dependency := awaited_by(queue[-1]):
                blocked_ranks.setdefault(dependency, []).append(rank)
                break
            action = queue.pop()
            order.append(action)
            unfinished.discard(action)
            runnable_ranks += blocked_ranks.pop(action, ())

    if blocked_ranks:
        stuck = sorted((rank, wait) for wait, ranks in blocked_ranks.items() for rank in ranks)
        waits = "; ".join(
            f"rank {rank} is at {queues[rank][-1]}, which waits for {Action(*wait)}"
            for rank, wait in stuck[:_MOST_RANKS_IN_ERROR]
        )
        raise ValueError(f"The schedule deadlocks: {waits}. Move an awaited action earlier.")
    return order


def completion_order(schedule: Schedule, seconds: Sequence[float]) -> list[Action]:
    """All ranks' actions in the order in which they would end, if messages took no time.

    An action of stage `s` takes `seconds[s]`, and a B twice that. Among actions that end together,
    each still comes after those that it waits for.
    """
    rank_of = {action.stage: rank for rank, actions in enumerate(schedule) for action in actions}
    clocks = [0.0] * len(schedule)
    ends: dict[Action, float] = {}
    for action in dependency_order(schedule):
        kind, stage, microbatch = action
        rank = rank_of[stage]
        awaited = (Action(k, stage + offset, microbatch) for k, offset in _DEPENDENCIES[kind])
        start = max(clocks[rank], *(ends.get(dependency, 0.0) for dependency in awaited))
        clocks[rank] = ends[action] = start + seconds[stage] * (2 if kind is B else 1)
    return sorted(ends, key=ends.__getitem__)


def _as_action(entry: Any) -> Action:
    try:
        kind, stage, microbatch = entry
        return Action(_KINDS[kind], operator.index(stage), operator.index(microbatch))
    except (TypeError, ValueError, KeyError):
        raise ValueError(
            f"{reprlib.repr(entry)} is not an action: write (kind, stage, micro-batch), such as "
            f"('F', 0, 3), with a kind from {', '.join(ActionKind)}."
        ) from None
