"""What the planner counts for tensor ranks and replicas, and which layout it recommends."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch import nn

from fxpipe import Device, Link, Plan, make_plan, recommend
from fxpipe.partition import planner
from fxpipe.partition.hardware.devices import CATALOGUE
from fxpipe.partition.hardware.resolve import resolve_cluster
from fxpipe.partition.parallelism import Parallelism, mesh_shape
from fxpipe.partition.schedule.named import SCHEDULES
from fxpipe.partition.schedule.simulate import simulate, uniform_stages
from fxpipe.partition.search.result import DoesNotFit
from tests import transformer
from tests.compare import square
from tests.models import tokens

WIDTH, DEPTH, TOKENS = 1024, 4, 512
PLAN = {"*.up": "colwise", "*.down": "rowwise"}
WEIGHTS = DEPTH * 2 * 4 * WIDTH**2 * 2  # bytes
ACTIVATION = TOKENS * WIDTH * 2  # bytes per row
COMMUNICATOR = 576 * 2**20  # bytes, for a data-parallel or tensor-parallel group


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x.tanh()).relu())


def planned(devices, batch=2, how=make_plan, **options):
    with torch.device("meta"):
        model = nn.Sequential(*(Block() for _ in range(DEPTH))).to(torch.bfloat16)
        x = torch.empty(batch, TOKENS, WIDTH, dtype=torch.bfloat16)
    return how(model, x, devices=devices, loss_fn=square, tp_plan=PLAN, **options)


@pytest.fixture(scope="module")
def alone():
    return planned("1xH100", microbatches=1)


def weights_of(plan):
    """With their gradients and state, and what the batch adds."""
    return sum(part.resident_bytes for part in plan.forecast.parts)


def test_tensor_ranks_divide_the_weights_and_reduce_the_activations(alone):
    plan = planned("4xH100", tensor_parallel=4, microbatches=1)
    assert weights_of(alone) - weights_of(plan) == 4 * WEIGHTS * 3 // 4
    # An all-reduce sends 2 * 3/4 of a tensor. The first block's input needs no gradient.
    assert plan.stages[0].tensor_bytes == (2 * DEPTH - 1) * 1.5 * 2 * ACTIVATION
    assert "1 data x 4 tensor x 1 pipeline = 4 devices" in str(plan)
    assert Plan.from_json(plan.to_json()) == plan

    slow = replace(CATALOGUE["H100"], link=Link(1e9))
    on_slow_links = planned([slow] * 4, tensor_parallel=4, microbatches=1)
    wire = plan.stages[0].tensor_bytes / 1e9
    assert on_slow_links.step_seconds == pytest.approx(plan.step_seconds + wire, rel=0.05)

    by_sequence = planned("4xH100", tensor_parallel=4, sequence_parallel=True, microbatches=1)
    assert by_sequence.peak_bytes < plan.peak_bytes
    assert by_sequence.stages[0].tensor_bytes == pytest.approx(plan.stages[0].tensor_bytes, rel=0.2)


def test_replicas_reduce_once_and_fsdp_divides_what_lasts(alone):
    copies = planned("8xH100", data_parallel=8, microbatches=1)
    sharded = planned("8xH100", data_parallel=8, fsdp=True, microbatches=1)
    assert copies.peak_bytes[0] == alone.peak_bytes[0] + COMMUNICATOR
    assert copies.peak_bytes[0] - sharded.peak_bytes[0] == (4 - 2 - 4 / 8) * WEIGHTS
    for plan in (copies, sharded):
        assert plan.stages[0].replica_bytes == 2 * WEIGHTS * 7 / 8
        wire = plan.stages[0].replica_bytes / CATALOGUE["H100"].link.bandwidth
        assert plan.step_seconds - alone.step_seconds == pytest.approx(wire, rel=0.15)


def test_a_stages_reduction_overlaps_the_stages_before_it():
    def seconds(*reductions):
        pairs = zip(uniform_stages((0, 0)), reductions, strict=True)
        stages = [stage._replace(reduce=reduce) for stage, reduce in pairs]
        return simulate(stages, SCHEDULES["fthenb"]((0, 0), 1)).step_seconds

    assert [seconds(0, 0), seconds(0, 2), seconds(2, 0), seconds(1, 3)] == [6, 6, 8, 8]


@pytest.mark.parametrize(
    ("given", "shape"),
    [
        ((None, None, None), (8, 1, 1)),
        ((None, 2, 2), (2, 2, 2)),
        ((2, None, None), (2, 4, 1)),
        ((2, None, 2), (2, 2, 2)),
        ((None, 3, 4), (1, 3, 4)),
    ],
)
def test_the_pipeline_takes_the_devices_left_or_else_the_replicas_do(given, shape):
    assert mesh_shape(8, *given) == shape


def test_groups_that_leave_a_host_use_the_network():
    card, layout = CATALOGUE["H100"], Parallelism(data=2, tensor=8)
    assert (layout.tensor_ring(card).link, layout.data_ring(card).link) == (card.link, card.network)
    pipeline = layout.pipeline(resolve_cluster("32xH100"))
    assert (len(pipeline), pipeline.link(0, 1)) == (2, card.network)


def test_the_recommendation_is_the_best_of_all_layouts():
    def sizes(plan):
        return plan.data_parallel, plan.tensor_parallel, plan.pipeline_parallel

    card = Device("card", 2**34, {"bfloat16": 2e13}, 1e12, link=Link(2e9, 1e-5))
    (best,) = planned([card] * 4, 16, recommend, top=1)
    every = [
        planned([card] * 4, 16 // d, data_parallel=d, tensor_parallel=t, sequence_parallel=True)
        for d, t in ((1, 1), (1, 2), (1, 4), (2, 1), (2, 2), (4, 1))
    ]
    fastest = min(every, key=lambda plan: plan.step_seconds)
    assert (sizes(best), best.step_seconds) == (sizes(fastest), fastest.step_seconds)


def test_the_recommendation_respects_memory_and_given_sizes():
    assert planned("4xH100", 256, recommend, top=1)[0].data_parallel == 4
    limit = 600 * 2**20 + 2 * COMMUNICATOR
    plans = planned("4xH100", 256, recommend, memory_limit=limit, tensor_parallel=2)
    assert plans == sorted(plans, key=lambda plan: plan.step_seconds)
    assert all(plan.tensor_parallel == 2 and max(plan.peak_bytes) <= limit for plan in plans)
    with pytest.raises(DoesNotFit, match=r"No layout of 4 devices fits.*would fit"):
        planned("4xH100", 4, recommend, memory_limit="10MB")


@pytest.mark.parametrize(
    ("how", "options", "message"),
    [
        (make_plan, dict(tensor_parallel=4), "multiple of 4 devices, not 6"),
        (make_plan, dict(data_parallel=2, pipeline_parallel=2), "is 4 devices, not 6"),
        (make_plan, dict(data_parallel=0), "data_parallel=0"),
        (recommend, dict(tensor_parallel=4), "No layout of 6 devices"),
        (recommend, dict(top=0), "top=0"),
    ],
)
def test_sizes_that_miss_the_devices_are_refused(how, options, message):
    with pytest.raises(ValueError, match=message):
        planned("6xH100", 2, how, **options)


def test_tensor_ranks_save_only_their_share_of_the_logits():
    def saved_by_the_loss(devices, **options):
        options |= dict(devices=devices, microbatches=1, schedule="1f1b")
        with patch.object(planner, "search", wraps=planner.search) as search:
            make_plan(transformer.Transformer(depth=1), tokens(), **options)
        return search.call_args.args[0].chain(1).saved_bytes[-1]

    sharded = saved_by_the_loss("2xH100", tensor_parallel=2, tp_plan=transformer.PLAN)
    assert sharded == pytest.approx(saved_by_the_loss("1xH100") / 2, rel=0.01)
