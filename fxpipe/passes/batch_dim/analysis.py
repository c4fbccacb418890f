"""Chooses the batch axis among the inputs' axes, by following each through the graph."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

import sympy
from torch.fx import Graph, Node

from fxpipe.ir.annotations import Batching
from fxpipe.ir.graph import LOSS, ancestors, info, op_of, pick, value, writable, written
from fxpipe.ir.layouts import BatchSize
from fxpipe.ir.pytree import leaf_paths
from fxpipe.ir.sizes import Dim, evaluate
from fxpipe.ir.trace import Trace
from fxpipe.opaque.probe import Prober
from fxpipe.passes.batch_dim.candidates import BatchAxisCandidates
from fxpipe.passes.batch_dim.verdicts import NodeJudge, layout_by_shape
from fxpipe.passes.context import PassContext


def find_batch_axis(trace: Trace, context: PassContext) -> Trace:
    """Sets `trace.batching`, and limits `trace.sizes` to those for which it holds."""
    axes = BatchAxisCandidates(
        context.inputs, trace.sizes, context.batch_axes, context.known_batch_axis
    )
    batching = _choose(trace.graph, axes, context.prober)
    if batching.symbol is not None:
        _separate_mixed_outputs(trace.graph, batching)
        batching.sizes = replace(batching.sizes, limits=_size_limits(batching))
    trace.batching = batching
    trace.sizes = batching.sizes
    return trace


def output_index(picked: Node) -> int:
    """Which of a call's output tensors a `pick` node takes."""
    call, path = picked.args
    return leaf_paths(op_of(call).result).index(path.steps)  # type: ignore[arg-type,union-attr]


def _choose(graph: Graph, axes: BatchAxisCandidates, prober: Prober) -> Batching:
    """Takes the first candidate along which rows stay apart, or else the fallback."""
    mixing: dict[Dim, Batching] = {}
    for symbol in axes.candidates():
        batching = _follow_axis(graph, BatchSize(axes.sizes, symbol), prober)
        if batching is None:
            continue
        if not batching.cross_batch_nodes:
            return batching
        mixing[symbol] = batching
    if (chosen := mixing.get(axes.fallback())) is None:
        return Batching(axes.sizes)
    # Batch normalisation, the usual cause, takes the first axis for the batch.
    if not any(info(node).stores for node in chosen.cross_batch_nodes):
        fewest = min(mixing.values(), key=lambda batching: len(batching.cross_batch_nodes))
        chosen.rival = axes.rival(chosen.symbol, fewest.symbol)
    return chosen


def _follow_axis(graph: Graph, batch: BatchSize, prober: Prober) -> Batching | None:
    """Every node's layout and verdict for one batch axis. None if no layer sees that axis."""
    batching = Batching(batch.sizes, batch.symbol)
    layouts, verdicts = batching.layouts, batching.verdicts
    judge = NodeJudge(batch, prober, layouts)
    for node in graph.nodes:
        if _is_weight(node, batching.weights):
            batching.weights.add(node)
        if node.op != "call_function":
            layouts[node] = layout_by_shape(value(node).shape, batch)
        elif node.target in (writable, written):
            verdict = judge.copy_verdict(node.all_input_nodes[0])
            layouts[node] = verdict.outputs[0]
            if not info(node).parameter_free:
                verdicts[node] = verdict
        elif node.target is pick:
            layouts[node] = verdicts[node.all_input_nodes[0]].outputs[output_index(node)]
        else:
            verdicts[node] = judge.verdict(node)
            if info(node).value:
                layouts[node] = verdicts[node].outputs[0]

    calls = [n for n in graph.nodes if n.op != "get_attr" and not info(n).parameter_free]
    layers = [node for node in calls if _is_layer(node, batching.weights)]
    if not any(map(batching.has_rows, layers or calls)):
        return None
    before_layers = ancestors(layers)
    batching.cross_batch_nodes = [
        node for node in calls if node in before_layers and batching.is_cross_batch(node)
    ]
    return batching


def _is_weight(node: Node, weights: Container[Node]) -> bool:
    """Whether a node is a parameter, or is made from parameters and buffers alone."""
    derived = all(source in weights or source.op == "get_attr" for source in node.all_input_nodes)
    return derived and not info(node).parameter_free


def _is_layer(node: Node, weights: Container[Node]) -> bool:
    """Whether a call applies a weight matrix to data, unlike a loss's temperature or a penalty."""
    if info(node).module == LOSS or node in weights:
        return False
    return any(len(value(n).shape) > 1 for n in info(node).operands if n in weights)


def _separate_mixed_outputs(graph: Graph, batching: Batching) -> None:
    """Gives an opaque call's cross-batch outputs a second call, which runs on the whole batch.

    An expert layer may return a balancing loss beside its rows, for example.
    """
    for node, verdict in list(batching.verdicts.items()):
        if not verdict.mixed_outputs:
            continue
        picks = [user for user in node.users if user.target is pick]
        mixed = [picked for picked in picks if output_index(picked) in verdict.mixed_outputs]
        if not mixed:
            continue
        with graph.inserting_after(max(node.users)):
            second = graph.node_copy(node)
        second.meta["info"] = replace(info(node), group=second)
        batching.verdicts[second] = replace(verdict, mixes=True)
        for picked in mixed:
            picked.replace_input_with(node, second)
            info(picked).group = second
            second.append(picked)


def _size_limits(batching: Batching) -> tuple[Dim, ...]:
    """Verdicts that rest on a numeric test end with more rows, or with twice the elements."""
    sizes, verdicts = batching.sizes, batching.verdicts
    tested = [node for node in verdicts if verdicts[node].size_bound and batching.has_rows(node)]
    if not tested or batching.cross_batch_nodes:
        return ()
    shapes = {value(operand).shape for node in tested for operand in info(node).operands}
    counts = {sizes.resolve(sympy.Mul(*shape)) for shape in shapes}
    limits = [count <= 2 * evaluate(count, sizes.hints) for count in counts if count.free_symbols]
    return batching.symbol <= evaluate(batching.symbol, sizes.hints), *limits
