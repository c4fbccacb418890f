"""A model with a made-up batch for it, and the ways of making both that all sources share."""

from __future__ import annotations

import importlib
import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from fxpipe.cli.arguments import InputOption
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.pytree import flatten
from fxpipe.tracer.request import default_loss

_LARGEST = 2**32  # elements of one input


@dataclass(frozen=True)
class WorkloadSpec:
    """What a command needs of a model, and what the user said about it."""

    runs: bool  # If not, neither the weights nor the batch need values.
    pretrained: bool
    labelled: bool  # The batch should give a loss.
    default_batch: int
    default_seq: int
    batch: int | None = None
    seq: int | None = None
    image_size: int | None = None
    inputs: Sequence[InputOption] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)  # for its config or constructor
    dtype: torch.dtype | None = None
    precise: bool = False  # Without a dtype, float32 comes before the one in a config.

    @property
    def rows(self) -> int:
        return self.batch or self.default_batch

    def build(self, constructor: Callable[[], nn.Module]) -> nn.Module:
        """The model, in no memory unless it is to run."""
        if self.runs:
            return constructor()
        try:
            with torch.device("meta"):
                return constructor()
        except RuntimeError:  # It computes its sizes with tensors.
            with weightless():
                return constructor()

    def integers(self, below: int, *shape: int) -> Tensor:
        tensor = self._zeros(shape, torch.int64)
        return tensor.random_(max(below, 1)) if self.runs else tensor

    def floats(self, model: nn.Module, *shape: int) -> Tensor:
        tensor = self._zeros(shape, dtype_of(model))
        return tensor.normal_() if self.runs else tensor

    def _zeros(self, row: Sequence[int], dtype: torch.dtype) -> Tensor:
        if (count := math.prod(shape := [self.rows, *row])) > _LARGEST:
            raise ValueError(
                f"An input of {shape} has over {_LARGEST:,} elements. Give a smaller --batch."
            )
        # NumPy's zeros take no memory until they are written.
        return torch.from_numpy(np.zeros(count * dtype.itemsize, np.uint8)).view(dtype).view(shape)


@dataclass
class Workload:
    model: nn.Module
    source: str  # the library or the file that made it
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)  # with `target`, if the loss takes one
    loss_fn: Callable[..., Tensor] | None = None
    notes: list[str] = field(default_factory=list)  # where it is not quite what the user named
    rows: int | None = None  # where they are known
    tokens: int | None = None  # in the batch

    def shapes(self) -> str:
        inputs = Inputs.of(self.model.forward, self.args, self.kwargs)
        named = zip(inputs.names, inputs.tensors, strict=True)
        return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in named) or "no input"


def described(model: nn.Module, source: str, order: WorkloadSpec) -> Workload:
    """The model with the inputs that `--input` describes."""
    workload = Workload(model, source, loss_fn=any_loss, rows=order.rows)
    for name, shape, integer in order.inputs:
        tensor = order.integers(2, *shape) if integer else order.floats(model, *shape)
        if name:
            workload.kwargs[name] = tensor
        else:
            workload.args += (tensor,)
    return workload


def any_loss(output: Any) -> Tensor:
    """The model's own loss, or else one that reaches every output, and costs next to nothing."""
    if (loss := default_loss(output)) is not None:
        return loss
    terms = [t.float().square().mean() for t in flatten(output)[0] if t.requires_grad]
    if not terms:
        raise ValueError("No output of this model has a gradient. Pass --inference.")
    return sum(terms[1:], terms[0])


def dtype_of(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


@contextmanager
def weightless() -> Iterator[None]:
    """Parameters go to the meta device as they are made, and other tensors keep their values."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return None
        if id(parameter) not in twins:  # One that is registered twice is tied.
            twins[id(parameter)] = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            weakref.finalize(parameter, twins.pop, id(parameter))
        return twins[id(parameter)]

    twins: dict[int, nn.Parameter] = {}
    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        yield


def require(name: str, wanted_for: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"{wanted_for} needs {error.name}, which is not installed: pip install {name}"
        ) from None
