"""The inputs of every program."""

from __future__ import annotations

from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from benchmarks.fuzz.weights import WIDTH, Weights

WORDS = 11  # in a small vocabulary
CLASSES = 16384  # in the smallest vocabulary that is sliced
IGNORED = -100


class Batch(NamedTuple):
    ids: Tensor
    mask: Tensor  # false for padding
    labels: Tensor
    features: Tensor


def random_batch(random: Random, rows: int, length: int, targets: list[int]) -> Batch:
    """Its labels come from `targets`. Padding is on either side or scattered."""

    def table(draw):
        return torch.tensor([[draw() for _ in range(length)] for _ in range(rows)])

    lengths = torch.tensor([[random.randint(1, length)] for _ in range(rows)])
    mask = torch.arange(length) < lengths
    places = list(range(length))
    mask = mask[:, random.choice([places, places, places[::-1], random.sample(places, length)])]
    share = random.choice([0.3, 0.7, 1])
    scored = table(lambda: random.random() < share) & (mask | (random.random() < 0.2))
    scored[random.randrange(rows), -1] = True
    labels = table(lambda: random.choice(targets)).masked_fill(~scored, IGNORED)
    ids = table(lambda: random.randrange(WORDS))
    return Batch(ids, mask, labels, Weights(random).tensor(rows, length, WIDTH))
