"""The real kernels of flash attention, flex attention and Liger, which have no form for the CPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from tests.compare import on, split
from tests.gpu.support import python
from tests.lazy.foreign.support import (
    Calls,
    Stack,
    assert_overlaps,
    check,
    llama_batch,
    tokens,
    twins,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def llama(attention, dtype):
    sizes = dict(
        hidden_size=128, intermediate_size=64, num_attention_heads=2, num_key_value_heads=1
    )
    config = LlamaConfig(vocab_size=32, num_hidden_layers=2, use_cache=False, **sizes)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype)


def gradients(model):
    found = torch.cat([parameter.grad.double().flatten().to(0) for parameter in model.parameters()])
    model.zero_grad()
    return found


def check_steps(model, kind, steps=3):
    """Against float64, the pipeline's error is at most four times the unsplit model's."""
    exact = llama("sdpa", torch.float64).to(0)
    exact.load_state_dict(model.state_dict())
    pipe, twin = split(model, "cuda:0", ranks=2, microbatches=4)
    for step in range(steps):
        batch = on("cuda:0", llama_batch(kind, step))
        pipe.train_step(**batch)
        for unsplit in twin, exact:
            unsplit(**batch).loss.backward()
        found, usual, expected = map(gradients, (model, twin, exact))
        assert pipe.plan.microbatches == 4
        assert (found - expected).norm() <= 4 * (usual - expected).norm()


@pytest.mark.parametrize("kind", ["dense", "padded", "positions", "cu_seqlens"])
@pytest.mark.parametrize(("version", "package"), [(2, "flash_attn"), (3, "flash_attn_interface")])
def test_flash_attention(version, package, kind):
    pytest.importorskip(package)
    check_steps(llama(f"flash_attention_{version}", torch.bfloat16), kind)


@pytest.mark.parametrize("kind", ["padded", "positions"])
def test_compiled_flex_attention(kind):
    check_steps(llama("flex_attention", torch.bfloat16), kind)


def test_torchs_own_attention_for_sequences_of_different_lengths():
    varlen = pytest.importorskip("torch.nn.attention.varlen")

    def attend(weight, x):
        """Each sequence is one block of the kernel, so it is rounded alike in a micro-batch."""
        q = (x * weight).view(-1, 1, 8).repeat(1, 1, 8).half()
        starts = torch.arange(0, 21, 4, dtype=torch.int32, device=x.device)
        return varlen.varlen_attn(q, q, q, starts, starts, 4, 4)[..., :8].to(x.dtype).view_as(x)

    assert_overlaps(check(*twins(Stack(lambda: Calls(attend)), "cuda:0"), *tokens(1, 20)))


def test_liger():
    pytest.importorskip("liger_kernel")
    assert python("-m", "tests.gpu.liger", "cuda:0").endswith("all agree\n")
