"""Finds weight initialisation that building a model on the meta device has lost.

Code in a constructor, such as `nn.init.zeros_(self.head.weight)`, has no effect there. It cannot be
run again, since the constructor's arguments are gone, and the model would silently start from other
values. So the constructors' bytecode is searched for writes, and the loader refuses such a model.
"""

from __future__ import annotations

import dis
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn

from fxpipe._torch import compat
from fxpipe.storage.loading.initialisers import initialiser_names

_LIBRARIES = ("torch", "transformers", "peft")  # whose initialisers do all that constructors do
_WRITES = {name for name in dir(nn.init) if name.endswith("_") and not name.startswith("_")}
_WRITES |= {"fill_", "zero_", "copy_", "mul_", "div_", "add_"}


def lost_initialisation(model: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """Maps each of these parameters whose initialisation may be lost to the code that did it."""
    lost = {}
    parameters = dict(model.named_parameters())
    for name in filter(parameters.__contains__, names):
        modules = [model]
        for key in name.split(".")[:-1]:
            modules.append(modules[-1].get_submodule(key))
        kinds: list[Any] = list(map(type, modules))
        has_outer_initialiser = any(map(initialiser_names, kinds[:-1]))
        if place := next(filter(None, map(_constructor_write, kinds)), None):
            lost[name] = place
        elif not has_outer_initialiser and _was_rewritten(modules[-1], parameters[name]):
            lost[name] = f"Code outside {kinds[-1].__name__}"
    return lost


def _was_rewritten(layer: nn.Module, parameter: nn.Parameter) -> bool:
    """Whether other code has written a parameter of one of torch's layers.

    Version counters work on the meta device too. The layer itself writes each weight once, and
    once more to zero a padding row.
    """
    own = 1 if getattr(layer, "padding_idx", None) is None else 2
    return type(layer).__module__.startswith("torch.") and compat.version(parameter) > own


def _is_library(item: Any) -> bool:
    return (item.__module__ or "").partition(".")[0] in _LIBRARIES


@cache
def _constructor_write(kind: type) -> str | None:
    """Describes the first write in a class's constructors, or in the functions that they name."""
    pending = [vars(base).get("__init__") for base in kind.__mro__]
    seen = set()
    while pending:
        function = pending.pop()
        if not isinstance(function, FunctionType) or _is_library(function) or function in seen:
            continue
        seen.add(function)
        pending.append(getattr(function, "__wrapped__", None))
        for code in _nested(function.__code__):
            if line := next(_writes(code), None):
                return f"The constructor of {kind.__name__} ({code.co_filename}:{line})"
            methods = (name for name in code.co_names if name not in initialiser_names(kind))
            pending += [getattr(kind, name, None) for name in methods]
            named = [function.__globals__.get(name) for name in code.co_names]
            modules = (item for item in named if isinstance(item, ModuleType))
            pending += [*named, *(vars(m).get(name) for m in modules for name in code.co_names)]
    return None


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _writes(code: CodeType) -> Iterator[int]:
    """Yields the lines that name an initialising function, or assign to a tensor's `.data`."""
    for before, step in pairwise(dis.get_instructions(code)):
        assigns = step.opname == "STORE_ATTR" and step.argval == "data" and before.argval != "self"
        if assigns or (step.opcode in dis.hasname and step.argval in _WRITES):
            yield (step.positions and step.positions.lineno) or code.co_firstlineno
