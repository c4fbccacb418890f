"""Turns JSON into the dataclasses of a plan, by their annotations, and checks every value."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Mapping
from dataclasses import is_dataclass
from functools import cache, partial
from types import UnionType
from typing import Any, get_args, get_origin, get_type_hints

from fxpipe.partition.schedule.actions import Schedule, as_schedule

_MOST_ACTIONS = 200_000
ROUNDING = 1e-6  # by which a time or a share may be out of its range
_HUGE = 2**63


class PlanFieldError(ValueError):
    """A bad value in a plan. The text begins with its path, to which each container adds."""


@cache
def reader(kind: Any) -> Callable[[Any], Any]:
    """The function that turns a value of JSON into the annotated type `kind`."""
    origin, args = get_origin(kind), get_args(kind)
    if kind == Schedule:
        return _read_schedule
    if origin is UnionType:
        return lambda value: None if value is None else reader(args[0])(value)
    if origin in (tuple, list):
        return partial(_read_items, origin, reader(args[0]))
    if origin is dict:
        return partial(_read_entries, reader(args[1]))
    if is_dataclass(kind):
        return partial(_read_fields, kind, {n: reader(t) for n, t in get_type_hints(kind).items()})
    return partial(_read_number if kind in (int, float) else _expect, kind)


def _expect(kind: type, value: Any) -> Any:
    if type(value) is not kind and not (kind is dict and isinstance(value, dict)):
        raise PlanFieldError(f" should be of type {kind.__name__}, not {reprlib.repr(value)}.")
    return value


def _read_number(kind: type, value: Any) -> Any:
    """Every number of a plan is a count, a size, a time or a share, so none is negative."""
    if type(value) is not int:
        _expect(kind, value)
    if not -ROUNDING < value < _HUGE:
        fault = "is negative" if value < 0 else "is too large" if value > 0 else "is not a number"
        raise PlanFieldError(f" {fault}: {reprlib.repr(value)}.")
    return value


def _read_items(container: type, read: Callable[[Any], Any], value: Any) -> Any:
    items = []
    given = value if isinstance(value, (tuple, list)) else _expect(container, value)
    try:
        for item in given:
            items.append(read(item))
    except PlanFieldError as error:
        raise PlanFieldError(f"[{len(items)}]{error}") from None
    return container(items)


def _read_entries(read: Callable[[Any], Any], value: Any) -> dict[str, Any]:
    entries = {}
    given = _expect(dict, value)
    try:
        for key, item in given.items():
            entries[key] = read(item)
    except PlanFieldError as error:
        raise PlanFieldError(f"[{reprlib.repr(key)}]{error}") from None
    return entries


def _read_fields(kind: Any, readers: Mapping[str, Callable[[Any], Any]], value: Any) -> Any:
    fields = {}
    given = _expect(dict, value)
    try:
        for name, read in readers.items():
            if name not in given:
                raise PlanFieldError(" is missing.")
            fields[name] = read(given[name])
    except PlanFieldError as error:
        raise PlanFieldError(f".{name}{error}") from None
    return kind(**fields)


def _read_schedule(value: Any) -> Schedule:
    lists = value if isinstance(value, (tuple, list)) else ()
    count = sum(len(each) if isinstance(each, (tuple, list)) and each else 1 for each in lists)
    if count > _MOST_ACTIONS:
        raise ValueError(f"It has too many actions: the most is {_MOST_ACTIONS:,}.")
    return as_schedule(value)
