"""Small models for tests, in float64 so that only a real difference shows."""

import torch
import torch.nn.functional as F
from torch import nn

WIDTH, VOCAB = 8, 24


class Net(nn.Module):
    """Four layers and a head. `body(net, *inputs)` replaces the plain forward pass."""

    def __init__(self, body=None, block=None):
        super().__init__()
        block = block or (lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()))
        self.blocks = nn.ModuleList(block() for _ in range(4))
        self.head = nn.Linear(WIDTH, 3)
        self.body = body
        self.double()

    def forward(self, *args, **kwargs):
        return (self.body or Net.plain)(self, *args, **kwargs)

    def plain(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Layer(nn.Linear):
    """A linear layer, with `body(layer, result)` applied to its result."""

    def __init__(self, body):
        super().__init__(WIDTH, WIDTH, dtype=torch.float64)
        self.body = body

    def forward(self, x):
        return self.body(self, super().forward(x))


class Language(nn.Module):
    def __init__(self, vocab=VOCAB, tied=True, **loss_options):
        super().__init__()
        self.embed = nn.Embedding(vocab, WIDTH, padding_idx=0)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.head = nn.Linear(WIDTH, vocab, bias=not tied)
        if tied:
            self.head.weight = self.embed.weight
        self.loss_options = loss_options
        self.double()

    def logits(self, ids):
        x = self.embed(ids)
        for block in self.blocks:
            x = x + block(x).tanh()
        return self.head(x)

    def forward(self, ids, labels):
        logits = self.logits(ids)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), **self.loss_options)


def rows(device="cpu", batch=6, *inner):
    return torch.randn(batch, *inner, WIDTH, dtype=torch.float64).to(device)


def tokens(device="cpu", lengths=(16, 14, 11, 9, 6, 3), vocab=VOCAB):
    ids = torch.randint(vocab, (len(lengths), max(lengths)))
    scored = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return ids.to(device), ids.roll(1, 1).masked_fill(~scored, -100).to(device)


def itself(loss):
    return loss


def opaque(body):
    """A `Layer`'s body, in a form that cannot be traced."""

    def run(layer, x):
        x.data_ptr()
        return body(layer, x)

    return run
