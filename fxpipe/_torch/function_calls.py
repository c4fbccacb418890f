"""Intercepts one thread's calls to custom autograd functions, which no torch mode sees."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch.autograd import Function

Handler = Callable[..., Any]  # takes the function's class, and then the call's arguments

_APPLY = vars(Function)["apply"]
_handlers: dict[int, list[Handler]] = {}  # by thread, innermost last
_lock = threading.Lock()


def original_function_apply(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function.original_function_apply`, as torch has it."""
    return _APPLY.__get__(None, function)(*args, **kwargs)


def _intercepted(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    handlers = _handlers.get(threading.get_ident())
    return (handlers[-1] if handlers else original_function_apply)(function, *args, **kwargs)


@contextmanager
def intercept_function_apply(handler: Handler) -> Iterator[None]:
    """Other threads pass straight through the patch, which goes when the last handler does."""
    thread = threading.get_ident()
    with _lock:
        _handlers.setdefault(thread, []).append(handler)
        Function.apply = classmethod(_intercepted)  # type: ignore[method-assign,assignment]
    try:
        yield
    finally:
        with _lock:
            _handlers[thread].pop()
            if not _handlers[thread]:
                del _handlers[thread]
            if not _handlers:
                Function.apply = _APPLY  # type: ignore[method-assign]
