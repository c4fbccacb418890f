"""The few helpers that generated code needs.

An exported package holds a copy of this file as `support.py`, so it imports nothing from fxpipe.
"""

from __future__ import annotations

import copy
import importlib
import operator
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor, nn


class Weight(NamedTuple):
    """Declares one weight of a stage."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    kind: str = "parameter"  # or "frozen", or "buffer"


class WeightHolder(nn.Module):
    """Holds weights where the model holds them, so that they keep their names."""

    def __getitem__(self, key: int | str) -> Any:
        return getattr(self, str(key))


class Stage(WeightHolder):
    """A part of a model. Its weights are on the meta device until `assign` gives real ones."""

    WEIGHTS: ClassVar[dict[str, Weight]] = {}
    OPAQUE: ClassVar[tuple[str, ...]] = ()  # modules that it calls as they are

    def __init__(self, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self.register_buffer("_anchor", torch.empty(0, device=device), persistent=False)
        for name, weight in self.WEIGHTS.items():
            assign(self, name, torch.empty(weight.shape, dtype=weight.dtype, device="meta"))
        for path in self.OPAQUE:
            group_at(self, path)


def device_of(stage: Stage) -> torch.device:
    """The device of a stage, even of one with no weights. It follows `stage.to(...)`."""
    return stage.get_buffer("_anchor").device


def group_at(root: nn.Module, path: str) -> nn.Module:
    """The module at a dotted path, made on the way if need be."""
    for name in filter(None, path.split(".")):
        if not hasattr(root, name):
            root.add_module(name, WeightHolder())
        root = getattr(root, name)
    return root


def assign(stage: Stage, name: str, tensor: Tensor) -> Tensor:
    """Gives a stage one of the weights that it declares. Returns it as the stage holds it."""
    path, _, key = name.rpartition(".")
    kind, owner = stage.WEIGHTS[name].kind, group_at(stage, path)
    if kind == "buffer":
        owner.register_buffer(key, tensor)
    else:
        is_ready = isinstance(tensor, nn.Parameter)
        setattr(owner, key, tensor if is_ready else nn.Parameter(tensor, kind == "parameter"))
    return getattr(owner, key)


class GuardError(ValueError):
    """The code was generated for other inputs than these."""


class ShapeError(GuardError):
    """An opaque module returned another shape than it did when the model was traced."""

    def __init__(self, module: str, found: Any, expected: Any) -> None:
        super().__init__(
            f"{module} returned {found} where {expected} was expected: its result's shape depends "
            "on its data."
        )
        self.module = module


def expect(holds: Any, assumption: str) -> None:
    """Raises `GuardError` unless something that tracing assumed holds for this call."""
    if not holds:
        raise GuardError(
            f"This code was generated for calls in which {assumption}. Call the pipeline with "
            "inputs like these, then export it again."
        )


def expect_tensor(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    holds = tensor.shape == shape and tensor.dtype == dtype
    expect(holds, f"{name} is {list(shape)} of {dtype}, not {list(tensor.shape)} of {tensor.dtype}")


def check_shape(module: str, result: Tensor | None, shape: tuple[int, ...] | None) -> None:
    """Raises `ShapeError` unless an opaque module's result has this shape, or both are None."""
    found = tuple(result.shape) if isinstance(result, Tensor) else result
    if found != shape:
        raise ShapeError(module, found, shape)


def find(name: str) -> Any:
    """Imports `package.module:Class`."""
    module, _, attribute = name.partition(":")
    return operator.attrgetter(attribute)(importlib.import_module(module))


ITEM = object()  # an attribute that holds the same as the item of its name


