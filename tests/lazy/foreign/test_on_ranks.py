"""Foreign calls in a whole pipeline, whose ranks are threads or processes."""

import torch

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
