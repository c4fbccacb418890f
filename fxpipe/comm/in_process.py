"""The backend for ranks that are threads of one process. Ranks on one device pass references."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fxpipe import kernels
from fxpipe.comm.backend import Aborted, Endpoint, Message, MessageSpec, PendingReceive


class _Delivery(NamedTuple):
    message: Message
    memory: list[Tensor]  # that holds the message, and that the receiver's stream will use
    ready: torch.Event | None  # on an accelerator: the message has been written


class _Mailbox:
    """The messages that one rank has been sent, by their source and their number from there."""

    def __init__(self) -> None:
        self.deliveries: dict[tuple[int, int], _Delivery] = {}
        self.changed = threading.Condition()


# By the endpoint's name and the rank.
_mailboxes: weakref.WeakValueDictionary[tuple[str, int], _Mailbox] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class InProcess:
    """A `Backend` that puts each message into the receiver's mailbox, so a send never waits."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._rank = endpoint.rank
        self._devices = endpoint.devices
        self._copy = endpoint.copy
        with _lock:
            ranks = range(len(endpoint.devices))
            self._boxes = [_mailboxes.setdefault((endpoint.name, r), _Mailbox()) for r in ranks]
        self._sent: Counter[int] = Counter()  # messages, by peer
        self._posted: Counter[int] = Counter()  # receives, by peer
        self._aborted = False

    def send(self, peer: int, tensors: Sequence[Tensor | None], spec: MessageSpec) -> None:
        source, destination = self._devices[self._rank], self._devices[peer]
        message = list(tensors)
        memory = [tensor for tensor in message if tensor is not None]
        if memory and (self._copy or source != destination):
            buffer, layout = kernels.pack(memory)
            memory = [buffer.to(destination, non_blocking=destination.type != "cpu")]
            copies = iter(kernels.unpack(memory[0], layout))
            message = [None if tensor is None else next(copies) for tensor in message]
        ready = None
        if destination.type != "cpu":
            ready = torch.accelerator.current_stream(destination).record_event()
        self._sent[peer] += 1
        box = self._boxes[peer]
        with box.changed:
            box.deliveries[self._rank, self._sent[peer]] = _Delivery(message, memory, ready)
            box.changed.notify()

    def receive(self, peer: int, spec: MessageSpec) -> PendingReceive:
        self._posted[peer] += 1
        return partial(self._wait, (peer, self._posted[peer]))

    def _wait(self, key: tuple[int, int], timeout: float) -> Message:
        box = self._boxes[self._rank]
        with box.changed:
            if not box.changed.wait_for(lambda: self._aborted or key in box.deliveries, timeout):
                raise TimeoutError
            if self._aborted:
                raise Aborted
            message, memory, ready = box.deliveries.pop(key)
        if ready is not None:
            stream = torch.accelerator.current_stream(self._devices[self._rank])
            stream.wait_event(ready)
            for tensor in memory:
                tensor.record_stream(stream)
        return message

    def flush(self, timeout: float) -> None:
        """Does nothing, since a message has left as soon as it is sent."""

    def abort(self) -> None:
        box = self._boxes[self._rank]
        with box.changed:
            self._aborted = True
            box.changed.notify()
