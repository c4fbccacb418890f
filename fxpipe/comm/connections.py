"""One pipeline's port and process groups, which last until it is dropped or a rank fails."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import torch

from fxpipe._torch import compat
from fxpipe.comm.backend import Endpoint
from fxpipe.comm.c10d import process_groups
from fxpipe.comm.c10d.collectives import Collectives
from fxpipe.comm.c10d.point_to_point import TorchDistributed
from fxpipe.comm.channel import Channel, WaitTracker
from fxpipe.comm.failures.watchdog import Watchdog
from fxpipe.comm.registry import find_backend


class Connections:
    """Every rank of the job makes its own at the same time.

    `teams` has the ranks with which this one runs collectives, over `transport`, for each axis.
    """

    def __init__(
        self,
        endpoint: Endpoint,
        backend: str,
        transport: str,
        teams: Mapping[str, Sequence[int]],
        operator: WaitTracker,
        on_failure: Callable[[int, Exception], None],
    ) -> None:
        self._device, self._operator = endpoint.devices[endpoint.rank], operator
        self.is_open = True
        self._backend = find_backend(backend)(endpoint)
        self.groups: dict[str, Collectives] = {}
        self._watchdog = None
        if self._device.type != "cpu":
            self._watchdog = Watchdog(self._device, operator, self._failed_peers, on_failure)
        self._mark = self._watchdog.mark if self._watchdog else None
        self.port = Channel(self._backend, operator, self._mark)
        self._endpoint, self._transport, self._teams = endpoint, transport, teams

    def make_groups(self) -> None:
        """Apart from the constructor, so that a failure in here can abort what is there."""
        store = self._endpoint.store
        for axis, team in self._teams.items():
            place = f"group/{axis}/{team[0]}", team.index(self._operator.rank), len(team)
            if self._transport == "gloo":
                backend = process_groups.host_group(store, *place)
            else:
                backend = process_groups.device_group(self._transport, self._device, store, *place)
            group = self.groups[axis] = Collectives(backend, team, self._operator, self._mark)
            if not group.on_host:  # It takes its memory now, and not at the step's peak.
                group.all_reduce("connect", torch.zeros(1, device=self._device))()

    def connect(self, pairs: Iterable[tuple[int, int]]) -> None:
        """Makes the communicators from each source to its destination, ahead of their use."""
        operator, backend = self._operator, self._backend
        if not isinstance(backend, TorchDistributed):
            return
        for source, destination in sorted(pairs):  # in one order on all ranks, since each blocks
            if operator.rank in (source, destination) and source != destination:
                peer = source if destination == operator.rank else destination
                connect = partial(backend.connect, source, destination, operator.timeout)
                operator.attend("", peer, None, connect)

    def synchronize(self) -> None:
        """Waits until this rank's messages have arrived or left. Raises unless all of them have."""
        self.port.flush()
        if self._watchdog:
            self._watchdog.synchronize()

    def abort(self) -> None:
        """Makes every wait end. Any thread may call it."""
        self._stop()
        aborts = (
            partial(process_groups.abort, group.backend) for group in list(self.groups.values())
        )
        process_groups.abort_together([self._backend.abort, *aborts], self._device)

    def close(self) -> None:
        """Releases the communicators and threads, while no message is under way."""
        if self.is_open:
            self._stop()
            if isinstance(self._backend, TorchDistributed):
                self._backend.close()
            for group in self.groups.values():
                if not group.on_host:
                    process_groups.abort(
                        group.backend
                    )  # unlike shutdown, it waits for no other rank
        if self._watchdog:
            self._watchdog.join()

    def _stop(self) -> None:
        self.is_open = False
        if self._watchdog:
            self._watchdog.stop()

    def _failed_peers(self) -> Iterator[int]:
        if isinstance(self._backend, TorchDistributed):
            yield from self._backend.failed_peers()
        for group in list(self.groups.values()):
            if not group.on_host and compat.group_has_failed(group.backend, self._device):
                yield group.neighbour
