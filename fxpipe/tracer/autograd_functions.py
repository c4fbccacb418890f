"""Sends calls to custom autograd functions, which no torch mode sees, to this thread's tracer."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from fxpipe._torch import patches
from fxpipe.opaque.declared.declaration import Declaration
from fxpipe.opaque.declared.registry import intercepting_declared

_listeners: dict[int, Listener] = {}  # by thread


class Listener(Protocol):
    """A recorder or a replayer, as code that no torch mode sees can reach it."""

    busy: bool  # fxpipe's own code is running

    def apply(self, function: Any, *args: Any, **kwargs: Any) -> Any: ...

    def claims_fake(self, proxy: Tensor) -> bool: ...


def listener() -> Listener | None:
    """What is recording or replaying in this thread, unless it is busy."""
    found = _listeners.get(threading.get_ident())
    return None if found is None or found.busy else found


def is_tracing() -> bool:
    """Whether this thread is recording or replaying a model."""
    return threading.get_ident() in _listeners


def run_checkpointed(run: Callable[..., Any], preserves_rng: bool, *inputs: Any) -> Any:
    """The forward pass of a reentrant `torch.utils.checkpoint`, as ordinary calls."""
    needed = any(isinstance(x, Tensor) and x.requires_grad for x in inputs)
    with torch.set_grad_enabled(needed and torch.is_grad_enabled()):
        return run(*inputs)


def _apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (recorder := listener()) is not None:
        return recorder.apply(function, *args, **kwargs)
    return patches.original_function_apply(function, *args, **kwargs)


def _apply_declared(declaration: Declaration, /, *args: Any, **kwargs: Any) -> Any:
    """A Python function that has a declaration becomes one node, as an autograd function does."""
    if (recorder := listener()) is not None and declaration.covers(args, kwargs):
        return recorder.apply(declaration, *args, **kwargs)
    return declaration.apply(*args, **kwargs)


@contextmanager
def listening(recorder: Listener) -> Iterator[None]:
    """Makes `recorder` this thread's listener."""
    _listeners[threading.get_ident()] = recorder
    try:
        with patches.intercept_function_apply(_apply), intercepting_declared(_apply_declared):
            yield
    finally:
        del _listeners[threading.get_ident()]
