"""Tells every process quickly that one has failed or died, whatever they are doing.

The processes form a ring. Each waits for a message from its two neighbours, on a gloo group that is
otherwise idle. A process that fails sends that message, and one that dies closes its connections.
The neighbours do the same in turn, and so on round the ring.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist

from fxpipe.comm.c10d.process_groups import FOREVER, abort, as_timedelta, host_group

_SEND_SECONDS = 0.5  # for a neighbour to take the message
_JOIN_SECONDS = 4.0  # for a thread to end, which may be handling a failure


class PeerMonitor:
    """Calls `on_failure` once, in a thread of its own, when any rank reports a failure or dies."""

    def __init__(
        self, store: dist.Store, rank: int, size: int, on_failure: Callable[[], None]
    ) -> None:
        self._group = host_group(store, "monitor", rank, size)
        self._on_failure = on_failure
        # Each is acquired once and never released.
        self._handled = threading.Lock()
        self._sent = threading.Lock()
        self._neighbours = {(rank - 1) % size, (rank + 1) % size} - {rank}
        self._threads = [
            threading.Thread(target=self._listen, args=(peer,), name="fxpipe-monitor", daemon=True)
            for peer in self._neighbours
        ]
        for thread in self._threads:
            thread.start()

    def report_failure(self) -> None:
        self._disconnect(failed=True)

    def close(self) -> None:
        """Leaves the ring without a failure. A thread inside gloo would abort Python's exit."""
        self._disconnect(failed=not self._handled.acquire(blocking=False))
        for thread in self._threads:
            thread.join(_JOIN_SECONDS)

    def _disconnect(self, failed: bool) -> None:
        """Tells the neighbours whether there was a failure, and closes the connections.

        Closing alone would not do: a forked child, such as a data loader, keeps the sockets open.
        """
        if self._sent.acquire(blocking=False):
            flag = torch.tensor([failed], device="cpu")
            for peer in self._neighbours:
                with suppress(RuntimeError):
                    self._group.send([flag], peer, 0).wait(as_timedelta(_SEND_SECONDS))
        abort(self._group)

    def _listen(self, peer: int) -> None:
        failed = torch.tensor([True], device="cpu")  # stays so if the connection breaks
        with suppress(RuntimeError):
            self._group.recv([failed], peer, 0).wait(FOREVER)
        if failed and self._handled.acquire(blocking=False):
            self.report_failure()
            self._on_failure()
