"""What the user sees: the answer alone on standard output, and all else on standard error."""

from __future__ import annotations

import os
import re
import shutil
import sys
import traceback
from pathlib import Path
from typing import Self, TextIO

_LONGEST = 700  # characters of an error
# The library's option names, which errors should give as the command line's flags.
_KEYWORDS = re.compile(
    r"(?<![\w./'-])(memory_limit|split_at|optimizer_slots|(?:data|tensor|pipeline|sequence)_parallel"
    r"|(?:devices|microbatches|schedule)(?==))(=?)"
)


class NegativeAnswer(Exception):
    """The command was valid, and its answer is no: the model does not fit, or results differ."""


class Progress:
    """On a terminal, names the work in hand on one line, which it clears at the end."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._width = 0  # of the text now shown

    def __call__(self, task: str) -> None:
        self._show(f"{task}..."[: shutil.get_terminal_size().columns - 1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._show("")

    def _show(self, line: str) -> None:
        if self._stream.isatty():
            print(line.ljust(self._width), end="\r", file=self._stream, flush=True)
            self._width = len(line)


def print_answer(answer: str) -> None:
    """Prints to standard output, whatever its encoding, and even if its reader has gone."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(answer.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # The reader has seen enough, and Python must not flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def one_line(error: BaseException) -> str:
    """An error in the command line's own terms."""
    if isinstance(error, OSError) and error.filename:
        text = f"{error.filename}: {error.strerror}."
    elif isinstance(error, (ValueError, OSError, NegativeAnswer)):
        text = _KEYWORDS.sub(lambda m: f"--{m[1].replace('_', '-')}{m[2] and ' '}", str(error))
    else:
        text = f"{explain(error)} --debug shows the traceback."
    text = "".join(c if c.isprintable() else "?" for c in " ".join(text.split()))
    return text if len(text) <= _LONGEST else f"{text[:_LONGEST]}... --debug shows it all."


def explain(error: BaseException) -> str:
    """An error that somebody else's code raised, with the last place outside torch and fxpipe."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("fxpipe", "torch", *sys.stdlib_module_names):
            place = f" ({Path(frame.f_code.co_filename).name}, line {line})"
    return f"{type(error).__name__}: {str(error).strip().rstrip('.')}{place}."
