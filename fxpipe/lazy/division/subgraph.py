"""The calls that some results depend on, and which of those are layers."""

from __future__ import annotations

import math
from collections.abc import Sequence

from fxpipe.ir.axis_rules.kinds import Pointwise
from fxpipe.ir.axis_rules.table import rule_for
from fxpipe.ir.flops import LOOKUPS
from fxpipe.lazy.graph import Call, Value, calls_for


class Subgraph:
    """A *layer* applies a weight matrix to data. It and all before it belong in the stages."""

    def __init__(self, results: Sequence[Value]) -> None:
        self.results = [value for value in dict.fromkeys(results) if value.call]
        self.calls = calls_for(self.results)
        # Each call's outputs, with None for those that nothing reads.
        self.outputs: dict[Call, list[Value | None]] = {
            call: [None] * len(call.signature.outputs) for call in self.calls
        }
        for value in (*self.results, *(value for call in self.calls for value in call.inputs)):
            if value.call:
                self.outputs[value.call][value.index] = value

        self.on_weights: set[Call] = set()  # they make a weight from others, as weight norm does
        self.layers: dict[Call, float] = {}  # each with the work for an element of its output
        for call in self.calls:
            self._classify(call)
        self.before_layers: set[Call] = set(self.layers)
        for call in reversed(self.calls):
            if call in self.before_layers:
                self.before_layers.update(value.call for value in call.inputs if value.call)

    def is_weight(self, value: Value) -> bool:
        return value.weight is not None or value.call in self.on_weights

    def _classify(self, call: Call) -> None:
        weights = [value.meta.shape for value in call.inputs if self.is_weight(value)]
        if not weights:
            return
        data = (value for value in call.inputs if not self.is_weight(value))
        masks = weights if _is_pointwise(call) else ()  # as pruning applies
        if all(v.constant is not None and v.meta.shape in ((), *masks) for v in data):
            self.on_weights.add(call)
            return
        matrices = [shape for shape in weights if len(shape) > 1]
        if matrices and all(meta.shape for meta in call.signature.outputs):
            self.layers[call] = _work_per_element(call, matrices)


def _is_pointwise(call: Call) -> bool:
    aten = call.signature.aten
    return aten is not None and isinstance(rule_for(aten.op), Pointwise)


def _work_per_element(layer: Call, weights: Sequence[Sequence[int]]) -> float:
    """Roughly: a product sums over all but one axis of its weight, and a lookup only copies."""
    aten = layer.signature.aten
    if _is_pointwise(layer) or (aten and aten.name in LOOKUPS):
        return 1
    return sum(math.prod(shape) / max(*shape, 1) for shape in weights)
