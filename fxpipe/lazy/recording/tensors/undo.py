"""Undoes the writes that a recording has made to real tensors, after a dry run or a failure."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from functools import partial

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.lazy.recording.tensors.strided import geometry_of


class WriteLog:
    """Leaves alone what the recording has allocated itself, which a cache may have kept."""

    def __init__(self) -> None:
        self._fresh: set[int] = set()  # storages
        self._saved: set[Hashable] = set()
        self._undos: list[Callable[[], object]] = []

    def note_results(self, results: Iterable[Tensor], arguments: Iterable[Tensor]) -> None:
        """Notes the storages that a real call has allocated."""
        self._fresh |= _storages(results) - _storages(arguments)

    def before_write(self, tensor: Tensor) -> None:
        if self._is_older(tensor):
            key = compat.storage_id(tensor), geometry_of(tensor)
            if key not in self._saved:
                self._saved.add(key)
                distinct = tensor.detach()[*(slice(None if s else 1) for s in tensor.stride())]
                self._undos.append(partial(distinct.copy_, distinct.clone()))

    def before_rebinding(self, tensor: Tensor) -> None:
        """For a change of shape, strides or storage."""
        if self._is_older(tensor):
            self._undos.append(partial(setattr, tensor, "data", tensor.detach()))

    def undo(self) -> None:
        with torch.inference_mode():
            while self._undos:
                self._undos.pop()()
        self._saved.clear()

    def _is_older(self, tensor: Tensor) -> bool:
        return bool(_storages([tensor]) - self._fresh)


def _storages(tensors: Iterable[Tensor]) -> set[int]:
    return {compat.storage_id(tensor) for tensor in tensors if compat.has_storage(tensor)}
