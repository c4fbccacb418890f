"""Lets code treat a tensor that ranks share, a DTensor, like any other."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from fxpipe import torch_internals as internals


def local(tensor: Any) -> Tensor:
    """This process's part of a tensor, in the same memory."""
    return tensor.to_local() if internals.is_dtensor(tensor) else tensor


def full(tensor: Any) -> Tensor:
    """All of a tensor. The ranks that share a DTensor must ask together."""
    return tensor.full_tensor() if internals.is_dtensor(tensor) else tensor


def shards(tensor: Any) -> int:
    if not internals.is_dtensor(tensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def distributed_like(like: Any, whole: Tensor) -> Tensor:
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
