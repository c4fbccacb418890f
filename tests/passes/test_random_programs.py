"""Random programs, cuts and schedules never differ from the unsplit model.

These are the first seeds of `python -m benchmarks.fuzz`, which runs thousands.
"""

from functools import cache

import pytest

from benchmarks.fuzz.check import check
from benchmarks.fuzz.faults import FAULTS
from benchmarks.fuzz.programs import REWRITES
from tests.ranks import on_ranks

SEEDS = range(40)
FOUND = (1017, 1334, 2650, 19850)
# From `python -m benchmarks.fuzz --plant`. A change to the generator needs new ones.
CATCHES = {
    "sliced-head": 8,
    "token-skipping": 198,
    "fusions": 19,
    "deferred-weight-gradients": 1,
    "hoisting": 28,
    "cse": 6,
}
outcome = cache(check)


def test_no_difference_in_threads(device):
    outcomes = {seed: outcome(seed, device) for seed in SEEDS}
    assert not {seed: each.difference for seed, each in outcomes.items() if each.difference}
    fired = set().union(*(each.fired for each in outcomes.values()))
    # An accelerator skips tokens only by the hundred.
    expected = set(REWRITES) if device == "cpu" else set(REWRITES) - {"token-skipping"}
    assert fired >= expected


def test_no_difference_when_run_lazily(device):
    outcomes = {seed: check(seed, device, lazy=True) for seed in SEEDS[:20]}
    assert not {seed: each.difference for seed, each in outcomes.items() if each.difference}


@pytest.mark.parametrize("seed", FOUND)
def test_programs_that_have_shown_a_fault(seed):
    assert check(seed).difference is None


@pytest.mark.parametrize("seed", SEEDS[:2])
def test_no_difference_across_processes(seed, device):
    assert [each.difference for each in on_ranks(2, check, seed, device)] == [None, None]


@pytest.mark.parametrize("rewrite", REWRITES)
def test_a_rewrite_can_be_turned_off(rewrite):
    seed = next(seed for seed in SEEDS if rewrite in outcome(seed, "cpu").fired)
    plain = check(seed, without=[rewrite])
    assert plain.difference is None and rewrite not in plain.fired


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    seed = CATCHES[fault]
    assert outcome(seed, "cpu").difference is None
    assert "is off by" in check(seed, fault=fault).difference
