"""The joint search over cuts, placement, micro-batches, schedule and recomputation.

Only a simulation tells a plan's time, and simulations are what the search spends. It seeds each
placement with cuts from the dynamic programmes, walking from a likely micro-batch count for as long
as that pays, and then improves the best seeds.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import groupby

from fxpipe.partition.cuts import best_cuts
from fxpipe.partition.improve import climb, sweep
from fxpipe.partition.levelling import level_ranks
from fxpipe.partition.plan import Plan
from fxpipe.partition.report import DoesNotFit, does_not_fit, even_split, write_plan
from fxpipe.partition.request import Request
from fxpipe.partition.space import Choice, Outcome, Space
from fxpipe.partition.trials import PROMISING, Trials, effort, score

__all__ = ["Request", "even_split", "search"]

_STARVED = 0.1  # an idle share that suggests a schedule is short of memory

# Effort, in simulated actions.
_BUDGET = 12_000  # for a short sweep; climbing gets half of it, or enough for _LEAST_TRIALS
_LEAST_TRIALS = 12
_AMPLE = 150_000  # the most for seeding widely, for climbing, and for a sweep


def search(request: Request) -> Plan:
    """The fastest plan found that fits in memory and honours the request's pins."""
    request = replace(request, chain=cache(request.chain))
    space = Space(request)
    best = closest = _explore(space)
    if not best.overflow:
        return write_plan(space, best)
    if not request.advises:
        raise DoesNotFit
    while best.overflow:  # A limit steers the search, so try one before recommending it.
        enough = int(max(best.peak_bytes) * 1.01)
        best = _explore(Space(replace(request, memory_limit=enough)))
    raise does_not_fit(space, closest, enough)


def _explore(space: Space) -> Outcome:
    trials = Trials(space)
    seeds = sorted(_seeds(trials), key=score)
    # Where memory binds, a small change can make a large difference, so look for longer.
    budget = _AMPLE if trials.tight_ranks(seeds[0]) and space.request.ranks is None else _BUDGET
    until = trials.spent + min(max(budget // 2, _LEAST_TRIALS * effort(seeds[0].choice)), _AMPLE)
    for seed in seeds:
        climb(trials, seed, until)
    # The last few per cent take most of a sweep's effort, so it stops short if they do not count.
    sweep(trials, trials.spent + (_AMPLE if trials.worthwhile < PROMISING else budget))
    return trials.simplest()


def _seeds(trials: Trials) -> Iterator[Outcome]:
    """Go up the micro-batch counts while that gains something, and down while it loses little."""
    counts = trials.space.request.counts()
    first = counts.index(trials.space.request.telling_counts()[0])
    up, down = 1 / trials.worthwhile, max(PROMISING, trials.worthwhile)
    for walk, margin in ((counts[first:], up), (counts[:first][::-1], down)):
        for count in walk:
            before = trials.best
            yield from (found := list(_seeds_for(trials, count)))
            if not any(seed.within(margin, before) for seed in found):
                break


def _seeds_for(trials: Trials, count: int) -> Iterator[Outcome]:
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


def _guesses(trials: Trials, count: int, ranks: tuple[int, ...]) -> Iterator[Outcome]:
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
        levelled = level_ranks(prices, ranks, cuts, 1 / count) if level else cuts
        yield (first := trials.fit(choice := Choice(count, ranks, levelled, order)))
        if not (level and first.bare):  # as when slices of a head fill a rank
            break
    tight = trials.tight_ranks(first)
    if tight and (first.overflow or first.bubble > _STARVED):
        # A searched schedule fits by holding micro-batches back; a fixed one has to recompute.
        yield trials.fit(choice._replace(order=space.orders(count, ranks)[0]))
    if first.overflow or first.bare or (tight and trials.spent < _AMPLE):
        yield trials.fit(choice._replace(cuts=cuts))  # Levelling looks only at time.
        yield trials.fit(choice._replace(cuts=cut([1] * len(ranks))))