def assemble(kind: type, items: Mapping[Any, Any], attributes: Mapping[str, Any]) -> Any:
    """An object with these items and attributes, made without running its constructor."""
    made: Any
    if issubclass(kind, tuple):
        made = kind(*items.values()) if hasattr(kind, "_fields") else kind(items.values())
    else:
        made = kind.__new__(kind)  # type: ignore[call-overload]
    if isinstance(made, nn.Module):
        nn.Module.__init__(made)
    if isinstance(made, list):
        list.extend(made, items.values())
    if isinstance(made, dict):
        for key, item in items.items():
            (OrderedDict if isinstance(made, OrderedDict) else dict).__setitem__(made, key, item)
    for name, item in attributes.items():
        object.__setattr__(made, name, items[name] if item is ITEM else item)
    return made


def restore(name: str, items: Mapping[Any, Any], attributes: Mapping[str, Any]) -> Any:
    """`assemble` for an output: where its class cannot be imported, a plain dict or tuple."""
    try:
        kind = find(name)
    except (ImportError, AttributeError):
        is_sequence = bool(items) and list(items) == list(range(len(items)))
        return tuple(items.values()) if is_sequence else dict(items or attributes)
    return assemble(kind, items, attributes)


def optional(make: Callable[[], Any]) -> Any:
    """A part of an output that needs the model's library, or None where that is missing."""
    try:
        return make()
    except (ImportError, AttributeError):
        return None


def bind(
    args: Sequence[Any], kwargs: Mapping[str, Any], positional: Sequence[str], traced: Sequence[str]
) -> dict[str, Any]:
    """A call's arguments by name. Only those that were traced may be given."""
    given = dict(zip(positional, args, strict=False)) | dict(kwargs)
    names = {name for name, item in given.items() if item is not None or name in traced}
    fits = names == set(traced) and len(args) <= len(positional)
    expect(fits, f"the arguments are {list(traced)}, not {list(given)}")
    return given


class Package(nn.Module):
    """An exported model: stages that share their weights, and the opaque modules that they call.

    The weight files lie beside `file`. `rebuild(weights)` gives a maker for each opaque module
    that could be exported. If the original model is `supplied`, its modules are copied instead.
    """

    STAGES: ClassVar[dict[str, type[Stage]]]
    FILES: ClassVar[list[str]]
    TRAINING: ClassVar[bool]
    TIED: ClassVar[dict[str, str]] = {}  # a weight's other names inside opaque modules

    def __init__(self, file: str, device: Any, rebuild: Any, supplied: Any) -> None:
        super().__init__()
        self.weights: dict[str, Tensor] = {}
        for name in self.FILES:
            self.weights |= load_file(Path(file).with_name(name), str(device))
        for name, kind in self.STAGES.items():
            stage = kind(device)
            self.add_module(name, stage)
            for key in stage.WEIGHTS:
                self.weights[key] = assign(stage, key, self.weights[key])
        stages: list[Any] = list(self.children())
        for stage in stages:
            for path in stage.OPAQUE:
                stage.set_submodule(path, self._opaque(path, rebuild, supplied))
        if all(type(stage).forward is Stage.forward for stage in stages):  # it was not traced
            self.model = self._opaque("", rebuild, supplied)
        self.training = self.TRAINING

    def check_mode(self) -> None:
        expect(self.training == self.TRAINING, f"the model is in training={self.TRAINING} mode")

    def _opaque(self, path: str, rebuild: Any, supplied: Any) -> nn.Module:
        """The opaque module at `path`, holding the package's weights."""
        module = None
        if supplied is not None:
            by_name = isinstance(supplied, Mapping)
            module = copy.deepcopy(supplied[path] if by_name else supplied.get_submodule(path))
            if module.training != self.TRAINING:
                module.train(self.TRAINING)
        elif rebuild and (make := rebuild(self.weights).get(path)):
            module = optional(make)
        if module is None:
            raise ValueError(
                f"The module {path!r} runs as it is, and its class cannot be imported here. Pass "
                "the original model: load(model)."
            )
        for prefix, owner in module.named_modules(prefix=path, remove_duplicate=False):
            for table in (owner._parameters, owner._buffers):
                for key, tensor in table.items():
                    name = f"{prefix}.{key}" if prefix else key
                    if tensor is not None:
                        table[key] = self.weights[self.TIED.get(name, name)]
        return module
