"""The Python state that a model's code can reach: attributes, closures, globals and generators.

One set of watched containers serves three ends. Comparing it across a trace finds side effects,
restoring it undoes them, and comparing it before each call says whether a trace still holds.
"""

from __future__ import annotations

import functools
import inspect
import logging
import operator
import random
import site
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxpipe import torch_internals as internals
from fxpipe.tracer.cells import (
    MISSING,
    Address,
    Array,
    Cell,
    Contents,
    ContextValue,
    Items,
    Mentioned,
    Namespace,
    Poison,
    RandomSource,
    Slots,
    Variable,
    differences,
    is_untouched,
)
from fxpipe.tracer.structure import PLAIN, PLAIN_TORCH, SYMBOLIC

_DEPTH = 5  # containers and objects followed from a module, function or argument
_WIDTH = 1000  # items followed in each
_LIBRARIES = (
    *site.getsitepackages(),
    site.getusersitepackages(),
    sysconfig.get_path("stdlib"),
    str(Path(torch.__file__).parent),
    str(Path(__file__).parents[1]) + "/",
    "<frozen",
)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_UNWATCHED = (*PLAIN, *PLAIN_TORCH, logging.Logger, torch.optim.Optimizer)


def is_user_code(filename: str) -> bool:
    return not filename.startswith(_LIBRARIES)


class State:
    def __init__(self, *roots: Any) -> None:
        self.cells: dict[int, Cell] = {}
        self.initial: dict[int, Contents] = {}
        self.rebound: list[tuple[Tensor, Tensor]] = []  # in a sandbox, each with its former `.data`
        self._seen: dict[int, Any] = {}
        self._real: dict[Address, Any] = {}
        self._classes: list[type] = []
        for root in roots:
            self.watch(root)

    @classmethod
    def around(cls, *roots: Any) -> State:
        """Also watches what any model can reach: the global generators and hooks."""
        state = cls(*roots, *internals.GLOBAL_HOOKS)
        for source in (random, np.random):
            state._add(RandomSource(source))
        return state

    def holds(self, item: Any) -> bool:
        return id(item) in self._seen

    def watch(self, root: Any) -> None:
        pending = deque([(root, _DEPTH)])
        while pending:
            item, depth = pending.popleft()
            if type(item) is Poison or isinstance(item, _UNWATCHED) or id(item) in self._seen:
                continue
            self._seen[id(item)] = item
            depth = _DEPTH if isinstance(item, nn.Module) else depth - 1
            if depth >= 0:
                pending.extend((child, depth) for child in self._open(item))

    def watch_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """Watches the globals and class attributes that a function about to run may use."""
        holders: list[Any] = [namespace, *self._classes]
        for holder in holders:
            cell = self.cells.get(id(holder)) or self._add(Mentioned(holder))
            if not isinstance(cell, Mentioned):
                continue
            fresh = set(code.co_names) - cell.names
            cell.names |= fresh
            found = {name: item for name, item in cell.read().items() if name in fresh}
            self.initial[id(holder)].update(found)
            for item in found.values():
                if type(item) is not Poison and isinstance(item, (type, types.ModuleType)):
                    holders += [item] if _is_users(item) and item not in holders else []
                else:
                    self.watch(item)

    def _add(self, cell: Cell) -> Cell:
        self.cells[id(cell.holder)], self.initial[id(cell.holder)] = cell, cell.read()
        return cell

    def _open(self, item: Any) -> Iterable[Any]:
        """Starts to watch `item`, and returns what it refers to."""
        if isinstance(item, _GENERATORS):
            cell: Cell = RandomSource(item)
        elif isinstance(item, np.ndarray) and not item.dtype.hasobject:
            cell = Array(item)
        elif isinstance(item, dict):
            cell = Cell(item)
        elif isinstance(item, (list, set, deque)):
            cell = Items(item)
        elif isinstance(item, types.CellType):
            cell = Variable(item)
        elif isinstance(item, ContextVar):
            cell = ContextValue(item)
        elif isinstance(item, (tuple, functools.partial)) or inspect.isroutine(item):
            return _captured(item)
        elif vars(type(item)).get("__slots__") and _is_users(type(item)):
            cell = Slots(item)
        elif hasattr(item, "__dict__") and not isinstance(item, (type, types.ModuleType, Tensor)):
            cell = Namespace(vars(item))
            classes = [c for c in type(item).__mro__ if c not in self._classes and _is_users(c)]
            self._classes += classes
            self._add(cell)
            methods = (m for c in classes for m in vars(c).values() if inspect.isfunction(m))
            own = (v for k, v in cell.holder.items() if k != internals.CALL_OVERRIDE)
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
            if type(cell) is Mentioned:  # what was first seen since has been there all along
                old = self.initial[key] | old
            if (old or new) and not is_untouched(old, new):
                yield key, old, new

    def changes(self, snapshot: Mapping[int, Contents], among: Any = None) -> set[Address]:
        touched = self._touched(snapshot, self.cells if among is None else among)
        return {(key, name) for key, old, new in touched for name in differences(old, new)}

    def restore(self, snapshot: Mapping[int, Contents]) -> None:
        for key, old, _ in self._touched(snapshot, self.cells):
            self.cells[key].write(old)

    def adopt(self, address: Address, cell: Cell) -> None:
        """Watches an address that an earlier trace came upon."""
        key, name = address
        mine = self.cells.get(key) or self._add(type(cell)(cell.holder))
        if isinstance(mine, Mentioned):
            mine.names.add(name)
            self.initial[key] = mine.read()

    def cells_at(self, addresses: Iterable[Address]) -> dict[Address, Cell]:
        """In the order in which they were found, which is the same in every process."""
        wanted = list(addresses)
        order = {key: index for index, key in enumerate(self.cells if wanted else ())}
        return {a: self.cells[a[0]] for a in sorted(wanted, key=lambda a: order[a[0]])}

    def poison(self, addresses: Iterable[Address]) -> None:
        for key, name in addresses:
            cell = self.cells[key]
            if not isinstance(cell, (RandomSource, Array)) and not isinstance(cell.holder, set):
                contents = cell.read()
                for entry in [name] if cell.by_key else [*contents, name]:
                    if type(old := contents.get(entry, MISSING)) is not Poison:
                        contents[entry] = Poison(old, entry if cell.by_key else "a collection")
                cell.write(contents)

    def substitute(self, address: Address, symbolic: Any) -> None:
        """Stands a symbolic number in for a real one, until `cure`."""
        key, name = address
        self._real[address] = (contents := self.cells[key].read())[name]
        self.cells[key].write(contents | {name: symbolic})

    def cure(self) -> None:
        for (key, name), real in self._real.items():
            if type((contents := self.cells[key].read()).get(name)) in SYMBOLIC:
                self.cells[key].write(contents | {name: real})
        for cell in self.cells.values():
            if Poison in map(type, (contents := cell.read()).values()):
                real = {k: v.hidden if type(v) is Poison else v for k, v in contents.items()}
                cell.write({k: v for k, v in real.items() if v is not MISSING})

    @contextmanager
    def sandbox(self) -> Iterator[None]:
        """Lets real code run on the real values, and undoes what it did."""
        outside, earlier = self.snapshot(), len(self.rebound)
        self.cure()
        try:
            yield
        finally:
            self.restore(outside)
            while len(self.rebound) > earlier:
                tensor, former = self.rebound.pop()
                tensor.data = former

    def describe(self, address: Address) -> str:
        cell, name = self.cells[address[0]], address[1]
        if isinstance(cell, RandomSource):
            return "draws random numbers in Python"
        return f"writes {name!r}" if cell.by_key else f"changes a {type(cell.holder).__name__}"


