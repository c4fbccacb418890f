"""A schedule is data: for each rank, the actions it runs, in order.

Sends never block and an action waits for its inputs. One micro-batch visits the stages like this:

    stage 0   F . . . . B        B may be split into I, which the stage before waits for, and W,
    stage 1   . F . . B .        which nothing waits for. A stage that recomputes runs R at some
    stage 2   . . F B . .        point between its F and its B or I.

A value that skips stages only removes waits from this picture, so a schedule that `validate`
accepts runs every model.
"""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum
from typing import Any, NamedTuple


class ActionKind(StrEnum):
    FORWARD = "F"
    BACKWARD = "B"  # both gradients at once
    INPUT_GRAD = "I"
    WEIGHT_GRAD = "W"
    RECOMPUTE = "R"  # reruns, with gradients, an F that kept only its inputs


F, B, I, W, R = ActionKind  # noqa: E741
_KINDS = {str(kind): kind for kind in ActionKind}
# What must come before an action of each kind: a kind, and its stage relative to the action's.
_INPUTS = {F: [(F, -1)], R: [(F, 0)], W: [(I, 0)]}
_INPUTS[B] = _INPUTS[I] = [(F, 0), (R, 0), (B, 1), (I, 1)]
_LISTED = 8  # ranks that a message describes


class Action(NamedTuple):
    kind: ActionKind
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind}(stage {self.stage}, micro-batch {self.microbatch})"


Schedule = tuple[tuple[Action, ...], ...]


def as_schedule(lists: Iterable[Iterable[Any]]) -> Schedule:
    """A schedule from one list per rank of (kind, stage, micro-batch), as users write them."""
    try:
        return tuple(tuple(map(_as_action, actions)) for actions in lists)
    except TypeError:
        raise ValueError(
            f"{reprlib.repr(lists)} is not a schedule: give a name, or one list of actions for "
            "each rank."
        ) from None


def placement_and_microbatches(schedule: Schedule) -> tuple[tuple[int, ...], int]:
    """The rank of each stage, and the number of micro-batches."""
    homes = {action.stage: rank for rank, actions in enumerate(schedule) for action in actions}
    for stage in range(max(len(homes), 1)):
        if stage not in homes:
            raise ValueError(f"The schedule never runs stage {stage}: number stages from 0 up.")
    microbatches = 1 + max(0, *(action.microbatch for actions in schedule for action in actions))
    return tuple(homes[stage] for stage in range(len(homes))), microbatches


def recomputing_stages(schedule: Schedule) -> frozenset[int]:
    """The stages that recompute."""
    return frozenset(stage for actions in schedule for kind, stage, _ in actions if kind is R)


def with_recomputation(schedule: Schedule, stages: Collection[int]) -> Schedule:
    """Put R just before each backward pass of `stages`, where it overlaps the wait for it."""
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


def validate(
    schedule: Schedule, ranks: Sequence[int], microbatches: int, backward: bool = True
) -> None:
    """Prove that `schedule` does all the work, once, on the right ranks and without deadlock.

    `ranks` gives the rank of each stage. Raises ValueError, naming the action at fault.
    """
    present: set[Action] = set()
    for rank, actions in enumerate(schedule):
        for action in actions:
            if fault := _misplaced(action, rank, ranks, microbatches):
                raise ValueError(f"Rank {rank} of the schedule has {action}, but {fault}.")
            if action in present:
                raise ValueError(f"The schedule has {action} twice: remove one.")
            present.add(action)
    _check_complete(present, len(ranks), microbatches, recomputing_stages(schedule), backward)
    _check_progress(schedule, present)


def _as_action(entry: Any) -> Action:
    try:
        kind, stage, microbatch = entry
        return Action(_KINDS[kind], operator.index(stage), operator.index(microbatch))
    except (TypeError, ValueError, KeyError):
        raise ValueError(
            f"{reprlib.repr(entry)} is not an action: write (kind, stage, micro-batch), such as "
            f"('F', 0, 3), with a kind from {', '.join(ActionKind)}."
        ) from None


def _misplaced(action: Action, rank: int, ranks: Sequence[int], microbatches: int) -> str | None:
    if not 0 <= action.stage < len(ranks):
        return f"stages run from 0 to {len(ranks) - 1}"
    if not 0 <= action.microbatch < microbatches:
        return f"micro-batches run from 0 to {microbatches - 1}"
    if ranks[action.stage] != rank:
        return f"that stage lives on rank {ranks[action.stage]}"
    return None


def _check_complete(
    present: set[Action], stages: int, microbatches: int, recompute: Collection[int], backward: bool
) -> None:
    kinds: dict[tuple[int, int], str] = {}
    for kind, stage, microbatch in present:
        kinds[stage, microbatch] = kinds.get((stage, microbatch), "") + kind
    sound = set()
    for stage, microbatch in ((s, m) for s in range(stages) for m in range(microbatches)):
        if (case := (kinds.get((stage, microbatch), ""), stage in recompute)) in sound:
            continue
        found, needed = set(map(ActionKind, case[0])), {F}
        if backward:
            needed |= {I, W} if found & {I, W} and B not in found else {B}
            needed |= {R} if stage in recompute else set()
        for kind in sorted(needed - found):
            raise ValueError(f"The schedule lacks {Action(kind, stage, microbatch)}: add it.")
        for kind in sorted(found - needed):
            cause = "B already does its work" if backward else "there is no backward pass"
            extra = Action(kind, stage, microbatch)
            raise ValueError(f"The schedule has {extra}, but {cause}: remove it.")
        sound.add(case)


def _check_progress(schedule: Schedule, present: set[Action]) -> None:
    """Run the schedule without a clock. Finishing an action never blocks another, so if this one
    order of events reaches the end, every order does."""
    left, queues = set(present), [list(reversed(actions)) for actions in schedule]
    waiting: dict[Any, list[int]] = {}  # the ranks that each action holds up

    def awaited(action: Action) -> Any:
        kind, stage, microbatch = action
        for earlier, offset in _INPUTS[kind]:
            if (source := (earlier, stage + offset, microbatch)) in left:
                return source
        return None

    ready = list(range(len(queues)))
    while ready:
        queue = queues[rank := ready.pop()]
        while queue and not (source := awaited(queue[-1])):
            left.remove(done := queue.pop())
            ready += waiting.pop(done, ())
        if queue:
            waiting.setdefault(source, []).append(rank)
    if stuck := [(rank, queue[-1]) for rank, queue in enumerate(queues) if queue][:_LISTED]:
        waits = "; ".join(
            f"rank {rank} is at {action}, which waits for {Action(*awaited(action))}"
            for rank, action in stuck
        )
        raise ValueError(f"The schedule deadlocks: {waits}. Move an awaited action earlier.")


def inputs_of(action: Action) -> list[Action]:
    """What must come before `action`, if the schedule has it."""
    kind, stage, microbatch = action
    return [Action(earlier, stage + offset, microbatch) for earlier, offset in _INPUTS[kind]]
