"""`ProbedState`: the Python state on which the findings about a foreign call rest."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from fxpipe._torch import compat
from fxpipe.state.containers import StateAddress
from fxpipe.state.guard import StateGuard
from fxpipe.state.watcher import StateWatcher

_restoring = threading.RLock()


class ProbedState:
    """The Python state that a callee can reach, as it was when the callee was probed."""

    def __init__(self, state: StateWatcher, callee: Any, caches: set[StateAddress]) -> None:
        modules = callee.modules() if isinstance(callee, nn.Module) else ()
        tables = (table for module in modules for table in compat.weight_tables(module))
        ignored = caches | {(id(table), None) for table in tables}  # weights are a call's inputs
        self._state = state
        self._guard = StateGuard(state, state.containers, ignored)
        self._snapshot = state.snapshot()
        self.may_change = False  # between a call's being recorded and its running

    def holds(self) -> bool:
        return self._guard.holds()

    def undo_changes(self) -> str | None:
        """Describes one of them, if there have been any."""
        changes = [address for address, _ in self._guard.changes()]
        self._put_back(changes)
        return self._state.describe(changes[0]) if changes else None

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Puts it back for a while, as when a model has switched its adapters after the call."""
        with _restoring:
            changes = dict(self._guard.changes())
            present = {container: container.read() for container in changes.values()}
            self._put_back(changes)
            try:
                yield
            finally:
                for container, contents in present.items():
                    container.write(contents)

    def _put_back(self, addresses: Iterable[StateAddress]) -> None:
        for key, name in addresses:
            container, contents = self._state.containers[key], self._snapshot[key]
            if container.by_key:  # its other entries may rightly have changed
                others = {k: item for k, item in container.read().items() if k != name}
                contents = others | ({name: contents[name]} if name in contents else {})
            container.write(contents)
