"""Flex attention, whose mods and block mask were made for the whole batch."""

import pytest
import torch
from torch import nn
from torch.nn.attention import flex_attention as flex
from transformers import LlamaConfig, LlamaForCausalLM

from fxpipe._torch.redirect import unredirected
from fxpipe.lazy.foreign import flex as lazy_flex
from tests.compare import check_step, split
from tests.lazy.foreign.support import WIDTH, Calls, Stack, assert_overlaps, check, tokens, twins


@pytest.fixture(autouse=True)
def with_backward_on_the_cpu(monkeypatch):
    """The unfused form has one, which torch refuses to use."""
    monkeypatch.setattr(flex, "_validate_device", lambda *tensors: None)


class Attention(nn.Module):
    """Its scores read a weight, and an activation for each row and token."""

    def __init__(self):
        super().__init__()
        self.slopes, self.gate = nn.Parameter(torch.randn(2)), nn.Linear(WIDTH, 1)

    def forward(self, x, masks):
        gate = self.gate(x)[..., 0]

        def score_mod(score, b, h, q, k):
            return score + self.slopes[h] * (q * k + b) / 50 + gate[b, k]

        q = x.unflatten(-1, (2, -1)).transpose(1, 2)
        request = flex.AuxRequest(lse=True)
        out, aux = flex.flex_attention(q, q.sin(), q.cos(), score_mod, masks(), return_aux=request)
        return (out * aux.lse[..., None].to(out.dtype).tanh()).transpose(1, 2).flatten(2)


@pytest.mark.slow
@pytest.mark.parametrize("rows", [5, 1])
def test_mods_see_the_numbers_that_rows_and_tokens_have_in_the_batch(rows):
    documents = (torch.arange(14) + torch.arange(rows)[:, None]) // 3

    def mask_mod(b, h, q, k):
        return (documents[b, q] == documents[b, k]) & (q >= k)

    blocks = flex.create_block_mask(mask_mod, rows, None, 14, 14, "cpu")
    model, twin = twins(Stack(Attention), dtype=torch.float32)
    assert_overlaps(check(model, twin, *tokens(rows, 14), lambda: blocks))


@pytest.mark.slow
@pytest.mark.parametrize("is_packed", [False, True])
def test_transformers_integration(is_packed):
    sizes = dict(hidden_size=32, intermediate_size=16, num_attention_heads=2, num_key_value_heads=1)
    config = LlamaConfig(vocab_size=32, num_hidden_layers=2, use_cache=False, **sizes)
    config._attn_implementation = "flex_attention"
    pipe, twin = split(LlamaForCausalLM(config), ranks=2, microbatches=4, schedule="1f1b")
    if is_packed:
        batch = dict(position_ids=torch.cat([torch.arange(n) for n in (5, 3, 6, 4, 2)])[None])
    else:
        batch = dict(attention_mask=torch.arange(7) >= torch.arange(4)[:, None])
    ids = torch.randint(32, next(iter(batch.values())).shape)
    with torch.compiler.set_stance("force_eager"):  # the CPU's fused kernel has no backward pass
        check_step(pipe, twin, input_ids=ids, labels=ids, **batch, loss_fn=lambda out: out.loss)
    assert pipe.plan.microbatches == 4


@pytest.mark.slow
def test_a_compiled_kernel_is_not_compiled_again_for_new_masks(monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    kernel = torch.compile(unredirected(flex.flex_attention), backend=backend)
    monkeypatch.setattr(lazy_flex, "_compiled", lambda function: kernel)
    compiled = torch.compile(flex.flex_attention, backend="eager")

    class Model(Stack):
        def forward(self, ids, labels, documents):
            def mask_mod(b, h, q, k):
                return documents[b, q] == documents[b, k]

            blocks = flex.create_block_mask(mask_mod, 1, None, *[ids.shape[1]] * 2, "cpu")
            return super().forward(ids, labels, blocks)

    def attend(weight, x, blocks):
        q = (x * weight)[:, None]
        return compiled(q, q.sin(), q.cos(), block_mask=blocks)[:, 0]

    pipe, twin = split(Model(lambda: Calls(attend)), ranks=2, microbatches=2, schedule="1f1b")
    counts = []
    for lengths in [3, 9, 4], [6, 3, 7], [2, 5, 4, 5], [11, 5]:
        documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None]
        check_step(pipe, twin, *tokens(1, 16), documents, loss_fn=torch.clone)
        counts.append(len(graphs))
    assert pipe.plan.microbatches == 2
    assert 0 < counts[1] == counts[-1]
