"""Builds the kernel for a GPU, or hands it to Triton's interpreter.

`triton.jit` would inspect every argument at every launch, which costs more than the launch. Here
each variant is compiled for a fixed signature, and its launcher is called directly.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fxpipe.kernels.kernel import copy_tiles
from fxpipe.kernels.table import THREADS, Mover

# Neither loading a kernel nor the interpreter, which patches `triton.language`, is thread-safe.
_lock = threading.Lock()

# Never evicted: dropping a kernel unloads its code, which bound launches still point to.
_loaded: dict[tuple["KernelVariant", torch.device], Any] = {}


class KernelVariant(NamedTuple):
    """All that a build of the kernel depends on. Shapes and strides are not among it."""

    capacity: int  # How many copies' addresses are arguments; 0 if they are in device memory.
    rank: int
    movers: tuple[Mover, ...]

    def constants(self) -> dict[str, Any]:
        """The kernel's compile-time arguments."""
        movers = tuple(map(_TritonMover.of, self.movers))
        return {"CAPACITY": self.capacity, "RANK": self.rank, "THREADS": THREADS, "MOVERS": movers}


def bind(variant: KernelVariant, tiles: int, stream: int, table: Tensor, copies: int) -> Callable:
    """A launch on the table's device, which must be current, that lacks only its addresses.

    The caller keeps the table alive.
    """
    constants = variant.constants().values()
    if table.is_cpu:
        return partial(_interpret, tiles, *constants, table, copies)
    kernel = _load(variant, table.device)
    handles = kernel.function, kernel.packed_metadata, None, None, None  # No profiler hooks.
    return partial(kernel.run, tiles, 1, 1, stream, *handles, *constants, table.data_ptr(), copies)


def build(variant: KernelVariant, target: Any) -> Any:
    """Compiles the kernel for a `GPUTarget`, which need not be present."""
    constants = variant.constants()
    constants["MOVERS"] = tuple(map(tl.constexpr, constants["MOVERS"]))
    addresses = ("i64",) * (2 * variant.capacity) if variant.capacity else "*i64"
    signature: dict[str, Any] = dict.fromkeys(constants, "constexpr")
    signature |= {"table": "*i64", "copies": "i32", "addresses": addresses}
    source = triton.compiler.ASTSource(copy_tiles, signature, constants)
    return triton.compile(source, target, {"num_warps": THREADS // target.warp_size})


def _load(variant: KernelVariant, device: torch.device) -> Any:
    """The kernel, compiled for `device` and loaded there. That device must be current."""
    with _lock:
        if (variant, device) not in _loaded:
            kernel = build(variant, triton.runtime.driver.active.get_current_target())
            kernel._init_handles()
            _loaded[variant, device] = kernel
        return _loaded[variant, device]


def _interpret(tiles: int, *arguments: Any) -> None:
    with _lock:
        copy_tiles[(tiles,)](*arguments)


@dataclass(frozen=True)
class _TritonMover:
    """A `Mover` in Triton's terms."""

    source: Any
    target: Any
    width: int
    repeats: int
    casts: bool
    to_bool: bool

    @classmethod
    def of(cls, mover: Mover) -> "_TritonMover":
        source, target, width = mover
        return cls(
            source=_in_memory(source),
            target=_in_memory(target),
            width=width,
            repeats=mover.repeats,
            casts=source != target,
            to_bool=target == torch.bool,
        )


def _in_memory(dtype: torch.dtype) -> Any:
    return tl.int8 if dtype == torch.bool else getattr(tl, str(dtype).removeprefix("torch."))
