"""Intercepts calls to Python functions, under whatever names other code has imported them.

For a while, a function's code is replaced by a stub that asks the calling thread's handler. Other
threads, and the handler itself, reach the function as it was.
"""

from __future__ import annotations

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any

Handler = Callable[[FunctionType, tuple[Any, ...], dict[str, Any]], Any]

_lock = threading.Lock()
_users: Counter[FunctionType] = Counter()
_handlers: dict[tuple[int, FunctionType], list[Handler]] = {}  # by thread, innermost last


@contextmanager
def redirect_functions(functions: Iterable[Any], handler: Handler) -> Iterator[None]:
    """Turns this thread's `function(*args, **kwargs)` into `handler(function, args, kwargs)`.

    Each must be a Python function.
    """
    thread, distinct = threading.get_ident(), set(functions)
    with _lock:
        for function in distinct:
            _handlers.setdefault((thread, function), []).append(handler)
            _users[function] += 1
            if _users[function] == 1:
                # transformers reads a kernel's parameters to decide what to pass it.
                vars(function)["__signature__"] = _signature(function)
                function.__code__ = _stub(function)
    try:
        yield
    finally:
        with _lock:
            for function in distinct:
                _handlers[thread, function].pop()
                if not _handlers[thread, function]:
                    del _handlers[thread, function]
                _users[function] -= 1
                if not _users[function]:
                    original = unredirected(function)
                    function.__code__ = original.__code__
                    if "__signature__" not in vars(original):
                        del vars(function)["__signature__"]


@cache
def unredirected(function: FunctionType) -> FunctionType:
    """A copy of a function that no handler intercepts."""
    copy = FunctionType(
        function.__code__,
        function.__globals__,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


@cache
def _signature(function: FunctionType) -> inspect.Signature:
    return inspect.signature(unredirected(function))


def _dispatch(function: FunctionType, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if handlers := _handlers.get((threading.get_ident(), function)):
        return handlers[-1](function, args, kwargs)
    return unredirected(function)(*args, **kwargs)


@cache
def _stub(function: FunctionType) -> CodeType:
    """Code that calls `_dispatch`. It has as many free variables as the function has cells."""
    cells = "".join(f"cell{index}, " for index in range(len(function.__closure__ or ())))
    source = (
        f"def outer({cells}):\n"
        f"    return lambda *args, **kwargs: ('dispatch'.__call__(args, kwargs), {cells})[0]"
    )
    namespace: dict[str, Any] = {}
    exec(compile(source, __file__, "exec"), namespace)
    (code,) = (item for item in namespace["outer"].__code__.co_consts if isinstance(item, CodeType))
    target = partial(_dispatch, function)
    constants = tuple(target if item == "dispatch" else item for item in code.co_consts)
    return code.replace(co_consts=constants, co_name=function.__name__)
