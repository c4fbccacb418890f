"""Wraps a backend's calls with a timeout, a log entry, and a note of the peer being waited for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from time import perf_counter
from traceback import walk_tb
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxpipe.comm.backend import Aborted, Backend, Message, MessageSpec, PendingReceive
from fxpipe.comm.log import Log

T = TypeVar("T")
_PACKING_MODULES = ("fxpipe.comm.c10d.buffer", "fxpipe.kernels")  # prefixes of their names


class PeerTimeout(TimeoutError):
    """A peer did not answer in time."""


@dataclass
class WaitTracker:
    """One rank's timeout, the peer that it is waiting for, and its log.

    All of a rank's channels and collectives share one.
    """

    rank: int
    timeout: float
    awaited_peer: int | None = None  # stays set if the wait fails, for the failure's diagnosis
    log: Log | None = None

    def timed_call(
        self, what: str, peer: int, nbytes: int | None, call: Callable[..., T], *args: Any
    ) -> T:
        """Runs a transport's `call(*args)`, and logs it as `what` unless `nbytes` is None.

        The transport's errors become `Aborted` or `PeerTimeout`. This rank's own pass unchanged.
        """
        self.awaited_peer = peer
        began = perf_counter()
        try:
            result = call(*args)
        except (RuntimeError, OSError) as error:
            if _is_local(error):
                raise
            if perf_counter() - began < 0.99 * self.timeout:
                raise self.connection_error(peer, str(error)) from error
            raise self.timeout_error(peer) from None
        self.awaited_peer = None
        if self.log is not None and nbytes is not None:
            self.log.add(self.rank, what, peer, nbytes, perf_counter() - began)
        return result

    def connection_error(self, peer: int, cause: str) -> Aborted:
        return Aborted(f"Rank {self.rank} lost touch with rank {peer}: {cause}")

    def timeout_error(self, peer: int) -> PeerTimeout:
        return PeerTimeout(
            f"Rank {self.rank} heard nothing from rank {peer} for {self.timeout:g} s. If a step "
            "can take that long, pass a larger timeout."
        )


def _is_local(error: Exception) -> bool:
    """Whether an error comes from this rank's own device, or from packing its tensors."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    in_packing = any(module.startswith(_PACKING_MODULES) for module in modules)
    return in_packing or isinstance(error, (torch.OutOfMemoryError, torch.AcceleratorError))


class Channel:
    """A backend whose calls go through a `WaitTracker`. Peers have the backend's numbers.

    `after_wait` is called with the peer after each wait, which may have blocked only a stream.
    """

    def __init__(
        self,
        backend: Backend,
        tracker: WaitTracker,
        after_wait: Callable[[int], None] | None = None,
    ) -> None:
        self._backend = backend
        self._tracker = tracker
        self._after_wait = after_wait
        self._last_destination: int | None = None  # is blamed if a flush fails

    def send(self, peer: int, tensors: Sequence[Tensor | None], spec: MessageSpec) -> None:
        self._last_destination = peer
        what = f"send {spec.purpose}"
        self._tracker.timed_call(what, peer, spec.nbytes, self._backend.send, peer, tensors, spec)

    def recv(self, peer: int, spec: MessageSpec) -> Callable[[], Message]:
        """Posts a receive, and returns the function that waits for it."""
        pending = self._tracker.timed_call("", peer, None, self._backend.receive, peer, spec)
        return partial(self._wait, peer, spec, pending)

    def _wait(self, peer: int, spec: MessageSpec, pending: PendingReceive) -> Message:
        tracker = self._tracker
        what = f"receive {spec.purpose}"
        message = tracker.timed_call(what, peer, spec.nbytes, pending, tracker.timeout)
        if self._after_wait:
            self._after_wait(peer)
        return message

    def flush(self) -> None:
        """Waits until what was sent has left."""
        destination, self._last_destination = self._last_destination, None
        peer = self._tracker.rank if destination is None else destination
        self._tracker.timed_call("", peer, None, self._backend.flush, self._tracker.timeout)
        if self._after_wait and destination is not None:
            self._after_wait(destination)

    def abort(self) -> None:
        self._backend.abort()
