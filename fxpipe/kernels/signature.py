"""What a plan needs to know about its tensors, and a fast way to recognise it again.

Reading a tensor's attributes from Python costs more than the GPU takes to copy a small one. So a
list of tensors is described once, and later lists are compared with that description in C++.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from fxpipe._torch.compat import being_recorded, tensor_matcher

CACHE_SIZE = 512  # Entries in each of this package's caches.

Ints = tuple[int, ...]


class StridedSpec(NamedTuple):
    """How a tensor lies in memory."""

    shape: Ints
    strides: Ints
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    def order(self) -> Ints:
        """The dimensions from outermost in memory to innermost."""
        keys = []
        key = (-math.inf, False)
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride:  # An expanded dimension has no place of its own: it follows the last one.
                key = (-stride, size == 1)
            keys.append(key)
        return tuple(sorted(range(len(keys)), key=keys.__getitem__))

    def dense(self, order: Ints, dtype: torch.dtype) -> "StridedSpec":
        """The same shape with no gap or overlap, its dimensions in `order`."""
        strides, step = [0] * len(order), 1
        for dim in reversed(order):
            strides[dim] = step
            step *= max(self.shape[dim], 1)
        return StridedSpec(self.shape, tuple(strides), dtype)

    def is_dense(self) -> bool:
        """Whether the elements fill their memory exactly, expanded dimensions aside."""
        step = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if stride and size > 1:
                if stride != step:
                    return self.numel == 0
                step *= size
        return True

    def resized(self, axis: int, size: int) -> "StridedSpec":
        return StridedSpec(
            (*self.shape[:axis], size, *self.shape[axis + 1 :]), self.strides, self.dtype
        )


class CopyInput(NamedTuple):
    """A tensor that is to be read."""

    spec: StridedSpec
    device: torch.device
    raw: bool  # Its values are its bytes, and a kernel may read them behind torch's back.
    tracked: bool  # Autograd follows it.


@dataclass(frozen=True, eq=False)
class CopySignature:
    """The sources of one call. Equal ones are one object, so hashing costs nothing."""

    sources: tuple[CopyInput, ...]


_intern = lru_cache(CACHE_SIZE)(CopySignature)
_recent: dict[Hashable, tuple[Callable[..., bool], CopySignature]] = {}


def signature_of(tensors: Sequence[Tensor]) -> CopySignature:
    """Describes these tensors. A list like a recent one is recognised without describing it."""
    if not tensors or being_recorded():
        return _describe(tensors, raw=False)
    # The hint only picks a candidate. Lists that share one are told apart, more slowly.
    first, last = tensors[0], tensors[-1]
    hint = len(tensors), first.numel(), last.numel(), first.get_device(), torch.is_grad_enabled()
    known = _recent.get(hint)
    if known and known[0](*tensors):
        return known[1]

    signature = _describe(tensors, raw=True)
    if all(source.raw for source in signature.sources):
        if len(_recent) >= CACHE_SIZE:
            _recent.clear()
        _recent[hint] = tensor_matcher(tensors), signature
    return signature


def _describe(tensors: Sequence[Tensor], raw: bool) -> CopySignature:
    grad = torch.is_grad_enabled()
    sources = []
    for tensor in tensors:
        if tensor.layout != torch.strided:
            raise TypeError(f"expected a strided tensor, got {tensor.layout}; call .to_dense()")
        spec = StridedSpec(tuple(tensor.shape), tensor.stride(), tensor.dtype)
        plain = type(tensor) in (Tensor, torch.nn.Parameter)
        plain = plain and not (tensor.is_conj() or tensor.is_neg())
        sources.append(CopyInput(spec, tensor.device, raw and plain, grad and tensor.requires_grad))
    return _intern(tuple(sources))
