"""Moving cuts so that ranks, rather than stages, have equal work.

Stages can only be as even as their units are small, and one matrix product can be a third of a
stage. But a rank with several stages needs only their sum to be right. So this takes two laps of
the ranks at a time and chooses the cuts of both together, by a dynamic programme over pairs:

    lap 0    | rank 0   | rank 1 | rank 2    |
    lap 1    | rank 0 | rank 1     | rank 2  |
                      ^ ^  one state
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from fxpipe.partition.cost.prefix_costs import PrefixCosts
from fxpipe.partition.search.cuts import cheapest_path, thin

_REACHES = (0.6, 0.6, 0.3)  # how far a cut may move in each sweep, in mean stage times
_STATES = 144  # per rank
_POWER = 40  # Loads are summed to this power: the largest decides, and the rest still count.
_EVENNESS = 0.15  # the weight of even stages, which pipeline better, against even ranks
_TRANSFER = 0.15  # the share of a transfer that counts as work; the rest overlaps computing


def balance_ranks(
    prices: PrefixCosts, ranks: Sequence[int], cuts: Sequence[int], head_start: float
) -> tuple[int, ...]:
    """Cuts near `cuts` that even out the ranks of a looped or V-shaped placement.

    A rank that starts late should get less: `head_start` of the wait for its first micro-batch
    counts as work.
    """
    width = len(prices.cluster)
    bounds = [0, *cuts, len(prices)]
    laps = [range(start, start + width) for start in range(0, len(ranks), width)]
    laps = [lap if ranks[lap[0]] == 0 else lap[::-1] for lap in laps]  # Each in rank order.
    groups = [laps[first : first + 2] for first in range(max(len(laps) - 1, 1))]
    for reach in _REACHES:
        for group in groups:
            moving = {stage for lap in group for stage in lap}
            loads = [head_start * prices.passes[rank][bounds[rank], 0] for rank in range(width)]
            for stage in set(range(len(ranks))) - moving:
                seconds = prices.seconds[ranks[stage]]
                loads[ranks[stage]] += seconds[bounds[stage + 1]] - seconds[bounds[stage]]
            owning = np.flatnonzero(np.diff(prices.parameters[bounds])).tolist()
            at_risk = {ranks[s] for s in owning} - {ranks[s] for s in owning if s not in moving}
            seconds = reach * prices.seconds[0][-1] / len(ranks)
            _level(prices, bounds, group, loads, seconds, at_risk)
    return tuple(bounds[1:-1])


def _level(
    prices: PrefixCosts,
    bounds: list[int],
    laps: Sequence[range],
    loads: Sequence[float],
    reach: float,
    at_risk: Collection[int],
) -> None:
    """Move the bounds inside `laps` to make the ranks' loads, on top of `loads`, most even.

    Ranks `at_risk` have parameters only in these laps, and must keep one.
    """
    # For each lap, the index in `bounds` of the fence before each rank, and after the last.
    fences = [[*lap, lap.stop] if lap.step > 0 else [lap.start + 1, *lap] for lap in laps]
    count = round(_STATES ** (1 / len(laps)))
    choices = [
        [
            _near(prices, bounds[fence], reach if 0 < k < len(loads) else 0.0, count)
            for k, fence in enumerate(lap)
        ]
        for lap in fences
    ]
    share, tables = prices.seconds[0][-1] / len(loads) or 1.0, []
    for rank, load in enumerate(loads):
        total, uneven, owned = np.full((1, 1), load), np.zeros((1, 1)), np.zeros((1, 1))
        for lap, positions in zip(laps, choices, strict=True):
            seconds = _stage_seconds(prices, rank, positions[rank], positions[rank + 1], lap.step)
            total, uneven = _pair_up(total, seconds), _pair_up(uneven, _EVENNESS * seconds**2)
            before, after = (prices.parameters[p] for p in positions[rank : rank + 2])
            owned = _pair_up(owned, np.abs(after[None, :] - before[:, None]))
        table = (total / share) ** _POWER * 2 / _POWER**2 + uneven / share**2
        tables.append(np.where(owned > 0, table, np.inf) if rank in at_risk else table)
    for k, state in enumerate(cheapest_path(tables)):
        picks = np.unravel_index(state, [len(positions[k]) for positions in choices])
        for lap_fences, positions, pick in zip(fences, choices, picks, strict=True):
            bounds[lap_fences[k]] = int(positions[k][pick])


def _near(prices: PrefixCosts, bound: int, reach: float, count: int) -> np.ndarray:
    seconds = prices.seconds[0]
    low, high = seconds.searchsorted([seconds[bound] - reach, seconds[bound] + reach])
    return thin(prices, np.arange(low, high), count, keep=bound)


def _stage_seconds(
    prices: PrefixCosts, rank: int, before: np.ndarray, after: np.ndarray, direction: int
) -> np.ndarray:
    """A stage's time for each pair of its fences; inf where they leave it no unit."""
    start, end = (before[:, None], after[None, :])[::direction]
    seconds = prices.seconds[rank][end] - prices.seconds[rank][start]
    link = prices.cluster.link(rank, min(rank + 1, len(prices.cluster) - 1))
    return np.where(start < end, seconds + _TRANSFER * link.seconds(prices.crossing[after]), np.inf)


def _pair_up(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The sums of two tables' cells, in a table whose states are pairs of their states."""
    return (a[:, None, :, None] + b[None, :, None, :]).reshape(len(a) * len(b), -1)
