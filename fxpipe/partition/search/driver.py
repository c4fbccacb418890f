"""The joint search over cuts, placement, micro-batches, schedule and recomputation.

Only a simulation tells a plan's time, so the search has a budget of simulated actions. It makes
initial guesses for each placement with the dynamic programmes of `cuts` and `balance`, going up and
down from a likely micro-batch count for as long as that pays. `local_search` improves the best
guesses, and `peak` then trades a little time for memory.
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
from fxpipe.partition.search.local_search import branch_and_bound, hill_climb
from fxpipe.partition.search.peak import smallest_peak
from fxpipe.partition.search.request import SearchRequest
from fxpipe.partition.search.result import DoesNotFit, does_not_fit, write_plan
from fxpipe.partition.search.space import PlanCandidate, PlanEvaluation, SearchSpace
from fxpipe.partition.search.trials import PROMISING, SearchTrials, effort, score

_STARVED = 0.1  # an idle share that suggests a schedule is short of memory
_REACH = 1.025  # times a deadline; improving seldom brings a slower guess within it
_LEAST_HEADROOM = 0.04  # of the available memory, where nothing fits with the usual share

# Effort, in simulated actions.
_BUDGET = 12_000  # for branch and bound; climbing gets half of it, or enough for _LEAST_TRIALS
_LARGE_BUDGET = 150_000  # the most for each of guessing, climbing, and branch and bound
_CHEAP = 500  # for one simulation
_LEAST_TRIALS = 12
_REPEAT_TRIALS = 80  # the most for climbing under each of the lower limits


def search(request: SearchRequest) -> Plan:
    """A plan that fits in memory and keeps the request's constraints, or else `DoesNotFit`.

    Within a `memory_limit` it is the fastest found. Without one, it has the smallest peak of those
    within 1% of the fastest.
    """
    request = replace(request, chain=cache(request.chain))
    trials = _search_once(request)
    if trials.best.overflow:
        if not request.suggests_limit:
            raise DoesNotFit
        trials = _with_less_headroom(trials)
    if trials.best.overflow:
        raise does_not_fit(trials.space, trials.simplest(), _limit_that_fits(trials))
    if request.memory_limit is None:
        space, chosen = smallest_peak(trials, _search_again)
    else:
        space, chosen = trials.space, trials.simplest()
    return write_plan(trials.space, chosen, space.timeline(chosen.candidate))


def _search_once(request: SearchRequest) -> SearchTrials:
    trials = SearchTrials(SearchSpace(request))
    _improve(trials, sorted(_guesses(trials), key=score))
    return trials


def _with_less_headroom(failed: SearchTrials) -> SearchTrials:
    """A near miss of the default limit gets a second search, since it may well run."""
    request = replace(failed.request, headroom=_LEAST_HEADROOM)
    if all(map(le, failed.best.peak_bytes, request.limits)):
        second = _search_once(request)
        if not second.best.overflow:
            return second
    return failed


def _limit_that_fits(trials: SearchTrials) -> int:
    """A `memory_limit` to suggest. A limit steers the search, so it is tried first."""
    while True:
        enough = int(max(trials.simplest().peak_bytes) * 1.01)
        trials = _search_once(replace(trials.request, memory_limit=enough))
        if not trials.best.overflow:
            return enough


def _search_again(trials: SearchTrials, hints: Sequence[PlanCandidate]) -> None:
    """Searches under lower limits, given plans that were good with more memory.

    Less memory makes no placement faster. So unless simulations are cheap, this guesses only for
    the hints' placements, with their micro-batch counts and the next larger ones.
    """
    if effort(hints[0]) <= _CHEAP:
        guesses = [*_guesses(trials), *map(trials.fit, hints)]
        _improve(trials, sorted(guesses, key=score), _REPEAT_TRIALS)
        return
    counts = trials.request.counts()
    guesses = list(map(trials.fit, hints))
    for count, ranks in dict.fromkeys((hint.microbatches, hint.ranks) for hint in hints):
        for nearby in counts[counts.index(count) :][:2]:
            if not trials.hopeless(nearby, len(ranks)):
                guesses.append(min(_guesses_for_placement(trials, nearby, ranks), key=score))
    if trials.best.seconds <= _REACH * trials.deadline:
        _improve(trials, sorted(guesses, key=score), _REPEAT_TRIALS)


def _improve(
    trials: SearchTrials, guesses: Sequence[PlanEvaluation], most_trials: float = inf
) -> None:
    """Climbs from each guess, best first, and then runs branch and bound."""
    # Look for longer where memory binds, since a small change can then make a large difference,
    # and where the times are exact enough for small differences to count.
    memory_binds = bool(trials.tight_ranks(guesses[0]))
    exact = trials.worthwhile < PROMISING
    may_move_cuts = trials.request.ranks is None
    budget = _LARGE_BUDGET if (memory_binds or exact) and may_move_cuts else _BUDGET
    each = effort(guesses[0].candidate)
    climbing = min(max(budget // 2, _LEAST_TRIALS * each), most_trials * each, _LARGE_BUDGET)
    until = trials.spent + int(climbing)
    for guess in guesses:
        hill_climb(trials, guess, until)
    # The last few per cent take most of the effort, so it stops short if they do not count.
    branch_and_bound(trials, trials.spent + (_LARGE_BUDGET if exact else budget))


def _guesses(trials: SearchTrials) -> Iterator[PlanEvaluation]:
    """Goes up the micro-batch counts while that gains something, and down while it loses little."""
    counts = trials.request.counts()
    first = counts.index(trials.request.representative_counts()[0])
    upwards = counts[first:], 1 / trials.worthwhile
    downwards = counts[:first][::-1], max(PROMISING, trials.worthwhile)
    for walk, margin in (upwards, downwards):
        for count in walk:
            before = trials.best
            found = list(_guesses_for_count(trials, count))
            yield from found
            if not any(guess.within(margin, before) for guess in found):
                break


def _guesses_for_count(trials: SearchTrials, count: int) -> Iterator[PlanEvaluation]:
    """The best guess for each placement, with more stages for as long as they help."""
    placements = trials.request.placements(len(trials.space.costs(count)))
    for index, (stages, group) in enumerate(groupby(placements, len)):
        if trials.hopeless(count, stages):
            return
        found = []
        for ranks in group:
            essential = ranks in (*placements[:2], trials.best.candidate.ranks)
            if essential or trials.spent < _LARGE_BUDGET:
                found.append(min(_guesses_for_placement(trials, count, ranks), key=score))
        yield from found
        if index and not any(guess.within(trials.worthwhile, trials.best) for guess in found):
            return


def _guesses_for_placement(
    trials: SearchTrials, count: int, ranks: tuple[int, ...]
) -> Iterator[PlanEvaluation]:
    """The dynamic programmes' cuts, and variations on them where memory is short."""
    space, request = trials.space, trials.request
    costs = space.costs(count)
    required = tuple(request.cuts or ())
    schedule = space.likely_schedule(count, ranks)

    def cut(in_flight: list[int], spread_parameters: bool = False) -> tuple[int, ...]:
        if len(required) + 1 == len(ranks):
            return required
        recompute = request.recompute if request.backward else False
        limits = request.limits
        return best_cuts(costs, ranks, limits, in_flight, recompute, required, spread_parameters)

    balances = request.chooses_all_cuts and len(ranks) > len(request.cluster)
    for spread_parameters in (False, True):
        cuts = cut(space.in_flight(count, ranks, schedule), spread_parameters)
        balanced = balance_ranks(costs, ranks, cuts, 1 / count) if balances else cuts
        candidate = PlanCandidate(count, ranks, balanced, schedule)
        first = trials.fit(candidate)
        yield first
        if not (balances and first.parameter_free_ranks):  # as when slices of a head fill a rank
            break
    tight = trials.tight_ranks(first)
    if tight and (first.overflow or first.bubble > _STARVED):
        # A searched schedule fits by holding micro-batches back; a named one has to recompute.
        yield trials.fit(candidate._replace(schedule=space.schedules(count, ranks)[0]))
    if first.overflow or first.parameter_free_ranks or (tight and trials.spent < _LARGE_BUDGET):
        yield trials.fit(candidate._replace(cuts=cuts))  # Balancing looks only at time.
        yield trials.fit(candidate._replace(cuts=cut([1] * len(ranks))))
