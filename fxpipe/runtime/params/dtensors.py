"""Functions that take either a DTensor, as FSDP2 and tensor parallelism make, or a plain tensor."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.comm.c10d.process_groups import is_gloo
from fxpipe.storage.local_shard import LocalShard


def local_tensor(tensor: Any) -> Tensor:
    """This process's part of a tensor, in the same memory."""
    return tensor.to_local() if compat.is_dtensor(tensor) else tensor


def full_tensor(tensor: Any) -> Tensor:
    """All of a tensor. The ranks that share a DTensor must ask together."""
    if not compat.is_dtensor(tensor):
        return tensor
    mesh = tensor.device_mesh
    if tensor.is_cpu or not is_gloo(mesh.get_group(0)):
        return tensor.full_tensor()
    # Processes that share a GPU use gloo, on which `full_tensor` takes only host memory.
    whole = torch.zeros(tensor.shape, dtype=tensor.dtype, device="cpu")
    place, values = LocalShard.of(whole).overlap(LocalShard.of(tensor))
    place.copy_(values)
    for axis, placement in enumerate(tensor.placements):
        if not placement.is_replicate():
            torch.distributed.all_reduce(whole, group=mesh.get_group(axis))
    return whole.to(tensor.device)


def shard_count(tensor: Any) -> int:
    """Into how many different parts the ranks have divided a tensor."""
    if not compat.is_dtensor(tensor):
        return 1
    sizes = zip(tensor.device_mesh.shape, tensor.placements, strict=True)
    return math.prod(size for size, placement in sizes if not placement.is_replicate())


def distributed_like(like: Any, whole: Tensor) -> Tensor:
    """`whole`, which every rank has, as a DTensor with the mesh and placements of `like`."""
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None)
