"""Keeps what other people's code prints, logs and warns of out of the user's sight."""

from __future__ import annotations

import io
import logging
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from types import FrameType
from typing import Any, TextIO

Filter = Callable[[FrameType], bool]  # says whether to drop what this frame writes

_HANDLE = logging.Logger.handle
_filters: list[Filter] = []
_lock = threading.Lock()


@contextmanager
def suppress_output(prints: TextIO | None = None) -> Iterator[None]:
    """What is printed goes to `prints`, or nowhere."""
    level = logging.root.manager.disable
    with redirect_stdout(prints or io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(level)


@contextmanager
def filter_output(drops: Filter) -> Iterator[None]:
    """Asks `drops` about all that any thread prints or logs."""
    with _lock:
        if not _filters:
            sys.stdout, sys.stderr = (s and _FilteredStream(s) for s in (sys.stdout, sys.stderr))
            logging.Logger.handle = _handle  # type: ignore[method-assign,assignment]
        _filters.append(drops)
    try:
        yield
    finally:
        with _lock:
            _filters.remove(drops)
            if not _filters:
                sys.stdout, sys.stderr = map(_unfiltered, (sys.stdout, sys.stderr))
                logging.Logger.handle = _HANDLE  # type: ignore[method-assign]


class _FilteredStream:
    def __init__(self, stream: TextIO) -> None:
        self.__wrapped__ = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def write(self, text: str) -> int:
        return len(text) if _is_dropped(sys._getframe(1)) else self.__wrapped__.write(text)


def _unfiltered(stream: Any) -> Any:
    return stream.__wrapped__ if isinstance(stream, _FilteredStream) else stream


def _handle(logger: logging.Logger, record: logging.LogRecord) -> None:
    if not _is_dropped(sys._getframe(1)):
        _HANDLE(logger, record)


def _is_dropped(frame: FrameType) -> bool:
    return any(drops(frame) for drops in dict.fromkeys(_filters))
