"""Watches the memory that the model has handed to NumPy or through DLPack."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fxpipe.ir.graph import Untraceable
from fxpipe.lazy.recording.tensors.tracker import ValueTracker


class ExportedMemory:
    """An array of a lazy tensor is a copy, and that of a real tensor misses lazy writes to it.

    Either is right only as long as nothing is written, so a write refuses the recording.
    """

    def __init__(self, tracker: ValueTracker) -> None:
        self._tracker = tracker
        self._exports: list[tuple[str, Callable[[], bool]]] = []  # where, and whether it is written

    def copy_of(self, tensor: Tensor, values: Tensor) -> Tensor:
        """What to hand out for a lazy tensor that has these values."""
        builder, memory = self._tracker.builder, self._tracker.state_of(tensor).shared()[0].memory
        with builder.paused():
            version, copy = memory.version, values.clone()

        def is_written() -> bool:
            is_equal = torch.allclose(copy, values, rtol=0, atol=0, equal_nan=True)
            return memory.version != version or not is_equal

        self._exports.append((builder.place, is_written))
        return copy

    def watch(self, tensor: Tensor) -> None:
        """For a real tensor, whose own memory is handed out."""
        self._exports.append((self._tracker.builder.place, lambda: self._tracker.is_lazy(tensor)))

    def check(self) -> None:
        exports, self._exports = self._exports, []
        with self._tracker.builder.paused():
            for place, is_written in exports:
                if is_written():
                    reason = "shares a tensor's memory with an array, and then writes to either"
                    raise Untraceable(reason, place=place)
