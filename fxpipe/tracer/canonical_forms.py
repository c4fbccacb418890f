"""Calls that are recorded in another, equal form, which also holds for a part of the batch.

Each takes the arguments of the call that it replaces, and returns NotImplemented to leave it be.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _squeeze(input: Tensor, dim: Any = None) -> Any:
    """Names the axes to drop: a micro-batch of one row must keep its batch axis."""
    named = range(input.dim()) if dim is None else [dim] if isinstance(dim, int) else dim
    ones = tuple(axis for axis in named if not input.dim() or input.shape[axis] == 1)
    if dim is not None and len(ones) == len(named):
        return NotImplemented
    return input.squeeze(ones) if ones else input


def _cat(tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """Drops the empty tensor with which caches begin."""
    kept = [t for t in tensors if t.shape != (0,) or t.dtype != tensors[-1].dtype]
    return torch.cat(kept, *args, **kwargs) if 0 < len(kept) < len(tensors) else NotImplemented


def _chunk(input: Tensor, chunks: Any = None, dim: int = 0, **others: Any) -> Any:
    """Lists the sizes of equal pieces. Torch's own arithmetic would fix the length of the axis."""
    size = input.shape[dim] if input.dim() else 0
    if others or type(chunks) is not int or chunks < 1 or not isinstance(size, torch.SymInt):
        return NotImplemented
    if size % chunks != 0:
        return NotImplemented
    return input.split_with_sizes([size // chunks] * chunks, dim)


def _split(tensor: Tensor, split_size: Any = None, dim: int = 0, **others: Any) -> Any:
    """The same, for pieces whose size is itself symbolic."""
    if others or not isinstance(split_size, torch.SymInt) or tensor.shape[dim] % split_size != 0:
        return NotImplemented
    return tensor.split_with_sizes([split_size] * int(tensor.shape[dim] // split_size), dim)


def _dropout(input: Tensor, p: Any = 0.5, training: bool = True, inplace: bool = False) -> Any:
    """Leaves out a dropout that does nothing."""
    return NotImplemented if training and p != 0 else input


def _tensor(data: Any, *args: Any, **options: Any) -> Any:
    """A varying number stays one, and a NumPy array, which has become a tensor, is just copied."""
    if isinstance(data, torch.SymFloat):
        return torch.full((), data, *args, **options)
    if isinstance(data, Tensor) and options.keys() <= {"dtype", "device"}:
        return data.detach().to(options.get("dtype") or data.dtype, copy=True)
    return NotImplemented


def _ignore_move(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Every tensor lives on the device of the stage that uses it."""
    return tensor


CANONICAL_FORMS: dict[Any, Callable[..., Any]] = {
    F.dropout: _dropout,
    torch.cat: _cat,
    torch.chunk: _chunk,
    Tensor.chunk: _chunk,
    torch.tensor_split: _chunk,
    Tensor.tensor_split: _chunk,
    torch.split: _split,
    Tensor.split: _split,
    torch.tensor: _tensor,
    torch.squeeze: _squeeze,
    Tensor.squeeze: _squeeze,
    Tensor.cpu: _ignore_move,
    Tensor.cuda: _ignore_move,
}

# These change how one tensor object sees its memory, so the object is given a new node.
RESHAPES_IN_PLACE: dict[Any, Callable[..., Tensor]] = {
    Tensor.squeeze_: Tensor.squeeze,
    Tensor.unsqueeze_: Tensor.unsqueeze,
    Tensor.transpose_: Tensor.transpose,
    Tensor.swapaxes_: Tensor.swapaxes,
    Tensor.swapdims_: Tensor.swapdims,
    Tensor.t_: Tensor.t,
    Tensor.detach_: Tensor.detach,
}
