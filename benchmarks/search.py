"""How close the planner's search comes to brute force. Step times here are simulated.

python -m benchmarks.search [--problems N]
"""

from __future__ import annotations

import argparse
import random
import statistics
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, product

from tabulate import tabulate

from benchmarks.chains import random_problem
from fxpipe.partition.search.driver import search
from fxpipe.partition.search.request import SearchRequest
from fxpipe.partition.search.space import PlanCandidate, PlanEvaluation, SearchSpace


def small_request(seed: int, tight: bool, units: tuple[int, int] = (5, 7)) -> SearchRequest:
    """A problem that brute force can solve; `tight` takes away part of the memory it would use."""
    rng = random.Random(seed)
    ranks = rng.choice([2, 2, 3])
    chain, cluster = random_problem(seed, rng.randint(*units), ranks)
    request = SearchRequest(chain, rng.choice([4, 6, 8]), cluster)
    if not tight:
        return request
    return replace(request, memory_limit=int(max(search(request).peak_bytes) * rng.uniform(0.5, 1)))


def brute_force(request: SearchRequest) -> PlanEvaluation:
    """The best of every candidate that the search may make."""
    space, best = SearchSpace(request), None
    for least, candidate in sorted(_every_candidate(space)):
        # A lower bound on the time spares simulations and cannot change the answer.
        if best is None or best.score > (0, space.parameter_free_ranks(candidate), least):
            evaluation = space.evaluate(candidate)
            best = evaluation if best is None or evaluation.score < best.score else best
    assert best is not None
    return best


def gap(request: SearchRequest) -> float | None:
    """How much slower the searched plan is than the best; None if nothing fits."""
    best = brute_force(request)
    if best.overflow:
        return None
    try:
        return search(request).step_seconds / best.seconds - 1
    except ValueError:
        return float("inf")


def optimality(problems: int) -> None:
    rows = []
    for units, tight in (((5, 7), False), ((5, 7), True), ((11, 13), False)):
        found = (gap(small_request(seed, tight, units)) for seed in range(problems))
        gaps = [g for g in found if g is not None]
        figures = (f"{figure(gaps):.2%}" for figure in (statistics.mean, max))
        kind = ["{}-{}".format(*units), "tight" if tight else "ample"]
        rows.append([*kind, len(gaps), sum(g <= 0.01 for g in gaps), *figures])
    print(tabulate(rows, ["units", "memory", "solvable", "within 1%", "mean gap", "worst"]))


def _every_candidate(space: SearchSpace) -> Iterator[tuple[float, PlanCandidate]]:
    request = space.request
    for count in request.counts():
        units = len(space.costs(count))
        for ranks in request.placements(units):
            stages = range(len(ranks))
            # Recomputation only costs time, so it is tried only where memory is limited.
            sizes = range(1 if request.memory_limit is None else len(ranks) + 1)
            subsets = [frozenset(subset) for n in sizes for subset in combinations(stages, n)]
            every = list(combinations(range(1, units), len(ranks) - 1))
            for schedule, subset in product(space.schedules(count, ranks), subsets):
                uncut = PlanCandidate(count, ranks, (), schedule, subset)
                candidates = (uncut._replace(cuts=cuts) for cuts in every)
                yield from zip(space.lower_bounds(uncut, every), candidates, strict=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--problems", type=int, default=100, help="for each row")
    optimality(parser.parse_args().problems)


if __name__ == "__main__":
    main()
