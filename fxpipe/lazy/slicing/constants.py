"""Reads the values of constants, such as indices, for the rules that depend on them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")

_SMALL = 2**16  # elements, below which a copy to the host costs less than a few waits for a device
_remembered: ContextVar[dict[Hashable, Any] | None] = ContextVar("remembered", default=None)


class HostArray:
    """Values on the host. Equal values compare equal, so that the calls on them share a slicer."""

    __slots__ = ("_hash", "array")

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self._hash = hash((array.shape, array.tobytes()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, HostArray) or self._hash != other._hash:
            return False
        same_type = self.array.dtype == other.array.dtype
        return self is other or (same_type and np.array_equal(self.array, other.array))


class SameMemory:
    """A tensor as a key. Views of the same elements are equal. It keeps that memory alive."""

    __slots__ = ("_key", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self._key = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SameMemory) and self._key == other._key


@contextmanager
def reading_once() -> Iterator[None]:
    """Within this, each constant is read only once. So none may change."""
    token = _remembered.set({})
    try:
        yield
    finally:
        _remembered.reset(token)


def once(function: Callable[..., T], *arguments: Hashable) -> T:
    """Calls a function that reads constants, unless `reading_once` remembers its result."""
    remembered, key = _remembered.get(), (function, *arguments)
    if remembered is None:
        return function(*arguments)
    if key not in remembered:
        remembered[key] = function(*arguments)
    return remembered[key]


def read(tensor: Tensor) -> HostArray:
    """A tensor of integers or booleans. Each axis along which it does not vary has size 1."""
    return once(_read, SameMemory(tensor))


def unexpanded(tensor: Tensor) -> Tensor:
    """A view that has size 1 along the axes that were broadcast."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _read(key: SameMemory) -> HostArray:
    tensor = unexpanded(key.tensor)
    for axis in reversed(range(tensor.dim())):
        if tensor.numel() <= _SMALL:
            tensor = tensor.cpu()
        if tensor.shape[axis] > 1:
            first = tensor.narrow(axis, 0, 1)
            tensor = first if torch.equal(tensor, first.expand_as(tensor)) else tensor
    dtype = bool if tensor.dtype == torch.bool else np.int64
    return HostArray(np.array(tensor.cpu().numpy(), dtype=dtype))
