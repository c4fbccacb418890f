"""Message buffers that are used again as soon as no tensor lives in them.

An accelerator's allocator does that by itself, and can also give the memory to other tensors.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from fxpipe._torch import compat

_PATIENCE = 16  # rounds for which an unused buffer is kept


@dataclass(eq=False)
class _Buffer:
    memory: Tensor
    users: Callable[[], int]  # counts the tensors that share its storage
    idle_users: int  # while nobody else has it
    round: int


class BufferPool:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._classes: dict[int, list[_Buffer]] = {}  # by the size's power of two
        self._round = 0

    def take(self, nbytes: int) -> Tensor:
        if self.device.type != "cpu":
            return self._allocate(nbytes)
        buffers = self._classes.setdefault(nbytes.bit_length(), [])
        for buffer in buffers:
            if buffer.users() == buffer.idle_users:
                if buffer.memory.numel() >= nbytes:
                    buffer.round = self._round
                    return buffer.memory[:nbytes]
                buffers.remove(buffer)  # a larger one takes its place
                break
        memory = self._allocate(nbytes)
        users = compat.user_counter(memory)
        buffers.append(_Buffer(memory, users, users(), self._round))
        return memory[:]

    def _allocate(self, nbytes: int) -> Tensor:
        with torch.inference_mode(False):
            return torch.empty(nbytes, dtype=torch.uint8, device=self.device)

    def end_round(self) -> None:
        self._round += 1
        if self._round % _PATIENCE == 0:
            for buffers in self._classes.values():
                buffers[:] = [b for b in buffers if self._round - b.round <= _PATIENCE]
