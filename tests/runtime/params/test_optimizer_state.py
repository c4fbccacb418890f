"""An optimizer's state follows its weights when they are placed."""

import copy

import pytest
import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks as hooks

from fxpipe import auto_pipeline
from fxpipe.runtime.params.optimizer_state import move_state_at_next_step
from tests.compare import assert_close, square
from tests.models import Net, rows


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_state_from_before_the_first_batch_follows_the_weights():
    model, x = Net(), rows()
    twin = copy.deepcopy(model)
    devices = ["cpu", f"{torch.accelerator.current_accelerator().type}:0"]
    pipe = auto_pipeline(model, devices=devices, split_at="blocks.2")
    for first, later in ((model, pipe), (twin, twin)):
        optimizer = torch.optim.AdamW(first.parameters())
        for module in (first, later):
            square(module(x)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert not model.head.weight.is_cpu
    assert_close(dict(pipe.full_state_dict()), dict(twin.state_dict()))


def test_the_hook_that_moves_state_goes_when_its_work_is_done():
    weights = list(Net().parameters())
    before = set(hooks)
    move_state_at_next_step(weights)
    for part, is_done in ((weights[:2], False), (weights[2:], True)):
        torch.optim.SGD(part).step()
        assert (set(hooks) <= before) == is_done
