"""Bad input and failing stages: a clear error, and a model that still works."""

import gc
import traceback

import pytest
import torch
from torch import nn

from fxpipe import auto_pipeline
from tests.compare import (
    check_step,
    split,
    square,
)
from tests.models import VOCAB, Language, Layer, Net, itself, rows, tokens


def test_the_plan_asks_for_a_batch_and_then_fits_a_terminal():
    pipe = auto_pipeline(Net(), loss_fn=square, devices=["cpu"] * 2)
    assert "a batch or an example" in str(pipe.plan)
    with pytest.raises(RuntimeError, match="a batch or an example"):
        pipe.export("nowhere")
    pipe.train_step(rows())
    assert max(map(len, str(pipe.plan).splitlines())) <= 100


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split_at": "block.2"}, "Did you mean 'blocks.2'"),
        ({"split_at": "blocks.0"}, "where the model begins"),
        ({"split_at": ["blocks.1", "blocks.2"]}, "too many for 2 devices"),
        ({"devices": ["cpu"] * 40}, "at most . stages"),
        ({"devices": 0}, "at least 1"),
        ({"devices": ["cuda:99"]}, "not on this machine"),
        ({"devices": "8xH100"}, "make_plan"),
        ({"microbatches": 0}, "microbatches=0"),
        ({"schedule": "1f2b"}, "1f1b"),
        ({"batch_axes": {"y": 0}}, "batch_axes names 'y'"),
    ],
)
def test_bad_options_leave_the_model_usable(options, message):
    model, x = Net(), rows()
    before = model(x)
    with pytest.raises(ValueError, match=message):
        auto_pipeline(model, **{"devices": ["cpu"] * 2} | options)(x)
    assert torch.equal(model(x), before)


@pytest.mark.parametrize("first", [True, False])
def test_inputs_that_disagree_on_the_batch_size(first, device):
    pipe, twin = split(Language(), device, microbatches=2)
    ids, labels = tokens(device)
    if not first:
        check_step(pipe, twin, ids, labels, loss_fn=itself)
    with pytest.raises(ValueError, match=r"batch size: ids is \[6, 16\], labels is \[4, 16\]"):
        pipe.train_step(ids, labels[:4])
    check_step(pipe, twin, ids, labels, loss_fn=itself)
    assert pipe.plan.microbatches == 2


def test_a_missing_loss_or_target():
    with pytest.raises(TypeError, match="Nothing takes the target"):
        split(nn.Sequential(*Net().blocks))[0].train_step(rows(), target=rows())
    with pytest.raises(ValueError, match="loss_fn"):
        auto_pipeline(Net()).train_step(rows())
    with pytest.raises(TypeError, match="target="):
        auto_pipeline(Net(), loss_fn=nn.MSELoss()).train_step(rows())


def test_an_error_in_a_stage_shows_the_users_line():
    pipe, twin = split(Language(), microbatches=3)
    ids, labels = tokens()
    with pytest.raises(IndexError) as caught:
        pipe.train_step(ids + VOCAB, labels)
    assert "x = self.embed(ids)" in "".join(traceback.format_exception(caught.value))
    check_step(pipe, twin, ids, labels, loss_fn=itself)


def test_a_failed_step_leaves_earlier_gradients_as_they_were():
    pipe, twin = split(Language(), microbatches=6, schedule="1f1b")
    ids, labels = tokens()
    check_step(pipe, twin, ids, labels, loss_fn=itself)
    with pytest.raises(IndexError):
        pipe.train_step(torch.cat([ids[:-1], ids[-1:] + VOCAB]), labels)
    check_step(pipe, twin, ids, labels, loss_fn=itself)


class FailsOnNan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        if grad.isnan().any():
            raise ArithmeticError
        return grad


def test_a_failed_step_frees_its_gradients():
    def held():
        pipe.zero_grad()
        gc.collect()
        return sum(
            type(each) is nn.Parameter and each.grad is not None for each in gc.get_objects()
        )

    model = Net(block=lambda: Layer(lambda layer, y: FailsOnNan.apply(y)))
    pipe, _ = split(model, loss_fn=square, microbatches=3, schedule="1f1b")
    pipe.train_step(x := rows())
    before, x[-1] = held(), torch.nan
    with pytest.raises(ArithmeticError):
        pipe.train_step(x)
    assert held() == before


def test_pipeline_parallel_must_agree_with_the_devices():
    with pytest.raises(ValueError, match="pipeline_parallel=4, but devices="):
        auto_pipeline(Net(), devices=["cpu"] * 2, pipeline_parallel=4)
