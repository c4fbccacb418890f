"""Takes nested Python values apart into tensors and a recipe that puts them together again.

torch's pytree knows only registered types. Models also pass dataclasses, caches and other plain
objects, so any object that holds a tensor is opened, by its items and its attributes.
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
import types
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxpipe._torch.export_support import assemble

CONCRETE = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
PLAIN = (type(None), bool, int, float, complex, str, bytes, enum.Enum, np.generic, range)
PLAIN_TORCH = (torch.dtype, torch.device, torch.layout, torch.memory_format)


class Sealed:
    """An object that is never looked into."""


_SEALED = (*PLAIN, *PLAIN_TORCH, type, types.ModuleType, nn.Module, Sealed)
_MAX_DEPTH = 32


@dataclass(frozen=True)
class Attribute:
    """A step of a path that reads an attribute; any other step is an item's key."""

    name: str


KeyPath = tuple[Any, ...]


@dataclass(frozen=True)
class Leaf:
    """The place of a tensor or a symbolic number, by its index among the leaves."""

    index: int


class Constant:
    """A value with no tensor in it. Unlike with `==`, 1 differs from 1.0 and from True."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = identity_key(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


@dataclass(frozen=True)
class Branch:
    """A container or another object, by its type and its contents."""

    kind: type
    children: tuple[tuple[Any, TreeSpec], ...]  # (path step, what lies there)


TreeSpec = Leaf | Constant | Branch


def identity_key(value: Any) -> Any:
    """A hashable key that is equal for values that a program cannot tell apart."""
    if issubclass(type(value), Sealed):
        return id(value)
    if isinstance(value, (float, complex, np.generic)):
        return type(value), repr(value)
    if isinstance(value, (*PLAIN, *PLAIN_TORCH, types.MethodType)):
        return type(value), value
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, (set, frozenset)):
        return type(value), frozenset(value)
    if type(value) is tuple:
        return tuple(map(identity_key, value))
    if type(value) is slice:
        return slice, identity_key((value.start, value.stop, value.step))
    return id(value)


def flatten(value: Any) -> tuple[list[Any], TreeSpec]:
    """The tensors and symbolic numbers inside `value`, and the recipe for `unflatten`."""
    leaves: list[Any] = []
    return leaves, _visit(value, leaves, ())


def _visit(item: Any, leaves: list[Any], ancestors: tuple[int, ...]) -> TreeSpec:
    """Not a closure, whose reference to itself would keep the leaves until a garbage collection."""
    if issubclass(type(item), (Tensor, *SYMBOLIC)):
        leaves.append(item)
        return Leaf(len(leaves) - 1)
    sealed = issubclass(type(item), _SEALED) or inspect.isroutine(item)
    if sealed or id(item) in ancestors or len(ancestors) > _MAX_DEPTH:
        return Constant(item)
    found = len(leaves)
    inside = (*ancestors, id(item))
    parts = tuple((step, _visit(child, leaves, inside)) for step, child in contents(item))
    is_data = isinstance(item, (tuple, list, dict)) or dataclasses.is_dataclass(item)
    return Branch(type(item), parts) if is_data or len(leaves) > found else Constant(item)


def fingerprint(value: Any) -> Any:
    """Changes when something inside `value` is added, removed or replaced."""
    leaves, spec = flatten(value)
    return [*map(id, leaves)], spec


def contents(value: Any) -> Iterator[tuple[Any, Any]]:
    """An object's items, then its attributes."""
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, (tuple, list)):
        yield from enumerate(value)
    if type(value) in (tuple, list, dict):
        return
    state = object.__getstate__(value)
    for part in state if isinstance(state, tuple) else (state,):  # __dict__, then __slots__
        yield from ((Attribute(name), item) for name, item in (part or {}).items())
    if isinstance(value, defaultdict):
        yield Attribute("default_factory"), value.default_factory


def unflatten(spec: TreeSpec, leaves: Sequence[Any]) -> Any:
    """Makes a new value of the same structure around these leaves."""
    if isinstance(spec, Leaf):
        return leaves[spec.index]
    if isinstance(spec, Constant):
        return spec.value
    parts = [(step, unflatten(child, leaves)) for step, child in spec.children]
    items = {step: part for step, part in parts if not isinstance(step, Attribute)}
    attributes = {step.name: part for step, part in parts if isinstance(step, Attribute)}
    return assemble(spec.kind, items, attributes)


def paths(spec: TreeSpec, prefix: KeyPath = ()) -> Iterator[tuple[KeyPath, Leaf | Constant]]:
    """How to reach each leaf and constant from the top."""
    if isinstance(spec, Branch):
        for step, child in spec.children:
            yield from paths(child, (*prefix, step))
    else:
        yield prefix, spec


def children(spec: TreeSpec) -> dict[Any, TreeSpec]:
    return dict(spec.children) if isinstance(spec, Branch) else {}


def with_constants(spec: TreeSpec, values: Mapping[KeyPath, Any], prefix: KeyPath = ()) -> TreeSpec:
    """`spec` with constants at the paths in `values`."""
    if prefix in values:
        return Constant(values[prefix])
    if not values or not isinstance(spec, Branch):
        return spec
    parts = ((step, with_constants(c, values, (*prefix, step))) for step, c in spec.children)
    return Branch(spec.kind, tuple(parts))


def leaf_paths(spec: TreeSpec) -> list[KeyPath]:
    return [path for path, end in paths(spec) if isinstance(end, Leaf)]


def follow(value: Any, path: KeyPath) -> Any:
    """What lies at `path` inside `value`."""
    for step in path:
        value = getattr(value, step.name) if isinstance(step, Attribute) else value[step]
    return value


def format_path(path: KeyPath) -> str:
    return ".".join(str(step.name if isinstance(step, Attribute) else step) for step in path)
