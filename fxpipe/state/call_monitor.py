"""Watches the Python calls that a model makes, for what tensors and attributes do not show."""

from __future__ import annotations

import io
import logging
import os
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import CodeType, FrameType, TracebackType
from typing import Any

import torch

from fxpipe._torch import compat
from fxpipe.ir.graph import SourceLine, Untraceable
from fxpipe.ir.sizes import expression
from fxpipe.state.code_origin import is_user_code
from fxpipe.state.watcher import StateWatcher
from fxpipe.tracer.replay.overrides import BUILTINS, Override, can_override, overriding

_OURS = str(Path(__file__).parents[1]) + os.sep
_TORCH = str(Path(torch.__file__).parent) + os.sep
_STANDARD = sysconfig.get_path("stdlib")
_OUTSIDE_WORLD: dict[object, str] = {
    print: "prints",
    open: "opens a file",
    os.urandom: "draws random numbers in Python",
    **dict.fromkeys((time.time, time.perf_counter, time.monotonic), "reads the clock"),
    time.sleep: "sleeps",
}
_SWAPS = torch.utils.swap_tensors.__code__
_TESTS_SIZE = torch.SymBool.__bool__.__code__
_LOGS, _SPELLS_SIZE = logging.Logger.handle.__code__, torch.SymInt.__repr__.__code__


class CallMonitor:
    """A profile hook for this thread. `on_effect` hears of user code that reaches outside."""

    def __init__(self, state: StateWatcher, on_effect: Callable[[str], None]) -> None:
        self.state, self._on_effect = state, on_effect
        self._seen: set[CodeType] = set()
        self._stack = ExitStack()
        self.overrides: list[Override] = []
        # The conditions on sizes that the model has tested. `size > 1` leaves no guard.
        self.size_conditions: dict[Any, SourceLine] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        previous = sys.getprofile()
        with self._stack, self.state.withholding_iterators():
            self.resume()
            try:
                yield
            finally:
                # cProfile's hook is an object that has to put itself back.
                sys.setprofile(previous if callable(previous) else None)
                getattr(previous, "enable", lambda: None)()

    def pause(self) -> None:
        sys.setprofile(None)

    def resume(self) -> None:
        sys.setprofile(self._hook)

    def _hook(self, frame: FrameType, event: str, callee: Any) -> None:
        if event == "call":
            if frame.f_code not in self._seen:
                self._first_call(frame.f_code, frame.f_globals)
            if frame.f_code.co_name in ("handle", "__repr__"):
                self._notable_call(frame)
            elif frame.f_code is _TESTS_SIZE and (caller := frame.f_back):
                if not (code := caller.f_code).co_filename.startswith((_OURS, _TORCH)):
                    line = SourceLine(code.co_filename, caller.f_lineno, code.co_name)
                    self.size_conditions.setdefault(expression(frame.f_locals["self"]), line)
            elif frame.f_code is _SWAPS:  # which no mode sees, and no probe could undo
                raise Untraceable("swaps two tensors")
        elif event == "c_call":
            writes = callee.__name__ == "write" and isinstance(callee.__self__, io.IOBase)
            effect = "writes to a file" if writes else _OUTSIDE_WORLD.get(callee)
            if callee.__name__ == "manual_seed" and callee.__self__ is torch.default_generator:
                self._on_effect("seeds torch's generator")
            elif callee is torch.overrides.has_torch_function and _would_drop_padding(frame):
                self._on_effect("zeroes its padding, but not when it is traced")
            elif effect and _on_users_behalf(frame):
                self._on_effect(effect)

    def _notable_call(self, frame: FrameType) -> None:
        notable = frame.f_code in (_LOGS, _SPELLS_SIZE)
        if not notable or not _on_users_behalf(frame.f_back):
            return
        if frame.f_code is _LOGS:
            self._on_effect("writes to a log")
        else:
            int(frame.f_locals["self"])  # pins the size, so that its text is its number

    def _first_call(self, code: CodeType, namespace: dict[str, Any]) -> None:
        self._seen.add(code)
        file = code.co_filename
        if file.startswith((_OURS, _TORCH)) or _is_standard(file):
            return
        if namespace.get("__name__", "").startswith(("sympy", "torch.")):
            return
        if is_user_code(file) and code.co_name != "<module>" and "__spec__" in namespace:
            self.state.watch_code(code, namespace)
            if can_override(namespace, "print"):  # for a branch that only a replay takes
                self.overrides.append((namespace, "print"))
        names = (BUILTINS.keys() - {"print"}).intersection(code.co_names)
        overrides = [(namespace, name) for name in names if can_override(namespace, name)]
        self._stack.enter_context(overriding(overrides))
        self.overrides += overrides


