"""Sends tensors between a pipeline's processes, outside a schedule."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from fxpipe.comm import MessageSpec
from fxpipe.comm.channel import Channel
from fxpipe.runtime.params.transfers import Transfer

_ALONE = 2**18  # bytes from which a parcel travels by itself, which saves packing it


def exchange(
    port: Channel,
    rank: int,
    peers: Sequence[int],
    purpose: str,
    parcels: Iterable[Transfer],
    optional: bool,
) -> dict[Any, Any]:
    """Returns the tensors for `rank`, by key. Each parcel has a spec.

    `peers` has the backend's number for each of the pipeline's ranks.
    """
    messages: dict[Any, list[Transfer]] = {}
    for parcel in parcels:
        assert parcel.spec
        alone = parcel.key if parcel.spec.nbytes >= _ALONE else None
        for destination in parcel.destinations:
            if destination != parcel.source and rank in (destination, parcel.source):
                messages.setdefault((parcel.source, destination, alone), []).append(parcel)
    receipts = []
    for (source, destination, _), contents in messages.items():
        manifest = MessageSpec.of(purpose, tuple(parcel.spec for parcel in contents), optional)
        if source == rank:
            port.send(peers[destination], [parcel.tensor for parcel in contents], manifest)
        else:
            receipts.append((contents, port.receive(peers[source], manifest)))
    arrived: dict[Any, Any] = {}
    for contents, receipt in receipts:
        arrived.update(zip((parcel.key for parcel in contents), receipt(), strict=True))
    return arrived
