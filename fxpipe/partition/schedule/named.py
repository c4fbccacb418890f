"""The named schedules. To add one, write its function here under `@named_schedule`.

Nothing else lists them: `schedule="name"`, the automatic search, the command line and saved plans
all read `SCHEDULES`.

A schedule is a function of the stages' ranks and the number of micro-batches, and it must be valid
for any of them. The easy way to that is `_in_slot_order`: give every action a slot on an imaginary
clock, later than the slots of the actions that it waits for.

In the drawings, a row is a rank, a digit is a micro-batch, and lower case is a rank's second stage.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fxpipe._text import did_you_mean
from fxpipe.partition.schedule.actions import Action, ActionKind, B, F, I, Schedule, W
from fxpipe.partition.schedule.greedy import greedy_schedule
from fxpipe.partition.schedule.simulate import uniform_stages

ScheduleGenerator = Callable[[Sequence[int], int], Schedule]  # of each stage's rank, micro-batches
StagePlacement = Callable[[int, int], tuple[int, ...]]  # of the numbers of stages and of ranks
SlotOf = Callable[[int, int], float]  # of a stage and a micro-batch


def looped(stages: int, ranks: int) -> tuple[int, ...]:
    """The placement 0 1 2 0 1 2."""
    return tuple(stage % ranks for stage in range(stages))


def v_shaped(stages: int, ranks: int) -> tuple[int, ...]:
    """The placement 0 1 2 2 1 0, which puts a model's two ends, and what they tie, on one rank."""
    return tuple(min(hop, 2 * ranks - 1 - hop) for hop in looped(stages, 2 * ranks))


ANY_STAGES_PER_RANK = (1, 2, 3, 4)
ANY_PLACEMENT = (v_shaped, looped)


@dataclass(frozen=True)
class NamedSchedule:
    """A schedule's function, which calling this runs, with what the planner must know about it."""

    generate: ScheduleGenerator
    aliases: tuple[str, ...]
    stages_per_rank: tuple[int, ...]
    placements: tuple[StagePlacement, ...]
    backward: bool

    def __call__(self, ranks: Sequence[int], microbatches: int) -> Schedule:
        return self.generate(ranks, microbatches)


# Simplest first: of two schedules that are about as fast, the search takes the earlier.
SCHEDULES: dict[str, NamedSchedule] = {}


def named_schedule(
    name: str,
    *,
    aliases: tuple[str, ...] = (),
    stages_per_rank: tuple[int, ...] = (1,),
    placements: tuple[StagePlacement, ...] = ANY_PLACEMENT,
    backward: bool = True,
) -> Callable[[ScheduleGenerator], ScheduleGenerator]:
    """Registers a function as the schedule `name`.

    When a user names it, the planner chooses from `stages_per_rank` (in rising order) and from
    `placements`. The automatic search tries it with one stage per rank if `stages_per_rank` has 1,
    and with several if it has a larger number. Without `backward`, it has only forward passes.
    """

    def register(generate: ScheduleGenerator) -> ScheduleGenerator:
        for spelling in (name, *aliases):
            if _normalized(spelling) in (*_spellings(), "custom"):
                raise ValueError(f"The schedule name {spelling!r} is taken. Choose another.")
        SCHEDULES[name] = NamedSchedule(generate, aliases, stages_per_rank, placements, backward)
        return generate

    return register


def schedule_names() -> list[str]:
    """What `schedule=` accepts. "auto" and "searched" depend on the costs, so have no function."""
    return ["auto", *SCHEDULES, "searched"]


def canonical_name(name: str) -> str:
    """The one of `schedule_names` that a user means, whatever its case and punctuation."""
    spellings, typed = _spellings(), _normalized(name)
    if typed in spellings:
        return spellings[typed]
    hint = did_you_mean(typed, spellings, cutoff=0.4, show=lambda near: repr(spellings[near]))
    names = ", ".join(schedule_names())
    raise ValueError(f"Unknown schedule {name!r}.{hint} The schedules are {names}.")


def _spellings() -> dict[str, str]:
    """The canonical name for each normalized name and alias."""
    spellings = {_normalized(name): name for name in schedule_names()}
    for name, schedule in SCHEDULES.items():
        spellings |= {_normalized(alias): name for alias in schedule.aliases}
    return spellings


