import random

import pytest

from fxpipe.partition.schedule.actions import (
    as_schedule,
    completion_order,
    forwards_first,
    recomputing_stages,
    with_recomputation,
)
from fxpipe.partition.schedule.greedy import greedy_forward_schedule, greedy_schedule
from fxpipe.partition.schedule.named import SCHEDULES, canonical_name, looped, v_shaped
from fxpipe.partition.schedule.simulate import MessageCost, StageCost, simulate, uniform_stages
from fxpipe.partition.schedule.validation import validate


def random_placement(rng):
    width = rng.randint(1, 5)
    ranks = [*range(width), *(rng.randrange(width) for _ in range(rng.randint(0, 7)))]
    rng.shuffle(ranks)
    return rng.choice([tuple(ranks), looped(len(ranks), width), v_shaped(len(ranks), width)])


def written(*rows):
    """A schedule from text: "F01" is the forward pass of stage 0 on micro-batch 1."""
    return as_schedule([[(k, int(s), int(m)) for k, s, m in row.split()] for row in rows])


@pytest.mark.parametrize("name", SCHEDULES)
def test_every_generator_is_valid_for_any_placement_and_count(name):
    rng = random.Random(name)
    for _ in range(80):
        ranks, count = random_placement(rng), rng.randint(1, 13)
        schedule = SCHEDULES[name](ranks, count)
        again = {s for s in range(len(ranks)) if name != "forward" and rng.random() < 0.3}
        schedule = with_recomputation(schedule, again)
        validate(schedule, ranks, count, backward=name != "forward")
        assert recomputing_stages(schedule) == again


@pytest.mark.parametrize("seed", range(4))
def test_greedy_schedules_are_valid_and_replay_to_the_same_timeline(seed):
    rng = random.Random(seed)
    for _ in range(60):
        ranks, count = random_placement(rng), rng.randint(1, 9)
        stages = [
            StageCost(
                rank,
                *(rng.choice([0.0, 1.0, rng.random()]) for _ in range(3)),
                overhead=rng.choice([0.0, 0.1]),
                saved_bytes=rng.randint(0, 9),
                deferred_bytes=rng.randint(0, 9),
                outputs=[MessageCost(t, rng.random(), 0.1) for t in range(s + 1, len(ranks))][::2],
                fetch=rng.choice([0.0, 0.0, 3.0]),
            )
            for s, rank in enumerate(ranks)
        ]
        depth = rng.choice([0.1, 1.0, 2.0, float("inf")])
        limits = [rng.randint(1, 60) for _ in set(ranks)]
        again = {s for s in range(len(ranks)) if rng.random() < 0.3}
        timeline = greedy_schedule(
            stages, count, depth, limits, again, split_backward=rng.random() < 0.7
        )
        validate(timeline.schedule, ranks, count)
        assert forwards_first(timeline.schedule) or depth != float("inf")
        replayed = simulate(stages, timeline.schedule)
        assert replayed.peak_bytes == timeline.peak_bytes
        assert replayed.step_seconds == pytest.approx(timeline.step_seconds)


@pytest.mark.parametrize("limit", [2, 3, 5, 8])
def test_a_greedy_schedule_trades_time_for_the_memory_it_is_given(limit):
    stages = uniform_stages(v_shaped(8, 4))
    limited, free = greedy_schedule(stages, 12, 2.0, [limit] * 4), greedy_schedule(stages, 12, 2.0)
    assert max(limited.peak_bytes) <= limit < max(free.peak_bytes)
    assert limited.step_seconds >= free.step_seconds


@pytest.mark.parametrize(("p", "m"), [(2, 4), (3, 7), (4, 8), (4, 11), (8, 32)])
def test_uniform_costs_give_the_published_idle_shares(p, m):
    def run(name, ranks):
        return simulate(uniform_stages(ranks), SCHEDULES[name](ranks, m))

    plain = looped(p, p)
    for name in ("forward", "fthenb", "1f1b"):
        assert run(name, plain).bubble == pytest.approx((p - 1) / (m + p - 1))
    for laps in (2, 3):
        bubble = run("interleaved", looped(laps * p, p)).bubble
        assert bubble == pytest.approx((p - 1) / (laps * m + p - 1))
    assert run("zb-h1", plain).bubble == pytest.approx((p - 1) / (3 * m + p - 1))
    # Within one step, all that is left of ZB-V's bubble is the wait for the first micro-batch.
    zb_v = run("zb-v", v_shaped(2 * p, p))
    assert zb_v.bubble == pytest.approx((p - 1) / (6 * m + p - 1))

    assert run("fthenb", plain).peak_bytes == (m,) * p
    assert run("1f1b", plain).peak_bytes == tuple(range(p, 0, -1))
    assert run("zb-h1", plain).peak_bytes == (p,) * p
    assert max(zb_v.peak_bytes) == 2 * p  # Its stages are half the size.


