from dataclasses import replace

import numpy as np
import pytest

from fxpipe.partition.cost.chain import Chain, ChainEdge, ChainWeight
from fxpipe.partition.cost.prefix_costs import PrefixCosts
from fxpipe.partition.hardware.devices import Cluster, Device, Link
from fxpipe.partition.schedule.actions import as_schedule, with_recomputation
from fxpipe.partition.schedule.named import SCHEDULES
from fxpipe.partition.schedule.simulate import MessageCost, StageCost, simulate

DEVICE = Device("d", 10**9, {"float32": 1}, 300.0, action_overhead=0.0, link=Link(100.0))
CHAIN = Chain(
    names=("a", "b", "c"),
    modules=("a", "b", "c"),
    seconds={DEVICE: np.ones((3, 3))},
    saved_bytes=np.array([1, 2, 4]),
    deferred_bytes=np.zeros(3),
    scratch_bytes=np.zeros(3),
    edges=(
        ChainEdge(0, (1,), 10, True),
        ChainEdge(0, (2,), 50, False),
        ChainEdge(1, (2,), 20, True),
    ),
    weights=(
        ChainWeight("tied", (25,), 100, True, False, (0, 2)),
        ChainWeight("frozen", (2,), 8, False, False, (1,)),
    ),
)


def test_a_timeline_worked_by_hand():
    stages = [
        StageCost(
            0, 1, 2, 0, saved_bytes=10, resident_bytes=100, outputs=[MessageCost(1, 0.5, 0.25)]
        ),
        StageCost(1, 3, 1, 1, input_bytes=1, saved_bytes=20, scratch_bytes=5),
    ]
    timeline = simulate(stages, SCHEDULES["1f1b"]((0, 1), 2))
    assert list(zip(timeline.log[1][::3], timeline.log[1][1::3], strict=True)) == [
        (1.75, 4.75),
        (4.75, 6.75),
        (6.75, 9.75),
        (9.75, 11.75),
    ]
    assert timeline.step_seconds == 13.75
    assert timeline.bubble == pytest.approx(1 - (6 + 10) / (2 * 13.75))
    assert timeline.peak_bytes == (120, 26)


def test_messages_queue_on_a_slow_link():
    stages = [StageCost(0, 1, 0, 0, outputs=[MessageCost(1, 5.0, 0.0)]), StageCost(1, 1, 0, 0)]
    assert simulate(stages, SCHEDULES["forward"]((0, 1), 4)).step_seconds == 1 + 4 * 5 + 1


def test_recomputation_trades_saved_bytes_for_a_forward_pass():
    stages = [StageCost(0, 1, 1, 1, input_bytes=1, saved_bytes=10)]
    schedule = SCHEDULES["fthenb"]((0,), 4)
    plain, again = simulate(stages, schedule), simulate(stages, with_recomputation(schedule, {0}))
    assert (plain.step_seconds, plain.peak_bytes) == (12, (44,))
    assert (again.step_seconds, again.peak_bytes) == (16, (14,))


def test_deferred_weight_gradients_hold_memory_and_share_one_overhead():
    stages = [StageCost(0, 1, 1, 1, overhead=0.5, saved_bytes=3, deferred_bytes=5)]
    actions = [(k, 0, int(m)) for k, m in ["F0", "I0", "F1", "I1", "W0", "W1"]]
    timeline = simulate(stages, as_schedule([actions]))
    assert (timeline.step_seconds, timeline.peak_bytes) == (6 + 5 * 0.5, (10,))


def test_a_frozen_stage_holds_nothing_and_its_backward_pass_is_free():
    stages = [StageCost(0, 1, 0, 0, overhead=0.5, input_bytes=1, saved_bytes=9)]
    timeline = simulate(stages, SCHEDULES["fthenb"]((0,), 4))
    assert (timeline.step_seconds, timeline.peak_bytes) == (6, (0,))


def test_a_value_that_skips_a_stage_goes_straight_to_its_reader():
    first, middle, last = PrefixCosts(CHAIN, Cluster((DEVICE,) * 3)).stages((1, 2), (0, 1, 2))
    assert first.outputs == [MessageCost(1, 0.1, 0.0), MessageCost(2, 0.5, 0.0)]
    assert last.gradients == [MessageCost(1, 0.2, 0.0)]  # The skipping value has no gradient.
    assert (middle.input_bytes, last.input_bytes, middle.sent_bytes) == (10, 70, 30)


def test_a_tied_weight_costs_a_second_gradient_and_on_another_device_a_copy():
    def extra(cluster, ranks, chain=CHAIN):
        home, _, reader = PrefixCosts(chain, cluster).stages((1, 2), ranks)
        return reader.resident_bytes, reader.fetch, home.give_back

    described = Cluster((DEVICE,) * 2)
    threads = replace(described, present=True)
    assert extra(described, (0, 1, 1)) == (200, 1.0, 2.0)
    assert extra(threads, (0, 1, 1)) == extra(described, (0, 1, 0)) == (100, 0.0, 1.0)

    tied, *others = CHAIN.weights
    whole, half = replace(tied, readers=(0,)), replace(tied, nbytes=50)
    sliced = replace(CHAIN, weights=(whole, *others), slices=(half,))
    assert extra(described, (0, 1, 1), sliced) == (100, 0.5, 1.0)
    assert extra(threads, (0, 1, 1), sliced) == (0, 0.0, 0.0)


@pytest.mark.parametrize(
    ("options", "nbytes"), [({}, 408), ({"optimizer_slots": 0}, 208), ({"backward": False}, 108)]
)
def test_only_trainable_weights_have_gradients_and_optimizer_state(options, nbytes):
    (stage,) = PrefixCosts(CHAIN, Cluster((DEVICE,)), **options).stages((), (0,))
    assert stage.resident_bytes == nbytes
