"""The Python state and the tensors that some code can reach, and snapshots of them.

The search starts at a module or a function. It opens every module and container, but of other
objects, classes and globals only the names that the code mentions. So it stays out of most of a
trainer or a data loader, which other threads change.
"""

from __future__ import annotations

import dis
import functools
import operator
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe.ir.pytree import PLAIN, PLAIN_TORCH
from fxpipe.state.code_origin import is_user_code, is_user_defined
from fxpipe.state.containers import (
    MISSING,
    Contents,
    StateAddress,
    WatchedArray,
    WatchedAttributes,
    WatchedContainer,
    WatchedNames,
    WatchedRng,
    WatchedSequence,
    WatchedSlots,
    differences,
    is_untouched,
    watch_container,
)

# How the search came to an object: (the place of its holder, a step). It is equal in all processes.
StatePath = tuple[Any, ...]

_WIDTH = 1000  # items followed in each container
_INERT = (*PLAIN, *PLAIN_TORCH, np.memmap)
# What these packages' code writes is their own business, such as a kernel cache or a queue.
_INFRASTRUCTURE = sys.stdlib_module_names | {"torch", "triton", "numpy", "fxpipe"}
_RECORDS = (
    "types",
    "argparse",
    "collections",
    "_thread",
)  # their objects only hold the user's data
_IMPLICIT = (  # methods that run without being mentioned
    *("forward", "backward", "setup_context", "__call__", "__enter__", "__exit__", "__next__"),
    *("__getattr__", "__setattr__", "__getitem__", "__setitem__", "__iadd__"),
)


