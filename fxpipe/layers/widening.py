"""Runs a half-precision call in float32, on processors where that is faster."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxpipe.layers.cpu import HALVES
from fxpipe.tracer.graph import map_leaves


def widened(
    dtype: torch.dtype, func: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    """`func(*args, **kwargs)`, whose result is of `dtype`."""

    def widen(leaf: Any) -> Any:
        return leaf.float() if isinstance(leaf, Tensor) and leaf.dtype in HALVES else leaf

    args, kwargs = map_leaves(widen, (args, kwargs))
    with torch.autocast("cpu", enabled=False):
        return func(*args, **kwargs).to(dtype)
