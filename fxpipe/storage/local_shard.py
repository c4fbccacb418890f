"""The part of a tensor that this rank holds: all of it, unless it is a DTensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxpipe._torch import compat


class LocalShard(NamedTuple):
    values: Tensor
    offset: Sequence[int]  # of its first element in the whole tensor

    @staticmethod
    def of(tensor: Any) -> LocalShard:
        if not compat.is_dtensor(tensor):
            return LocalShard(tensor.detach(), [0] * tensor.dim())
        (chunk,) = tensor.__create_chunk_list__()
        return LocalShard(tensor.detach().to_local(), chunk.offsets)

    def overlap(self, other: LocalShard) -> tuple[Tensor, Tensor]:
        """Views of the elements that both have: ours, then theirs."""
        ours, theirs = self.values, other.values
        for axis, (a, b) in enumerate(zip(self.offset, other.offset, strict=True)):
            start = max(a, b)
            length = max(0, min(a + ours.shape[axis], b + theirs.shape[axis]) - start)
            ours = ours.narrow(axis, start - a if length else 0, length)
            theirs = theirs.narrow(axis, start - b if length else 0, length)
        return ours, theirs

    def take_from(self, whole: Tensor) -> None:
        ours, theirs = self.overlap(LocalShard.of(whole))
        ours.copy_(theirs)


def empty_sharded_like(
    tensor: Any, device: torch.device | str, dtype: torch.dtype | None = None
) -> Tensor:
    """Fresh memory, with the tensor's layout and sharding."""
    part = torch.empty_like(LocalShard.of(tensor).values, device=device, dtype=dtype)
    return sharded_like(tensor, part)


def sharded_like(tensor: Any, part: Tensor) -> Tensor:
    """This rank's `part` as a whole that is sharded as `tensor` is."""
    if not compat.is_dtensor(tensor):
        return part
    return tensor.from_local(
        part, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )
