"""Reuses message buffers in host memory, where a large new one would cost its page faults.

An accelerator's allocator does that by itself, and can also give the memory to other tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxpipe._torch import compat

_IDLE_ROUNDS = 16  # for which an unused buffer is kept
_LARGEST_ELEMENT = 16  # bytes


@dataclass(eq=False)
class _Buffer:
    memory: Tensor
    count_users: Callable[[], int]  # the tensors that share its storage
    idle_users: int  # that count while only the pool has it
    last_round: int  # in which it was taken


def allocate(nbytes: int, device: torch.device) -> Tensor:
    """At least so many bytes. `slice_scatter` and its relatives read a tensor's whole storage,
    which must therefore be a whole number of elements of any dtype."""
    with torch.inference_mode(False):
        return torch.empty(nbytes + -nbytes % _LARGEST_ELEMENT, dtype=torch.uint8, device=device)


class BufferPool:
    """Hands out buffers of bytes. One is free again as soon as no tensor shares its storage."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[int, list[_Buffer]] = {}  # by the size's power of two
        self._round = 0

    def take(self, nbytes: int) -> Tensor:
        """An uninitialised buffer."""
        if self.device.type != "cpu":
            return allocate(nbytes, self.device)[:nbytes]
        buffers = self._buffers.setdefault(nbytes.bit_length(), [])
        for buffer in buffers:
            if buffer.count_users() == buffer.idle_users:
                if buffer.memory.numel() >= nbytes:
                    buffer.last_round = self._round
                    return buffer.memory[:nbytes]
                buffers.remove(buffer)  # a larger one takes its place
                break
        memory = allocate(nbytes, self.device)
        count_users = compat.user_counter(memory)
        buffers.append(_Buffer(memory, count_users, count_users(), self._round))
        return memory[:nbytes]

    def end_round(self) -> None:
        """Counts a round of messages, and frees the buffers that have long been unused."""
        self._round += 1
        if self._round % _IDLE_ROUNDS == 0:
            for buffers in self._buffers.values():
                buffers[:] = [b for b in buffers if self._round - b.last_round <= _IDLE_ROUNDS]
