"""What is replaced while a model's Python is traced or replayed: builtins, and module calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import UnionType
from typing import Any, Union, get_args, get_origin

import torch
from torch import nn

from fxpipe._torch import compat
from fxpipe.ir.pytree import CONCRETE
from fxpipe.state.call_monitor import CallMonitor, ShadowedBuiltin, tensor_len
from fxpipe.tracer.autograd_functions import listener
from fxpipe.tracer.proxy import Proxy


def _real_isinstance(item: Any, kinds: Any) -> bool:
    """Replaces `isinstance`. A proxy or a symbolic size answers as its real value will, except that
    the recorder decides whether to admit to being a `FakeTensor`."""
    if isinstance(item, Proxy) and (recorder := listener()):
        classes = list(_alternatives(kinds))
        others = (kind for kind in classes if kind is not compat.FakeTensor)
        if any(_will_be_instance(item, kind) for kind in others):
            return True
        return any(kind is compat.FakeTensor for kind in classes) and recorder.claims_fake(item)
    return isinstance(item, kinds) or (
        type(item) in CONCRETE and isinstance(CONCRETE[type(item)](), kinds)
    )


def _alternatives(kinds: Any) -> Iterator[Any]:
    """The classes in the second argument of `isinstance`."""
    if get_origin(kinds) in (Union, UnionType):
        kinds = get_args(kinds)
    if isinstance(kinds, tuple):
        for kind in kinds:
            yield from _alternatives(kind)
    else:
        yield kinds


def _will_be_instance(proxy: Proxy, kind: Any) -> bool:
    """`torch.LongTensor` and its like would read the device without asking the recorder."""
    if isinstance(kind, type(torch.LongTensor)):
        device = "cuda" if kind.is_cuda else "cpu"
        return (proxy.dtype, proxy.layout, proxy.device.type) == (kind.dtype, kind.layout, device)
    return isinstance(proxy, kind)


class _ActsAsType(type):
    """Lets `RealType` serve as `type` does in `isinstance`, `issubclass` and annotations."""

    def __instancecheck__(cls, item: Any) -> bool:
        return isinstance(item, type)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, type)

    def __getitem__(cls, item: Any) -> Any:
        return type[item]


class TensorStandIn(torch.Tensor):
    """A tensor whose class the model's code is not to notice."""


class RealType(type, metaclass=_ActsAsType):
    """Replaces `type`. It gives the class that a stand-in or a size has in the unsplit model."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1:
            return type.__new__(type if cls is RealType else cls, *args, **kwargs)
        kind = type(args[0])
        return (
            torch.Tensor if issubclass(kind, (Proxy, TensorStandIn)) else CONCRETE.get(kind, kind)
        )


def _deferred_print(*items: Any, **options: Any) -> None:
    """Replaces `print`. A replay may yet be undone, so what it prints waits until it is kept."""
    if (defer := getattr(listener(), "defer", None)) is None:
        return print(*items, **options)
    return defer(partial(print, *map(str, items), **options))


# They shadow the builtins in the globals of the model's code. On real values each acts as usual.
TRACING_BUILTINS = {"len": tensor_len, "isinstance": _real_isinstance, "type": RealType}
REPLAY_BUILTINS = {**TRACING_BUILTINS, "print": _deferred_print}


def builtins_for_replay(monitor: CallMonitor) -> list[ShadowedBuiltin]:
    """Those that were shadowed while tracing, and `print` in the user's modules.

    Traced code did not print, or it would be opaque, but a replay may take a branch that does.
    """
    namespaces = {id(namespace): namespace for namespace in monitor.user_namespaces}.values()
    prints = [
        (namespace, "print")
        for namespace in namespaces
        if namespace.get("print", _deferred_print) is _deferred_print
    ]
    return [*monitor.shadowed, *prints]


@contextmanager
def intercepting_modules(modules: Iterable[nn.Module], enter: Callable[..., Any]) -> Iterator[None]:
    """Turns `module(*args)` into `enter(module, *args)`, for these modules alone."""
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
    """Suspends `intercepting_modules` for one callee."""
    attributes = vars(callee) if isinstance(callee, nn.Module) else {}
    override = attributes.pop(compat.CALL_OVERRIDE, None)
    try:
        yield
    finally:
        if override:
            attributes[compat.CALL_OVERRIDE] = override
