"""Dense masks are built for a micro-batch at a time, and the answer stays the same."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from fxpipe import make_plan, ops
from fxpipe._torch.compat import FakeTensor
from fxpipe.codegen.generated import GeneratedModule
from fxpipe.passes.unpad import analysis
from tests.compare import assert_close, assert_same_state, check_call, check_step, on, split, spread
from tests.ranks import on_ranks

ROWS, LENGTH, WIDTH, WORDS = 12, 192, 8, 11
WHOLE_MASK = ROWS * LENGTH * LENGTH
sdpa = F.scaled_dot_product_attention


class Sizes(TorchDispatchMode):
    """Notes the number of elements in each real tensor that an operation returns."""

    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = (leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.seen.update(t.numel() for t in tensors if not (isinstance(t, FakeTensor) or t.is_meta))
        return result


@pytest.fixture
def sizes(monkeypatch):
    """Watches the stages' threads too."""
    seen, call = set(), GeneratedModule.__call__

    def watched(*args, **kwargs):
        with Sizes(seen):
            return call(*args, **kwargs)

    monkeypatch.setattr(GeneratedModule, "__call__", watched)
    return Sizes(seen)


@pytest.fixture(autouse=True)
def packs_at_any_size(monkeypatch):
    monkeypatch.setattr(analysis, "MIN_WEIGHT_ELEMENTS", 1)
    monkeypatch.setattr(ops.tokens, "_LEAST_ON_ACCELERATOR", 1)


def text(rows=ROWS, length=LENGTH):
    ids = torch.randint(1, WORDS, (rows, length))
    real = torch.arange(length) < torch.linspace(length, 2, rows)[:, None]
    return ids, real, ids.masked_fill(~real, -100)


def causal(real):
    places = torch.arange(real.shape[1], device=real.device)
    return places[:, None] >= places


def padded(real):
    return (causal(real) & real[:, None, :])[:, None]


def written_in_place(real):
    mask = torch.zeros(len(real), 1, real.shape[1], real.shape[1], device=real.device).double()
    mask.masked_fill_(~causal(real), -1e30)
    mask[:, :, :, 1:] = mask[:, :, :, 1:].masked_fill(~real[:, None, None, 1:], -1e30)
    return mask


def indexed_by_row(real):
    rows, places = (torch.arange(size, device=real.device) for size in real.shape)
    return real[rows[:, None, None, None], (places[:, None] - places).abs()]


def unmasks_empty_rows(real):
    mask = padded(real.flip(1))
    return mask | ~mask.any(-1, keepdim=True)


def picked_from_several(real):
    earlier, later = torch.stack([padded(real), padded(real).mT], 1).unbind(1)
    return earlier | later


def reads_row_numbers(real):
    rows, places = (torch.arange(size, device=real.device) for size in real.shape)
    return (places[:, None] - places).abs() <= rows[:, None, None, None]


def writes_row_numbers(real):
    rows = torch.arange(len(real), device=real.device)[:, None, None, None]
    bias = rows.expand(-1, 1, real.shape[1], real.shape[1]).double()
    return bias.mul_(padded(real))


def stores_row_numbers(real):
    rows, bias = torch.arange(len(real), device=real.device), padded(real).long()
    bias[rows, 0, -1, 0] = rows
    return bias.double()


def spares_the_first_row(real):
    rows, bias = torch.arange(len(real), device=real.device), padded(real).double()
    bias[rows.bool()] = causal(real).double()
    return bias


MASKS = {
    "padded": padded,
    "expanded": lambda real: causal(real).expand(len(real), 1, -1, -1),
    "written in place": written_in_place,
    "indexed by row": indexed_by_row,
    "unmasks empty rows": unmasks_empty_rows,
    "picked from several": picked_from_several,
}
WHOLE_MASKS = {
    "reads row numbers": reads_row_numbers,
    "writes row numbers": writes_row_numbers,
    "stores row numbers": stores_row_numbers,
    "spares the first row": spares_the_first_row,
    "mixes rows": lambda real: padded(real) | padded(real).roll(1, 0),
    "reads a total": lambda real: padded(real).double() * 20 / padded(real).sum(),
    "reads the batch size": lambda real: padded(real).double() * len(real),
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask):
        return x + self.out(sdpa(*self.qkv(x)[:, None].chunk(3, -1), mask)[:, 0])


