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

_CHECK_SECONDS = 0.05  # between the thread's checks
_POLL_SECONDS = 50e-6  # between those of a rank that waits for its device


class _StreamWait(NamedTuple):
    event: torch.Event  # recorded just after the wait
    peer: int


class Watchdog:
    """Calls `on_failure` once, with the peer and the error, from any thread.

    `failed_peers()` gives the peers whose communicators report an error.
    """

    def __init__(
        self,
        device: torch.device,
        tracker: WaitTracker,
        failed_peers: Callable[[], Iterable[int]],
        on_failure: Callable[[int, Exception], None],
    ) -> None:
        self._device = device
        self._tracker = tracker
        self._failed_peers = failed_peers
        self._on_failure = on_failure
        self._failure: Exception | None = None
        self._waits: deque[_StreamWait] = deque()
        self._last_progress = time.monotonic()  # when the oldest wait became the oldest
        self._lock = threading.Lock()
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="fxpipe-watchdog", daemon=True)
        self._thread.start()

    def record_wait(self, peer: int) -> None:
        """Notes that the current stream has been made to wait for `peer`."""
        event = torch.accelerator.current_stream(self._device).record_event()
        with self._lock:
            if not self._waits:
                self._last_progress = time.monotonic()
            self._waits.append(_StreamWait(event, peer))

    def synchronize(self) -> None:
        """Blocks until every recorded wait has ended. Raises unless all went well."""
        while (peer := self._awaited_peer()) is not None and not self._stopped.is_set():
            self._tracker.awaited_peer = peer
            time.sleep(_POLL_SECONDS)
        self._check_errors()
        if self._stopped.is_set():
            raise self._failure or Aborted()
        self._tracker.awaited_peer = None

    def stop(self) -> None:
        self._stopped.set()

    def join(self) -> None:
        self._thread.join(1)

    def _awaited_peer(self) -> int | None:
        """Drops the waits that have ended, and returns the peer of the oldest that has not."""
        with self._lock:
            while self._waits and self._waits[0].event.query():
                self._waits.popleft()
                self._last_progress = time.monotonic()
            return self._waits[0].peer if self._waits else None

    def _watch(self) -> None:
        """While the stream waits for a peer, checks for errors and for the timeout."""
        torch.accelerator.set_device_index(self._device)
        while not self._stopped.wait(_CHECK_SECONDS):
            try:
                peer = self._awaited_peer()
            except RuntimeError:  # the device itself has failed, as the rank's next call will say
                return
            if peer is not None:
                self._check_errors()
                if time.monotonic() - self._last_progress > self._tracker.timeout:
                    self._fail(peer, self._tracker.timeout_error(peer))

    def _check_errors(self) -> None:
        for peer in self._failed_peers():
            cause = "the transport has reported an error"
            self._fail(peer, self._tracker.connection_error(peer, cause))

    def _fail(self, peer: int, error: Exception) -> None:
        with self._lock:
            if self._stopped.is_set():
                return
            self._failure = error
            self._tracker.awaited_peer = peer
            self._stopped.set()
        self._on_failure(peer, error)
