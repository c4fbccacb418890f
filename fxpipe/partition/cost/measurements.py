"""Measurements on disk, so that each is paid for once and every process plans from the same ones.

The file has a line of JSON for each measurement. Lines are only ever appended, and the first for a
key holds for good. So processes need no lock, a race has one winner whom all then follow, and a
damaged line loses nothing but itself.
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

VERSION = 3  # Raise it when the format, the way of timing or the roofline changes.

# The log2 of a call's bytes, and for each of its three passes, measured over estimated seconds.
Record = tuple[float, float, float, float]

# What this process measured, by file: its plans repeat even if the file cannot be written.
_measured: dict[Path, dict[str, Record]] = {}


def location() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = os.environ.get("FXPIPE_CACHE") or os.path.join(caches, "fxpipe")
    return Path(os.path.expanduser(folder), f"costs-v{VERSION}.jsonl")


def load() -> dict[str, Record]:
    """Every stored measurement, by its key."""
    path = location()
    found = {}
    with suppress(OSError):
        for line in reversed(path.read_bytes().splitlines()):
            with suppress(ValueError, TypeError, ArithmeticError):
                key, (size, forward, inputs, weights) = json.loads(line)
                if all(0 <= number < math.inf for number in (size, forward, inputs, weights)):
                    found[key] = size, forward, inputs, weights
    return _measured.get(path, {}) | found


def add(records: Mapping[str, Record]) -> None:
    """Appends to the file. Another process may have been first, so `load` before using them."""
    path = location()
    _measured[path] = {**records, **_measured.get(path, {})}
    # Each line begins with its break, in case the one before was cut short.
    text = "".join(f"\n{json.dumps(item)}" for item in records.items())
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab", buffering=0) as file:
            file.write(text.encode())
