"""Finds the tensors, dictionaries and KV cache among what a block takes and returns.

This runs for every block of every token, so it opens only tuples and lists, unlike `ir.pytree`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import lru_cache
from typing import Any

from torch import Tensor


def map_tensors(function: Callable[[Any], Any], item: Any, kind: type = Tensor) -> Any:
    """Applies `function` to each instance of `kind` in nested tuples and lists."""
    if isinstance(item, kind):
        return function(item)
    if type(item) in (tuple, list):
        return type(item)([map_tensors(function, part, kind) for part in item])
    return item


def map_values(
    function: Callable[[Any], Any], items: Mapping[Any, Any], kind: type = Tensor
) -> dict[Any, Any]:
    """`map_tensors` for each value of a dictionary."""
    return {key: map_tensors(function, item, kind) for key, item in items.items()}


def map_output(function: Callable[[Any], Any], output: Any, kind: type = Tensor) -> Any:
    """`map_tensors` for what `generate` returns: tokens, or an object, which changes in place."""
    if not isinstance(output, Mapping):
        return map_tensors(function, output, kind)
    for key, item in map_values(function, output, kind).items():
        output[key] = item  # type: ignore[index]
    return output


def shared_dicts(arguments: Iterable[Any]) -> list[MutableMapping[Any, Any]]:
    """The dictionaries in which a block may leave tensors for later blocks, such as shared keys."""
    return [item for item in arguments if _is_dict(type(item))]  # type: ignore[arg-type]


def find_cache(arguments: Iterable[Any]) -> Any:
    """The self-attention's KV cache, or None."""
    for item in arguments:
        if _is_cache(type(item)):  # type: ignore[arg-type]
            return getattr(item, "self_attention_cache", item)
    return None


@lru_cache(256)
def _is_dict(kind: type) -> bool:
    return issubclass(kind, MutableMapping)


@lru_cache(256)
def _is_cache(kind: type) -> bool:
    return hasattr(kind, "get_seq_length")
