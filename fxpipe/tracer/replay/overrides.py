"""What the tracer puts in place while a model's Python runs: builtins, and its modules' calls."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import UnionType
from typing import Any, Union, get_args, get_origin

import torch
from torch import nn

from fxpipe._torch import compat
from fxpipe.ir.pytree import CONCRETE
from fxpipe.tracer.autograd_functions import listener
from fxpipe.tracer.proxy import Proxy

Override = tuple[dict[str, Any], str]  # a Python module's globals, and the name of a builtin

_users: Counter[tuple[int, str]] = Counter()  # two threads may each be running a model
_lock = threading.Lock()


def _symbolic_len(item: Any) -> Any:
    """Python's own `len` turns a symbolic size into a number."""
    return item.shape[0] if isinstance(item, torch.Tensor) and item.dim() else len(item)


def _symbolic_isinstance(item: Any, kinds: Any) -> bool:
    if isinstance(item, Proxy) and (recorder := listener()):
        classes = list(_classes(kinds))
        others = (kind for kind in classes if kind is not compat.FakeTensor)
        if any(_will_be_instance(item, kind) for kind in others):
            return True
        return any(kind is compat.FakeTensor for kind in classes) and recorder.claims_fake(item)
    return isinstance(item, kinds) or (
        type(item) in CONCRETE and isinstance(CONCRETE[type(item)](), kinds)
    )


def _classes(kinds: Any) -> Iterator[Any]:
    """The alternatives in the second argument of `isinstance`."""
    if get_origin(kinds) in (Union, UnionType):
        kinds = get_args(kinds)
    if isinstance(kinds, tuple):
        for kind in kinds:
            yield from _classes(kind)
    else:
        yield kinds


def _will_be_instance(handle: Proxy, kind: Any) -> bool:
    """`torch.LongTensor` and its like would read the device without asking the recorder."""
    if isinstance(kind, type(torch.LongTensor)):
        place = "cuda" if kind.is_cuda else "cpu"
        return (handle.dtype, handle.layout, handle.device.type) == (kind.dtype, kind.layout, place)
    return isinstance(handle, kind)


class _ActsAsType(type):
    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, type)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type)

    def __getitem__(cls, item: Any) -> Any:
        return type[item]


class _RealType(type, metaclass=_ActsAsType):
    """Gives the class that a traced tensor or size will have when the step runs."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1:
            return type.__new__(type if cls is _RealType else cls, *args, **kwargs)
        kind = type(args[0])
        return torch.Tensor if kind is Proxy else CONCRETE.get(kind, kind)


def _deferred_print(*items: Any, **options: Any) -> None:
    """A replay may yet be undone, so what it prints waits."""
    if (defer := getattr(listener(), "defer", None)) is None:
        return print(*items, **options)
    return defer(partial(print, *map(str, items), **options))


BUILTINS = {
    "len": _symbolic_len,
    "isinstance": _symbolic_isinstance,
    "type": _RealType,
    "print": _deferred_print,
}


def can_override(namespace: dict[str, Any], name: str) -> bool:
    return namespace.get(name, BUILTINS[name]) is BUILTINS[name]


@contextmanager
def overriding(overrides: Iterable[Override]) -> Iterator[None]:
    """Shadows builtins, as `torch.fx.wrap` does. On real values each acts as the builtin."""
    namespaces = {(id(namespace), name): namespace for namespace, name in overrides}
    with _lock:
        for key, namespace in namespaces.items():
            _users[key] += 1
            namespace.setdefault(key[1], BUILTINS[key[1]])
    try:
        yield
    finally:
        with _lock:
            for key, namespace in namespaces.items():
                _users[key] -= 1
                if not _users[key] and can_override(namespace, key[1]):
                    del namespace[key[1]], _users[key]


@contextmanager
def intercepting_modules(modules: Iterable[nn.Module], enter: Callable[..., Any]) -> Iterator[None]:
    """Routes calls to these modules, and no others in the process, through `enter`."""
    previous = {module: vars(module).get(compat.CALL_OVERRIDE) for module in modules}
    for module in previous:
        vars(module)[compat.CALL_OVERRIDE] = partial(enter, module)
    try:
        yield
    finally:
        for module, own in previous.items():
            vars(module).pop(compat.CALL_OVERRIDE, None)
            if own:
                vars(module)[compat.CALL_OVERRIDE] = own


@contextmanager
def not_intercepting(callee: Any) -> Iterator[None]:
    entries = vars(callee) if isinstance(callee, nn.Module) else {}
    override = entries.pop(compat.CALL_OVERRIDE, None)
    try:
        yield
    finally:
        if override:
            entries[compat.CALL_OVERRIDE] = override
