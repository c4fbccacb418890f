"""A small transformer for tensor parallelism, in float64."""

import torch
import torch.nn.functional as F
from torch import nn

VOCAB, WIDTH = 24, 12
PLAN = {
    "embed": "rowwise",
    **{f"blocks.*.{name}": "colwise" for name in ("q", "k", "v", "up")},
    **{f"blocks.*.{name}": "rowwise" for name in ("out", "down")},
    "head": "colwise",
}


class Block(nn.Module):
    def __init__(self, heads, groups, dropout):
        super().__init__()
        self.heads, self.groups, self.dropout = heads, groups, dropout
        self.norm, self.norm2 = nn.LayerNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.q, self.out = nn.Linear(WIDTH, 4 * heads), nn.Linear(4 * heads, WIDTH)
        self.k, self.v = (nn.Linear(WIDTH, 4 * groups, bias=False) for _ in range(2))
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        (batch, length, _), h = x.shape, self.norm(x)
        q = self.q(h).view(batch, length, self.heads, 4).transpose(1, 2)
        k, v = (f(h).view(batch, length, self.groups, 4).transpose(1, 2) for f in (self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(batch, length, -1))
        hidden = F.dropout(F.gelu(self.up(self.norm2(x))), self.dropout, self.training)
        return x + self.down(hidden)


class Transformer(nn.Module):
    """Returns the loss, or without labels the logits."""

    def __init__(self, depth=2, heads=4, groups=2, vocab=VOCAB, tied=True, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(vocab, WIDTH, padding_idx=vocab - 2)
        self.blocks = nn.ModuleList(Block(heads, groups, dropout) for _ in range(depth))
        self.head = nn.Linear(WIDTH, vocab, bias=not tied)
        if tied:
            self.head.weight = self.embed.weight
        self.double()

    def forward(self, ids, labels=None):
        x = self.embed(ids)
        for block in self.blocks:
            x = block(x)
        logits = self.head(x)
        return logits if labels is None else F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def llama(**fields):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=2, vocab_size=VOCAB)
    heads = dict(num_attention_heads=4, num_key_value_heads=2)
    return LlamaForCausalLM(LlamaConfig(**sizes | heads | fields))


def meta_llama(**fields):
    with torch.device("meta"):
        return llama(**fields).to(torch.bfloat16)
