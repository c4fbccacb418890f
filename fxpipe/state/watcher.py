"""Watches Python state while a model is traced, probed or replayed.

Comparing the watched containers across a run finds its side effects, and restoring them undoes it.
"""

from __future__ import annotations

import inspect
import io
import logging
import random
import sys
import types
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe.state.code_origin import is_user_code, is_user_defined
from fxpipe.state.containers import (
    MISSING,
    Contents,
    StateAddress,
    WatchedArray,
    WatchedAttributes,
    WatchedContainer,
    WatchedDict,
    WatchedNames,
    WatchedRng,
    WatchedSlots,
    differences,
    is_untouched,
)
from fxpipe.state.sentinels import IteratorSentinel, VolatileSentinel
from fxpipe.state.traversal import MAX_ITEMS, StateWalker

SavedContents = Mapping[int, Contents]  # of each container, by the id of its holder

_DEPTH = 5  # objects followed from a module or a function; deeper ones only if code names them
_SHADOWED_BUILTINS = {"len", "isinstance", "type", "print"}  # globals that tracing adds and removes
_UNWATCHED = (logging.Logger, VolatileSentinel, IteratorSentinel)


class StateWatcher(StateWalker[int]):
    """The containers that some objects lead to, with the contents that each had when it was found.

    Containers are keyed by the id of their holder. An object's route is the depth left below it.
    """

    def __init__(self, *roots: Any, known: Container[int] = ()) -> None:
        """Watches what the roots lead to, apart from the objects whose ids are `known`."""
        super().__init__()
        self.containers: dict[int, WatchedContainer] = {}
        self.initial: dict[int, Contents] = {}
        # Tensors whose `.data` was replaced inside a sandbox, each with its former `.data`.
        self.rebound: list[tuple[Tensor, Tensor]] = []
        self._seen: dict[int, Any] = {}
        self._known = known
        self._too_deep: list[Any] = []
        self._definitions: list[Any] = []  # the classes and Python modules that were met
        self._with_iterators: set[int] = set()
        self._hides_iterators = False
        for root in roots:
            self._watch(root)

    @classmethod
    def around(cls, *roots: Any) -> StateWatcher:
        """Also watches what any model can reach: the global generators and module hooks."""
        state = cls(*roots, *compat.GLOBAL_HOOKS)
        for rng in (random, np.random):
            state._add(WatchedRng(rng))
        return state

    # Finding containers

    def holds(self, item: Any) -> bool:
        """Whether the watched state referred to this object when it was walked."""
        return id(item) in self._seen

    def watch_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Watches what a function that is about to run mentions: globals, the attributes of classes
        and Python modules, and objects at any depth."""
        holders: list[Any] = [namespace, *self._definitions]
        helpers: list[types.FunctionType] = []
        for holder in holders:  # which grows as classes and modules are mentioned
            for item in self._watch_names(holder, code.co_names):
                if not issubclass(type(item), (type, types.ModuleType)):
                    self._watch(item)
                elif item not in holders and not _is_library_definition(item):
                    holders.append(item)
                if inspect.isfunction(item):
                    helpers.append(item)
        for helper in helpers:  # which a later call may be the first to run
            if is_user_code(helper.__code__.co_filename):
                self.watch_code(helper.__code__, helper.__globals__)
        self._deepen({*code.co_names, *(c for c in code.co_consts if isinstance(c, str))})

    def adopt(self, address: StateAddress, container: WatchedContainer) -> None:
        """Watches an entry that another walk has found."""
        key, name = address
        own = self.containers.get(key) or self._add(type(container)(container.holder))
        if isinstance(own, WatchedNames):
            own.names.add(name)
            self.initial[key] = own.read()

    def reachable_from(self, *roots: Any) -> set[int]:
        """The watched containers that code can reach through these objects or through globals."""
        namespaces = {k for k, each in self.containers.items() if isinstance(each, WatchedNames)}
        global_values = (item for key in namespaces for item in self.initial[key].values())
        reached = StateWatcher(*roots, *global_values).containers
        return namespaces | (reached.keys() & self.containers.keys())

    def containers_at(
        self, addresses: Iterable[StateAddress]
    ) -> dict[StateAddress, WatchedContainer]:
        """The container of each address, in the order of the walk, which all processes share."""
        if not (wanted := list(addresses)):
            return {}
        order = {key: index for index, key in enumerate(self.containers)}
        wanted.sort(key=lambda address: order[address[0]])
        return {address: self.containers[address[0]] for address in wanted}

    def _watch(self, root: Any) -> None:
        self._pending.append((root, _DEPTH))
        self._walk()

    def _watch_names(self, holder: Any, names: Iterable[str]) -> Iterable[Any]:
        """Watches more entries of a namespace, and returns their values."""
        container = self.containers.get(id(holder)) or self._add(WatchedNames(holder))
        if not isinstance(container, WatchedNames):  # all of it is watched already
            return ()
        new_names = set(names) - container.names - _SHADOWED_BUILTINS
        container.names |= new_names
        found = {name: item for name, item in container.read().items() if name in new_names}
        self.initial[id(holder)].update(found)
        self._note_iterators(container, found.values())
        return found.values()

    def _deepen(self, names: set[str]) -> None:
        """Goes on from each object that lay too deep and that is stored under one of `names`."""
        while self._too_deep:
            too_deep = set(map(id, self._too_deep))
            filled = filter(None, self.initial.values())
            named = (contents[name] for contents in filled for name in names & contents.keys())
            found = {id(item): item for item in named if id(item) in too_deep}
            if not found:
                break
            self._too_deep = [item for item in self._too_deep if id(item) not in found]
            for item in found.values():
                self._watch(item)

    def _add(self, container: WatchedContainer) -> WatchedContainer:
        key = id(container.holder)
        self.containers[key] = container
        self.initial[key] = container.read()
        self._note_iterators(container, self.initial[key].values())
        return container

    def _follow(self, children: Iterable[Any], depth: int) -> None:
        self._pending.extend([(child, depth) for child in children])

    def _enter(self, item: Any, depth: int) -> int | None:
        if id(item) in self._seen or id(item) in self._known or issubclass(type(item), _UNWATCHED):
            return None
        depth = _DEPTH if isinstance(item, nn.Module) else depth - 1
        if depth < 0:
            self._too_deep.append(item)
            return None
        self._seen[id(item)] = item
        return depth

    def _visit_container(self, container: WatchedContainer, depth: int) -> None:
        items = self.initial[id(self._add(container).holder)].values()
        self._follow(items if type(container) is WatchedDict else islice(items, MAX_ITEMS), depth)

    def _visit_tuple(self, items: tuple[Any, ...], depth: int) -> None:
        self._follow(items[:MAX_ITEMS], depth)

    def _visit_definition(self, definition: type | types.ModuleType, depth: int) -> None:
        if definition not in self._definitions and not _is_library_definition(definition):
            self._definitions.append(definition)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        closure = function.__closure__ or ()
        self._follow((*closure, function.__defaults__, function.__kwdefaults__), depth)

    def _visit_object(self, item: Any, depth: int) -> None:
        kind = type(item)
        if inspect.isroutine(item):  # a descriptor, such as a function under `lru_cache`
            self._follow((getattr(item, "__self__", None), getattr(item, "__func__", None)), depth)
        elif vars(kind).get("__slots__") and is_user_defined(kind):
            self._visit_container(WatchedSlots(item), depth)
        elif hasattr(item, "__dict__") and not isinstance(item, Tensor):
            classes = [c for c in kind.__mro__ if c not in self._definitions and is_user_defined(c)]
            self._definitions += classes
            attributes = self._add(WatchedAttributes(vars(item))).holder
            self._follow((v for k, v in attributes.items() if k != compat.CALL_OVERRIDE), depth)
            for cls in classes:
                self._follow(filter(inspect.isfunction, vars(cls).values()), depth)

    # Comparing and restoring

    def snapshot(self) -> dict[int, Contents]:
        return {key: container.read() for key, container in self.containers.items()}

    def changes(
        self, snapshot: SavedContents, among: Iterable[int] | None = None
    ) -> set[StateAddress]:
        """The entries that differ from a snapshot, in all containers or in those `among`."""
        touched = self._touched(snapshot, among)
        return {(key, name) for key, old, new in touched for name in differences(old, new)}

    def values_at(self, addresses: set[StateAddress]) -> dict[StateAddress, Any]:
        """The present value of each entry, or None if it has been removed."""
        contents = {key: self.containers[key].read() for key in {key for key, _ in addresses}}
        return {(key, name): contents[key].get(name) for key, name in addresses}

    def restore(self, snapshot: SavedContents, among: Iterable[int] | None = None) -> None:
        """Writes a snapshot back. A container that was found later gets its initial contents."""
        for key, old, _ in self._touched(snapshot, among):
            self.containers[key].write(old)
        self._swap_iterators()

    def describe(self, address: StateAddress) -> str:
        """Completes a message that begins with the module which has changed this entry."""
        key, name = address
        return self.containers[key].describe_write(name)

    @contextmanager
    def sandbox(self) -> Iterator[None]:
        """Lets real code run on the real values, volatile ones included, and undoes its writes."""
        before, rebound_before = self.snapshot(), len(self.rebound)
        self.reveal_volatile()
        try:
            yield
        finally:
            self.restore(before)
            while len(self.rebound) > rebound_before:
                tensor, former = self.rebound.pop()
                tensor.data = former

    def _touched(
        self, snapshot: SavedContents, among: Iterable[int] | None
    ) -> Iterator[tuple[int, Contents, Contents]]:
        """The containers that hold other objects than they did, with old and new contents."""
        for key in self.containers if among is None else among:
            container = self.containers[key]
            old, new = snapshot.get(key, self.initial[key]), container.read()
            if type(container) is WatchedNames:  # a name first watched since was there all along
                old = self.initial[key] | old
            if (old or new) and (not is_untouched(old, new) or container.is_reordered(old, new)):
                yield key, old, new

    # Sentinels

    def hide_volatile(self, addresses: Iterable[StateAddress]) -> None:
        """Puts a `VolatileSentinel` at each address. A collection gets one for every item."""
        for key, name in addresses:
            container = self.containers[key]
            holds_values_only = isinstance(container, (WatchedRng, WatchedArray))
            if holds_values_only or isinstance(container.holder, set):  # no place for a sentinel
                continue
            contents = container.read()
            entries = [name] if container.by_key else [*contents, name]
            label = name if container.by_key else "a collection"
            for entry in entries:
                if type(old := contents.get(entry, MISSING)) is not VolatileSentinel:
                    contents[entry] = VolatileSentinel(old, label)
            container.write(contents)

    def reveal_volatile(self, among: Iterable[int] | None = None) -> None:
        """Undoes `hide_volatile`, in all containers or in those `among`."""
        for key in self.containers if among is None else among:
            container = self.containers[key]
            contents = container.read()
            if VolatileSentinel in map(type, contents.values()):
                real = {
                    name: item.hidden if type(item) is VolatileSentinel else item
                    for name, item in contents.items()
                }
                container.write({name: item for name, item in real.items() if item is not MISSING})

    @contextmanager
    def hiding_iterators(self) -> Iterator[None]:
        """Inside, each watched iterator that cannot be rewound is an `IteratorSentinel`."""
        outer, self._hides_iterators = self._hides_iterators, True
        self._swap_iterators()
        try:
            yield
        finally:
            self._hides_iterators = outer
            self._swap_iterators()

    def find_iterators(self) -> None:
        """Looks for iterators that have been stored in the containers since those were found."""
        for container in self.containers.values():
            self._note_iterators(container, container.read().values())

    def _note_iterators(self, container: WatchedContainer, items: Iterable[Any]) -> None:
        if has_native_iterator(items):
            self._with_iterators.add(id(container.holder))
            self._swap_iterators()

    def _swap_iterators(self) -> None:
        """Puts sentinels in place of the iterators, or the reverse, as `_hides_iterators` says."""
        for key in self._with_iterators:
            contents = self.containers[key].read()
            if self._hides_iterators:
                swapped = {k: IteratorSentinel(v) for k, v in contents.items() if _must_hide(v)}
            else:
                swapped = {k: v.hidden for k, v in contents.items() if type(v) is IteratorSentinel}
            if swapped:
                self.containers[key].write(contents | swapped)


def has_native_iterator(items: Iterable[Any]) -> bool:
    """Whether one of the items is an iterator whose position cannot be watched.

    One whose class is written in Python keeps its position in attributes, and so does not count.
    """
    methods = (getattr(kind, "__next__", None) for kind in set(map(type, items)))
    return any(method and not inspect.isfunction(method) for method in methods)


def _must_hide(item: Any) -> bool:
    """An open file is an iterator too, but one that can be written is most likely a log."""
    if not has_native_iterator([item]):
        return False
    return not isinstance(item, io.IOBase) or not (item.closed or item.writable())


def _is_library_definition(item: type | types.ModuleType) -> bool:
    """Whether it is any library's class, or a module of Python, torch or fxpipe."""
    if isinstance(item, type):
        return not is_user_defined(item)
    package = item.__name__.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("torch", "fxpipe")
