"""Mutable Python containers of every kind, each read, compared and written in one way."""

from __future__ import annotations

import operator
import random
import threading
from collections import deque
from contextvars import ContextVar
from itertools import repeat
from types import CellType, ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir.graph import Untraceable
from fxpipe.ir.pytree import Sealed, contents, identity_key

Contents = dict[Any, Any]
StateAddress = tuple[int, Any]  # (id of the container, key)
MISSING: Any = object()
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class WatchedContainer:
    """A mutable container, read and written as a dictionary."""

    by_key = False  # whether one entry can change every step while the others stay guarded

    def __init__(self, holder: Any) -> None:
        self.holder = holder

    def read(self) -> Contents:
        return dict(self.holder) if self.holder else {}  # most are a module's empty tables

    def is_reordered(self, old: Contents, new: Contents) -> bool:
        """A dictionary may serve as a queue."""
        return type(self) is WatchedContainer and list(old) != list(new)[: len(old)]

    def write(self, contents: Contents) -> None:
        now = self.read()
        for key in now if self.is_reordered(contents, now) else now.keys() - contents.keys():
            del self.holder[key]
        for key, item in contents.items():  # a `Counter`'s `update` would add
            self.holder[key] = item


class WatchedAttributes(WatchedContainer):
    by_key = True


class WatchedNames(WatchedAttributes):
    """The entries of a class or a Python module that running code mentions."""

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self.names: set[str] = set()

    def read(self) -> Contents:
        entries = self.holder if isinstance(self.holder, dict) else vars(self.holder)
        return {name: entries[name] for name in self.names if name in entries}

    def write(self, contents: Contents) -> None:
        now, is_dict = self.read(), isinstance(self.holder, dict)
        for name in now.keys() - contents.keys():
            if not issubclass(type(now[name]), ModuleType):  # which no second import would put back
                (operator.delitem if is_dict else delattr)(self.holder, name)
        for name, item in contents.items():
            if now.get(name, MISSING) is not item:
                (operator.setitem if is_dict else setattr)(self.holder, name, item)


class WatchedSlots(WatchedAttributes):
    """An object whose class declares `__slots__`."""

    def read(self) -> Contents:
        return {step.name: item for step, item in contents(self.holder)}

    def write(self, contents: Contents) -> None:
        for name in self.read().keys() - contents.keys():
            object.__delattr__(self.holder, name)
        for name, item in contents.items():
            object.__setattr__(self.holder, name, item)


class WatchedSequence(WatchedContainer):
    def read(self) -> Contents:
        return dict(enumerate(self.holder))

    def write(self, contents: Contents) -> None:
        self.holder.clear()
        add = self.holder.update if isinstance(self.holder, set) else self.holder.extend
        add(contents.values())


class WatchedClosureCell(WatchedAttributes):
    """A closure's variable."""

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


class WatchedContextVar(WatchedAttributes):
    """A context variable. Only whoever first set it in a context can unset it there."""

    _first_set: Any = None  # the token, if that was this cell

    def read(self) -> Contents:
        try:
            return {self.holder.name: self.holder.get()}
        except LookupError:
            return {}

    def write(self, contents: Contents) -> None:
        if contents:
            token = self.holder.set(contents[self.holder.name])
            self._first_set = token if token.old_value is token.MISSING else self._first_set
        elif self._first_set:
            self.holder.reset(self._first_set)
            self._first_set = None


class WatchedArray(WatchedContainer):
    def read(self) -> Contents:
        return {"values": self.holder.tobytes()}

    def write(self, contents: Contents) -> None:
        if isinstance(values := contents["values"], bytes) and values != self.holder.tobytes():
            self.holder.flat = np.frombuffer(values, self.holder.dtype)


class WatchedRng(WatchedContainer):
    """A source of random numbers. Others draw from it too, so it is never guarded."""

    def read(self) -> Contents:
        source = self.holder
        if isinstance(source, random.SystemRandom):
            return {}
        if isinstance(source, np.random.Generator):
            return {"state": _Drawn(source.bit_generator.state)}
        get = source.getstate if hasattr(source, "getstate") else source.get_state
        return {"state": _Drawn(get())}

    def write(self, contents: Contents) -> None:
        source, state = self.holder, contents["state"].state
        if isinstance(source, np.random.Generator):
            source.bit_generator.state = state
        else:
            (source.setstate if hasattr(source, "setstate") else source.set_state)(state)


def watch_container(item: Any) -> WatchedContainer | None:
    """For a container or a source of random numbers, and not for an object with attributes."""
    kind = type(item)
    if issubclass(kind, dict):
        return WatchedContainer(item)
    if issubclass(kind, (list, set, deque)):
        return WatchedSequence(item)
    if issubclass(kind, _GENERATORS) or item is random or item is np.random:
        return WatchedRng(item)
    if issubclass(kind, np.ndarray) and not item.dtype.hasobject:
        return WatchedArray(item)
    if kind is ContextVar:
        return WatchedContextVar(item)
    return WatchedClosureCell(item) if kind is CellType else None


class _Drawn:
    def __init__(self, state: Any) -> None:
        self.state = state

    def key(self) -> Any:
        if isinstance(self.state, Tensor):
            return self.state.tolist()
        parts = self.state if isinstance(self.state, tuple) else [repr(self.state)]
        return [part.tobytes() if isinstance(part, np.ndarray) else part for part in parts]


def _same(old: Any, new: Any) -> bool:
    old, new = (item.hidden if type(item) is IteratorSentinel else item for item in (old, new))
    if old is new:
        return True
    if type(old) is _Drawn:
        return old.key() == new.key()
    if type(old) in (list, dict) and type(new) is type(old):  # rebuilt, as by `self.x = []`
        return not differences(*(dict(enumerate(c)) if type(c) is list else c for c in (old, new)))
    return VolatileSentinel not in (type(old), type(new)) and identity_key(old) == identity_key(new)


def is_untouched(old: Contents, new: Contents) -> bool:
    """Whether each key has the very object that it had."""
    found = map(new.get, old, repeat(MISSING))
    return len(old) == len(new) and all(map(operator.is_, old.values(), found))


def differences(old: Contents, new: Contents) -> list[Any]:
    if is_untouched(old, new):
        return []
    return [key for key in old | new if not _same(old.get(key, MISSING), new.get(key, MISSING))]


class VolatileSentinel(Sealed):
    """Stands in for a value that differs from step to step: code that reads it is not traced."""

    def __init__(self, hidden: Any, name: Any) -> None:
        self.hidden, self.name = hidden, name

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Untraceable(f"reads {self.name!r}, which changes from step to step")

    __getattr__ = __call__ = __bool__ = __len__ = __iter__ = __getitem__ = __contains__ = refuse
    __int__ = __float__ = __index__ = __format__ = __str__ = __neg__ = __abs__ = refuse
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __hash__ = refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = refuse
    __class__ = property(refuse)  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise Untraceable("reads a value that changes from step to step")


class IteratorSentinel(Sealed):
    """Stands in for an iterator, which cannot be wound back, in a run that may be undone."""

    def __init__(self, hidden: Any) -> None:
        self.hidden, self._thread = hidden, threading.get_ident()

    def _use(self) -> Any:
        if threading.get_ident() == self._thread:
            raise Untraceable("advances an iterator")
        return self.hidden

    def __iter__(self) -> IteratorSentinel:
        return self

    def __next__(self) -> Any:
        return next(self._use())

    def __getattr__(self, name: str) -> Any:
        return getattr(self._use(), name)
