"""`Group`: the interface through which a rank talks to others, be they threads or processes.

Tensors travel between ranks. Python objects travel between processes, since threads share theirs:
so among threads `all_gather_object` returns one item, and `run_on_first` just runs its argument.
`distributed_group.py` has the group of processes, which adds collectives on tensors.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar, cast

import torch
from torch import Tensor

from fxpipe.comm.backend import Backend, Message, MessageSpec
from fxpipe.comm.channel import Channel, WaitTracker

T = TypeVar("T")
SETUP_TIMEOUT = 600.0  # least seconds for work that happens once: starting, tracing, planning


class Group(ABC):
    """One rank's view of a set of ranks. `rank` and every `peer` count within the group.

    The argument `what` describes a collective call for error messages. It reads like "calls
    train_step", and must be the same on all ranks.
    """

    def __init__(self, ranks: Sequence[int], rank: int, device: torch.device) -> None:
        self.ranks = ranks  # each member's number in the whole job
        self.rank = rank
        self.size = len(ranks)
        self.device = device

    @property
    @abstractmethod
    def _channel(self) -> Channel:
        """Carries the tensors. It knows the ranks by their numbers in the whole job."""

    def send(self, peer: int, tensors: Sequence[Tensor | None], spec: MessageSpec) -> None:
        """Starts a message. The sender leaves the tensors alone until `flush`."""
        self._channel.send(self.ranks[peer], tensors, spec)

    def recv(self, peer: int, spec: MessageSpec) -> Callable[[], Message]:
        """Posts a receive for the peer's next message, and returns the function that waits."""
        return self._channel.recv(self.ranks[peer], spec)

    def flush(self) -> None:
        """Waits until what was sent has left."""
        self._channel.flush()

    def abort(self) -> None:
        """Makes this rank's sends and receives raise, now or later. Any thread may call it."""
        self._channel.abort()

    def all_gather_object(self, what: str, item: T, purpose: str = "control") -> list[T]:
        """The `item` of each process. `purpose` names the messages in the log."""
        return [item]

    def run_on_each(
        self, what: str, work: Callable[[], T], timeout: float = SETUP_TIMEOUT
    ) -> list[T]:
        """Each process's result of `work()`. If one rejects its input or its files, all raise."""
        return [work()]

    def run_on_first(self, what: str, work: Callable[[], T], timeout: float = SETUP_TIMEOUT) -> T:
        """Runs `work()` in the first process only, and broadcasts its result or its error."""
        results = self.run_on_each(what, lambda: work() if self.rank == 0 else None, timeout)
        return cast(T, results[0])

    def extended_timeout(self, seconds: float = SETUP_TIMEOUT) -> AbstractContextManager[None]:
        """Gives the waits inside it at least so many seconds, whatever the pipeline's timeout."""
        return nullcontext()


class ThreadGroup(Group):
    """The ranks of a pipeline that are threads of one process, as one of those threads sees it."""

    def __init__(
        self, backend: Backend, rank: int, devices: Sequence[torch.device], tracker: WaitTracker
    ) -> None:
        super().__init__(range(len(devices)), rank, devices[rank])
        self._own_channel = Channel(backend, tracker)

    @property
    def _channel(self) -> Channel:
        return self._own_channel


class SingleProcess(Group):
    """The processes of a job that has only one."""

    def __init__(self) -> None:
        super().__init__([0], 0, torch.device("cpu"))

    @property
    def _channel(self) -> Channel:
        raise RuntimeError("A single process has no peer to exchange tensors with.")
