import random
from dataclasses import replace
from itertools import combinations, pairwise

import numpy as np
import pytest

from benchmarks.chains import random_problem
from fxpipe.partition.blocks import Blocks
from fxpipe.partition.cost.prefix_costs import PrefixCosts
from fxpipe.partition.schedule.named import looped, v_shaped
from fxpipe.partition.search import cuts as cuts_module
from fxpipe.partition.search.balance import balance_ranks
from fxpipe.partition.search.cuts import best_cuts


def slowest_stage(chain, cluster, cuts, limit=float("inf")):
    """The programme's objective, written out from the chain; inf if a stage does not fit."""

    def crossing(cut):
        return sum(e.nbytes for e in chain.edges if e.producer < cut <= max(e.readers))

    slowest = 0.0
    for rank, (start, end) in enumerate(pairwise([0, *cuts, len(chain)])):
        seconds = chain.seconds[cluster.devices[rank]][start:end].sum()
        seconds += cluster.link(max(rank - 1, 0), rank).seconds(crossing(start))
        seconds += cluster.link(rank, min(rank + 1, len(cluster) - 1)).seconds(crossing(end))
        weights = [w for w in chain.weights if start <= w.readers[0] < end]
        nbytes = sum(w.nbytes * (4 if w.trainable else 1) for w in weights)
        nbytes += 2 * (chain.saved_bytes[start:end].sum() + crossing(start))
        slowest = max(slowest, seconds if nbytes <= limit else float("inf"))
    return slowest


@pytest.mark.parametrize("seed", range(60))
def test_the_programme_matches_brute_force(seed):
    rng = random.Random(seed)
    units, width = rng.randint(5, 10), rng.randint(2, 4)
    make, cluster = random_problem(seed, units, width)
    chain, limit = make(2), rng.choice([2**40, 40 * 2**20 * units // width])
    required = tuple(rng.sample(range(1, units), rng.randint(0, 1)))
    costs = PrefixCosts(chain, cluster)
    cuts = best_cuts(costs, tuple(range(width)), [limit] * width, [2] * width, False, required)
    every = (c for c in combinations(range(1, units), width - 1) if set(required) <= set(c))
    assert set(required) <= set(cuts)
    assert slowest_stage(chain, cluster, cuts, limit) == pytest.approx(
        min(slowest_stage(chain, cluster, c, limit) for c in every)
    )


def test_coarse_to_fine_comes_close_to_the_whole_table(monkeypatch):
    make, cluster = random_problem(2, 700, 4)
    chain, times = make(1), []
    for cells in (10**8, 2000):
        monkeypatch.setattr(cuts_module, "_TABLE_CELLS", cells)
        cuts = best_cuts(PrefixCosts(chain, cluster), (0, 1, 2, 3), [2**50] * 4, [1] * 4)
        times.append(slowest_stage(chain, cluster, cuts))
    assert times[0] <= times[1] <= 1.01 * times[0]


def test_each_rank_gets_a_parameter_even_at_some_cost():
    make, cluster = random_problem(0, 8, 3)
    chain = replace(make(1), weights=make(1).weights[1:4])  # They are on units 1, 2 and 3.
    assert best_cuts(PrefixCosts(chain, cluster), (0, 1, 2), [2**40] * 3, [1] * 3) == (2, 3)


@pytest.mark.parametrize("shape", [looped, v_shaped])
@pytest.mark.parametrize("laps", [2, 3])
def test_balancing_evens_out_ranks_whose_stages_cannot_be_even(shape, laps):
    make, cluster = random_problem(2, 120, 8)
    chain = make(1)
    costs, ranks = PrefixCosts(chain, cluster), shape(8 * laps, 8)

    def busiest(cuts):
        return np.bincount(ranks, [stage.seconds for stage in costs.stages(cuts, ranks)]).max()

    cuts = best_cuts(costs, ranks, [2**50] * 8, [1] * len(ranks))
    balanced = balance_ranks(costs, ranks, cuts, 0.0)
    assert all(a < b for a, b in pairwise([0, *balanced, len(chain)]))
    assert busiest(balanced) < busiest(cuts)


BLOCK = ["ln", "attn.qkv", "attn.out", "mlp"]
MODULES = ["t.wte", "t", *(f"t.h.{i}.{part}" for i in range(5) for part in BLOCK), "head", ""]


def test_a_stage_is_named_by_its_blocks_and_a_cut_inside_one_shows():
    describe = Blocks(MODULES).describe
    assert describe(0, 18) == "t.wte, t.h.0-3"
    assert describe(0, 12) == "t.wte, t.h.0-1, t.h.2 (to attn.qkv)"
    assert describe(12, 24) == "t.h.2 (from attn.out), t.h.3-4, head"
    assert describe(3, 5) == "t.h.0 (from attn.qkv to attn.out)"
    assert (describe(23, 24), describe(5, 5)) == ("(root)", "(empty)")
    assert Blocks(["0", "1", "2", "3"]).describe(1, 4) == "1-3"


def test_an_even_split_counts_blocks():
    assert Blocks(MODULES).even_cuts(2) == (14,)
    assert Blocks(MODULES).even_cuts(5) == (6, 10, 14, 18)
    assert Blocks(["a", "a", "a", "b"]).even_cuts(2) == (3,)
