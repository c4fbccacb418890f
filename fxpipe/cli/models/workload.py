"""A model with a made-up batch for it, and the ways of making both that all sources share."""

from __future__ import annotations

import importlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fxpipe._torch.meta_init import MetaParameters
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
    images: int = 0  # in each row of text
    image_size: tuple[int, int] | None = None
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
            with MetaParameters().on_registration():
                return constructor()

    def integers(self, below: int, *shape: int) -> Tensor:
        """An input with rows of this shape. It is random only if the model is to run."""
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
    """A model with the arguments and the loss to call it with."""

    model: nn.Module
    source: str  # the library or the file that made it
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)  # with `target`, if the loss takes one
    loss_fn: Callable[..., Tensor] | None = None
    notes: list[str] = field(default_factory=list)  # where it is not quite what the user named
    rows: int | None = None  # where they are known
    tokens: int | None = None  # in the batch
    images: int = 0  # in each row of text

    def shapes(self) -> str:
        """Such as "input_ids [8, 12], labels [8, 12]"."""
        inputs = Inputs.of(self.model.forward, self.args, self.kwargs)
        named = zip(inputs.names, inputs.tensors, strict=True)
        return ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in named) or "no input"


def with_described_inputs(model: nn.Module, source: str, spec: WorkloadSpec) -> Workload:
    """The model with the inputs that `--input` describes."""
    workload = Workload(model, source, loss_fn=any_loss, rows=spec.rows)
    for name, shape, integer in spec.inputs:
        tensor = spec.integers(2, *shape) if integer else spec.floats(model, *shape)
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


def require(name: str, wanted_for: str) -> ModuleType:
    """Imports an optional library, or says how to install it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ValueError(
            f"{wanted_for} needs {error.name}, which is not installed: pip install {name}"
        ) from None
