"""Tells the layers what their thread is working on, so that generated code need not."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxpipe._torch.rng import StepSeed

if TYPE_CHECKING:
    from fxpipe.ops.embedding_grad import EmbeddingGradient
    from fxpipe.ops.generators import StageGenerators
    from fxpipe.ops.weight_grad import DeferredWeightGrad


@dataclass
class StageContext:
    seed: StepSeed
    device: torch.device
    defers_weight_grads: bool = False  # whether the stage's backward passes come in two parts
    microbatch: int = 0
    microbatches: int = 1
    deferred_grads: list[DeferredWeightGrad] | None = (
        None  # None: weight gradients are computed at once
    )
    casts: dict[Any, Tensor] = field(default_factory=dict)  # autocast's copies of the weights
    embeddings: dict[Tensor, EmbeddingGradient] = field(default_factory=dict)  # by table
    handovers: dict[str, Any] = field(default_factory=dict)  # see `compilable.handover`
    generators: StageGenerators | None = None  # None: no other thread runs a stage meanwhile


_thread = threading.local()


@contextmanager
def use_context(turn: StageContext) -> Iterator[None]:
    outer, _thread.turn = getattr(_thread, "turn", None), turn
    try:
        yield
    finally:
        _thread.turn = outer


def current_context() -> StageContext:
    return _thread.turn


def seeded(serial: int, shared: bool = False) -> Any:
    """`shared`: noise with no batch axis is drawn alike for every micro-batch and replica."""
    turn = current_context()
    seed = turn.seed.common if shared else turn.seed
    key = serial, 0 if shared else turn.microbatch
    if turn.generators is None:
        return seed.seeded(turn.device, *key)
    return seed.seeded_by(partial(turn.generators.reseeded, serial), *key)
