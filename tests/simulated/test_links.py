"""A link breaks or sticks under NCCL's rules, and what the processes release afterwards."""

import gc
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

from fxpipe import RankFailure, auto_pipeline
from tests import simulated
from tests.comm.test_launch import torchrun
from tests.comm.test_rank_failures import short_timeout
from tests.compare import assert_same_state, check_step, spread, square
from tests.models import Layer, Net, rows
from tests.ranks import free_port, on_ranks, rank
from tests.runtime.replicas.test_data_parallel import check
from tests.simulated.pools import on_simulated, on_simulated_ranks

FAULTS = {"broken": simulated.break_link, "stuck": simulated.stall_link}


def tempered(net, x):
    """The temperature is read in the tail, and gets its gradient before the stages end."""
    return square(net.plain(x)) * net.temperature


def fails_and_recovers(fault, culprit, operation, after=0, reads_values=False, **options):
    device = simulated.own_device()
    body = (lambda layer, y: y * (y.sum().item() != 7)) if reads_values else lambda layer, y: y
    model = Net(tempered, lambda: Layer(body))
    model.temperature = 2.0 if options else nn.Parameter(torch.tensor(2.0, dtype=torch.float64))
    count = 1 if reads_values else 2
    pipe, twin = spread(model, device, example_args=rows(device), microbatches=count, **options)
    replicated = pipe.data_size > 1

    def step():
        if replicated:
            check(pipe, twin, [rows(device)], 3)
        else:
            check_step(pipe, twin, rows(device), loss_fn=lambda loss: loss)

    step()
    if rank() == culprit:
        FAULTS[fault](after=after, only=operation)
    with short_timeout(pipe, 3 if fault == "stuck" else 600), pytest.raises(RankFailure) as caught:
        pipe.train_step(rows(device, 3 if replicated else 6))
    if "have been cleared" in "".join(getattr(caught.value, "__notes__", ())):
        assert all(parameter.grad is None for parameter in pipe.parameters())
        twin.zero_grad()
    else:
        assert_same_state(pipe, twin)  # the first step's, and nothing of this one
    step()
    return caught.value


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("culprit", "operation", "after"), [(1, "recv", 0), (0, "recv", 2), (2, "send", 1)]
)
@pytest.mark.sweep
def test_every_rank_raises_and_keeps_no_gradient_of_the_step(fault, culprit, operation, after):
    for error in on_simulated_ranks(4, fails_and_recovers, fault, culprit, operation, after):
        assert isinstance(error, TimeoutError) == (fault == "stuck"), error


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize(
    ("operation", "options"),
    [
        ("all_gather", dict(data_parallel=2)),
        ("all_reduce", dict(data_parallel=2, after=2)),
        ("all_gather", dict(data_parallel=2, fsdp=True)),
        ("reduce_scatter", dict(data_parallel=2, fsdp=True)),
    ],
    ids=str,
)
@pytest.mark.sweep
def test_a_failed_collective_raises_on_every_rank(fault, operation, options):
    on_simulated_ranks(4, fails_and_recovers, fault, 1, operation, **options)


@pytest.mark.slow
def test_a_host_that_is_blocked_behind_a_stuck_link_is_released():
    on_simulated_ranks(4, fails_and_recovers, "stuck", 1, "recv", reads_values=True)


def gathers_garbage():
    device = simulated.own_device()
    pipe, _ = spread(Net(), device, loss_fn=square)
    pipe.train_step(rows(device))
    pipe.full_state_dict()
    if rank() == 0:
        simulated.break_link(only="recv")
    with pytest.raises(RankFailure):
        pipe.full_state_dict()


def test_weights_that_came_over_a_broken_link_are_not_returned():
    on_simulated_ranks(4, gathers_garbage)


def communicators_of_each_step():
    gc.collect()
    device, before, found = simulated.own_device(), simulated.communicators(), []
    pipe = auto_pipeline(Net(), loss_fn=square, microbatches=2, schedule="1f1b")

    def note(*action):
        found.append(simulated.communicators() - before)
        return torch.enable_grad()

    pipe._engine.runner.observer = note
    pipe.train_step(rows(device))
    return found[0], simulated.communicators() - before


def test_a_plans_pairs_are_connected_before_its_first_action():
    """Neighbours in both directions, and the last rank to all for the loss."""
    found = on_simulated_ranks(4, communicators_of_each_step)
    assert found == [(3, 3), (5, 5), (4, 4), (4, 4)]


def threads():
    gc.collect()
    return len(os.listdir("/proc/self/task"))


def settles_to(count):
    """Threads end a moment after they are told to."""
    for _ in range(100):
        if threads() <= count:
            return True
        time.sleep(0.05)
    return False


def drops_pipelines(device, **options):
    def use():
        pipe = auto_pipeline(Net(), rows(device), loss_fn=square, microbatches=2, **options)
        pipe.train_step(rows(device))
        return pipe

    gc.collect()
    communicators = simulated.communicators()
    pipe = use()
    with_one = threads()
    del pipe
    use()
    assert settles_to(with_one - 1)
    assert simulated.communicators() == communicators


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="counts threads in /proc")
@pytest.mark.parametrize("options", [{}, dict(data_parallel=2, fsdp=True)])
@pytest.mark.sweep
def test_a_dropped_pipeline_releases_its_groups_and_threads(options):
    on_simulated_ranks(4, drops_pipelines, "sim:0", **options)
    on_ranks(4, drops_pipelines, "cpu", **options)
    if not options:
        on_simulated(drops_pipelines, "sim:0")


@pytest.mark.slow
def test_an_error_in_the_script_ends_the_job():
    """Rank 0's default group has an operation that rank 1 will never join."""
    script = """
import torch, torch.distributed as dist
from tests import simulated
simulated.install()
from fxpipe import auto_pipeline
from tests.models import Net
auto_pipeline(Net())
x = torch.ones(1, device=simulated.own_device())
dist.all_reduce(x)
if dist.get_rank() == 0:
    dist.all_reduce(x, async_op=True)
    raise KeyError("the script's own error")
import signal; signal.pause()
"""
    where = "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--nproc-per-node=2"
    launcher = torchrun(*where, "--no-python", sys.executable, "-c", script)
    try:
        _, errors = launcher.communicate(timeout=120)
    except subprocess.TimeoutExpired:
        launcher.terminate()
        raise
    assert launcher.returncode != 0 and "the script's own error" in errors
