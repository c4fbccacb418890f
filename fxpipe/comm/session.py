"""A process's connections to the rest of the job, from one failure to the next."""

from __future__ import annotations

import itertools
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import torch
import torch.distributed as dist

from fxpipe._torch import compat
from fxpipe.comm.backend import Aborted, Endpoint
from fxpipe.comm.c10d.point_to_point import TorchDistributed
from fxpipe.comm.c10d.process_groups import as_timedelta
from fxpipe.comm.channel import Channel, WaitTracker
from fxpipe.comm.connections import ConnectionOptions, Connections
from fxpipe.comm.failures.diagnosis import FailureDiagnosis, RankFailure, RankStatus
from fxpipe.comm.failures.peer_monitor import PeerMonitor


class Session:
    """The control channel, the peer monitor, and every pipeline's connections.

    A failure aborts all of them, and the ranks then make a new session. The constructor waits
    `timeout` seconds for the other ranks. `on_peer_failure` is called in the monitor's thread.
    """

    _numbers = itertools.count()

    def __init__(
        self,
        tracker: WaitTracker,
        size: int,
        timeout: float,
        describe: Callable[[int], str],
        on_peer_failure: Callable[[Session], None],
    ) -> None:
        self._tracker = tracker
        self._size = size
        self._number = next(self._numbers)
        # A launcher keeps its store when it restarts the processes.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)
        self._store = dist.PrefixStore(f"fxpipe/{attempt}/{self._number}", compat.default_store())
        self._wait_for_all_ranks(timeout, describe)

        endpoint = Endpoint(tracker.rank, (torch.device("cpu"),) * size, self._store, "control")
        self.control = Channel(TorchDistributed(endpoint, ordered=False), tracker)
        self.connections: set[Connections] = set()
        self._connection_numbers = itertools.count()
        self.link_status: RankStatus | None = None  # if a watchdog was the first to see a failure
        self._diagnosis: FailureDiagnosis | None = None
        self._lock = threading.Lock()
        self._is_aborted = False
        self._monitor = PeerMonitor(self._store, tracker.rank, size, lambda: on_peer_failure(self))

    def _wait_for_all_ranks(self, timeout: float, describe: Callable[[int], str]) -> None:
        """Meets the others in the store, where a missing rank can be named, before gloo does."""
        began = time.monotonic()
        keys = [f"here/{rank}" for rank in range(self._size)]
        self._store.set(keys[self._tracker.rank], "")
        with suppress(RuntimeError):
            self._store.wait(keys, as_timedelta(timeout))
        if missing := [rank for rank, key in enumerate(keys) if not self._store.check([key])]:
            raise RankFailure(
                f"{describe(missing[0])} has not called the pipeline in "
                f"{time.monotonic() - began:.0f} s. Every rank must run the same script.",
                missing[0],
                None,
            )

    def add_connections(self, options: ConnectionOptions) -> Connections:
        """New connections, still without their collectives. All ranks ask together."""
        if self._is_aborted:  # by another rank's failure, which this one has yet to raise
            raise Aborted
        name = f"connections/{next(self._connection_numbers)}"
        store = dist.PrefixStore(name, self._store)
        connections = Connections(
            options, store, f"{self._number}/{name}", self._tracker, self._on_link_failure
        )
        self.connections.add(connections)
        return connections

    def diagnose(self, status: RankStatus) -> FailureDiagnosis:
        """Publishes this rank's status, unless it has already.

        It comes before `abort`, so that a connection which closes with no status means a death.
        """
        with self._lock:
            if self._diagnosis is None:
                rank = self._tracker.rank
                self._diagnosis = FailureDiagnosis(self._store, rank, self._size, status)
            return self._diagnosis

    def _on_link_failure(self, peer: int, error: Exception) -> None:
        self.link_status = RankStatus.of(error, peer, self._tracker.timeout)
        self.diagnose(self.link_status)
        self.abort()

    def abort(self) -> None:
        """Tells the other ranks of a failure, and ends this rank's waits, from any thread."""
        with self._lock:
            if not self._is_aborted:
                self._is_aborted = True
                self._monitor.report_failure()
                self.control.abort()
                for connections in list(self.connections):
                    connections.abort()

    def close(self) -> None:
        """For the process's exit. A rank that waits for this one raises, and does not delay it."""
        self._monitor.close()
        self.control.abort()
        for connections in list(self.connections):
            connections.close()
