"""A model with its batches, made repeatable so that two runs of it can be compared."""

from __future__ import annotations

import copy
import random
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils._pytree import tree_map_only

ROWS = 3  # two micro-batches are then uneven, and one has a single row
NOISE = re.compile("drop|jitter|noise|stochastic", re.IGNORECASE)


class Unbuildable(Exception):
    """The architecture does not train unsplit at a small size, so there is nothing to compare."""


@dataclass
class Batch:
    kwargs: dict[str, Any]
    args: tuple[Any, ...] = ()
    target: Any = None  # for the workload's `loss_fn`

    def to(self, dtype: torch.dtype) -> Batch:
        def cast(tensor: Tensor) -> Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        return Batch(*tree_map_only(Tensor, cast, (self.kwargs, self.args, self.target)))


@dataclass
class Workload:
    description: str
    model: nn.Module
    batches: list[Batch]  # one for each step
    loss_fn: Callable[..., Tensor] | None = None
    mixes: bool = False  # whether, unsplit, one row or document changes another's results

    def step(self, batch: Batch) -> Tensor:
        """One forward and backward pass of the unsplit model."""
        self.reset()
        output = self.model(*batch.args, **batch.kwargs)
        loss = self.loss_fn(output, batch.target) if self.loss_fn else output["loss"]
        loss.backward()
        return loss.detach()

    def reset(self) -> None:
        """Clears the gradients, and seeds the generators that a model's Python may draw from."""
        self.model.zero_grad()
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)

    def copy(self, dtype: torch.dtype = torch.float32) -> Workload:
        """Shares nothing, since some models write to their inputs."""
        twin = copy.deepcopy(self)
        if dtype is torch.float32:
            return twin
        if dtype is torch.float64 and hasattr(twin.model, "set_experts_implementation"):
            twin.model.set_experts_implementation("eager")  # the grouped kernel has no float64
        batches = [batch.to(dtype) for batch in twin.batches]
        return replace(twin, model=twin.model.to(dtype), batches=batches)


def first_that_trains(builders: Iterable[Callable[[], Workload]]) -> Workload:
    """The first workload that gives a finite loss and gradient. It has not been run itself."""
    failures = []
    for build in builders:
        try:
            torch.manual_seed(0)
            workload = build()
            trial = workload.copy()
            for batch in trial.batches:
                loss = trial.step(batch)
                gradients = [p.grad for p in trial.model.parameters() if p.grad is not None]
                if not all(tensor.isfinite().all() for tensor in (loss, *gradients)):
                    raise Unbuildable("the loss or its gradient is not finite")
        except Exception as error:
            failures.append(error)
        else:
            return workload
    raise Unbuildable(describe(failures[0])) from failures[0]


def prepare(model: nn.Module) -> nn.Module:
    """Puts the model in training mode, with no noise and no weight that is all zeros."""
    for module in model.modules():
        is_noise = NOISE.search(type(module).__name__)
        for name, item in list(vars(module).items()):
            if isinstance(item, float) and (NOISE.search(name) or (is_noise and name == "p")):
                setattr(module, name, 0.0)
    for parameter in model.parameters():
        if parameter.numel() and parameter.is_floating_point() and parameter.abs().max() < 1e-4:
            nn.init.normal_(parameter, std=0.02)  # a closed gate would hide wrong gradients
    return model.train()


def count_weights(build: Callable[[], Any]) -> int:
    """The elements that a model would hold, found without allocating them."""
    try:
        with torch.device("meta"):
            model = build()
    except NotImplementedError:  # the constructor computes its sizes with tensors
        with register_module_parameter_registration_hook(_on_meta):
            model = build()
    return sum(tensor.numel() for tensor in (*model.parameters(), *model.buffers()))


def _on_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())[:400]
    return text if isinstance(error, Unbuildable) else f"{type(error).__name__}: {text}"
