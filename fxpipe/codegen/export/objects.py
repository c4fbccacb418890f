"""Spells the objects that exported code refers to: classes, custom functions, opaque modules."""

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

IMPORTED = {"torch": torch, "F": torch.nn.functional, "math": math}
_DEPTH = 24


class ObjectEmitter:
    def __init__(self, weight_names: Mapping[int, str]) -> None:
        self.classes: dict[type, tuple[str, str]] = {}  # copied as source: (name, text)
        self.loose: dict[str, Tensor] = {}  # tensors that opaque modules hold as plain attributes
        self._weight_names = weight_names
        self._depth = 0
        self._blank = vars(nn.Module())

    def spell(self, item: Any) -> str:
        """Raises `NotEmittable` if a fresh process could not make `item` again."""
        self._depth += 1
        try:
            if self._depth > _DEPTH:
                raise NotEmittable(item)
            return syntax.literal(item, self._spell_object)
        finally:
            self._depth -= 1

    def _spell_object(self, item: Any) -> str:
        if isinstance(item, Tensor):
            name = self._weight_names.get(id(item))
            if name is None:
                self.loose[name := f"_attribute{len(self.loose)}"] = item
            return f"weights[{name!r}]"
        if isinstance(item, torch.device):
            return f"torch.device({str(item)!r})"
        if isinstance(item, enum.Enum):
            return f"{self.spell(type(item))}[{item.name!r}]"
        if isinstance(item, functools.partial):
            parts = [self.spell(part) for part in (functools.partial, item.func, *item.args)]
            return f"{parts[0]}({', '.join(parts[1:])}, **{self.spell(item.keywords)})"
        if isinstance(item, type) or inspect.isroutine(item):
            return self._spell_code(item)
        if (
            not isinstance(item, (dict, list, tuple))
            and type(item).__basicsize__ > _Plain.__basicsize__
        ):
            raise NotEmittable(item)  # it keeps state where Python cannot see it
        items, attributes = {}, {}
        for step, part in contents(item):
            if not isinstance(step, Attribute):
                items[self.spell(step)] = self.spell(part)
            elif not (isinstance(item, nn.Module) and self._is_default(step.name, part)):
                attributes[repr(step.name)] = self.spell(part)
        made = syntax.dict_of(items), syntax.dict_of(attributes)
        return f"assemble({self.spell(type(item))}, {made[0]}, {made[1]})"

    def _is_default(self, name: str, part: Any) -> bool:
        default = self._blank.get(name, ...)
        return type(part) is type(default) and part == default

    def _spell_code(self, item: Any) -> str:
        if isinstance(item, type) and issubclass(item, torch.autograd.Function):
            if item not in self.classes and (text := _self_contained_source(item)):
                taken = {name for name, _ in self.classes.values()}
                if fresh(item.__name__, taken) == item.__name__:
                    self.classes[item] = item.__name__, text
            if item in self.classes:
                return self.classes[item][0]
        if inspect.isbuiltin(item) and (name := syntax.function(item, lambda _: "")):
            return name
        return f"find({import_name(item)!r})"


class _Plain:
    pass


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
        if method.__closure__ or any(IMPORTED.get(n) is not item for n, item in used.items()):
            return None
    try:  # its base classes and decorators must be within reach too
        exec(compile(text, "<source>", "exec"), dict(IMPORTED))
    except (NameError, SyntaxError):
        return None
    return text


def _globals(code: types.CodeType) -> Iterator[str]:
    yield from (op.argval for op in dis.get_instructions(code) if op.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _globals(constant)
