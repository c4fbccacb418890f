"""One call's arguments, as tensors and a recipe, with the names that the model gives them."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fxpipe.ir.fake_tensors import memory_order
from fxpipe.ir.pytree import (
    Constant,
    KeyPath,
    TreeSpec,
    flatten,
    format_path,
    leaf_paths,
    paths,
    unflatten,
)

_ARGS, _KWARGS = 0, 1  # the first step of a path into a call


@dataclass(frozen=True)
class Inputs:
    """The arguments of one call to a model, and the target for its `loss_fn`."""

    tensors: list[Tensor]
    spec: TreeSpec  # of (args, kwargs, what loss_fn takes after the output)
    forward: Callable[..., Any]
    given: Any = None  # the caller's own objects, which an untraced model may change
    duplicates: dict[int, int] = field(default_factory=dict)  # index -> that tensor's first index

    @classmethod
    def of(cls, forward: Callable[..., Any], args: Any, kwargs: Any, target: Any = None) -> Inputs:
        given = tuple(args), dict(kwargs), () if target is None else (target,)
        tensors, spec = flatten(given)
        return cls(tensors, spec, forward, given)

    def call(self) -> tuple[Any, Any, Any]:
        """The args, the kwargs, and what `loss_fn` takes after the output."""
        return self.given or unflatten(self.spec, self.tensors)

    def with_duplicates_marked(self) -> Inputs:
        """Notes which tensors are passed more than once."""
        # Attention asks whether `query is key`. Labels that are the input ids need no such care.
        first: dict[int, int] = {}
        duplicates = {}
        for index, tensor in enumerate(self.tensors):
            if tensor.is_floating_point() and first.setdefault(id(tensor), index) != index:
                duplicates[index] = first[id(tensor)]
        return replace(self, duplicates=duplicates) if duplicates else self

    def detached(self) -> Inputs:
        """The same call, without a hold on the graph that computed its tensors."""
        tensors = [t.detach().requires_grad_() if t.grad_fn else t for t in self.tensors]
        return replace(self, tensors=tensors, given=None)

    def copied(self) -> Inputs:
        """The same call on copies of its tensors, for a run that may write to them."""
        copies = {id(t): t.detach().clone().requires_grad_(t.requires_grad) for t in self.tensors}
        return replace(self, tensors=[copies[id(t)] for t in self.tensors], given=None)

    def without_target(self) -> Inputs:
        return Inputs.of(self.forward, *self.call()[:2])

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [() if tensor.is_nested else tuple(tensor.shape) for tensor in self.tensors]

    @property
    def kinds(self) -> tuple[Any, ...]:
        """What a trace assumes about each tensor, other than its sizes."""
        return tuple((t.dtype, t.requires_grad, _order(t)) for t in self.tensors)

    @cached_property
    def constants(self) -> dict[KeyPath, Any]:
        """The arguments that hold no tensor, by their paths."""
        return {path: end.value for path, end in paths(self.spec) if isinstance(end, Constant)}

    @cached_property
    def positional(self) -> list[str]:
        """The names of the arguments that `forward` takes by position."""
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        try:
            parameters = inspect.signature(self.forward).parameters.values()
        except ValueError:  # compiled code has no signature
            return []
        return [parameter.name for parameter in parameters if parameter.kind in kinds]

    def argument_name(self, position: int) -> str:
        return self.positional[position] if position < len(self.positional) else f"arg{position}"

    @cached_property
    def names(self) -> list[str]:
        """A name for each tensor, such as `input_ids` or `batch.features.values`."""
        names = []
        for part, step, *rest in leaf_paths(self.spec):
            if part == _ARGS:
                head = self.argument_name(step)
            else:
                head = step if part == _KWARGS else "target"
            names.append(format_path((head, *rest)))
        return names

    def batch_size_mismatch(self) -> str | None:
        """A message, if the tensors do not all begin with the same number of rows."""
        shapes = {n: t.shape for n, t in zip(self.names, self.tensors, strict=True) if t.dim()}
        if len({shape[0] for shape in shapes.values()}) < 2:
            return None
        listed = ", ".join(f"{name} is {list(shape)}" for name, shape in shapes.items())
        return f"the inputs disagree on the batch size: {listed}"


def _order(tensor: Tensor) -> tuple[int, ...] | None:
    return memory_order(tensor) if tensor.layout == torch.strided and not tensor.is_nested else None
