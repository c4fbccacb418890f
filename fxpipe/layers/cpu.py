"""Chooses among torch's own CPU kernels, by timing them once in each process.

Which is fastest depends on the processor: half-precision products crawl where it has no units for
them, and the default BLAS leaves half of some vector units idle.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fxpipe.layers._private import onednn_linear

SWITCH = "FXPIPE_CPU_KERNELS"
HALVES = (torch.bfloat16, torch.float16)
_MARGIN = 1.25  # by which a kernel must beat the default, so that noise does not decide
_BLOCK = 2**21  # elements of a matrix that are widened at a time, and then stay in the cache
_FEW_ROWS = 4  # below this, widening a weight takes longer than applying it
_lock = threading.RLock()

Product = Callable[[Tensor, Tensor], Tensor]


def enabled() -> bool:
    return os.environ.get(SWITCH) != "0"


def route(like: Tensor) -> Product | None:
    """A faster `torch.mm` for such matrices, if there is one. Its result is in float32."""
    return route_for(like.dtype) if like.is_cpu else None


def route_for(dtype: torch.dtype) -> Product | None:
    if not enabled():
        return None
    with _lock:
        return _fastest(dtype)


def widens(dtype: torch.dtype) -> bool:
    """Whether products of this type are faster in float32, in which torch sums them anyway."""
    return dtype in HALVES and route_for(dtype) is not None


def widen(*tensors: Any) -> tuple[Any, ...]:
    if not (tensors[0].is_cpu and widens(tensors[0].dtype)):
        return tensors
    return tuple(tensor if tensor is None else tensor.float() for tensor in tensors)


def product(x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ matrix + bias`, rounded once."""
    if bias is not None and bias.shape != matrix.shape[1:]:
        return product(x, matrix).add_(bias)
    multiply = route(x)
    if multiply is None or (x.numel() < _FEW_ROWS * x.shape[-1] and matrix.stride(0) == 1):
        return x @ matrix if bias is None else (x @ matrix).add_(bias)
    rows, width = x.reshape(-1, x.shape[-1]).float(), matrix.shape[1]
    with torch.autocast("cpu", enabled=False):
        if x.dtype == torch.float32:
            result = multiply(rows, matrix)
            result = result if bias is None else result.add_(bias)
        else:
            result, step = x.new_empty(len(rows), width), max(_BLOCK // len(matrix), 256)
            for start in range(0, width, step):
                columns = slice(start, start + step)
                part = multiply(rows, matrix[:, columns])
                result[:, columns] = part if bias is None else part.add_(bias[columns])
    return result.view(*x.shape[:-1], width)


def _through_onednn(left: Tensor, right: Tensor) -> Tensor:
    if left.numel() * right.shape[1] < 2**20:  # it takes longer to set up
        return left @ right
    return onednn_linear(left, right.t())


def _through_float32(left: Tensor, right: Tensor) -> Tensor:
    return (route_for(torch.float32) or torch.mm)(left.float(), right.float())


@cache
def _fastest(dtype: torch.dtype) -> Product | None:
    if dtype in HALVES:
        rival = _through_float32
    elif dtype == torch.float32 and torch.backends.mkldnn.is_available():
        rival = _through_onednn
    else:
        return None
    with torch.autocast("cpu", enabled=False):
        x, weight = (torch.ones(rows, 512, dtype=dtype, device="cpu") for rows in (192, 512))
        rounds = [[_seconds(way, x, weight.t()) for way in (torch.mm, rival)] for _ in range(5)]
    default, other = map(min, zip(*rounds, strict=True))
    return rival if other * _MARGIN < default else None


def _seconds(multiply: Product, left: Tensor, right: Tensor) -> float:
    """One thread's own clock is not disturbed by whatever else the machine is doing."""
    began = time.thread_time()
    multiply(left, right)
    return time.thread_time() - began
