"""Layers with seeded weights, which a program may share or call more than once."""

from __future__ import annotations

import math
from functools import cache
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor, nn

WIDTH = 8  # of the values that blocks pass on
WIDE = 256  # a square layer of this width is the smallest for which tokens are skipped
_SHARED, _FROZEN = 0.25, 0.08  # how often a weight is an earlier one, or is not trained


@cache
def _noise() -> Tensor:
    """Copying from this is several times quicker than drawing."""
    return torch.randn(2**19, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


class Weights:
    def __init__(self, random: Random) -> None:
        self.random = random
        self._parameters: dict[tuple[int, ...], list[nn.Parameter]] = {}
        self._layers: dict[tuple[int, int], list[Linear]] = {}

    def tensor(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        start = self.random.randrange(len(_noise()) - count)
        return _noise()[start : start + count].view(shape) / math.sqrt(shape[-1])

    def parameter(self, *shape: int, shared: float = _SHARED) -> nn.Parameter:
        earlier = self._parameters.setdefault(shape, [])
        if earlier and self.random.random() < shared:
            return self.random.choice(earlier)
        earlier.append(nn.Parameter(self.tensor(*shape), self.random.random() > _FROZEN))
        return earlier[-1]

    def linear(self, inputs: int = WIDTH, outputs: int = WIDTH) -> Linear:
        earlier = self._layers.setdefault((inputs, outputs), [])
        if earlier and self.random.random() < _SHARED:
            return self.random.choice(earlier)
        bias = self.parameter(outputs) if self.random.random() < 0.7 else None
        transposed = inputs == outputs and bias is not None and self.random.random() < 0.25
        earlier.append(Linear(self.parameter(outputs, inputs), bias, transposed))
        return earlier[-1]


class Linear(nn.Module):
    """`transposed`: written with `addmm`, as in GPT-2."""

    def __init__(self, weight: Tensor, bias: Tensor | None, transposed: bool = False) -> None:
        super().__init__()
        self.weight, self.bias, self.transposed = weight, bias, transposed

    def forward(self, x: Tensor) -> Tensor:
        if not self.transposed:
            return F.linear(x, self.weight, self.bias)
        rows = torch.addmm(self.bias, x.reshape(-1, x.shape[-1]), self.weight)
        return rows.view(*x.shape[:-1], -1)
