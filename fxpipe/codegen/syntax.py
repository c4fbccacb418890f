"""Emits values and calls as Python. Text from the user only ever appears through `repr`."""

from __future__ import annotations

import ast
import enum
import inspect
import keyword
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import resolve_name

from fxpipe._text import printable
from fxpipe._torch import compat
from fxpipe._torch.export_support import find
from fxpipe.ir.pytree import Attribute, Branch, Constant, KeyPath, Leaf, TreeSpec

WIDTH = 100
_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "div": "/", "truediv": "/", "pow": "**", "matmul": "@"},
    **{"floordiv": "//", "mod": "%", "and": "&", "or": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
_PREFIX = {"neg": "-", "invert": "~"}
# Code that needs no parentheses as an operand. Anything else gets them, needed or not.
_ATOM = re.compile(r"[\w.\[\]']+")


class NotEmittable(Exception):
    """A value that source code cannot name."""


def is_name(text: Any) -> bool:
    """Whether generated code can use `text` as an identifier."""
    plain = isinstance(text, str) and text.isascii() and text.isidentifier()
    # Inside a class, Python would mangle a name that begins with two underscores.
    return plain and not keyword.iskeyword(text) and not text.startswith("__")


def to_name(text: str) -> str:
    """The identifier that is nearest to `text`."""
    name = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_") or "value"
    return name if is_name(name) else f"v_{name}"


def comment(text: str) -> str:
    return f"# {printable(text)}"


def docstring(text: str) -> str:
    """One line that is safe between triple quotes."""
    return printable(text.replace("\\", "\\\\").replace('"', '\\"'))


def member(owner: str, dotted: str) -> str:
    """`self.h[0].weight` for "h.0.weight"."""
    for part in filter(None, dotted.split(".")):
        if is_name(part):
            owner += f".{part}"
        elif part.isascii() and part.isdigit() and str(int(part)) == part:
            owner += f"[{part}]"
        else:
            owner = f"getattr({owner}, {part!r})"
    return owner


def follow_path(owner: str, path: KeyPath, emit: Callable[[Any], str]) -> str:
    """The part of `owner` at `path`, as in `owner['logits'].data`."""
    for step in path:
        if not isinstance(step, Attribute):
            owner += f"[{emit(step)}]"
        elif is_name(step.name):
            owner += f".{step.name}"
        else:
            owner = f"getattr({owner}, {step.name!r})"
    return owner


def import_name(item: Any) -> str:
    """`module:name`, if another process could import that."""
    name = f"{getattr(item, '__module__', None)}:{getattr(item, '__qualname__', None)}"
    module = name.partition(":")[0]
    try:
        if module in sys.modules and module != "__main__" and find(name) is item:
            return name
    except AttributeError:
        pass
    raise NotEmittable(item)


def literal(item: Any, other: Callable[[Any], str]) -> str:
    """Code for a constant, or a container of them. `other` emits whatever else it holds."""
    if isinstance(item, np.generic):
        item = item.item()
    if isinstance(item, enum.Enum):
        return other(item)
    if type(item) is float and not math.isfinite(item):
        return f"float('{item}')"
    if item is None or type(item) in (bool, int, float, complex, str, bytes, range):
        return repr(item)
    if item is ...:
        return "..."
    if isinstance(item, (torch.dtype, torch.layout, torch.memory_format)):
        return str(item)
    if type(item) in (tuple, torch.Size):
        return tuple_of([literal(part, other) for part in item])
    if type(item) in (list, torch.fx.immutable_collections.immutable_list):
        return f"[{', '.join(literal(part, other) for part in item)}]"
    if type(item) in (dict, torch.fx.immutable_collections.immutable_dict):
        return dict_of({literal(k, other): literal(v, other) for k, v in item.items()})
    if type(item) in (set, frozenset):
        return f"{type(item).__name__}({literal(sorted(item, key=repr), other)})"
    if type(item) is slice:
        return f"slice{literal((item.start, item.stop, item.step), other)}"
    return other(item)


def tuple_of(parts: Sequence[str]) -> str:
    return f"({parts[0]},)" if len(parts) == 1 else f"({', '.join(parts)})"


def dict_of(parts: Mapping[str, str]) -> str:
    return "{" + ", ".join(f"{key}: {part}" for key, part in parts.items()) + "}"


def structure(
    spec: TreeSpec,
    leaves: Sequence[str],
    emit: Callable[[Any], str],
    open_constructor: Callable[[type], str],
) -> str:
    """Code that builds a nested value from the code of its `leaves`.

    For a class other than tuple, list and dict, `open_constructor` begins a call, which is then
    given the items and the attributes.
    """
    if isinstance(spec, Leaf):
        return leaves[spec.index]
    if isinstance(spec, Constant):
        return emit(spec.value)
    assert isinstance(spec, Branch)
    parts = [
        (step, structure(child, leaves, emit, open_constructor)) for step, child in spec.children
    ]
    if spec.kind in (tuple, list):
        texts = [text for _, text in parts]
        return tuple_of(texts) if spec.kind is tuple else f"[{', '.join(texts)}]"
    items = {emit(k): text for k, text in parts if not isinstance(k, Attribute)}
    if spec.kind is dict:
        return dict_of(items)
    attributes = {repr(k.name): text for k, text in parts if isinstance(k, Attribute)}
    attributes = {
        key: "ITEM" if items.get(key) == text else text for key, text in attributes.items()
    }
    return f"{open_constructor(spec.kind)}, {dict_of(items)}, {dict_of(attributes)})"


def arguments(args: Sequence[str], kwargs: Mapping[str, str]) -> list[str]:
    """The items between a call's parentheses."""
    named = [f"{k}={text}" if is_name(k) else f"**{{{k!r}: {text}}}" for k, text in kwargs.items()]
    return [*args, *named]


def call(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any], emit: Callable[[Any], str]
) -> str:
    """A torch call as a person would write it."""
    name = getattr(func, "__name__", "")
    if name == "__get__":
        return f"{emit(args[0])}.{func.__self__.__name__}"
    kwargs = without_defaults(func, kwargs)
    named = {key: emit(item) for key, item in kwargs.items()}
    method = next((n for n in (name, f"__{name}__") if getattr(Tensor, n, None) is func), None)
    if method is None:
        return f"{function(func, emit)}({', '.join(arguments([*map(emit, args)], named))})"

    def operand(item: Any) -> str:
        return text if _ATOM.fullmatch(text := emit(item)) else f"({text})"

    bare = name.strip("_") if name.startswith("__") else name
    if name in ("__getitem__", "__setitem__"):
        subscript = f"{emit(args[0])}[{_index(args[1], emit)}]"
        return subscript if name == "__getitem__" else f"{subscript} = {emit(args[2])}"
    if bare in _PREFIX and len(args) == 1:
        return f"{_PREFIX[bare]}{operand(args[0])}"
    if len(args) == 2 and not kwargs:
        if bare in _INFIX:
            return f"{operand(args[0])} {_INFIX[bare]} {operand(args[1])}"
        if name.startswith("__r") and bare[1:] in _INFIX:
            return f"{operand(args[1])} {_INFIX[bare[1:]]} {operand(args[0])}"
    return f"{operand(args[0])}.{method}({', '.join(arguments([*map(emit, args[1:])], named))})"


