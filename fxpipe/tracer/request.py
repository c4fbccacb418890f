"""What is to be traced, and how a model and its loss are called."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe._torch.colocate import ColocateMode
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.graph import LOSS, ROOT, Untraceable
from fxpipe.ir.inputs import Inputs
from fxpipe.opaque.probe import Prober
from fxpipe.state.watcher import StateWatcher

_LARGE = 0.5  # a module with more of the parameters than this would leave nothing to split


@dataclass(kw_only=True)
class TraceRequest:
    """A model and one call to it."""

    model: nn.Module
    loss_fn: Callable[..., Any] | None
    inputs: Inputs
    device: torch.device  # that the fake tensors claim, and that probes run on
    original_device: torch.device  # that the user had the model on
    seed: StepSeed
    grad: bool  # whether the call computes gradients
    loss_only: bool  # whether the rest of the output goes unread
    for_export: bool  # whether to keep every Python value as a constant of the graph

    def __post_init__(self) -> None:
        self.modules = dict(self.model.named_modules())
        self.paths = {id(module): path for path, module in self.modules.items()}
        self.weights = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        self.names = {id(tensor): name for name, tensor in self.weights.items()}
        self._large: dict[str, bool] = {ROOT: True, LOSS: False}
        self._size = sum(p.numel() for p in self.model.parameters())

    def run_for_real(self) -> None:
        """Runs the model and undoes that, so that a user's error is raised before weights move."""
        given = self.inputs.copied().call()

        def step() -> None:
            call_model(call_plainly, self.model, self.loss_fn, given)

        prober = Prober(StateWatcher.around(self.model, self.loss_fn), self.device)
        with prober.state.sandbox(), ColocateMode(), suppress(Untraceable):
            prober.run_closure(step, self.device)

    def is_large(self, path: str) -> bool:
        """Whether a module's submodules hold too many of the parameters for it to be opaque."""
        if path not in self._large:
            below = (child.parameters() for child in self.modules[path].children())
            size = sum({id(p): p.numel() for some in below for p in some}.values())
            self._large[path] = size > _LARGE * self._size
        return self._large[path]


def call_model(
    enter: Callable[..., Any], model: nn.Module, loss_fn: Callable[..., Any] | None, given: Any
) -> tuple[Any, Any]:
    """The output and the loss. `enter(callee, *args, **kwargs)` makes each of the two calls."""
    args, kwargs, extra = given
    output = enter(model, *args, **kwargs)
    return output, default_loss(output) if loss_fn is None else enter(loss_fn, output, *extra)


def call_plainly(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a function, or a module with its hooks, bypassing the tracer's interception."""
    if isinstance(callee, nn.Module):
        return compat.call_with_hooks(callee, *args, **kwargs)
    return callee(*args, **kwargs)


def default_loss(output: Any) -> Any:
    """The output's `loss`, or the output if it is a scalar."""
    if isinstance(output, Tensor):
        return output if output.dim() == 0 or tuple(output.shape) == (1,) else None
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)


def main_tensors(result: Any) -> list[Tensor]:
    """The tensors that a module returns alone or in a tuple."""
    parts = result if isinstance(result, tuple) else [result]
    return [part for part in parts if isinstance(part, Tensor)]
