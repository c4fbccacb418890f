"""Flash attention gets consistent offsets in each micro-batch, and is never probed."""

import sys

import pytest
import torch
import transformers.modeling_flash_attention_utils as integration
from transformers import LlamaConfig, LlamaForCausalLM

from tests.compare import check_step, on, split
from tests.lazy.foreign import stand_ins
from tests.lazy.foreign.support import (
    Calls,
    Stack,
    assert_overlaps,
    check,
    llama_batch,
    offsets,
    tokens,
    twins,
)


@pytest.fixture(autouse=True)
def no_faults():
    stand_ins.FAULTS.value = 0
    yield
    assert not stand_ins.FAULTS.value


def dense(weight, x):
    q = (x * weight).unflatten(-1, (2, -1))
    slopes = torch.arange(2.0 * len(x), device=x.device).view(-1, 2).to(x)
    return stand_ins.flash_attn_func(q, q.sin(), q.cos(), causal=True, alibi_slopes=slopes).view_as(
        x
    )


def qkv_packed(weight, x):
    qkv = torch.stack([x * weight, x.sin(), x.cos()], 2).view(-1, 3, 2, 4)
    cu = offsets([2, 0, 3, 4, 1, 5, 1, 4], x.device)
    return stand_ins.flash_attn_varlen_qkvpacked_func(qkv, cu, 5, causal=True).view_as(x)


def fewer_keys(weight, x):
    q, kept = (x * weight).view(-1, 2, 4), [0, 5, 6, 10, 12, 13, 19]
    kv = torch.stack([q[kept].sin(), q[kept].cos()], 1)
    lengths = offsets([5] * 4, x.device), offsets([1, 2, 3, 1], x.device), 5, 3
    return stand_ins.flash_attn_varlen_kvpacked_func(q, kv, *lengths).view_as(x)


@pytest.mark.parametrize(
    ("attend", "shape"),
    [(dense, (4, 5)), (qkv_packed, (4, 5)), (qkv_packed, (1, 20)), (fewer_keys, (4, 5))],
)
def test_the_package_when_it_is_called_directly(attend, shape, device, monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", stand_ins.flash_attn_package())
    assert_overlaps(check(*twins(Stack(lambda: Calls(attend)), device), *tokens(*shape)))


@pytest.mark.parametrize(
    "kind",
    [
        "padded",
        "positions",
        pytest.param("dense", marks=pytest.mark.slow),
        pytest.param("cu_seqlens", marks=pytest.mark.slow),
    ],
)
@pytest.mark.sweep
def test_llama_with_flash_attention_2(kind, device, monkeypatch):
    kernels = stand_ins.flash_attn_func, stand_ins.flash_attn_varlen_func, None
    for name, item in vars(integration).copy().items():  # so that they are put back
        if name.endswith("_fn") or name == "_loaded_implementation":
            monkeypatch.setattr(integration, name, item if name.endswith("_fn") else None)
    padding = stand_ins.pad_input, integration._unpad_input
    monkeypatch.setattr(integration, "_lazy_imports", lambda *args, **kwargs: (*kernels, *padding))
    integration.lazy_import_flash_attention("flash_attention_2")

    sizes = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2, num_key_value_heads=1)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes))
    model.config._attn_implementation_internal = "flash_attention_2"
    pipe, twin = split(model, device, ranks=2, microbatches=4, schedule="1f1b")
    for step in range(2):
        check_step(pipe, twin, **on(device, llama_batch(kind, step)), loss_fn=lambda out: out.loss)
        assert pipe.plan.microbatches == 4
