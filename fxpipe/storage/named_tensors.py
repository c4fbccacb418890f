"""Finds a model's tensors by name, and formats names and shapes for messages."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import Tensor, nn

from fxpipe._torch import compat

_LISTED = 8  # names in one message


def tensor_slots(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Yields the name, dictionary and key of each parameter, buffer and plain tensor attribute."""
    for path, module in model.named_modules():
        for table in (*compat.weight_tables(module), vars(module)):
            for key, item in table.items():
                if isinstance(item, Tensor):
                    yield f"{path}.{key}".lstrip("."), table, key


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The model's tensors, each under its first name.

    A tensor that was computed from parameters is left out, as the model will compute it again.
    """
    found: dict[int, tuple[str, Tensor]] = {}
    for name, table, key in tensor_slots(model):
        if table[key].grad_fn is None:
            found.setdefault(id(table[key]), (name, table[key]))
    return dict(found.values())


class StateDictParts(NamedTuple):
    """A state dict, divided by how each entry is stored."""

    weights: dict[str, Tensor]  # each under its first name
    aliases: dict[str, str]  # the other names of tied weights, each with that first name
    others: dict[str, Any]  # modules' extra state, and whatever their hooks add


def split_state_dict(model: nn.Module) -> StateDictParts:
    own = {id(table[key]) for _, table, key in tensor_slots(model)}
    parts = StateDictParts({}, {}, {})
    first_names: dict[int, str] = {}
    for name, item in model.state_dict(keep_vars=True).items():
        if id(item) not in own:
            parts.others[name] = item
        elif id(item) in first_names:
            parts.aliases[name] = first_names[id(item)]
        else:
            first_names[id(item)] = name
            parts.weights[name] = item
    return parts


def matches(name: str, patterns: str | Iterable[str]) -> bool:
    """Whether a wildcard pattern matches the name, or the name of a module that contains it."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def format_names(names: Collection[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(list(names)[:_LISTED]) + more


def group_by_size(sizes: Mapping[str, int], limit: float) -> Iterator[list[str]]:
    """Yields runs of names whose sizes add up to at most `limit`, unless one alone is larger."""
    batch: list[str] = []
    total = 0
    for name, size in sizes.items():
        if batch and total + size > limit:
            yield batch
            batch, total = [], 0
        batch.append(name)
        total += size
    if batch:
        yield batch


def nbytes(tensor: Tensor) -> int:
    """The size of the whole tensor, even if it is sharded or has no memory here."""
    return tensor.shape.numel() * tensor.dtype.itemsize


def format_mismatch(name: str, stored: Tensor, wanted: Tensor) -> str:
    """Says how a stored tensor's dtype or shape differs from the model's."""
    return f"{name} is {_format_type(stored)} there and {_format_type(wanted)} in the model"


def _format_type(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