def function(func: Any, emit: Callable[[Any], str]) -> str:
    """A function by its public name in torch, or else as `emit` gives it."""
    name = getattr(func, "__name__", "")
    if isinstance(func, (compat.OpOverload, compat.OpOverloadPacket)):
        return f"torch.ops.{func}"
    for prefix, module in (("F", F), ("torch", torch)):
        if getattr(module, name, None) is func:
            return f"{prefix}.{name}"
    public = resolve_name(func) or ""
    if public.startswith("torch."):
        return public.replace("torch.nn.functional", "F")
    return emit(func)


def _index(index: Any, emit: Callable[[Any], str]) -> str:
    """What goes between the brackets of a subscript."""

    def one(item: Any) -> str:
        if not isinstance(item, slice):
            return emit(item)
        ends = ("" if end is None else emit(end) for end in (item.start, item.stop, item.step))
        return ":".join(ends).removesuffix(":")

    several = isinstance(index, tuple) and len(index) > 1
    return ", ".join(map(one, index)) if several else one(index)


def without_defaults(func: Any, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
    """Leaves out the keyword arguments that only repeat a Python function's defaults."""
    if not kwargs or not inspect.isfunction(func):
        return kwargs
    defaults = {
        name: p.default
        for name, p in inspect.signature(func, follow_wrapped=False).parameters.items()
    }
    return {
        key: item
        for key, item in kwargs.items()
        if key != compat.WARNING_DEPTH_ARGUMENT
        and not (type(item) is type(defaults.get(key, ...)) and item == defaults[key])
    }


def names_read(code: str) -> set[str]:
    """The variables and global names that some code mentions."""
    return {node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name)}


def wrapped(line: str, indent: int, width: int = WIDTH) -> list[str]:
    """Breaks a long line inside its last bracket, an item to a line where need be."""
    margin = " " * indent
    if len(margin + line) <= width or not (pieces := _last_bracket(line)):
        return [margin + line]
    head, items, tail = pieces
    inner = [f"{margin}    {', '.join(items)}"]
    if len(inner[0]) > WIDTH:
        inner = [part for item in items for part in wrapped(item + ",", indent + 4)]
    return [margin + head, *inner, margin + tail]


# A string, a bracket or a comma.
_TOKEN = re.compile(r"""b?'(?:[^'\\]|\\.)*'|b?"(?:[^"\\]|\\.)*"|[][(){},]""")


def _last_bracket(line: str) -> tuple[str, list[str], str] | None:
    """The text up to the last outermost bracket that holds a list, its items, and the rest."""
    marks: list[int] = []  # where the items of the open outermost bracket begin
    depth, found = 0, None
    for token in _TOKEN.finditer(line):
        text = token.group()
        if text in "([{":
            if depth == 0:
                marks = [token.end()]
            depth += 1
        elif text in ")]}":
            depth -= 1
            if depth == 0 and (len(marks) > 1 or text == "}"):
                found = [*marks, token.end()]
        elif text == "," and depth == 1:
            marks.append(token.end())
    if not found:
        return None
    items = [line[a : b - 1].strip() for a, b in pairwise(found)]
    return (line[: found[0]], items, line[found[-1] - 1 :]) if all(items) else None
