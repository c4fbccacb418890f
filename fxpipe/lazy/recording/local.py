"""Computes recorded values in this process, with each call whole and under autograd."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fxpipe.ir.graph import entering
from fxpipe.lazy.graph import Call, Value, calls_for


class LocalEvaluator:
    """An `Evaluator` with no stages and no micro-batches."""

    def __init__(self, device: torch.device | str = "cpu") -> None:
        self.device = torch.device(device)

    def compute(self, values: Sequence[Value]) -> None:
        for value, tensor in zip(values, run_calls(values, self.fetch, self.device), strict=True):
            value.call, value.tensor = None, tensor

    def fetch(self, source: Value) -> Tensor:
        assert source.tensor is not None
        return source.tensor


def run_calls(
    values: Sequence[Value], fetch: Callable[[Value], Tensor], device: torch.device
) -> list[Tensor]:
    """The tensors of these values, computed on `device` from the sources that `fetch` gives."""
    calls = calls_for(values)
    readers = Counter(value.call for call in calls for value in call.inputs)
    readers.update(value.call for value in values)
    outputs: dict[Call, Sequence[Tensor]] = {}

    def read(value: Value) -> Tensor:
        if (call := value.call) is None:
            return fetch(value).to(device)
        readers[call] -= 1
        return (outputs[call] if readers[call] else outputs.pop(call))[value.index]

    for call in calls:
        with entering(call.context, device):
            try:
                outputs[call] = call.signature.run([read(value) for value in call.inputs], device)
            except Exception as error:
                error.add_note(f"The call was made by {call.place}.")
                raise
    return [read(value) for value in values]
