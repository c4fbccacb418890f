"""Loopback connections between the members of one communicator."""

import json
import socket
import struct
import time
from contextlib import suppress

_POLL = 0.005  # seconds
_LENGTHS = struct.Struct("!QQ")


class Links:
    def __init__(self, rank):
        self._rank, self._sockets = rank, {}

    def connect(self, store, members, check):
        """Blocks until every member has come. `check` is called meanwhile, and may raise."""
        for peer in members:
            if peer < self._rank:
                self._sockets[peer] = _call(store, f"{peer}-{self._rank}", check)
            elif peer > self._rank:
                self._sockets[peer] = _answer(store, f"{self._rank}-{peer}", check)
        for link in self._sockets.values():
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def exchange(self, header, payload):
        """Every member's header and bytes, by rank. Raises OSError if one has gone."""
        messages = {self._rank: (header, payload)}
        for peer, link in self._sockets.items():  # in rank order on all, so no cycle can form
            if self._rank < peer:
                _write(link, header, payload)
            messages[peer] = _read(link)
            if self._rank > peer:
                _write(link, header, payload)
        return dict(sorted(messages.items()))

    def cut(self):
        """Ends any `exchange`, here and on the peers."""
        for link in list(self._sockets.values()):
            with suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def close(self):
        for link in self._sockets.values():
            link.close()


def _answer(store, key, check):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(_POLL)
        store.set(key, str(server.getsockname()[1]))
        while True:
            with suppress(TimeoutError):
                return server.accept()[0]
            check()


def _call(store, key, check):
    while True:
        if store.check([key]):  # `get` would block, and with it the store's other users
            with suppress(ConnectionError):
                return socket.create_connection(("127.0.0.1", int(store.get(key))))
            store.delete_key(key)  # the peer has gone, and the port may become someone else's
        check()
        time.sleep(_POLL)


def _write(link, header, payload):
    text = json.dumps(header).encode()
    link.sendall(_LENGTHS.pack(len(text), len(payload)) + text + payload)


def _read(link):
    header_size, payload_size = _LENGTHS.unpack(_read_exactly(link, _LENGTHS.size))
    return json.loads(_read_exactly(link, header_size)), _read_exactly(link, payload_size)


def _read_exactly(link, size):
    data = bytearray(size)
    rest = memoryview(data)
    while rest:
        count = link.recv_into(rest)
        if not count:
            raise ConnectionError("the peer has gone")
        rest = rest[count:]
    return data
