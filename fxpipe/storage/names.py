"""A model's tensors by name, and lists of names in messages."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from fxpipe import torch_internals as internals

_LISTED = 8


def slots(model: nn.Module) -> Iterator[tuple[str, dict[str, Any], str]]:
    """Each place where a module keeps a tensor, plain attributes too: name, table and key."""
    for path, module in model.named_modules():
        for table in (*internals.weight_tables(module), vars(module)):
            for key, item in table.items():
                if isinstance(item, Tensor):
                    yield f"{path}.{key}".lstrip("."), table, key


def named_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Each under its first name. One computed from parameters will be computed again."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, table, key in slots(model):
        if table[key].grad_fn is None:
            found.setdefault(id(table[key]), (name, table[key]))
    return dict(found.values())


def persistent(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, str], dict[str, Any]]:
    """Sorts the state dict: each weight once, the first name of every alias, and all else."""
    own = {id(table[key]) for _, table, key in slots(model)}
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


def listed(names: Collection[str]) -> str:
    more = f" and {len(names) - _LISTED} more" if len(names) > _LISTED else ""
    return ", ".join(list(names)[:_LISTED]) + more


def batches(sizes: Mapping[str, int], limit: float) -> Iterator[list[str]]:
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


def form(tensor: Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
