"""A small vision-language model, and pipelines that always run lazily."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from fxpipe.comm.world import process_count
from tests.compare import split, spread
from tests.models import VOCAB, WIDTH

IMAGE, PATCHES, LENGTH = 1, 2, 8  # the token that stands for a patch


class Captioner(nn.Module):
    """Runs a tower on each image in turn, and puts the patches among the tokens. Its head is tied.

    `between(x)` is called after each block, and `finish(model, logits, labels)` gives the result.
    """

    def __init__(self, between=None, finish=None, checkpointed=False):
        super().__init__()
        self.tower = nn.Sequential(nn.Conv1d(3, WIDTH, 1), nn.Tanh())
        self.embed = nn.Embedding(VOCAB, WIDTH, padding_idx=0)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Tanh()) for _ in range(4)
        )
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        self.head.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.ones(()))
        self.between, self.finish, self.checkpointed = between, finish or plain_loss, checkpointed
        self.double()

    def forward(self, ids, labels, images):
        x = self.embed(ids)
        if len(images):
            patches = torch.cat([self.tower(image[None])[0].t() for image in images])
            x = x.masked_scatter((ids == IMAGE)[..., None], patches.to(x.dtype))
        for block in self.blocks:
            x = x + (checkpoint(block, x, use_reentrant=False) if self.checkpointed else block(x))
            x = self.between(x) if self.between else x
        return self.finish(self, self.head(x), labels)


def plain_loss(model, logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def captions(device="cpu", images=(1, 0, 2, 0)):
    """A batch with so many images in each row."""
    ids = torch.randint(2, VOCAB, (len(images), LENGTH))
    for row, count in enumerate(images):
        ids[row, 1 : 1 + count * PATCHES] = IMAGE
    pixels = torch.randn(sum(images), 3, PATCHES, dtype=torch.float64)
    return ids.to(device), ids.roll(1, 1).to(device), pixels.to(device)


def pipeline(model, device, ranks=2, **options):
    """A pipeline in threads or in this job's processes, and the unsplit twin of its model."""
    options = {"microbatches": 4} | options
    if process_count() > 1:
        return spread(model, device, **options)
    return split(model, device, ranks, **options)
