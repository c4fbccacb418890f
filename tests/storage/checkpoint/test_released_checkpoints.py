"""Checkpoints that a released version wrote still load. `released_run.py` says how they arose."""

from pathlib import Path

import pytest
import torch

from fxpipe import GradScaler, auto_pipeline
from tests.compare import assert_close
from tests.ranks import on_ranks
from tests.storage.checkpoint.released_run import (
    SAVED_AFTER,
    TiedModel,
    batch,
    initial_model,
    make_optimizer,
)

DATA = Path(__file__).parent / "data"
ONE_PROCESS, TWO_RANKS = "94269cb_one_process", "94269cb_two_ranks"


def unsplit_step(model, optimizer, step):
    loss = model(*batch(step))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss


def unsplit_run():
    """The unsplit model and its optimizer, at the step where the checkpoints were saved."""
    model = initial_model()
    optimizer = make_optimizer(model)
    for step in range(SAVED_AFTER):
        unsplit_step(model, optimizer, step)
    return model, optimizer


@pytest.mark.parametrize("name", [ONE_PROCESS, TWO_RANKS])
def test_every_part_of_the_checkpoint_comes_back(name):
    twin, twin_optimizer = unsplit_run()
    pipe = auto_pipeline(TiedModel(), devices=["cpu"] * 2)
    optimizer, scaler = make_optimizer(pipe), GradScaler("cpu")
    for group in optimizer.param_groups:
        group["lr"] = 1.0
    random_state = torch.get_rng_state()

    assert pipe.load(DATA / name, optimizer, scaler) == {"step": SAVED_AFTER, "rank": 0}
    assert_close(dict(pipe.full_state_dict()), dict(twin.state_dict()))
    assert [block.label for block in pipe.blocks] == ["block 0", "block 1"]
    assert_close(optimizer.state_dict()["state"], twin_optimizer.state_dict()["state"])
    assert [group["lr"] for group in optimizer.param_groups] == [0.02, 0.05]
    assert scaler.get_scale() == 16
    assert not torch.equal(torch.get_rng_state(), random_state)


def resume(name):
    """Returns the rank whose extra state this one got."""
    twin, twin_optimizer = unsplit_run()
    pipe = auto_pipeline(TiedModel(), devices=["cpu"] * 2, microbatches=2)
    optimizer = make_optimizer(pipe)
    extra = pipe.load(DATA / name, optimizer)
    for step in range(extra["step"], extra["step"] + 3):
        assert_close(pipe.train_step(*batch(step)), unsplit_step(twin, twin_optimizer, step))
        optimizer.step()
        optimizer.zero_grad()
    assert_close(dict(pipe.full_state_dict()), dict(twin.state_dict()))
    return extra["rank"]


@pytest.mark.parametrize(("name", "saved_ranks"), [(ONE_PROCESS, [0, 0]), (TWO_RANKS, [0, 1])])
def test_training_resumes_on_the_unsplit_models_curve(name, saved_ranks):
    assert resume(name) == 0
    assert on_ranks(2, resume, name) == saved_ranks
