"""Attention gets the arguments that the unsplit model gives it, and loses nothing by that."""

from typing import Protocol, runtime_checkable

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.overrides import TorchFunctionMode

from fxpipe import auto_pipeline
from fxpipe._torch.compat import FakeTensor
from fxpipe._torch.rng import StepSeed
from fxpipe.codegen.generated import GeneratedModule
from fxpipe.ir.graph import attention_arguments
from fxpipe.ir.inputs import Inputs
from fxpipe.tracer.cache import TraceCache
from tests.compare import assert_close, check_call, check_step, import_package, on, split
from tests.models import Net, rows

ROWS, LENGTH, WORDS = 4, 12, 32
SMALL = dict(vocab_size=WORDS, hidden_size=16, num_attention_heads=4, num_hidden_layers=1)
DECODER = dict(**SMALL, intermediate_size=16, num_key_value_heads=2, head_dim=4)
LAYERS = ["sliding_attention", "full_attention"]


def gpt2():
    quiet = dict(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, bos_token_id=1, eos_token_id=1)
    return hf.GPT2LMHeadModel(hf.GPT2Config(**SMALL, **quiet))


def bert():
    quiet = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    return hf.BertForMaskedLM(hf.BertConfig(**SMALL, **quiet, intermediate_size=16))


def bart():
    sizes = dict(encoder_layers=1, decoder_layers=1, encoder_ffn_dim=16, decoder_ffn_dim=16)
    heads = dict(encoder_attention_heads=2, decoder_attention_heads=2)
    config = hf.BartConfig(vocab_size=WORDS, d_model=16, dropout=0, **sizes, **heads)
    return hf.BartForConditionalGeneration(config)


def llama():
    return hf.LlamaForCausalLM(hf.LlamaConfig(**DECODER))


def checkpointed():
    model = llama()
    model.gradient_checkpointing_enable()
    return model


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def gemma():
    config = hf.Gemma3TextConfig(
        **DECODER | dict(num_hidden_layers=2), sliding_window=4, layer_types=LAYERS
    )
    return hf.Gemma3ForCausalLM(config)


def text(kind):
    ids = torch.randint(3, WORDS, (ROWS, LENGTH))
    real = torch.arange(LENGTH) < LENGTH - 2 * torch.arange(ROWS)[:, None]
    positions = torch.arange(LENGTH) % (5 + torch.arange(ROWS)[:, None])
    extras = {
        "ids": {},
        "ones": dict(attention_mask=torch.ones_like(ids)),
        "right": dict(attention_mask=real.long(), labels=ids.where(real, -100)),
        "left": dict(attention_mask=real.flip(1).long()),
        "no cache": dict(use_cache=False),
        "packed": dict(position_ids=positions, use_cache=False),
    }
    return dict(input_ids=ids, labels=ids) | extras[kind]


def loss(output):
    return output.loss


class AttentionSpy(TorchFunctionMode):
    def __init__(self, seen):
        super().__init__()
        self.seen = seen

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func is F.scaled_dot_product_attention:
            mask = args[3] if len(args) > 3 else kwargs.get("attn_mask")
            flags = bool(kwargs.get("is_causal")), bool(kwargs.get("enable_gqa"))
            described = None if mask is None else (mask.dtype, mask.shape[1:])
            self.seen.add((described, *flags, args[1].shape[1:]))
        return func(*args, **kwargs)


@pytest.fixture
def in_stages(monkeypatch):
    """The forms of attention that stages run, on whichever thread."""
    seen, call = set(), GeneratedModule.__call__

    def spied(*args, **kwargs):
        with AttentionSpy(seen):
            return call(*args, **kwargs)

    monkeypatch.setattr(GeneratedModule, "__call__", spied)
    return seen


def check_attention(check, pipe, twin, in_stages, batch):
    expected = set()
    with AttentionSpy(expected):
        twin(**batch)
    in_stages.clear()
    check(pipe, twin, **batch, loss_fn=loss)
    assert in_stages == expected != set()
    assert pipe.plan.microbatches == 2


@pytest.mark.parametrize(
    ("build", "kinds"),
    [
        (llama, ["ids", "no cache", "packed"]),
        (checkpointed, ["ids", "left"]),
        (gpt2, ["ones", "left"]),
        (gemma, ["right", "ones"]),
        (bert, ["ones", "right"]),
        (bart, ["right", "ones"]),
    ],
)
@pytest.mark.sweep
def test_attention_gets_the_unsplit_models_arguments(build, kinds, in_stages, device):
    pipe, twin = split(build(), device, microbatches=2)
    for kind in kinds:
        check_attention(check_step, pipe, twin, in_stages, on(device, text(kind)))


def test_padded_and_unpadded_batches_alternate_on_two_traces(in_stages, device):
    pipe, twin = split(lora(), device, microbatches=2)
    for kind in ["ones", "right", "left"] * 4:
        check_attention(check_call, pipe, twin, in_stages, on(device, text(kind)))
        assert {stage.rank for stage in pipe.plan.stages if stage.parameters} == {0, 1, 2}
    assert pipe.traces == 2


def test_an_export_of_an_unpadded_batch_takes_any_mask(tmp_path):
    pipe, twin = split(gpt2(), microbatches=2)
    check_step(pipe, twin, **text("ones"), use_cache=False, loss_fn=loss)
    exported, batch = import_package(pipe.export(tmp_path)).load(), text("right")
    assert_close(exported(**batch, use_cache=False).loss, twin(**batch).loss)


def traced(model, shards=False, **batch):
    traces = TraceCache(model, torch.device("cpu"), {}, has_replicas=shards)
    return traces.get(Inputs.of(model.forward, (), batch), None, StepSeed(), loss_only=True)[0]


