"""Saves a model's Python state before a replay, quickly enough to do so at every step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, compress, islice
from operator import not_
from typing import Any

from fxpipe.state.containers import (
    Contents,
    StateAddress,
    WatchedArray,
    WatchedContainer,
    WatchedDict,
    WatchedSequence,
)
from fxpipe.state.watcher import StateWatcher, has_native_iterator

_LATEST_ITEMS = 256  # of a long collection, such as a log, only these are searched for new objects
_LARGE_ARRAY = 2**20  # bytes; a larger array is data, and is saved only if the trace has written it


class StateRollback:
    """Saves and restores the state that a trace watched, and whatever has been attached since.

    The containers are sorted by kind once, so that saving them loops in C.
    """

    def __init__(
        self,
        state: StateWatcher,
        written: Collection[StateAddress],
        volatile: Collection[StateAddress],
    ) -> None:
        """`written` is what the traced Python wrote, and `volatile` what opaque modules write."""
        self._state = state
        self._volatile = volatile
        self._dicts: dict[int, Any] = {}
        self._sequences: dict[int, Any] = {}
        self._others: dict[int, WatchedContainer] = {}
        written_keys = {key for key, _ in written}
        for key, container in state.containers.items():
            is_data = type(container) is WatchedArray and container.holder.nbytes > _LARGE_ARRAY
            if isinstance(container, WatchedDict):
                self._dicts[key] = container.holder
            elif type(container) is WatchedSequence:
                self._sequences[key] = container.holder
            elif not is_data or key in written_keys:
                self._others[key] = container
        self._known = {id(item) for held in state.initial.values() for item in held.values()}

    @contextmanager
    def saved(
        self, arguments: Iterable[Any], hides_iterators: bool = True
    ) -> Iterator[Callable[[], None]]:
        """Saves the state and the call's `arguments`, and yields a function that restores them.

        It is called if the block raises. Inside, sentinels replace iterators and volatile values.
        """
        state = self._state
        dicts = list(map(dict, self._dicts.values()))
        sequences = list(map(list, self._sequences.values()))
        others = {key: container.read() for key, container in self._others.items()}
        new = self._new_objects(chain(dicts, others.values()), sequences)
        attached = StateWatcher(*new, *arguments, known=self._known)
        if has_native_iterator(new):
            state.find_iterators()

        def undo() -> None:
            attached.restore(attached.initial)
            snapshot = dict(zip(self._dicts, dicts, strict=True)) | others
            for key, items in zip(self._sequences, sequences, strict=True):
                snapshot[key] = dict(enumerate(items))
            state.restore(snapshot, among=snapshot)

        try:
            with ExitStack() as stack:
                if self._volatile:
                    state.hide_volatile(self._volatile)
                    stack.callback(state.reveal_volatile, {key for key, _ in self._volatile})
                if hides_iterators:
                    stack.enter_context(state.hiding_iterators())
                    stack.enter_context(attached.hiding_iterators())
                yield undo
        except BaseException:
            undo()
            raise

    def _new_objects(self, dicts: Iterable[Contents], sequences: list[list[Any]]) -> list[Any]:
        """The objects in these copies that no watched container held when the trace was made."""
        collections: Iterable[Any] = chain(map(dict.values, filter(None, dicts)), sequences)
        latest = (islice(reversed(each), _LATEST_ITEMS) for each in collections)
        items = list(chain.from_iterable(latest))
        is_known = map(self._known.__contains__, map(id, items))
        return list(compress(items, map(not_, is_known)))
