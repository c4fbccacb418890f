"""Makes torch's process groups, and aborts them.

Our own groups stay outside torch's registry. Only their members take part in making one, so a pair
of ranks can connect when it first needs to, and a group can be released on each rank by itself.
"""

from __future__ import annotations

import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist

from fxpipe._torch import compat, patches
from fxpipe.comm.c10d import nccl

# A process group's backend, such as `ProcessGroupGloo`. Torch's stubs lack most of its methods.
TorchGroup = Any

FOREVER = timedelta(days=365)
# For gloo to connect, after every rank has been seen. Each later wait has its own limit.
_CONNECT_TIMEOUT = timedelta(seconds=120)
_MESH_TIMEOUT = timedelta(minutes=10)
_ABORT_SECONDS = 10.0  # after which a rank stops waiting for its aborts, and reports the failure
_UNUSED_TAG = 1 << 20


def start_default_group(device: torch.device) -> None:
    """Initialises torch.distributed, for the CPU and for `device`."""
    backends = "cpu:gloo"
    options = {}
    if device.type != "cpu":
        transport = dist.get_default_backend_for_device(device)
        backends += f",{device.type}:{transport}"
        options = nccl.default_group_options(device) if transport == "nccl" else {}
    with _explaining_gloo():
        dist.init_process_group(backends, **options)


def end_default_group() -> None:
    """Destroys the default group at exit, or after an error aborts it.

    Destroying a communicator waits for its other ranks, which after an error may never come.
    """
    if not dist.is_initialized():
        return
    if hasattr(sys, "last_value"):  # Python is exiting on an uncaught exception
        compat.abort_registered_groups()
    else:
        dist.destroy_process_group()


def host_group(store: dist.Store, name: str, rank: int, size: int) -> TorchGroup:
    """A gloo group. It is connected when this returns."""
    # Gloo's thread spins on a lock that the sender holds, so it must not displace the sender.
    with patches.batch_scheduled_threads(), _explaining_gloo():
        return dist.ProcessGroupGloo(dist.PrefixStore(name, store), rank, size, _CONNECT_TIMEOUT)  # type: ignore[attr-defined]


def device_group(
    transport: str,
    device: torch.device,
    store: dist.Store,
    name: str,
    rank: int,
    size: int,
    *,
    point_to_point: bool = False,
) -> TorchGroup:
    """A group on an accelerator's own transport. Its first operation connects it."""
    store = dist.PrefixStore(name, store)
    if transport != "nccl":
        return compat.make_backend(transport, store, name, rank, size, FOREVER)
    return nccl.group(device, store, rank, size, nccl.options(FOREVER, point_to_point))


def device_mesh(transport: str, device_type: str, grid: list[Any], names: tuple[str, ...]) -> Any:
    """A `DeviceMesh`, whose groups torch makes and watches. Every rank of the job takes part."""
    from torch.distributed.device_mesh import DeviceMesh

    backends = tuple(
        (transport, nccl.options(_MESH_TIMEOUT) if transport == "nccl" else None) for _ in names
    )
    return DeviceMesh(device_type, grid, mesh_dim_names=names, backend_override=backends)


def release_cached_memory(device: torch.device) -> None:
    """Makes room for a communicator, which cannot use what torch's allocator has cached."""
    if empty_cache := getattr(torch.get_device_module(device), "empty_cache", None):
        empty_cache()


def is_gloo(group: TorchGroup) -> bool:
    return group.name() == "gloo"


def abort(group: TorchGroup) -> None:
    """Makes the group's waits end, here and (for gloo) on its other ranks."""
    if not is_gloo(group):
        group.abort()
        return
    # Gloo's `abort` releases nothing, but one receive that times out closes every connection.
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):  # also raised at once if that peer has gone
            group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(as_timedelta(0))


def abort_concurrently(aborts: Iterable[Callable[[], None]], device: torch.device) -> None:
    """Calls these functions, each in a thread of its own.

    An abort waits for its communicator's stream, where a send may be queued behind a receive on
    another communicator. One after the other, the first abort could wait for ever.
    """

    def run(action: Callable[[], None]) -> None:
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        with suppress(RuntimeError):  # it has failed already
            action()

    threads = [
        threading.Thread(target=run, args=(action,), name="fxpipe-abort", daemon=True)
        for action in aborts
    ]
    for thread in threads:
        thread.start()
    deadline = time.monotonic() + _ABORT_SECONDS
    for thread in threads:
        thread.join(max(deadline - time.monotonic(), 0))


@lru_cache(16)
def as_timedelta(seconds: float) -> timedelta:
    """A timeout that torch accepts. To torch, zero would mean none."""
    return timedelta(seconds=min(max(seconds, 0.001), FOREVER.total_seconds()))


@contextmanager
def _explaining_gloo() -> Iterator[None]:
    """Adds the usual cause to an error in connecting: a job on NCCL alone never meets it."""
    try:
        yield
    except (dist.DistStoreError, dist.DistNetworkError):
        raise  # the rendezvous, which comes before gloo
    except RuntimeError as error:
        if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
            listens = f"on GLOO_SOCKET_IFNAME={interface}"
        else:
            listens = (
                f"on the address that its host's name ({socket.gethostname()}) resolves to, which "
                "is often a loopback address such as 127.0.1.1"
            )
        error.add_note(
            f"fxpipe's control messages go over gloo, also between GPUs. Gloo listens {listens}. "
            "On every host, set GLOO_SOCKET_IFNAME to an interface that the other hosts can reach."
        )
        raise
