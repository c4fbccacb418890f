"""Finds the peer's best schedule, micro-batch count and cuts.

There are too many settings to time them all. Each layer is timed at each count, every setting is
simulated from those times, and the most promising are then run on the peer itself.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from itertools import combinations
from typing import Any

import numpy as np
import torch

from benchmarks.suite.sides import RANKS, SCHEDULES, Setting, peer
from benchmarks.suite.team import SideFailed, Team, apart
from benchmarks.suite.workload import Workload, shared_weights
from fxpipe.partition.schedule.named import SCHEDULES as GENERATORS
from fxpipe.partition.schedule.simulate import StageCost, simulate

_COUNTS = (2, 4, 8)
_SIMULATED = 50  # of the cuts, those that load the ranks most evenly
_PROMISING = 1.15  # times the best simulated step
_REDUCTION = 1e9  # bytes per second of an all-reduce over gloo, roughly

Costs = dict[int, np.ndarray]  # by micro-batch count: [layer, (forward, backward)] seconds


def profile(work: Workload) -> dict[str, Any]:
    """Each layer's processor seconds, for one micro-batch at each count."""
    counts = [count for count in _COUNTS if work.rows % count == 0]
    return {"layers": apart(lambda: {n: _layer_seconds(work, n).round(5).tolist() for n in counts})}


def tune(
    work: Workload, profile: Mapping[str, Any], trials: int, compile: bool = False
) -> dict[str, Any]:
    """The best even split and the best of any cuts; and both again, for 1F1B alone."""
    costs = {int(count): np.array(seconds) for count, seconds in profile["layers"].items()}
    training = work.model.training
    whole = training and not compile  # only then can the peer split its backward pass
    names = [name for name, schedule in SCHEDULES.items() if whole or not schedule.splits_backward]
    names = names if training else ["GPipe", "interleaved"]  # the two ways to place stages
    timed: dict[str, float | None] = {}

    def seconds(setting: Setting) -> float:
        if str(setting) not in timed:
            timed[str(setting)] = _trial(work, setting)
        return timed[str(setting)] or math.inf

    def fastest(settings: list[Setting]) -> Setting:
        return min(settings, key=seconds) if len(set(settings)) > 1 else settings[0]

    even = fastest(_shortlist(work, costs, names, even=True)[:trials])
    if work.mixes_rows and training:  # every side then needs the same count
        costs = {even.microbatches: costs[even.microbatches]}
    tuned = fastest(_shortlist(work, costs, names, even=False)[:trials])
    [lean] = _shortlist(work, costs, ["1F1B"], even=True)
    [halves] = _shortlist(work, costs, ["1F1B"], even=False)
    found = {"even": even, "tuned": tuned, "1F1B": lean, "halves": halves}
    return {"settings": {name: asdict(setting) for name, setting in found.items()}, "timed": timed}


def _trial(work: Workload, setting: Setting) -> float | None:
    """The second step's time, or None if the peer fails. Compiling for each would take minutes."""
    try:
        with Team(peer(work, setting)) as team:
            team.step()
    except SideFailed:
        return None
    return team.seconds[0]


def _shortlist(work: Workload, costs: Costs, names: Iterable[str], even: bool) -> list[Setting]:
    """Each schedule's best setting on paper, best first."""
    best = []
    for name in names:
        ranks = SCHEDULES[name].ranks(RANKS)
        settings = [
            Setting(name, count, cuts)
            for count, seconds in costs.items()
            if name != "DualPipeV" or count >= len(ranks)
            for cuts in ([work.even_cuts(len(ranks))] if even else _level_cuts(seconds, ranks))
        ]
        found = [(_simulated(work, costs[s.microbatches], s), s) for s in settings]
        best += sorted(found, key=lambda pair: pair[0])[:1]
    best.sort(key=lambda pair: pair[0])
    first, *rest = (setting for seconds, setting in best if seconds <= _PROMISING * best[0][0])
    # Splitting the backward pass has a price that is not simulated, so the other kind comes second.
    splits = SCHEDULES[first.schedule].splits_backward
    other = [setting for setting in rest if SCHEDULES[setting.schedule].splits_backward != splits]
    return list(dict.fromkeys([first, *other[:1], *rest]))


def _level_cuts(seconds: np.ndarray, ranks: Sequence[int]) -> list[tuple[int, ...]]:
    layers = seconds.sum(axis=1)

    def busiest(cuts: tuple[int, ...]) -> float:
        stages = np.add.reduceat(layers, (0, *cuts))
        return np.bincount(ranks, stages).max() + stages.max() / 10  # a long stage fills slowly

    return sorted(combinations(range(1, len(layers)), len(ranks) - 1), key=busiest)[:_SIMULATED]


def _simulated(work: Workload, seconds: np.ndarray, setting: Setting) -> float:
    schedule, training = SCHEDULES[setting.schedule], work.model.training
    ranks, passes = schedule.ranks(RANKS), np.add.reduceat(seconds, (0, *setting.cuts))
    stages = [StageCost(rank, f, b / 2, b / 2) for rank, (f, b) in zip(ranks, passes, strict=True)]
    actions = GENERATORS[schedule.like if training else "forward"](ranks, setting.microbatches)
    tied = sum(weight.nbytes for weight in shared_weights(work.stages(setting.cuts), ranks))
    return simulate(stages, actions).step_seconds + training * tied / _REDUCTION


def _layer_seconds(work: Workload, count: int) -> np.ndarray:
    rows, seconds = work.rows // count, np.zeros((len(work.layers), 2))
    for _ in range(2):  # the first pass warms up, and leaves gradients for the second to add to
        state = [tensor[:rows] for tensor in work.state]
        for index, layer in enumerate(work.layers):
            start = time.process_time()
            outputs = layer.function(*state)
            if work.model.training and layer is work.layers[-1]:
                outputs = (work.share(*outputs, work.target[:rows]),)
            middle = time.process_time()
            roots = [tensor for tensor in outputs if tensor.requires_grad]
            torch.autograd.backward(roots, [torch.ones_like(root) for root in roots])
            seconds[index] = middle - start, (time.process_time() - middle) * bool(roots)
            state = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in outputs]
    return seconds
