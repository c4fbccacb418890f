"""Passes taints from the inputs of one ATen operation to its results.

An operation without a taint rule of its own follows the table of axis rules. The taint rules are
for what axes cannot show, such as where an index sends each element.
"""

from __future__ import annotations

from fxpipe.ir.axis_rules import table
from fxpipe.opaque.taint.bits import MIXED, TOTAL, UNKNOWN, Taint, bits_of, uniform
from fxpipe.opaque.taint.rules import indexing, layers, reductions  # noqa: F401  (register rules)
from fxpipe.opaque.taint.rules.common import TAINT_RULES, TaintedCall, across_axes, from_all_inputs
from fxpipe.opaque.taint.rules.elementwise import pointwise


def propagate(call: TaintedCall) -> list[Taint]:
    """The taints of a call's results, each of which broadcasts to its tensor's shape."""
    if found := TAINT_RULES.find(call.aten.op):
        return found(call)
    if table.is_pointwise(call.aten):
        return pointwise(call)
    if (core := table.core_axes(call.aten)) is not None:
        return across_axes(call, core)
    return _derivative(call) if call.name.endswith("backward") else from_all_inputs(call)


def _derivative(call: TaintedCall) -> list[Taint]:
    """A built-in backward kernel keeps rows independent if its forward kernel has. So each gradient
    takes the taint of an input of its shape, and that of a weight is a `TOTAL`."""
    taints = {tensor.shape: call.taint(tensor) for tensor in call.inputs if tensor in call.memory}
    weights = {tensor.shape for tensor in call.inputs} - taints.keys()
    if bits_of(*taints.values()) & MIXED:
        return call.for_each_output(MIXED)
    return [
        taints.get(output.shape, uniform(TOTAL if output.shape in weights else UNKNOWN, ()))
        for output in call.outputs
    ]
