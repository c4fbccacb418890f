"""The part of a tensor that this rank holds: all of it, unless it is a DTensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxpipe._torch import compat


class LocalShard(NamedTuple):
    """A rectangular block of a larger tensor."""

    values: Tensor
    offset: Sequence[int]  # of its first element in the whole tensor

    @staticmethod
    def of(tensor: Any) -> LocalShard:
        if not compat.is_dtensor(tensor):
            return LocalShard(tensor.detach(), [0] * tensor.dim())
        return LocalShard(tensor.detach().to_local(), compat.local_offsets(tensor))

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
        """Copies this block's elements out of the whole tensor."""
        ours, theirs = self.overlap(LocalShard.of(whole))
        ours.copy_(theirs)


def empty_sharded_like(
    tensor: Any, device: torch.device | str, dtype: torch.dtype | None = None
) -> Tensor:
    """Like `torch.empty_like`, with the tensor's sharding if it is a DTensor."""
    part = torch.empty_like(LocalShard.of(tensor).values, device=device, dtype=dtype)
    return sharded_like(tensor, part)


def sharded_like(tensor: Any, part: Tensor) -> Tensor:
    """Wraps this rank's `part` as a DTensor with the sharding of `tensor`, if that is one."""
    if not compat.is_dtensor(tensor):
        return part
    return tensor.from_local(
        part, tensor.device_mesh, tensor.placements, shape=tensor.shape, stride=tensor.stride()
    )
