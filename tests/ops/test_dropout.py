"""Dropout, alone or in attention, follows from its seed and holds up no other thread."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe import auto_pipeline, ops
from fxpipe._torch import rng
from fxpipe.ops import generators
from tests.compare import assert_close, square

CPU = torch.device("cpu")


@pytest.mark.parametrize("p", [0.1, 0.5, 1.0])
def test_dropout_has_its_rate_and_repeats_only_at_one_site(p):
    ones = torch.ones(301, 333)
    with ops.use_context(ops.StageContext(rng.StepSeed(), CPU)):
        first, again, other = (ops.seeded_dropout((serial, False), ones, p) for serial in (0, 0, 1))
    assert set(first.unique().tolist()) == set(F.dropout(ones, p).unique().tolist())
    assert torch.equal(first, again)
    assert (first == 0).float().mean() == pytest.approx(p, abs=0.01)
    assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(p * p, abs=0.01)


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(8, 24)

    def forward(self, x):
        return F.scaled_dot_product_attention(*self.project(x).chunk(3, -1), dropout_p=0.5)


def pipeline(ranks, **options):
    torch.manual_seed(0)
    model = nn.Sequential(Attends(), Attends()).double()
    options |= {"split_at": "1"} if ranks == 2 else {}
    return auto_pipeline(model, devices=["cpu"] * ranks, microbatches=2, loss_fn=square, **options)


def test_attention_draws_alike_on_any_ranks_and_when_recomputed():
    x = torch.randn(1, 2, 5, 8, dtype=torch.float64).expand(4, -1, -1, -1)
    found = []
    for ranks, recompute in ((1, False), (2, False), (2, True)):
        pipe = pipeline(ranks, recompute=recompute)
        torch.manual_seed(1)
        losses = [pipe.train_step(x) for _ in range(2)]
        found.append([*losses, *(p.grad for p in pipe.parameters())])
    assert_close(found[1], found[0])
    assert_close(found[2], found[0])
    assert losses[0] != losses[1]
    output = pipe(x)
    assert not torch.equal(output[:2], output[2:])  # equal rows, in different micro-batches
    pipe.verify(x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_attention_in_threads_never_locks_the_default_generator(mode, monkeypatch):
    pipe, x = pipeline(2), torch.randn(4, 2, 5, 8, dtype=torch.float64)
    locked, draws = [], []
    lock, dispatch = rng.locked_generator, generators._RedirectMode._draw_with_argument

    def watched_lock(device):
        locked.append(threading.current_thread())
        return lock(device)

    def watched_draw(self, call):
        draws.append(call)
        return dispatch(self, call)

    monkeypatch.setattr(rng, "locked_generator", watched_lock)
    monkeypatch.setattr(generators._RedirectMode, "_draw_with_argument", watched_draw)
    with mode():
        pipe(x)
    assert len(draws) == 4 and set(locked) <= {threading.current_thread()}
