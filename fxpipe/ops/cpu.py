"""Chooses among torch's own CPU kernels, by timing them once in each process.

Which is fastest depends on the processor: half-precision products crawl where it has no units for
them, and the default BLAS leaves half of some vector units idle.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from functools import cache, reduce
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from fxpipe._torch.compat import onednn_linear

SWITCH = "FXPIPE_CPU_KERNELS"
HALVES = (torch.bfloat16, torch.float16)
_MARGIN = 1.25  # by which a kernel must beat the default, so that noise does not decide
_BLOCK = 2**21  # elements of a matrix that are widened at a time, and then stay in the cache
_FEW_ROWS = 4  # below this, widening a weight takes longer than applying it
_MOST_TERMS = 768  # in a sum that oneDNN adds; its error is then about twice that of the BLAS
_HUGE = 2**22  # bytes
_LARGEST_KEPT = 31 * 2**20
_ALIGNMENT = 64
_lock = threading.RLock()

T = TypeVar("T")
Product = Callable[[Tensor, Tensor], Tensor]


def enabled() -> bool:
    return os.environ.get(SWITCH) != "0"


def route(like: Tensor) -> Product | None:
    """A faster `torch.mm` for such matrices, if there is one. Its result is in float32."""
    return route_for(like.dtype) if like.is_cpu else None


def route_for(dtype: torch.dtype) -> Product | None:
    return chosen(_fastest, dtype)


def chosen(contest: Callable[..., T], *args: Any) -> T | None:
    """The outcome of a cached contest between kernels, which no two threads hold at once."""
    if not enabled():
        return None
    with _lock:
        return contest(*args)


def warm_allocator() -> None:
    """Until glibc has freed one large block, it returns each to the system, and times show that."""
    torch.empty(_LARGEST_KEPT, dtype=torch.uint8, device="cpu")


def gain(rival: Callable[[], Any], default: Callable[[], Any], rounds: int) -> float:
    warm_allocator()
    with torch.autocast("cpu", enabled=False):
        times = [(_seconds(rival), _seconds(default)) for _ in range(rounds)]
    ours, theirs = map(min, zip(*times, strict=True))
    return theirs / max(ours, 1e-9)


def empty_like(like: Tensor) -> Tensor:
    """NumPy asks Linux for huge pages, and those take a fraction of the time to touch first."""
    if not (like.is_cpu and like.nbytes >= _HUGE and like.is_contiguous() and enabled()):
        return torch.empty_like(like)
    memory = np.empty(like.nbytes + _ALIGNMENT, np.uint8)
    aligned = memory[-memory.ctypes.data % _ALIGNMENT :][: like.nbytes]
    storage = torch.from_numpy(aligned).untyped_storage()
    return like.new_empty(0).set_(storage, 0, like.shape, like.stride())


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


def channels_last(images: Tensor) -> Tensor:
    """[image, channel, height, width] becomes [image, height, width, channel]."""
    if images.stride(1) == 1:
        return images.movedim(1, -1)
    return _transposed(images.flatten(2)).unflatten(1, images.shape[2:])


def channels_first(pixels: Tensor) -> Tensor:
    return _transposed(pixels.flatten(1, 2)).unflatten(2, pixels.shape[1:3])


def _transposed(matrices: Tensor) -> Tensor:
    """`matrices.mT.contiguous()`. A shuffle of channels is that, and has a vectorised kernel."""
    count, rows, columns = matrices.shape
    flat = matrices.contiguous().view(count, 1, 1, -1).movedim(-1, 1)
    return torch.channel_shuffle(flat, rows).view(count, columns, rows)


def _through_onednn(left: Tensor, right: Tensor) -> Tensor:
    """oneDNN adds a sum's terms one by one, where the default BLAS adds them in blocks. A sum over
    a slice of the vocabulary would be forty times less exact, so long ones are divided here."""
    count = max(-(-len(right) // _MOST_TERMS), 1)
    parts = map(_in_one_call, left.tensor_split(count, 1), right.tensor_split(count))
    return reduce(Tensor.add_, parts)


def _in_one_call(left: Tensor, right: Tensor) -> Tensor:
    if left.numel() * right.shape[1] < 2**20:  # it takes longer to set up
        return left @ right
    return onednn_linear(left, right.t())


def _through_float32(left: Tensor, right: Tensor) -> Tensor:
    """Rounding to half precision hides the order of the additions."""
    multiply = _in_one_call if route_for(torch.float32) else torch.mm
    return multiply(left.float(), right.float())


@cache
def _fastest(dtype: torch.dtype) -> Product | None:
    if dtype in HALVES:
        rival = _through_float32
    elif dtype == torch.float32 and torch.backends.mkldnn.is_available():
        rival = _through_onednn
    else:
        return None
    x, weight = (torch.ones(rows, 512, dtype=dtype, device="cpu") for rows in (192, 512))
    found = gain(lambda: rival(x, weight.t()), lambda: x @ weight.t(), rounds=5)
    return rival if found > _MARGIN else None


def _seconds(work: Callable[[], Any]) -> float:
    """One thread's own clock is not disturbed by whatever else the machine is doing."""
    began = time.thread_time()
    work()
    return time.thread_time() - began
