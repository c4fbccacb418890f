"""Compares the calls of a replay with those on one tape."""

from __future__ import annotations

import inspect
import math
from collections.abc import Mapping
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir.fake_tensors import meta_of
from fxpipe.ir.graph import TensorMeta
from fxpipe.ir.pytree import Sealed, contents, identity_key
from fxpipe.ir.sizes import Dim, SizePoint, SymbolicSize, evaluate
from fxpipe.tracer.proxy import Proxy, meta_tensor
from fxpipe.tracer.replay.tape import (
    ArgumentSite,
    CallSignature,
    CapturedTensor,
    DynamicNumber,
    Tape,
    TapedCall,
)

_DEPTH = 8  # to which two objects are compared
# The instances of a class with one of these as its `__new__` have no hidden state.
_CONSTRUCTORS = [kind.__new__ for kind in (object, tuple, list, dict, SimpleNamespace)]


class TapeMatcher:
    """Matches calls against one tape at one call's sizes.

    On the way it collects what the graph needs from the replay: the dynamic numbers in `point`, and
    the captured tensors in `tensors`. Each `objects` has the arguments that `found` gives by id.
    """

    def __init__(self, tape: Tape, point: SizePoint) -> None:
        self.tape = tape
        self.point = dict(point)
        self.tensors: dict[CapturedTensor, Tensor] = {}
        self._sizes: dict[Dim, Any] = {}
        self._meta_tensors: dict[int, Tensor] = {}

    def matches(self, call: TapedCall, found: CallSignature, objects: Mapping[int, Any]) -> bool:
        return self._differences(call, found, objects) == []

    def _differences(
        self, call: TapedCall, found: CallSignature, objects: Mapping[int, Any]
    ) -> list[int] | None:
        """The indices of the arguments that differ, or None if it is another kind of call."""
        if call.signature[:3] != found[:3]:
            return None
        pairs = enumerate(zip(call.signature.values, found.values, strict=True))
        return [i for i, (old, new) in pairs if old != new and not self._accepts(old, new, objects)]

    def changed_numbers(
        self, call: TapedCall, found: CallSignature, objects: Mapping[int, Any]
    ) -> list[ArgumentSite] | None:
        """The sites at which a call differs, or None if it differs in more than numbers."""
        differences = self._differences(call, found, objects)
        kinds = [kind for kind in found.kinds if _is_leaf(kind)]
        if differences is None or any(kinds[index] not in (int, float) for index in differences):
            return None
        return [call.site(index) for index in differences]

    def size(self, expr: Dim) -> Any:
        """The value of a symbolic size in this call."""
        if type(expr) is int:
            return expr
        if expr not in self._sizes:
            self._sizes[expr] = evaluate(expr, self.point)
        return self._sizes[expr]

    def meta_tensor(self, meta: TensorMeta) -> Tensor:
        """A tensor without values that has a result's shape."""
        if (found := self._meta_tensors.get(id(meta))) is None:
            found = self._meta_tensors[id(meta)] = meta_tensor(
                tuple(map(self.size, meta.shape)), meta.dtype
            )
        return found

    def _accepts(self, old: Any, new: Any, objects: Mapping[int, Any]) -> bool:
        """Whether a value of a call may stand where the tape has another."""
        kind = type(old)
        if kind is SymbolicSize:  # sympy orders the arithmetic of a float in its own way
            size = self.size(old.expr)
            return size == new or (type(new) is float and math.isclose(size, new, rel_tol=1e-14))
        if kind is DynamicNumber:
            factor = self.size(old.factor)
            if not factor:
                return False
            self.point[old.symbol] = new if type(old.factor) is int else new / factor
            return True
        if kind is CapturedTensor:
            tensor = objects[new[0]]
            if type(tensor) is np.ndarray:
                tensor = torch.from_numpy(tensor.copy())
            fits = tensor is old.tensor or _is_like(tensor, old.tensor)
            return fits and self.tensors.setdefault(old, tensor) is tensor
        if kind is tuple:  # an object, by its id
            return _are_alike(self.tape.objects[old[0]], objects[new[0]])
        return identity_key(old) == identity_key(new)  # by which NaN equals NaN


def _is_leaf(kind: Any) -> bool:
    """Whether an entry in a signature's kinds has a value."""
    return kind is Proxy or (isinstance(kind, type) and not issubclass(kind, (tuple, list, slice)))


def _is_like(new: Tensor, old: Tensor) -> bool:
    return type(new) is type(old) and new.layout == old.layout and meta_of(new) == meta_of(old)


def _are_alike(old: Any, new: Any, depth: int = _DEPTH) -> bool:
    """Whether an object that each run makes afresh, such as a closure, can stand for the other."""
    if identity_key(old) == identity_key(new):
        return True
    if type(old) is not type(new) or isinstance(old, (Tensor, Sealed, type, Enum)) or not depth:
        return False
    old_parts, new_parts = _parts(old), _parts(new)
    if old_parts is None or new_parts is None or old_parts.keys() != new_parts.keys():
        return False
    return all(_are_alike(part, new_parts[key], depth - 1) for key, part in old_parts.items())


def _parts(item: Any) -> dict[Any, Any] | None:
    """What an object consists of; None if Python cannot see all of its state."""
    if inspect.isfunction(item):
        captured = [cell.cell_contents for cell in item.__closure__ or ()]
        return dict(enumerate((item.__code__, item.__defaults__, item.__kwdefaults__, *captured)))
    if isinstance(item, partial):
        return dict(enumerate((item.func, item.args, item.keywords)))
    if inspect.ismethod(item):
        return dict(enumerate((item.__func__, item.__self__)))
    new = type(item).__new__
    is_visible = inspect.isfunction(new) or new in _CONSTRUCTORS
    return dict(contents(item)) if is_visible and type(item) is not object else None
