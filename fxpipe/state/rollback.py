"""Saves a model's Python state before a replay, quickly enough to do so at every step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, compress, islice
from operator import not_
from typing import Any

from fxpipe.state.containers import (
    StateAddress,
    WatchedArray,
    WatchedAttributes,
    WatchedContainer,
    WatchedSequence,
)
from fxpipe.state.watcher import StateWatcher, has_iterator

_LATEST = 256  # items of a container, such as a log, in which objects are looked for
_LARGE = 2**20  # bytes of an array, above which it is data unless the trace has written it


class StateRollback:
    """For the state that a trace watched, and whatever has been attached to that since."""

    def __init__(
        self,
        state: StateWatcher,
        written: Collection[StateAddress],
        volatile: Collection[StateAddress],
    ) -> None:
        self._state, self._volatile = state, volatile
        self._dicts: dict[int, Any] = {}
        self._sequences: dict[int, Any] = {}
        self._others: dict[int, WatchedContainer] = {}
        changing = {key for key, _ in written}
        for key, cell in state.cells.items():
            if type(cell) in (WatchedContainer, WatchedAttributes):
                self._dicts[key] = cell.holder
            elif type(cell) is WatchedSequence:
                self._sequences[key] = cell.holder
            elif type(cell) is not WatchedArray or cell.holder.nbytes <= _LARGE or key in changing:
                self._others[key] = cell
        self._known = {id(item) for held in state.initial.values() for item in held.values()}

    @contextmanager
    def saved(self, passed: Iterable[Any]) -> Iterator[Callable[[], None]]:
        """Gives what undoes the code inside, and calls it if that fails. The code may not advance
        an iterator, nor read what an opaque module has yet to write."""
        state = self._state
        dicts = list(map(dict, self._dicts.values()))
        sequences = list(map(list, self._sequences.values()))
        others = {key: cell.read() for key, cell in self._others.items()}
        filled = filter(None, chain(dicts, others.values()))
        held: Iterable[Any] = chain(map(dict.values, filled), sequences)
        items = list(chain.from_iterable(islice(reversed(each), _LATEST) for each in held))
        new = list(compress(items, map(not_, map(self._known.__contains__, map(id, items)))))
        attached = StateWatcher(*new, *passed, known=self._known)
        if has_iterator(new):
            state.find_iterators()

        def undo() -> None:
            attached.restore(attached.initial)
            snapshot = dict(zip(self._dicts, dicts, strict=True)) | others
            snapshot.update(zip(self._sequences, map(dict, map(enumerate, sequences)), strict=True))
            state.restore(snapshot, among=snapshot)

        try:
            with ExitStack() as stack:
                if self._volatile:
                    state.hide_volatile(self._volatile)
                    stack.callback(state.reveal_volatile, {key for key, _ in self._volatile})
                stack.enter_context(state.withholding_iterators())
                stack.enter_context(attached.withholding_iterators())
                yield undo
        except BaseException:
            undo()
            raise