def _normalized(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _in_slot_order(
    ranks: Sequence[int], microbatches: int, slots: Mapping[ActionKind, SlotOf]
) -> Schedule:
    """The schedule in which each rank runs its actions by their slots, `slots[kind](stage, m)`.

    If every slot is later than those of the action's dependencies, this cannot deadlock.
    """
    timed: list[list[tuple[float, Action]]] = [[] for _ in range(max(ranks) + 1)]
    for kind, slot in slots.items():
        for stage, rank in enumerate(ranks):
            timed[rank] += [(slot(stage, m), Action(kind, stage, m)) for m in range(microbatches)]
    return tuple(tuple(action for _, action in sorted(actions)) for actions in timed)


def _forward_slots(ranks: Sequence[int], microbatches: int) -> SlotOf:
    """Slots in which a round of micro-batches passes one stage of every rank before the next.

    A round needs one micro-batch per rank to keep them busy. Those left over are shared out among
    the rounds, which is why the ranks need not divide the micro-batches.
    """
    width = len(set(ranks))
    stages_per_rank = -(-len(ranks) // width)
    rounds = max(1, microbatches // width)
    first: list[int] = []  # each micro-batch's slot at stage 0
    stride: list[int] = []  # its slots from one of a rank's stages to the next
    for index in range(rounds):
        size = microbatches // rounds + (1 if index < microbatches % rounds else 0)
        start = stages_per_rank * len(first)
        first += range(start, start + size)
        stride += [max(size, width)] * size
    return lambda s, m: first[m] + s // width * stride[m] + s % width


@named_schedule("forward", stages_per_rank=ANY_STAGES_PER_RANK, backward=False)
def forward(ranks: Sequence[int], microbatches: int) -> Schedule:
    """Inference.

    F0 F1 F2 F3
    .. F0 F1 F2 F3
    """
    return _in_slot_order(ranks, microbatches, {F: _forward_slots(ranks, microbatches)})


@named_schedule("1f1b")
def one_f_one_b(ranks: Sequence[int], microbatches: int) -> Schedule:
    """As fast as GPipe, but of S stages, stage s holds only S - s micro-batches.

    F0 F1 .. B0 F2 B1 F3 B2 .. B3
    .. F0 B0 F1 B1 F2 B2 F3 B3
    """
    last_hop = 2 * len(ranks) - 1
    slots = {F: lambda s, m: 2 * m + s, B: lambda s, m: 2 * m + last_hop - s}
    return _in_slot_order(ranks, microbatches, slots)


@named_schedule(
    "interleaved",
    aliases=("vpp", "interleaved-1f1b"),
    stages_per_rank=(2, 3, 4),
    placements=(looped,),
)
def interleaved(ranks: Sequence[int], microbatches: int) -> Schedule:
    """1F1B with several (virtual) stages per rank, which fill and drain the pipeline sooner.

    F0 F1 f0 f1 F2 b0 F3 b1 f2 B0 f3 B1 .. b2 .. b3 B2 B3
    .. F0 F1 f0 b0 f1 b1 F2 B0 F3 B1 f2 b2 f3 b3 B2 B3
    """
    if microbatches <= len(set(ranks)):
        return fthenb(ranks, microbatches)
    slot = _forward_slots(ranks, microbatches)
    last = len(ranks) - 1
    turn = slot(last, 0) + 0.5  # The first round is the longest, so no later one needs more.
    return _in_slot_order(ranks, microbatches, {F: slot, B: lambda s, m: turn + slot(last - s, m)})


@named_schedule("fthenb", aliases=("gpipe",))
def fthenb(ranks: Sequence[int], microbatches: int) -> Schedule:
    """GPipe: all forward passes and then all backward passes, so every micro-batch is live at once.

    F0 F1 F2 F3 .. .. B0 B1 B2 B3
    .. F0 F1 F2 F3 B0 B1 B2 B3
    """
    slot = _forward_slots(ranks, microbatches)
    last = len(ranks) - 1
    turn = 1 + slot(last, microbatches - 1)
    return _in_slot_order(ranks, microbatches, {F: slot, B: lambda s, m: turn + slot(last - s, m)})


@named_schedule("zb-h1")
def zb_h1(ranks: Sequence[int], microbatches: int) -> Schedule:
    """Zero bubble: 1F1B in which stage s defers s weight gradients, which then fill the drain.

    F0 F1 .. I0 W0 F2 I1 W1 F3 I2 W2 I3 W3
    .. F0 I0 F1 I1 W0 F2 I2 W1 F3 I3 W2 W3
    """
    last_hop = 2 * len(ranks) - 1
    slots = {
        F: lambda s, m: 2 * m + s,
        I: lambda s, m: 2 * m + last_hop - s,
        W: lambda s, m: 2 * (m + s) + last_hop - s + 0.5,
    }
    return _in_slot_order(ranks, microbatches, slots)


@named_schedule("zb-v", stages_per_rank=(2,), placements=(v_shaped,))
def zb_v(ranks: Sequence[int], microbatches: int) -> Schedule:
    """The greedy schedule for equal stages, within the memory of 1F1B's first rank.

    On a V, whose first rank also holds the last stage, no rank waits once it has started.

    F0 F1 F2 f0 i0 w0 f1 i1 I0 w1 F3 W0 f2 i2 I1 w2 W1 f3 i3 I2 w3 I3 W2 W3
    .. F0 f0 F1 f1 i0 I0 w0 F2 W0 f2 i1 I1 w1 F3 W1 f3 i2 I2 i3 I3 w2 W2 w3 W3
    """
    limits = [len(ranks)] * (max(ranks) + 1)
    return greedy_schedule(uniform_stages(ranks), microbatches, 1.0, limits).schedule
