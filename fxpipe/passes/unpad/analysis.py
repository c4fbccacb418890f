"""Runs the token-skipping pass, and measures how many tokens it skips in the traced batch."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.annotations import TokenPacking
from fxpipe.ir.axis_rules.size_comparer import SizeComparer
from fxpipe.ir.evaluator import NodeEvaluator
from fxpipe.ir.graph import concrete_arguments, info, value
from fxpipe.ir.rematerialization import Rematerialization
from fxpipe.ir.sizes import SizePoint, numel
from fxpipe.ir.trace import Trace
from fxpipe.passes.context import PassContext
from fxpipe.passes.layer_weights import layer_weight
from fxpipe.passes.unpad import masks
from fxpipe.passes.unpad.chunked_masks import ChunkedMaskReader
from fxpipe.passes.unpad.graph_liveness import GraphLiveness
from fxpipe.passes.unpad.packing import PackingChooser

MIN_WEIGHT_ELEMENTS = 2**16  # packing for a smaller layer costs about what it saves
MAX_MEASURED_ELEMENTS = 2**25  # of a mask; beyond it, two rows stand for the batch


def skip_tokens(trace: Trace, context: PassContext) -> Trace:
    """Sets `trace.needed`. The graph stays as it is: stages pack and unpack as they run."""
    packing = _find_packing(trace)
    try:
        _measure_live_shares(packing, trace, context)
    except (RuntimeError, IndexError):  # If the inputs are to blame, the step will say so.
        packing = TokenPacking()
    trace.needed = packing
    return trace


def _find_packing(trace: Trace) -> TokenPacking:
    calls = (node for node in trace.graph.nodes if node.op == "call_function")
    nodes = [node for node in calls if not info(node).parameter_free]
    large_layers = set(filter(_is_large_linear, nodes))
    if not large_layers:
        return TokenPacking()
    sizes = SizeComparer(trace.sizes)
    rematerialization = Rematerialization(trace.graph, trace.batching)
    # A call that can neither read zeroed tokens nor run packed gets all its operands' tokens.
    read_all_tokens: set[Node] = set()
    while True:
        liveness = GraphLiveness(nodes, trace.outputs, trace.batching, sizes, read_all_tokens)
        chooser = PackingChooser(liveness, large_layers, trace.batching, sizes, rematerialization)
        unsafe = chooser.choose(nodes)
        if unsafe <= read_all_tokens:
            return replace(chooser.packing, results=set(trace.outputs))
        read_all_tokens |= unsafe


def _is_large_linear(node: Node) -> bool:
    weight = layer_weight(node)
    shape = value(weight).shape if weight else ()
    return len(shape) == 2 and shape[0] * shape[1] >= MIN_WEIGHT_ELEMENTS


def _measure_live_shares(packing: TokenPacking, trace: Trace, context: PassContext) -> None:
    """Computes each mask for the traced batch, so that the planner can price packed nodes."""
    if not packing.masks:
        return
    point, inputs = _sample(packing, trace, list(context.inputs.tensors))
    if _largest_source(packing, point) > MAX_MEASURED_ELEMENTS:
        return
    device = context.device
    evaluator = NodeEvaluator(trace.weights, point, device, context.seed)
    for node, tensor in zip(trace.placeholders, inputs, strict=True):
        evaluator.known.setdefault(node, tensor)  # an input may have been passed twice
    known: dict[Node, Tensor] = {}
    for mask in packing.masks:
        if mask.target is masks.all_if_unbounded:  # Its weight may have no values here.
            known[mask] = torch.tensor(False, device=device)
            continue
        given = {n: known[n] if n in known else evaluator.of(n) for n in mask.all_input_nodes}
        if any(tensor is None or tensor.is_meta for tensor in given.values()):
            return
        moved = {node: tensor.to(device) for node, tensor in given.items()}
        args = concrete_arguments(mask.args, moved.__getitem__, point, device)
        known[mask] = mask.target(*args)  # type: ignore[operator]
        packing.shares[mask] = float(known[mask].float().mean())


def _sample(
    packing: TokenPacking, trace: Trace, inputs: list[Tensor]
) -> tuple[SizePoint, list[Tensor]]:
    """The sizes and inputs to measure on: the traced ones, or two rows of a large batch."""
    sizes, symbol = trace.sizes, trace.batching.symbol
    if symbol is None or _largest_source(packing, sizes.hints) <= MAX_MEASURED_ELEMENTS:
        return sizes.hints, inputs
    rows = [sizes.hints[symbol.name] * quarter // 4 for quarter in (1, 3)]
    for index, axis in sizes.places(symbol):
        inputs[index] = inputs[index].movedim(axis, 0)[rows].movedim(0, axis)
    return sizes.vary(sizes.hints, {symbol.name: len(rows)}), inputs


def _largest_source(packing: TokenPacking, point: SizePoint) -> int:
    """The most elements in a tensor that a mask is computed from."""
    sources = {source for mask in packing.masks for source in mask.all_input_nodes}
    targets = (mask.target for mask in packing.masks)
    sources |= {target.mask for target in targets if isinstance(target, ChunkedMaskReader)}
    return max((numel(value(source).shape, point) for source in sources), default=0)
