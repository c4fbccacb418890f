"""Gives three analyses the signature of a pass, until their own modules do."""

from __future__ import annotations

from typing import Any

from fxpipe.ir.evaluator import NodeEvaluator
from fxpipe.ir.trace import Trace
from fxpipe.passes.batch_dim.analysis import choose_batching
from fxpipe.passes.batch_dim.candidates import BatchAxisCandidates
from fxpipe.passes.context import PassContext
from fxpipe.passes.tensor_parallel.rewrite import localise
from fxpipe.passes.unpad.analysis import find_needed

_MOST_MEASURED = 2**25  # elements of a mask; beyond it, two rows stand for the batch


def find_batch_axis(trace: Trace, context: PassContext) -> Trace:
    axes = BatchAxisCandidates(
        context.inputs, trace.sizes, context.batch_axes, context.known_batch_axis
    )
    trace.batching = choose_batching(trace.graph, axes, context.prober)
    trace.sizes = trace.batching.sizes
    return trace


def skip_tokens(trace: Trace, context: PassContext) -> Trace:
    """Sets `trace.needed`."""
    needed = find_needed(trace.graph, trace.outputs, trace.batching)
    sizes, symbol = trace.sizes, trace.batching.symbol
    point, tensors = sizes.hints, list(context.inputs.tensors)
    if symbol is not None and needed.largest(point) > _MOST_MEASURED:
        rows = [point[symbol.name] * quarter // 4 for quarter in (1, 3)]
        point = sizes.vary(point, {symbol.name: len(rows)})
        for index, axis in sizes.places(symbol):
            tensors[index] = tensors[index].movedim(axis, 0)[rows].movedim(0, axis)
    if needed.masks and needed.largest(point) <= _MOST_MEASURED:
        values = NodeEvaluator(trace.weights, point, context.device, context.seed)
        for node, tensor in zip(trace.placeholders, tensors, strict=True):
            values.known.setdefault(node, tensor)  # an input may have been passed twice
        try:
            needed.measure(values.of, point, context.device)
        except (RuntimeError, IndexError):  # If the inputs are to blame, the step will say so.
            return trace
    trace.needed = needed
    return trace


def shard_tensors(trace: Trace, context: Any) -> Trace:
    return localise(trace, context.split_axes, context.team, context.sequence)
