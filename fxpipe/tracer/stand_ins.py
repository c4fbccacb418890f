"""Lets a probe pass through huge weights that have no values here, such as stacks of experts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

HUGE = 2**24  # elements
_PERIOD = 1_000_003  # of the noise; a prime, so that no two rows are alike
_FEW = 8  # features that a product reads, and elements between overlapping matrices
_PRODUCTS = ("mm", "_grouped_mm")


class StandIns:
    def __init__(self) -> None:
        self._made: dict[Any, Tensor] = {}

    def get(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        """Noise for a stack of matrices, if it is huge. They overlap, so they take one's room."""
        if len(shape) != 3 or math.prod(shape) <= HUGE or not dtype.is_floating_point:
            return None
        if (key := (*shape, dtype)) not in self._made:
            count, rows, columns = shape
            noise = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(0), device="cpu")
            repeats = (count * _FEW + rows * columns) // _PERIOD + 1
            flat = (noise * _FEW**-0.5).to(dtype).repeat(repeats)
            self._made[key] = flat.as_strided(shape, (_FEW, columns, 1))
        return self._made[key]

    def __contains__(self, tensor: Tensor) -> bool:
        places = {made.untyped_storage().data_ptr() for made in self._made.values()}
        return tensor.layout == torch.strided and tensor.untyped_storage().data_ptr() in places

    def lighten(self, op: Any, args: Sequence[Any]) -> Sequence[Any]:
        """A product reads only a few features, as if the rest of the stand-in were zero."""
        if not self._made or op.overloadpacket.__name__ not in _PRODUCTS or args[1] not in self:
            return args
        return args[0][..., :_FEW], args[1][..., :_FEW, :], *args[2:]
