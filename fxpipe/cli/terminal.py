"""What the user sees: the answer alone on standard output, and all else on standard error."""

from __future__ import annotations

import os
import re
import shutil
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import Self, TextIO

_LONGEST = 700  # characters of an error
_KEYWORDS = re.compile(
    r"(?<![\w./'-])(memory_limit|split_at|optimizer_slots|(?:data|tensor|pipeline|sequence)_parallel"
    r"|(?:devices|microbatches|schedule)(?==))(=?)"
)


class NegativeAnswer(Exception):
    """The question was sound, and the answer is no."""


class Progress:
    """Names the work in hand, and how long it has taken, on a line that it clears afterwards."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._task, self._began = stream, "", time.monotonic()
        self._done = threading.Event()
        self._ticker = threading.Thread(target=self._tick, daemon=True)

    def __call__(self, task: str) -> None:
        self._task = task

    def __enter__(self) -> Self:
        if self._stream.isatty():
            self._ticker.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._done.set()
        if self._ticker.is_alive():
            self._ticker.join()

    def _tick(self) -> None:
        width = 0
        while not self._done.wait(0.25):
            line = f"{self._task}... {time.monotonic() - self._began:.0f} s"
            line = line[: shutil.get_terminal_size().columns - 1]
            width = max(width, len(line))
            print(line.ljust(width), end="\r", file=self._stream, flush=True)
        print(" " * width, end="\r", file=self._stream, flush=True)


def say(answer: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(answer.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    except BrokenPipeError:  # The reader has seen enough, and Python must not flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def complain(line: str) -> None:
    print(line, file=sys.stderr)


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
