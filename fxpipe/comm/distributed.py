"""Messages over torch.distributed: the device's own transport, or gloo through host memory."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fxpipe import kernels
from fxpipe.comm.backend import Endpoint, Manifest, Message, Receipt
from fxpipe.comm.groups import FOREVER, host_group, sever, span
from fxpipe.comm.pool import Pool

_WINDOW = 32  # sends that a peer may leave unread before the sender waits for it
_HOST = torch.device("cpu")


class _Transfer(NamedTuple):
    work: Any
    buffer: Tensor
    serial: int  # counts this rank's posts


class TorchDistributed:
    """A message is one buffer. If its tensors are optional, a byte for each says which exist."""

    def __init__(self, endpoint: Endpoint, transport: str | None = None) -> None:
        self._rank, self._device = endpoint.rank, endpoint.devices[endpoint.rank]
        if transport is None and endpoint.own_devices:
            transport = dist.get_default_backend_for_device(self._device)
        self._host = host_group(endpoint.store, "host", self._rank, len(endpoint.devices))
        self._lanes = [self._host] * 2  # for messages to lower ranks, and to higher ones
        self._on_host = transport in (None, "gloo")
        if not self._on_host:
            # A communicator queues both directions together, so each gets its own.
            self._lanes = [dist.new_group(backend=transport, timeout=FOREVER) for _ in range(2)]
        self._pool = Pool(_HOST if self._on_host else self._device)
        self._sends: defaultdict[int, deque[_Transfer]] = defaultdict(deque)
        self._serial, self._timeout = 0, FOREVER.total_seconds()

    def send(self, peer: int, tensors: Sequence[Tensor | None], manifest: Manifest) -> None:
        present = bytearray(tensor is not None for tensor in tensors) if manifest.optional else None
        self._serial += 1
        sends = self._sends[peer]
        payload = self._pack(tensors, manifest.layout)
        work = self._lanes[peer > self._rank].send([payload], peer, 0)
        sends.append(_Transfer(work, payload, self._serial))
        if present:  # always through the host, since reading it from a device would stall
            flags = torch.frombuffer(present, dtype=torch.uint8)
            sends.append(_Transfer(self._host.send([flags], peer, 1), flags, self._serial))
        self._retire(peer, before=sends[-_WINDOW].serial if len(sends) > _WINDOW else 0)

    def receive(self, peer: int, manifest: Manifest) -> Receipt:
        self._serial += 1
        layout = manifest.layout
        buffer = self._pool.take(layout.nbytes)
        work = self._lanes[self._rank > peer].recv([_occupied(buffer, layout)], peer, 0)
        transfers = [_Transfer(work, buffer, self._serial)]
        if manifest.optional:
            flags = torch.empty(len(layout.specs), dtype=torch.uint8, device=_HOST)
            transfers.append(_Transfer(self._host.recv([flags], peer, 1), flags, self._serial))
        return partial(self._collect, peer, layout, transfers)

    def _collect(
        self, peer: int, layout: kernels.Layout, transfers: list[_Transfer], timeout: float
    ) -> Message:
        self._timeout = timeout
        (payload, *flags), transfers[:] = transfers, ()
        for transfer in (*flags, payload):
            self._wait(transfer)
        # The peer posted its receives for our earlier sends before it sent this.
        self._retire(peer, before=payload.serial)
        tensors = kernels.unpack(payload.buffer.to(self._device), layout)
        if not flags:
            return tensors  # type: ignore[return-value]
        return [
            t if there else None for t, there in zip(tensors, flags[0][1].tolist(), strict=True)
        ]

    def flush(self, timeout: float) -> None:
        self._timeout = timeout
        for peer in self._sends:
            self._retire(peer, before=self._serial + 1)
        self._pool.end_round()

    def abort(self) -> None:
        for group in {self._host, *self._lanes}:
            sever(group)

    def _retire(self, peer: int, before: int) -> None:
        sends = self._sends[peer]
        while sends and sends[0].serial < before:
            self._wait(sends.popleft())

    def _wait(self, transfer: _Transfer) -> None:
        if transfer.buffer.is_cpu:
            transfer.work.wait(span(self._timeout))
        else:  # only the stream waits; given a timeout, the host would too
            transfer.work.wait()

    def _pack(self, tensors: Sequence[Tensor | None], layout: kernels.Layout) -> Tensor:
        """Neither gloo nor NCCL checks what it is given, so this does."""
        ready = True
        for tensor, (shape, strides, dtype) in zip(tensors, layout.specs, strict=True):
            if tensor is not None and (tensor.shape != shape or tensor.dtype != dtype):
                raise ValueError(
                    f"A tensor of {list(tensor.shape)} and {tensor.dtype} is to be sent where "
                    f"{list(shape)} and {dtype} was traced. Cut elsewhere, with split_at."
                )
            ready = ready and tensor is not None and _lies_as(tensor, strides)
        first: Any = tensors[0]
        if ready and len(tensors) == 1 and first.device == self._pool.device and first.numel():
            return first.detach().as_strided((first.numel(),), (1,)).view(torch.uint8)
        buffer = self._pool.take(layout.nbytes)
        if ready and kernels.Layout.of(tensors) == layout:  # type: ignore[arg-type]
            kernels.pack(tensors, out=buffer)  # type: ignore[arg-type]
        else:
            for place, tensor in zip(kernels.unpack(buffer, layout), tensors, strict=True):
                if tensor is not None:
                    place.copy_(tensor.detach().to_dense())
        return _occupied(buffer, layout)


def _lies_as(tensor: Tensor, strides: Sequence[int]) -> bool:
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return False
    found = tensor.stride()
    return found == strides or all(
        size == 1 or a == b for size, a, b in zip(tensor.shape, found, strides, strict=True)
    )


def _occupied(buffer: Tensor, layout: kernels.Layout) -> Tensor:
    """Without its last padding, a message of one tensor is just that tensor's bytes."""
    end = layout.offsets[-1] + layout.specs[-1].nbytes
    return buffer if end == layout.nbytes else buffer[:end]
