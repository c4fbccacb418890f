"""The Python state and the tensors that some code can reach, and snapshots of them.

The runtime uses these to catch writes during a step, and to copy them between processes. The walk
starts at a module or a function. It opens every module and collection, but of other objects,
classes and globals only the names that the code mentions. So it stays out of most of a trainer or
a data loader, which other threads change.
"""

from __future__ import annotations

import dis
import functools
import random
import sys
import threading
import types
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe.state.code_origin import is_user_code, is_user_defined
from fxpipe.state.containers import (
    MISSING,
    BulkCheck,
    Contents,
    WatchedArray,
    WatchedAttributes,
    WatchedContainer,
    WatchedDict,
    WatchedNames,
    WatchedRng,
    WatchedSequence,
    WatchedSlots,
    differences,
    is_untouched,
)
from fxpipe.state.traversal import MAX_ITEMS, StateWalker, is_inert, wrapped_parts

# The way to an object: (the path of its holder, a key). Unlike an id, it is equal in all processes.
StatePath = tuple[Any, ...]

# What these packages' code writes, such as a kernel cache or a queue, is not the model's state.
_INFRASTRUCTURE = sys.stdlib_module_names | {"torch", "triton", "numpy", "fxpipe"}
# The objects of these packages only hold the user's data.
_RECORD_PACKAGES = ("types", "argparse", "collections", "_thread")
_IMPLICIT_METHODS = (  # which run without being mentioned
    *("forward", "backward", "setup_context", "__call__", "__enter__", "__exit__", "__next__"),
    *("__getattr__", "__setattr__", "__getitem__", "__setitem__", "__iadd__"),
)


class _Route(NamedTuple):
    path: StatePath
    in_library: bool = False  # a library's object holds it, so another such object is not opened


class ReachableState(StateWalker[_Route]):
    """What the code of some named roots can reach, by `StatePath`."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        super().__init__()
        self.roots = roots
        self.paths: dict[int, StatePath] = {}  # of the objects, by their ids
        self.objects: dict[StatePath, Any] = {}
        self.containers: dict[StatePath, WatchedContainer] = {}
        self.tensors: dict[StatePath, Tensor] = {}  # other than the modules' parameters
        self._mentioned = set(_IMPLICIT_METHODS)
        # Attributes that are followed as soon as some code mentions their name.
        self._waiting: dict[str, list[tuple[Any, _Route]]] = {}
        self._globals: dict[int, tuple[StatePath, WatchedNames]] = {}  # by the namespace's id
        self._pending.extend((root, _Route(((), name))) for name, root in roots.items())
        self._walk()
        if "random" in self._mentioned:
            self._follow((), ((rng.__name__, rng) for rng in (random, np.random)))
            self._walk()

    def _follow(
        self, path: StatePath, entries: Iterable[tuple[Any, Any]], in_library: bool = False
    ) -> None:
        for index, (key, item) in enumerate(islice(entries, MAX_ITEMS)):
            if not is_inert(item):
                # A key such as a hook's number differs between processes; its position does not.
                step = key if type(key) is str else index
                self._pending.append((item, _Route((path, step), in_library)))

    def _follow_mentioned(
        self, path: StatePath, entries: Mapping[str, Any], in_library: bool = False
    ) -> None:
        for name, item in list(entries.items()):
            queue = self._pending if name in self._mentioned else self._waiting.setdefault(name, [])
            queue.append((item, _Route((path, name), in_library)))

    def _enter(self, item: Any, route: _Route) -> _Route | None:
        if id(item) in self.paths:
            return None
        self.paths[id(item)] = route.path
        self.objects[route.path] = item
        return route

    def _visit_tensor(self, tensor: Tensor, route: _Route) -> None:
        self.tensors[route.path] = tensor

    def _visit_module(self, module: nn.Module, route: _Route) -> None:
        self.containers[route.path] = WatchedAttributes(vars(module))
        entries = (entry for entry in vars(module).items() if entry[0] not in compat.BOOKKEEPING)
        self._follow(route.path, chain(entries, [("__class__", type(module))]))

    def _visit_container(self, container: WatchedContainer, route: _Route) -> None:
        self.containers[route.path] = container
        # The order of a set differs between processes, so its items have no path.
        if not _is_compared_by_value(container) and not isinstance(container.holder, set):
            self._follow(route.path, container.read().items(), route.in_library)

    def _visit_tuple(self, items: tuple[Any, ...], route: _Route) -> None:
        self._follow(route.path, enumerate(items), route.in_library)

    def _visit_wrapper(self, parts: tuple[Any, ...], route: _Route) -> None:
        self._follow(route.path, enumerate(parts))

    def _visit_definition(self, definition: type | types.ModuleType, route: _Route) -> None:
        """Of a library's definitions, only the methods of a class are followed."""
        if is_user_defined(definition):
            container = self.containers[route.path] = WatchedNames(definition)
            container.names = self._mentioned  # shared, since it goes on growing
            self._follow_mentioned(route.path, vars(definition))
        elif isinstance(definition, type) and _package(definition) not in _INFRASTRUCTURE:
            methods = {k: v for k, v in vars(definition).items() if callable(v) or wrapped_parts(v)}
            self._follow_mentioned(route.path, methods, in_library=True)
        if isinstance(definition, type):
            bases = ((f"<{base.__name__}>", base) for base in definition.__bases__)
            self._follow(route.path, bases)

    def _visit_function(self, function: types.FunctionType, route: _Route) -> None:
        code, namespace = function.__code__, function.__globals__
        is_users = is_user_code(code.co_filename)
        if is_users:
            self._watch_globals(namespace, _globals_in(code))
        if is_users or _package(namespace.get("__name__")) not in _INFRASTRUCTURE:
            new_names = _names_in(code) - self._mentioned
            self._mentioned |= new_names
            for name in sorted(new_names):
                self._pending += self._waiting.pop(name, ())
        defaults = {
            "__defaults__": function.__defaults__,
            "__kwdefaults__": function.__kwdefaults__,
        }
        closure = zip(code.co_freevars, function.__closure__ or (), strict=True)
        self._follow(route.path, chain(defaults.items(), closure), in_library=not is_users)

    def _visit_object(self, item: Any, route: _Route) -> None:
        kind = type(item)
        is_users = is_user_defined(kind)
        if route.in_library and not is_users:
            return
        holds_user_data = is_users or _package(kind) in _RECORD_PACKAGES
        if not holds_user_data and _package(kind) in _INFRASTRUCTURE:
            return
        container: WatchedContainer
        if kind.__dictoffset__ or issubclass(kind, threading.local):
            container = WatchedAttributes(vars(item))
        elif hasattr(kind, "__slots__"):
            container = WatchedSlots(item)
        else:
            return
        self.containers[route.path] = container
        self._follow_mentioned(route.path, container.read(), in_library=not holds_user_data)
        self._follow(route.path, [("__class__", kind)])

    def _watch_globals(self, namespace: dict[str, Any], names: frozenset[str]) -> None:
        if id(namespace) not in self._globals:
            path: StatePath = (), f"the globals of {namespace.get('__name__')}"
            self._globals[id(namespace)] = path, WatchedNames(namespace)
        path, container = self._globals[id(namespace)]
        self.containers[path] = container
        container.names |= names
        self._follow(path, ((name, namespace.get(name)) for name in sorted(names)))


