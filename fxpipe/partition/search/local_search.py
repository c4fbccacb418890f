"""Two ways to better a first guess: climbing by small changes, and branch and bound."""

from __future__ import annotations

from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import combinations, islice, product
from math import comb

from fxpipe.partition.search.balance import balance_ranks
from fxpipe.partition.search.cuts import shifted
from fxpipe.partition.search.space import PlanCandidate, PlanEvaluation
from fxpipe.partition.search.trials import PROMISING, SearchTrials

_MOVES = 200  # of cuts, considered at each step of a climb
_FEW_UNITS = 4  # per stage; with no more, levelling finds nothing that those moves do not
_LEVELLING = 40  # the effort of levelling one stage
_FEW_CUTS = 10_000  # ways to cut that are few enough to bound one by one


def climb(trials: SearchTrials, current: PlanEvaluation, until: int) -> None:
    """Take any change that helps, until none does or the effort spent reaches `until`."""
    space, changes = trials.space, _changes(trials, current)
    while trials.spent < until and (choice := next(changes, None)):
        trials.spent += len(choice.ranks) // 2
        if choice in trials.outcomes:
            continue
        (least,) = space.least_seconds(choice, [choice.cuts])
        bound = (0, space.bare(choice), least / trials.worthwhile)
        if bound < current.score and (outcome := trials.fit(choice)).score < current.score:
            current, changes = outcome, _changes(trials, outcome)


def sweep(trials: SearchTrials, until: int) -> None:
    """If a chain is so short that it has few cuts, try them in the order of their lower bounds."""
    space, queue = trials.space, _every_layout(trials)
    while queue and trials.spent < until and queue[0][0] < trials.time_to_beat:
        _, layout = heappop(queue)
        if space.bare(layout) > trials.best.bare or not space.may_fit(layout):
            continue
        first = trials.evaluate(layout)
        tight = trials.tight_ranks(first)
        if tight or first.within(PROMISING, trials.best):
            for order in space.orders(layout.microbatches, layout.ranks):
                trials.evaluate(layout._replace(order=order))
        if tight and space.may_recompute(layout.order):
            for stage in range(max(layout.recompute, default=-1) + 1, len(layout.ranks)):
                branch = layout._replace(recompute=layout.recompute | {stage})
                heappush(queue, (space.least_seconds(branch, [branch.cuts])[0], branch))


def _changes(trials: SearchTrials, outcome: PlanEvaluation) -> Iterator[PlanCandidate]:
    """The choices next to this one, those most likely to matter first."""
    choice, space = outcome.choice, trials.space
    for order in space.orders(choice.microbatches, choice.ranks):
        yield choice._replace(order=order, recompute=frozenset())
    if more := trials.recompute_more(outcome):
        yield more
    if space.may_recompute(choice.order):
        tight = trials.tight_ranks(outcome)
        for stage, rank in enumerate(choice.ranks):
            if stage in choice.recompute or rank in tight:
                yield choice._replace(recompute=choice.recompute ^ {stage})
    for count in space.priced:
        if choice.order in space.orders(count, choice.ranks):
            yield choice._replace(microbatches=count)
    if space.request.ranks is None:
        yield from _other_cuts(trials, outcome)


def _other_cuts(trials: SearchTrials, outcome: PlanEvaluation) -> Iterator[PlanCandidate]:
    choice, request = outcome.choice, trials.space.request
    count, ranks, cuts, *_ = choice
    prices = trials.space.prices(count)
    if request.free_layout and len(prices) > _FEW_UNITS * len(ranks):
        for head_start in (0.6, 1.0, 1.4):
            trials.spent += _LEVELLING * len(ranks)
            yield choice._replace(cuts=balance_ranks(prices, ranks, cuts, head_start / count))
    moves = list(islice(shifted(prices, cuts, request.cuts or ()), _MOVES))
    yield from (move for _, move in trials.contenders(outcome, choice, moves))


def _every_layout(trials: SearchTrials) -> list[tuple[float, PlanCandidate]]:
    space, request = trials.space, trials.space.request
    units = len(space.prices(trials.best.choice.microbatches))
    placements = request.placements(units)
    ways = sum(comb(units - 1, len(ranks) - 1) for ranks in placements)
    if request.cuts or ways > _FEW_CUTS:
        return []
    layouts = []
    for count, ranks in product(space.priced, placements):
        if not trials.hopeless(count, len(ranks)):
            uncut = PlanCandidate(count, ranks, (), space.likely_order(count, ranks))
            every = list(combinations(range(1, units), len(ranks) - 1))
            layouts += trials.contenders(trials.best, uncut, every)
    return sorted(layouts)
