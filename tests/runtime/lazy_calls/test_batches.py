"""`train_steps`: several batches as one step."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe.runtime.lazy.switch import lazy_execution
from tests.compare import assert_close, assert_same_state, on, split
from tests.runtime.lazy_calls.models import Captioner, Decoder, Matcher, check_steps


def test_long_rows_of_different_lengths_share_one_schedule(device):
    pipe, twin = split(Decoder().double(), device)
    for lengths in ([5, 9, 7, 12], [4, 6, 8]):
        check_steps(pipe, twin, [Decoder.batch(1, length) for length in lengths])
        assert pipe.plan.microbatches == len(lengths) and pipe.traces == 0


def test_each_batch_gets_its_weight_and_its_share_of_the_microbatches():
    pipe, twin = split(Captioner().double(), microbatches=4)
    batches = [Captioner.batch(), Decoder.batch(3, 5)]
    check_steps(pipe, twin, batches, torch.tensor([0.25, 3.0]), loss_scale=2.0)
    assert pipe.plan.microbatches == 4
    check_steps(pipe, twin, [Decoder.batch(1, 5), Captioner.batch()], [0, 1])
    assert pipe.plan.microbatches == 4


def test_a_model_that_reads_its_values_still_gives_the_sum():
    pipe, twin = split(Matcher().double(), microbatches=4)
    check_steps(pipe, twin, [Matcher.batch(4, 5), Matcher.batch(6, 7)])
    assert pipe.plan.microbatches == 4


@pytest.mark.parametrize("setting", ["auto", "never"])
def test_targets_and_statistics_go_batch_by_batch(setting, device):
    layers = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4), nn.Linear(4, 2)
    pairs = on(device, [(torch.randn(n, 4), torch.randn(n, 2)) for n in (5, 3)], torch.float64)
    with lazy_execution(setting):
        pipe, twin = split(nn.Sequential(*layers).double(), device, loss_fn=F.mse_loss)
        found = pipe.train_steps(((x,), dict(target=y)) for x, y in pairs)
    expected = sum(F.mse_loss(twin(x), y) for x, y in pairs) / 2
    expected.backward()
    assert_close(found, expected)
    assert_same_state(pipe, twin)


@pytest.mark.parametrize(
    ("batches", "weights", "message"),
    [
        ([], None, "at least one batch"),
        (Decoder.batch(), None, "batches is a dict"),
        ([Decoder.batch(), "text"], None, r"batches\[1\] is a str"),
        ([dict(Decoder.batch(), target=1)], None, "Nothing takes the target"),
        ([Decoder.batch()], [1, 2], "2 weights for 1 batch"),
        ([Decoder.batch()], {0: 1.0}, "in a list"),
        ((dict(ids=ids.random_(4)) for ids in 2 * [Decoder.batch()["ids"]]), None, "overwritten"),
        ([Decoder.batch()], 0.5, "a number for each batch"),
        ([Decoder.batch()], [float("nan")], r"weights\[0\] is nan"),
    ],
)
def test_bad_arguments_are_explained(batches, weights, message):
    pipe, _ = split(Decoder())
    with pytest.raises((TypeError, ValueError), match=message):
        pipe.train_steps(batches, weights)
    assert not pipe.plan
