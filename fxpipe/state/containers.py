"""Reads, compares and writes every kind of mutable Python container as if it were a dictionary."""

from __future__ import annotations

import operator
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextvars import ContextVar, Token
from itertools import chain, repeat
from types import CellType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir import pytree
from fxpipe.state.sentinels import IteratorSentinel, VolatileSentinel

Contents = dict[Any, Any]  # a shallow copy of a container's entries
StateAddress = tuple[int, Any]  # one entry: (the id of its container's holder, its key)
MISSING: Any = object()
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class WatchedContainer:
    """Gives access to the entries of one mutable object, the `holder`."""

    # Whether entries are independent variables, as attributes are. Then one of them can change at
    # every step while the others stay guarded. Otherwise the container counts as one value.
    by_key = False

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def read(self) -> Contents:
        raise NotImplementedError

    def write(self, contents: Contents) -> None:
        """Makes the holder's entries equal to `contents`, in place."""
        raise NotImplementedError

    def is_reordered(self, old: Contents, new: Contents) -> bool:
        """Whether the order of the keys matters, and has changed."""
        return False

    def describe_write(self, key: Any) -> str:
        """Completes a message that begins with the module which has changed this entry."""
        return f"writes {key!r}" if self.by_key else f"changes a {type(self.holder).__name__}"


class WatchedDict(WatchedContainer):
    """A dictionary. Its order counts, since it may serve as a queue."""

    def read(self) -> Contents:
        return dict(self.holder) if self.holder else {}  # most are a module's empty hook tables

    def write(self, contents: Contents) -> None:
        now = self.read()
        stale = now if self.is_reordered(contents, now) else now.keys() - contents.keys()
        for key in stale:
            del self.holder[key]
        for key, item in contents.items():  # a `Counter`'s `update` would add
            self.holder[key] = item

    def is_reordered(self, old: Contents, new: Contents) -> bool:
        return not self.by_key and list(old) != list(new)[: len(old)]


class WatchedAttributes(WatchedDict):
    """An object's `__dict__`."""

    by_key = True


class WatchedNames(WatchedContainer):
    """A class, a Python module or its globals, of which only the entries in `names` are watched."""

    by_key = True

    def __init__(self, holder: Any) -> None:
        super().__init__(holder)
        self.names: set[str] = set()

    def read(self) -> Contents:
        entries = self.holder if isinstance(self.holder, dict) else vars(self.holder)
        return {name: entries[name] for name in self.names if name in entries}

    def write(self, contents: Contents) -> None:
        now = self.read()
        is_dict = isinstance(self.holder, dict)
        delete = operator.delitem if is_dict else delattr
        assign = operator.setitem if is_dict else setattr
        for name in now.keys() - contents.keys():
            # A submodule that was imported meanwhile stays: a second import would not put it back.
            if not issubclass(type(now[name]), ModuleType):
                delete(self.holder, name)
        for name, item in contents.items():
            if now.get(name, MISSING) is not item:
                assign(self.holder, name, item)


class WatchedSlots(WatchedContainer):
    """An object whose class declares `__slots__`."""

    by_key = True

    def read(self) -> Contents:
        return {key.name: item for key, item in pytree.contents(self.holder)}

    def write(self, contents: Contents) -> None:
        for name in self.read().keys() - contents.keys():
            object.__delattr__(self.holder, name)
        for name, item in contents.items():
            object.__setattr__(self.holder, name, item)


class WatchedSequence(WatchedContainer):
    """A list, a deque or a set. The keys are positions."""

    def read(self) -> Contents:
        return dict(enumerate(self.holder))

    def write(self, contents: Contents) -> None:
        self.holder.clear()
        add = self.holder.update if isinstance(self.holder, set) else self.holder.extend
        add(contents.values())


class WatchedClosureCell(WatchedContainer):
    """A variable that a closure has captured."""

    by_key = True

    def read(self) -> Contents:
        try:
            return {"variable": self.holder.cell_contents}
        except ValueError:  # not yet assigned
            return {}

    def write(self, contents: Contents) -> None:
        if contents:
            self.holder.cell_contents = contents["variable"]
        elif self.read():
            del self.holder.cell_contents


class WatchedContextVar(WatchedContainer):
    """A context variable. Unsetting one takes the token of the call that first set it, so this
    object can unset it only after having set it."""

    by_key = True
    _first_token: Token[Any] | None = None

    def read(self) -> Contents:
        try:
            return {self.holder.name: self.holder.get()}
        except LookupError:
            return {}

    def write(self, contents: Contents) -> None:
        if contents:
            token = self.holder.set(contents[self.holder.name])
            if token.old_value is Token.MISSING:
                self._first_token = token
        elif self._first_token:
            self.holder.reset(self._first_token)
            self._first_token = None


