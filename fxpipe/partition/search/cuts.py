"""Where to cut: a dynamic programme that makes the slowest stage as fast as it can be."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise

import numpy as np

from fxpipe.partition.cost.prefix_costs import PrefixCosts

# The cost of a stage for every start (a column vector) and end (a row vector) at once.
StageCosts = Callable[[int, np.ndarray, np.ndarray], np.ndarray]

_TABLE_CELLS = 400_000  # per pass; more than this and the programme works from coarse to fine


def best_cuts(
    prices: PrefixCosts,
    ranks: Sequence[int],
    limits: Sequence[float],
    in_flight: Sequence[int],
    recompute: bool | None = None,
    pinned: Sequence[int] = (),
    spread: bool = False,
) -> tuple[int, ...]:
    """Cuts for stages on `ranks` that minimise the largest stage time, transfers included.

    Stage `s` must hold `in_flight[s]` micro-batches within its share of its rank's limit, and pays
    for recomputation if only that fits. If no cuts fit, these overflow least.
    They include `pinned`. With one stage per rank, or with `spread`, each rank's first stage gets a
    parameter if it can.
    """
    costs = _stage_costs(prices, ranks, limits, in_flight, recompute, pinned, spread)
    bounds = _proportional(prices, ranks, pinned)
    width = max(16, int((_TABLE_CELLS / len(ranks)) ** 0.5))
    reach = len(prices)
    while True:
        slowest = max(
            costs(s, np.array([[start]]), np.array([[end]])).item()
            for s, (start, end) in enumerate(pairwise(bounds))
        )
        windows = [
            (max(low, bound - reach), min(high, bound + reach))
            for bound, (low, high) in zip(bounds, _windows(prices, ranks, slowest), strict=True)
        ]
        choices = [
            thin(prices, np.arange(low, high + 1), width, keep=bound)
            for bound, (low, high) in zip(bounds, windows, strict=True)
        ]
        bounds = min_max_path(choices, costs)
        widest = max(high - low for low, high in windows)
        if widest < width:
            return tuple(bounds[1:-1])
        reach = max(widest // 6, (width - 1) // 2)


def shifted(
    prices: PrefixCosts, cuts: Sequence[int], pinned: Sequence[int]
) -> Iterator[tuple[int, ...]]:
    """`cuts` with one of them moved a little, and then with each run of them moved together."""
    seconds, units = prices.seconds[0], len(prices)
    moves = {}
    for share in (0.3, -0.3, 0.08, -0.08):
        step = share * seconds[-1] / (len(cuts) + 1)
        moves[share] = [_beyond(prices, cut, step) if cut not in pinned else cut for cut in cuts]
    for length in range(1, len(cuts) + 1):
        for moved in moves.values():
            for first in range(len(cuts) - length + 1):
                result = (*cuts[:first], *moved[first : first + length], *cuts[first + length :])
                if all(a < b for a, b in pairwise((0, *result, units))):
                    yield result


def _beyond(prices: PrefixCosts, cut: int, step: float) -> int:
    """A cut about `step` seconds away, and at least one unit, where few bytes cross."""
    seconds = prices.seconds[0]
    near, far = seconds.searchsorted([seconds[cut] + step / 2, seconds[cut] + step]).tolist()
    positions = range(max(near, cut + 1), far) if step > 0 else range(far, min(near, cut))
    if not positions:
        return max(near, cut + 1) if step > 0 else min(near, cut) - 1
    return positions[int(prices.crossing[positions.start : positions.stop].argmin())]


def min_max_path(choices: Sequence[np.ndarray], costs: StageCosts) -> list[int]:
    """One position from each of `choices`, such that the dearest stage between two costs least."""
    tables = [costs(s, a[:, None], b[None, :]) for s, (a, b) in enumerate(pairwise(choices))]
    dearest = np.zeros(len(choices[0]))
    for table in tables:
        dearest = np.maximum(dearest[:, None], table).min(axis=0)
    # One huge unit can fix the maximum. The sum of squares then evens out the other stages.
    path = cheapest_path([np.where(t <= dearest.min(), t * t, np.inf) for t in tables])
    return [int(positions[index]) for positions, index in zip(choices, path, strict=True)]


def cheapest_path(tables: Sequence[np.ndarray]) -> list[int]:
    """The states, one per layer, with the least total cost; `tables[k][a, b]` leads from a to b."""
    total, steps = np.zeros(len(tables[0])), []
    for table in tables:
        reached = total[:, None] + table
        steps.append(reached.argmin(axis=0))
        total = reached.min(axis=0)
    path = [int(total.argmin())]
    for step in reversed(steps):
        path.append(int(step[path[-1]]))
    return path[::-1]


def thin(prices: PrefixCosts, positions: np.ndarray, count: int, keep: int) -> np.ndarray:
    """`keep`, then up to `count` of `positions`: from each stretch, where fewest bytes cross."""
    if len(positions) <= count:
        return np.concatenate(([keep], positions))
    # Stretches are mostly equal in time, so that runs of free views do not use them up.
    seconds = prices.seconds[0][positions] - prices.seconds[0][positions[0]]
    along = 0.8 * seconds / (seconds[-1] or 1.0) + 0.2 * np.arange(len(positions)) / len(positions)
    stretch = (along * count).astype(int)
    order = np.lexsort((prices.crossing[positions], stretch))
    firsts = np.concatenate(([True], stretch[1:] != stretch[:-1]))
    return np.concatenate(([keep], positions[order[firsts]]))


def _stage_costs(
    prices: PrefixCosts,
    ranks: Sequence[int],
    limits: Sequence[float],
    in_flight: Sequence[int],
    recompute: bool | None,
    pinned: Sequence[int],
    spread: bool,
) -> StageCosts:
    links = [prices.cluster.link(a, b) for a, b in pairwise([ranks[0], *ranks, ranks[-1]])]
    # Faults are priced above any time: a rank without parameters, then far above it, overflow.
    fault = 4 * max(seconds[-1] for seconds in prices.seconds)
    fault += 4 * max(link.seconds(prices.crossing.max()) for link in links) or 1.0
    width, owners = len(prices.cluster), np.count_nonzero(np.diff(prices.parameters))
    needs_parameters = width <= owners and (spread or width == len(ranks))
    next_pin = np.array([*pinned, len(prices)])

    def costs(stage: int, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        def within(totals: np.ndarray) -> np.ndarray:
            return totals[end] - totals[start]

        rank, held = ranks[stage], in_flight[stage]
        seconds = within(prices.seconds[rank]) + links[stage].seconds(prices.crossing[start])
        seconds += links[stage + 1].seconds(prices.crossing[end])
        limit = limits[rank] / ranks.count(rank)
        shared = prices.replicated / ranks.count(rank)
        inputs = shared + held * prices.crossing[start]
        if recompute or prices.resident[-1] + held * prices.saved[-1] + inputs.max() > limit:
            room, saved = limit - inputs - within(prices.resident), within(prices.saved)
            again = np.asarray(held * saved > room if recompute is None else recompute)
            seconds += again * within(prices.passes[rank][:, 0])
            overflow = np.where(again, saved, held * saved) - room
            seconds = np.where(overflow > 0, 8 * fault * (1 + overflow / limit), seconds)
        if needs_parameters and stage < width:
            seconds += fault * (prices.parameters[end] == prices.parameters[start])
        longest = next_pin[np.searchsorted(pinned, start, side="right")]
        return np.where((start < end) & (end <= longest), seconds, np.inf)

    return costs


def _proportional(prices: PrefixCosts, ranks: Sequence[int], pinned: Sequence[int]) -> list[int]:
    """Valid bounds to improve on: equal shares of the time, moved to the pins and kept apart."""
    seconds, units, stages = prices.seconds[0], len(prices), len(ranks)
    bounds = np.searchsorted(seconds, np.linspace(0, seconds[-1], stages + 1)).tolist()
    bounds[0], bounds[-1] = 0, units
    for s in range(1, stages):
        bounds[s] = min(max(bounds[s], bounds[s - 1] + 1), units - stages + s)
    for pin in set(pinned) - set(bounds):
        loose = [bound for bound in bounds[1:-1] if bound not in pinned]
        bounds[bounds.index(min(loose, key=lambda bound: abs(bound - pin)))] = pin
    return sorted(bounds)


def _windows(prices: PrefixCosts, ranks: Sequence[int], slowest: float) -> list[tuple[int, int]]:
    """Where each bound must lie if no stage is to compute for longer than `slowest`."""
    units, slowest = len(prices), slowest * (1 + 1e-9)
    high, low = [0], [units]
    for early, late in zip(ranks, reversed(ranks), strict=True):
        seconds = prices.seconds[early]
        high.append(int(seconds.searchsorted(seconds[high[-1]] + slowest, side="right")) - 1)
        seconds = prices.seconds[late]
        low.append(int(seconds.searchsorted(seconds[low[-1]] - slowest)))
    return [(0, 0), *zip(low[-2:0:-1], high[1:-1], strict=True), (units, units)]
