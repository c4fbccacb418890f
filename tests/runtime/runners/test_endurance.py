"""Many steps on shapes that keep changing."""

import gc
import os
import random
from pathlib import Path

import pytest
import torch

from tests.compare import check_step, spread
from tests.models import Language, itself, tokens
from tests.ranks import on_ranks


def footprint():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE"), len(gc.get_objects())


def endure(steps):
    pipe, twin = spread(Language(), microbatches=2, schedule="1f1b")
    shapes, marks = random.Random(0), []
    for step in range(1, steps + 1):
        batch = tokens(lengths=[shapes.randint(1, 200) for _ in range(shapes.randint(1, 8))])
        if step % (steps // 4) == 0:
            pipe.zero_grad(), twin.zero_grad()
            check_step(pipe, twin, *batch, loss_fn=itself)
            marks.append(footprint())
        else:
            assert torch.isfinite(pipe.train_step(*batch))
    return marks


@pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="reads memory from /proc")
@pytest.mark.slow
def test_memory_stays_flat_over_2000_random_shapes():
    for _, (memory, objects), _, (later_memory, later_objects) in on_ranks(2, endure, 2000):
        assert later_memory - memory < 8 * 2**20
        assert later_objects - objects < 10_000
