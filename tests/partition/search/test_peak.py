"""What a plan's peak includes, and that the default plan keeps it small."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from torch import nn

from fxpipe import make_plan, recommend
from fxpipe.partition.hardware.devices import CATALOGUE, Cluster
from fxpipe.partition.search.driver import search
from fxpipe.partition.search.result import DoesNotFit
from tests.compare import square
from tests.partition.search.test_search import request

MIB = 2**20
H100 = CATALOGUE["H100"]
SENDING, RECEIVING = 32 * MIB, 64 * MIB  # one communicator's two ends
ROW = 2048 * 2048 * 4  # bytes, of the input and of every layer's output


def planned(devices, rows=32, layers=16, how=make_plan, trains=True, **options):
    with torch.device("meta"):
        blocks = (nn.Sequential(nn.Linear(2048, 2048), nn.Tanh()) for _ in range(layers))
        model, x = nn.Sequential(*blocks).requires_grad_(trains), torch.empty(rows, 2048, 2048)
    return how(model, x, devices=devices, **{"loss_fn": square, **options})


@cache
def default_plan(**options):
    return planned("2xH100", rows=64, **options)


def assert_no_limit_does_better(default, limited):
    """`limited` plans under a memory limit."""
    plans = [limited("1TB")]
    for share in (0.9, 0.75, 0.6):
        try:
            plans.append(limited(int(share * max(default.peak_bytes))))
        except DoesNotFit:
            break
    deadline = 1.01 * min(plan.step_seconds for plan in (default, *plans))
    assert default.step_seconds <= deadline
    assert all(plan.step_seconds > deadline for plan in plans[1:])
    return plans[0]


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.sweep
def test_no_limit_gives_a_much_smaller_peak_within_one_percent(seed):
    asked = request(seed, units=24, width=2 + seed % 2, rows=16)

    def limited(limit):
        return search(replace(asked, memory_limit=limit, suggests_limit=False))

    assert_no_limit_does_better(search(asked), limited)


@pytest.mark.parametrize("placed", [False, True])
@pytest.mark.sweep
def test_the_default_plan_gives_up_a_little_time_for_much_memory(placed):
    constraints = {"split_at": "8"} if placed else {}
    default = default_plan(**constraints)
    fastest = assert_no_limit_does_better(
        default, lambda limit: planned("2xH100", rows=64, memory_limit=limit, **constraints)
    )
    assert max(default.peak_bytes) < 0.9 * max(fastest.peak_bytes)
    assert default.forecast.limits == (int(0.9 * H100.memory),) * 2


def test_recommended_plans_have_the_small_peak_too():
    (best,) = planned("2xH100", rows=64, how=recommend, data_parallel=1)
    assert best.peak_bytes == default_plan().peak_bytes


def test_a_near_miss_of_the_default_limit_gets_a_plan_and_a_warning():
    constraints = {"split_at": "8", "microbatches": 4, "schedule": "1f1b", "recompute": False}
    peak = max(planned("2xH100", **constraints).peak_bytes)
    assert "may run out" in " ".join(
        planned([replace(H100, memory=int(peak / 0.93))] * 2, **constraints).notes
    )
    assert not planned([replace(H100, memory=int(peak / 0.89))] * 2, **constraints).notes
    with pytest.raises(DoesNotFit):
        planned([replace(H100, memory=int(peak / 0.97))] * 2, **constraints)


@pytest.mark.parametrize(
    ("trains", "sends", "receives"),
    [(True, [1, 2, 2, 3], [2, 3, 2, 1]), (False, [1, 1, 1, 3], [1, 2, 2, 1])],
)
def test_each_directed_pair_of_ranks_has_a_communicator(trains, sends, receives):
    """Neighbours pass activations and gradients, and the last rank sends its result to all."""
    constraints = {
        "split_at": ["4", "8", "12"],
        "microbatches": 4,
        "schedule": "1f1b",
        "recompute": False,
    }
    with_nccl, without = (
        planned(
            [replace(H100, asynchronous=asynchronous)] * 4, trains=trains, **constraints
        ).peak_bytes
        for asynchronous in (True, False)
    )
    assert [a - b for a, b in zip(with_nccl, without, strict=True)] == [
        SENDING * out + RECEIVING * back for out, back in zip(sends, receives, strict=True)
    ]


def test_threads_and_processes_that_share_a_device_have_no_communicators():
    own = tuple(replace(H100, name=f"cuda:{index}") for index in range(2))
    assert Cluster(own, present=True, hosts=(0, 0), one_process=False).uses_communicators
    assert Cluster(own[:1] * 2, present=True, hosts=(0, 1), one_process=False).uses_communicators
    assert not Cluster(own, present=True, hosts=(0, 0)).uses_communicators
    assert not Cluster(own[:1] * 2, True, hosts=(0, 0), one_process=False).uses_communicators


@pytest.mark.parametrize("trains", [False, True])
def test_every_process_holds_the_batch_and_the_results_once(trains):
    def peaks(rows):
        """With one row in each micro-batch, so that only the whole batch's tensors grow."""
        constraints = {"split_at": ["2", "4"], "microbatches": rows, "recompute": False}
        options = {"schedule": "1f1b", "loss_fn": lambda output: output.median(), **constraints}
        return planned("3xH100", rows, layers=6, trains=trains, **options).peak_bytes

    copies = 3 + trains  # the input, the output's pieces, their joined copy, and its gradient
    growth = [large - small for small, large in zip(peaks(8), peaks(16), strict=True)]
    assert growth == [copies * 8 * ROW] * 3
