"""The backend over torch.distributed: the device's own transport, or gloo through host memory."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.comm.backend import Aborted, Endpoint, Message, MessageSpec, PendingReceive
from fxpipe.comm.c10d import buffers, process_groups
from fxpipe.comm.c10d.buffer_pool import BufferPool, allocate
from fxpipe.comm.c10d.process_groups import TorchGroup, as_timedelta

_WINDOW = 32  # sends that a peer may leave unread before the sender waits for it
_HOST = torch.device("cpu")
_HANDSHAKE_TAG = 1


class _Operation(NamedTuple):
    """A posted send or receive."""

    work: dist.Work
    buffer: Tensor
    serial: int  # counts the messages that this rank has posted, in both directions


class TorchDistributed:
    """A `Backend` that sends each message as one buffer.

    Where tensors are optional, a byte for each says which are missing. Reading those bytes from an
    accelerator would stall it, so there they travel apart, through the host. Gloo takes a message
    that is shorter than its receive, so there they follow the tensors, and are left out if nothing
    is missing.

    A communicator queues all of its operations on one stream. So on an accelerator each pair of
    ranks gets one for each direction, and no send waits behind a receive that was posted ahead.

    A send holds its buffer until it has been waited for. If the ranks post in one agreed order, as
    `Backend` assumes, it is safe to wait early. Without `ordered` only `flush` waits, so two ranks
    may both send any number of messages before either receives.
    """

    def __init__(
        self, endpoint: Endpoint, transport: str | None = None, *, ordered: bool = True
    ) -> None:
        self._rank = endpoint.rank
        self._device = endpoint.devices[endpoint.rank]
        self._store = endpoint.store
        self._ordered = ordered
        if transport is None and endpoint.own_devices:
            transport = dist.get_default_backend_for_device(self._device)
        self._transport = transport or "gloo"
        self._on_host = self._transport == "gloo"
        size = len(endpoint.devices)
        self._host_group = process_groups.host_group(self._store, "host", self._rank, size)
        self._links: dict[tuple[int, int], TorchGroup] = {}  # by source and destination
        self._pool = BufferPool(_HOST if self._on_host else self._device)
        self._sends: defaultdict[int, deque[_Operation]] = defaultdict(deque)  # by peer
        self._serial = 0
        self._timeout = process_groups.FOREVER  # the latest that a caller has given
        self._aborted = False

    def send(self, peer: int, tensors: Sequence[Tensor | None], spec: MessageSpec) -> None:
        self._serial += 1
        sends = self._sends[peer]
        missing = [tensor is None for tensor in tensors]
        if self._on_host:
            payload = buffers.pack(tensors, spec, self._pool, missing if any(missing) else ())
            sends.append(self._post_send(self._host_group, payload, peer))
        else:
            payload = buffers.pack(tensors, spec, self._pool)
            sends.append(self._post_send(self._link(self._rank, peer), payload, 1))
            if spec.optional:
                flags = torch.tensor(missing, dtype=torch.uint8, device=_HOST)
                sends.append(self._post_send(self._host_group, flags, peer))
        if self._ordered and len(sends) > _WINDOW:
            self._finish_sends(peer, before=sends[-_WINDOW].serial)

    def receive(self, peer: int, spec: MessageSpec) -> PendingReceive:
        self._serial += 1
        flag_count = len(spec.layout.specs) if spec.optional else 0
        missing = None  # a view of the flags, which are filled in as they arrive
        if self._on_host:
            buffer = self._pool.take(spec.nbytes + flag_count)
            if flag_count:
                missing = buffer.numpy()[-flag_count:]
                missing.fill(0)
            receives = [self._post_receive(self._host_group, buffer, peer)]
        else:
            buffer = self._pool.take(spec.nbytes)
            receives = [self._post_receive(self._link(peer, self._rank), buffer, 0)]
            if flag_count:
                flags = torch.empty(flag_count, dtype=torch.uint8, device=_HOST)
                missing = flags.numpy()
                receives.append(self._post_receive(self._host_group, flags, peer))
        return partial(self._finish_receive, peer, spec, receives, missing)

    def _post_send(self, group: TorchGroup, buffer: Tensor, group_rank: int) -> _Operation:
        return _Operation(group.send([buffer], group_rank, 0), buffer, self._serial)

    def _post_receive(self, group: TorchGroup, buffer: Tensor, group_rank: int) -> _Operation:
        return _Operation(group.recv([buffer], group_rank, 0), buffer, self._serial)

    def _finish_receive(
        self,
        peer: int,
        spec: MessageSpec,
        receives: list[_Operation],
        missing: np.ndarray | None,
        timeout: float,
    ) -> Message:
        """Waits for a message's buffer and its flags, and unpacks it on this rank's device."""
        self._timeout = as_timedelta(timeout)
        _, buffer, serial = receives[0]
        while receives:
            self._wait(receives.pop())
        if self._ordered:  # The peer posted its receives for our earlier sends before it sent this.
            self._finish_sends(peer, before=serial)
        if self._pool.device != self._device:
            buffer = allocate(len(buffer), self._device)[: len(buffer)].copy_(buffer)
        return buffers.unpack(buffer, spec, () if missing is None else missing)

    def flush(self, timeout: float) -> None:
        self._timeout = as_timedelta(timeout)
        for peer in self._sends:
            self._finish_sends(peer, before=self._serial + 1)
        self._pool.end_round()

    def abort(self) -> None:
        self._aborted = True
        links, self._links = list(self._links.values()), {}
        process_groups.abort(self._host_group)
        process_groups.abort_concurrently((link.abort for link in links), self._device)

    def connect(self, source: int, destination: int, timeout: float) -> None:
        """Makes a communicator now, and not at its first message. Both ranks call it together."""
        self._timeout = as_timedelta(timeout)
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

    def _link(self, source: int, destination: int) -> TorchGroup:
        """The group in which `source` is rank 0 and `destination` is rank 1, made if need be."""
        if self._aborted:
            raise Aborted
        if (link := self._links.get((source, destination))) is not None:
            return link
        is_source = source == self._rank
        self._handshake(destination if is_source else source)
        process_groups.release_cached_memory(self._device)
        link = process_groups.device_group(
            self._transport,
            self._device,
            self._store,
            f"link/{source}/{destination}",
            rank=0 if is_source else 1,
            size=2,
            point_to_point=True,
        )
        self._links[source, destination] = link
        byte = torch.zeros(1, dtype=torch.uint8, device=self._device)
        first_message = link.send([byte], 1, 0) if is_source else link.recv([byte], 0, 0)
        first_message.wait()
        return link

    def _handshake(self, peer: int) -> None:
        """Checks that the peer is here, since nothing ends a wait for a communicator to form."""
        ours, theirs = (torch.zeros(1, device=_HOST) for _ in range(2))
        sent = self._host_group.send([ours], peer, _HANDSHAKE_TAG)
        self._host_group.recv([theirs], peer, _HANDSHAKE_TAG).wait(self._timeout)
        sent.wait(self._timeout)

    def _finish_sends(self, peer: int, before: int) -> None:
        """Waits for the sends to `peer` with a lower serial number, and drops their buffers."""
        sends = self._sends[peer]
        while sends and sends[0].serial < before:
            self._wait(sends.popleft())

    def _wait(self, operation: _Operation) -> None:
        if operation.buffer.is_cpu:
            operation.work.wait(self._timeout)
        else:  # only the stream waits; given a timeout, the host would too
            operation.work.wait()
