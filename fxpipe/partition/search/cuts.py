"""Where to cut: a dynamic programme that makes the slowest stage as fast as it can be."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from fxpipe.partition.cost.prefix_costs import PrefixCosts

# The cost of a stage for every start (a column vector) and end (a row vector) at once.
StageCostTable = Callable[[int, np.ndarray, np.ndarray], np.ndarray]

_TABLE_CELLS = 400_000  # per pass; more than this and the programme works from coarse to fine


def best_cuts(
    costs: PrefixCosts,
    ranks: Sequence[int],
    limits: Sequence[float],
    in_flight: Sequence[int],
    recompute: bool | None = None,
    required: Sequence[int] = (),
    spread_parameters: bool = False,
) -> tuple[int, ...]:
    """Cuts for stages on `ranks` that minimise the largest stage time, transfers included.

    Stage `s` must hold `in_flight[s]` micro-batches within its share of its rank's limit, and pays
    for recomputation if only that fits. If no cuts fit, these overflow least.
    They include `required`. With one stage per rank, or with `spread_parameters`, each rank's first
    stage gets a parameter if it can.

    A long chain is solved from coarse to fine: each round samples positions around the last
    round's cuts, in narrower windows.
    """
    cost_of = _stage_costs(costs, ranks, limits, in_flight, recompute, required, spread_parameters)
    bounds = _proportional_bounds(costs, ranks, required)
    width = max(16, int((_TABLE_CELLS / len(ranks)) ** 0.5))
    reach = len(costs)
    while True:
        slowest = max(
            cost_of(s, np.array([[start]]), np.array([[end]])).item()
            for s, (start, end) in enumerate(pairwise(bounds))
        )
        windows = [
            (max(low, bound - reach), min(high, bound + reach))
            for bound, (low, high) in zip(bounds, _windows(costs, ranks, slowest), strict=True)
        ]
        choices = [
            sample_cuts(costs, np.arange(low, high + 1), width, keep=bound)
            for bound, (low, high) in zip(bounds, windows, strict=True)
        ]
        bounds = min_max_path(choices, cost_of)
        widest = max(high - low for low, high in windows)
        if widest < width:
            return tuple(bounds[1:-1])
        reach = max(widest // 6, (width - 1) // 2)


def neighbouring_cuts(
    costs: PrefixCosts, cuts: Sequence[int], required: Sequence[int]
) -> Iterator[tuple[int, ...]]:
    """`cuts` with one of them moved a little, and then with each run of them moved together."""
    seconds, units = costs.seconds[0], len(costs)
    moves = {}
    for share in (0.3, -0.3, 0.08, -0.08):
        step = share * seconds[-1] / (len(cuts) + 1)
        moves[share] = [_beyond(costs, cut, step) if cut not in required else cut for cut in cuts]
    for length in range(1, len(cuts) + 1):
        for moved in moves.values():
            for first in range(len(cuts) - length + 1):
                result = (*cuts[:first], *moved[first : first + length], *cuts[first + length :])
                if all(a < b for a, b in pairwise((0, *result, units))):
                    yield result


def _beyond(costs: PrefixCosts, cut: int, step: float) -> int:
    """A cut about `step` seconds away, and at least one unit, where few bytes cross."""
    seconds = costs.seconds[0]
    near, far = seconds.searchsorted([seconds[cut] + step / 2, seconds[cut] + step]).tolist()
    positions = range(max(near, cut + 1), far) if step > 0 else range(far, min(near, cut))
    if not positions:
        return max(near, cut + 1) if step > 0 else min(near, cut) - 1
    return positions[int(costs.crossing[positions.start : positions.stop].argmin())]


def min_max_path(choices: Sequence[np.ndarray], cost_of: StageCostTable) -> list[int]:
    """One position from each of `choices`, minimising the cost of the costliest stage."""
    tables = [cost_of(s, a[:, None], b[None, :]) for s, (a, b) in enumerate(pairwise(choices))]
    costliest = np.zeros(len(choices[0]))
    for table in tables:
        costliest = np.maximum(costliest[:, None], table).min(axis=0)
    # One huge unit can fix the maximum. The sum of squares then evens out the other stages.
    path = cheapest_path([np.where(t <= costliest.min(), t * t, np.inf) for t in tables])
    return [int(positions[index]) for positions, index in zip(choices, path, strict=True)]


def cheapest_path(tables: Sequence[np.ndarray]) -> list[int]:
    """The states, one per layer, with the least total cost; `tables[k][a, b]` leads from a to b."""
    total = np.zeros(len(tables[0]))
    steps = []
    for table in tables:
        reached = total[:, None] + table
        steps.append(reached.argmin(axis=0))
        total = reached.min(axis=0)
    path = [int(total.argmin())]
    for step in reversed(steps):
        path.append(int(step[path[-1]]))
    return path[::-1]


def sample_cuts(costs: PrefixCosts, positions: np.ndarray, count: int, keep: int) -> np.ndarray:
    """`keep`, then up to `count` of `positions`: from each stretch, where fewest bytes cross."""
    if len(positions) <= count:
        return np.concatenate(([keep], positions))
    # Stretches are mostly equal in time, so that runs of free views do not use them up.
    seconds = costs.seconds[0][positions] - costs.seconds[0][positions[0]]
    along = 0.8 * seconds / (seconds[-1] or 1.0) + 0.2 * np.arange(len(positions)) / len(positions)
    stretch = (along * count).astype(int)
    order = np.lexsort((costs.crossing[positions], stretch))
    firsts = np.concatenate(([True], stretch[1:] != stretch[:-1]))
    return np.concatenate(([keep], positions[order[firsts]]))


def _stage_costs(
    costs: PrefixCosts,
    ranks: Sequence[int],
    limits: Sequence[float],
    in_flight: Sequence[int],
    recompute: bool | None,
    required: Sequence[int],
    spread_parameters: bool,
) -> StageCostTable:
    """The function that `best_cuts` minimises: seconds, plus penalties for what is not allowed."""
    links = [costs.cluster.link(a, b) for a, b in pairwise([ranks[0], *ranks, ranks[-1]])]
    # The penalty for a rank without parameters exceeds any time, and overflow's far exceeds that.
    penalty = 4 * max(seconds[-1] for seconds in costs.seconds)
    penalty += 4 * max(link.seconds(costs.crossing.max()) for link in links) or 1.0
    width = len(costs.cluster)
    owners = np.count_nonzero(np.diff(costs.parameters))  # units that own a parameter
    needs_parameters = width <= owners and (spread_parameters or width == len(ranks))
    next_required = np.array([*required, len(costs)])

    def cost_of(stage: int, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        def within(totals: np.ndarray) -> np.ndarray:
            return totals[end] - totals[start]

        rank, held = ranks[stage], in_flight[stage]
        seconds = within(costs.seconds[rank]) + links[stage].seconds(costs.crossing[start])
        seconds += links[stage + 1].seconds(costs.crossing[end])
        limit = limits[rank] / ranks.count(rank)
        shared = costs.replicated / ranks.count(rank)
        inputs = shared + held * costs.crossing[start]
        if recompute or costs.resident[-1] + held * costs.saved[-1] + inputs.max() > limit:
            room = limit - inputs - within(costs.resident)
            saved = within(costs.saved)
            recomputes = np.asarray(held * saved > room if recompute is None else recompute)
            seconds += recomputes * within(costs.passes[rank][:, 0])
            overflow = np.where(recomputes, saved, held * saved) - room
            seconds = np.where(overflow > 0, 8 * penalty * (1 + overflow / limit), seconds)
        if needs_parameters and stage < width:
            seconds += penalty * (costs.parameters[end] == costs.parameters[start])
        longest = next_required[np.searchsorted(required, start, side="right")]
        return np.where((start < end) & (end <= longest), seconds, np.inf)

    return cost_of


def _proportional_bounds(
    costs: PrefixCosts, ranks: Sequence[int], required: Sequence[int]
) -> list[int]:
    """Valid bounds to start from: equal shares of the time, moved to the required cuts."""
    seconds, units, stages = costs.seconds[0], len(costs), len(ranks)
    bounds = np.searchsorted(seconds, np.linspace(0, seconds[-1], stages + 1)).tolist()
    bounds[0], bounds[-1] = 0, units
    for s in range(1, stages):
        bounds[s] = min(max(bounds[s], bounds[s - 1] + 1), units - stages + s)
    for cut in set(required) - set(bounds):
        loose = [bound for bound in bounds[1:-1] if bound not in required]
        bounds[bounds.index(min(loose, key=lambda bound: abs(bound - cut)))] = cut
    return sorted(bounds)


def _windows(costs: PrefixCosts, ranks: Sequence[int], slowest: float) -> list[tuple[int, int]]:
    """Where each bound must lie if no stage is to compute for longer than `slowest`."""
    units = len(costs)
    slowest *= 1 + 1e-9  # against rounding
    high, low = [0], [units]
    for early, late in zip(ranks, reversed(ranks), strict=True):
        seconds = costs.seconds[early]
        high.append(int(seconds.searchsorted(seconds[high[-1]] + slowest, side="right")) - 1)
        seconds = costs.seconds[late]
        low.append(int(seconds.searchsorted(seconds[low[-1]] - slowest)))
    return [(0, 0), *zip(low[-2:0:-1], high[1:-1], strict=True), (units, units)]
