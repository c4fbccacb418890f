"""A rank raises, dies, stalls or disagrees, and the others say which."""

import gc
import os
import signal
import time
import weakref
from unittest.mock import patch

import pytest
import torch

from fxpipe import RankFailure, auto_pipeline
from fxpipe.comm.world import Disagreement, process_count
from tests.compare import check_step, spread, square
from tests.models import Language, Layer, Net, itself, rows, tokens
from tests.ranks import Ranks, on_ranks, rank


class Trouble(torch.autograd.Function):
    """Does the chosen action in the backward pass."""

    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        list(ACTIONS.values())[TROUBLE]()
        return grad


def spin():
    while True:
        time.sleep(0.01)


def choose(trouble):
    TROUBLE.fill_(list(ACTIONS).index(trouble))


TROUBLE = torch.tensor(0)  # a tensor, so that a change is no reason to trace again
ACTIONS = {
    None: lambda: None,
    "raise late": lambda: time.sleep(0.5) or 1 / 0,
    "spin next": lambda: choose("spin"),
    "raise": lambda: 1 / 0,
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "spin": spin,
}


def short_timeout(pipe, timeout):
    """A short timeout for one step, since on a busy machine the others may take longer."""
    return patch.object(pipe._engine.runner.groups, "timeout", timeout)


def troubled(troubles, device="cpu", timeout=600, **options):
    """Takes a good step, and returns what the next one raises."""
    model = Net(block=lambda: Layer(lambda layer, y: Trouble.apply(y)))
    cuts = ["blocks.1", "blocks.2", "blocks.3"][1 - process_count() :]
    pipe, twin = spread(
        model, device, loss_fn=square, microbatches=3, split_at=cuts, schedule="1f1b", **options
    )
    check_step(pipe, twin, rows(device))
    choose(troubles.get(rank()))
    with short_timeout(pipe, timeout), pytest.raises(Exception) as caught:
        pipe.train_step(rows(device))
    choose(None)
    return pipe, twin, caught.value


def recovers(troubles, device="cpu", **options):
    pipe, twin, error = troubled(troubles, device, **options)
    check_step(pipe, twin, rows(device))
    return error


@pytest.mark.parametrize("culprit", [0, 3])
@pytest.mark.slow
def test_an_error_that_the_user_catches_ends_the_step_everywhere(culprit, device):
    errors = on_ranks(4, recovers, {culprit: "raise"}, device)
    assert isinstance(errors.pop(culprit), ZeroDivisionError)
    for error in errors:
        assert isinstance(error, RankFailure) and error.rank == culprit
        assert f"Rank {culprit} (stage {culprit}) raised ZeroDivisionError" in str(error)


def test_a_rank_that_is_computing_is_interrupted():
    _, error = on_ranks(2, recovers, {0: "raise late", 1: "spin next"})
    assert "Rank 0 (stage 0) raised ZeroDivisionError" in str(error)


@pytest.mark.slow
def test_a_rank_that_hangs_in_its_stage_is_named():
    for error in on_ranks(3, recovers, {1: "spin"}, timeout=3):
        assert isinstance(error, TimeoutError)
        assert "Rank 1 (stage 1) has sent nothing for 3 s. It is still at work" in str(error)


def loads_in_workers():
    spread(Net(), loss_fn=square)[0].train_step(rows())  # connects, so the worker inherits sockets
    loader = iter(
        torch.utils.data.DataLoader(rows(), num_workers=1, multiprocessing_context="fork")
    )
    error = recovers({1: "raise"})
    next(loader)
    return error


def test_a_data_loaders_workers_do_not_hide_an_error():
    assert on_ranks(2, loads_in_workers)[0].rank == 1


def fails_between_two_kinds_of_call():
    pipe, twin = spread(Net(), loss_fn=square)
    x = rows()
    with torch.no_grad():
        pipe(x)
    aborted = weakref.ref(pipe._runner.groups.connections)
    with pytest.raises((ValueError, RankFailure), match="different batches"):
        pipe.train_step(x + rank())
    check_step(pipe, twin, x)
    deadline = time.monotonic() + 10  # for the threads that have handled the failure to end
    while aborted() and time.monotonic() < deadline:
        gc.collect()
    assert aborted() is None


def test_aborted_connections_are_released_with_their_buffers():
    on_ranks(2, fails_between_two_kinds_of_call)