class OpaqueBlock(Block):
    def forward(self, x, mask):
        x.data_ptr()
        return super().forward(x, mask)


class Decoder(nn.Module):
    def __init__(self, make_mask, block=Block, checkpointed=(), depth=2):
        super().__init__()
        self.make_mask, self.checkpointed = make_mask, checkpointed
        self.embed, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.double()

    def forward(self, ids, real, labels):
        x, mask = self.embed(ids), self.make_mask(real)
        for index, block in enumerate(self.blocks):
            if index in self.checkpointed:
                x = checkpoint(block, x, mask, use_reentrant=False)
            else:
                x = block(x, mask)
        return F.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


def itself(loss):
    return loss


def check_no_whole_mask(model, batch, sizes, device, **options):
    """From tracing and planning to the end of the step."""
    pipe, twin = split(model, device, 2, microbatches=6, **options)
    with sizes:
        loss = pipe.train_step(**batch)
    assert 2 * LENGTH * LENGTH <= max(sizes.seen) < WHOLE_MASK / 2
    expected = twin(**batch)
    expected = getattr(expected, "loss", expected)
    expected.backward()
    assert_close(loss, expected, 1e-6)
    assert_same_state(pipe, twin, 1e-6)
    return pipe, twin


def named(batch):
    return dict(zip(("ids", "real", "labels"), batch, strict=True))


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.sweep
def test_no_mask_is_built_for_the_whole_batch(name, sizes, device):
    batch = named(on(device, text()))
    pipe, twin = check_no_whole_mask(Decoder(MASKS[name]), batch, sizes, device)
    pipe.zero_grad(), twin.zero_grad()
    check_step(pipe, twin, **named(on(device, text(7, 9))), loss_fn=itself)
    assert pipe.traces == 1


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (dict(checkpointed=(1, 3), depth=4), {}),
        (dict(block=OpaqueBlock), {}),
        ({}, dict(recompute=True, schedule="zb-h1")),
    ],
    ids=["checkpointed", "opaque", "recomputed"],
)
@pytest.mark.sweep
def test_no_whole_mask_is_built_in_code_that_runs_twice_or_is_probed(model, options, sizes, device):
    batch = named(on(device, text()))
    check_no_whole_mask(Decoder(padded, **model), batch, sizes, device, **options)


@pytest.mark.parametrize("packed", [False, True])
def test_no_whole_mask_is_built_in_a_public_model(packed, sizes, device):
    widths = dict(hidden_size=WIDTH, intermediate_size=WIDTH, num_attention_heads=1)
    config = hf.MistralConfig(
        **widths, vocab_size=WORDS, num_key_value_heads=1, num_hidden_layers=2, sliding_window=50
    )
    ids, real, labels = text()
    batch = dict(input_ids=ids, labels=labels, use_cache=False)
    if packed:
        batch["position_ids"] = torch.arange(LENGTH) % (20 + torch.arange(ROWS)[:, None])
    else:
        batch["attention_mask"] = real.long()
    check_no_whole_mask(hf.MistralForCausalLM(config).double(), on(device, batch), sizes, device)


@pytest.mark.parametrize("name", WHOLE_MASKS)
@pytest.mark.sweep
def test_a_mask_that_needs_the_whole_batch_gets_it(name, device):
    pipe, twin = split(Decoder(WHOLE_MASKS[name]), device, 2, microbatches=3)
    check_step(pipe, twin, *on(device, text(5, 9)), loss_fn=itself)


