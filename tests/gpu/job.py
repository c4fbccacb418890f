"""Trains under torchrun, as a pipeline and as sharded replicas, beside the unsplit model."""

import copy
import os
import sys
from contextlib import nullcontext

import torch

from fxpipe import auto_pipeline
from tests import simulated
from tests.compare import assert_close, assert_same_state, assert_same_weights
from tests.gpu.support import gpt2, text

RANK, SIZE = int(os.environ["LOCAL_RANK"]), int(os.environ["WORLD_SIZE"])


def train(device, **options):
    torch.manual_seed(0)
    model = gpt2(depth=SIZE)
    twin = copy.deepcopy(model).to(device)
    pipe = auto_pipeline(model, example_kwargs=text(device), microbatches=2, timeout=60, **options)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (pipe, twin)]
    for _ in range(2):
        batch = text(device)
        shard = {name: t.chunk(pipe.data_size)[pipe.data_rank] for name, t in batch.items()}
        expected = twin(**batch).loss
        expected.backward()
        assert_close(pipe.train_step(**shard), expected, what="the loss")
        assert_same_state(pipe, twin)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(pipe, twin)


def assert_untouched(device):
    assert torch.accelerator.max_memory_reserved(device) == 0, f"rank {RANK} allocated on {device}"
    if device.type == "cuda":
        assert not torch._C._cuda_hasPrimaryContext(device.index), f"{RANK} has opened {device}"


def main():
    kind, count = torch.accelerator.current_accelerator().type, torch.accelerator.device_count()
    own = torch.device(kind, RANK % count)
    torch.accelerator.set_device_index(own)
    train(own)
    if SIZE % 2 == 0:
        train(own, data_parallel=2, fsdp=True)
    for index in set(range(count)) - {own.index}:
        assert_untouched(torch.device(kind, index))
    sys.stdout.write(f"rank {RANK} matches on {own}\n")


if __name__ == "__main__":
    if "--simulated" in sys.argv:
        simulated.install()
    with simulated.checked() if simulated.installed() else nullcontext():
        main()