def stays_in_user_code():
    pipe, twin = spread(Net(), loss_fn=square)
    check_step(pipe, twin, rows())
    time.sleep(5 * rank())
    with (
        short_timeout(pipe, 1),
        pytest.raises(TimeoutError, match=r"Rank 1 .* not calling the pipe"),
    ):
        pipe.train_step(rows())
    check_step(pipe, twin, rows())


@pytest.mark.slow
def test_a_rank_that_stays_in_its_own_code_is_named():
    on_ranks(2, stays_in_user_code)


def survives(troubles, **options):
    pipe, _, error = troubled(troubles, **options)
    with pytest.raises(RankFailure):
        pipe.train_step(rows())
    return str(error)


@pytest.mark.parametrize(
    ("trouble", "culprit", "hosted", "message"),
    [
        ("kill", 1, True, "has exited or been killed"),
        ("kill", 0, False, "has exited or been killed"),  # it takes the store with it
        ("stop", 2, True, "has sent nothing for 3 s. It is stopped"),
    ],
)
@pytest.mark.sweep
def test_a_rank_that_is_killed_or_stopped_is_named(trouble, culprit, hosted, message):
    with Ranks(3, hosted) as ranks:
        ranks.start(survives, {culprit: trouble}, timeout=3 if trouble == "stop" else 600)
        for survivor in {0, 1, 2} - {culprit}:
            failure, found = ranks.result(survivor)
            assert not failure, failure
            assert f"Rank {culprit} (stage {culprit}) {message}" in found


def clips_after_a_death():
    pipe, twin = spread(Net(), loss_fn=square)
    check_step(pipe, twin, rows())
    loss = square(pipe(rows()))
    if rank() == 1:
        ACTIONS["kill"]()
    while pipe._engine.runner.groups.connections.is_open:  # until this rank has heard of it
        time.sleep(0.01)
    for operation in (loss.backward, lambda: pipe.clip_grad_norm_(1.0)):
        with pytest.raises(RankFailure, match="has exited or been killed"):
            operation()


def test_a_death_between_two_calls_is_raised_by_whatever_comes_next():
    with Ranks(2) as ranks:
        ranks.start(clips_after_a_death)
        failure, _ = ranks.result(0, patience=60)
    assert not failure, failure


def disagree():
    with pytest.raises(Disagreement, match=r"embed.weight as \[24, 8\].*\[25, 8\]"):
        auto_pipeline(Language(vocab=24 + rank()), devices=["cpu"] * 2)
    torch.manual_seed(0)
    pipe, twin = spread(Language(), microbatches=2)
    ids, labels = tokens()
    with pytest.raises(Disagreement, match=r"labels has other values.*unseeded shuffle"):
        pipe.train_step(ids, labels.roll(rank(), 0))
    with pytest.raises(Disagreement, match=r"ids is \[6, 16\].*\[5, 16\]"):
        pipe.train_step(ids[rank() :], labels[rank() :])
    with pytest.raises(Disagreement, match="gathers the weights"):
        pipe.full_state_dict() if rank() else pipe.train_step(ids, labels)
    check_step(pipe, twin, ids, labels, loss_fn=itself)
    with (
        pytest.raises(Disagreement, match="computes something else"),
        torch.set_grad_enabled(not rank()),
    ):
        pipe(ids, labels)

    pipe, _ = spread(Net(), microbatches=2)
    with pytest.raises(Disagreement, match="different losses"):
        square(pipe(rows()) - torch.arange(6).roll(rank())[:, None]).backward()
    with pytest.raises(ValueError, match="split already"):
        auto_pipeline(pipe._model)
    with pytest.raises(ValueError, match="names 3 ranks, but this job has 2"):
        auto_pipeline(Net(), devices=3)
    with pytest.raises(ValueError, match="memory"):
        spread(Net(), memory_limit=10)[0](rows())


def test_ranks_that_disagree_are_told_how():
    on_ranks(2, disagree)


def sometimes_wider(layer, y):
    return y.repeat(1, 2 if y.detach().numpy().max() > 1000 else 1)


def surprising_shape():
    model = Net()
    model.blocks[2] = torch.nn.Sequential(Layer(sometimes_wider), torch.nn.AdaptiveAvgPool1d(8))
    model.blocks[0], model.blocks[1] = Layer(lambda _, y: y), Layer(lambda _, y: y)
    pipe, twin = spread(model, loss_fn=square)
    check_step(pipe, twin, rows())
    check_step(pipe, twin, rows() * 1e6)


def test_all_ranks_trace_again_when_a_shape_differs_from_the_probed_one():
    on_ranks(2, surprising_shape)
