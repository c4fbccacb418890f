"""Stores taints beside each tensor's storage, element for element.

Views and writes in place therefore need no rules of their own.
"""

from __future__ import annotations

import weakref

import numpy as np
from torch import Tensor, UntypedStorage

from fxpipe.opaque.taint.bits import Taint, normalize, uniform, union


class ShadowMemory:
    """Maps a tensor to its taint. One that was never assigned has no bits."""

    def __init__(self) -> None:
        # For each storage: its taints, and the bytes that one of them covers.
        self._shadows: weakref.WeakKeyDictionary[UntypedStorage, tuple[Taint, int]]
        self._shadows = weakref.WeakKeyDictionary()

    def __contains__(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._shadows

    def __getitem__(self, tensor: Tensor) -> Taint:
        """The result may be a view of the shadow memory."""
        if tensor not in self:
            return uniform(0, tensor.shape)
        parts = self._view(tensor)
        if parts.shape[-1] > 1:
            parts = normalize(union(parts, [tensor.dim()]))
        return parts[..., 0]

    def __setitem__(self, tensor: Tensor, taint: Taint | int) -> None:
        self._view(tensor)[...] = np.asarray(taint)[..., None]

    def _view(self, tensor: Tensor) -> Taint:
        """A tensor's part of the shadow, with one more axis for the parts of an element.

        Memory that is read as several dtypes has a taint for each element of the narrowest.
        """
        storage, width = tensor.untyped_storage(), tensor.itemsize
        shadow, unit = self._shadows.get(storage, (np.zeros(0, np.int32), width))
        if width < unit:
            shadow, unit = shadow.repeat(unit // width), width
        if (missing := storage.nbytes() // unit - len(shadow)) > 0:
            shadow = np.concatenate([shadow, np.zeros(missing, np.int32)])
        self._shadows[storage] = shadow, unit
        parts = width // unit
        if not tensor.numel():
            return np.zeros((*tensor.shape, parts), np.int32)
        step = parts * shadow.itemsize
        strides = (*(stride * step for stride in tensor.stride()), shadow.itemsize)
        offset = int(tensor.storage_offset()) * step
        return np.ndarray((*tensor.shape, parts), np.int32, shadow.data, offset, strides)
