"""Tells the ops which stage and micro-batch their thread is running, so generated code need not."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch.rng import StepSeed
from fxpipe.ops.embedding_grad import EmbeddingGradient
from fxpipe.ops.generators import StageGenerators
from fxpipe.ops.weight_grad import DeferredWeightGrad


@dataclass
class StageContext:
    """The state that the ops of one stage share during one step."""

    seed: StepSeed
    device: torch.device
    defers_weight_grads: bool = False  # whether the schedule splits the stage's backward passes
    microbatch: int = 0
    microbatches: int = 1
    # Collects the running backward pass's weight gradients. None: they are computed at once.
    deferred_grads: list[DeferredWeightGrad] | None = None
    # Autocast's copies of the weights, which are made once a step.
    casts: dict[tuple[Tensor, torch.dtype], Tensor] = field(default_factory=dict)
    embeddings: dict[Tensor, EmbeddingGradient] = field(default_factory=dict)  # by table
    # For a compiled stage, by node name: what takes a layer's input and its output's gradient.
    grad_callbacks: dict[str, Callable[[Tensor, Tensor], None]] = field(default_factory=dict)
    generators: StageGenerators | None = None  # None: no other thread runs a stage meanwhile

    def submit(self, weight_grad: DeferredWeightGrad) -> None:
        """Leaves a weight gradient to the schedule, or computes it if this pass defers none."""
        if self.deferred_grads is None:
            weight_grad.compute()
        else:
            self.deferred_grads.append(weight_grad)

    def autocast(
        self, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> tuple[Tensor, Tensor, Any]:
        """A layer's operands as autocast would cast them. The weight is also detached."""
        kind = x.device.type
        if not torch.is_autocast_enabled(kind) or weight.dtype == torch.float64:
            return x, weight.detach(), bias
        dtype = torch.get_autocast_dtype(kind)
        if (cast := self.casts.get((weight, dtype))) is None:
            cast = self.casts[weight, dtype] = weight.detach().to(dtype)
        return x.to(dtype), cast, None if bias is None else bias.to(dtype)


_thread = threading.local()


@contextmanager
def use_context(context: StageContext) -> Iterator[None]:
    """Makes `context` this thread's current one."""
    outer = getattr(_thread, "context", None)
    _thread.context = context
    try:
        yield
    finally:
        _thread.context = outer


def current_context() -> StageContext:
    return _thread.context


def seeded(serial: int, shared: bool = False) -> AbstractContextManager[Any]:
    """Seeds the generators for the node numbered `serial`, from the step and the micro-batch.

    `shared`: the node's result has no batch axis, so every micro-batch and replica draws alike.
    """
    context = current_context()
    seed = context.seed.common if shared else context.seed
    key = serial, 0 if shared else context.microbatch
    if context.generators is None:
        return seed.seeded(context.device, *key)
    return seed.seeded_by(partial(context.generators.reseeded, serial), *key)
