"""`compile=True` gives the same answer under any schedule.

On the CPU these stop short of generating C++, which takes minutes, unless FXPIPE_TEST_INDUCTOR=1.
"""

import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters

from fxpipe import auto_pipeline, ops
from fxpipe.ops import cpu
from fxpipe.passes.unpad import analysis
from tests.compare import assert_close, check_call, check_step, split, square


@pytest.fixture(autouse=True)
def compiles(device, monkeypatch):
    if device == "cpu" and not os.environ.get("FXPIPE_TEST_INDUCTOR"):
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    counters.clear()
    yield
    assert counters["stats"]["unique_graphs"] > 0


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(9, 8, padding_idx=0), nn.Conv1d(8, 8, 3, padding=1)
        self.mix, self.head = nn.Linear(8, 8), nn.Linear(8, 9, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids, labels):
        x = self.conv(self.embed(ids).mT).mT.contiguous()
        logits = self.head(self.mix(x).relu_())
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def tagged(rows, length, device):
    ids = torch.randint(9, (rows, length), device=device)
    return ids, ids.masked_fill(ids > 5, -100)


def itself(loss):
    return loss


@pytest.mark.slow
def test_zero_bubble_with_changing_shapes(device, monkeypatch):
    monkeypatch.setattr(analysis, "MIN_WEIGHT_ELEMENTS", 1)
    deferred_grads, add_up = [], ops.compute_weight_grads
    monkeypatch.setattr(
        ops, "compute_weight_grads", lambda shares: add_up(deferred_grads.extend(shares) or shares)
    )
    options = dict(loss_fn=itself, microbatches=2, schedule="zb-h1", compile=True)
    pipe, twin = split(Tagger().double(), device, 2, **options)
    for rows, length in ((4, 12), (6, 9)):
        check_step(pipe, twin, *tagged(rows, length, device), loss_fn=itself)
    assert deferred_grads


def mlp(*middle):
    return nn.Sequential(nn.Linear(8, 8), *middle, nn.Linear(8, 8))


def test_recomputation_and_a_retained_graph(device):
    options = dict(loss_fn=square, microbatches=2, compile=True)
    x = torch.randn(4, 8, dtype=torch.float64, device=device)
    check_step(*split(mlp(nn.GELU()).double(), device, 2, recompute=True, **options), x)
    pipe, twin = split(mlp(nn.GELU()).double(), device, 1, **options)
    square(output := pipe(x)).backward(retain_graph=True)
    square(output).backward()
    (2 * square(twin(x))).backward()
    check_call(pipe, twin, x)


class Noisy(nn.Module):
    def forward(self, x):
        return F.dropout(x, 0.5) + torch.rand_like(x)


def test_recomputation_draws_the_same_noise(device):
    model, x = mlp(Noisy()).double(), torch.randn(4, 8, dtype=torch.float64, device=device)
    found = []
    # On an accelerator, uncompiled dropout is another kernel with other numbers.
    for options in (dict(compile=device != "cpu"), dict(compile=True, recompute=True)):
        pipe = auto_pipeline(model, devices=[device], loss_fn=square, microbatches=2, **options)
        model.zero_grad()
        torch.manual_seed(1)
        found.append([pipe.train_step(x), *(p.grad for p in model.parameters())])
    assert_close(*found)


def test_half_precision_on_the_other_kernels(device, monkeypatch):
    monkeypatch.setattr(cpu, "processor_features", lambda: frozenset({"avx2"}))
    pipe, twin = split(Tagger(), device, 1, loss_fn=itself, microbatches=1, compile=True)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        check_step(pipe, twin, *tagged(4, 6, device), loss_fn=itself, tolerance=3e-2)
