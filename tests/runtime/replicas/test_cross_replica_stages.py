"""Replicas of models that mix rows before a later layer, against the whole batch."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.compare import assert_close, assert_same_state, spread, square
from tests.models import WIDTH, Layer, Net, rows
from tests.ranks import on_ranks, rank


def check(pipe, twin, batch, first):
    expected = square(twin(batch))
    expected.backward()
    assert_close(pipe.train_step(batch[first:] if pipe.data_rank else batch[:first]), expected)
    assert_same_state(pipe, twin)


def normalised(**options):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH, **options), nn.ReLU(True))


def batch_norm(device, fsdp):
    model = Net(block=normalised)
    model.blocks[2] = normalised(affine=False, track_running_stats=False).double()
    options = dict(example_args=rows(device), loss_fn=square, data_parallel=2, fsdp=fsdp)
    pipe, twin = spread(model, device, **options)
    for first in (3, 1):
        check(pipe, twin, rows(device) + 3, first)

    batch = rows(device)
    with pipe.log_communication() as log:
        output = pipe(batch.chunk(2)[pipe.data_rank])
    expected = twin(batch)
    assert_close(output, expected.chunk(2)[pipe.data_rank])
    square(output).backward(), square(expected).backward()
    assert_same_state(pipe, twin)
    assert any(entry.operation == "gather from replicas" for entry in log.entries)


@pytest.mark.parametrize("fsdp", [False, True])
def test_batch_norm_uses_the_whole_batch(fsdp, device):
    on_ranks(4, batch_norm, device, fsdp)


def half_precision():
    model = Net(block=normalised).bfloat16()
    exact, batch = copy.deepcopy(model).double(), (rows(batch=16) + 5).bfloat16()
    pipe, twin = spread(model, data_parallel=2, loss_fn=square)
    square(exact(batch.double())).backward(), square(twin(batch)).backward()
    pipe.train_step(batch.chunk(2)[pipe.data_rank])

    def error(found):
        pairs = zip(found.parameters(), exact.parameters(), strict=True)
        return torch.cat([(p.grad - q.grad).flatten() for p, q in pairs]).norm()

    assert error(pipe) <= 4 * error(twin)


def test_batch_norm_in_half_precision_is_as_accurate_as_the_unsplit_models():
    on_ranks(2, half_precision)


def moving_average(layer, y):
    layer.centre.lerp_(y.detach().mean(0), 0.5)
    return y - layer.centre


def counts_in_python(layer, y):
    layer.seen += len(y)
    return y * random.random() + y.roll(1, 0)


def normalise(y):
    return F.batch_norm(y, None, None, training=True)


MIXERS = [
    lambda layer, y: y - y.mean(0),
    lambda layer, y: (y @ y.T).softmax(1) @ y / len(y),
    lambda layer, y: y.cumsum(0) + y[0],
    lambda layer, y: y / 2 if y.abs().sum() > 12 else y,
    lambda layer, y: checkpoint(normalise, y, use_reentrant=False),
    moving_average,
    counts_in_python,
]


def other_mixing(device):
    for mixer in MIXERS:
        model = Net()
        model.blocks[1] = layer = Layer(mixer)
        layer.register_buffer("centre", torch.zeros(WIDTH, dtype=torch.float64))
        layer.seen = 0
        pipe, twin = spread(model, device, data_parallel=2, loss_fn=square)
        batch = rows(device, 7)
        random.seed(0)
        expected = square(twin(batch))
        expected.backward()
        random.seed(rank())
        assert_close(pipe.train_step(batch.split(4)[pipe.data_rank]), expected)
        assert_same_state(pipe, twin)
        assert layer.seen == twin.blocks[1].seen


def test_any_code_that_mixes_rows_sees_the_whole_batch(device):
    on_ranks(2, other_mixing, device)


def over_tokens(net, x):
    return net.plain(net.norm(net.blocks[0](x).transpose(1, 2)).transpose(1, 2))


def shards_of_two_lengths():
    model = Net(over_tokens)
    model.norm = nn.BatchNorm1d(WIDTH, dtype=torch.float64)
    pipe, twin = spread(model, data_parallel=2, loss_fn=square)
    shards = rows("cpu", 2, 3), rows("cpu", 3, 5)
    expected = square(twin(torch.cat([shard.reshape(-1, 1, WIDTH) for shard in shards])))
    expected.backward()
    assert_close(pipe.train_step(shards[pipe.data_rank]), expected)
    assert_same_state(pipe, twin)

    model.blocks[1] = Layer(lambda layer, y: y.cumsum(0))
    with pytest.raises(
        ValueError, match=r"blocks\.1 \(.*test_cross_replica_stages\.py:\d+\).*differ in length"
    ):
        pipe.train_step(shards[pipe.data_rank])
    assert_close(list(model.buffers()), list(twin.buffers()))


def test_shards_of_two_lengths_share_statistics_but_not_rows():
    on_ranks(2, shards_of_two_lengths)
