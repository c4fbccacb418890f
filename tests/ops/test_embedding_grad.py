"""A frequent token's row is as accurate as a float32 sum that is rounded once."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe import auto_pipeline, ops
from fxpipe._torch import compat
from fxpipe.comm.world import process_count
from fxpipe.ops import embedding_grad
from fxpipe.runtime.params.dtensors import full_tensor
from fxpipe.runtime.program_cache import ProgramCache
from tests.models import itself
from tests.ranks import on_ranks

FREQUENT, WIDTH = 3, 64
SMALL, LARGE = 16, 4096  # with 6,144 tokens, these sum in a float32 table and at the step's end


class Weighted(nn.Module):
    """The gradient of each lookup is `weights`, exactly, so all error comes from adding them."""

    def __init__(self, vocab, tied=False, **options):
        super().__init__()
        self.embed, self.tied = nn.Embedding(vocab, WIDTH, **options), tied
        self.gain = nn.Parameter(torch.ones(WIDTH))

    def forward(self, ids, weights):
        loss = (self.embed(ids) * self.gain * weights).sum(dtype=torch.float64)
        if self.tied:
            logits = F.linear(weights[:, :1] * self.gain, self.embed.weight)
            loss = loss + logits.sum(dtype=torch.float64) / 64
        return loss


def batch(vocab, dtype, device):
    """About 5,000 of its 6,144 tokens are the same."""
    ids = torch.randint(vocab, (64, 96)).masked_fill(torch.rand(64, 96) < 0.82, FREQUENT)
    weights = torch.randn(64, 96, WIDTH) + 0.1 * torch.randn(WIDTH)
    return ids.to(device), weights.to(device, dtype)


def exact_gradient(model, batches):
    twin = copy.deepcopy(model).to("cpu", torch.float64)
    for ids, weights in batches:
        twin(ids.cpu(), weights.cpu().double()).backward()
    return twin.embed.weight.grad.to_dense()


def assert_rounded_about_once(found, exact, leeway=1.01):
    """More `leeway` is for a sum of a few gradients that were each rounded once."""
    for rows in (FREQUENT, slice(None)):
        once = (exact[rows].to(found.dtype).double() - exact[rows]).norm()
        assert (found.cpu()[rows].double() - exact[rows]).norm() <= leeway * once


def check_steps(model, dtype, device, steps=1, **options):
    batches = [batch(len(model.embed.weight), dtype, device) for _ in range(steps)]
    exact = exact_gradient(model.to(device, dtype), batches)
    pipe = auto_pipeline(model, devices=[device] * 2, loss_fn=itself, **options)
    for each in batches:
        pipe.train_step(*each)
    assert pipe.plan.microbatches == options["microbatches"]
    assert_rounded_about_once(
        model.embed.weight.grad, exact, 2.5 if steps > 1 or model.tied else 1.01
    )


@pytest.mark.parametrize("vocab", [SMALL, LARGE])
@pytest.mark.parametrize(
    ("dtype", "microbatches", "tied"),
    [(torch.bfloat16, 1, False), (torch.bfloat16, 64, True), (torch.float16, 64, False)],
)
def test_a_frequent_token(vocab, dtype, microbatches, tied, device):
    check_steps(Weighted(vocab, tied, padding_idx=0), dtype, device, microbatches=microbatches)


@pytest.mark.parametrize("vocab", [SMALL, LARGE])
def test_accumulating_in_place_under_autocast(vocab, device, monkeypatch):
    monkeypatch.setattr(ProgramCache, "is_memory_tight", lambda *_: True)
    monkeypatch.setattr(embedding_grad, "_BLOCK", 2**17)
    with torch.autocast(torch.device(device).type, torch.bfloat16):
        check_steps(Weighted(vocab), torch.bfloat16, device, steps=3, microbatches=32)


@pytest.mark.parametrize("vocab", [SMALL, LARGE])
def test_a_compiled_stage(vocab, device, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    check_steps(Weighted(vocab), torch.bfloat16, device, microbatches=32, compile=True)


def on_a_rank(vocab, **options):
    model, (ids, weights) = Weighted(vocab).bfloat16(), batch(vocab, torch.bfloat16, "cpu")
    exact = exact_gradient(model, [(ids, weights)])
    pipe = auto_pipeline(
        model,
        (ids, weights),
        devices=["cpu"] * process_count(),
        loss_fn=itself,
        microbatches=32,
        **options,
    )
    if "data_parallel" in options:
        ids, weights = (tensor.chunk(2)[torch.distributed.get_rank()] for tensor in (ids, weights))
    pipe.train_step(ids, weights)
    assert compat.is_dtensor(model.embed.weight) == ("tp_plan" in options)
    assert_rounded_about_once(full_tensor(model.embed.weight.grad), exact, 2.5)


@pytest.mark.parametrize(
    "options",
    [{"data_parallel": 2}, {"tensor_parallel": 2, "tp_plan": {"embed": "rowwise"}}],
    ids=["replicas", "tensor"],
)
def test_across_processes(options):
    on_ranks(2, on_a_rank, SMALL, **options)


def test_a_sparse_gradient_that_we_make_dense():
    model = Weighted(SMALL, sparse=True).bfloat16()
    inputs = batch(SMALL, torch.bfloat16, "cpu")
    exact = exact_gradient(model, [inputs])
    model(*inputs).backward()
    assert_rounded_about_once(ops.to_dense(model.embed.weight.grad), exact)


class Operations(compat.TorchDispatchMode):
    """Notes each operation's tags, and the bytes of each tensor that is allocated."""

    def __init__(self):
        super().__init__()
        self.tags, self.allocated = set(), []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        self.tags.update(op.tags)
        if isinstance(result, torch.Tensor) and not op._schema.returns[0].alias_info:
            self.allocated.append(result.nbytes)
        return result


@pytest.mark.parametrize(("microbatches", "float32_tables"), [(16, 0), (48, 1)])
def test_no_wait_and_at_most_one_float32_table_in_a_step(
    microbatches, float32_tables, device, monkeypatch
):
    monkeypatch.setattr(embedding_grad, "_BLOCK", 2**12)
    weight = torch.zeros(1024, WIDTH, dtype=torch.bfloat16, device=device)
    ids = torch.randint(9, (microbatches, 100), dtype=torch.int32).to(device)
    grads = torch.randn(microbatches, 100, WIDTH).to(weight)

    def step():
        gradient = embedding_grad.EmbeddingGradient(weight, microbatches)
        for lookup in zip(ids, grads, strict=True):
            gradient.add(*lookup)
        return gradient.add_to(None, weight)

    with Operations() as seen:
        total = step()
    assert not seen.tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
    assert sum(nbytes > weight.nbytes for nbytes in seen.allocated) == float32_tables
    assert torch.equal(total, step())
