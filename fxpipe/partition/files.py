"""JSON as people save it, and what to tell them when it is not."""

from __future__ import annotations

import json
import re
from typing import Any


def parse_json(text: str | bytes) -> Any:
    """Bytes may be UTF-8 or UTF-16, with or without a byte order mark."""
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
