"""A model's tensors by name, and lists of names in messages."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from fxpipe._torch import compat

_LISTED = 8


def tensor_slots(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each place where a module keeps a tensor, plain attributes too: name, table and key."""
    for path, module in model.named_modules():
        for table in (*compat.weight_tables(module), vars(module)):
            for key, item in table.items():
                if isinstance(item, Tensor):
                    yield f"{path}.{key}".lstrip("."), table, key


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Each under its first name. One computed from parameters will be computed again."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, table, key in tensor_slots(model):
        if table[key].grad_fn is None:
            found.setdefault(id(table[key]), (name, table[key]))
    return dict(found.values())


def split_state_dict(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str], dict[str, Any]]:
    """Sorts the state dict: each weight once, the first name of every alias, and all else."""
    own = {id(table[key]) for _, table, key in tensor_slots(model)}
    weights: dict[str, Tensor] = {}
    aliases, others, first = {}, {}, dict[int, str]()
    for name, item in model.state_dict(keep_vars=True).items():
        if id(item) not in own:
            others[name] = item
        elif first.setdefault(id(item), name) == name:
            weights[name] = item
        else:
            aliases[name] = first[id(item)]
    return weights, aliases, others


def matches(name: str, patterns: str | Iterable[str]) -> bool:
    """A pattern may have wildcards, and a module's name stands for everything in it."""
    patterns = [patterns] if isinstance(patterns, str) else patterns
    return any(fnmatchcase(name, p) or fnmatchcase(name, f"{p}.*") for p in patterns)


def format_names(names: Collection[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(list(names)[:_LISTED]) + more


def group_by_size(sizes: Mapping[str, int], limit: float) -> Iterator[list[str]]:
    """Runs of names whose sizes add up to at most `limit`, unless one alone is larger."""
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
    return tensor.shape.numel() * tensor.dtype.itemsize


def format_tensor_type(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
