"""Tiny Hugging Face models, and a training run to interrupt."""

import torch

from fxpipe import auto_pipeline
from tests.models import Language, itself, tokens

SIZES = dict(
    vocab_size=32, hidden_size=8, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2
)
CONFIGS = {
    "llama": dict(SIZES, tie_word_embeddings=True),
    "mixtral": dict(SIZES, num_key_value_heads=2, num_local_experts=11),
    "gpt2": dict(vocab_size=32, n_embd=8, n_layer=2, n_head=2, n_positions=16),
    "bert": dict(SIZES, max_position_embeddings=16),
}


def hugging_face(kind="llama", device="cpu", auto="AutoModelForCausalLM", **options):
    import transformers  # only here, since it takes each rank seconds

    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind] | options)
    with torch.device(device):
        return getattr(transformers, auto).from_config(config).eval()


def text():
    ids = torch.randint(32, (4, 6), generator=torch.Generator().manual_seed(1))
    return dict(input_ids=ids, labels=ids)


def on_meta(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


def tensors(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def assert_equal(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(found[name].cpu(), tensor.cpu()), name


def batch(step):
    with torch.random.fork_rng([]):
        torch.manual_seed(step)
        return tokens()


def adam(parameters):
    return torch.optim.AdamW(parameters, lr=0.05, amsgrad=True)


def start(seed=0, build=Language, **options):
    torch.manual_seed(seed)
    pipe = auto_pipeline(build(), loss_fn=itself, microbatches=2, **options)
    return pipe, adam(pipe.parameters())


def train(pipe, optimizer, steps):
    for step in steps:
        pipe.train_step(*batch(step))
        optimizer.step()
        optimizer.zero_grad()


def unsplit(steps):
    """The weights after that many steps without a pipeline."""
    torch.manual_seed(0)
    model = Language()
    optimizer = adam(model.parameters())
    for step in range(steps):
        model(*batch(step)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.state_dict())
