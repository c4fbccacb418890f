"""Packs a message's tensors into one buffer, and unpacks them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fxpipe import kernels
from fxpipe.comm.backend import Message, MessageSpec
from fxpipe.comm.c10d.buffer_pool import BufferPool


def pack(
    tensors: Sequence[Any], spec: MessageSpec, pool: BufferPool, flags: Sequence[bool] = ()
) -> Tensor:
    """A contiguous tensor with the tensors' bytes, followed by a byte for each of `flags`.

    It checks the tensors against `spec`, since no transport does. A single tensor that is laid out
    as the spec says is not copied.
    """
    layout = spec.layout
    all_match = True
    for tensor, (shape, strides, dtype) in zip(tensors, layout.specs, strict=True):
        if tensor is not None and (tensor.shape != shape or tensor.dtype != dtype):
            raise ValueError(
                f"A tensor of {list(tensor.shape)} and {tensor.dtype} is to be sent where "
                f"{list(shape)} and {dtype} was traced. Cut elsewhere, with split_at."
            )
        all_match = all_match and tensor is not None and _has_strides(tensor, strides)
    first = tensors[0]
    if all_match and len(tensors) == 1 and first.device == pool.device and spec.nbytes:
        if first.is_cpu and first.is_contiguous():  # only NCCL minds the dtype
            return first
        return first.detach().as_strided((first.numel(),), (1,)).view(torch.uint8)
    buffer = pool.take(layout.nbytes + len(flags))
    if all_match and kernels.Layout.of(tensors) == layout:
        kernels.pack(tensors, out=buffer)
    else:
        for slot, tensor in zip(_slots(buffer, spec), tensors, strict=True):
            if tensor is not None:
                slot.copy_(tensor.detach().to_dense())
    buffer = buffer[: spec.nbytes + len(flags)]
    if flags:
        buffer.numpy()[-len(flags) :] = flags
    return buffer


def unpack(buffer: Tensor, spec: MessageSpec, missing: Iterable[int]) -> Message:
    """The tensors in `buffer`, without a copy, and None for each whose flag in `missing` is set."""
    message: Message = [*_slots(buffer, spec)]
    for index, is_missing in enumerate(missing):
        if is_missing:
            message[index] = None
    return message


def _slots(buffer: Tensor, spec: MessageSpec) -> Iterator[Tensor]:
    """The tensors in a buffer. To autograd they are unrelated, as they were for the sender."""
    storage = buffer.untyped_storage()
    for (shape, strides, dtype), offset in zip(spec.layout.specs, spec.layout.offsets, strict=True):
        slot = torch.empty(0, dtype=dtype, device=buffer.device)
        yield slot.set_(storage, offset // dtype.itemsize, shape, strides)


def _has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    """Whether a tensor's memory holds its values with these strides. Axes of size 1 are free."""
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        return False
    found = tensor.stride()
    return found == strides or all(
        size == 1 or a == b for size, a, b in zip(tensor.shape, found, strides, strict=True)
    )
