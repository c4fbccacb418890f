"""Training on all of this machine's GPUs. If there is only one, two ranks share it."""

import copy

import pytest
import torch

from fxpipe import auto_pipeline
from tests import simulated
from tests.compare import assert_same_weights, check_step
from tests.gpu.support import gpt2, own_loss, python, text
from tests.ranks import free_port


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
def test_threads(schedule, accelerators):
    first, ranks = accelerators[0], max(len(accelerators), 2)
    model = gpt2(depth=ranks)
    twin = copy.deepcopy(model).to(first)
    devices = None if len(accelerators) > 1 else [first] * ranks
    pipe = auto_pipeline(model, devices=devices, schedule=schedule, microbatches=2, timeout=60)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (pipe, twin)]
    for _ in range(2):
        check_step(pipe, twin, **text(first), loss_fn=own_loss)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(pipe, twin)
    assert pipe.plan.pipeline_parallel == ranks


@pytest.mark.slow
def test_torchrun(accelerators):
    """With a GPU for each process, they talk over NCCL."""
    size = max(len(accelerators), 2)
    where = "--master-addr=127.0.0.1", f"--master-port={free_port()}", f"--nproc-per-node={size}"
    flags = ["--simulated"] if simulated.installed() else []
    output = python("-m", "torch.distributed.run", *where, "-m", "tests.gpu.job", *flags)
    for rank in range(size):
        assert f"rank {rank} matches on {accelerators[rank % len(accelerators)]}" in output
