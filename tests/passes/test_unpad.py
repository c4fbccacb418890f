"""Tokens on which no result depends are left out, and the answer stays the same."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from fxpipe import ops
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.inputs import Inputs
from fxpipe.passes.unpad import analysis
from fxpipe.tracer.cache import TraceCache
from tests.compare import check_call, check_step, on, split
from tests.passes.shared_fakes import shared_fakes  # noqa: F401  (a fixture)

ROWS, LENGTH, WIDTH, WORDS = 6, 16, 8, 11
LOWEST = torch.finfo(torch.float64).min


@pytest.fixture(autouse=True)
def token_counts(monkeypatch):
    """Packs at any size, and counts the tokens that each linear layer is given."""
    monkeypatch.setattr(analysis, "MIN_WEIGHT_ELEMENTS", 1)
    monkeypatch.setattr(ops.tokens, "_TILE", 1)
    monkeypatch.setattr(ops.tokens, "_LEAST_SHARE", 0)
    monkeypatch.setattr(ops.tokens, "_LEAST_ON_ACCELERATOR", 1)
    counts, linear = [], ops.linear

    def counting(x, weight, bias=None):
        counts.append(x[..., 0].numel())
        return linear(x, weight, bias)

    monkeypatch.setattr(ops, "linear", counting)
    return counts


def text(rows=ROWS, length=LENGTH, left=False):
    ids = torch.randint(1, WORDS, (rows, length))
    mask = torch.arange(length) < torch.linspace(length, 2, rows)[:, None]
    mask = mask.flip(1) if left else mask
    return ids, mask, ids.masked_fill(~mask, -100)


class Encoder(nn.Module):
    """Two blocks. `attend(q, k, v, mask)` and `score(logits, mask, labels)` vary."""

    def __init__(self, attend, score):
        super().__init__()
        self.attend, self.score = attend, score
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.qkv = nn.ModuleList(nn.Linear(WIDTH, 3 * WIDTH) for _ in range(2))
        self.out = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, ids, mask, labels):
        x = self.embed(ids) + torch.arange(ids.shape[1], device=ids.device)[:, None] / 8
        for qkv, out in zip(self.qkv, self.out, strict=True):
            q, k, v = (t.unflatten(-1, (2, -1)).transpose(1, 2) for t in qkv(x).chunk(3, -1))
            x = x + out(self.attend(q, k, v, mask[:, None, None]).transpose(1, 2).flatten(2))
            x += x.tanh()
            x = x / x.norm(dim=-1, keepdim=True)  # no number, for a token of zeros
        return self.score(self.head(x), mask, labels)


def window(q):
    places = torch.arange(q.shape[2], device=q.device)
    return (places[:, None] - places).abs() < 2


def lowest(q, mask):
    return (~mask).to(q.dtype) * torch.finfo(q.dtype).min


sdpa = F.scaled_dot_product_attention
ATTENTION = {
    "padding": sdpa,
    "additive": lambda q, k, v, mask: sdpa(q, k, v, lowest(q, mask)),
    "a weak penalty": lambda q, k, v, mask: sdpa(q, k, v, (~mask).to(q.dtype) * -3),
    "learnt bias": lambda q, k, v, mask: sdpa(q, k, v, q[..., :1].masked_fill(~mask, -math.inf)),
    "masked twice": lambda q, k, v, mask: sdpa(
        q, k, v, q[..., :1].masked_fill(~window(q), LOWEST).masked_fill(~mask, LOWEST)
    ),
    "causal": lambda q, k, v, mask: sdpa(q, k, v, is_causal=True),
    "window": lambda q, k, v, mask: sdpa(q, k, v, window(q)),
    "unmasked": lambda q, k, v, mask: sdpa(q, k, v),
    "by hand": lambda q, k, v, mask: (q @ k.mT).softmax(-1) @ v,
}
SCORES = {
    "labels": lambda y, mask, labels: F.cross_entropy(y.flatten(0, 1), labels.flatten()),
    "next": lambda y, mask, labels: F.cross_entropy(y[:, :-1].mT, labels[:, 1:]),
    "first": lambda y, mask, labels: y[:, 0].square().mean(),
    "class": lambda y, mask, labels: F.cross_entropy(y[:, 0], labels[:, -1].clamp(min=0)),
    "pooled": lambda y, mask, labels: (y * mask[..., None]).sum(1).square().mean(),
    "chosen": lambda y, mask, labels: torch.where(mask[..., None], y, 0).square().mean(),
    "a learnt choice": lambda y, mask, labels: torch.where(y > 0, mask[..., None], other=y).mean(),
    "neighbours": lambda y, mask, labels: (
        (y[:, 1:] - y[:, :-1]).square().sum(-1).sqrt() * mask[:, 1:]
    ).sum(),
    "the others": lambda y, mask, labels: torch.where(mask[..., None], 0, y).square().mean(),
    "a mean over all": lambda y, mask, labels: (
        ((y - y.mean(1, True)) * mask[..., None]).exp().mean()
    ),
}
KEEPS_ALL = {"neighbours", "a learnt choice", "the others", "a mean over all"}


def loss(output):
    return output


@pytest.mark.parametrize(
    ("attention", "score"),
    [(name, "labels") for name in ATTENTION]
    + [("padding", name) for name in [*SCORES][1:]]
    + [("masked twice", "next")],
)
@pytest.mark.usefixtures("shared_fakes")
@pytest.mark.sweep
def test_any_mask_and_loss_gives_the_same_answer(attention, score, token_counts, device):
    model = Encoder(ATTENTION[attention], SCORES[score]).double()
    pipe, twin = split(model, device, loss_fn=loss, microbatches=2)
    check_step(pipe, twin, *on(device, text()), loss_fn=loss)
    assert (sum(token_counts) < 5 * ROWS * LENGTH) == (score not in KEEPS_ALL)
    check_step(pipe, twin, *on(device, text(5, 9, left=True)), loss_fn=loss)
    assert pipe.traces == 1


@pytest.mark.parametrize("attention", ["padding", "additive", "causal"])
@pytest.mark.parametrize("options", [dict(schedule="zb-h1"), dict(recompute=True)], ids=str)
@pytest.mark.usefixtures("shared_fakes")
def test_padding_costs_nothing_in_any_layer(attention, options, token_counts, device):
    model = Encoder(ATTENTION[attention], SCORES["labels"]).double()
    pipe, twin = split(model, device, loss_fn=loss, microbatches=3, **options)
    ids, mask, labels = on(device, text())
    check_step(pipe, twin, ids, mask, labels, loss_fn=loss)
    assert sum(token_counts) == 5 * mask.sum() * (2 if "recompute" in options else 1)


def test_a_microbatch_may_need_no_token_or_part_of_a_tile(device, monkeypatch):
    monkeypatch.setattr(ops.tokens, "_TILE", 8)
    model = Encoder(sdpa, SCORES["labels"]).double()
    pipe, twin = split(model, device, loss_fn=loss, microbatches=3)
    ids, mask, labels = on(device, text())
    labels[2:4] = -100
    check_step(pipe, twin, ids, mask, labels, loss_fn=loss)


@pytest.mark.parametrize(("penalty", "scale"), [(-65504.0, 1e7), (-1e9, 1e12)])
@pytest.mark.usefixtures("shared_fakes")
def test_scores_may_outweigh_a_finite_mask(penalty, scale, device):
    def attend(q, k, v, mask):
        return sdpa(q.detach(), k.detach(), v, (~mask).to(q.dtype) * penalty, scale=scale)

    pipe, twin = split(Encoder(attend, SCORES["labels"]).double(), device, loss_fn=loss)
    check_step(pipe, twin, *on(device, text()), loss_fn=loss)


class Biased(nn.Module):
    """Attention with a learnt bias for the keys after a query, and another for the rest."""

    def __init__(self, combine):
        super().__init__()
        self.table, self.combine = nn.Embedding(2, 1), combine

    def forward(self, q, k, v, mask):
        places = torch.arange(q.shape[2], device=q.device)
        bias = self.table((places[:, None] >= places).long())[..., 0]
        return sdpa(q, k, v, self.combine(bias, mask))


@pytest.mark.parametrize(
    "combine",
    [
        lambda bias, mask: torch.where(mask, bias, LOWEST),
        lambda bias, mask: bias + lowest(bias, mask),
    ],
    ids=["filled", "added"],
)
@pytest.mark.usefixtures("shared_fakes")
def test_a_bias_that_becomes_infinite_shows_masked_keys(combine, token_counts, device):
    model = Encoder(Biased(combine), lambda y, mask, labels: y[:, 1].square().mean()).double()
    pipe, twin = split(model, device, loss_fn=loss, microbatches=2)
    batch = on(device, text(left=True))
    check_step(pipe, twin, *batch, loss_fn=loss)
    assert max(token_counts) < ROWS // 2 * LENGTH
    for each in (model, twin):
        each.attend.table.weight.data[0] = -math.inf
    check_step(pipe, twin, *batch, loss_fn=loss)


UNSAFE = {
    "packed": lambda x, y: (x - y).log(),
    "in place": lambda x, y: (x - y).log_(),
    "transposed": lambda x, y: (x - y).mT.log().mT,
    "in a slice": lambda x, y: (x - y)[:, 1:3].log().sum(-1, keepdim=True),
}


@pytest.mark.parametrize("name", UNSAFE)
@pytest.mark.usefixtures("shared_fakes")
def test_tokens_that_are_left_out_cause_no_nan(name, device, monkeypatch):
    class Ratio(nn.Sequential):
        def forward(self, x, mask):
            logs = UNSAFE[name](self[1](self[0](x)).square() + x + 1, x)
            return (logs * mask[:, : logs.shape[1], None]).sum()

    monkeypatch.setattr(ops.tokens, "_LEAST_SHARE", 0.3)
    model = Ratio(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)).double()
    pipe, twin = split(model, device, 2, microbatches=1)
    mask = text()[1]
    mask[0, 1] = False
    check_step(
        pipe, twin, *on(device, (torch.randn(ROWS, LENGTH, WIDTH).double(), mask)), loss_fn=loss
    )


def test_a_norm_that_cannot_be_packed_keeps_the_earlier_layers_packed(token_counts, device):
    def attend(q, k, v, mask):
        q = q * torch.rsqrt(q.pow(2).mean(-1, keepdim=True) + 1e-6)
        return sdpa(q, k / (k.var(-1, keepdim=True) + 1e-6).sqrt(), v, mask)

    pipe, twin = split(Encoder(attend, SCORES["labels"]).double(), device, loss_fn=loss)
    ids, mask, labels = on(device, text())
    check_step(pipe, twin, ids, mask, labels, loss_fn=loss)
    assert sum(token_counts) == 5 * mask.sum()


def test_two_rows_stand_for_a_large_batch_when_planning(monkeypatch):
    monkeypatch.setattr(analysis, "MAX_MEASURED_ELEMENTS", 2 * LENGTH)
    model, batch = Encoder(sdpa, SCORES["labels"]), text()
    inputs = Inputs.of(model.forward, batch, {})
    trace, _ = TraceCache(model, torch.device("cpu"), {}).get(
        inputs, None, StepSeed(), loss_only=True
    )
    assert {*trace.needed.shares.values()} == {float(batch[1][[1, 4]].float().mean())}


def test_an_output_keeps_every_token(token_counts, device):
    model = Encoder(sdpa, lambda y, mask, labels: y).double()
    pipe, twin = split(model, device, microbatches=2)
    check_call(pipe, twin, *on(device, text()))
    assert token_counts[-1] == ROWS // 2 * LENGTH


def test_tokens_are_skipped_where_the_batch_is_the_second_axis(token_counts, device):
    class Tagger(nn.Sequential):
        def forward(self, x, labels):
            return F.cross_entropy(super().forward(x).flatten(0, 1), labels.flatten())

    model = Tagger(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, WORDS)).double()
    axes = {"x": 1, "labels": 1}
    pipe, twin = split(model, device, loss_fn=loss, microbatches=4, batch_axes=axes)
    _, mask, labels = text()
    batch = on(device, (torch.randn(LENGTH, ROWS, 4).double(), labels.T.contiguous()))
    check_step(pipe, twin, *batch, loss_fn=loss)
    assert sum(token_counts) == 3 * mask.sum()


STEPS = [
    lambda x, mask: x[:, 1:],
    lambda x, mask: x[:, ::2],
    lambda x, mask: x[:, :1] + x,
    lambda x, mask: x[:, -1:],
    lambda x, mask: x[:, 0, None] * x[:, 1:].mean(1, keepdim=True) if x.shape[1] > 1 else x,
    lambda x, mask: x * mask[:, : x.shape[1], None],
    lambda x, mask: x.cumsum(1),
    lambda x, mask: x.roll(1, 1) + x.roll(1, 2),
    lambda x, mask: x.softmax(1),
    lambda x, mask: x.softmax(2),
    lambda x, mask: F.layer_norm(x, x.shape[2:]),
    lambda x, mask: F.layer_norm(x, x.shape[1:]),
    lambda x, mask: x.transpose(0, 1).tanh().transpose(0, 1),
    lambda x, mask: x.mT.reshape(x.shape),
    lambda x, mask: x.flatten(0, 1).sin().unflatten(0, x.shape[:2]),
    lambda x, mask: x.unflatten(2, (2, -1)).amax(2).repeat(1, 1, 2),
    lambda x, mask: torch.cat([x[..., 4:], -x[..., :4]], -1),
    lambda x, mask: torch.cat([x, x[:, :2]], 1)[:, :LENGTH],
    lambda x, mask: x + torch.arange(x.shape[1], device=x.device)[:, None],
    lambda x, mask: x.clone().mul_(x.sum(2, keepdim=True)),
    lambda x, mask: x @ (x.mT @ x) / 9,
    lambda x, mask: sdpa(*[x[:, None]] * 3, is_causal=True)[:, 0],
]


class Chain(nn.Module):
    def __init__(self, steps, ending):
        super().__init__()
        self.steps, self.ending = steps, ending
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(len(steps) + 1))

    def forward(self, x, mask, labels):
        for layer, step in zip(self.layers, self.steps, strict=False):
            x = step(layer(x), mask)
        x, kept = self.layers[-1](x), slice(x.shape[1])
        return self.ending(x, mask[:, kept], labels[:, kept].clamp(max=WIDTH - 1))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.usefixtures("shared_fakes")
def test_random_chains_of_calls_give_the_same_answer(seed, device):
    choose = random.Random(seed)
    ending = SCORES[choose.choice(["labels", "first", "class", "pooled"])]
    model = Chain(choose.choices(STEPS, k=3), ending).double()
    pipe, twin = split(model, device, 2, loss_fn=loss, microbatches=2)
    _, mask, labels = text()
    batch = torch.randn(ROWS, LENGTH, WIDTH).double(), mask, labels
    check_step(pipe, twin, *on(device, batch), loss_fn=loss)


SMALL = dict(vocab_size=WORDS, hidden_size=16, num_attention_heads=2, num_hidden_layers=2)
QUIET = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0, intermediate_size=16)
PUBLIC = {
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**SMALL, **QUIET)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(**SMALL, num_decoder_layers=2, d_kv=8, dropout_rate=0, decoder_start_token_id=0)
    ),
}


@pytest.mark.parametrize("name", PUBLIC)
@pytest.mark.sweep
def test_public_models_leave_out_their_padding(name, token_counts, device):
    pipe, twin = split(PUBLIC[name]().double(), device, microbatches=2)
    ids, mask, labels = on(device, text())
    batch = dict(input_ids=ids, attention_mask=mask.long(), labels=labels)
    check_step(pipe, twin, **batch, loss_fn=lambda output: output.loss)
    assert set(token_counts) == {int(half.sum()) for half in mask.chunk(2)}
