"""Whether a loss lets a micro-batch run backward without waiting for the others."""

from __future__ import annotations

from fxpipe.ir.program import is_affine
from fxpipe.lazy.division.result import Division
from fxpipe.lazy.graph import Call, Value, calls_for


def is_linear(division: Division, loss: Value) -> bool:
    """Whether the loss is linear in the joined values, whose gradients are then known at once."""
    tail, joined = set(division.tail), set(division.joined)
    variable: set[Call | None] = set()
    for call in filter(tail.__contains__, calls_for([loss])):
        flags = [value in joined or value.call in variable for value in call.inputs]
        aten = call.signature.aten
        if any(flags):
            if aten is None or not is_affine(aten, [flags[tensor.id] for tensor in aten.inputs]):
                return False
            variable.add(call)
        elif call.signature.random:  # It would draw other numbers when the tail runs for real.
            return False
    return True
