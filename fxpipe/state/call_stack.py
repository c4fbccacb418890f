"""Reads the call stack: which line of the model is running, and on whose behalf a call is made."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from functools import cache
from types import CodeType, FrameType, TracebackType

from fxpipe.ir.graph import SourceLine
from fxpipe.state.code_origin import FXPIPE_FOLDER, TORCH_FOLDER, is_stdlib_code, is_user_code

_MODEL_ENTRY = "call_model"  # the tracer's function above which lies the caller, not the model


def current_line() -> SourceLine | None:
    """The innermost running line of the model's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame:  # lazy execution asks at every call, so the usual case reads little of a frame
        code = frame.f_code
        if _is_model_file(code.co_filename):
            return SourceLine(code.co_filename, frame.f_lineno, code.co_name)
        if code.co_name == _MODEL_ENTRY:
            break
        frame = frame.f_back
    return _model_line(_stack())


def line_of(traceback: TracebackType | None) -> SourceLine | None:
    """The innermost line of the model's own code in a traceback."""
    lines = []
    while traceback:
        lines.append((traceback.tb_frame.f_code, traceback.tb_lineno))
        traceback = traceback.tb_next
    return _model_line(reversed(lines))


def call_stack() -> tuple[SourceLine, ...]:
    """The lines by which the running module has reached the recorder, outermost first."""
    lines: list[SourceLine] = []
    for code, number in _stack():
        if not code.co_filename.startswith(FXPIPE_FOLDER):
            lines.append(SourceLine(code.co_filename, number, code.co_name))
        elif lines:
            break
    return tuple(reversed(lines))


def is_called_by_torch() -> bool:
    """Whether torch's own Python has made the call that a function mode is handling."""
    codes = (code for code, _ in _stack() if code.co_name != "__torch_function__")
    caller = next(code for code in codes if not code.co_filename.startswith(FXPIPE_FOLDER))
    return caller.co_filename.startswith(TORCH_FOLDER)


def is_called_by_user(frame: FrameType | None) -> bool:
    """Whether `frame` is user code, or the standard library called from user code.

    Warnings and imports do not count, though they read and write files.
    """
    while frame and is_stdlib_code(frame.f_code.co_filename):
        if frame.f_globals.get("__name__", "").startswith(("warnings", "linecache", "importlib")):
            return False
        frame = frame.f_back
    return frame is not None and is_user_code(frame.f_code.co_filename)


def is_user_output(frame: FrameType | None) -> bool:
    """Whether `frame` prints or logs for the user's code, and not for a debugger."""
    is_debugger = frame is not None and frame.f_globals.get("__name__") in ("pdb", "bdb", "cmd")
    return not is_debugger and is_called_by_user(frame)


def _stack() -> Iterator[tuple[CodeType, int]]:
    """The running code with its line numbers, innermost first."""
    frame: FrameType | None = sys._getframe(2)
    while frame:
        yield frame.f_code, frame.f_lineno
        frame = frame.f_back


def _model_line(lines: Iterable[tuple[CodeType, int]]) -> SourceLine | None:
    """The first line outside fxpipe, torch and Python, or else that of a `forward` of torch's."""
    fallback = None
    for code, number in lines:
        file = code.co_filename
        if file.startswith(FXPIPE_FOLDER):
            if code.co_name == _MODEL_ENTRY:
                break
        elif _is_model_file(file):
            return SourceLine(file, number, code.co_name)
        elif fallback is None and code.co_name == "forward":
            fallback = SourceLine(file, number, code.co_name)
    return fallback


@cache
def _is_model_file(file: str) -> bool:
    return not file.startswith((FXPIPE_FOLDER, TORCH_FOLDER, "<")) and not is_stdlib_code(file)
