"""The named schedules, each a function of the stages' ranks and the number of micro-batches.

Most give every action a slot on an imaginary clock, later than the slots of its inputs, and each
rank runs its actions in slot order. That cannot deadlock, whatever the placement or the count.
In the drawings, a row is a rank, a digit is a micro-batch, and lower case is a rank's second stage.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Mapping, Sequence

from fxpipe.partition.schedule.actions import Action, ActionKind, B, F, I, Schedule, W
from fxpipe.partition.schedule.greedy import greedy_schedule
from fxpipe.partition.schedule.simulate import uniform_stages

Generator = Callable[[Sequence[int], int], Schedule]


def forward(ranks: Sequence[int], microbatches: int) -> Schedule:
    # F0 F1 F2 F3
    # .. F0 F1 F2 F3
    return _in_slot_order(ranks, microbatches, {F: _rounds(ranks, microbatches)})


def fthenb(ranks: Sequence[int], microbatches: int) -> Schedule:
    # F0 F1 F2 F3 .. .. B0 B1 B2 B3      GPipe. Every micro-batch is live at once.
    # .. F0 F1 F2 F3 B0 B1 B2 B3
    slot, last = _rounds(ranks, microbatches), len(ranks) - 1
    turn = 1 + slot(last, microbatches - 1)
    return _in_slot_order(ranks, microbatches, {F: slot, B: lambda s, m: turn + slot(last - s, m)})


def one_f_one_b(ranks: Sequence[int], microbatches: int) -> Schedule:
    # F0 F1 .. B0 F2 B1 F3 B2 .. B3      As fast as FThenB, but of S stages,
    # .. F0 B0 F1 B1 F2 B2 F3 B3         stage s holds only S - s micro-batches.
    last_hop = 2 * len(ranks) - 1
    slots = {F: lambda s, m: 2 * m + s, B: lambda s, m: 2 * m + last_hop - s}
    return _in_slot_order(ranks, microbatches, slots)


def interleaved(ranks: Sequence[int], microbatches: int) -> Schedule:
    # F0 F1 f0 f1 F2 b0 F3 b1 f2 B0 f3 B1 .. b2 .. b3 B2 B3      Smaller stages fill and drain
    # .. F0 F1 f0 b0 f1 b1 F2 B0 F3 B1 f2 b2 f3 b3 B2 B3         the pipeline sooner.
    if microbatches <= len(set(ranks)):
        return fthenb(ranks, microbatches)
    slot, last = _rounds(ranks, microbatches), len(ranks) - 1
    turn = slot(last, 0) + 0.5  # The first round is the longest, so no later one needs more.
    return _in_slot_order(ranks, microbatches, {F: slot, B: lambda s, m: turn + slot(last - s, m)})


def zb_h1(ranks: Sequence[int], microbatches: int) -> Schedule:
    # F0 F1 .. I0 W0 F2 I1 W1 F3 I2 W2 I3 W3      1F1B in which stage s puts off s weight
    # .. F0 I0 F1 I1 W0 F2 I2 W1 F3 I3 W2 W3      gradients, which then fill the drain.
    last_hop = 2 * len(ranks) - 1
    slots = {
        F: lambda s, m: 2 * m + s,
        I: lambda s, m: 2 * m + last_hop - s,
        W: lambda s, m: 2 * (m + s) + last_hop - s + 0.5,
    }
    return _in_slot_order(ranks, microbatches, slots)


def zb_v(ranks: Sequence[int], microbatches: int) -> Schedule:
    # F0 F1 F2 f0 i0 w0 f1 i1 I0 w1 F3 W0 f2 i2 I1 w2 W1 f3 i3 I2 w3 I3 W2 W3
    # .. F0 f0 F1 f1 i0 I0 w0 F2 W0 f2 i1 I1 w1 F3 W1 f3 i2 I2 i3 I3 w2 W2 w3 W3
    # The greedy order for equal stages, within the memory of 1F1B's first rank. On a V, whose
    # first rank also holds the last stage, no rank waits once it has started.
    limits = [len(ranks)] * (max(ranks) + 1)
    return greedy_schedule(uniform_stages(ranks), microbatches, 1.0, limits).schedule


SCHEDULES: Mapping[str, Generator] = {
    "forward": forward,
    "fthenb": fthenb,
    "1f1b": one_f_one_b,
    "interleaved": interleaved,
    "zb-h1": zb_h1,
    "zb-v": zb_v,
}
NAMES = ("auto", *SCHEDULES, "searched")  # The two without a generator depend on the costs.
_SPELLINGS = {name.replace("-", ""): name for name in NAMES} | {
    "gpipe": "fthenb",
    "vpp": "interleaved",
    "interleaved1f1b": "interleaved",
}


def canonical_name(name: str) -> str:
    """The name in NAMES that a user means, whatever its case and punctuation."""
    plain = re.sub(r"[\W_]", "", name.lower())
    if plain in _SPELLINGS:
        return _SPELLINGS[plain]
    nearest = difflib.get_close_matches(plain, _SPELLINGS, n=1, cutoff=0.4)
    hint = f" Did you mean {_SPELLINGS[nearest[0]]!r}?" if nearest else ""
    raise ValueError(f"Unknown schedule {name!r}.{hint} The schedules are {', '.join(NAMES)}.")


def looped(stages: int, ranks: int) -> tuple[int, ...]:
    """The placement 0 1 2 0 1 2."""
    return tuple(stage % ranks for stage in range(stages))


def v_shaped(stages: int, ranks: int) -> tuple[int, ...]:
    """The placement 0 1 2 2 1 0, which puts a model's two ends, and what they tie, on one rank."""
    return tuple(min(hop, 2 * ranks - 1 - hop) for hop in looped(stages, 2 * ranks))


def _rounds(ranks: Sequence[int], microbatches: int) -> Callable[[int, int], float]:
    """Forward slots in which a round of micro-batches passes one lap of the ranks at a time.

    A round needs one micro-batch per rank to keep them busy. Those left over are shared out among
    the rounds, which is why the ranks need not divide the micro-batches.
    """
    width = len(set(ranks))
    laps, rounds = -(-len(ranks) // width), max(1, microbatches // width)
    first: list[int] = []
    stride: list[int] = []
    for index in range(rounds):
        size = microbatches // rounds + (index < microbatches % rounds)
        start = laps * len(first)
        first += range(start, start + size)
        stride += [max(size, width)] * size
    return lambda s, m: first[m] + s // width * stride[m] + s % width


def _in_slot_order(
    ranks: Sequence[int], microbatches: int, slots: Mapping[ActionKind, Callable[[int, int], float]]
) -> Schedule:
    timed: list[list[tuple[float, Action]]] = [[] for _ in range(max(ranks) + 1)]
    for kind, slot in slots.items():
        for stage, rank in enumerate(ranks):
            timed[rank] += [(slot(stage, m), Action(kind, stage, m)) for m in range(microbatches)]
    return tuple(tuple(action for _, action in sorted(actions)) for actions in timed)
