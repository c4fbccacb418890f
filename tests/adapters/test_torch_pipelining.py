"""Our stages under torch's own pipeline schedules, beside the unsplit model."""

import copy
from contextlib import closing

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from fxpipe.adapters import to_torch_pipelining
from tests.adapters.support import LENGTHS, EngineRanks, assert_same_weights, sgd
from tests.compare import assert_close, square
from tests.models import Language, Net, rows, tokens


@pytest.fixture(scope="module")
def ranks():
    if torch.__version__ < "2.12":
        pytest.skip("its stages cannot send integers")
    with closing(EngineRanks()) as ranks:
        yield ranks


def skipping(net, x):
    """Every cut is crossed by a skip, a transposed view, a mask and a float with no gradient."""
    first = net.blocks[0](x)
    mask, scale, turned = first > 0, first.detach().float().abs(), (first * 2).transpose(1, 2)
    hidden = net.blocks[3](net.blocks[2](net.blocks[1](first)))
    hidden = hidden * mask * scale + turned.transpose(1, 2).view(len(x), -1).view(x.shape)
    return F.dropout(net.head(hidden), 1.0, net.training) + net.head(first)


def train_a_tied_language_model(schedule):
    model = Language()
    twin = copy.deepcopy(model)
    model.embed.weight.data += dist.get_rank()  # the first rank's copy is the one that counts
    pipe = to_torch_pipelining(model, tokens(), schedule=schedule, microbatches=4)
    optimizers = sgd(pipe), sgd(twin)
    for lengths in LENGTHS:
        for batch in (tokens("cpu", lengths), tokens("cpu", lengths)):  # gradients accumulate
            (expected := twin(*batch)).mul(0.5).backward()
            assert_close(pipe.train_step(*batch, loss_scale=0.5), expected)
        assert_close(pipe.clip_grad_norm_(0.3), nn.utils.clip_grad_norm_(twin.parameters(), 0.3))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_close(pipe.eval_step(*batch), twin(*batch))
    assert_same_weights(pipe, twin)


@pytest.mark.parametrize("schedule", ["GPipe", "1F1B", "ZBVZeroBubble"])
@pytest.mark.sweep
def test_a_tied_language_model_trains_on_uneven_batches(ranks, schedule):
    ranks.run(train_a_tied_language_model, schedule)


def train_with_skip_connections():
    model = Net(skipping)
    twin, x, y = copy.deepcopy(model), rows("cpu", 6, 5), torch.randn(6, 5, 3).double()
    cuts = ["blocks.1", "blocks.2", "blocks.3"]
    options = dict(loss_fn=F.mse_loss, schedule="Interleaved1F1B", microbatches=2, split_at=cuts)
    pipe = to_torch_pipelining(model, x, dict(target=y), **options)
    optimizers = sgd(pipe), sgd(twin)
    for training, frozen in ((False, False), (True, False), (False, True)):
        for module in (model, twin):
            module.train(training).blocks[:2].requires_grad_(not frozen)
        (expected := F.mse_loss(twin(x), y)).backward()
        assert_close(pipe.train_step(x, target=y), expected)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_weights(pipe, twin)


def test_skipping_values_are_relayed_as_modes_and_frozen_layers_change(ranks):
    ranks.run(train_with_skip_connections)


def train_with_batch_norm():
    model = Net(block=lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    twin, x = copy.deepcopy(model), rows()
    with pytest.warns(UserWarning, match=r"one micro-batch: blocks\.0\.1"):
        pipe = to_torch_pipelining(model, x, loss_fn=square)
    (expected := square(twin(x))).backward()
    assert_close(pipe.train_step(x), expected)
    sgd(pipe).step(), sgd(twin).step()
    assert_same_weights(pipe, twin)


def test_rows_that_mix_get_one_micro_batch_and_a_warning(ranks):
    ranks.run(train_with_batch_norm)


class InNumpy(nn.Module):
    def forward(self, x):
        return torch.from_numpy(np.sin(x.numpy()))


def preprocess(net, x):
    """All before the first block is the prologue: a buffer, a branch and an opaque module."""
    return net.plain(net.sine(x * net.gain if x.min() > -50 else x))


def train_with_preprocessing():
    model, x = Net(preprocess), rows()
    model.sine = InNumpy()
    model.register_buffer("gain", torch.arange(8.0, dtype=torch.float64))
    twin = copy.deepcopy(model)
    pipe = to_torch_pipelining(model, x, loss_fn=square, microbatches=2)
    for batch in (x, x - 100):
        (expected := square(twin(batch))).backward()
        assert_close(pipe.train_step(batch), expected)
    sgd(pipe).step(), sgd(twin).step()
    assert_same_weights(pipe, twin)


def test_each_rank_runs_the_prologue_for_itself(ranks):
    ranks.run(train_with_preprocessing)


def drop_tokens(net, x):
    """Both stages read one random mask, which each rank must draw alike."""
    kept = (torch.rand(len(x), 1) < 0.5).to(x.dtype)
    hidden = net.blocks[1](net.blocks[0](x) * kept)
    return (net.head(net.blocks[3](net.blocks[2](hidden))) * (1 - kept)).sum() / len(x)


def train_with_a_random_mask():
    """The first layer counts only for the rows that the loss leaves out, if the masks agree."""
    model, x = Net(drop_tokens), rows("cpu", 32)
    torch.manual_seed(dist.get_rank())
    pipe = to_torch_pipelining(model, x, microbatches=2, split_at="blocks.2")
    assert pipe.train_step(x) != pipe.train_step(x)
    if dist.get_rank() == 0:
        assert not model.blocks[0][0].weight.grad.any() and model.blocks[1][0].bias.grad.any()


def test_the_ranks_draw_the_same_random_mask_and_a_new_one_at_each_step(ranks):
    ranks.run(train_with_a_random_mask)


def step_with_a_loss_of_all_rows():
    pipe = to_torch_pipelining(Net(), rows(), loss_fn=lambda out: out.std(), microbatches=2)
    with pytest.raises(ValueError, match="the loss is no sum over rows"):
        pipe.train_step(rows())


def test_micro_batches_are_refused_if_the_loss_is_no_sum_over_rows(ranks):
    ranks.run(step_with_a_loss_of_all_rows)


def step_on_different_batches():
    pipe = to_torch_pipelining(Net(), rows(), loss_fn=square)
    with pytest.raises(ValueError, match="different batches"):
        pipe.train_step(rows() + dist.get_rank())


def test_different_batches_on_the_ranks_are_refused(ranks):
    ranks.run(step_on_different_batches)


def test_a_missing_process_group_or_an_old_torch_is_explained():
    with pytest.raises(RuntimeError, match="Upgrade" if torch.__version__ < "2.12" else "torchrun"):
        to_torch_pipelining(Language(), tokens())
