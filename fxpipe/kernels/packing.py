"""Lays tensors out in one buffer, so that all that crosses a cut is one message."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

import torch
from torch import Tensor

from fxpipe.kernels.jobs import CopyJob, fuse, pays_off, suits_kernel
from fxpipe.kernels.launch import KernelLaunch
from fxpipe.kernels.signature import CACHE_SIZE, CopySignature, Ints, StridedSpec, signature_of
from fxpipe.kernels.table import VECTOR_BYTES, MemoryRegion, StridedCopy

ALIGNMENT = 128  # A GPU's cache line, so that an unpacked tensor is as fast to read as a new one.


@dataclass(frozen=True)
class Layout:
    """Where each tensor lies in a packed buffer. It says nothing of devices."""

    specs: tuple[StridedSpec, ...]  # Each tensor's shape, dense strides and dtype.
    offsets: Ints  # In bytes, each a multiple of ALIGNMENT.
    nbytes: int

    @staticmethod
    def of(tensors: Sequence[Tensor]) -> "Layout":
        """The layout that `pack` gives these tensors, which may be meta or fake ones."""
        return _layout(signature_of(tensors))


def pack(tensors: Sequence[Tensor], out: Tensor | None = None) -> tuple[Tensor, Layout]:
    """Copies the tensors into one flat uint8 buffer in one launch. Not differentiable.

    The buffer is new and on the first tensor's device, or else the first `layout.nbytes` of `out`.
    """
    if not tensors:
        return torch.empty(0, dtype=torch.uint8) if out is None else out[:0], Layout.of(())
    job, launch = _plan_pack(signature_of(tensors))
    if out is None:
        return (launch or job.with_torch)(tensors)[0], job.layout
    out = _checked_buffer(out, job.layout)
    direct = launch if launch and out.device == launch.device else job.with_torch
    return direct(tensors, [out])[0], job.layout


def unpack(buffer: Tensor, layout: Layout) -> list[Tensor]:
    """The packed tensors, in the buffer's own memory.

    To autograd they are unrelated tensors: writing to one does not invalidate another that was
    saved for backward. Nor is a write to the buffer noticed, so leave it alone while they live.
    """
    buffer = _checked_buffer(buffer, layout)
    start = buffer.storage_offset()
    typed = {dtype: buffer.view(dtype) for dtype in {spec.dtype for spec in layout.specs}}
    # Unlike a view, `.data` has a version counter of its own.
    return [
        typed[dtype].as_strided(shape, strides, (start + offset) // dtype.itemsize).data
        for (shape, strides, dtype), offset in zip(layout.specs, layout.offsets, strict=True)
    ]


@dataclass(frozen=True)
class _Pack(CopyJob):
    """Copies each source to its place in the one output, a buffer of bytes."""

    layout: Layout

    def copies(self, first_input: int, first_output: int) -> Iterator[StridedCopy]:
        places = zip(self.sources, self.layout.offsets, self.layout.specs, strict=True)
        for slot, (source, offset, spec) in enumerate(places, first_input):
            yield StridedCopy(
                MemoryRegion(slot, 0, source.spec), MemoryRegion(first_output, offset, spec)
            )

    def with_torch(self, inputs: Sequence[Tensor], out: list[Tensor] | None = None) -> list[Tensor]:
        out = out or [inputs[0].new_empty(self.layout.nbytes, dtype=torch.uint8)]
        for place, tensor in zip(unpack(out[0], self.layout), inputs, strict=True):
            place.copy_(tensor.detach())
        return out

    def torch_cost(self) -> int:
        return 1 + len(self.sources)

    @property
    def tracked(self) -> bool:
        return False


@lru_cache(CACHE_SIZE)
def _layout(signature: CopySignature) -> Layout:
    sources = [source.spec for source in signature.sources]
    specs = tuple(spec.dense(spec.order(), spec.dtype) for spec in sources)
    *offsets, nbytes = accumulate((s.nbytes + -s.nbytes % ALIGNMENT for s in specs), initial=0)
    return Layout(specs, tuple(offsets), nbytes)


@lru_cache(CACHE_SIZE)
def _plan_pack(signature: CopySignature) -> tuple[_Pack, KernelLaunch | None]:
    """The job, and its launch unless torch should do the copying."""
    layout = _layout(signature)
    job = _Pack(signature.sources, (StridedSpec((layout.nbytes,), (1,), torch.uint8),), layout)
    return job, fuse([job]) if suits_kernel(job) and pays_off([job]) else None


def _checked_buffer(buffer: Tensor, layout: Layout) -> Tensor:
    """The part of the buffer that the layout covers."""
    if buffer.dtype != torch.uint8 or buffer.dim() != 1 or not buffer.is_contiguous():
        raise ValueError(
            f"the buffer must be a flat, contiguous uint8 tensor, got {buffer.dtype} with shape "
            f"{list(buffer.shape)} and strides {list(buffer.stride())}"
        )
    if (start := buffer.storage_offset()) % VECTOR_BYTES:
        raise ValueError(f"the buffer must start at a multiple of {VECTOR_BYTES}, not at {start}")
    if (size := buffer.numel()) < layout.nbytes:
        raise ValueError(f"the buffer has {size} bytes, but the layout needs {layout.nbytes}")
    return buffer if size == layout.nbytes else buffer[: layout.nbytes]
