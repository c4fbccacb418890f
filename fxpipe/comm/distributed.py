"""Messages over torch.distributed: the device's own transport, or gloo through host memory."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fxpipe.comm import buffers
from fxpipe.comm.backend import Endpoint, Manifest, Message, Receipt
from fxpipe.comm.groups import FOREVER, device_group, host_group, sever, span
from fxpipe.comm.pool import Pool

_WINDOW = 32  # sends that a peer may leave unread before the sender waits for it
_HOST = torch.device("cpu")


class _Send(NamedTuple):
    work: Any
    buffer: Tensor
    serial: int  # counts this rank's posts


class TorchDistributed:
    """A message is one buffer. Where tensors are optional, a byte for each says which are missing.

    Reading those bytes from an accelerator would stall it, so there they travel apart, through the
    host. Gloo takes a message that is shorter than its receive, so there they follow the tensors,
    and are left out if nothing is missing.
    """

    def __init__(self, endpoint: Endpoint, transport: str | None = None) -> None:
        self._rank, self._device = endpoint.rank, endpoint.devices[endpoint.rank]
        if transport is None and endpoint.own_devices:
            transport = dist.get_default_backend_for_device(self._device)
        self._host = host_group(endpoint.store, "host", self._rank, len(endpoint.devices))
        self._lanes = [self._host] * 2  # for messages to lower ranks, and to higher ones
        self._on_host = transport in (None, "gloo")
        if not self._on_host:
            everyone = [range(len(endpoint.devices))]
            # A communicator queues both directions together, so each gets its own.
            self._lanes = [device_group(str(transport), everyone) for _ in range(2)]
        self._pool = Pool(_HOST if self._on_host else self._device)
        self._sends: defaultdict[int, deque[_Send]] = defaultdict(deque)
        self._serial, self._patience = 0, FOREVER

    def send(self, peer: int, tensors: Sequence[Tensor | None], manifest: Manifest) -> None:
        self._serial += 1
        sends, missing = self._sends[peer], [tensor is None for tensor in tensors]
        appended = missing if self._on_host and any(missing) else []
        payload = buffers.pack(tensors, manifest, self._pool, appended)
        work = self._lanes[peer > self._rank].send([payload], peer, 0)
        sends.append(_Send(work, payload, self._serial))
        if manifest.optional and not self._on_host:
            flags = torch.tensor(missing, dtype=torch.uint8, device=_HOST)
            sends.append(_Send(self._host.send([flags], peer, 0), flags, self._serial))
        if len(sends) > _WINDOW:
            self._retire(peer, before=sends[-_WINDOW].serial)

    def receive(self, peer: int, manifest: Manifest) -> Receipt:
        self._serial += 1
        count, lane = len(manifest.layout.specs) * manifest.optional, self._lanes[self._rank > peer]
        buffer = self._pool.take(manifest.nbytes + count * self._on_host)
        flags: Any = ()
        if count and self._on_host:
            flags = buffer.numpy()[-count:]
            flags.fill(0)
        works = [(lane.recv([buffer], peer, 0), self._on_host)]
        if count and not self._on_host:
            apart = torch.empty(count, dtype=torch.uint8, device=_HOST)
            flags = apart.numpy()
            works.append((self._host.recv([apart], peer, 0), True))
        return partial(self._collect, peer, manifest, buffer, flags, works, self._serial)

    def _collect(
        self,
        peer: int,
        manifest: Manifest,
        buffer: Tensor,
        flags: Any,
        works: list[tuple[Any, bool]],
        serial: int,
        timeout: float,
    ) -> Message:
        self._patience = span(timeout)
        while works:
            self._wait(*works.pop())
        # The peer posted its receives for our earlier sends before it sent this.
        self._retire(peer, before=serial)
        arrived = buffer if self._pool.device == self._device else buffer.to(self._device)
        return buffers.unpack(arrived, manifest, flags)

    def flush(self, timeout: float) -> None:
        self._patience = span(timeout)
        for peer in self._sends:
            self._retire(peer, before=self._serial + 1)
        self._pool.end_round()

    def abort(self) -> None:
        for group in {self._host, *self._lanes}:
            sever(group)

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
