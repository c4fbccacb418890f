"""Makes torch's process groups, and breaks them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

FOREVER = timedelta(days=365)
CONNECT = timedelta(seconds=120)  # every rank has been seen by then; each wait has its own limit
_UNUSED_TAG = 1 << 20
# Read when a group is made. On losing a peer, torch would wait a minute and then end the process.
_NCCL = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}


def host_group(store: Any, name: str, rank: int, size: int) -> Any:
    """A gloo group that torch's registry does not know, so only its members take part."""
    with _polite_threads():
        return dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, size, CONNECT)  # type: ignore[attr-defined]


def device_group(transport: str, teams: Sequence[Sequence[int]]) -> Any:
    """This rank's team's group, on an accelerator's own transport. Every rank takes part."""
    warnings.filterwarnings("ignore", "An unbatched P2P op")  # a communicator per pair is intended
    outer = {name: os.environ.get(name) for name in _NCCL}
    os.environ.update(_NCCL)
    try:
        return dist.new_subgroups_by_enumeration(list(map(list, teams)), FOREVER, transport)[0]
    finally:
        for name, setting in outer.items():
            os.environ.pop(name) if setting is None else os.environ.update({name: setting})


@contextmanager
def _polite_threads() -> Iterator[None]:
    """Threads started in here do not push others off a core when they wake.

    Gloo's thread spins on a lock that the sender holds, so displacing the sender is costly.
    """
    usual = hasattr(os, "SCHED_BATCH") and os.sched_getscheduler(0) == os.SCHED_OTHER
    with ExitStack() as stack:
        with suppress(OSError):  # a sandbox may refuse
            if usual:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@lru_cache(16)
def span(seconds: float) -> timedelta:
    return timedelta(seconds=min(max(seconds, 0.001), FOREVER.total_seconds()))


def sever(group: Any) -> None:
    """Makes the group's waits raise, here and on its other ranks."""
    if group.size() < 2:
        return
    if group.name() != "gloo":
        group.abort()
        return
    # Gloo's `abort` releases nothing, but one receive that times out closes every connection.
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):  # also raised at once if that peer has gone
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(span(0))