class StateChange(NamedTuple):
    """What has happened to one container since a snapshot."""

    path: StatePath
    container: WatchedContainer
    old: Contents
    new: Contents
    keys: list[Any]  # of the entries that differ


class StateSnapshot:
    """The contents of all containers of a `ReachableState`. Tensors count by identity alone."""

    def __init__(self, reachable: ReachableState) -> None:
        self.reachable = reachable
        self._contents = {path: each.read() for path, each in reachable.containers.items()}
        self._checked_singly: list[StatePath] = []
        in_bulk = []
        for path, container in reachable.containers.items():
            is_empty_sequence = type(container) is WatchedSequence and not self._contents[path]
            if is_empty_sequence or isinstance(container, WatchedDict):
                in_bulk.append(container.holder)
            else:
                self._checked_singly.append(path)
        self._bulk = BulkCheck(in_bulk)

    def changes(self) -> list[StateChange]:
        """What has changed since. Entries that were replaced by their equals are left out."""
        found = (change._replace(keys=_unequal_keys(change)) for change in self._touched())
        return [change for change in found if change.keys]

    def restore(self) -> None:
        for change in list(self._touched()):
            change.container.write(change.old)

    def refreshed(self) -> StateSnapshot:
        """A snapshot of the present. It walks again only if new objects may have been attached."""
        if not (touched := list(self._touched())):
            return self
        stored = (
            change.new.get(key)
            for change in touched
            if type(change.container) is not WatchedRng
            for key in change.keys
        )
        if all(map(is_inert, stored)):
            return StateSnapshot(self.reachable)
        return StateSnapshot(ReachableState(self.reachable.roots))

    def _touched(self) -> Iterator[StateChange]:
        """The containers in which some entry is another object than it was."""
        for path in self._checked_singly if self._bulk.is_untouched() else self._contents:
            container = self.reachable.containers[path]
            old, new = self._contents[path], container.read()
            if is_untouched(old, new):
                continue
            compare = differences if _is_compared_by_value(container) else _replaced_keys
            if keys := [key for key in compare(old, new) if not _is_bookkeeping(key)]:
                yield StateChange(path, container, old, new, keys)


def _is_compared_by_value(container: WatchedContainer) -> bool:
    """Whether each `read` makes new objects, which say nothing by their identity."""
    return isinstance(container, (WatchedRng, WatchedArray))


def _replaced_keys(old: Contents, new: Contents) -> list[Any]:
    return [key for key in old | new if old.get(key, MISSING) is not new.get(key, MISSING)]


def _unequal_keys(change: StateChange) -> list[Any]:
    old = {key: change.old[key] for key in change.keys if key in change.old}
    new = {key: change.new[key] for key in change.keys if key in change.new}
    return differences(old, new)


def _is_bookkeeping(key: Any) -> bool:
    return type(key) is str and key in compat.BOOKKEEPING


@functools.lru_cache(4096)
def _names_in(code: types.CodeType) -> frozenset[str]:
    """The names that code and its inner functions mention. Strings count, for `getattr`."""
    inner = (_names_in(item) for item in code.co_consts if isinstance(item, types.CodeType))
    strings = (item for item in code.co_consts if isinstance(item, str) and item.isidentifier())
    return frozenset(chain(code.co_names, strings, *inner))


@functools.lru_cache(4096)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    """The globals that code and its inner functions load, store or delete."""
    inner = (_globals_in(item) for item in code.co_consts if isinstance(item, types.CodeType))
    own = (step.argval for step in dis.get_instructions(code) if step.opname.endswith("_GLOBAL"))
    return frozenset(chain(own, *inner))


def _package(item: type | str | None) -> str:
    """The top-level package of a class, or of a module's name."""
    name = item.__module__ if isinstance(item, type) else item
    return str(name).partition(".")[0]
