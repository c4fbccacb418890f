"""A guard on Python state, for code that a replay does not run, such as an opaque module."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from fxpipe._torch import compat
from fxpipe.state.containers import (
    BulkCheck,
    Contents,
    StateAddress,
    WatchedContainer,
    WatchedDict,
    WatchedRng,
    differences,
)
from fxpipe.state.watcher import StateWatcher


class StateGuard:
    """Checks that some watched containers still hold what they did when the guard was made."""

    def __init__(
        self, state: StateWatcher, keys: Iterable[int], ignored: set[StateAddress]
    ) -> None:
        """`keys` choose the containers. The `ignored` entries may change; for a collection, that
        exempts all of it."""
        self._ignored = ignored
        partly_ignored = {key for key, _ in ignored}
        self._expected: dict[int, tuple[WatchedContainer, Contents]] = {}
        self._checked_singly: list[int] = []
        dicts = []
        for key in keys:
            container = state.containers[key]
            is_exempt = key in partly_ignored and not container.by_key
            if is_exempt or isinstance(container, WatchedRng):
                continue
            self._expected[key] = container, container.read()
            if isinstance(container, WatchedDict) and key not in partly_ignored:
                dicts.append(container.holder)
            else:
                self._checked_singly.append(key)
        self._bulk = BulkCheck(dicts)

    def holds(self) -> bool:
        return not any(self.changes())

    def changes(self) -> Iterator[tuple[StateAddress, WatchedContainer]]:
        """The entries that have changed, or that have moved within a collection."""
        for key in self._checked_singly if self._bulk.is_untouched() else self._expected:
            container, old = self._expected[key]
            new = container.read()
            names = differences(old, new)
            if not container.by_key:
                names += [was for was, now in zip(old, new, strict=False) if was != now]
            for name in names:
                if (key, name) not in self._ignored and name is not compat.CALL_OVERRIDE:
                    yield (key, name), container
