"""A breadth-first walk over the Python objects that a model or a function refers to.

Two subclasses decide how far it goes, and they need opposite things:

- `StateWatcher` must miss nothing that a short run writes, so it opens every object near a module.
  It learns which globals matter from the code that really runs.
- `ReachableState` is compared across a whole step, while other threads change a trainer or a data
  loader. So it opens only the names that the code mentions, on any branch.
"""

from __future__ import annotations

import functools
import types
from collections import deque
from typing import Any, Generic, TypeVar

import numpy as np
from torch import Tensor, nn

from fxpipe.ir.pytree import PLAIN, PLAIN_TORCH
from fxpipe.state.containers import WatchedContainer, watch_container

MAX_ITEMS = 1000  # followed in each collection
INERT_TYPES = (*PLAIN, *PLAIN_TORCH, np.memmap)  # hold no state that is worth watching
_METHOD_TYPES = (types.MethodType, types.BuiltinMethodType, staticmethod, classmethod)

Route = TypeVar("Route")  # what a subclass remembers about the way to an object


class StateWalker(Generic[Route]):
    """Sorts each pending object by its kind, and calls the `_visit_*` method for that kind.

    Those methods add the object's children to `_pending`.
    """

    def __init__(self) -> None:
        self._pending: deque[tuple[Any, Route]] = deque()

    def _walk(self) -> None:
        while self._pending:
            item, route = self._pending.popleft()
            if not is_inert(item) and (entered := self._enter(item, route)) is not None:
                self._visit(item, entered)

    def _visit(self, item: Any, route: Route) -> None:
        kind = type(item)  # `isinstance` would read `__class__`, which can run the object's code
        if issubclass(kind, Tensor):
            self._visit_tensor(item, route)
        elif issubclass(kind, nn.Module):
            self._visit_module(item, route)
        elif container := watch_container(item):
            self._visit_container(container, route)
        elif issubclass(kind, tuple):
            self._visit_tuple(item, route)
        elif issubclass(kind, (type, types.ModuleType)):
            self._visit_definition(item, route)
        elif kind is types.FunctionType:
            self._visit_function(item, route)
        elif parts := wrapped_parts(item):
            self._visit_wrapper(parts, route)
        else:
            self._visit_object(item, route)

    def _enter(self, item: Any, route: Route) -> Route | None:
        """Marks an object as seen. Returns the route to visit it with, or None to skip it."""
        raise NotImplementedError

    def _visit_tensor(self, tensor: Tensor, route: Route) -> None:
        """Tensors are not opened."""

    def _visit_module(self, module: nn.Module, route: Route) -> None:
        self._visit_object(module, route)

    def _visit_container(self, container: WatchedContainer, route: Route) -> None:
        raise NotImplementedError

    def _visit_tuple(self, items: tuple[Any, ...], route: Route) -> None:
        raise NotImplementedError

    def _visit_definition(self, definition: type | types.ModuleType, route: Route) -> None:
        """A class or a Python module."""
        raise NotImplementedError

    def _visit_function(self, function: types.FunctionType, route: Route) -> None:
        raise NotImplementedError

    def _visit_wrapper(self, parts: tuple[Any, ...], route: Route) -> None:
        """A method, a property or a partial function, given by its `wrapped_parts`."""
        self._visit_tuple(parts, route)

    def _visit_object(self, item: Any, route: Route) -> None:
        raise NotImplementedError


def is_inert(item: Any) -> bool:
    return issubclass(type(item), INERT_TYPES)


def wrapped_parts(item: Any) -> tuple[Any, ...]:
    """The function that a method, a property or a partial function calls, and what it binds."""
    kind = type(item)
    if issubclass(kind, functools.partial):
        return item.func, *item.args, *item.keywords.values(), item.keywords
    if kind is property:
        return item.fget, item.fset
    if kind in _METHOD_TYPES:
        return getattr(item, "__self__", None), getattr(item, "__func__", None)
    return ()