class WatchedArray(WatchedContainer):
    """A NumPy array, as one entry that holds its bytes."""

    def read(self) -> Contents:
        return {"values": self.holder.tobytes()}

    def write(self, contents: Contents) -> None:
        if isinstance(values := contents["values"], bytes) and values != self.holder.tobytes():
            self.holder.flat = np.frombuffer(values, self.holder.dtype)


class WatchedRng(WatchedContainer):
    """A random number generator. It is never guarded, since other code draws from it too."""

    def read(self) -> Contents:
        rng = self.holder
        if isinstance(rng, random.SystemRandom):
            return {}
        if isinstance(rng, np.random.Generator):
            return {"state": _RngState(rng.bit_generator.state)}
        return {"state": _RngState(rng.getstate() if hasattr(rng, "getstate") else rng.get_state())}

    def write(self, contents: Contents) -> None:
        rng, state = self.holder, contents["state"].state
        if isinstance(rng, np.random.Generator):
            rng.bit_generator.state = state
        elif hasattr(rng, "setstate"):
            rng.setstate(state)
        else:
            rng.set_state(state)

    def describe_write(self, key: Any) -> str:
        return "draws random numbers in Python"


class _RngState:
    """A generator's state, wrapped so that traversals stay out and comparisons go by value."""

    def __init__(self, state: Any) -> None:
        self.state = state

    def comparable(self) -> list[Any]:
        if isinstance(self.state, Tensor):
            return self.state.tolist()
        parts = self.state if isinstance(self.state, tuple) else [repr(self.state)]
        return [part.tobytes() if isinstance(part, np.ndarray) else part for part in parts]


def watch_container(item: Any) -> WatchedContainer | None:
    """Wraps a collection, a variable or a generator. None for all else, plain objects included."""
    kind = type(item)
    if issubclass(kind, dict):
        return WatchedDict(item)
    if issubclass(kind, (list, set, deque)):
        return WatchedSequence(item)
    if issubclass(kind, _GENERATORS) or item is random or item is np.random:
        return WatchedRng(item)
    if issubclass(kind, np.ndarray) and not item.dtype.hasobject:
        return WatchedArray(item)
    if kind is ContextVar:
        return WatchedContextVar(item)
    return WatchedClosureCell(item) if kind is CellType else None


def is_untouched(old: Contents, new: Contents) -> bool:
    """Whether each key has the very object that it had."""
    found = map(new.get, old, repeat(MISSING))
    return len(old) == len(new) and all(map(operator.is_, old.values(), found))


def differences(old: Contents, new: Contents) -> list[Any]:
    """The keys that were added, removed, or given a value that is not equal to the old one."""
    if is_untouched(old, new):
        return []
    return [key for key in old | new if not _is_equal(old.get(key, MISSING), new.get(key, MISSING))]


def _is_equal(old: Any, new: Any) -> bool:
    old, new = (item.hidden if type(item) is IteratorSentinel else item for item in (old, new))
    if old is new:
        return True
    if type(old) is _RngState:
        return old.comparable() == new.comparable()
    # A container may have been rebuilt with the same items, as by `self.x = []`.
    if type(old) is list and type(new) is list:
        return not differences(dict(enumerate(old)), dict(enumerate(new)))
    if type(old) is dict and type(new) is dict:
        return not differences(old, new)
    if VolatileSentinel in (type(old), type(new)):
        return False
    return pytree.identity_key(old) == pytree.identity_key(new)


class BulkCheck:
    """Tells whether any of many dictionaries and empty collections has been touched.

    Most watched containers are of these kinds, and the check runs at every step, so it is written
    to loop in C rather than in Python.
    """

    def __init__(self, holders: Iterable[Any]) -> None:
        self._empty: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        for holder in holders:
            (self._dicts if holder else self._empty).append(holder)
        self._lengths = list(map(len, self._dicts))
        self._entries = list(self._keys_and_values())

    def is_untouched(self) -> bool:
        """Whether all still hold the very objects that they did, in the same order."""
        if any(self._empty) or list(map(len, self._dicts)) != self._lengths:
            return False
        return all(map(operator.is_, self._keys_and_values(), self._entries))

    def _keys_and_values(self) -> Iterator[Any]:
        dicts = self._dicts
        return chain.from_iterable(chain(map(dict.keys, dicts), map(dict.values, dicts)))
