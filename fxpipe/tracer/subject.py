"""What is to be traced."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from fxpipe.colocate import Colocate
from fxpipe.randomness import StepSeed
from fxpipe.tracer.graph import LOSS, ROOT, Untraceable
from fxpipe.tracer.inputs import Inputs
from fxpipe.tracer.probe import Prober, Trial
from fxpipe.tracer.state import State

_LARGE = 0.5  # a module with more of the parameters than this would leave nothing to split


@dataclass
class Subject:
    """A model and one call to it."""

    model: nn.Module
    loss_fn: Callable[..., Any] | None
    inputs: Inputs
    device: torch.device  # that the fake tensors claim, and that probes run on
    home: torch.device  # that the user had the model on
    seed: StepSeed
    grad: bool  # whether the call computes gradients
    loss_only: bool  # whether the rest of the output goes unread
    for_export: bool

    def __post_init__(self) -> None:
        self.modules = dict(self.model.named_modules())
        self.weights = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        self.names = {id(tensor): name for name, tensor in self.weights.items()}
        self._large: dict[str, bool] = {ROOT: True, LOSS: False}
        self._size = sum(p.numel() for p in self.model.parameters())

    def rehearse(self) -> None:
        """Runs the model for real and undoes it, so that a mistake raises before anything moves."""
        args, kwargs, extra = self.inputs.copied().call()

        def step() -> None:
            output = self.model(*args, **kwargs)
            if self.loss_fn:
                self.loss_fn(output, *extra)

        prober = Prober(State.around(self.model, self.loss_fn), self.device)
        with prober.state.sandbox(), Colocate(), suppress(Untraceable):
            prober.run(step, ((), {}), Trial({}, {}, self.device))

    def is_large(self, path: str) -> bool:
        if path not in self._large:
            below = (child.parameters() for child in self.modules[path].children())
            size = sum({id(p): p.numel() for some in below for p in some}.values())
            self._large[path] = size > _LARGE * self._size
        return self._large[path]
