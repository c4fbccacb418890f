"""Puts a message's tensors into one buffer, and finds them there again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxpipe import kernels
from fxpipe.comm.backend import Message, MessageSpec
from fxpipe.comm.c10d.buffer_pool import BufferPool


def pack(
    tensors: Sequence[Any], manifest: MessageSpec, pool: BufferPool, flags: Sequence[bool] = ()
) -> Tensor:
    """A contiguous tensor with their bytes, and then the flags. No transport checks its input."""
    layout, ready = manifest.layout, True
    for tensor, (shape, strides, dtype) in zip(tensors, layout.specs, strict=True):
        if tensor is not None and (tensor.shape != shape or tensor.dtype != dtype):
            raise ValueError(
                f"A tensor of {list(tensor.shape)} and {tensor.dtype} is to be sent where "
                f"{list(shape)} and {dtype} was traced. Cut elsewhere, with split_at."
            )
        ready = ready and tensor is not None and _lies_as(tensor, strides)
    first = tensors[0]
    if ready and len(tensors) == 1 and first.device == pool.device and manifest.nbytes:
        if first.is_cpu and first.is_contiguous():  # only NCCL minds the dtype
            return first
        return first.detach().as_strided((first.numel(),), (1,)).view(torch.uint8)
    buffer = pool.take(layout.nbytes + len(flags))
    if ready and kernels.Layout.of(tensors) == layout:
        kernels.pack(tensors, out=buffer)
    else:
        for place, tensor in zip(_places(buffer, manifest), tensors, strict=True):
            if tensor is not None:
                place.copy_(tensor.detach().to_dense())
    buffer = buffer[: manifest.nbytes + len(flags)]
    if flags:
        buffer.numpy()[-len(flags) :] = flags
    return buffer


def unpack(buffer: Tensor, manifest: MessageSpec, missing: Iterable[int]) -> Message:
    message: Message = [*_places(buffer, manifest)]
    for index, is_missing in enumerate(missing):
        if is_missing:
            message[index] = None
    return message


def _places(buffer: Tensor, manifest: MessageSpec) -> Iterator[Tensor]:
    """The tensors in a buffer. To autograd they are unrelated, as they were for the sender."""
    storage, device, layout = buffer.untyped_storage(), buffer.device, manifest.layout
    for (shape, strides, dtype), offset in zip(layout.specs, layout.offsets, strict=True):
        place = torch.empty(0, dtype=dtype, device=device)
        yield place.set_(storage, offset // dtype.itemsize, shape, strides)


def _lies_as(tensor: Tensor, strides: Sequence[int]) -> bool:
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return False
    found = tensor.stride()
    return found == strides or all(
        size == 1 or a == b for size, a, b in zip(tensor.shape, found, strides, strict=True)
    )
