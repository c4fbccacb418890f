"""Turns sliced calls into the operations of a `Routine`."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpipe import ops
from fxpipe.ir.graph import ExecutionContext
from fxpipe.lazy.division.result import SlicedStep
from fxpipe.lazy.graph import Call, Value
from fxpipe.lazy.regions import Region, take, whole
from fxpipe.runtime.lazy.stages.layers import substitute
from fxpipe.runtime.lazy.stages.routine import NOTHING, WITH_GRAD, Operation, Routine, Run


class RoutineWriter:
    """Writes one routine: first its inputs, then its steps, then its outputs.

    `draws` numbers the random calls. `in_stage`: it runs in a stage, on that stage's own leaves for
    the weights, and not under the caller's autograd.
    """

    def __init__(self, device: torch.device, draws: Mapping[Call, int], in_stage: bool) -> None:
        self.inputs: list[int] = []
        self.outputs: list[int] = []
        self.trained: set[int] = set()  # the inputs and outputs that need gradients
        self._device = device
        self._draws = draws
        self._in_stage = in_stage
        self._slots = itertools.count(NOTHING + 1)
        self._operations: list[Operation] = []
        self._inputs: dict[Value, tuple[int, Region]] = {}  # the slot, and what it holds
        self._steps: dict[Call | None, tuple[Sequence[int], Sequence[Any]]] = {}  # likewise
        self._taken: dict[tuple[int, Region, bool], int] = {}

    def add_input(self, value: Value, region: Region) -> int:
        slot = next(self._slots)
        self._inputs[value] = slot, region
        self.inputs.append(slot)
        if value.meta.requires_grad and value.weight is None:
            self.trained.add(slot)
        return slot

    def add_step(self, step: SlicedStep) -> None:
        call, sliced, shares_seed = step
        run, values, context = sliced.run, call.inputs, call.context
        if self._in_stage and (layer := substitute(call, sliced, self._inputs, self._device)):
            run, values, context = layer
        if call.signature.random:
            run = partial(_run_seeded, self._draws[call], shares_seed, run)
        inputs = [
            NOTHING if region is None else self._read(value, region, context)
            for value, region in zip(values, sliced.inputs, strict=True)
        ]
        outputs = [next(self._slots) for _ in sliced.outputs]
        self._steps[call] = outputs, sliced.outputs
        self._operations.append(Operation(run, inputs, outputs, context, (call.module, call.line)))

    def add_output(self, value: Value, region: Region | None = None) -> int:
        slot = self._read(value, whole(value.meta.shape) if region is None else region, WITH_GRAD)
        self.outputs.append(slot)
        if value.meta.requires_grad:
            self.trained.add(slot)
        return slot

    def finish(self) -> Routine:
        return Routine(self._operations, self.inputs, self.outputs, self._device, self._in_stage)

    def _read(self, value: Value, wanted: Region, context: ExecutionContext) -> int:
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
            piece = self._taken[key] = next(self._slots)
            run = partial(_run_take, held, wanted)
            self._operations.append(Operation(run, (slot,), (piece,), context))
        return self._taken[key]


def _run_take(held: Region, wanted: Region, tensors: Sequence[Tensor], _: Any) -> tuple[Tensor]:
    return (take(tensors[0], held, wanted),)


def _run_seeded(
    serial: int, shared: bool, run: Run, tensors: Sequence[Any], device: torch.device
) -> Sequence[Any]:
    with ops.seeded(serial, shared):
        return run(tensors, device)
