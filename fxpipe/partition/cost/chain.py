"""The planner's view of a model: a chain of units, with the costs of one micro-batch.

A unit is a run of graph nodes that no cut may separate. A cut at `i` falls before unit `i`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fxpipe.partition.hardware.devices import Device


@dataclass(frozen=True)
class ChainEdge:
    """A tensor that later units read. It goes straight to each stage that holds a reader."""

    producer: int
    readers: tuple[int, ...]
    nbytes: int
    differentiable: bool  # a gradient of the same size travels back
    saved_by: int | None = None  # the unit whose saved bytes include it


@dataclass(frozen=True)
class ChainWeight:
    """A parameter or buffer. It lives with its first reader; other ranks that read it copy it."""

    name: str
    shape: tuple[int, ...]
    nbytes: int
    trainable: bool
    is_buffer: bool
    readers: tuple[int, ...]  # an unused weight is listed under its nearest unit
    read: bool = True


@dataclass(frozen=True)
class Chain:
    """A model as the search sees it. Arrays have a row for each unit."""

    names: tuple[str, ...]  # unique, and stable between traces of one model
    modules: tuple[str, ...]  # the path of the module each unit runs in; "" is the root
    seconds: Mapping[Device, np.ndarray]  # [unit, (forward, input-gradient, weight-gradient)]
    saved_bytes: np.ndarray  # held from a unit's forward pass until its input-gradient pass
    deferred_bytes: np.ndarray  # held from then until its weight-gradient pass, if that is apart
    scratch_bytes: np.ndarray  # held only while the unit runs
    edges: tuple[ChainEdge, ...]
    weights: tuple[ChainWeight, ...]
    # Rows of weights. The first reader is the unit that owns the whole weight.
    slices: tuple[ChainWeight, ...] = ()
    batch: tuple[
        ChainWeight, ...
    ] = ()  # inputs, masks and joined outputs, which last as buffers do
    python_seconds: tuple[float, ...] = (0.0, 0.0, 0.0)  # the interpreter's part, for all units
    serial_seconds: float = 0.0  # per step, while no stage runs
    exchanged_bytes: np.ndarray | None = None  # [unit, (forward, backward)], sent to tensor peers
    replicated_bytes: int = 0  # of the batch and its results, held by every rank for the step
    result_gradient_bytes: int = 0  # likewise, if there is a backward pass
    broadcasters: tuple[int, ...] = ()  # the units whose rank sends something to every other

    def __len__(self) -> int:
        return len(self.names)
