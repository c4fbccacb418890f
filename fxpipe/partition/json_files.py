"""JSON as people save it, and what to tell them when it is not."""

from __future__ import annotations

import gc
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

# Within these, any file is opened or refused in under a second.
MOST_BYTES, MOST_VALUES = 32 * 2**20, 1_500_000


@contextmanager
def without_collection() -> Iterator[None]:
    """Building many containers sets off the garbage collector, which doubles the time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def read_json(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file:
        return parse_json(file.read(MOST_BYTES + 1))


@without_collection()
def parse_json(text: str | bytes) -> Any:
    """Bytes may be UTF-8 or UTF-16, with or without a byte order mark."""
    if len(text) > MOST_BYTES:
        raise ValueError(f"it is too large: the most is {MOST_BYTES >> 20} MiB")
    marks: Any = ",[{" if isinstance(text, str) else b",[{"  # one comes before each value
    if sum(map(text.count, marks)) > MOST_VALUES:
        raise ValueError(f"it has too many values: the most is {MOST_VALUES:,}")
    try:
        return json.loads(text)
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            raise ValueError("it is empty") from None
        cause = f"{error.msg} at line {error.lineno}, column {error.colno}"
        for comma in re.finditer(r",\s*[]}]", error.doc):
            if comma.start() <= error.pos < comma.end():
                line = error.doc.count("\n", 0, comma.start()) + 1
                cause = f"remove the trailing comma on line {line}"
        raise ValueError(f"it is not JSON ({cause})") from None
