"""Looks through what a block takes and returns. This runs for every block of every token."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import lru_cache
from typing import Any

from torch import Tensor


def convert(function: Callable[[Any], Any], item: Any, kind: type = Tensor) -> Any:
    """Applies `function` to each `kind` of thing in tuples and lists. A cache is left shut."""
    if isinstance(item, kind):
        return function(item)
    if type(item) in (tuple, list):
        return type(item)([convert(function, part, kind) for part in item])
    return item


def convert_values(
    function: Callable[[Any], Any], items: Mapping[Any, Any], kind: type = Tensor
) -> dict[Any, Any]:
    return {key: convert(function, item, kind) for key, item in items.items()}


def convert_output(function: Callable[[Any], Any], output: Any, kind: type = Tensor) -> Any:
    """For what `generate` returns: the tokens, or an object whose fields are changed in place."""
    if not isinstance(output, Mapping):
        return convert(function, output, kind)
    for key, item in convert_values(function, output, kind).items():
        output[key] = item  # type: ignore[index]
    return output


def shelves(arguments: Iterable[Any]) -> list[MutableMapping[Any, Any]]:
    """The arguments in which a block may leave tensors for later ones, such as shared keys."""
    return [item for item in arguments if _is_shelf(type(item))]  # type: ignore[arg-type]


def find_cache(arguments: Iterable[Any]) -> Any:
    for item in arguments:
        if _is_cache(type(item)):  # type: ignore[arg-type]
            return getattr(item, "self_attention_cache", item)
    return None


@lru_cache(256)
def _is_shelf(kind: type) -> bool:
    return issubclass(kind, MutableMapping)


@lru_cache(256)
def _is_cache(kind: type) -> bool:
    return hasattr(kind, "get_seq_length")
