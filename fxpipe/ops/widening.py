"""Runs a half-precision call in float32, on processors where that is faster."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fxpipe.ir.graph import map_leaves
from fxpipe.ops.cpu import HALVES


def widened(
    dtype: torch.dtype, func: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    """`func(*args, **kwargs)`, whose result is of `dtype`."""

    casts = torch.is_autocast_enabled("cpu")

    def widen(leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and leaf.dtype in (*HALVES, torch.float32)):
            return leaf
        # Autocast's rounding matters: it turns a mask of float32's lowest into -inf.
        return (leaf.to(dtype) if casts else leaf).float()

    args, kwargs = map_leaves(widen, (args, kwargs))
    with torch.autocast("cpu", enabled=False):
        return func(*args, **kwargs).to(dtype)
