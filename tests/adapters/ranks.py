"""Trains on other engines beside the unsplit model. `test_training.py` starts this on each rank."""

import copy
import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from fxpipe.adapters import to_deepspeed, to_torch_pipelining
from tests.compare import assert_close, square
from tests.models import Language, Net, rows, tokens

# Uneven micro-batches, one with no scored token, other lengths, and too few rows.
LENGTHS = [(16, 14, 11, 9, 6, 3, 0), (5, 4, 0, 0, 3, 2, 1, 5), (7, 3), (4,)]


def skipping(net, x):
    """Every cut is crossed by a skip, a transposed view, a mask and a float with no gradient."""
    first = net.blocks[0](x)
    mask, scale, turned = first > 0, first.detach().float().abs(), (first * 2).transpose(1, 2)
    hidden = net.blocks[3](net.blocks[2](net.blocks[1](first)))
    hidden = hidden * mask * scale + turned.transpose(1, 2).view(len(x), -1).view(x.shape)
    return F.dropout(net.head(hidden), 1.0, net.training) + net.head(first)


def llama():
    import transformers

    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=24, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def text(lengths):
    ids, labels = tokens("cpu", lengths)
    return dict(input_ids=ids, attention_mask=(labels != -100).long(), labels=labels)


def assert_same_weights(pipe, twin, tolerance=None):
    assert_close(dict(pipe.full_state_dict()), dict(twin.state_dict()), tolerance, 1e-3, "weights")


def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.5, momentum=0.9)


def torch_tied_language_model(schedule):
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


def torch_skips_modes_and_frozen_layers():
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


def torch_rows_that_mix():
    model = Net(block=lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)))
    twin, x = copy.deepcopy(model), rows()
    with pytest.warns(UserWarning, match=r"one micro-batch: blocks\.0\.1"):
        pipe = to_torch_pipelining(model, x, loss_fn=square)
    (expected := square(twin(x))).backward()
    assert_close(pipe.train_step(x), expected)
    sgd(pipe).step(), sgd(twin).step()
    assert_same_weights(pipe, twin)

    pipe = to_torch_pipelining(Net(), x, loss_fn=lambda out: out.std(), microbatches=2)
    with pytest.raises(ValueError, match="the loss is no sum over rows"):
        pipe.train_step(x)
    with pytest.raises(ValueError, match="different batches"):
        pipe.train_step(x + dist.get_rank())


def on_torch():
    for schedule in ("GPipe", "1F1B", "ZBVZeroBubble"):
        torch_tied_language_model(schedule)
    torch_skips_modes_and_frozen_layers()
    torch_rows_that_mix()


def on_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would need a compiler
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model = llama()
    twin = copy.deepcopy(model)
    pipe = to_deepspeed(model, example_kwargs=text(LENGTHS[0]), split_at="model.layers.1.mlp")
    config = dict(train_micro_batch_size_per_gpu=2, gradient_accumulation_steps=3)
    config |= dict(gradient_clipping=0.3)
    engine, *_ = deepspeed.initialize(model=pipe, optimizer=sgd(pipe), config=config)
    optimizer = sgd(twin)
    for batch in map(text, LENGTHS[:3]):
        (expected := twin(**batch).loss).backward()
        assert nn.utils.clip_grad_norm_(twin.parameters(), 0.3) > 0.3
        optimizer.step()
        optimizer.zero_grad()
        assert_close(pipe.train_batch(engine, **batch), expected)
    assert_close(pipe.eval_batch(engine, **batch).reshape(()), twin.eval()(**batch).loss)
    assert_same_weights(pipe, twin)


if __name__ == "__main__":
    engine, store, rank = sys.argv[1:]
    patience = timedelta(seconds=300)
    dist.init_process_group("gloo", f"file://{store}", patience, world_size=2, rank=int(rank))
    torch.manual_seed(0)
    {"torch": on_torch, "deepspeed": on_deepspeed}[engine]()
    dist.destroy_process_group()
