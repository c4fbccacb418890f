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

from fxpipe.randomness import StepSeed

if TYPE_CHECKING:
    from fxpipe.layers.embeddings import EmbeddingGradient
    from fxpipe.layers.generators import StageGenerators
    from fxpipe.layers.gradients import Share


@dataclass
class Turn:
    seed: StepSeed
    device: torch.device
    postpones: bool = False  # whether the stage's backward passes come in two parts
    microbatch: int = 0
    microbatches: int = 1
    postponed: list[Share] | None = None  # None: weight gradients are computed at once
    casts: dict[Any, Tensor] = field(default_factory=dict)  # autocast's copies of the weights
    embeddings: dict[Tensor, EmbeddingGradient] = field(default_factory=dict)  # by table
    handovers: dict[str, Any] = field(default_factory=dict)  # see `compilable.handover`
    generators: StageGenerators | None = None  # None: no other thread runs a stage meanwhile


_thread = threading.local()


@contextmanager
def taking(turn: Turn) -> Iterator[None]:
    outer, _thread.turn = getattr(_thread, "turn", None), turn
    try:
        yield
    finally:
        _thread.turn = outer


def current() -> Turn:
    return _thread.turn


def seeded(serial: int, shared: bool = False) -> Any:
    """`shared`: noise with no batch axis is drawn alike for every micro-batch and replica."""
    turn = current()
    seed = turn.seed.common if shared else turn.seed
    key = serial, 0 if shared else turn.microbatch
    if turn.generators is None:
        return seed.seeded(turn.device, *key)
    return seed.seeded_by(partial(turn.generators.reseeded, serial), *key)
