"""The interface of a transport. It promises no more than NCCL does: no tags, and no reordering.

The ranks post their sends and receives in the order of one list of messages that they all agree on.
So even a transport that finishes each message before it starts the next cannot deadlock.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from fxpipe.kernels import Layout
from fxpipe.kernels.signature import StridedSpec

# None stands for a gradient that does not exist.
Message = list[Tensor | None]
# Waits for a posted receive. It raises after the given number of seconds.
PendingReceive = Callable[[float], Message]


class Backend(Protocol):
    """Moves messages between one rank and its peers. See `register_backend`."""

    def send(self, peer: int, tensors: Sequence[Tensor | None], spec: MessageSpec, /) -> None:
        """Starts a message. The sender leaves the tensors alone until `flush`."""

    def receive(self, peer: int, spec: MessageSpec, /) -> PendingReceive:
        """Posts a receive for the peer's next message, which arrives on this rank's device."""

    def flush(self, timeout: float, /) -> None:
        """Waits until what was sent has left."""

    def abort(self) -> None:
        """Makes every wait of this rank raise, now or later. Any thread may call it."""


class Aborted(Exception):
    """Another rank has failed, or the caller has given up."""


@dataclass(frozen=True)
class Endpoint:
    """What a backend is made from. Every rank makes its own, at the same time."""

    rank: int
    devices: tuple[torch.device, ...]  # of every rank, each as its own host names it
    store: dist.Store  # shared by these ranks, for their rendezvous
    name: str  # the same on these ranks, and different for every other set of backends
    own_devices: bool = False  # each rank is a process with an accelerator to itself
    copy: bool = False  # a receiver must not share memory with the sender


@dataclass(frozen=True)
class MessageSpec:
    """What both ends know about a message before it is sent. Messages have no headers."""

    purpose: str  # for the log
    layout: Layout  # each tensor's shape, strides and dtype, and its place in one buffer
    optional: bool = False  # whether a tensor may be None

    @cached_property
    def nbytes(self) -> int:
        """The size without trailing padding, so a message of one tensor is just its bytes."""
        return self.layout.offsets[-1] + self.layout.specs[-1].nbytes

    @staticmethod
    @lru_cache(1024)
    def of(purpose: str, specs: tuple[StridedSpec, ...], optional: bool = False) -> MessageSpec:
        """The spec of a message that holds one tensor for each of `specs`."""
        examples = [
            torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            for shape, strides, dtype in specs
        ]
        return MessageSpec(purpose, Layout.of(examples), optional)


def spec_of(tensor: Tensor) -> StridedSpec:
    return StridedSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def contiguous_spec(shape: Sequence[int], dtype: torch.dtype) -> StridedSpec:
    return StridedSpec(tuple(shape), (), dtype).dense(tuple(range(len(shape))), dtype)


def raw_bytes(tensor: Tensor) -> Tensor:
    """A tensor's values in row-major order, as a flat tensor of bytes."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