class ReachableState:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.roots = roots
        self.places: dict[int, StatePath] = {}  # of the objects, by their ids
        self.objects: dict[StatePath, Any] = {}
        self.cells: dict[StatePath, WatchedContainer] = {}
        self.tensors: dict[StatePath, Tensor] = {}  # other than the modules' parameters
        self._names = set(_IMPLICIT)
        self._unmentioned: dict[str, list[tuple[StatePath, Any, bool]]] = {}
        self._globals: dict[int, tuple[StatePath, WatchedNames]] = {}  # by the namespace's id
        self._pending: deque[tuple[StatePath, Any, bool]] = deque(
            (((), name), root, False) for name, root in roots.items()
        )
        while self._pending:
            self._visit(*self._pending.popleft())
        if "random" in self._names:
            for source in (random, np.random):
                self._visit(((), source.__name__), source, False)

    def _visit(self, place: StatePath, item: Any, in_library: bool) -> None:
        """`in_library`: a library's object holds it, so another such object is not opened."""
        kind = type(item)
        if issubclass(kind, _INERT) or id(item) in self.places:
            return
        self.objects[place], self.places[id(item)] = item, place
        if issubclass(kind, Tensor):
            self.tensors[place] = item
        elif issubclass(kind, nn.Module):
            self._open_module(place, item)
        elif cell := watch_container(item):
            self.cells[place] = cell
            if not isinstance(cell, (WatchedRng, WatchedArray)) and not isinstance(item, set):
                self._follow(place, cell.read().items(), in_library)
        elif issubclass(kind, tuple):
            self._follow(place, enumerate(item), in_library)
        elif issubclass(kind, (type, types.ModuleType)):
            self._open_definition(place, item)
        elif kind is types.FunctionType:
            self._open_function(place, item)
        elif parts := _wrapped(item):
            self._follow(place, enumerate(parts))
        elif is_user_defined(kind) or not in_library:
            self._open_object(place, item)

    def _follow(self, place: StatePath, parts: Iterable[Any], in_library: bool = False) -> None:
        """A key such as a hook's number differs between processes, so its position stands in."""
        for index, (key, item) in enumerate(islice(parts, _WIDTH)):
            if not issubclass(type(item), _INERT):
                self._pending.append(
                    ((place, key if type(key) is str else index), item, in_library)
                )

    def _follow_mentioned(self, place: StatePath, entries: Any, in_library: bool = False) -> None:
        for name, item in list(entries.items()):
            waiting = self._unmentioned.setdefault(name, []) if name not in self._names else None
            (self._pending if waiting is None else waiting).append(
                ((place, name), item, in_library)
            )

    def _open_module(self, place: StatePath, module: nn.Module) -> None:
        self.cells[place] = WatchedAttributes(vars(module))
        entries = (entry for entry in vars(module).items() if entry[0] not in compat.BOOKKEEPING)
        self._follow(place, chain(entries, [("__class__", type(module))]))

    def _open_object(self, place: StatePath, item: Any) -> None:
        kind = type(item)
        is_plain = is_user_defined(kind) or _package(kind) in _RECORDS
        if not is_plain and _package(kind) in _INFRASTRUCTURE:
            return
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            self.cells[place] = WatchedAttributes(vars(item))
        elif hasattr(kind, "__slots__"):
            self.cells[place] = WatchedSlots(item)
        else:
            return
        in_library = not is_plain
        self._follow_mentioned(place, self.cells[place].read(), in_library)
        self._follow(place, [("__class__", kind)])

    def _open_definition(self, place: StatePath, item: type | types.ModuleType) -> None:
        """A class or a Python module. Of a library's, only a class's methods are followed."""
        if is_user_defined(item):
            cell = self.cells[place] = WatchedNames(item)
            cell.names = self._names
            self._follow_mentioned(place, vars(item))
        elif isinstance(item, type) and _package(item) not in _INFRASTRUCTURE:
            methods = {k: v for k, v in vars(item).items() if callable(v) or _wrapped(v)}
            self._follow_mentioned(place, methods, in_library=True)
        if isinstance(item, type):
            self._follow(place, ((f"<{base.__name__}>", base) for base in item.__bases__))

    def _watch_globals(self, namespace: dict[str, Any], names: frozenset[str]) -> None:
        first = ((), f"the globals of {namespace.get('__name__')}"), WatchedNames(namespace)
        place, cell = self._globals.setdefault(id(namespace), first)
        self.cells[place] = cell
        cell.names |= names
        self._follow(place, ((name, namespace.get(name)) for name in sorted(names)))

    def _open_function(self, place: StatePath, function: types.FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        if is_own := is_user_code(code.co_filename):
            self._watch_globals(namespace, _globals_in(code))
        if is_own or _package(namespace.get("__name__")) not in _INFRASTRUCTURE:
            fresh = _names_in(code) - self._names
            self._names |= fresh
            for name in sorted(fresh):
                self._pending += self._unmentioned.pop(name, ())
        defaults = (
            ("__defaults__", function.__defaults__),
            ("__kwdefaults__", function.__kwdefaults__),
        )
        closure = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self._follow(place, chain(defaults, closure), in_library=not is_own)


class StateChange(NamedTuple):
    """What has happened to one container since a snapshot."""

    place: StatePath
    cell: WatchedContainer
    old: Contents
    new: Contents
    keys: list[Any]

    @property
    def addresses(self) -> list[StateAddress]:
        return [(id(self.cell.holder), key) for key in self.keys]


class StateSnapshot:
    """The contents of everything within a reach. Tensors count by their identity alone."""

    def __init__(self, reach: ReachableState) -> None:
        self.reach = reach
        self._contents = {place: cell.read() for place, cell in reach.cells.items()}
        # Most cells are empty tables or plain dictionaries, which can be compared at C speed.
        self._empty: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._rest: list[StatePath] = []
        for place, cell in reach.cells.items():
            if (
                type(cell) in (WatchedContainer, WatchedAttributes, WatchedSequence)
                and not self._contents[place]
            ):
                self._empty.append(cell.holder)
            elif type(cell) in (WatchedContainer, WatchedAttributes):
                self._dicts.append(cell.holder)
            else:
                self._rest.append(place)
        self._lengths, self._entries = list(map(len, self._dicts)), list(self._flattened())

    def _flattened(self) -> Iterator[Any]:
        return chain.from_iterable(chain(self._dicts, map(dict.values, self._dicts)))

    def _touched(self) -> Iterator[StateChange]:
        same = not any(self._empty) and list(map(len, self._dicts)) == self._lengths
        same = same and all(map(operator.is_, self._flattened(), self._entries))
        for place in self._rest if same else self._contents:
            cell, old = self.reach.cells[place], self._contents[place]
            if not is_untouched(old, new := cell.read()):
                by_value = isinstance(cell, (WatchedRng, WatchedArray))
                keys = differences(old, new) if by_value else _replaced(old, new)
                if keys := [key for key in keys if not _is_bookkeeping(key)]:
                    yield StateChange(place, cell, old, new, keys)

    def changes(self) -> list[StateChange]:
        """Leaves out entries that have been replaced by their equals."""
        found = (c._replace(keys=_unequal(c)) for c in self._touched())
        return [change for change in found if change.keys]

    def restore(self) -> None:
        for change in list(self._touched()):
            change.cell.write(change.old)

    def refreshed(self) -> StateSnapshot:
        """A snapshot of the present. It searches again only if there may be more to find."""
        if not (touched := list(self._touched())):
            return self
        held = (c.new.get(k) for c in touched if type(c.cell) is not WatchedRng for k in c.keys)
        return StateSnapshot(
            self.reach if all(map(_is_inert, held)) else ReachableState(self.reach.roots)
        )


def _replaced(old: Contents, new: Contents) -> list[Any]:
    return [key for key in old | new if old.get(key, MISSING) is not new.get(key, MISSING)]


def _unequal(change: StateChange) -> list[Any]:
    old, new = ({k: side[k] for k in change.keys if k in side} for side in (change.old, change.new))
    return differences(old, new)


def _is_inert(item: Any) -> bool:
    return issubclass(type(item), _INERT)


def _is_bookkeeping(key: Any) -> bool:
    return type(key) is str and key in compat.BOOKKEEPING


def _wrapped(item: Any) -> tuple[Any, ...]:
    """What a method, a property or a partial function calls, and on what."""
    kind = type(item)
    if issubclass(kind, functools.partial):
        return item.func, item.args, item.keywords
    if kind is property:
        return item.fget, item.fset
    if kind in (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod):
        return getattr(item, "__func__", None), getattr(item, "__self__", None)
    return ()


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """With its strings, since `getattr` takes one, and the names of the functions inside it."""
    inner = (_names_in(item) for item in code.co_consts if isinstance(item, types.CodeType))
    strings = (item for item in code.co_consts if isinstance(item, str) and item.isidentifier())
    return frozenset(chain(code.co_names, strings, *inner))


@functools.lru_cache(4096)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    inner = (_globals_in(item) for item in code.co_consts if isinstance(item, types.CodeType))
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return frozenset(chain(own, *inner))


def _package(item: type | str | None) -> str:
    name = item.__module__ if isinstance(item, type) else item
    return str(name).partition(".")[0]
