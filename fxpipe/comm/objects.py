"""Sends pickled Python objects through a channel, whose messages must have known sizes.

An object's first message has a fixed size, and begins with the object's length. What does not fit
follows in a second message.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxpipe.comm.backend import MessageSpec, contiguous_spec
from fxpipe.comm.channel import Channel

_FIRST_BYTES = 1024
_LENGTH_BYTES = 8


def send_object(
    channel: Channel, peers: Sequence[int], item: Any, purpose: str = "control"
) -> None:
    """Starts sending `item` to each of the peers."""
    pickled = pickle.dumps(item)
    data = (_LENGTH_BYTES + len(pickled)).to_bytes(_LENGTH_BYTES, "little") + pickled
    parts = [data[:_FIRST_BYTES].ljust(_FIRST_BYTES, b"\0")]
    if len(data) > _FIRST_BYTES:
        parts.append(data[_FIRST_BYTES:])
    for part in parts:
        tensor = torch.frombuffer(bytearray(part), dtype=torch.uint8)
        for peer in peers:
            channel.send(peer, [tensor], _bytes_spec(len(part), purpose))


def recv_objects(
    channel: Channel, peers: Sequence[int], purpose: str = "control"
) -> Callable[[], list[Any]]:
    """Posts receives for each peer's next object, and returns the function that waits for them."""
    first_parts = {peer: channel.recv(peer, _bytes_spec(_FIRST_BYTES, purpose)) for peer in peers}

    def wait() -> list[Any]:
        data = {peer: _read(pending) for peer, pending in first_parts.items()}
        second_parts = {}
        for peer in peers:
            remaining = int.from_bytes(data[peer][:_LENGTH_BYTES], "little") - _FIRST_BYTES
            if remaining > 0:
                second_parts[peer] = channel.recv(peer, _bytes_spec(remaining, purpose))
        for peer, pending in second_parts.items():
            data[peer] += _read(pending)
        return [pickle.loads(data[peer][_LENGTH_BYTES:]) for peer in peers]

    return wait


def survives_pickling(error: Exception) -> bool:
    """Whether another process can rebuild an error."""
    try:
        return str(pickle.loads(pickle.dumps(error))) == str(error)
    except Exception:
        return False


def _bytes_spec(count: int, purpose: str) -> MessageSpec:
    return MessageSpec.of(purpose, (contiguous_spec([count], torch.uint8),))


def _read(pending: Callable[[], Any]) -> bytes:
    return pending()[0].numpy().tobytes()
