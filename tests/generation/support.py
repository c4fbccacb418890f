"""Tiny causal language models of several designs, and prompts for them."""

import torch
import transformers

COMMON = dict(vocab_size=60, pad_token_id=0, bos_token_id=1, eos_token_id=2, initializer_range=0.3)
SIZES = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=4)
HEADS = SIZES | dict(num_attention_heads=2, num_key_value_heads=1)
SHARED_KEYS = dict(  # the last two layers read the keys of the first two
    head_dim=8,
    global_head_dim=8,
    sliding_window=4,
    layer_types=["sliding_attention", "full_attention"] * 2,
    num_kv_shared_layers=2,
    vocab_size_per_layer_input=60,
    hidden_size_per_layer_input=4,
)
DESIGNS = {  # the configuration, and where to cut: inside a block
    "gpt2": (dict(n_embd=16, n_layer=4, n_head=2), "transformer.h.1.mlp"),
    "llama": (HEADS | dict(tie_word_embeddings=True), "model.layers.2.mlp.down_proj"),
    "gemma4_text": (HEADS | SHARED_KEYS, "model.layers.1.mlp"),
    "bloom": (dict(hidden_size=16, n_layer=4, n_head=2), "transformer.h.2.mlp"),
    "lfm2": (HEADS | dict(full_attn_idxs=[1, 3]), "model.layers.2.feed_forward"),
}


def language_model(design, **changes):
    """The model, and the option that cuts it."""
    settings, cut = DESIGNS[design]
    config = transformers.AutoConfig.for_model(design, **(COMMON | settings | changes))
    return transformers.AutoModelForCausalLM.from_config(config).eval(), dict(split_at=cut)


def prompts(device="cpu", lengths=(7, 3, 5)):
    """Padded on the left."""
    mask = torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]
    ids = torch.randint(3, 60, mask.shape) * mask
    return dict(input_ids=ids.to(device), attention_mask=mask.long().to(device))


class Recorder:
    """A streamer."""

    def __init__(self):
        self.tokens, self.ended = [], False

    def put(self, tokens):
        self.tokens += tokens.flatten().tolist()

    def end(self):
        self.ended = True
