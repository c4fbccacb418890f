"""Text that users type or read: sizes, times, dtype names, and spelling suggestions.

This imports no torch, so that the command line can check its arguments at once.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Iterable, Sequence

DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}


def did_you_mean(
    name: str, choices: Iterable[str], cutoff: float = 0.6, show: Callable[[str], str] = repr
) -> str:
    """Returns " Did you mean 'x'?" for the choice nearest to `name`, to append to an error.

    Returns "" if none is as similar as `cutoff`, which runs from 0 (any will do) to 1 (equal).
    """
    nearest = difflib.get_close_matches(name, list(choices), n=1, cutoff=cutoff)
    return f" Did you mean {show(nearest[0])}?" if nearest else ""


def printable(text: str) -> str:
    """`text` with control characters and line breaks written as Python escapes."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def counted(count: int, noun: str, ending: str = "s") -> str:
    """Such as "1 stage" or "2 stages"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}{ending}"


def parse_bytes(size: str | int | float) -> int:
    """Bytes from a number or from text such as "80GB" (powers of 1000) or "80 GiB" (of 1024)."""
    match = re.fullmatch(
        r"((?:\d{1,30}(?:\.\d*)?|\.\d+)(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?))?b?",
        str(size).strip().lower(),
    )
    if match:
        number, prefix, binary = match.groups()
        power = " kmgt".index(prefix or " ")
        if nbytes := round(float(number) * (1024 if binary else 1000) ** power):
            return nbytes
    raise ValueError(
        f"{size!r} is not a size: give a positive number of bytes, '80GB' or '80 GiB'."
    )


def format_bytes(nbytes: float) -> str:
    return _scaled(nbytes, 1024, (" B", " KiB", " MiB", " GiB", " TiB"))


def format_seconds(seconds: float) -> str:
    return _scaled(seconds * 1e6, 1000, (" us", " ms", " s"))


def format_count(count: float) -> str:
    return _scaled(count, 1000, ("", "K", "M", "B", "T"))


def _scaled(value: float, base: int, units: Sequence[str]) -> str:
    """`value` to three significant figures, in the largest unit that suits it."""
    power = 0
    while value >= 999.5 and power + 1 < len(units):
        value /= base
        power += 1
    return f"{value:.3g}{units[power]}" if 1e-3 < value < 999.5 else f"{value:.0f}{units[power]}"
