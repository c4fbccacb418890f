"""Sends weights, results and gradients between a pipeline's processes, outside the schedule."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fxpipe.comm.backend import MessageSpec, contiguous_spec
from fxpipe.comm.group import Group
from fxpipe.kernels.signature import StridedSpec

_OWN_MESSAGE_BYTES = 2**18  # from which a tensor travels by itself, which saves packing it


class Transfer(NamedTuple):
    """A tensor that some ranks need from another. Every rank lists the same transfers."""

    key: Hashable
    source: int
    destinations: Sequence[int]
    spec: StridedSpec | None  # None: only the source knows the shape
    tensor: Tensor | None = None  # on the source


def exchange(
    group: Group,
    purpose: str,
    transfers: Iterable[Transfer],
    optional: bool = False,
    wait: bool = True,
) -> dict[Any, Any]:
    """Carries out the transfers, and returns the tensors that this rank receives, by key.

    All ranks of the group call it together. With `optional`, a tensor may be None. Without `wait`,
    this rank's own tensors may still be leaving when it returns.
    """
    transfers = _with_specs(group, purpose, list(transfers))
    messages: dict[tuple[int, int, Hashable], list[Transfer]] = {}
    for transfer in transfers:
        assert transfer.spec
        own_message = transfer.key if transfer.spec.nbytes >= _OWN_MESSAGE_BYTES else None
        for destination in transfer.destinations:
            if destination != transfer.source and group.rank in (destination, transfer.source):
                messages.setdefault((transfer.source, destination, own_message), []).append(
                    transfer
                )
    receives = []
    for (source, destination, _), contents in messages.items():
        spec = MessageSpec.of(purpose, tuple(transfer.spec for transfer in contents), optional)
        if source == group.rank:
            group.send(destination, [transfer.tensor for transfer in contents], spec)
        else:
            receives.append((contents, group.recv(source, spec)))
    arrived: dict[Any, Any] = {}
    for contents, receive in receives:
        arrived.update(zip((transfer.key for transfer in contents), receive(), strict=True))
    if transfers and wait:
        group.flush()
    return arrived


def _with_specs(group: Group, purpose: str, transfers: list[Transfer]) -> list[Transfer]:
    """Gets the missing specs from their sources, and drops the transfers that have no tensor."""
    if all(transfer.spec for transfer in transfers):
        return transfers
    ours = {
        index: contiguous_spec(transfer.tensor.shape, transfer.tensor.dtype)
        for index, transfer in enumerate(transfers)
        if transfer.spec is None and transfer.source == group.rank and transfer.tensor is not None
    }
    specs_by_rank = group.all_gather_object(f"shares {purpose}", ours)
    complete = []
    for index, transfer in enumerate(transfers):
        if spec := transfer.spec or specs_by_rank[transfer.source].get(index):
            complete.append(transfer._replace(spec=spec))
    return complete
