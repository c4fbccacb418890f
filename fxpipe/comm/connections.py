"""One pipeline's backend and process groups, which last until it is dropped or a rank fails."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from fxpipe._torch import compat
from fxpipe.comm.backend import Endpoint
from fxpipe.comm.c10d import process_groups
from fxpipe.comm.c10d.collectives import Collectives
from fxpipe.comm.c10d.point_to_point import TorchDistributed
from fxpipe.comm.channel import Channel, WaitTracker
from fxpipe.comm.failures.watchdog import Watchdog
from fxpipe.comm.registry import find_backend


@dataclass(frozen=True)
class ConnectionOptions:
    """What a pipeline's connections are made from, at first and after each failure."""

    backend: str  # the name of a registered backend, for messages
    devices: tuple[torch.device, ...]  # of every rank of the job
    own_devices: bool  # each rank has an accelerator to itself
    collective_ranks: Mapping[str, Sequence[int]]  # this rank's group along each axis that has one

    def collective_transport(self, device: torch.device) -> str:
        """The name of the torch.distributed backend that runs the collectives."""
        if self.backend in ("gloo", "nccl"):
            return self.backend
        return dist.get_default_backend_for_device(device) if self.own_devices else "gloo"


class Connections:
    """A channel for messages, collectives for each axis, and on an accelerator their watchdog.

    Every rank of the job makes its own at the same time. The watchdog calls `on_failure`.
    """

    def __init__(
        self,
        options: ConnectionOptions,
        store: dist.Store,
        name: str,
        tracker: WaitTracker,
        on_failure: Callable[[int, Exception], None],
    ) -> None:
        self.is_open = True
        self._options = options
        self._store = store
        self._tracker = tracker
        self._device = options.devices[tracker.rank]
        endpoint = Endpoint(tracker.rank, options.devices, store, name, options.own_devices)
        self._backend = find_backend(options.backend)(endpoint)
        self.collectives: dict[str, Collectives] = {}  # by axis
        self._watchdog = None
        if self._device.type != "cpu":
            self._watchdog = Watchdog(self._device, tracker, self._failed_peers, on_failure)
        self._after_wait = self._watchdog.record_wait if self._watchdog else None
        self.channel = Channel(self._backend, tracker, self._after_wait)

    def connect_collectives(self) -> None:
        """Makes the process groups. It follows the constructor, so that `abort` can reach them."""
        transport = self._options.collective_transport(self._device)
        for axis, ranks in self._options.collective_ranks.items():
            name = f"group/{axis}/{ranks[0]}"
            rank = ranks.index(self._tracker.rank)
            if transport == "gloo":
                group = process_groups.host_group(self._store, name, rank, len(ranks))
            else:
                group = process_groups.device_group(
                    transport, self._device, self._store, name, rank, len(ranks)
                )
            collectives = Collectives(group, ranks, self._tracker, self._after_wait)
            self.collectives[axis] = collectives
            if not collectives.on_host:  # It takes its memory now, and not at the step's peak.
                collectives.all_reduce("connect", torch.zeros(1, device=self._device))()

    def connect_pairs(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Makes the communicators from each source to its destination, ahead of their use."""
        tracker = self._tracker
        if not isinstance(self._backend, TorchDistributed):
            return
        for source, destination in sorted(pairs):  # in one order on all ranks, since each blocks
            if tracker.rank in (source, destination) and source != destination:
                peer = source if destination == tracker.rank else destination
                connect = partial(self._backend.connect, source, destination, tracker.timeout)
                tracker.timed_call("", peer, None, connect)

    def synchronize(self) -> None:
        """Waits until this rank's messages have arrived or left. Raises unless all of them have."""
        self.channel.flush()
        if self._watchdog:
            self._watchdog.synchronize()

    def abort(self) -> None:
        """Makes every wait end. Any thread may call it."""
        self._stop()
        aborts = [collectives.abort for collectives in list(self.collectives.values())]
        process_groups.abort_concurrently([self._backend.abort, *aborts], self._device)

    def close(self) -> None:
        """Releases the communicators and threads, while no message is under way."""
        if self.is_open:
            self._stop()
            if isinstance(self._backend, TorchDistributed):
                self._backend.close()
            for collectives in self.collectives.values():
                if not collectives.on_host:
                    collectives.abort()  # unlike a shutdown, it waits for no other rank
        if self._watchdog:
            self._watchdog.join()

    def _stop(self) -> None:
        self.is_open = False
        if self._watchdog:
            self._watchdog.stop()

    def _failed_peers(self) -> Iterator[int]:
        """The peers whose communicators report an error."""
        if isinstance(self._backend, TorchDistributed):
            yield from self._backend.failed_peers()
        for each in list(self.collectives.values()):
            if not each.on_host and compat.group_has_failed(each.process_group, self._device):
                yield each.neighbour
