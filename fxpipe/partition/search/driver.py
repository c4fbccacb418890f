"""The joint search over cuts, placement, micro-batches, schedule and recomputation.

Only a simulation tells a plan's time, and simulations are what the search spends. It seeds each
placement with cuts from the dynamic programmes, walking from a likely micro-batch count for as long
as that pays, and then improves the best seeds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import groupby
from math import inf
from operator import le

from fxpipe.partition.plan import Plan
from fxpipe.partition.search.balance import balance_ranks
from fxpipe.partition.search.cuts import best_cuts
from fxpipe.partition.search.local_search import climb, sweep
from fxpipe.partition.search.peak import smallest_peak
from fxpipe.partition.search.request import SearchRequest
from fxpipe.partition.search.result import DoesNotFit, does_not_fit, even_split, write_plan
from fxpipe.partition.search.space import PlanCandidate, PlanEvaluation, SearchSpace
from fxpipe.partition.search.trials import PROMISING, SearchTrials, effort, score

__all__ = ["SearchRequest", "even_split", "search"]

_STARVED = 0.1  # an idle share that suggests a schedule is short of memory
_REACH = 1.025  # times a deadline; improving seldom brings a slower seed within it
_LEAST_HEADROOM = 0.04  # of the available memory, where nothing fits with the usual share

# Effort, in simulated actions.
_BUDGET = 12_000  # for a short sweep; climbing gets half of it, or enough for _LEAST_TRIALS
_CHEAP = 500  # for one simulation
_LEAST_TRIALS = 12
_REVISIT_TRIALS = 80  # the most for climbing under each of the lower limits
_AMPLE = 150_000  # the most for seeding widely, for climbing, and for a sweep


def search(request: SearchRequest) -> Plan:
    """A plan that fits in memory and honours the request's pins.

    Within a `memory_limit` it is the fastest found. Without one, it has the smallest peak of those
    within 1% of the fastest.
    """
    request = replace(request, chain=cache(request.chain))
    trials = _explore(request)
    if trials.best.overflow:
        if not request.advises:
            raise DoesNotFit
        trials = _with_less_headroom(trials)
    if trials.best.overflow:
        raise does_not_fit(trials.space, trials.simplest(), _limit_that_fits(trials))
    if request.memory_limit is None:
        space, outcome = smallest_peak(trials, _revisit)
    else:
        space, outcome = trials.space, trials.simplest()
    return write_plan(trials.space, outcome, space.timeline(outcome.choice))


def _with_less_headroom(failed: SearchTrials) -> SearchTrials:
    """A near miss of the default limit gets a second search, since it may well run."""
    request = replace(failed.space.request, headroom=_LEAST_HEADROOM)
    if all(map(le, failed.best.peak_bytes, request.limits)):
        second = _explore(request)
        if not second.best.overflow:
            return second
    return failed


def _limit_that_fits(trials: SearchTrials) -> int:
    """A limit steers the search, so each is tried before it is recommended."""
    while True:
        enough = int(max(trials.simplest().peak_bytes) * 1.01)
        trials = _explore(replace(trials.space.request, memory_limit=enough))
        if not trials.best.overflow:
            return enough


def _explore(request: SearchRequest) -> SearchTrials:
    trials = SearchTrials(SearchSpace(request))
    _improve(trials, sorted(_seeds(trials), key=score))
    return trials


def _revisit(trials: SearchTrials, hints: Sequence[PlanCandidate]) -> None:
    """Searches again, given plans that were good with more memory.

    Less memory makes no layout faster. So unless simulations are cheap, this seeds only the hints'
    layouts, and the same placements with smaller micro-batches.
    """
    if effort(hints[0]) <= _CHEAP:
        seeds = [*_seeds(trials), *map(trials.fit, hints)]
        _improve(trials, sorted(seeds, key=score), _REVISIT_TRIALS)
        return
    counts, seeds = trials.space.request.counts(), list(map(trials.fit, hints))
    for count, ranks in dict.fromkeys((hint.microbatches, hint.ranks) for hint in hints):
        for nearby in counts[counts.index(count) :][:2]:
            if not trials.hopeless(nearby, len(ranks)):
                seeds.append(min(_guesses(trials, nearby, ranks), key=score))
    if trials.best.seconds <= _REACH * trials.deadline:
        _improve(trials, sorted(seeds, key=score), _REVISIT_TRIALS)


def _improve(
    trials: SearchTrials, seeds: Sequence[PlanEvaluation], most_trials: float = inf
) -> None:
    # Look for longer where memory binds, since a small change can then make a large difference,
    # and where the times are exact enough for small differences to count.
    binds, exact = trials.tight_ranks(seeds[0]), trials.worthwhile < PROMISING
    budget = _AMPLE if (binds or exact) and trials.space.request.ranks is None else _BUDGET
    each = effort(seeds[0].choice)
    climbing = min(max(budget // 2, _LEAST_TRIALS * each), most_trials * each, _AMPLE)
    until = trials.spent + int(climbing)
    for seed in seeds:
        climb(trials, seed, until)
    # The last few per cent take most of a sweep's effort, so it stops short if they do not count.
    sweep(trials, trials.spent + (_AMPLE if exact else budget))


def _seeds(trials: SearchTrials) -> Iterator[PlanEvaluation]:
    """Go up the micro-batch counts while that gains something, and down while it loses little."""
    counts = trials.space.request.counts()
    first = counts.index(trials.space.request.representative_counts()[0])
    up, down = 1 / trials.worthwhile, max(PROMISING, trials.worthwhile)
    for walk, margin in ((counts[first:], up), (counts[:first][::-1], down)):
        for count in walk:
            before = trials.best
            yield from (found := list(_seeds_for(trials, count)))
            if not any(seed.within(margin, before) for seed in found):
                break


def _seeds_for(trials: SearchTrials, count: int) -> Iterator[PlanEvaluation]:
    """The best first guess for each placement, with more stages for as long as they help."""
    placements = trials.space.request.placements(len(trials.space.prices(count)))
    for index, (stages, group) in enumerate(groupby(placements, len)):
        if trials.hopeless(count, stages):
            return
        found = []
        for ranks in group:
            if trials.spent < _AMPLE or ranks in (*placements[:2], trials.best.choice.ranks):
                found.append(min(_guesses(trials, count, ranks), key=score))
        yield from found
        if index and not any(seed.within(trials.worthwhile, trials.best) for seed in found):
            return


def _guesses(trials: SearchTrials, count: int, ranks: tuple[int, ...]) -> Iterator[PlanEvaluation]:
    space, request = trials.space, trials.space.request
    prices, pinned = space.prices(count), tuple(request.cuts or ())
    order = space.likely_order(count, ranks)

    def cut(in_flight: list[int], spread: bool = False) -> tuple[int, ...]:
        if len(pinned) + 1 == len(ranks):
            return pinned
        recompute = request.recompute if request.backward else False
        return best_cuts(prices, ranks, request.limits, in_flight, recompute, pinned, spread)

    level = request.free_layout and len(ranks) > len(request.cluster)
    for spread in (False, True):
        cuts = cut(space.in_flight(count, ranks, order), spread)
        levelled = balance_ranks(prices, ranks, cuts, 1 / count) if level else cuts
        yield (first := trials.fit(choice := PlanCandidate(count, ranks, levelled, order)))
        if not (level and first.bare):  # as when slices of a head fill a rank
            break
    tight = trials.tight_ranks(first)
    if tight and (first.overflow or first.bubble > _STARVED):
        # A searched schedule fits by holding micro-batches back; a fixed one has to recompute.
        yield trials.fit(choice._replace(order=space.orders(count, ranks)[0]))
    if first.overflow or first.bare or (tight and trials.spent < _AMPLE):
        yield trials.fit(choice._replace(cuts=cuts))  # Levelling looks only at time.
        yield trials.fit(choice._replace(cuts=cut([1] * len(ranks))))
