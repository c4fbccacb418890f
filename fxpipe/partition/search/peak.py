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
_MOST_PLACEMENTS = 6  # to search again, each with its micro-batch count


class _Found(NamedTuple):
    """A plan that fits the real limits."""

    space: SearchSpace  # whose limits shape a searched schedule
    evaluation: PlanEvaluation
    fill: float  # the fullest rank's peak, as a share of its real limit

    @property
    def seconds(self) -> float:
        return self.evaluation.seconds


def smallest_peak(
    first: SearchTrials, search_again: Callable[[SearchTrials, Sequence[PlanCandidate]], None]
) -> tuple[SearchSpace, PlanEvaluation]:
    """The plan with the smallest peak within 1% of the fastest, and the space that it was found in.

    `first` has searched under the real limits, and found a plan that fits.
    """
    small_peak = first.request.small_peak
    found = list(_fitting(first, first))
    failed = small_peak  # the highest limit that is not worth another search
    for step in _STEPS:
        limit = 1.0
        while (limit := step * min(limit, _smallest(found).fill)) > failed:
            trials = SearchTrials(first.space.with_reserve(1 - limit), _SLACK * _fastest(found))
            search_again(trials, _hints(found))
            found += _fitting(trials, first)
            if trials.best.time_to_beat > _NEAR_MISS * trials.deadline:
                failed = limit
    deadline = max(_SLACK, first.worthwhile) * _fastest(found)
    most = _SAME_PEAK * max(_smallest(found).fill, small_peak)
    close = (one for one in found if one.seconds <= deadline and one.fill <= most)
    chosen = min(close, key=lambda one: first.complexity(one.evaluation))
    return chosen.space, chosen.evaluation


def _fitting(trials: SearchTrials, first: SearchTrials) -> Iterator[_Found]:
    """The plans that fit the real limits, whether or not they fit those of `trials`."""
    for evaluation in trials.evaluations.values():
        fill = max(map(truediv, evaluation.peak_bytes, first.request.limits))
        if fill <= 1 and evaluation.parameter_free_ranks <= first.best.parameter_free_ranks:
            yield _Found(trials.space, evaluation, fill)


def _hints(found: Sequence[_Found]) -> list[PlanCandidate]:
    """The smallest plan, the fastest of each promising placement, and the fastest of each search.

    The placement that is best with less memory is often not the one that is best now.
    """
    cutoff = PROMISING * _fastest(found)
    by_placement: dict[tuple[int, tuple[int, ...]], PlanCandidate] = {}
    by_search: dict[SearchSpace, PlanCandidate] = {}
    for one in sorted(found, key=lambda one: one.seconds):
        if one.seconds <= cutoff:
            candidate = one.evaluation.candidate
            by_placement.setdefault((candidate.microbatches, candidate.ranks), candidate)
            by_search.setdefault(one.space, candidate)
    placements = list(by_placement.values())[:_MOST_PLACEMENTS]
    return [_smallest(found).evaluation.candidate, *placements, *by_search.values()]


def _fastest(found: Sequence[_Found]) -> float:
    return min(one.seconds for one in found)


def _smallest(found: Sequence[_Found]) -> _Found:
    """The plan with the smallest peak, of those that are fast enough."""
    deadline = _SLACK * _fastest(found)
    return min((one for one in found if one.seconds <= deadline), key=lambda one: one.fill)