class Returning(Decoder):
    """Its mask is made from a buffer, read by rows of another layout, and returned."""

    def __init__(self):
        super().__init__(None)
        self.register_buffer("allowed", torch.rand(300, 300) < 0.5)

    def forward(self, ids, real, labels):
        x, mask = self.embed(ids), real[:, None, None, :] & self.allowed
        twice = torch.stack([x, -x]).flatten(0, 1)
        x = self.blocks[0](twice, mask.repeat_interleave(2, 0)).unflatten(0, (2, -1)).sum(0)
        return self.blocks[1](x, mask), mask


def test_a_mask_may_be_needed_both_ways(device):
    pipe, twin = split(Returning(), device, 2, microbatches=2)
    check_call(pipe, twin, *on(device, text(4, 300)), loss_fn=lambda output: output[0].mean())


class Fading(OpaqueBlock):
    def __init__(self):
        super().__init__()
        self.register_buffer("slope", torch.ones(()))

    def forward(self, x, mask):
        self.slope.mul_(0.5)
        return super().forward(x, mask)


def test_a_mask_is_not_rebuilt_from_a_buffer_that_an_opaque_call_has_changed(device):
    class Model(Decoder):
        def __init__(self):
            super().__init__(self.sloped, Fading)

        def sloped(self, real):
            return padded(real) * self.blocks[0].slope

    pipe, twin = split(Model(), device, 2)
    check_step(pipe, twin, *on(device, text(4, 9)), loss_fn=itself)


class Distances(nn.Module):
    """Its large value is computed in float32, and first read under autocast."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        products, hidden = x @ x.mT, self.first(x)
        with torch.autocast(x.device.type, torch.bfloat16):
            hidden = (products * hidden[..., :1]).mean(-1, keepdim=True) + hidden
        return self.last(hidden)


def test_a_value_is_not_rematerialized_under_its_readers_autocast(device):
    pipe, twin = split(Distances(), device, 2, microbatches=2)
    check_call(pipe, twin, torch.randn(4, 9, WIDTH).to(device))


def planned_peak(make_mask, rows, **model):
    with torch.device("meta"):
        decoder, batch = Decoder(make_mask, depth=4, **model).bfloat16(), text(rows, 2**13)
    options = dict(microbatches=rows, schedule="1f1b", recompute=False, split_at=["blocks.2"])
    return make_plan(decoder, batch, devices="2xH100", **options).peak_bytes


def test_the_plan_counts_attentions_copies_and_not_the_whole_mask():
    square = 2**26  # one row of the mask
    first, last = planned_peak(padded, 64)
    # In each of two blocks, two bytes an element; and two micro-batches are in flight at first.
    assert 8 * square < first < 16 * square
    assert first - last == pytest.approx(4 * square, rel=0.1)
    assert max(planned_peak(padded, 64, checkpointed=range(4))) < first - 7 * square


@pytest.mark.slow
def test_compiled_stages_rematerialize_too(monkeypatch, device):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    pipe, twin = split(Decoder(padded, checkpointed=[1]), device, 2, microbatches=2, compile=True)
    check_step(pipe, twin, *on(device, text(4, 9)), loss_fn=itself)


def on_replicas():
    for make_mask in (padded, indexed_by_row, written_in_place, reads_row_numbers):
        pipe, twin = spread(Decoder(make_mask), data_parallel=2, microbatches=2)
        batch, own = text(7, 9), slice(3, None) if pipe.data_rank else slice(3)
        expected = twin(*batch)
        expected.backward()
        assert_close(pipe.train_step(*(tensor[own] for tensor in batch)), expected)
        assert_same_state(pipe, twin)


def on_tensor_ranks():
    plan = {"blocks.*.qkv": "colwise", "blocks.*.out": "rowwise"}
    batch = text(4, 9)
    options = dict(tensor_parallel=2, tp_plan=plan, microbatches=2, example_args=batch)
    check_step(*spread(Decoder(indexed_by_row), **options), *batch, loss_fn=itself)


@pytest.mark.slow
def test_replicas_rematerialize_their_own_rows():
    on_ranks(2, on_replicas)


def test_tensor_ranks_rematerialize_the_mask():
    on_ranks(2, on_tensor_ranks)
