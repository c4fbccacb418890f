"""The training run whose checkpoints, as commit 94269cb wrote them, lie in `data/`.

Do not change the model, the batches or the optimizer: the stored checkpoints depend on them. None
of their values comes from a random generator, so they are the same under every torch.

To add another release's checkpoints, run this file with that release on the path, once under
`python` and once under `torchrun --nproc-per-node 2`, with a new folder as its argument.
"""

import os
import sys

import torch
import torch.nn.functional as F
from torch import nn

from fxpipe import GradScaler, auto_pipeline

SAVED_AFTER = 2  # steps
VOCAB, WIDTH = 10, 4


class Block(nn.Linear):
    """A layer with a buffer and with extra state, both of which a checkpoint must bring back."""

    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.register_buffer("gain", torch.ones(WIDTH))
        self.label = "new"

    def forward(self, x):
        return x + super().forward(x).tanh() * self.gain

    def get_extra_state(self):
        return {"label": self.label}

    def set_extra_state(self, state):
        self.label = state["label"]


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight
        self.double()

    def forward(self, ids, labels):
        logits = self.head(self.blocks(self.embed(ids)))
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def initial_model():
    """The model as the saved run began."""
    model = TiedModel()
    for index, weight in enumerate([*model.parameters(), *model.buffers()]):
        values = torch.arange(weight.numel(), dtype=weight.dtype).mul(1.7).add(index).sin()
        weight.detach().copy_(values.view_as(weight))
    for index, block in enumerate(model.blocks):
        block.label = f"block {index}"
    return model


def batch(step):
    ids = (torch.arange(20).view(4, 5) ** 2 + 3 * step) % VOCAB
    return ids, ids.roll(1, 1)


def make_optimizer(model):
    groups = [
        {"params": model.embed.parameters(), "lr": 0.02},
        {"params": model.blocks.parameters()},
    ]
    return torch.optim.AdamW(groups, lr=0.05)


def write_checkpoint(folder):
    pipe = auto_pipeline(initial_model(), devices=["cpu"] * 2, split_at="blocks.1", microbatches=2)
    optimizer = make_optimizer(pipe)
    scaler = GradScaler("cpu", init_scale=8.0, growth_interval=SAVED_AFTER)
    for step in range(SAVED_AFTER):
        pipe.train_step(*batch(step), loss_scale=scaler)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    rank = int(os.environ.get("RANK", 0))
    pipe.save(folder, optimizer, scaler, extra={"step": SAVED_AFTER, "rank": rank})


if __name__ == "__main__":
    write_checkpoint(sys.argv[1])
