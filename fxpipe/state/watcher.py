"""The Python state that a model's code can reach: attributes, closures, globals and generators.

Comparing these containers across a run finds its side effects, and restoring them undoes a run
that was only a trial.
"""

from __future__ import annotations

import functools
import inspect
import io
import logging
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

import numpy as np
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe.ir.pytree import PLAIN, PLAIN_TORCH
from fxpipe.state.code_origin import is_user_code, is_user_defined
from fxpipe.state.containers import (
    MISSING,
    Contents,
    IteratorSentinel,
    StateAddress,
    VolatileSentinel,
    WatchedArray,
    WatchedAttributes,
    WatchedContainer,
    WatchedNames,
    WatchedRng,
    WatchedSlots,
    differences,
    is_untouched,
    watch_container,
)

_DEPTH = 5  # containers and objects followed from a module or function, and then only by name
_WIDTH = 1000  # items followed in each
_OVERRIDDEN = {"len", "isinstance", "type", "print"}  # globals that come and go with `overrides`
_UNWATCHED = (*PLAIN, *PLAIN_TORCH, logging.Logger, np.memmap, VolatileSentinel, IteratorSentinel)


class StateWatcher:
    def __init__(self, *roots: Any, known: Container[int] = ()) -> None:
        """Watches what the roots lead to, apart from the objects whose ids are `known`."""
        self.cells: dict[int, WatchedContainer] = {}
        self.initial: dict[int, Contents] = {}
        self.rebound: list[tuple[Tensor, Tensor]] = []  # in a sandbox, each with its former `.data`
        self._seen: dict[int, Any] = {}
        self._known = known
        self._beyond: list[Any] = []  # the objects that lie too deep
        self._scopes: list[Any] = []  # the classes and Python modules that were met
        self._iterators: set[int] = set()  # the cells that hold one
        self._withholding = False
        for root in roots:
            self.watch(root)

    @classmethod
    def around(cls, *roots: Any) -> StateWatcher:
        """Also watches what any model can reach: the global generators and hooks."""
        state = cls(*roots, *compat.GLOBAL_HOOKS)
        for source in (random, np.random):
            state._add(WatchedRng(source))
        return state

    def holds(self, item: Any) -> bool:
        return id(item) in self._seen

    def watch(self, root: Any) -> None:
        pending = deque([(root, _DEPTH)])
        while pending:
            item, depth = pending.popleft()
            is_known = id(item) in self._seen or id(item) in self._known
            if is_known or issubclass(type(item), _UNWATCHED):
                continue
            depth = _DEPTH if isinstance(item, nn.Module) else depth - 1
            if depth < 0:
                self._beyond.append(item)
            else:
                self._seen[id(item)] = item
                pending.extend((child, depth) for child in self._open(item))

    def watch_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Watches what a function that is about to run mentions: globals, the attributes of classes
        and Python modules, and objects at any depth."""
        holders: list[Any] = [namespace, *self._scopes]
        helpers: list[types.FunctionType] = []
        for holder in holders:
            cell = self.cells.get(id(holder)) or self._add(WatchedNames(holder))
            if not isinstance(cell, WatchedNames):
                continue
            fresh = set(code.co_names) - cell.names - _OVERRIDDEN
            cell.names |= fresh
            found = {name: item for name, item in cell.read().items() if name in fresh}
            self.initial[id(holder)].update(found)
            self._note_iterators(cell, found.values())
            for item in found.values():
                if not issubclass(type(item), (type, types.ModuleType)):
                    self.watch(item)
                elif item not in holders and not _is_standard(item):
                    holders.append(item)
            helpers += filter(inspect.isfunction, found.values())
        for helper in helpers:  # which a later call may be the first to run
            if is_user_code(helper.__code__.co_filename):
                self.watch_code(helper.__code__, helper.__globals__)
        self._deepen({*code.co_names, *(c for c in code.co_consts if isinstance(c, str))})

    def _deepen(self, names: set[str]) -> None:
        """Goes on from each object that lay too deep and that is known by one of these names."""
        while self._beyond:
            beyond = set(map(id, self._beyond))
            named = (c[name] for c in self.initial.values() if c for name in names & c.keys())
            found = {id(item): item for item in named if id(item) in beyond}
            if not found:
                break
            self._beyond = [item for item in self._beyond if id(item) not in found]
            for item in found.values():
                self.watch(item)

    def reachable_from(self, *roots: Any) -> set[int]:
        """The cells that code can get at if it has these objects, and any that are global."""
        mentioned = {key: c for key, c in self.cells.items() if isinstance(c, WatchedNames)}
        globals_ = (item for key in mentioned for item in self.initial[key].values())
        return mentioned.keys() | (StateWatcher(*roots, *globals_).cells.keys() & self.cells.keys())

    def _add(self, cell: WatchedContainer) -> WatchedContainer:
        self.cells[id(cell.holder)], self.initial[id(cell.holder)] = cell, cell.read()
        self._note_iterators(cell, self.initial[id(cell.holder)].values())
        return cell

    def _open(self, item: Any) -> Iterable[Any]:
        """Starts to watch `item`, and returns what it refers to."""
        if container := watch_container(item):
            cell = container
        elif isinstance(item, (tuple, functools.partial)) or inspect.isroutine(item):
            return _captured(item)
        elif vars(type(item)).get("__slots__") and is_user_defined(type(item)):
            cell = WatchedSlots(item)
        elif isinstance(item, (type, types.ModuleType)):
            if item not in self._scopes and not _is_standard(item):
                self._scopes.append(item)
            return ()
        elif hasattr(item, "__dict__") and not isinstance(item, Tensor):
            cell = WatchedAttributes(vars(item))
            classes = [
                c for c in type(item).__mro__ if c not in self._scopes and is_user_defined(c)
            ]
            self._scopes += classes
            self._add(cell)
            methods = (m for c in classes for m in vars(c).values() if inspect.isfunction(m))
            own = (v for k, v in cell.holder.items() if k != compat.CALL_OVERRIDE)
            return chain(own, methods)
        else:
            return ()
        self._add(cell)
        held = self.initial[id(item)].values()
        return held if isinstance(item, dict) else islice(held, _WIDTH)

    def snapshot(self) -> dict[int, Contents]:
        return {key: cell.read() for key, cell in self.cells.items()}

    def _touched(
        self, snapshot: Mapping[int, Contents], keys: Iterable[int]
    ) -> Iterator[tuple[int, Contents, Contents]]:
        """The cells that hold other objects than they did, with their old and new contents."""
        for key in keys:
            cell = self.cells[key]
            old, new = snapshot.get(key, self.initial[key]), cell.read()
            if type(cell) is WatchedNames:  # what was first seen since has been there all along
                old = self.initial[key] | old
            if (old or new) and (not is_untouched(old, new) or cell.is_reordered(old, new)):
                yield key, old, new

    def changes(self, snapshot: Mapping[int, Contents], among: Any = None) -> set[StateAddress]:
        touched = self._touched(snapshot, self.cells if among is None else among)
        return {(key, name) for key, old, new in touched for name in differences(old, new)}

    def restore(self, snapshot: Mapping[int, Contents], among: Any = None) -> None:
        for key, old, _ in self._touched(snapshot, self.cells if among is None else among):
            self.cells[key].write(old)
        self._exchange_iterators()

    def adopt(self, address: StateAddress, cell: WatchedContainer) -> None:
        """Watches an address that another state came upon."""
        key, name = address
        mine = self.cells.get(key) or self._add(type(cell)(cell.holder))
        if isinstance(mine, WatchedNames):
            mine.names.add(name)
            self.initial[key] = mine.read()

    def containers_at(
        self, addresses: Iterable[StateAddress]
    ) -> dict[StateAddress, WatchedContainer]:
        """In the order in which they were found, which is the same in every process."""
        wanted = list(addresses)
        order = {key: index for index, key in enumerate(self.cells if wanted else ())}
        return {a: self.cells[a[0]] for a in sorted(wanted, key=lambda a: order[a[0]])}

    @contextmanager
    def withholding_iterators(self) -> Iterator[None]:
        """Inside, code that advances an iterator which outlives the call is not traced."""
        outer, self._withholding = self._withholding, True
        self._exchange_iterators()
        try:
            yield
        finally:
            self._withholding = outer
            self._exchange_iterators()

    def find_iterators(self) -> None:
        for cell in self.cells.values():
            self._note_iterators(cell, cell.read().values())

    def _note_iterators(self, cell: WatchedContainer, items: Iterable[Any]) -> None:
        if has_iterator(items):
            self._iterators.add(id(cell.holder))
            self._exchange_iterators()

    def _exchange_iterators(self) -> None:
        for cell in map(self.cells.__getitem__, self._iterators):
            contents = cell.read()
            if self._withholding:
                other = {k: IteratorSentinel(v) for k, v in contents.items() if _cannot_rewind(v)}
            else:
                other = {k: v.hidden for k, v in contents.items() if type(v) is IteratorSentinel}
            if other:
                cell.write(contents | other)

    def hide_volatile(self, addresses: Iterable[StateAddress]) -> None:
        for key, name in addresses:
            cell = self.cells[key]
            if not isinstance(cell, (WatchedRng, WatchedArray)) and not isinstance(
                cell.holder, set
            ):
                contents = cell.read()
                for entry in [name] if cell.by_key else [*contents, name]:
                    if type(old := contents.get(entry, MISSING)) is not VolatileSentinel:
                        contents[entry] = VolatileSentinel(
                            old, entry if cell.by_key else "a collection"
                        )
                cell.write(contents)

    def reveal_volatile(self, among: Iterable[int] | None = None) -> None:
        for cell in map(self.cells.__getitem__, self.cells if among is None else among):
            if VolatileSentinel in map(type, (contents := cell.read()).values()):
                real = {
                    k: v.hidden if type(v) is VolatileSentinel else v for k, v in contents.items()
                }
                cell.write({k: v for k, v in real.items() if v is not MISSING})

    @contextmanager
    def sandbox(self) -> Iterator[None]:
        """Lets real code run on the real values, and undoes what it did."""
        outside, earlier = self.snapshot(), len(self.rebound)
        self.reveal_volatile()
        try:
            yield
        finally:
            self.restore(outside)
            while len(self.rebound) > earlier:
                tensor, former = self.rebound.pop()
                tensor.data = former

    def describe(self, address: StateAddress) -> str:
        cell, name = self.cells[address[0]], address[1]
        if isinstance(cell, WatchedRng):
            return "draws random numbers in Python"
        return f"writes {name!r}" if cell.by_key else f"changes a {type(cell.holder).__name__}"


class StateGuard:
    """Says whether the cells with these `keys` are still what they were when this was made."""

    def __init__(
        self, state: StateWatcher, keys: Iterable[int], volatile: set[StateAddress]
    ) -> None:
        self._volatile = volatile
        loose = {key for key, _ in volatile}
        self._cells = {
            key: (cell, cell.read())
            for key, cell in ((key, state.cells[key]) for key in keys)
            if not isinstance(cell, WatchedRng) and (cell.by_key or key not in loose)
        }
        # Most cells are plain dictionaries, which can be compared together at C speed.
        plain = {
            k
            for k, (c, _) in self._cells.items()
            if type(c) in (WatchedContainer, WatchedAttributes)
        } - loose
        self._dicts = [self._cells[key][0].holder for key in plain]
        self._lengths = list(map(len, self._dicts))
        self._entries = list(self._current())
        self._rest = self._cells.keys() - plain

    def _current(self) -> Iterator[Any]:
        filled = list(filter(None, self._dicts))
        return chain.from_iterable(chain(map(dict.keys, filled), map(dict.values, filled)))

    def changes(self) -> Iterator[tuple[StateAddress, WatchedContainer]]:
        untouched = list(map(len, self._dicts)) == self._lengths and all(
            map(operator.is_, self._current(), self._entries)
        )
        for key in self._rest if untouched else self._cells:
            cell, old = self._cells[key]
            new = cell.read()
            moved = () if cell.by_key else (a for a, b in zip(old, new, strict=False) if a != b)
            for name in (*differences(old, new), *moved):
                if (key, name) not in self._volatile and name is not compat.CALL_OVERRIDE:
                    yield (key, name), cell


def has_iterator(items: Iterable[Any]) -> bool:
    """The position of one whose class is written in Python is watched, and so does not count."""
    methods = (getattr(kind, "__next__", None) for kind in set(map(type, items)))
    return any(method and not inspect.isfunction(method) for method in methods)


def _cannot_rewind(item: Any) -> bool:
    """An open file is an iterator too, but one that can be written is most likely a log."""
    if not has_iterator([item]):
        return False
    return not isinstance(item, io.IOBase) or not (item.closed or item.writable())


def _is_standard(item: type | types.ModuleType) -> bool:
    """Whether it belongs to Python, torch or fxpipe, or is a library's class."""
    if isinstance(item, type):
        return not is_user_defined(item)
    package = item.__name__.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "fxpipe")


def _captured(item: Any) -> Iterable[Any]:
    if isinstance(item, tuple):
        return item[:_WIDTH]
    if isinstance(item, functools.partial):
        return item.func, *item.args, *item.keywords.values()
    if inspect.isfunction(item):
        return *(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__
    return getattr(item, "__self__", None), getattr(item, "__func__", None)