class Guard:
    """Says whether the watched state is still what it was when this was made."""

    def __init__(self, state: State, volatile: set[Address]) -> None:
        self._volatile = volatile
        loose = {key for key, _ in volatile}
        self._cells = {
            key: (cell, cell.read())
            for key, cell in state.cells.items()
            if not isinstance(cell, RandomSource) and (cell.by_key or key not in loose)
        }
        # Most cells are plain dictionaries, which can be compared together at C speed.
        plain = {k for k, (c, _) in self._cells.items() if type(c) in (Cell, Namespace)} - loose
        self._dicts = [self._cells[key][0].holder for key in plain]
        self._lengths = list(map(len, self._dicts))
        self._entries = list(self._current())
        self._rest = self._cells.keys() - plain

    def _current(self) -> Iterator[Any]:
        filled = list(filter(None, self._dicts))
        return chain.from_iterable(chain(map(dict.keys, filled), map(dict.values, filled)))

    def changes(self) -> Iterator[tuple[Address, Cell]]:
        untouched = list(map(len, self._dicts)) == self._lengths and all(
            map(operator.is_, self._current(), self._entries)
        )
        for key in self._rest if untouched else self._cells:
            cell, old = self._cells[key]
            new = cell.read()
            moved = () if cell.by_key else (a for a, b in zip(old, new, strict=False) if a != b)
            for name in (*differences(old, new), *moved):
                if (key, name) not in self._volatile:
                    yield (key, name), cell


def _is_users(item: type | types.ModuleType) -> bool:
    module = inspect.getmodule(item)
    if module is None or module.__name__ == "__main__":
        return True
    return is_user_code(getattr(module, "__file__", None) or "<frozen>")


def _captured(item: Any) -> Iterable[Any]:
    if isinstance(item, tuple):
        return item[:_WIDTH]
    if isinstance(item, functools.partial):
        return item.func, *item.args, *item.keywords.values()
    if inspect.isfunction(item):
        return *(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__
    return getattr(item, "__self__", None), getattr(item, "__func__", None)
