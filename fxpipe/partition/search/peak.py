"""Trades the last 1% of a step's time for memory.

The fastest schedule fills whatever memory there is, often to gain next to nothing. So the search is
repeated under lower limits, to find the lowest that still has a plan within 1% of the fastest.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from operator import truediv
from typing import NamedTuple

from fxpipe.partition.search.space import PlanCandidate, PlanEvaluation, SearchSpace
from fxpipe.partition.search.trials import PROMISING, SearchTrials

_SLACK = 1.01  # times the fastest step
_SAME_PEAK = 1.02  # Between peaks this close, the simpler plan wins.
# Each limit to try is one of these shares of the smallest peak so far, until that share fails.
_STEPS = (0.8, 0.9, 0.96)
_NEAR_MISS = 1.008  # Searches differ by this much by chance, so a lower limit may yet succeed.
_LAYOUTS = 6  # the most to search again


class _Found(NamedTuple):
    space: SearchSpace  # whose limits shape a searched schedule
    outcome: PlanEvaluation
    fill: float  # the fullest rank's peak, as a share of its real limit


def smallest_peak(
    first: SearchTrials, revisit: Callable[[SearchTrials, Sequence[PlanCandidate]], None]
) -> tuple[SearchSpace, PlanEvaluation]:
    """`first` has searched under the real limits, and found a plan that fits."""
    request = first.space.request
    found = list(_usable(first, first))
    failed = request.small_peak  # the highest limit that is not worth another search
    for step in _STEPS:
        limit = 1.0
        while (limit := step * min(limit, _leanest(found).fill)) > failed:
            trials = SearchTrials(first.space.sparing(1 - limit), _SLACK * _fastest(found))
            revisit(trials, _hints(found))
            found += _usable(trials, first)
            if trials.best.time_to_beat > _NEAR_MISS * trials.deadline:
                failed = limit
    deadline = max(_SLACK, first.worthwhile) * _fastest(found)
    most = _SAME_PEAK * max(_leanest(found).fill, request.small_peak)
    close = (one for one in found if one.outcome.seconds <= deadline and one.fill <= most)
    space, outcome, _ = min(close, key=lambda one: first.complexity(one.outcome))
    return space, outcome


def _usable(trials: SearchTrials, first: SearchTrials) -> Iterator[_Found]:
    """The plans that fit the real limits, whether or not they fit those of `trials`."""
    for outcome in trials.outcomes.values():
        fill = max(map(truediv, outcome.peak_bytes, first.space.request.limits))
        if fill <= 1 and outcome.bare <= first.best.bare:
            yield _Found(trials.space, outcome, fill)


def _hints(found: Sequence[_Found]) -> list[PlanCandidate]:
    """The leanest plan, the fastest of each promising layout, and the fastest of each search.

    The layout that is best with less memory is often not the one that is best now.
    """
    cutoff = PROMISING * _fastest(found)
    by_layout: dict[tuple[int, tuple[int, ...]], PlanCandidate] = {}
    by_search: dict[SearchSpace, PlanCandidate] = {}
    for space, outcome, _ in sorted(found, key=lambda one: one.outcome.seconds):
        if outcome.seconds <= cutoff:
            choice = outcome.choice
            by_layout.setdefault((choice.microbatches, choice.ranks), choice)
            by_search.setdefault(space, choice)
    layouts = list(by_layout.values())[:_LAYOUTS]
    return [_leanest(found).outcome.choice, *layouts, *by_search.values()]


def _fastest(found: Sequence[_Found]) -> float:
    return min(one.outcome.seconds for one in found)


def _leanest(found: Sequence[_Found]) -> _Found:
    deadline = _SLACK * _fastest(found)
    return min((one for one in found if one.outcome.seconds <= deadline), key=lambda one: one.fill)
