"""Saves a model's Python state before a replay, quickly enough to do so at every step."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, compress
from operator import not_
from typing import Any

from fxpipe.tracer.cells import Address, Cell, Items, Namespace
from fxpipe.tracer.state import State, has_iterator


class Undo:
    """For the state that a trace watched, and whatever has been attached to that since."""

    def __init__(self, state: State, volatile: Collection[Address]) -> None:
        self._state, self._volatile = state, volatile
        cells = state.cells
        self._keys = [key for key, cell in cells.items() if type(cell) in (Cell, Namespace)]
        self._dicts = [cells[key].holder for key in self._keys]
        self._others = cells.keys() - self._keys
        self._known = {id(item) for held in state.initial.values() for item in held.values()}

    @contextmanager
    def saved(self, passed: Iterable[Any]) -> Iterator[Callable[[], None]]:
        """Gives what undoes the code inside, and calls it if that fails. The code may not advance
        an iterator, nor read what an opaque module has yet to write."""
        state, cells = self._state, self._state.cells
        copies = list(map(dict, self._dicts))
        others = {key: cells[key].read() for key in self._others}
        named = (held for key, held in others.items() if type(cells[key]) is not Items)
        items = list(chain.from_iterable(map(dict.values, filter(None, chain(copies, named)))))
        new = list(compress(items, map(not_, map(self._known.__contains__, map(id, items)))))
        attached = State(*new, *passed, known=self._known)
        if has_iterator(new):
            state.find_iterators()

        def undo() -> None:
            attached.restore(attached.initial)
            state.restore(dict(zip(self._keys, copies, strict=True)) | others)

        try:
            with ExitStack() as stack:
                if self._volatile:
                    state.poison(self._volatile)
                    stack.callback(state.cure)
                stack.enter_context(state.withholding_iterators())
                stack.enter_context(attached.withholding_iterators())
                yield undo
        except BaseException:
            undo()
            raise