def attention_masks(trace):
    calls = trace.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    return {attention_arguments(node).get("attn_mask") for node in calls}


def test_inputs_without_values_take_the_shortcuts_that_need_none():
    with torch.device("meta"):
        model, unmasked, masked = checkpointed(), text("ids"), text("ones")
    assert attention_masks(traced(model, **unmasked)) == {None}
    assert None not in attention_masks(traced(model, **masked))


def test_a_large_batch_without_values_takes_shortcuts():
    with torch.device("meta"):
        model, ids = checkpointed(), torch.zeros(16, 2**15, dtype=torch.long)
    assert attention_masks(traced(model, input_ids=ids, labels=ids)) == {None}


@pytest.mark.parametrize("kind", ["ones", "right", "no cache", "packed"])
@pytest.mark.sweep
def test_replicas_take_shortcuts_on_their_own_rows(kind):
    trace = traced(llama(), shards=True, **text(kind))
    assert {guard.shortcut for guard in trace.guards} == {True}


def is_fake(tensor):
    return isinstance(tensor, FakeTensor)


class Gate(nn.Module):
    """`apply_mask(x, mask)` multiplies them. After that comes a harmless shortcut."""

    def __init__(self, apply_mask):
        super().__init__()
        self.apply_mask = apply_mask

    def forward(self, x, mask):
        x = self.apply_mask(x, mask)
        return x if not is_fake(mask) and (mask >= 0).all() else x * (mask >= 0)


class Gated(nn.Module):
    def __init__(self, apply_mask):
        super().__init__()
        self.first, self.gate = nn.Linear(4, 4), Gate(apply_mask)
        self.rest = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))

    def forward(self, x, mask):
        return self.rest(self.gate(self.first(x), mask)).square().mean()


def gated_batch(rows=4, length=5, kept=5):
    mask = (torch.arange(length) < kept).expand(rows, -1)[..., None].float()
    return dict(x=torch.randn(rows, length, 4), mask=mask)


def by_rows(x, mask):
    return torch.stack([x[row] * mask[row] for row in range(len(x))])


def by_tokens(x, mask):
    return torch.stack([x[:, place] * mask[:, place] for place in range(x.shape[1])], 1)


def by_count(x, mask):
    return x if int(mask.sum()) == mask.numel() else x * mask


HARMFUL = {
    "reads a count": by_count,
    "reads through numpy": lambda x, mask: x if mask.cpu().numpy().all() else x * mask,
    "reads an activation": lambda x, mask: x * mask if x.isfinite().all() else x,
    "reads a dense mask": lambda x, mask: x if (mask * mask.mT).all() else x * mask,
    "pins the batch size": by_rows,
    "pins the length": by_tokens,
    "mixes rows": lambda x, mask: (x.flip(0) * mask.flip(0)).flip(0),
}


@pytest.mark.parametrize("name", HARMFUL)
@pytest.mark.sweep
def test_a_harmful_shortcut_is_declined_and_others_are_kept(name, device):
    model = Gated(lambda x, mask: x * mask if is_fake(mask) else HARMFUL[name](x, mask))
    assert [guard.shortcut for guard in traced(model, **gated_batch()).guards] == [True]
    pipe, twin = split(model, device, microbatches=2)
    for sizes in [(4, 5, 5), (6, 7, 3), (4, 9, 4)]:
        check_step(pipe, twin, **on(device, gated_batch(*sizes)), loss_fn=lambda loss: loss)
    assert (pipe.traces, pipe.plan.notes) == (1, ())


def test_the_models_own_branch_is_no_shortcut():
    model = Gated(lambda x, mask: x * 2 if mask.all() else x * mask)
    assert [guard.shortcut for guard in traced(model, **gated_batch()).guards] == [False, True]


def test_replicas_decline_a_shortcut_that_leaves_out_a_total():
    model = Gated(lambda x, mask: x if not is_fake(mask) and mask.all() else x / mask.mean())
    assert len(traced(model, **gated_batch()).guards) == 2
    assert len(traced(model, shards=True, **gated_batch()).guards) == 1


def test_shortcuts_that_keep_changing_are_given_up_and_a_steady_branch_is_not():
    def by_token(x, mask):
        assert mask.isfinite().all()
        if is_fake(mask):
            return x * mask
        are_real = [bool(mask[:, place].all()) for place in range(5)]
        return x if all(are_real) else x * mask

    model = Gated(by_token)
    pipe = auto_pipeline(model, devices=["cpu"] * 2, microbatches=2)
    for pattern in range(20):
        batch = gated_batch()
        batch["mask"][:] = (pattern >> torch.arange(5)[:, None]) % 2
        assert_close(pipe.train_step(**batch), model(**batch))
    assert pipe.traces <= 10
    assert not pipe.plan.notes


@runtime_checkable
class Shaped(Protocol):
    shape: tuple


class ByDtype(type):
    def __instancecheck__(cls, item):
        return isinstance(item, torch.Tensor) and item.is_floating_point()


class Floating(metaclass=ByDtype):
    pass


@pytest.mark.parametrize(
    "kinds", [Shaped, Floating, torch.DoubleTensor, (torch.LongTensor, int), FakeTensor | Floating]
)
def test_only_a_check_for_fake_tensors_is_taken_for_one(kinds):
    model = Net(lambda net, x: net.plain(2 * x if isinstance(x, kinds) else x))
    pipe, twin = split(model, microbatches=2)
    check_call(pipe, twin, rows())
    assert pipe.plan.microbatches == 2
