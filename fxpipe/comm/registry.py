"""The backends that `auto_pipeline(backend=...)` can name."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from fxpipe.comm.backend import Backend, Endpoint
from fxpipe.comm.c10d.point_to_point import TorchDistributed
from fxpipe.comm.in_process import InProcess

BackendFactory = Callable[[Endpoint], Backend]

BACKENDS: dict[str, BackendFactory] = {
    "in-process": InProcess,
    "processes": TorchDistributed,
    "torch.distributed": TorchDistributed,
    "gloo": partial(TorchDistributed, transport="gloo"),
    "nccl": partial(TorchDistributed, transport="nccl"),
}


def register_backend(name: str, factory: BackendFactory) -> None:
    """Adds a transport. `factory` takes an `Endpoint` and returns a `Backend`."""
    if BACKENDS.setdefault(name, factory) is not factory:
        raise ValueError(f"A backend named {name!r} exists already. Choose another name.")


def find_backend(name: str) -> BackendFactory:
    if name not in BACKENDS:
        raise ValueError(
            f"backend={name!r} is unknown. Choose from {', '.join(BACKENDS)}, or add it with "
            "fxpipe.comm.register_backend."
        )
    return BACKENDS[name]
