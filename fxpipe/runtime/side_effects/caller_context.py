"""Gives a stage the per-thread settings of the code that called the pipeline."""

from __future__ import annotations

import contextvars
import gc
import sys
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from fxpipe._torch import compat, patches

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

    @contextmanager
    def entered(self) -> Iterator[contextvars.Context]:
        """Gives this thread the caller's thread-local values, and yields its context variables.

        Call the user's code through the yielded context's `run`. Later calls see what it writes.
        """
        context = self._variables.copy()
        for variable, item in list(self._written.items()):
            context.run(variable.set, item)
        before = dict(context)
        try:
            with ExitStack() as stack:
                for local, callers in self._locals:
                    if vars(local) is not callers:
                        stack.enter_context(self._replacing(vars(local), callers))
                yield context
        finally:
            if not self._frozen:
                self._written.update(_replaced(before, context))

    @contextmanager
    def _replacing(self, own: dict[str, Any], callers: dict[str, Any]) -> Iterator[None]:
        """Replaces this thread's values of one `threading.local`, and copies changes back."""
        former = dict(own)
        copied = dict(callers)
        own.clear()
        own.update(copied)
        try:
            yield
        finally:
            if not self._frozen:
                callers.update(_replaced(copied, own))
                for name in copied.keys() - own.keys():
                    callers.pop(name, None)
            own.clear()
            own.update(former)

    def deliver(self) -> None:
        """In the caller's thread, sets the context variables that the user's code has set."""
        for variable, item in self._written.items():
            variable.set(item)


def _replaced(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> dict[Any, Any]:
    """The entries of `new` that `old` lacks, or has another object for."""
    return {key: item for key, item in new.items() if old.get(key, _ABSENT) is not item}


class _ThreadLocals:
    """Finds every `threading.local` in the process, other than torch's and ours."""

    def __init__(self) -> None:
        self._reference_counts: list[int] = []
        self._all: list[weakref.ref[threading.local]] = []
        self._foreign: list[weakref.ref[threading.local]] = []

    def find(self) -> list[threading.local]:
        """Returns them, from the last search unless one has been made or dropped since.

        A search reads the whole heap. Each instance holds a reference to its class, so the
        classes' reference counts tell cheaply whether another is needed.
        """
        if self._count() != self._reference_counts or not all(
            ref() is not None for ref in self._all
        ):
            self._search()
            self._reference_counts = self._count()
        return [local for ref in self._foreign if (local := ref()) is not None]

    @staticmethod
    def _count() -> list[int]:
        return list(map(sys.getrefcount, _subclasses(threading.local)))

    def _search(self) -> None:
        referrers = gc.get_referrers(sys, *_subclasses(threading.local))
        if not any(item is sys.modules for item in referrers):  # `gc.freeze` hides what is old
            with patches.unfrozen_heap():
                referrers = gc.get_referrers(*_subclasses(threading.local))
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
    """Yields the packages' global values, and the attributes of the classes that they define."""
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages:
            for item in list(getattr(module, "__dict__", {}).values()):
                yield item
                if issubclass(type(item), type) and vars(item).get("__module__") == name:
                    yield from list(vars(item).values())


_thread_locals = _ThreadLocals()


class TorchSettings:
    """The caller's per-thread torch settings that generated code does not set for itself.

    These are the default device and other modes, and whether denormal numbers are flushed.
    """

    def __init__(self) -> None:
        self._modes = compat.callers_modes()
        self._flushes_denormals = _flushes_denormals()

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Applies the settings to this thread, which is a worker's."""
        if _flushes_denormals() != self._flushes_denormals:
            torch.set_flush_denormal(self._flushes_denormals)
        with ExitStack() as stack:
            for mode in self._modes:
                stack.callback(compat.push_mode(mode))
            yield


def _flushes_denormals() -> bool:
    return sys.float_info.min / 2 == 0
