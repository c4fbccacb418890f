"""Memory that the caller's stream allocated outlives the workers' use of it.

On the simulated devices, a detector also fails these tests if it does not.
"""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

from fxpipe.runtime.execution.stage_state import StageState
from fxpipe.runtime.runners.workers import WorkerThreads
from tests.compare import check_call, check_step, split, square
from tests.models import WIDTH, Layer, Net, itself, rows


def with_side_losses(net, x):
    side = 0
    for block in net.blocks:
        x = block(x)
        side = side + 0.1 * x.square().mean()
    return net.head(x).mean() + side


@pytest.fixture
def outlives_the_workers(monkeypatch):
    """A function that notes a tensor, and a list of whether each had its memory when they ended."""
    noted, outcomes, run = [], [], WorkerThreads.run

    def checking(*args):
        run(*args)
        outcomes.extend(not storage.expired() for storage in noted)
        noted.clear()

    monkeypatch.setattr(WorkerThreads, "run", checking)
    return lambda tensor: noted.append(StorageWeakRef(tensor.untyped_storage())), outcomes


@pytest.mark.parametrize("schedule", ["1f1b", "zb-v"])
def test_the_gradients_of_several_loss_terms(schedule, device, outlives_the_workers, monkeypatch):
    (note, alive), backward = outlives_the_workers, StageState.backward

    def noting(stage, *args):
        for grad in stage.grad_outputs.values():
            note(grad)
        backward(stage, *args)

    monkeypatch.setattr(StageState, "backward", noting)
    options = dict(ranks=2, schedule=schedule, microbatches=4, loss_fn=itself)
    pipe, twin = split(Net(with_side_losses), device, **options)
    for _ in range(2):
        check_step(pipe, twin, rows(device, 8), loss_fn=itself)
    assert alive and all(alive)


@pytest.mark.parametrize("schedule", ["gpipe", "zb-v"])
def test_feeds_results_and_gradients_that_cross_streams(schedule, device):
    def body(net, x, scale):
        for block in net.blocks:
            x = block(x) * scale.exp()
        return net.blocks[0](x)

    pipe, twin = split(
        Net(body), device, ranks=2, schedule=schedule, microbatches=3, loss_fn=square
    )
    for check in (check_step, check_call, check_step):
        check(pipe, twin, rows(device).requires_grad_(), rows(device).requires_grad_())


def test_a_tensor_that_an_opaque_module_replaces(device, outlives_the_workers):
    if device == "cpu":
        pytest.skip("the CPU has no streams")

    def remember(layer, x):
        x = x + layer.mean
        layer.mean = x.detach().mean(0)
        return x

    def block():
        layer = Layer(remember)
        layer.mean = torch.zeros(WIDTH, dtype=torch.float64, device=device)
        return layer

    pipe, twin = split(Net(block=block), device, ranks=2, loss_fn=square)
    check_step(pipe, twin, rows(device))
    note, alive = outlives_the_workers
    for layer in pipe.blocks:
        note(layer.mean)
    check_step(pipe, twin, rows(device))
    assert alive == [True] * 4
