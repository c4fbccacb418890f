"""A short way for tokens between the CPU processes of one host.

Each token waits for every message, and one through gloo wakes a helper thread at both ends. Here
the receiver itself sleeps on a Unix socket. That suits only ranks that take turns: a large send
blocks until it is read, and receipts must be awaited in the order of their messages.
"""

from __future__ import annotations

import ctypes
import socket
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpipe.comm import Backend, Endpoint, Manifest, Message, Receipt, TorchDistributed
from fxpipe.comm.groups import span
from fxpipe.comm.world import PATIENCE

_BUFFER = 2**22  # bytes that a sender can leave unread, if the system allows so many


def shortest_way(endpoint: Endpoint) -> Backend:
    """Sockets, if every process can reach every other through one."""
    store, rank, ranks = endpoint.store, endpoint.rank, range(len(endpoint.devices))

    def gather(topic: str, note: bytes) -> list[bytes]:
        keys = [f"{topic}/{peer}" for peer in ranks]
        store.set(keys[rank], note)
        store.wait(keys, span(PATIENCE))
        return store.multi_get(keys)

    lines: dict[int, socket.socket] = {}
    with socket.socket(socket.AF_UNIX) as door:
        address, password = f"\0fxpipe-{uuid.uuid4()}".encode(), uuid.uuid4().bytes
        with suppress(OSError):  # only Linux has addresses that are not files
            door.bind(address)
            door.listen(len(ranks))
        addresses, passwords = gather("address", address), gather("password", password)
        reached = False
        with suppress(OSError):
            for peer in ranks[:rank]:
                lines[peer] = socket.socket(socket.AF_UNIX)
                lines[peer].connect(addresses[peer])
                lines[peer].sendall(password)
            reached = True
        if all(note == b"True" for note in gather("reached", str(reached).encode())):
            for _ in ranks[rank + 1 :]:
                line, _ = door.accept()
                lines[passwords.index(line.recv(len(password), socket.MSG_DONTWAIT))] = line
            return Sockets(lines)
    for line in lines.values():
        line.close()
    return TorchDistributed(endpoint)


class Sockets:
    def __init__(self, lines: dict[int, socket.socket]) -> None:
        self._lines = lines
        for line in lines.values():
            line.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
            line.settimeout(PATIENCE)

    def send(self, peer: int, tensors: Sequence[Any], manifest: Manifest) -> None:
        for tensor in tensors:
            dense = tensor.resolve_conj().contiguous()
            self._lines[peer].sendall(_memory(dense))

    def receive(self, peer: int, manifest: Manifest) -> Receipt:
        return partial(self._read, self._lines[peer], manifest)

    def _read(self, line: socket.socket, manifest: Manifest, timeout: float) -> Message:
        line.settimeout(span(timeout).total_seconds())
        message: Message = []
        for shape, _, dtype in manifest.layout.specs:
            message.append(tensor := torch.empty(shape, dtype=dtype, device="cpu"))
            rest = _memory(tensor)
            while rest:
                if not (count := line.recv_into(rest)):
                    raise ConnectionResetError("the connection has closed")
                rest = rest[count:]
        return message

    def flush(self, timeout: float) -> None:
        """A message has left as soon as it is sent."""

    def abort(self) -> None:
        for line in self._lines.values():
            with suppress(OSError):
                line.shutdown(socket.SHUT_RDWR)


def _memory(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor, which must outlive it."""
    return memoryview((ctypes.c_byte * tensor.nbytes).from_address(tensor.data_ptr()))
