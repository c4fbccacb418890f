"""Gradients that several stages, slices or steps add to, against the unsplit model's."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from fxpipe.passes import sliced_head
from fxpipe.runtime.program_cache import ProgramCache
from tests.compare import (
    assert_close,
    assert_same_state,
    check_step,
    split,
    spread,
    square,
)
from tests.models import VOCAB, Language, Net, itself, rows, tokens
from tests.ranks import on_ranks

VOCABULARY = 2**14 + 64  # large enough to be sliced


class TwoLosses(Language):
    def forward(self, ids, labels):
        first, second = (self.logits(each).flatten(0, 1) for each in (ids, ids.flip(1)))
        return F.cross_entropy(first, labels.flatten()) + F.cross_entropy(second, labels.flatten())


def head_with_two_losses(make, device, tied):
    pipe, twin = make(TwoLosses(VOCABULARY, tied), device, microbatches=2)
    for _ in range(2):
        check_step(pipe, twin, *tokens(device, vocab=VOCABULARY), loss_fn=itself)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.sweep
def test_a_sliced_head_that_feeds_two_losses(tied, in_place, device):
    with patch.object(ProgramCache, "is_memory_tight", return_value=in_place):
        head_with_two_losses(split, device, tied)


@pytest.mark.slow
def test_a_sliced_head_that_feeds_two_losses_across_processes(device):
    on_ranks(3, head_with_two_losses, spread, device, False)


def test_gradients_accumulate(device):
    steps = 16
    pipe, twin = split(Net(), device, loss_fn=square, microbatches=2)
    x = rows(device, 32)
    square(twin(x)).backward()
    for part in x.chunk(steps):
        pipe.train_step(part, loss_scale=1 / steps)
    assert_same_state(pipe, twin)


@pytest.mark.parametrize("vocab", [VOCAB, 4000])
def test_gradients_accumulate_in_place_when_memory_is_tight(vocab, device, monkeypatch):
    monkeypatch.setattr(sliced_head, "MIN_SLICE_ROWS", 500)
    monkeypatch.setattr(ProgramCache, "is_memory_tight", lambda *args: True)
    pipe, twin = split(Language(vocab), device, microbatches=3, schedule="zb-h1")
    for _ in range(3):
        check_step(pipe, twin, *tokens(device, vocab=vocab), loss_fn=itself)


@pytest.mark.parametrize("frozen", [False, True])
def test_tied_weights_stay_one_weight_under_an_early_optimizer(frozen, device):
    model = Language()
    model.embed.weight.requires_grad_(not frozen)
    pipe, twin = split(model, device, microbatches=3, schedule="1f1b")
    optimizers = [torch.optim.AdamW(m.parameters(), lr=0.05) for m in (pipe, twin)]
    for _ in range(3):
        check_step(pipe, twin, *tokens(device), loss_fn=itself)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert model.head.weight is model.embed.weight
    assert_close(pipe.full_state_dict(), twin.cpu().state_dict(), tolerance=1e-7)


def test_sparse_embedding_gradients(device):
    model = Language(tied=False)
    model.embed.sparse = True
    pipe, twin = split(model, device, microbatches=3)
    for _ in range(2):
        check_step(pipe, twin, *tokens(device), loss_fn=itself)
    assert model.embed.weight.grad.is_sparse


def test_inputs_that_require_gradients_and_parameter_hooks(device):
    pipe, twin = split(Net(), device, loss_fn=square, microbatches=3)
    for model in (pipe, twin):
        model.head.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    mine, theirs = (rows(device).fill_(0.3).requires_grad_() for _ in "ab")
    for _ in range(2):
        pipe.train_step(mine.cumsum(0))
        square(twin(theirs.cumsum(0))).backward()
    assert_close(mine.grad, theirs.grad)
    assert_same_state(pipe, twin)
