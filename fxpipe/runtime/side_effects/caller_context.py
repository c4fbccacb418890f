"""Gives a stage the per-thread settings of the code that called the pipeline."""

from __future__ import annotations

import contextvars
import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch

from fxpipe._torch import compat

T = TypeVar("T")
_ABSENT = object()


class CallerContext:
    """The context variables and `threading.local` values of the thread that makes this.

    If `frozen`, it keeps them as they are now, and drops what is written to them.
    """

    def __init__(self, frozen: bool = False) -> None:
        self._variables = contextvars.copy_context()
        self._locals = [(local, vars(local)) for local in _thread_locals.find()]
        if frozen:
            self._locals = [(local, dict(values)) for local, values in self._locals]
        self._frozen = frozen
        self._written: dict[contextvars.ContextVar[Any], Any] = {}

    def run(self, function: Callable[..., T], *args: Any) -> T:
        """Calls the user's code on any thread. Later calls see what it has written."""
        context = self._variables.copy()
        for variable, item in list(self._written.items()):
            context.run(variable.set, item)
        before = dict(context)
        try:
            with ExitStack() as stack:
                for local, values in self._locals:
                    if (own := vars(local)) is not values:
                        stack.callback(
                            self._give_back, own, dict(own), values, lent := dict(values)
                        )
                        own.clear()
                        own.update(lent)
                return context.run(function, *args)
        finally:
            if not self._frozen:
                self._written.update(_replaced(before, context))

    def _give_back(self, own: dict[str, Any], former: Any, values: Any, lent: Any) -> None:
        if not self._frozen:
            values.update(_replaced(lent, own))
            for name in lent.keys() - own.keys():
                values.pop(name, None)
        own.clear()
        own.update(former)

    def deliver(self) -> None:
        """In the caller's thread, sets the context variables that the user's code has set."""
        for variable, item in self._written.items():
            variable.set(item)


def _replaced(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: item for key, item in new.items() if old.get(key, _ABSENT) is not item}


class _ThreadLocals:
    """Finds every `threading.local` in the process, other than torch's and ours."""

    def __init__(self) -> None:
        self._census: list[int] = []
        self._all: list[weakref.ref[threading.local]] = []
        self._foreign: list[weakref.ref[threading.local]] = []

    def find(self) -> list[threading.local]:
        """A search reads the whole heap, so it is repeated only when one has come or gone. Each
        holds a reference to its class, which makes that cheap to tell."""
        if self._count() != self._census or not all(ref() is not None for ref in self._all):
            self._search()
            self._census = self._count()
        return [local for ref in self._foreign if (local := ref()) is not None]

    @staticmethod
    def _count() -> list[int]:
        return list(map(sys.getrefcount, _subclasses(threading.local)))

    def _search(self) -> None:
        referrers = gc.get_referrers(sys, *_subclasses(threading.local))
        if not any(item is sys.modules for item in referrers):  # `gc.freeze` hides what is old
            gc.unfreeze()
            referrers = gc.get_referrers(*_subclasses(threading.local))
            gc.freeze()
        found = [item for item in referrers if issubclass(type(item), threading.local)]
        internal = set(map(id, _globals_of("torch", "fxpipe")))
        self._all = list(map(weakref.ref, found))
        self._foreign = [
            weakref.ref(local)
            for local in found
            if id(local) not in internal and not type(local).__module__.startswith("torch.")
        ]


def _subclasses(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(each for child in children for each in _subclasses(child))]


def _globals_of(*packages: str) -> Iterator[Any]:
    """With the attributes of their classes."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages:
            for item in list(getattr(module, "__dict__", {}).values()):
                yield item
                if issubclass(type(item), type) and vars(item).get("__module__") == name:
                    yield from list(vars(item).values())


_thread_locals = _ThreadLocals()


class TorchSettings:
    """What torch keeps for each thread, and generated code does not set for itself: the default
    device and other modes, and whether denormal numbers are flushed."""

    def __init__(self) -> None:
        self._modes = compat.callers_modes()
        self._flushes_denormals = _flushes_denormals()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For a worker's thread."""
        if _flushes_denormals() != self._flushes_denormals:
            torch.set_flush_denormal(self._flushes_denormals)
        with ExitStack() as stack:
            for mode in self._modes:
                stack.callback(compat.push_mode(mode))
            yield


def _flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0
