"""Starts the kernel, with as little work for the host as possible.

What changes from call to call, the tensors' addresses, travels in the kernel's arguments. The rest
is in a table that is uploaded once for each stream. A table is thus written, read and freed in the
order of one stream, and needs no event, lock or wait.
"""

import importlib.util
import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import starmap
from operator import itemgetter

import torch
from torch import Tensor

from fxpipe._torch.compat import current_gpu, current_raw_stream, empty_on_gpu
from fxpipe.kernels.signature import CACHE_SIZE, StridedSpec
from fxpipe.kernels.table import VECTOR_BYTES, StridedCopy, build_table

# Read as Triton reads it. Interpreted, the kernel runs on CPU tensors, and only on those.
INTERPRETED = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")

# The kernel is built to take the addresses of this many copies. More go through device memory.
CAPACITIES = (8, 32, 128)

_launches = 0


def launch_count() -> int:
    """How many times this process has launched the Triton kernel."""
    return _launches


@cache
def has_kernel(device: torch.device) -> bool:
    """Whether the Triton kernel can run on a device."""
    if device.type != ("cpu" if INTERPRETED else "cuda") or not importlib.util.find_spec("triton"):
        return False
    if INTERPRETED:
        return True
    if torch.cuda.get_device_capability(device) < (8, 0):  # Triton's floor; AMD reports more.
        return False
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # Builds Triton's C helpers.
    except Exception as error:  # Most often there is no C compiler, or no Python.h.
        warnings.warn(f"Triton cannot start, so torch does the copying: {error}", stacklevel=1)
        return False
    return True


@dataclass(frozen=True, eq=False)
class KernelLaunch:
    """Copies on one device. Their slots number the inputs first and the outputs after them."""

    device: torch.device
    outputs: tuple[StridedSpec, ...]
    copies: tuple[StridedCopy, ...]

    def __call__(self, inputs: Sequence[Tensor], out: list[Tensor] | None = None) -> list[Tensor]:
        """Runs the copies, into `out` or into new tensors, on the current stream."""
        global _launches
        index = self.device.index
        if INTERPRETED:
            empty, stream = _empty_on_cpu, 0
        elif index == current_gpu():
            empty, stream = empty_on_gpu, current_raw_stream(index)
        else:
            with torch.cuda.device(index):
                return self(inputs, out)

        out = out or list(starmap(empty, self.outputs))
        addresses = tuple(map(Tensor.data_ptr, (*inputs, *out)))
        if math.gcd(VECTOR_BYTES, *addresses) == VECTOR_BYTES:
            skews = bytes(len(addresses))
        else:
            skews = bytes([address % VECTOR_BYTES for address in addresses])
        run, arrange, _ = _prepare(self, stream, skews)
        run(arrange(addresses))
        _launches += 1
        return out


@lru_cache(CACHE_SIZE)
def _prepare(launch: KernelLaunch, stream: int, skews: bytes) -> tuple[Callable, Callable, Tensor]:
    """The bound kernel, what turns the slots' addresses into its last argument, and its table."""
    from fxpipe.kernels.compiler import KernelVariant, bind  # Imports Triton.

    device = launch.device
    table = build_table(launch.copies, skews)
    capacity = next((capacity for capacity in CAPACITIES if capacity >= table.copies), 0)
    rows = _upload(table.values, device)
    run = bind(
        KernelVariant(capacity, table.rank, table.movers), table.tiles, stream, rows, table.copies
    )

    slots = [region.slot for copy in launch.copies for region in copy]
    if capacity:
        unused = [0] * (2 * (capacity - table.copies))
        return run, itemgetter(*slots, *unused), rows
    pairs = itemgetter(*slots)
    return run, lambda addresses: _upload(pairs(addresses), device), rows


def _upload(values: Sequence[int], device: torch.device) -> Tensor:
    # Pinned, so that the host does not wait; torch keeps that memory until the copy has run.
    host = torch.tensor(values, dtype=torch.int64, device="cpu", pin_memory=not INTERPRETED)
    return host.to(device, non_blocking=True)


def _empty_on_cpu(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
