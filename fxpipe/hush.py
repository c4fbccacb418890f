"""Keeps what other people's code prints, logs and warns of out of the user's sight."""

from __future__ import annotations

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import TextIO


@contextmanager
def hushed(prints: TextIO | None = None) -> Iterator[None]:
    """What is printed goes to `prints`, or nowhere."""
    level = logging.root.manager.disable
    with redirect_stdout(prints or io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(logging.CRITICAL)
        try:
            yield
        finally:
            logging.disable(level)
