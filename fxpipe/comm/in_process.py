"""Mailboxes for the threads of one process. Ranks on one device pass references."""

from __future__ import annotations

import threading
import weakref
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpipe import kernels
from fxpipe.comm.backend import Aborted, Endpoint, Message, MessageSpec, PendingReceive


class _Mailbox:
    def __init__(self) -> None:
        self.letters: dict[tuple[int, int], tuple[Message, list[Tensor], Any]] = {}
        self.changed = threading.Condition()


_mailboxes: weakref.WeakValueDictionary[tuple[str, int], _Mailbox] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class InProcess:
    def __init__(self, endpoint: Endpoint) -> None:
        self._rank, self._devices, self._copy = endpoint.rank, endpoint.devices, endpoint.copy
        with _lock:
            ranks = range(len(endpoint.devices))
            self._boxes = [_mailboxes.setdefault((endpoint.name, r), _Mailbox()) for r in ranks]
        self._sent: Counter[int] = Counter()
        self._posted: Counter[int] = Counter()
        self._aborted = False

    def send(self, peer: int, tensors: Sequence[Tensor | None], manifest: MessageSpec) -> None:
        source, destination = self._devices[self._rank], self._devices[peer]
        message = list(tensors)
        memory = present = [tensor for tensor in message if tensor is not None]
        if present and (self._copy or source != destination):
            buffer, layout = kernels.pack(present)
            memory = [buffer.to(destination, non_blocking=destination.type != "cpu")]
            arrived = iter(kernels.unpack(memory[0], layout))
            message = [None if tensor is None else next(arrived) for tensor in message]
        ready = None
        if destination.type != "cpu":
            ready = torch.accelerator.current_stream(destination).record_event()
        self._sent[peer] += 1
        box = self._boxes[peer]
        with box.changed:
            box.letters[self._rank, self._sent[peer]] = message, memory, ready
            box.changed.notify()

    def receive(self, peer: int, manifest: MessageSpec) -> PendingReceive:
        self._posted[peer] += 1
        return partial(self._wait, (peer, self._posted[peer]))

    def _wait(self, key: tuple[int, int], timeout: float) -> Message:
        box = self._boxes[self._rank]
        with box.changed:
            if not box.changed.wait_for(lambda: self._aborted or key in box.letters, timeout):
                raise TimeoutError
            if self._aborted:
                raise Aborted
            message, memory, ready = box.letters.pop(key)
        if ready is not None:
            stream = torch.accelerator.current_stream(self._devices[self._rank])
            stream.wait_event(ready)
            for tensor in memory:
                tensor.record_stream(stream)
        return message

    def flush(self, timeout: float) -> None:
        """A message has left as soon as it is sent."""

    def abort(self) -> None:
        box = self._boxes[self._rank]
        with box.changed:
            self._aborted = True
            box.changed.notify()
