"""Overrides the engine's choice between a static trace and lazy execution.

FXPIPE_LAZY=always     skips the static tracer; so does `with lazy_execution("always")`
FXPIPE_LAZY=never      leaves a model that cannot be traced to the last resort
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

VARIABLE = "FXPIPE_LAZY"
AUTO, ALWAYS, NEVER = SETTINGS = "auto", "always", "never"

_override: str | None = None


def lazy_setting() -> str:
    """One of `SETTINGS`."""
    return _override or _checked(VARIABLE, os.environ.get(VARIABLE) or AUTO)


@contextmanager
def lazy_execution(setting: str) -> Iterator[None]:
    """Applies one of `SETTINGS` in every thread. Make and run the pipeline inside."""
    global _override
    outer, _override = _override, _checked("lazy_execution()", setting)
    try:
        yield
    finally:
        _override = outer


def _checked(source: str, setting: str) -> str:
    if setting not in SETTINGS:
        raise ValueError(f"{source} is given {setting!r}. Choose from: {', '.join(SETTINGS)}.")
    return setting
