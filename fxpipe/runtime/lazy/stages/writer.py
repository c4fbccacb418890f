"""Turns sliced calls into the operations of a `Routine`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxpipe import ops
from fxpipe.ir.graph import ExecutionContext
from fxpipe.lazy.division.result import SlicedStep
from fxpipe.lazy.graph import Call, Value
from fxpipe.lazy.regions import Region, take
from fxpipe.runtime.lazy.stages.layers import Substitutes
from fxpipe.runtime.lazy.stages.routine import NOTHING, WITH_GRAD, Operation, Routine, Run

Piece = tuple[Value, Region]


class Script(NamedTuple):
    """What a routine is written from."""

    inputs: Mapping[Value, Region]
    steps: Iterable[SlicedStep]
    outputs: Sequence[Piece]
    draws: Mapping[Call, int]  # numbers the random calls
    device: torch.device
    # For a stage, which has its own leaves for the weights. None: under the caller's autograd.
    substitutes: Substitutes | None = None

    def write(self) -> Routine:
        writer = _Writer(self)
        inputs = [writer.add_input(*piece) for piece in self.inputs.items()]
        for step in self.steps:
            writer.add_step(step)
        outputs = [writer.read(*piece, WITH_GRAD) for piece in self.outputs]
        checkpoints = self.substitutes is not None
        return Routine(writer.operations, inputs, outputs, self.device, checkpoints)


class DeferredRoutine:
    """A routine that is written when it first runs, while other ranks and the device are busy."""

    def __init__(self, script: Script) -> None:
        self._code: Script | Routine = script

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        if isinstance(self._code, Script):
            self._code = self._code.write()
        return self._code(inputs)


class _Writer:
    """Gives each piece a slot, and lists the operations that fill them."""

    def __init__(self, script: Script) -> None:
        self.operations: list[Operation] = []
        self._script = script
        self._next_slot = itertools.count(NOTHING + 1).__next__
        self._inputs: dict[Value, tuple[int, Region]] = {}  # the slot, and what it holds
        self._steps: dict[Call | None, tuple[Sequence[int], Sequence[Any]]] = {}  # likewise
        self._taken: dict[tuple[int, Region, bool], int] = {}

    def add_input(self, value: Value, region: Region) -> int:
        slot = self._next_slot()
        self._inputs[value] = slot, region
        return slot

    def add_step(self, step: SlicedStep) -> None:
        call, sliced, shares_seed = step
        values: Sequence[Value] = call.inputs
        run, context = sliced.run, call.context
        substitutes = self._script.substitutes
        if substitutes and (found := substitutes.find(call, sliced, self._inputs)):
            run, values, context = found
        if call.signature.random:
            run = partial(_run_seeded, self._script.draws[call], shares_seed, run)
        inputs, outputs = [], []
        for value, region in zip(values, sliced.inputs, strict=True):
            inputs.append(NOTHING if region is None else self.read(value, region, context))
        for _ in sliced.outputs:
            outputs.append(self._next_slot())
        self._steps[call] = outputs, sliced.outputs
        self.operations.append(Operation(run, inputs, outputs, context, call.module, call.line))

    def read(self, value: Value, wanted: Region, context: ExecutionContext) -> int:
        """The slot for a piece of a value. A piece that several calls read is taken once."""
        if value in self._inputs:
            slot, held = self._inputs[value]
        else:
            slots, regions = self._steps[value.call]
            slot, held = slots[value.index], regions[value.index]
        if held == wanted:
            return slot
        key = slot, wanted, context.grad
        if key not in self._taken:
            piece = self._taken[key] = self._next_slot()
            run = partial(_run_take, held, wanted)
            self.operations.append(Operation(run, (slot,), (piece,), context))
        return self._taken[key]


def _run_take(held: Region, wanted: Region, tensors: Sequence[Tensor], _: Any) -> tuple[Tensor]:
    return (take(tensors[0], held, wanted),)


def _run_seeded(
    serial: int, shared: bool, run: Run, tensors: Sequence[Any], device: torch.device
) -> Sequence[Any]:
    with ops.seeded(serial, shared):
        return run(tensors, device)
