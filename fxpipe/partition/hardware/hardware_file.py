"""Devices from a file that somebody wrote by hand. docs/command-line.md gives the format."""

from __future__ import annotations

import os
import re
import reprlib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from fxpipe._text import DTYPE_NAMES, parse_bytes
from fxpipe.partition.hardware.devices import CATALOGUE, MOST_RANKS, Device, Link
from fxpipe.partition.json_files import read_json

FORMAT_VERSION = 1
_NEEDED = ("name", "memory", "flops", "bandwidth")
_LATENCY = 10e-6  # seconds, assumed of every link
_LEAST = 10**6  # A bare number below this was meant in some larger unit.
_MOST = 10**18  # bytes, or bytes or operations per second
_MOST_KINDS = 8_192  # entries that differ
_LONGEST = 1_000  # characters of one entry


def load_devices(path: str | os.PathLike[str]) -> list[Device]:
    """The device of each rank that a hardware file lists. An error names the entry at fault."""
    try:
        return _devices(read_json(Path(path).expanduser()))
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        raise ValueError(f"{path} does not describe hardware: {cause.rstrip('.')}.") from None


def _devices(data: Any) -> list[Device]:
    entries = data.get("devices") if isinstance(data, dict) else None
    if not entries or not isinstance(entries, list):
        raise ValueError('it should be {"devices": [...]}, with at least one device')
    version = data.get("version", FORMAT_VERSION)
    if version not in (FORMAT_VERSION, str(FORMAT_VERSION)):
        given = reprlib.repr(version)
        raise ValueError(f"it has version {given}, and this fxpipe reads {FORMAT_VERSION}")
    ranks: list[Device] = []
    kinds: dict[str, list[Device]] = {}  # Equal entries are read once.
    for index, entry in enumerate(entries):
        if len(text := repr(entry)) > _LONGEST:
            raise ValueError(f"devices[{index}] is over {_LONGEST:,} characters long")
        if text not in kinds:
            kinds[text] = _ranks(entry, f"devices[{index}]")
        ranks += kinds[text]
        if len(kinds) > _MOST_KINDS:
            raise ValueError(f"it has over {_MOST_KINDS:,} entries that differ; use count")
        if len(ranks) > MOST_RANKS:
            raise ValueError(f"it lists too many devices: the most is {MOST_RANKS:,} in all")
    return ranks


def _ranks(entry: Any, where: str) -> list[Device]:
    """The devices of one entry. `where` names it in errors."""
    if not isinstance(entry, dict):
        raise ValueError(f'{where} is {entry!r:.40}; write {{"like": "H100", "count": 8}}')
    fields = {}
    for key, given in entry.items():
        if key not in _FIELDS:
            raise ValueError(f"{where} has {key!r}, which is none of {', '.join(_FIELDS)}")
        try:
            fields[key] = _FIELDS[key](given)
        except ValueError as error:
            raise ValueError(f"{where}.{key}: {error}") from None
    count = fields.pop("count", 1)
    like = fields.pop("like", None)
    if not like and (missing := [key for key in _NEEDED if key not in fields]):
        raise ValueError(f'{where} needs {", ".join(missing)}, or else "like": "A100"')
    return [replace(like, **fields) if like else Device(**fields)] * count


def _count(given: Any) -> int:
    digits = str(given).strip().removesuffix(".0")
    if not (digits.isdecimal() and 0 < int(digits) <= MOST_RANKS):
        raise ValueError(f"{given!r} is not a whole number from 1 to {MOST_RANKS:,}")
    return int(digits)


def _name(given: Any) -> str:
    if isinstance(given, bool) or not isinstance(given, (str, int)) or not str(given).strip():
        raise ValueError(f'{given!r:.40} is no name; write one such as "RTX 6000"')
    return str(given)


def _like(given: Any) -> Device:
    if (name := str(given).strip().upper()) not in CATALOGUE:
        raise ValueError(f"{given!r} is none of {', '.join(CATALOGUE)}")
    return CATALOGUE[name]


def _amount(given: Any, unit: str, example: str) -> int:
    """A number of the base unit, or text with a prefix such as G, followed by `unit`."""
    try:
        amount = parse_bytes(re.sub(f"(?i)(?:{unit})$", "", str(given).strip()))
    except ValueError:
        amount = 0
    if amount < _LEAST:
        raise ValueError(f'{given!r} needs to be a number with a unit, such as "{example}"')
    if amount > _MOST:
        raise ValueError(f'{given!r} is beyond any device; write a figure such as "{example}"')
    return amount


def _rate(given: Any) -> float:
    """Bytes per second. Networks are sold in bits per second, so "Gb/s" and "Gbps" mean bits."""
    in_bits = re.search(r"(?:[KMGT]b/s|bps|bit/s)\s*$", str(given))
    return _amount(given, "bit/s|ps|/s", "900 GB/s") / (8 if in_bits else 1)


def _flops(given: Any) -> dict[str, float]:
    rates = given if isinstance(given, dict) else {"float32": given}
    flops = {}
    for name, rate in rates.items():
        if (dtype := DTYPE_NAMES.get(name.lower(), name.lower())) not in DTYPE_NAMES.values():
            raise ValueError(f"{name!r} is none of {', '.join(DTYPE_NAMES.values())}")
        flops[dtype] = float(_amount(rate, "flop/?s?", "312 TFLOP/s"))
    return flops


_FIELDS: dict[str, Callable[[Any], Any]] = {
    "name": _name,
    "count": _count,
    "like": _like,
    "memory": lambda given: _amount(given, "", "80 GiB"),
    "flops": _flops,
    "bandwidth": _rate,
    "link": lambda given: Link(_rate(given), _LATENCY),
    "network": lambda given: Link(_rate(given), _LATENCY),
    "per_host": _count,
}
