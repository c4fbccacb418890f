import random
import re
from dataclasses import replace
from itertools import combinations

import pytest

from benchmarks.chains import random_problem
from benchmarks.search import gap, small_request
from fxpipe.partition.hardware.devices import Cluster
from fxpipe.partition.plan import Plan
from fxpipe.partition.schedule.actions import forwards_first
from fxpipe.partition.schedule.named import SCHEDULES, schedule_names
from fxpipe.partition.schedule.validation import validate
from fxpipe.partition.search import driver
from fxpipe.partition.search.driver import search
from fxpipe.partition.search.request import SearchRequest
from fxpipe.partition.search.space import PlanCandidate, SearchSpace

TRAINING = [name for name in schedule_names() if name != "forward"]


def request(seed=1, units=10, width=2, rows=8, **constraints):
    chain, cluster = random_problem(seed, units, width)
    return SearchRequest(chain, rows, cluster, **constraints)


@pytest.fixture
def short_search(monkeypatch):
    """For tests of what must hold for any plan, however long the search went on."""
    monkeypatch.setattr(driver, "_LARGE_BUDGET", driver._BUDGET)


def cuts_of(plan):
    return tuple(int(stage.start.removeprefix("unit")) for stage in plan.stages[1:])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sweep
def test_the_search_is_within_one_percent_of_brute_force(seed):
    assert 0 <= gap(small_request(seed, tight=False)) <= 0.01


@pytest.mark.parametrize("seed", range(12))
def test_the_bound_that_prunes_the_search_is_never_too_high(seed):
    rng, space = random.Random(seed), SearchSpace(request(seed, 8, backward=seed % 4 > 0))
    for ranks in space.request.placements(8):
        count = rng.choice([1, 3, 8])
        cuts = rng.choice(list(combinations(range(1, 8), len(ranks) - 1)))
        again = frozenset(s for s in range(len(ranks)) if seed % 4 and rng.random() < 0.3)
        for order in space.schedules(count, ranks):
            choice = PlanCandidate(count, ranks, cuts, order, again)
            assert space.lower_bounds(choice, [cuts])[0] <= space.evaluate(choice).seconds + 1e-9


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.usefixtures("short_search")
def test_any_mix_of_constraints_gives_a_valid_plan_that_honours_them(seed):
    rng = random.Random(seed)
    width = rng.randint(1, 4)
    units = rng.choice([width + 1, 9, 40])
    asked = request(
        seed,
        units,
        width,
        rows=rng.randint(1, 9),
        backward=rng.random() < 0.85,
        loss_mixes_rows=rng.random() < 0.3,
        barrier=rng.random() < 0.3,
        microbatches=rng.choice([None, 1, 3, 50]),
        schedule=rng.choice(TRAINING),
        cuts=tuple(sorted(rng.sample(range(1, units), rng.randint(0, width - 1)))),
        recompute=rng.choice([None, False, True]),
    )
    plan = search(asked)
    validate(plan.actions, plan.ranks, plan.microbatches, asked.backward)
    assert Plan.from_json(plan.to_json()) == plan
    assert set(plan.ranks) == set(range(width))
    assert set(asked.cuts) <= set(cuts_of(plan))
    assert plan.microbatches == min(asked.microbatches or plan.microbatches, asked.rows)
    assert plan.stages[-1].recompute == (asked.backward and bool(asked.recompute))
    if not asked.backward:
        assert plan.schedule == "forward"
    elif asked.barrier:
        assert forwards_first(plan.actions)
    elif asked.schedule != "auto":
        assert plan.schedule == asked.schedule


@pytest.mark.parametrize("schedule", TRAINING)
@pytest.mark.parametrize(
    ("ranks", "cuts"), [((0, 1), (4,)), ((0, 1, 1, 0), (0, 5, 5)), ((1, 0, 1), (3, 10))]
)
def test_a_given_placement_is_kept_under_every_schedule(schedule, ranks, cuts):
    plan = search(request(ranks=ranks, cuts=cuts, schedule=schedule))
    validate(plan.actions, ranks, plan.microbatches)
    homes = [f"layers.{unit}.weight" for unit in range(cuts[0])]
    assert (plan.ranks, plan.stages[0].parameters) == (ranks, homes)


def test_the_same_request_gives_the_same_plan_from_few_chains():
    asked, calls = request(units=30, rows=256), []
    plan = search(replace(asked, chain=lambda count: calls.append(count) or asked.chain(count)))
    assert plan == search(asked)
    assert len(calls) == len(set(calls)) <= 5