def _would_drop_padding(frame: FrameType) -> bool:
    """Inference code may switch to nested tensors, unless it finds a torch function mode."""
    module = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
    if not isinstance(module, torch.nn.Module) or "to_padded_tensor" not in frame.f_code.co_names:
        return False
    with compat.without_torch_function():
        return not (torch.is_grad_enabled() and any(p.requires_grad for p in module.parameters()))


def _is_standard(file: str) -> bool:
    return file.startswith((_STANDARD, "<frozen")) and "-packages" not in file


def _on_users_behalf(frame: FrameType | None) -> bool:
    """Whether user code made this call, directly or through the standard library."""
    while frame and _is_standard(frame.f_code.co_filename):
        if frame.f_globals.get("__name__", "").startswith(("warnings", "linecache", "importlib")):
            return False
        frame = frame.f_back
    return frame is not None and is_user_code(frame.f_code.co_filename)


def is_user_output(frame: FrameType | None) -> bool:
    """Whether `frame` prints or logs for the user's code, and not for a debugger."""
    is_debugger = frame is not None and frame.f_globals.get("__name__") in ("pdb", "bdb", "cmd")
    return not is_debugger and _on_users_behalf(frame)


def is_called_by_torch() -> bool:
    """Whether torch's own Python has made the call that a function mode is handling."""
    codes = (code for code, _ in _stack() if code.co_name != "__torch_function__")
    caller = next(code for code in codes if not code.co_filename.startswith(_OURS))
    return caller.co_filename.startswith(_TORCH)


def _choose(lines: Iterator[tuple[CodeType, int]]) -> SourceLine | None:
    """Of a call stack, innermost first, the first line of the model's own code."""
    fallback = None
    for code, number in lines:
        if code.co_filename.startswith(_OURS):
            if code.co_name == "call_model":  # above this lies the caller, not the model
                break
        elif not code.co_filename.startswith((_TORCH, "<")) and not _is_standard(code.co_filename):
            return SourceLine(code.co_filename, number, code.co_name)
        elif fallback is None and code.co_name == "forward":
            fallback = SourceLine(code.co_filename, number, code.co_name)
    return fallback


def _stack() -> Iterator[tuple[CodeType, int]]:
    frame: FrameType | None = sys._getframe(2)
    while frame:
        yield frame.f_code, frame.f_lineno
        frame = frame.f_back


def current_line() -> SourceLine | None:
    return _choose(_stack())


def call_stack() -> tuple[SourceLine, ...]:
    """The lines by which the running module has reached the recorder."""
    lines: list[SourceLine] = []
    for code, number in _stack():
        if not code.co_filename.startswith(_OURS):
            lines.append(SourceLine(code.co_filename, number, code.co_name))
        elif lines:
            break
    return tuple(reversed(lines))


def line_of(traceback: TracebackType | None) -> SourceLine | None:
    lines = []
    while traceback:
        lines.append((traceback.tb_frame.f_code, traceback.tb_lineno))
        traceback = traceback.tb_next
    return _choose(reversed(lines))
