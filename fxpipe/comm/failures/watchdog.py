"""Notices when an accelerator's transport fails or sticks, which none of its calls would report.

Waiting for such a message holds up only the stream, and the host runs on. So after each wait the
rank records an event. A thread watches those events pass, and asks the transports for their errors.
It cannot be the rank's own thread, which blocks once the queue of a stuck stream is full.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch

from fxpipe.comm.backend import Aborted
from fxpipe.comm.channel import WaitTracker

_INTERVAL = 0.05  # seconds between the thread's checks
_POLL = 50e-6  # seconds between those of a rank that waits for its device


class _Mark(NamedTuple):
    event: torch.Event
    peer: int  # that the stream waits for just before it


class Watchdog:
    """Calls `on_failure` once, with the peer and the error, from any thread."""

    def __init__(
        self,
        device: torch.device,
        operator: WaitTracker,
        failed_peers: Callable[[], Iterable[int]],
        on_failure: Callable[[int, Exception], None],
    ) -> None:
        self.device, self._operator = device, operator
        self._failed_peers, self._on_failure = failed_peers, on_failure
        self.failure: Exception | None = None
        self._marks: deque[_Mark] = deque()
        self._progress = time.monotonic()  # when the oldest mark became the oldest
        self._lock, self._stopped = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._watch, name="fxpipe-watchdog", daemon=True)
        self._thread.start()

    def mark(self, peer: int) -> None:
        """Notes that the current stream has been made to wait for `peer`."""
        event = torch.accelerator.current_stream(self.device).record_event()
        with self._lock:
            if not self._marks:
                self._progress = time.monotonic()
            self._marks.append(_Mark(event, peer))

    @property
    def awaited(self) -> int | None:
        """The peer that the stream has yet to hear from, if there is one."""
        with self._lock:
            while self._marks and self._marks[0].event.query():
                self._marks.popleft()
                self._progress = time.monotonic()
            return self._marks[0].peer if self._marks else None

    def synchronize(self) -> None:
        """Waits until every marked message has arrived or left. Raises unless all went well."""
        while (peer := self.awaited) is not None and not self._stopped.is_set():
            self._operator.awaits = peer
            time.sleep(_POLL)
        self._check_errors()
        if self._stopped.is_set():
            raise self.failure or Aborted()
        self._operator.awaits = None

    def stop(self) -> None:
        self._stopped.set()

    def join(self) -> None:
        self._thread.join(1)

    def _watch(self) -> None:
        torch.accelerator.set_device_index(self.device)
        while not self._stopped.wait(_INTERVAL):
            try:
                peer = self.awaited
            except RuntimeError:  # the device itself has failed, as the rank's next call will say
                return
            if peer is not None:
                self._check_errors()
                if time.monotonic() - self._progress > self._operator.timeout:
                    self._fail(peer, self._operator.timed_out(peer))

    def _check_errors(self) -> None:
        for peer in self._failed_peers():
            self._fail(peer, self._operator.lost(peer, "the transport has reported an error"))

    def _fail(self, peer: int, error: Exception) -> None:
        with self._lock:
            if self._stopped.is_set():
                return
            self.failure = error
            self._operator.awaits = peer
            self._stopped.set()
        self._on_failure(peer, error)
