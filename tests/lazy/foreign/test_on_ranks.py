"""Foreign calls in a whole pipeline, whose ranks are threads or processes."""

import gc
import weakref

import numpy as np
import pytest
import torch

from fxpipe import auto_pipeline
from fxpipe.runtime.lazy.switch import lazy_execution
from tests.compare import check_call, check_step, on, split, spread
from tests.lazy.foreign.support import Calls, Stack, tokens
from tests.lazy.foreign.test_experts import Block, Looped
from tests.lazy.foreign.test_functions import Attach, Scale
from tests.ranks import on_ranks


def attached(weight, x):
    return Attach.apply(Scale.apply(weight, x), x.mean((0, 1)).square().sum())


def trains(make_pipeline, device):
    """In evaluation mode the blocks are probed anew, when half of the weights are elsewhere."""
    blocks = iter([Block(Looped()), Block(Looped()), Calls(attached), Calls(attached)])
    for _ in range(2):
        with lazy_execution("always"):
            model = Stack(blocks.__next__).double()
            pipe, twin = make_pipeline(model, device, microbatches=4, schedule="1f1b")
            check_step(pipe, twin, *on(device, tokens(6, 5)), loss_fn=torch.clone)
            assert pipe.plan.microbatches == 4
            pipe.eval(), twin.eval()
            check_call(pipe, twin, *on(device, tokens(7, 3)), loss_fn=torch.clone)
            assert pipe.plan.microbatches == 4


def test_in_threads(device):
    trains(split, device)


def test_in_processes(device):
    on_ranks(2, trains, spread, device)


class Alarmed(Looped):
    alarms = 0

    def forward(self, x):
        if np.abs(x.detach().numpy()).max() > 1e6:
            self.alarms += 1
        return super().forward(x)


def meets_a_rare_branch(make_pipeline):
    with lazy_execution("always"):
        model = Stack(lambda: Block(Alarmed())).double()
        pipe, twin = make_pipeline(model, microbatches=4)
        check_step(pipe, twin, *tokens(6, 5), loss_fn=torch.clone)
        assert pipe.plan.microbatches == 4
        twin.mixers[1].bias.data.fill_(1e7)
        pipe.load_state_dict(twin.state_dict())
        check_step(pipe, twin, *tokens(6, 5), loss_fn=torch.clone)
    assert [block.experts.alarms for block in model.blocks] == [0, 1]


@pytest.mark.slow
def test_an_effect_that_no_probe_could_see_happens_once():
    meets_a_rare_branch(split)
    on_ranks(2, meets_a_rare_branch, spread)


def test_a_dropped_model_is_freed():
    model = Stack(lambda: Block(Looped()))
    with lazy_execution("always"):
        auto_pipeline(model, devices=["cpu"] * 2, microbatches=2).train_step(*tokens(4, 3))
    weights = list(map(weakref.ref, model.parameters()))
    del model
    for _ in range(2):  # Dropping the pipeline stops its threads, which frees more.
        gc.collect()
    assert not any(weight() is not None for weight in weights)
