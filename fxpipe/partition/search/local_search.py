"""Two ways to improve on a first guess: hill climbing, and branch and bound over all cuts."""

from __future__ import annotations

from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import combinations, islice, product
from math import comb

from fxpipe.partition.search.balance import balance_ranks
from fxpipe.partition.search.cuts import neighbouring_cuts
from fxpipe.partition.search.space import PlanCandidate, PlanEvaluation
from fxpipe.partition.search.trials import PROMISING, SearchTrials

_MOVES = 200  # of cuts, considered at each step of a climb
_FEW_UNITS = 4  # per stage; with no more, balancing ranks finds nothing that those moves do not
_BALANCING_EFFORT = 40  # per stage
_FEW_CUTS = 10_000  # ways to cut that are few enough to bound one by one


def hill_climb(trials: SearchTrials, current: PlanEvaluation, until: int) -> None:
    """Takes any change that helps, until none does or the effort spent reaches `until`."""
    space = trials.space
    neighbours = _neighbours(trials, current)
    while trials.spent < until and (candidate := next(neighbours, None)):
        trials.spent += len(candidate.ranks) // 2
        if candidate in trials.evaluations:
            continue
        (least,) = space.lower_bounds(candidate, [candidate.cuts])
        bound = (0, space.parameter_free_ranks(candidate), least / trials.worthwhile)
        if bound < current.score and (found := trials.fit(candidate)).score < current.score:
            current = found
            neighbours = _neighbours(trials, current)


def branch_and_bound(trials: SearchTrials, until: int) -> None:
    """If a chain is so short that it has few cuts, tries them by their lower bounds."""
    space = trials.space
    queue = _all_cuts(trials)
    while queue and trials.spent < until and queue[0][0] < trials.time_to_beat:
        _, candidate = heappop(queue)
        if space.parameter_free_ranks(candidate) > trials.best.parameter_free_ranks:
            continue
        if not space.may_fit(candidate):
            continue
        first = trials.evaluate(candidate)
        tight = trials.tight_ranks(first)
        if tight or first.within(PROMISING, trials.best):
            for schedule in space.schedules(candidate.microbatches, candidate.ranks):
                trials.evaluate(candidate._replace(schedule=schedule))
        if tight and space.may_recompute(candidate.schedule):
            for stage in range(max(candidate.recompute, default=-1) + 1, len(candidate.ranks)):
                branch = candidate._replace(recompute=candidate.recompute | {stage})
                heappush(queue, (space.lower_bounds(branch, [branch.cuts])[0], branch))


def _neighbours(trials: SearchTrials, current: PlanEvaluation) -> Iterator[PlanCandidate]:
    """The candidates that differ in one decision, those most likely to matter first."""
    candidate, space = current.candidate, trials.space
    for schedule in space.schedules(candidate.microbatches, candidate.ranks):
        yield candidate._replace(schedule=schedule, recompute=frozenset())
    if more := trials.recompute_more(current):
        yield more
    if space.may_recompute(candidate.schedule):
        tight = trials.tight_ranks(current)
        for stage, rank in enumerate(candidate.ranks):
            if stage in candidate.recompute or rank in tight:
                yield candidate._replace(recompute=candidate.recompute ^ {stage})
    for count in space.costs_by_count:
        if candidate.schedule in space.schedules(count, candidate.ranks):
            yield candidate._replace(microbatches=count)
    if trials.request.ranks is None:
        yield from _with_other_cuts(trials, current)


def _with_other_cuts(trials: SearchTrials, current: PlanEvaluation) -> Iterator[PlanCandidate]:
    candidate, request = current.candidate, trials.request
    count, ranks, cuts, *_ = candidate
    costs = trials.space.costs(count)
    if request.chooses_all_cuts and len(costs) > _FEW_UNITS * len(ranks):
        for head_start in (0.6, 1.0, 1.4):
            trials.spent += _BALANCING_EFFORT * len(ranks)
            yield candidate._replace(cuts=balance_ranks(costs, ranks, cuts, head_start / count))
    moves = list(islice(neighbouring_cuts(costs, cuts, request.cuts or ()), _MOVES))
    yield from (move for _, move in trials.contenders(current, candidate, moves))


def _all_cuts(trials: SearchTrials) -> list[tuple[float, PlanCandidate]]:
    """Every way to cut that might beat the best, as a heap by lower bound; none if too many."""
    space, request = trials.space, trials.request
    units = len(space.costs(trials.best.candidate.microbatches))
    placements = request.placements(units)
    ways = sum(comb(units - 1, len(ranks) - 1) for ranks in placements)
    if request.cuts or ways > _FEW_CUTS:
        return []
    contenders = []
    for count, ranks in product(space.costs_by_count, placements):
        if not trials.hopeless(count, len(ranks)):
            uncut = PlanCandidate(count, ranks, (), space.likely_schedule(count, ranks))
            every = list(combinations(range(1, units), len(ranks) - 1))
            contenders += trials.contenders(trials.best, uncut, every)
    return sorted(contenders)
