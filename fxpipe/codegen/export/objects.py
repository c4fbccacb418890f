"""Emits the objects that exported code refers to: classes, custom functions, opaque modules."""

from __future__ import annotations

import dis
import enum
import functools
import inspect
import math
import textwrap
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe.codegen import syntax
from fxpipe.codegen.syntax import NotEmittable, import_name
from fxpipe.codegen.variables import fresh
from fxpipe.ir.pytree import Attribute, contents

_IMPORTED = {"torch": torch, "F": torch.nn.functional, "math": math}
_MAX_DEPTH = 24  # of nested objects, which also stops at a cycle


class ObjectEmitter:
    """Emits code that makes an object again in a fresh process, and collects what that needs."""

    def __init__(self, weight_names: Mapping[int, str]) -> None:
        self.classes: dict[type, str] = {}  # custom autograd functions to copy, and their source
        self.loose: dict[str, Tensor] = {}  # tensors that opaque modules hold as plain attributes
        self._weight_names = weight_names
        self._depth = 0
        self._module_defaults = vars(nn.Module())

    def emit(self, item: Any) -> str:
        """Raises `NotEmittable` if a fresh process could not make `item` again."""
        self._depth += 1
        try:
            if self._depth > _MAX_DEPTH:
                raise NotEmittable(item)
            return syntax.literal(item, self._emit_object)
        finally:
            self._depth -= 1

    def require(self, item: Any) -> str:
        """`emit`, for an object without which the export cannot run."""
        try:
            return self.emit(item)
        except NotEmittable as error:
            raise ValueError(
                f"The model uses {error.args[0]!r}, which another process could not import. Define "
                "it at the top level of a module other than __main__, then export again."
            ) from None

    def _emit_object(self, item: Any) -> str:
        if isinstance(item, Tensor):
            name = self._weight_names.get(id(item))
            if name is None:
                name = f"_attribute{len(self.loose)}"
                self.loose[name] = item
            return f"weights[{name!r}]"
        if isinstance(item, torch.device):
            return f"torch.device({str(item)!r})"
        if isinstance(item, enum.Enum):
            return f"{self.emit(type(item))}[{item.name!r}]"
        if isinstance(item, functools.partial):
            parts = [self.emit(part) for part in (functools.partial, item.func, *item.args)]
            return f"{parts[0]}({', '.join(parts[1:])}, **{self.emit(item.keywords)})"
        if isinstance(item, type) or inspect.isroutine(item):
            return self._emit_code(item)
        return self._emit_instance(item)

    def _emit_instance(self, item: Any) -> str:
        """A call of `assemble`, with the object's items and attributes."""
        is_container = isinstance(item, (dict, list, tuple))
        if not is_container and type(item).__basicsize__ > _Plain.__basicsize__:
            raise NotEmittable(item)  # it keeps state where Python cannot see it
        items, attributes = {}, {}
        for step, part in contents(item):
            if not isinstance(step, Attribute):
                items[self.emit(step)] = self.emit(part)
            elif not (isinstance(item, nn.Module) and self._is_default(step.name, part)):
                attributes[repr(step.name)] = self.emit(part)
        kind = self.emit(type(item))
        return f"assemble({kind}, {syntax.dict_of(items)}, {syntax.dict_of(attributes)})"

    def _is_default(self, name: str, part: Any) -> bool:
        default = self._module_defaults.get(name, ...)
        return type(part) is type(default) and part == default

    def _emit_code(self, item: Any) -> str:
        """A class or function: copied into the package if it can be, or else imported."""
        if isinstance(item, type) and issubclass(item, torch.autograd.Function):
            if item not in self.classes and (text := _self_contained_source(item)):
                taken = {cls.__name__ for cls in self.classes}
                if fresh(item.__name__, taken.__contains__) == item.__name__:
                    self.classes[item] = text
            if item in self.classes:
                return item.__name__
        if inspect.isbuiltin(item) and (name := syntax.function(item, lambda _: "")):
            return name
        return f"find({import_name(item)!r})"


class _Plain:
    """Has the size of an object that keeps all its state in `__dict__`."""


def _self_contained_source(cls: type) -> str | None:
    """A custom autograd function's source, if it needs nothing but torch."""
    methods = [getattr(member, "__func__", member) for member in vars(cls).values()]
    try:
        text = textwrap.dedent(inspect.getsource(cls))
    except (OSError, TypeError):
        return None
    for method in filter(inspect.isfunction, methods):
        used = {
            name: method.__globals__[name]
            for name in _globals(method.__code__)
            if name in method.__globals__
        }
        if method.__closure__ or any(_IMPORTED.get(n) is not item for n, item in used.items()):
            return None
    try:  # its base classes and decorators must be within reach too
        exec(compile(text, "<source>", "exec"), dict(_IMPORTED))
    except (NameError, SyntaxError):
        return None
    return text


def _globals(code: types.CodeType) -> Iterator[str]:
    """The global names that a function, or one inside it, reads."""
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals(constant)
