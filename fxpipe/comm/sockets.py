"""Messages between the CPU processes of one host, over Unix sockets.

One through gloo wakes a helper thread at both ends, which takes longer than a small action. Here
the sender writes it and the receiver reads it. Only what does not fit in the socket is left to a
thread, so that a send never blocks.
"""

from __future__ import annotations

import ctypes
import select
import socket
import sys
import uuid
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from fxpipe.comm.backend import Backend, Endpoint, Message, MessageSpec, PendingReceive
from fxpipe.comm.c10d import buffers
from fxpipe.comm.c10d.buffer_pool import BufferPool
from fxpipe.comm.c10d.point_to_point import TorchDistributed
from fxpipe.comm.c10d.process_groups import CONNECT

_BUFFER = 2**22  # bytes that a sender can leave unread, if the system allows so many
_LONGEST = 2**21  # seconds that the system will wait at a time


def shortest_way(endpoint: Endpoint) -> Backend:
    """Sockets, if every process can reach every other through one."""
    if sys.platform != "linux" or any(device.type != "cpu" for device in endpoint.devices):
        return TorchDistributed(endpoint)
    store, rank, ranks = endpoint.store, endpoint.rank, range(len(endpoint.devices))

    def gather(topic: str, note: bytes) -> list[bytes]:
        keys = [f"{topic}/{peer}" for peer in ranks]
        store.set(keys[rank], note)
        store.wait(keys, CONNECT)
        return store.multi_get(keys)

    lines: dict[int, socket.socket] = {}
    with socket.socket(socket.AF_UNIX) as door:
        address, password = f"\0fxpipe-{uuid.uuid4()}".encode(), uuid.uuid4().bytes
        with suppress(OSError):  # a sandbox may refuse
            door.bind(address)
            door.listen(socket.SOMAXCONN)
        addresses, passwords = gather("address", address), gather("password", password)
        reached = False
        with suppress(OSError):
            for peer in ranks[:rank]:
                lines[peer] = socket.socket(socket.AF_UNIX)
                lines[peer].connect(addresses[peer])
                lines[peer].sendall(password)
            reached = True
        if all(note == b"True" for note in gather("reached", str(reached).encode())):
            return Sockets(lines | _admit(door, {passwords[p]: p for p in ranks[rank + 1 :]}))
    for line in lines.values():
        line.close()
    return TorchDistributed(endpoint)


def _admit(door: socket.socket, expected: dict[bytes, int]) -> dict[int, socket.socket]:
    """The ranks wait at the door, and have said their passwords. Anyone else is turned away."""
    lines = {}
    while expected:
        line, password = door.accept()[0], b""
        line.setblocking(False)
        with suppress(OSError):
            password = line.recv(max(map(len, expected)))
        if password in expected:
            lines[expected.pop(password)] = line
        else:
            line.close()
    return lines


class Sockets:
    """Where tensors are optional, a byte for each comes first, and says whether it is missing."""

    def __init__(self, lines: dict[int, socket.socket]) -> None:
        self._lines = {peer: _Line(line) for peer, line in lines.items()}
        self._pool = BufferPool(torch.device("cpu"))
        self._posted = {peer: deque[tuple[MessageSpec, list[Message]]]() for peer in lines}

    def send(self, peer: int, tensors: Sequence[Tensor | None], manifest: MessageSpec) -> None:
        missing = bytes(tensor is None for tensor in tensors) if manifest.optional else b""
        self._lines[peer].write(missing, buffers.pack(tensors, manifest, self._pool))

    def receive(self, peer: int, manifest: MessageSpec) -> PendingReceive:
        tray: list[Message] = []
        self._posted[peer].append((manifest, tray))
        return partial(self._collect, peer, tray)

    def _collect(self, peer: int, awaited: list[Message], timeout: float) -> Message:
        while not awaited:
            manifest, tray = self._posted[peer].popleft()
            missing = bytearray(len(manifest.layout.specs) * manifest.optional)
            buffer = self._pool.take(manifest.nbytes)
            self._lines[peer].read([memoryview(missing), _memory(buffer)], timeout)
            tray.append(buffers.unpack(buffer, manifest, missing))
        return awaited.pop()

    def flush(self, timeout: float) -> None:
        for line in self._lines.values():
            line.drain(timeout)
        self._pool.end_round()

    def abort(self) -> None:
        for line in self._lines.values():
            line.cut()


class _Line:
    def __init__(self, line: socket.socket) -> None:
        self._socket, self._readable = line, select.poll()
        line.setblocking(True)
        line.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self._readable.register(line, select.POLLIN)
        self._writer = ThreadPoolExecutor(1, "fxpipe-send")
        self._backlog: deque[Future[None]] = deque()

    def write(self, header: bytes, payload: Tensor) -> None:
        parts = [memoryview(header), _memory(payload)]
        while self._backlog and self._backlog[0].done():
            self._backlog.popleft().result()
        if not self._backlog:
            with suppress(BlockingIOError):
                parts = _after(self._socket.sendmsg(parts, (), socket.MSG_DONTWAIT), parts)
        if parts:
            self._backlog.append(self._writer.submit(self._write_rest, parts, payload))

    def _write_rest(self, parts: list[memoryview], owner: Tensor) -> None:
        for part in parts:
            self._socket.sendall(part)

    def read(self, parts: list[memoryview], timeout: float) -> None:
        parts = _after(0, parts)
        while parts:
            if not self._readable.poll(1000 * min(timeout, _LONGEST)):
                raise TimeoutError
            if not (count := self._socket.recvmsg_into(parts)[0]):
                raise ConnectionResetError("the connection has closed")
            parts = _after(count, parts)

    def drain(self, timeout: float) -> None:
        while self._backlog:
            self._backlog.popleft().result(min(timeout, _LONGEST))

    def cut(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._socket.close()


def _after(count: int, parts: list[memoryview]) -> list[memoryview]:
    """What is left of the parts after so many bytes."""
    for index, part in enumerate(parts):
        if count < len(part):
            return [part[count:], *parts[index + 1 :]]
        count -= len(part)
    return []


def _memory(tensor: Tensor) -> memoryview:
    """Of a contiguous tensor, which must outlive it."""
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())).cast("B")
