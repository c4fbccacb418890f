"""Sends Python objects through a port, whose messages must have sizes known in advance."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxpipe.comm.backend import MessageSpec, contiguous_spec
from fxpipe.comm.channel import Channel

_SLOT = 1024  # bytes, which begin with the length; what does not fit follows in a second message


def tell(port: Channel, peers: Sequence[int], item: Any, purpose: str = "control") -> None:
    data = pickle.dumps(item)
    data = (len(data) + 8).to_bytes(8, "little") + data
    for part in filter(None, (data[:_SLOT].ljust(_SLOT, b"\0"), data[_SLOT:])):
        tensor = torch.frombuffer(bytearray(part), dtype=torch.uint8)
        for peer in peers:
            port.send(peer, [tensor], _bytes(len(part), purpose))


def listen(
    port: Channel, peers: Sequence[int], purpose: str = "control"
) -> Callable[[], list[Any]]:
    """Posts receives for each peer's next object, and returns the function that waits for them."""
    receipts = [port.receive(peer, _bytes(_SLOT, purpose)) for peer in peers]

    def wait() -> list[Any]:
        heads = [_read(receipt) for receipt in receipts]
        lengths = (int.from_bytes(head[:8], "little") - _SLOT for head in heads)
        rests = [
            length > 0 and port.receive(peer, _bytes(length, purpose))
            for peer, length in zip(peers, lengths, strict=True)
        ]
        whole = (
            head + _read(rest) if rest else head for head, rest in zip(heads, rests, strict=True)
        )
        return [pickle.loads(data[8:]) for data in whole]

    return wait


def travels(error: Exception) -> bool:
    """Whether another process can rebuild an error."""
    try:
        return str(pickle.loads(pickle.dumps(error))) == str(error)
    except Exception:
        return False


def _bytes(count: int, purpose: str) -> MessageSpec:
    return MessageSpec.of(purpose, (contiguous_spec([count], torch.uint8),))


def _read(receipt: Callable[[], Any]) -> bytes:
    return receipt()[0].numpy().tobytes()