@pytest.mark.usefixtures("short_search")
def test_users_can_pass_their_own_schedule():
    lists = [[(str(k), s, m) for k, s, m in row] for row in SCHEDULES["zb-v"]((0, 1, 1, 0), 5)]
    plan = search(request(schedule=lists))
    assert (plan.schedule, plan.ranks, plan.microbatches) == ("custom", (0, 1, 1, 0), 5)
    assert [list(row) for row in plan.actions] == lists
    assert search(request(schedule=lists, rows=3)).microbatches == 3

    by_function, by_name = (search(request(schedule=s)) for s in (SCHEDULES["1f1b"], "1f1b"))
    assert by_function.actions == by_name.actions
    with pytest.raises(ValueError, match="deadlocks"):
        search(request(schedule=[row[::-1] for row in lists]))


@pytest.mark.usefixtures("short_search")
def test_a_loss_that_mixes_rows_costs_a_forward_pass_unless_forwards_come_first():
    def seconds(**options):
        return search(request(cuts=(5,), microbatches=4, **options)).step_seconds

    assert seconds(schedule="fthenb", loss_mixes_rows=True) == seconds(schedule="fthenb")
    assert seconds(schedule="1f1b", loss_mixes_rows=True) == pytest.approx(
        seconds(schedule="1f1b") + seconds(backward=False), rel=0.05
    )
    assert forwards_first(search(request(loss_mixes_rows=True)).actions)


def test_within_a_limit_recomputation_is_used_only_where_memory_needs_it():
    free = request(units=12, width=3, schedule="1f1b", microbatches=8, cuts=(6, 10))
    plan = search(replace(free, memory_limit="1TB"))
    assert not any(stage.recompute for stage in plan.stages)
    limited = search(replace(free, memory_limit=plan.peak_bytes[0] - 1))
    assert [stage.recompute for stage in limited.stages] == [True, False, False]
    assert max(limited.peak_bytes) < plan.peak_bytes[0]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.usefixtures("short_search")
def test_when_nothing_fits_the_error_names_a_limit_that_does(seed):
    asked = request(seed, units=[6, 25][seed % 2], width=2 + seed % 3, memory_limit="1MB")
    with pytest.raises(ValueError, match=r"MiB over its limit.*about \d+ devices") as error:
        search(asked)
    enough = int(re.search(r"memory_limit of (\d+)", str(error.value))[1])
    assert max(search(replace(asked, memory_limit=enough)).peak_bytes) <= enough


def test_the_table_says_when_pipelining_cannot_help():
    asked = request()
    costly = replace(asked.cluster.devices[0], action_overhead=10.0)

    def chain(count):
        plain = asked.chain(count)
        return replace(plain, seconds={costly: plain.seconds[asked.cluster.devices[0]]})

    plan = search(SearchRequest(chain, 8, Cluster((costly,) * 2)))
    assert (len(plan.stages), plan.microbatches, plan.schedule) == (2, 1, "1f1b")
    assert "cannot speed this up" in str(plan)


def test_threads_gain_nothing_from_overlapping_python():
    asked = request(seed=0, microbatches=8, schedule="1f1b")
    threads = replace(asked.cluster, devices=asked.cluster.devices[:1] * 2, present=True)

    def all_python(count):
        chain = asked.chain(count)
        return replace(chain, python_seconds=tuple(chain.seconds[threads.devices[0]].sum(axis=0)))

    free = search(replace(asked, cluster=threads))
    locked = search(replace(asked, cluster=threads, chain=all_python))
    assert free.step_seconds < 0.7 * free.one_rank_seconds
    assert locked.step_seconds == pytest.approx(locked.one_rank_seconds, rel=0.03)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"units": 3, "width": 4}, "at most 3 stages.*4 devices"),
        ({"cuts": (2, 4)}, "3 stages.*too many for 2 devices"),
        ({"cuts": (0,)}, "do not divide"),
        ({"cuts": (5, 3), "width": 3}, "do not divide"),
        ({"cuts": (5,), "ranks": (0, 0)}, "each needs a stage"),
        ({"microbatches": 0}, "microbatches=0"),
        ({"microbatches": 2.5}, "microbatches=2.5"),
        ({"schedule": "1f2b"}, "Did you mean '1f1b'"),
        ({"schedule": "forward"}, "no backward pass"),
        ({"schedule": []}, "never runs stage 0"),
        ({"memory_limit": "lots"}, "not a size"),
    ],
)
def test_bad_requests_say_what_is_wrong(options, message):
    with pytest.raises(ValueError, match=message):
        search(request(**options))


def test_extra_stages_need_a_multiple_of_the_ranks_or_a_schedule_for_them():
    assert cuts_of(search(request(cuts=(2, 4, 7)))) == (2, 4, 7)
    assert search(request(cuts=(2, 4), schedule="interleaved")).ranks == (0, 1, 0)
