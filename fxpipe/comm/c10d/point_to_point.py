"""Messages over torch.distributed: the device's own transport, or gloo through host memory."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.comm.backend import Aborted, Endpoint, Message, MessageSpec, PendingReceive
from fxpipe.comm.c10d import buffers, process_groups
from fxpipe.comm.c10d.buffer_pool import BufferPool
from fxpipe.comm.c10d.process_groups import as_timedelta

_WINDOW = 32  # sends that a peer may leave unread before the sender waits for it
_HOST = torch.device("cpu")
_HANDSHAKE_TAG = 1


class _Send(NamedTuple):
    work: Any
    buffer: Tensor
    serial: int  # counts this rank's posts


class TorchDistributed:
    """A message is one buffer. Where tensors are optional, a byte for each says which are missing.

    Reading those bytes from an accelerator would stall it, so there they travel apart, through the
    host. Gloo takes a message that is shorter than its receive, so there they follow the tensors,
    and are left out if nothing is missing.

    A communicator queues all of its operations on one stream. So on an accelerator each pair of
    ranks gets one for each direction, and no send waits behind a receive that was posted ahead.
    """

    def __init__(self, endpoint: Endpoint, transport: str | None = None) -> None:
        self._rank, self._device = endpoint.rank, endpoint.devices[endpoint.rank]
        if transport is None and endpoint.own_devices:
            transport = dist.get_default_backend_for_device(self._device)
        self._transport, self._store = transport or "gloo", endpoint.store
        self._on_host = self._transport == "gloo"
        self._host = process_groups.host_group(
            endpoint.store, "host", self._rank, len(endpoint.devices)
        )
        self._links: dict[tuple[int, int], Any] = {}  # a group for each source and destination
        self._pool = BufferPool(_HOST if self._on_host else self._device)
        self._sends: defaultdict[int, deque[_Send]] = defaultdict(deque)
        self._serial, self._patience, self._aborted = 0, process_groups.FOREVER, False

    def send(self, peer: int, tensors: Sequence[Tensor | None], manifest: MessageSpec) -> None:
        self._serial += 1
        sends, missing = self._sends[peer], [tensor is None for tensor in tensors]
        appended = missing if self._on_host and any(missing) else []
        payload = buffers.pack(tensors, manifest, self._pool, appended)
        group, place = (self._host, peer) if self._on_host else (self._link(self._rank, peer), 1)
        sends.append(_Send(group.send([payload], place, 0), payload, self._serial))
        if manifest.optional and not self._on_host:
            flags = torch.tensor(missing, dtype=torch.uint8, device=_HOST)
            sends.append(_Send(self._host.send([flags], peer, 0), flags, self._serial))
        if len(sends) > _WINDOW:
            self._retire(peer, before=sends[-_WINDOW].serial)

    def receive(self, peer: int, manifest: MessageSpec) -> PendingReceive:
        self._serial += 1
        count = len(manifest.layout.specs) * manifest.optional
        buffer = self._pool.take(manifest.nbytes + count * self._on_host)
        flags: Any = ()
        if count and self._on_host:
            flags = buffer.numpy()[-count:]
            flags.fill(0)
        group, place = (self._host, peer) if self._on_host else (self._link(peer, self._rank), 0)
        works = [(group.recv([buffer], place, 0), self._on_host)]
        if count and not self._on_host:
            apart = torch.empty(count, dtype=torch.uint8, device=_HOST)
            flags = apart.numpy()
            works.append((self._host.recv([apart], peer, 0), True))
        return partial(self._collect, peer, manifest, buffer, flags, works, self._serial)

    def _collect(
        self,
        peer: int,
        manifest: MessageSpec,
        buffer: Tensor,
        flags: Any,
        works: list[tuple[Any, bool]],
        serial: int,
        timeout: float,
    ) -> Message:
        self._patience = as_timedelta(timeout)
        while works:
            self._wait(*works.pop())
        # The peer posted its receives for our earlier sends before it sent this.
        self._retire(peer, before=serial)
        arrived = buffer if self._pool.device == self._device else buffer.to(self._device)
        return buffers.unpack(arrived, manifest, flags)

    def flush(self, timeout: float) -> None:
        self._patience = as_timedelta(timeout)
        for peer in self._sends:
            self._retire(peer, before=self._serial + 1)
        self._pool.end_round()

    def abort(self) -> None:
        self._aborted = True
        links, self._links = list(self._links.values()), {}
        process_groups.abort(self._host)
        process_groups.abort_together((link.abort for link in links), self._device)

    def connect(self, source: int, destination: int, timeout: float) -> None:
        """Makes a communicator now, and not at its first message. Both ranks call it together."""
        self._patience = as_timedelta(timeout)
        if not self._on_host:
            self._link(source, destination)

    def failed_peers(self) -> Iterable[int]:
        """The peers whose communicators have met an error. Any thread may ask."""
        for (source, destination), link in list(self._links.items()):
            if compat.group_has_failed(link, self._device):
                yield source if destination == self._rank else destination

    def close(self) -> None:
        """Releases the communicators, which must be idle."""
        while self._links:
            self._links.popitem()[1].abort()

    def _link(self, source: int, destination: int) -> Any:
        """The group in which `source` is rank 0 and `destination` is rank 1."""
        if self._aborted:
            raise Aborted
        if (link := self._links.get((source, destination))) is not None:
            return link
        sends = source == self._rank
        self._shake_hands(destination if sends else source)
        process_groups.release_cached_memory(self._device)
        name, place = f"link/{source}/{destination}", 0 if sends else 1
        link = process_groups.device_group(
            self._transport, self._device, self._store, name, place, 2, point_to_point=True
        )
        self._links[source, destination] = link
        byte = torch.zeros(1, dtype=torch.uint8, device=self._device)
        (link.send([byte], 1, 0) if sends else link.recv([byte], 0, 0)).wait()
        return link

    def _shake_hands(self, peer: int) -> None:
        """Nothing ends a wait for a communicator to form, so first see that the peer is here."""
        ours, theirs = (torch.zeros(1, device=_HOST) for _ in range(2))
        sent = self._host.send([ours], peer, _HANDSHAKE_TAG)
        self._host.recv([theirs], peer, _HANDSHAKE_TAG).wait(self._patience)
        sent.wait(self._patience)

    def _retire(self, peer: int, before: int) -> None:
        sends = self._sends[peer]
        while sends and sends[0].serial < before:
            work, buffer, _ = sends.popleft()
            self._wait(work, buffer.is_cpu)

    def _wait(self, work: Any, on_host: bool) -> None:
        if on_host:
            work.wait(self._patience)
        else:  # only the stream waits; given a timeout, the host would too
            work.wait()
