"""The interpreter of lazy calls. A *routine* is a list of operations on numbered slots.

It refers to no `Call` or `Value`, since autograd's graph keeps it until the backward pass, and a
result's `Value` refers to that graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import checkpoint

from fxpipe.ir.graph import ExecutionContext, SourceLine, where

NOTHING = 0  # the slot that holds None
Run = Callable[[Sequence[Any], torch.device], Sequence[Any]]
WITH_GRAD = ExecutionContext(grad=True, autocast=None, checkpoint=None)
_UNCHANGED = nullcontext()


class Operation(NamedTuple):
    """Fills the slots `outputs` with the results of `run` on the slots `inputs`."""

    run: Run
    inputs: Sequence[int]
    outputs: Sequence[int]
    context: ExecutionContext
    module: str | None = None  # these two say where the model made the call
    line: SourceLine | None = None


class Routine:
    """Computes the slots `outputs` from the slots `inputs`, and frees each after its last use.

    With `checkpoints`, the operations that the model has checkpointed are run that way.
    """

    def __init__(
        self,
        operations: Sequence[Operation],
        inputs: Sequence[int],
        outputs: Sequence[int],
        device: torch.device,
        checkpoints: bool = True,
    ) -> None:
        self._inputs = inputs
        self._outputs = outputs
        self._device = device
        live = {NOTHING, *outputs}
        lines: list[tuple[Operation, set[int]]] = []  # each with the slots that it frees
        for region, group in groupby(reversed(operations), attrgetter("context.checkpoint")):
            run = list(group)
            if checkpoints and region is not None and any(each.context.grad for each in run):
                run = [_checkpointed(run[::-1], live, device)]
            for operation in run:
                if not live.isdisjoint(operation.outputs):
                    lines.append((operation, {*operation.inputs, *operation.outputs} - live))
                    live.update(operation.inputs)
        by_modes = groupby(reversed(lines), lambda line: line[0].context[:2])
        self._blocks = [(grad, dtype, list(block)) for (grad, dtype), block in by_modes]

    def __call__(self, inputs: Sequence[Any]) -> list[Any]:
        """Runs with autocast off, and with gradients on only if the caller has them on."""
        slots = dict(zip(self._inputs, inputs, strict=True))
        slots[NOTHING] = None
        device, has_grad = self._device, torch.is_grad_enabled()
        for grad, dtype, lines in self._blocks:
            with (
                torch.no_grad() if has_grad and not grad else _UNCHANGED,
                torch.autocast(device.type, dtype, cache_enabled=False) if dtype else _UNCHANGED,
            ):
                for (run, reads, writes, _, module, line), freed in lines:
                    try:
                        slots.update(
                            zip(writes, run([slots[i] for i in reads], device), strict=True)
                        )
                    except Exception as error:
                        if module is not None:
                            error.add_note(f"Raised in {where(module, line)}.")
                        raise
                    for slot in freed:
                        del slots[slot]
        return [slots[slot] for slot in self._outputs]


def _checkpointed(
    operations: Sequence[Operation], live: set[int], device: torch.device
) -> Operation:
    """One operation for all of these, which runs them again in the backward pass."""
    written = [slot for operation in operations for slot in operation.outputs]
    read = {slot for operation in operations for slot in operation.inputs}
    inputs = list(read.difference(written))
    outputs = [slot for slot in written if slot in live]
    routine = Routine(operations, inputs, outputs, device, checkpoints=False)
    return Operation(partial(_run_checkpointed, routine), inputs, outputs, WITH_GRAD)


def _run_checkpointed(routine: Routine, tensors: Sequence[Any], _: torch.device) -> list[Any]:
    if not torch.is_grad_enabled():
        return routine(tensors)
    # Each random call seeds itself, and so draws the same numbers again.
    return checkpoint(routine, tensors, use_reentrant=False, preserve_rng_state=False)
