"""Checks a schedule, whether a user, a file or a generator gave it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fxpipe.partition.schedule.actions import (
    Action,
    ActionKind,
    B,
    F,
    I,
    R,
    Schedule,
    W,
    dependency_order,
    recomputing_stages,
)


def validate(
    schedule: Schedule, ranks: Sequence[int], microbatches: int, backward: bool = True
) -> None:
    """Proves that `schedule` does all the work, once, on the right ranks and without deadlock.

    `ranks` gives the rank of each stage. Raises ValueError, naming the action at fault.
    """
    present: set[Action] = set()
    for rank, actions in enumerate(schedule):
        for action in actions:
            if fault := _why_misplaced(action, rank, ranks, microbatches):
                raise ValueError(f"Rank {rank} of the schedule has {action}, but {fault}.")
            if action in present:
                raise ValueError(f"The schedule has {action} twice: remove one.")
            present.add(action)
    _check_complete(present, len(ranks), microbatches, recomputing_stages(schedule), backward)
    dependency_order(schedule)


def _why_misplaced(
    action: Action, rank: int, ranks: Sequence[int], microbatches: int
) -> str | None:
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
    """Checks that each stage has exactly the actions that it needs for each micro-batch."""
    letters: dict[tuple[int, int], str] = {}  # Strings, since very many sets would be slow.
    for kind, stage, microbatch in present:
        letters[stage, microbatch] = letters.get((stage, microbatch), "") + kind
    checked = set()
    for stage in range(stages):
        for microbatch in range(microbatches):
            case = letters.get((stage, microbatch), ""), stage in recompute
            if case in checked:
                continue
            found = set(map(ActionKind, case[0]))
            needed = _needed_kinds(found, stage in recompute) if backward else {F}
            if missing := needed - found:
                action = Action(min(missing), stage, microbatch)
                raise ValueError(f"The schedule lacks {action}: add it.")
            if extra := found - needed:
                action = Action(min(extra), stage, microbatch)
                cause = "B already does its work" if backward else "there is no backward pass"
                raise ValueError(f"The schedule has {action}, but {cause}: remove it.")
            checked.add(case)


def _needed_kinds(found: set[ActionKind], recomputes: bool) -> set[ActionKind]:
    """The actions of a training step for one stage and micro-batch, given those that it has."""
    splits_backward = B not in found and (I in found or W in found)
    needed = {F, I, W} if splits_backward else {F, B}
    return needed | {R} if recomputes else needed