def test_the_drawn_schedules():
    assert SCHEDULES["1f1b"]((0, 1), 3) == written(
        "F00 F01 B00 F02 B01 B02", "F10 B10 F11 B11 F12 B12"
    )
    assert SCHEDULES["zb-h1"]((0, 1), 3) == written(
        "F00 F01 I00 W00 F02 I01 W01 I02 W02", "F10 I10 F11 I11 W10 F12 I12 W11 W12"
    )
    assert forwards_first(SCHEDULES["interleaved"](looped(8, 4), 4))
    assert not forwards_first(SCHEDULES["interleaved"](looped(8, 4), 5))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (["F00", "F10 B10"], r"lacks B\(stage 0, micro-batch 0\)"),
        (["F00 I00", "F10 B10"], r"lacks W\(stage 0"),
        (["F00 B00 W00", "F10 B10"], r"has W\(stage 0.*B already"),
        (["F00 F00 B00", "F10 B10"], r"F\(stage 0.* twice"),
        (["F00 B00 F10", "B10"], r"Rank 0.*F\(stage 1.*lives on rank 1"),
        (["F00 B00 F03", "F10 B10"], "micro-batches run from 0 to 0"),
        (["F00 B00 F20", "F10 B10"], "stages run from 0 to 1"),
        (["F00 W00 I00", "F10 B10"], r"deadlocks.*W\(stage 0.*waits for I"),
        (["F00 B00 R00", "F10 B10"], r"deadlocks.*B\(stage 0.*waits for R"),
        (["B00 F00", "F10 B10"], "deadlocks"),
    ],
)
def test_the_validator_names_the_faulty_action(rows, message):
    with pytest.raises(ValueError, match=message):
        validate(written(*rows), (0, 1), 1)


def test_the_validator_finds_ranks_that_wait_for_each_other():
    schedule = written("F00 B00 F01 B01", "F10 F11 B10 B11")
    with pytest.raises(ValueError, match=r"rank 0 is at B\(stage 0.*rank 1 is at F\(stage 1"):
        validate(schedule, (0, 1), 2)


def test_actions_complete_in_time_order_and_after_what_they_wait_for():
    schedule = written("F00 F01 B00 B01", "F10 B10 F11 B11")
    (expected,) = written("F00 F01 F10 B10 B00 F11 B11 B01")
    assert completion_order(schedule, seconds=(1.0, 3.0)) == list(expected)
    instant = completion_order(schedule, seconds=(0.0, 0.0))
    for chain in (*schedule, *written("F00 F10 B10 B00", "F01 F11 B11 B01")):
        assert [action for action in instant if action in chain] == list(chain)


@pytest.mark.parametrize("lists", [7, [3], [[("X", 0, 0)]], [[("F", 0)]], [[("F", 0.5, 0)]]])
def test_malformed_action_lists_are_refused(lists):
    with pytest.raises(ValueError, match="is not a"):
        as_schedule(lists)


def test_names_ignore_case_and_punctuation():
    spellings = ["GPipe", "F-then-B", "1F1B", "VPP", "ZB_H1", "zbv", " Auto "]
    names = ["fthenb", "fthenb", "1f1b", "interleaved", "zb-h1", "zb-v", "auto"]
    assert list(map(canonical_name, spellings)) == names
    with pytest.raises(ValueError, match="Did you mean 'interleaved'"):
        canonical_name("interleave")


def test_a_forward_pass_does_not_keep_a_heavy_last_stage_waiting():
    ranks = v_shaped(4, 2)
    stages = [StageCost(rank, t, 0, 0) for rank, t in zip(ranks, (0, 1, 1, 2), strict=True)]
    timeline = greedy_forward_schedule(stages, 2)
    validate(timeline.schedule, ranks, 2, backward=False)
    assert (
        timeline.step_seconds == 6 < simulate(stages, SCHEDULES["forward"](ranks, 2)).step_seconds
    )
