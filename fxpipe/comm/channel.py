"""One rank's use of a backend: it knows whom it waits for, for how long, and keeps the log."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from traceback import walk_tb
from typing import Any

import torch
from torch import Tensor

from fxpipe.comm.backend import Aborted, Backend, Message, MessageSpec
from fxpipe.comm.log import Log

_PACKING = ("fxpipe.comm.c10d.buffers", "fxpipe.comm.c10d.buffer_pool", "fxpipe.kernels")


class PeerTimeout(TimeoutError):
    """A peer did not answer in time."""


@dataclass
class WaitTracker:
    """What one rank is doing about its messages, over however many ports."""

    rank: int
    timeout: float
    awaits: int | None = None  # the peer that it is waiting for; left set if that wait fails
    log: Log | None = None

    def attend(
        self, what: str, peer: int, nbytes: int | None, action: Callable[..., Any], *args: Any
    ) -> Any:
        """Runs a transport's call, and tells its failures from those of this rank's own work."""
        self.awaits, began = peer, perf_counter()
        try:
            result = action(*args)
        except (RuntimeError, OSError) as error:
            if _is_local(error):
                raise
            if perf_counter() - began < 0.99 * self.timeout:
                raise self.lost(peer, str(error)) from error
            raise self.timed_out(peer) from None
        self.awaits = None
        if self.log is not None and nbytes is not None:
            self.log.add(self.rank, what, peer, nbytes, perf_counter() - began)
        return result

    def lost(self, peer: int, cause: str) -> Aborted:
        return Aborted(f"Rank {self.rank} lost touch with rank {peer}: {cause}")

    def timed_out(self, peer: int) -> PeerTimeout:
        return PeerTimeout(
            f"Rank {self.rank} heard nothing from rank {peer} for {self.timeout:g} s. If a step "
            "can take that long, pass a larger timeout."
        )


def _is_local(error: Exception) -> bool:
    """Whether this rank's own device has failed, or the packing of its tensors."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    in_packing = any(module.startswith(_PACKING) for module in modules)
    return in_packing or isinstance(error, (torch.OutOfMemoryError, torch.AcceleratorError))


class Channel:
    """`on_wait` is told the peer after each wait, which may have held up only a stream."""

    def __init__(
        self, backend: Backend, operator: WaitTracker, on_wait: Callable[[int], None] | None = None
    ) -> None:
        self.backend, self._operator, self._on_wait = backend, operator, on_wait
        self._latest: int | None = None  # the last peer sent to

    def send(self, peer: int, tensors: Sequence[Tensor | None], manifest: MessageSpec) -> None:
        what, nbytes, self._latest = f"send {manifest.purpose}", manifest.nbytes, peer
        self._operator.attend(what, peer, nbytes, self.backend.send, peer, tensors, manifest)

    def receive(self, peer: int, manifest: MessageSpec) -> Callable[[], Message]:
        receipt = self._operator.attend("", peer, None, self.backend.receive, peer, manifest)
        return partial(self._wait, peer, manifest, receipt)

    def _wait(self, peer: int, manifest: MessageSpec, receipt: Any) -> Message:
        operator, what = self._operator, f"receive {manifest.purpose}"
        message = operator.attend(what, peer, manifest.nbytes, receipt, operator.timeout)
        if self._on_wait:
            self._on_wait(peer)
        return message

    def flush(self) -> None:
        latest, self._latest = self._latest, None
        peer = self._operator.rank if latest is None else latest
        self._operator.attend("", peer, None, self.backend.flush, self._operator.timeout)
        if self._on_wait and latest is not None:
            self._on_wait(latest)
