"""Probes a recorded call with the tracer's own means, so that the findings hold for other sizes.

The call becomes the one node of a graph with symbolic sizes. Its weights get made-up values even
where the real ones are at hand, so that every process finds the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, nn
from torch.fx import Graph, Node

from fxpipe.ir.graph import ExecutionContext, NodeInfo, TensorMeta, value
from fxpipe.ir.layouts import REPLICATE, BatchLayout, BatchShard, BatchSize, MixesRows
from fxpipe.ir.sizes import Dim, SizeSymbols, TraceSizes, evaluate, expression, numel
from fxpipe.lazy.foreign.size_patterns import SizePattern
from fxpipe.lazy.graph import Value
from fxpipe.lazy.slicing.foreign import Factors, TensorAxes
from fxpipe.opaque.backward_checks import carrier_of_attached_loss, has_linear_backward
from fxpipe.opaque.op_inference import InferredOp, OpInference, ProbedOp
from fxpipe.opaque.probe import Prober, ProbeRun
from fxpipe.opaque.row_independence import independent_outputs
from fxpipe.state.containers import StateAddress

_CHOICES = ("aten.topk.", "aten.sort.", "aten.argmax.", "aten.max.dim", "aten.bincount.")
_MOST_GROWTH = 2  # code that cannot be tracked is tested again on this many times the elements


class ProbeRequest(NamedTuple):
    """A call to probe."""

    callee: Callable[..., Any]
    arguments: Callable[[list[Node]], Any]  # gives `(args, kwargs)` around the nodes of the inputs
    inputs: Sequence[Value]
    weights: int  # where the module's own parameters and buffers begin among the inputs
    pattern: SizePattern
    context: ExecutionContext


@dataclass(eq=False)
class Findings:
    """What the probes of a call have shown, for the sizes at which it `holds`."""

    op: ProbedOp
    sizes: TraceSizes
    inputs: Sequence[tuple[Dim, ...]]
    # For each size whose positions are independent, the outputs for which they are.
    independent: dict[sympy.Symbol, list[bool]] = field(default_factory=dict)
    carrier: int | None = None  # the input that it passes on, if it only attaches a loss
    most_elements: float = math.inf  # finite if some of its code could not be tracked
    routes: bool = False  # it chooses among experts, or is told of that choice
    caches: set[StateAddress] = field(default_factory=set)  # state that it writes, but only once

    def holds(self, sizes: Sequence[int]) -> bool:
        point = self._point(sizes)
        return self.sizes.hold_at(point) and math.prod(sizes) <= self.most_elements

    def outputs(self, sizes: Sequence[int]) -> list[TensorMeta]:
        point = self._point(sizes)

        def concrete(dims: Sequence[Dim]) -> tuple[int, ...]:
            return tuple(int(evaluate(dim, point)) for dim in dims)

        metas = self.op.outputs
        return [replace(m, shape=concrete(m.shape), stride=concrete(m.stride)) for m in metas]

    def axes(self, sizes: Sequence[int]) -> tuple[list[TensorAxes], list[TensorAxes]]:
        """Those of the inputs and of the outputs, labelled where they are independent."""
        point = self._point(sizes)

        def factors(dim: Dim, labelled: Sequence[sympy.Symbol]) -> Factors:
            symbols, size = _factors(dim, self.sizes), int(evaluate(dim, point))
            found = [(s.name if s in labelled else None, point[s.name]) for s in symbols]
            rest = size // math.prod(length for _, length in found)
            return (*found, (None, rest)) if rest != 1 or not found else tuple(found)

        inputs = [
            tuple(factors(dim, [*self.independent]) for dim in shape) for shape in self.inputs
        ]
        outputs = [
            tuple(
                factors(dim, [s for s, each in self.independent.items() if each[index]])
                for dim in meta.shape
            )
            for index, meta in enumerate(self.op.outputs)
        ]
        return inputs, outputs

    def _point(self, sizes: Sequence[int]) -> dict[str, int]:
        return {symbol.name: size for symbol, size in zip(self.sizes.axes, sizes, strict=True)}


class SharedProbes:
    """What modules of one kind have in common. One run shows whether another is like them."""

    def __init__(self) -> None:
        self.inferred: dict[Any, InferredOp] = {}
        self.findings: dict[tuple[int, tuple[int, ...]], Findings | None] = {}


def probe(
    request: ProbeRequest, prober: Prober, shared: SharedProbes, kind: Hashable = None
) -> Findings | None:
    """None if the call cannot be put off, repeated or trimmed: it has effects, say, or a backward
    pass that is not linear. Raises what the call raises."""
    symbols = SizeSymbols(limited=False)
    pattern = request.pattern
    variables = [expression(symbols.new(size, 0, i)) for i, size in enumerate(pattern.sizes)]
    graph, real = Graph(), {}
    for index, (given, sizes) in enumerate(zip(request.inputs, pattern.shapes, strict=True)):
        shape = [s if isinstance(s, int) else math.prod(variables[i] for i in s) for s in sizes]
        is_weight = given.weight is not None or index >= request.weights
        node = graph.create_node("get_attr" if is_weight else "placeholder", f"input{index}")
        real[node] = _known_values(given)
        meta = TensorMeta.dense(
            shape, range(len(shape)), given.meta.dtype, given.meta.requires_grad
        )
        node.meta["info"] = NodeInfo(
            "", request.context, meta, parameter_free=given.constant is not None
        )
    nodes = list(real)
    prober.begin_attempt(symbols, real.get, resized=lambda node, point: None)
    arguments = request.arguments(nodes)
    inference = OpInference(request.callee, arguments, nodes, prober, symbols)
    inferred = inference.run(shared.inferred, kind and (kind, pattern))
    op = inferred.op
    if not isinstance(op, ProbedOp) or op.effects or op.writes or not op.outputs:
        return None
    if (key := (id(inferred), pattern.sizes)) in shared.findings:
        return shared.findings[key]

    inferred.constrain_sizes(symbols)
    args, kwargs = arguments
    call = graph.create_node("call_function", request.callee, args, kwargs, name="call")
    call.meta["info"] = NodeInfo("", request.context, op=op, operands=tuple(nodes))
    findings = Findings(op, symbols.finish(), [value(node).shape for node in nodes])
    findings.caches = inferred.state_writes
    with prober.state.sandbox():
        findings.routes = _routes(request.inputs, inference.rerun(0))
        if op.injects_gradient:
            findings.carrier = carrier_of_attached_loss(inference.rerun, prober)
            is_usable = findings.carrier is not None
        else:
            is_usable = has_linear_backward(inference.rerun, prober)
    if is_usable and findings.carrier is None:
        _find_independent_axes(findings, call, prober)
    found = findings if is_usable and not op.effects else None  # another branch may have had some
    if inferred in shared.inferred.values():
        shared.findings[key] = found
    return found


def _routes(inputs: Sequence[Value], run: ProbeRun) -> bool:
    computed = (each for each in inputs if each.constant is None and each.weight is None)
    is_told = any(not each.meta.dtype.is_floating_point for each in computed)
    return is_told or any(str(op).startswith(_CHOICES) for op, *_ in run.aten_calls)


def _known_values(given: Value) -> Tensor | None:
    if given.weight is None:
        return given.constant
    blank = torch.empty(given.meta.shape, dtype=given.meta.dtype, device="meta")
    return nn.Parameter(blank, given.meta.requires_grad)


def _find_independent_axes(findings: Findings, call: Node, prober: Prober) -> None:
    """Takes each size in turn for that of the batch."""
    sizes = findings.sizes
    for symbol in sizes.independent:
        batch = BatchSize(sizes, symbol)
        try:
            inputs = [_layout(shape, batch) for shape in findings.inputs]
            outputs = [_layout(meta.shape, batch) for meta in findings.op.outputs]
        except MixesRows:
            continue
        if all(layout is REPLICATE for layout in outputs):
            continue
        if found := independent_outputs(call, inputs, outputs, batch, prober):
            findings.independent[symbol] = found.independent
            if found.untracked:
                findings.most_elements = _MOST_GROWTH * numel(sizes.axes, sizes.hints)


def _layout(shape: Sequence[Dim], batch: BatchSize) -> BatchLayout:
    if (axis := batch.axis(shape)) is None:
        return REPLICATE
    symbols = _factors(shape[axis], batch.sizes)
    if batch.symbol not in symbols:
        raise MixesRows
    return BatchShard(axis, math.prod(symbols[: symbols.index(batch.symbol)]))


def _factors(dim: Dim, sizes: TraceSizes) -> list[sympy.Symbol]:
    """The symbols of which a size is a whole multiple, in the order of the main input's axes."""
    dim = sympy.sympify(sizes.resolve(dim))
    symbols = [symbol for symbol in sizes.independent if symbol in dim.free_symbols]
    return symbols if (dim / math.prod(symbols)).is_Integer else []
