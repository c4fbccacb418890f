"""Which code inside an opaque module keeps its micro-batches, and which does not."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxpipe._torch.rng import StepSeed
from fxpipe.ir.inputs import Inputs
from fxpipe.opaque.row_experiment import is_close
from fxpipe.tracer.cache import TraceCache
from tests.compare import check_step, split, square
from tests.passes.shared_fakes import shared_fakes  # noqa: F401  (a fixture)

WIDTH, EXPERTS = 8, 4
NEVER = 10**6  # more tokens than any batch here has, and larger than any value


class Block(nn.Module):
    """Runs `body` on its tokens, as an opaque module."""

    def __init__(self, body):
        super().__init__()
        self.body, self.router = body, nn.Linear(WIDTH, EXPERTS)
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / WIDTH)
        self.register_buffer("overflows", torch.zeros(()))

    def forward(self, x, ids):
        x.data_ptr()
        return self.body(self, x.flatten(0, 1), ids.flatten()).view_as(x)

    def choose(self, x):
        return self.router(x).argmax(-1)


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.first, self.block = nn.Linear(WIDTH, WIDTH), Block(body)
        self.last = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6)))

    def forward(self, x, ids):
        return self.last(self.block(self.first(x) + 0 * ids[..., None], ids))


def batch(rows=6, length=5):
    """No two tokens have the same id."""
    return torch.randn(rows, length, WIDTH), torch.arange(rows * length).view(rows, length) + 500


def overlaps(body, inputs=None):
    torch.manual_seed(0)
    model = Model(body)
    traces = TraceCache(model, torch.device("cpu"), {})
    trace, _ = traces.get(Inputs.of(model.forward, inputs or batch(), {}), None, StepSeed())
    assert "block" in trace.opaque
    return (0, 0) in trace.sizes.places(
        trace.batching.symbol
    ) and not trace.batching.cross_batch_nodes


def each_expert(limit=lambda places: places, skip=lambda places: False):
    def body(block, x, ids):
        out, chosen = torch.zeros_like(x), block.choose(x)
        for expert in range(EXPERTS):
            (places,) = torch.where(chosen == expert)
            if not skip(places):
                places = limit(places)
                out.index_add_(0, places, x[places] @ block.weight[expert])
        return out

    return body


def masks(block, x, ids):
    out, (gates, chosen) = torch.zeros_like(x), block.router(x).softmax(-1).topk(2)
    for expert in range(EXPERTS):
        for slot in range(2):
            if (mask := chosen[:, slot] == expert).any():
                out[mask] += x[mask] @ block.weight[expert] * gates[mask, slot, None]
    return out


def hit_experts(extra=lambda block, expert: 0):
    def body(block, x, ids):
        out, (gates, chosen) = torch.zeros_like(x), block.router(x).softmax(-1).topk(2)
        mask = F.one_hot(chosen, EXPERTS + 1).permute(2, 1, 0)  # the last expert is never hit
        for (expert,) in torch.greater(mask.sum((1, 2)), 0).nonzero():
            slots, places = torch.where(mask[expert])
            found = x[places] @ block.weight[expert % EXPERTS] * gates[places, slots, None]
            out = out.index_add(0, places, found) + extra(block, expert)
        return out

    return body


def unique_experts(block, x, ids):
    out, chosen = torch.empty_like(x), block.choose(x)
    for expert in chosen.unique().tolist():
        out[chosen == expert] = x[chosen == expert] @ block.weight[expert]
    return out


def sorted_tokens(read, limit=lambda count: count):
    def body(block, x, ids):
        chosen, order = block.choose(x).sort()
        tokens, start, parts = x[order], 0, []
        for expert, count in enumerate(read(torch.bincount(chosen, minlength=EXPERTS))):
            part = tokens[start : start + count] @ block.weight[expert]
            kept = limit(count)
            parts.append(torch.cat([part[:kept], part[kept:] * 0]))
            start = start + count
        return torch.cat(parts)[order.argsort()]

    return body


def grouped(limit=lambda counts: counts):
    def body(block, x, ids):
        chosen, order = block.choose(x).sort()
        counts = limit(torch.histc(chosen.float(), EXPERTS, 0, EXPERTS - 1))
        found = F.grouped_mm(x[order], block.weight, offs=counts.cumsum(0, dtype=torch.int32))
        return torch.empty_like(x).index_copy_(0, order, found)

    return body


def ranked_within_experts(block, x, ids):
    mask = F.one_hot(block.choose(x), EXPERTS)
    return x * ((mask.cumsum(0) * mask).sum(1, keepdim=True) <= NEVER)


def mean_by_scatter(block, x, ids):
    sums = x.new_zeros(1000, WIDTH).index_add(0, ids, x)
    return sums[ids]


def mean_by_loop(block, x, ids):
    out = torch.empty_like(x)
    for each in ids.unique():
        out[ids == each] = x[ids == each].mean(0)
    return out


def centres_outliers(block, x, ids):
    x, rare = x.clone(), x[:, 0] > NEVER
    x[rare] = x[rare] - x[rare].mean(0)
    return x


def converges(block, x, ids):
    while (large := x.abs() > 1).any():
        x = torch.where(large, x / 2, x)
    return x


def with_backward(backward):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return backward(grad)

    return lambda block, x, ids: Function.apply(F.layer_norm(x, [WIDTH]) @ block.weight[0])


def in_numpy(function):
    return lambda block, x, ids: x + torch.from_numpy(function(x.detach().numpy()))


KEEP = {
    "where": each_expert(),
    "where, unless empty": each_expert(skip=lambda places: len(places) == 0),
    "masks": masks,
    "hit experts": hit_experts(),
    "unique experts": unique_experts,
    "counts as a list": sorted_tokens(torch.Tensor.tolist),
    "counts as tensors": sorted_tokens(list),
    "counts as integers": sorted_tokens(lambda counts: map(int, counts)),
    "counts in numpy": sorted_tokens(lambda counts: counts.numpy().tolist()),
    "grouped_mm": grouped(),
    "a loop until each element is done": converges,
    "a needless clamp skipped": lambda block, x, ids: x.clamp(max=9) if (x > 9).any() else x,
    "chunks above a size": lambda block, x, ids: (
        torch.cat([part.sin() for part in x.split(NEVER)]) if len(x) > NEVER else x.sin()
    ),
    "a custom backward pass": with_backward(lambda grad: grad.clamp(-1, 1)),
    "numpy": in_numpy(lambda x: np.sort(x, 1)),
}
MIX = {
    "a capacity": each_expert(lambda places: places[:NEVER]),
    "a capacity in an index": each_expert(lambda places: places[:, None][:NEVER, 0]),
    "a capacity by split": each_expert(lambda places: places.split(NEVER)[0]),
    "a capacity by position": each_expert(lambda p: p[torch.arange(len(p)) < NEVER]),
    "a capacity that Python tests": each_expert(skip=lambda places: len(places) > NEVER),
    "a capacity by subtraction": each_expert(skip=lambda places: max(len(places) - NEVER, 0)),
    "a capacity on counts": sorted_tokens(torch.Tensor.tolist, lambda count: min(count, NEVER)),
    "a capacity on offsets": grouped(lambda counts: counts.clamp(max=NEVER)),
    "a capacity on ranks": ranked_within_experts,
    "a bias from each hit expert": hit_experts(lambda block, expert: (expert == EXPERTS) * 1.0),
    "a sum over one id": mean_by_scatter,
    "a mean over one id": mean_by_loop,
    "a mean over rare tokens": centres_outliers,
    "a branch on the maximum": lambda block, x, ids: x / 2 if x.max() > NEVER else x,
    "a branch on any": lambda block, x, ids: x / 2 if (x < NEVER).any() else x,
    "a branch on a rare count": lambda block, x, ids: x / 2 if int((x > NEVER).sum()) else x,
    "a branch on the size": lambda block, x, ids: x - x.mean(0) if len(x) > NEVER else x,
    "a branch inside a branch": lambda block, x, ids: (
        (-x if x.min() > NEVER else x) if x.max() > NEVER else x
    ),
    "a choice by the maximum": lambda block, x, ids: torch.where(x.max() > NEVER, -x, x),
    "an operation with no rule": lambda block, x, ids: x.renorm(2, 1, NEVER),
    "a gradient clipped by its norm": with_backward(lambda g: g * (NEVER / g.norm()).clamp(max=1)),
    "a choice by the maximum, after numpy": lambda block, x, ids: (
        x * torch.from_numpy(x.detach().numpy() * 2).max().clamp(min=NEVER)
    ),
    "values read in turn by rare tokens": lambda block, x, ids: x.index_put(
        (rare := x[:, 0] > NEVER,), block.weight.repeat(9, 1, 1).flatten(0, 1)[: rare.sum()]
    ),
    "a NaN in numpy": in_numpy(lambda x: x * (np.nan if len(x) > 5 * 5 else 0)),
}


@pytest.mark.parametrize("name", KEEP)
@pytest.mark.usefixtures("shared_fakes")
def test_rows_stay_apart(name):
    assert overlaps(KEEP[name])


@pytest.mark.parametrize("name", MIX)
@pytest.mark.usefixtures("shared_fakes")
def test_rows_mix_even_if_this_batch_does_not_show_it(name):
    assert not overlaps(MIX[name])


def test_unseen_code_is_compared_at_the_real_size():
    body = in_numpy(lambda x: x * (np.arange(len(x))[:, None] > 20_000).astype(x.dtype))
    assert not overlaps(body, batch(64, 600))


def test_unseen_code_is_compared_on_the_real_batch():
    x, ids = batch()
    body = in_numpy(lambda x: x * (np.abs(x).max() > NEVER))
    x[0] *= 100 * NEVER
    assert not overlaps(body, (x, ids))


def test_unseen_code_is_compared_again_for_a_larger_batch(device):
    def body(block, x, ids):
        places = torch.from_numpy(np.arange(len(x.detach().cpu().numpy())))
        return x * (places < 100).to(x)[:, None]

    pipe, twin = split(Model(body).double(), device, loss_fn=square)
    for rows in (6, 64):
        x, ids = batch(rows)
        check_step(pipe, twin, x.to(device, torch.float64), ids.to(device))
    assert any("block" in note and "mixes" in note for note in pipe.plan.notes)


def test_an_effect_on_a_rare_branch_happens_once(device):
    def body(block, x, ids):
        if x.abs().max() > 1000:
            block.overflows += 1
        return x.tanh()

    pipe, twin = split(Model(body).double(), device, loss_fn=square, recompute=True)
    x, ids = batch()
    for scale in (1, 1e5):
        check_step(pipe, twin, x.to(device, torch.float64) * scale, ids.to(device))
    assert twin.block.overflows == 1


@pytest.mark.parametrize("odd", [torch.nan, torch.inf])
def test_a_finite_number_is_not_close_to_nan_or_infinity(odd):
    numbers, others = torch.tensor([1.0, 2.0]), torch.tensor([1.0, odd])
    assert is_close(others, others)
    assert not is_close(numbers, others) and not is_close(others, numbers)
