"""Tracks the tensors that the user's code writes in place during a step, and can restore them."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe._torch.compat import storage_of
from fxpipe.runtime.side_effects.tensor_backup import TensorBackup, is_dense, view_key
from fxpipe.runtime.side_effects.watchlist import EffectWatchlist
from fxpipe.state.reachable import ReachableState, StatePath, StateSnapshot

_ByStorage = dict[int, tuple[StatePath, Tensor]]


class TensorWriteLog:
    """Knows whose tensor each storage is, and backs a tensor up before its first write.

    Effectful code is expected to write the tensors that it reaches; a pure module is not.
    `traced_writes` are the tensors that traced code writes, which are backed up at once.
    """

    def __init__(self, watchlist: EffectWatchlist, traced_writes: Iterable[Tensor]) -> None:
        self.watchlist = watchlist
        self.is_closed = False  # the call has returned, and will not be undone
        self._traced_writes = list(filter(is_dense, traced_writes))
        self._backups: dict[Hashable, TensorBackup] = {}
        self._written: dict[StatePath, Tensor] = {}  # by effectful code
        self._expected: _ByStorage = {}  # what effectful code reaches
        self._exempt: set[int] = set()  # storages that are known to be written
        self._of_pure_modules: dict[str, _ByStorage] = {}
        self._versions: list[tuple[str, StatePath, Tensor, int]] = []
        self._parameter_names: dict[tuple[int, ...], dict[int, str]] = {}
        for tensor in self._traced_writes:
            self.back_up(tensor)

    def watch(self, modules: Mapping[str, StateSnapshot], effectful: ReachableState) -> None:
        """Indexes the tensors that the code reaches now, and notes their version counters."""
        self.expect_writes(effectful)
        self._exempt = {*self._expected, *map(compat.storage_id, self._traced_writes)}
        self._of_pure_modules = {
            module: _by_storage(modules[module].reachable) for module in self.watchlist.pure
        }
        self._versions = [
            (module, path, tensor, compat.version(tensor))
            for module, tensors in self._of_pure_modules.items()
            for storage, (path, tensor) in tensors.items()
            if storage not in self._exempt and not tensor.is_inference()
        ]

    def expect_writes(self, effectful: ReachableState) -> None:
        """Sets the state whose tensors may be written."""
        self._expected = _by_storage(effectful)

    def record_if_expected(self, storage: int) -> bool:
        """Records a write, if it is to memory that effectful code reaches."""
        if storage not in self._expected:
            return False
        path, tensor = self._expected[storage]
        self._written[path] = tensor
        return True

    def take_written(self) -> dict[StatePath, Tensor]:
        """Returns the expected writes since the last call of this method."""
        written, self._written = self._written, {}
        return written

    def pure_holders(self, storage: int, module: str | None) -> Iterator[tuple[str, StatePath]]:
        """Yields each pure module that reaches this memory, and its path to it.

        If `module` is given, only it is considered. Memory known to be written yields nothing.
        """
        if storage in self._exempt:
            return
        for holder in self._of_pure_modules if module is None else [module]:
            if found := self._of_pure_modules.get(holder, {}).get(storage):
                yield holder, found[0]

    def parameter_names(self, parameters: Mapping[str, Tensor]) -> dict[int, str]:
        """An opaque call's parameter names by storage. Cached, as all micro-batches share them."""
        key = tuple(map(id, parameters.values()))
        if key not in self._parameter_names:
            self._parameter_names[key] = {
                compat.storage_id(tensor): name
                for name, tensor in parameters.items()
                if is_dense(tensor)
            }
        return self._parameter_names[key]

    def name_if_read_as_constant(self, tensor: Tensor) -> str | None:
        """The tensor's name, if traced code reads it without knowing that it gets written."""
        name = self._constant_buffers.get(compat.storage_id(tensor))
        if self.is_closed or self.watchlist.mutated_tensors & {name, storage_of(tensor)}:
            return None
        return name

    @cached_property
    def _constant_buffers(self) -> dict[int, str]:
        """By storage, the tensors other than parameters that the graph reads and never writes."""
        return {
            compat.storage_id(tensor): name
            for name, tensor in self.watchlist.weights.items()
            if name not in self.watchlist.stores
            and not isinstance(tensor, nn.Parameter)
            and is_dense(tensor)
        }

    def unobserved_writes(self) -> Iterator[tuple[str, StatePath]]:
        """Yields the pure modules' tensors whose version has changed, and that have no backup."""
        backed_up = {compat.storage_id(backup.view) for backup in self._backups.values()}
        for module, path, tensor, version in self._versions:
            if compat.version(tensor) != version and compat.storage_id(tensor) not in backed_up:
                yield module, path

    def back_up(self, tensor: Tensor) -> TensorBackup:
        """Returns the tensor's backup, which is made at the first request in a step."""
        key = view_key(tensor)
        if key not in self._backups:
            self._backups[key] = TensorBackup.of(tensor)
        return self._backups[key]

    def restore(self) -> None:
        with suppress(torch.AcceleratorError):  # the step's own error says more
            for backup in reversed(self._backups.values()):
                backup.restore()

    def close(self) -> None:
        """Frees the backups."""
        self.is_closed = True
        self._backups = {}


def _by_storage(reachable: ReachableState) -> _ByStorage:
    return {
        compat.storage_id(tensor): (path, tensor)
        for path, tensor in reachable.tensors.items()
        if is_dense(tensor)
    }
