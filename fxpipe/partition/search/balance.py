"""Load balancing: moves cuts so that ranks, rather than stages, have equal work.

Stages can only be as even as their units are small, and one matrix product can be a third of a
stage. But a rank with several stages needs only their sum to be right. A lap is one stage of every
rank. This takes two laps at a time and chooses their cuts together, by a dynamic programme:

    lap 0    | rank 0   | rank 1 | rank 2    |
    lap 1    | rank 0 | rank 1     | rank 2  |
                      ^ ^  one state
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from fxpipe.partition.cost.prefix_costs import PrefixCosts
from fxpipe.partition.search.cuts import cheapest_path, sample_cuts

_REACHES = (0.6, 0.6, 0.3)  # how far a cut may move in each sweep, in mean stage times
_STATES = 144  # per rank
_POWER = 40  # Loads are summed to this power: the largest decides, and the rest still count.
_EVENNESS = 0.15  # the weight of even stages, which pipeline better, against even ranks
_TRANSFER = 0.15  # the share of a transfer that counts as work; the rest overlaps computing


def balance_ranks(
    costs: PrefixCosts, ranks: Sequence[int], cuts: Sequence[int], head_start: float
) -> tuple[int, ...]:
    """Cuts near `cuts` that even out the ranks of a looped or V-shaped placement.

    A rank that starts late should get less: `head_start` of the wait for its first micro-batch
    counts as work.
    """
    width = len(costs.cluster)
    bounds = [0, *cuts, len(costs)]
    laps = [range(start, start + width) for start in range(0, len(ranks), width)]
    laps = [lap if ranks[lap[0]] == 0 else lap[::-1] for lap in laps]  # Each in rank order.
    groups = [laps[first : first + 2] for first in range(max(len(laps) - 1, 1))]
    for reach in _REACHES:
        for group in groups:
            moving = {stage for lap in group for stage in lap}
            loads = [head_start * costs.passes[rank][bounds[rank], 0] for rank in range(width)]
            for stage in set(range(len(ranks))) - moving:
                seconds = costs.seconds[ranks[stage]]
                loads[ranks[stage]] += seconds[bounds[stage + 1]] - seconds[bounds[stage]]
            owning = np.flatnonzero(np.diff(costs.parameters[bounds])).tolist()
            at_risk = {ranks[s] for s in owning} - {ranks[s] for s in owning if s not in moving}
            seconds = reach * costs.seconds[0][-1] / len(ranks)
            _balance_laps(costs, bounds, group, loads, seconds, at_risk)
    return tuple(bounds[1:-1])


def _balance_laps(
    costs: PrefixCosts,
    bounds: list[int],
    laps: Sequence[range],
    loads: Sequence[float],
    reach: float,
    at_risk: Collection[int],
) -> None:
    """Moves the bounds inside `laps` to make the ranks' loads, on top of `loads`, most even.

    Ranks `at_risk` have parameters only in these laps, and must keep one.
    """
    # For each lap, the index in `bounds` of the edge before each rank, and after the last.
    edges = [[*lap, lap.stop] if lap.step > 0 else [lap.start + 1, *lap] for lap in laps]
    count = round(_STATES ** (1 / len(laps)))
    choices = [
        [
            _near(costs, bounds[edge], reach if 0 < k < len(loads) else 0.0, count)
            for k, edge in enumerate(lap)
        ]
        for lap in edges
    ]
    share = costs.seconds[0][-1] / len(loads) or 1.0
    tables = []
    for rank, load in enumerate(loads):
        total = np.full((1, 1), load)
        uneven = np.zeros((1, 1))
        owned = np.zeros((1, 1))  # parameters
        for lap, positions in zip(laps, choices, strict=True):
            seconds = _stage_seconds(costs, rank, positions[rank], positions[rank + 1], lap.step)
            total = _pair_up(total, seconds)
            uneven = _pair_up(uneven, _EVENNESS * seconds**2)
            before, after = (costs.parameters[p] for p in positions[rank : rank + 2])
            owned = _pair_up(owned, np.abs(after[None, :] - before[:, None]))
        table = (total / share) ** _POWER * 2 / _POWER**2 + uneven / share**2
        tables.append(np.where(owned > 0, table, np.inf) if rank in at_risk else table)
    for k, state in enumerate(cheapest_path(tables)):
        picks = np.unravel_index(state, [len(positions[k]) for positions in choices])
        for lap_edges, positions, pick in zip(edges, choices, picks, strict=True):
            bounds[lap_edges[k]] = int(positions[k][pick])


def _near(costs: PrefixCosts, bound: int, reach: float, count: int) -> np.ndarray:
    """`bound`, and up to `count` other positions within `reach` seconds of it."""
    seconds = costs.seconds[0]
    low, high = seconds.searchsorted([seconds[bound] - reach, seconds[bound] + reach])
    return sample_cuts(costs, np.arange(low, high), count, keep=bound)


def _stage_seconds(
    costs: PrefixCosts, rank: int, before: np.ndarray, after: np.ndarray, direction: int
) -> np.ndarray:
    """A stage's time for each pair of its edges; inf where they leave it no unit."""
    start, end = (before[:, None], after[None, :])[::direction]
    seconds = costs.seconds[rank][end] - costs.seconds[rank][start]
    link = costs.cluster.link(rank, min(rank + 1, len(costs.cluster) - 1))
    return np.where(start < end, seconds + _TRANSFER * link.seconds(costs.crossing[after]), np.inf)


def _pair_up(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The sums of two tables' cells, in a table whose states are pairs of their states."""
    return (a[:, None, :, None] + b[None, :, None, :]).reshape(len(a) * len(b), -1)
