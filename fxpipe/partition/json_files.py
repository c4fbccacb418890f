"""Reads JSON as people save it, in any encoding, and says what is wrong with a file that is not."""

from __future__ import annotations

import json
import os
from typing import Any

from fxpipe._torch.patches import paused_garbage_collection

# Within these, any file is opened or refused in under a second.
_MOST_BYTES = 32 * 2**20
_MOST_VALUES = 1_500_000


def read_json(path: str | os.PathLike[str]) -> Any:
    with open(path, "rb") as file:
        return parse_json(file.read(_MOST_BYTES + 1))


@paused_garbage_collection()  # Many new containers would set it off, and double the time.
def parse_json(text: str | bytes) -> Any:
    """Parses text, or bytes in UTF-8 or UTF-16. An error is a clause, such as "it is empty"."""
    if len(text) > _MOST_BYTES:
        raise ValueError(f"it is too large: the most is {_MOST_BYTES >> 20} MiB")
    marks: Any = ",[{" if isinstance(text, str) else b",[{"  # one comes before each value
    if sum(map(text.count, marks)) > _MOST_VALUES:
        raise ValueError(f"it has too many values: the most is {_MOST_VALUES:,}")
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
        raise ValueError(f"it is not JSON ({cause})") from None
