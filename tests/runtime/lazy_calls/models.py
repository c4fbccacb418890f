"""Small models that a static trace cannot overlap, each with a maker of its batches."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from tests.compare import assert_close, assert_same_state, on

WIDTH, WORDS, PICTURE = 8, 20, 19


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, mask=None, causal=False):
        q, k, v = self.qkv(self.norm(x))[:, None].chunk(3, -1)
        mixed = F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal)
        return x + self.out(mixed[:, 0]).tanh()


class Decoder(nn.Module):
    """Traces well. Its subclasses do not."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(3))
        self.head = nn.Linear(WIDTH, WORDS)

    def logits(self, x, mask=None):
        for layer in self.layers:
            x = layer(x, mask, causal=mask is None)
        return self.head(x)

    def score(self, x, ids, mask=None):
        return F.cross_entropy(self.logits(x, mask).flatten(0, 1), (ids // 2).flatten())

    def forward(self, ids):
        return self.score(self.embed(ids), ids)

    @staticmethod
    def batch(rows=6, length=7):
        return dict(ids=torch.randint(PICTURE, (rows, length)))


class Captioner(Decoder):
    """Runs a tower on each picture, whatever its size, and puts the patches among the words."""

    def __init__(self):
        super().__init__()
        self.patch = nn.Linear(3, WIDTH)
        self.tower = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, ids, patches=None, sizes=None):
        x = self.embed(ids)
        if patches is not None:
            pictures = list(self.patch(patches)[None].split(sizes.tolist(), 1))
            for layer in self.tower:
                pictures = [layer(picture) for picture in pictures]
            x = x.masked_scatter((ids == PICTURE)[..., None], torch.cat(pictures, 1).to(x))
        return self.score(x, ids)

    @staticmethod
    def batch(rows=6, length=12, most=5):
        ids, sizes = torch.randint(PICTURE, (rows, length)), []
        for row, count in enumerate([2, 0, *torch.randint(3, (rows - 2,)).tolist()]):
            own = torch.randint(2, most + 1, (count,)).tolist()
            ids[row, 1 : 1 + sum(own)] = PICTURE
            sizes += own
        patches = torch.randn(sum(sizes), 3, dtype=torch.float64)
        return dict(ids=ids, patches=patches, sizes=torch.tensor(sizes))


class Packed(Decoder):
    """One row of documents, each of which attends to itself."""

    def forward(self, ids, positions):
        documents = (positions == 0).cumsum(1)
        mask = (documents[:, :, None] == documents[:, None, :]).tril()[:, None]
        return self.score(self.embed(ids) + 0.1 * positions[..., None], ids, mask)

    @staticmethod
    def batch(documents=6):
        lengths = torch.randint(3, 7, (documents,)).tolist()
        positions = torch.cat([torch.arange(length) for length in lengths])[None]
        return dict(ids=torch.randint(PICTURE, positions.shape), positions=positions)


class Augmented(Decoder):
    """Hides a span of each row, which it draws with NumPy."""

    def forward(self, ids):
        hidden = np.zeros(ids.shape, bool)
        for row in hidden:
            start = np.random.randint(len(row) - 2)
            row[start : start + 2] = True
        x = self.embed(ids)
        x[torch.from_numpy(hidden).to(x.device)] = 0
        return self.score(x, ids)


class Matcher(Decoder):
    """Scores only the position of each row that fits best, which it picks in Python."""

    def forward(self, ids):
        losses = F.cross_entropy(self.logits(self.embed(ids)).mT, ids, reduction="none")
        best = losses.detach().cpu().numpy().argmin(1)
        return sum(row[int(index)] for row, index in zip(losses, best, strict=True)) / len(ids)


class Chatty(Decoder):
    """Checks, prints and logs its loss."""

    def __init__(self):
        super().__init__()
        self.history = []

    def forward(self, ids):
        assert ids.max() < WORDS, "an unknown word"
        loss = super().forward(ids)
        assert loss > 0
        self.history.append(loss.item())
        print(f"loss {loss:.4f}")
        return loss


LAZY_MODELS = Captioner, Packed, Augmented, Matcher, Chatty


def seed(number):
    torch.manual_seed(number)
    np.random.seed(number)


def check_lazy_step(pipe, twin, batch, microbatches=4):
    """One `train_step` beside an unsplit one that draws the same random numbers."""
    batch, number = on(next(twin.parameters()).device, batch), int(torch.randint(1000, ()))
    seed(number)
    expected = twin(**batch)
    expected.backward()
    seed(number)
    assert_close(pipe.train_step(**batch), expected, what="the loss")
    assert_same_state(pipe, twin)
    assert pipe.plan.microbatches == microbatches


def is_lazy(pipe):
    return any("recorded at each call" in note for note in pipe.plan.notes)


def check_steps(pipe, twin, batches, weights=None, loss_scale=1.0):
    """One `train_steps` beside the unsplit model's weighted sum."""
    batches = on(next(twin.parameters()).device, batches)
    factors = [1 / len(batches)] * len(batches) if weights is None else map(float, weights)
    expected = sum(f * twin(**batch) for f, batch in zip(factors, batches, strict=True))
    (expected * loss_scale).backward()
    assert_close(pipe.train_steps(batches, weights, loss_scale=loss_scale), expected)
    assert_same_state(pipe, twin)
