"""Plans start from the memory that is free, on simulated devices that can run out of it."""

import copy
import gc
from dataclasses import replace

import pytest
import torch
from torch import nn

from fxpipe import auto_pipeline, make_plan
from fxpipe.partition.hardware.devices import CATALOGUE, Cluster
from fxpipe.partition.hardware.free_memory import with_free_memory
from fxpipe.partition.hardware.resolve import resolve_cluster
from tests import simulated
from tests.compare import check_step, square
from tests.simulated.pools import in_simulation, on_simulated_ranks

MIB = 2**20
DEVICES = ["sim:0", "sim:1"]


def mlp(width=32, layers=16):
    torch.manual_seed(0)
    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(layers))
    return nn.Sequential(*blocks).double()


def batch():
    """1 MiB, and each layer saves as much."""
    return torch.randn(16, 256, 32, dtype=torch.float64)


def occupy(mebibytes, device):
    return torch.empty(mebibytes * MIB, dtype=torch.uint8, device=device)


def clear():
    gc.collect()
    torch.sim.empty_cache()


@pytest.mark.parametrize("occupant", ["another process", "another model", "a later model"])
@in_simulation
def test_training_fits_beside_whatever_else_is_on_the_device(occupant):
    def train(occupied):
        model, x, others = mlp(), batch(), []
        twin, taken = copy.deepcopy(model), occupied * (occupant == "another process")
        constraints = {"loss_fn": square, "schedule": "fthenb", "microbatches": 16, "split_at": "8"}
        clear()
        with simulated.limit_memory(32 * MIB, taken * MIB, DEVICES):
            if occupant == "another model":
                others = [occupy(occupied, device) for device in DEVICES]
            pipe = auto_pipeline(model, devices=DEVICES, **constraints)
            if occupant == "a later model":
                others = [occupy(occupied, device) for device in DEVICES]
            check_step(pipe, twin, x)
        del others
        return pipe.plan

    alone, crowded = train(0), train(26)
    assert max(crowded.peak_bytes) < 6 * MIB < max(alone.peak_bytes)


@in_simulation
def test_the_models_own_weights_and_the_cache_count_as_free():
    def free(model):
        return with_free_memory(resolve_cluster("sim:1"), model).devices[0].free / MIB

    clear()
    with simulated.limit_memory(100 * MIB, taken=20 * MIB):
        empty = free(mlp())
        assert 75 < empty <= 80
        model = mlp(512, 5).to("sim:1")  # 10 MiB, and as much in gradients
        square(model(torch.ones(1, 512, dtype=torch.float64, device="sim:1"))).backward()
        occupy(30, "sim:1")  # which the allocator then keeps
        assert free(model) == pytest.approx(empty, abs=1)
        assert free(mlp()) == pytest.approx(empty - 20, abs=1)
        shared = with_free_memory(resolve_cluster(["sim:1"] * 2), model)
        assert shared.devices[0].free / MIB == pytest.approx(empty / 2, abs=1)


@in_simulation
def test_the_error_says_how_much_was_free():
    clear()
    with (
        simulated.limit_memory(100 * MIB, taken=90 * MIB),
        pytest.raises(ValueError, match=r"had (9|10) MiB free of its 100 MiB on sim:"),
    ):
        make_plan(mlp(512, 4), torch.ones(4, 512).double(), devices=DEVICES, loss_fn=square)


def limits_beside_another_process(**sizes):
    taken = 60 * 2**30 if simulated.own_device().index == 1 else 0
    with simulated.limit_memory(80 * 2**30, taken):
        pipe = auto_pipeline(mlp(layers=4), batch()[:4], loss_fn=square, **sizes)
    return [round(limit / 2**30) for limit in pipe.plan.forecast.limits]


@pytest.mark.parametrize(("sizes", "limits"), [({}, [72, 18]), ({"data_parallel": 2}, [18])])
@pytest.mark.sweep
def test_each_process_reports_its_own_device_and_replicas_take_the_least(sizes, limits):
    for found in on_simulated_ranks(2, limits_beside_another_process, **sizes):
        assert found == pytest.approx(limits, abs=1)


def test_devices_that_differ_only_in_free_memory_are_priced_once():
    cluster = Cluster(tuple(replace(CATALOGUE["H100"], free=gib * 2**30) for gib in (20, 70)))
    assert len(set(cluster.devices)) == 1
    plan = make_plan(mlp(layers=4), batch(), devices=cluster, loss_fn=square)
    assert plan.forecast.limits == (18 * 2**30, 63 * 2**30)
