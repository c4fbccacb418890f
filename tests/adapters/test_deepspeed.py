"""Our stages on DeepSpeed's pipeline engine, beside the unsplit model."""

import copy
import importlib.util
from contextlib import closing

import pytest
from torch import nn

from fxpipe.adapters import to_deepspeed
from tests.adapters.support import LENGTHS, EngineRanks, assert_same_weights, sgd
from tests.compare import assert_close
from tests.models import tokens

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")


def llama():
    import transformers

    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2)
    config = transformers.LlamaConfig(vocab_size=24, tie_word_embeddings=True, **sizes)
    return transformers.LlamaForCausalLM(config)


def text(lengths):
    ids, labels = tokens("cpu", lengths)
    return dict(input_ids=ids, attention_mask=(labels != -100).long(), labels=labels)


def train_a_tied_llama():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would need a compiler
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model = llama()
    twin = copy.deepcopy(model)
    pipe = to_deepspeed(model, example_kwargs=text(LENGTHS[0]), split_at="model.layers.1.mlp")
    config = dict(train_micro_batch_size_per_gpu=2, gradient_accumulation_steps=3)
    config |= dict(gradient_clipping=0.3)
    engine, *_ = deepspeed.initialize(model=pipe, optimizer=sgd(pipe), config=config)
    optimizer = sgd(twin)
    for batch in map(text, LENGTHS[:3]):
        (expected := twin(**batch).loss).backward()
        assert nn.utils.clip_grad_norm_(twin.parameters(), 0.3) > 0.3
        optimizer.step()
        optimizer.zero_grad()
        assert_close(pipe.train_batch(engine, **batch), expected)
    assert_close(pipe.eval_batch(engine, **batch).reshape(()), twin.eval()(**batch).loss)
    assert_same_weights(pipe, twin)


@pytest.mark.slow
def test_a_tied_llama_trains_clips_and_evaluates_like_the_unsplit_model():
    with closing(EngineRanks()) as ranks:
        ranks.run(train_a_tied_llama)
