"""Shards of different lengths: how to tell them, and whether the model branches on the length."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch.nn.functional as F
from torch.fx import Node

from fxpipe.comm.group import Group
from fxpipe.ir.graph import attention_arguments, info, leaves_of, reachable, where
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint, evaluate
from fxpipe.ir.trace import Trace

Lengths = dict[tuple[str, int], int]  # by input name and axis
_COPIES = ("clone", "unsafe_view")


def rows_differ(shapes: Iterable[Sequence[int]], rows: Iterable[int], axis: int) -> bool:
    """Whether the shape of one row differs between shards of these shapes and numbers of rows."""
    pairs = zip(shapes, rows, strict=True)
    return len({(*shape[:axis], shape[axis] / n, *shape[axis + 1 :]) for shape, n in pairs}) > 1


def lengths_of(trace: Trace, point: SizePoint) -> Lengths:
    """The inputs' symbolic sizes, other than the batch's."""
    return {place: point[name] for name, place in _length_axes(trace).items()}


def _length_axes(trace: Trace) -> dict[str, tuple[str, int]]:
    """For each symbolic size but the batch's, an input that has it, and the axis."""
    symbols = (s for s in trace.sizes.independent if s != trace.batching.symbol)
    first = {symbol.name: trace.sizes.places(symbol)[0] for symbol in symbols}
    return {name: (str(trace.placeholders[i].target), axis) for name, (i, axis) in first.items()}


def arithmetic(program: Program) -> list[tuple[str, str]]:
    """The source location and the constants of each call that computes something.

    Views and the masks of attention are left out, since libraries choose those by length.
    """

    def sources(node: Node) -> Iterable[Node]:
        attends = node.target is F.scaled_dot_product_attention
        mask = attention_arguments(node).get("attn_mask") if attends else None
        return (source for source in node.all_input_nodes if source is not mask)

    found = set()
    for node in reachable(program.results, sources):
        about = info(node)
        if about.op is None:
            continue
        steps = about.op.steps
        if steps is None or not all(step.op.is_view or step.name in _COPIES for step in steps):
            numbers = leaves_of((node.args, dict(node.kwargs)), (int, float))
            call = node.name.rstrip("_0123456789"), [n for n in numbers if type(n) is not bool]
            found.add((where(about.module, about.line), repr(call)))
    return sorted(found)


def check_length_branches(
    replicas: Group, program: Program, point: SizePoint, all_lengths: Iterable[Lengths]
) -> None:
    """Raises if the replicas' programs differ because the model branches on a shard's length.

    All replicas call it together, each with its own program and sizes.
    """
    trace = program.trace

    def holds_at(lengths: Lengths) -> bool:
        changes = {name: lengths[at] for name, at in _length_axes(trace).items() if at in lengths}
        theirs = trace.sizes.vary(point, changes)
        return all(evaluate(guard, theirs) for guard in trace.sizes.guards)

    ours = all(map(holds_at, all_lengths)), set(arithmetic(program))
    holds, calls = zip(*replicas.all_gather_object("compares its branches", ours), strict=True)
    if not all(holds):
        place, _ = min(set.union(*calls) - set.intersection(*calls))
        raise ValueError(
            f"{place} depends on a test of the inputs' length, and the replicas' shards fall on "
            "different sides of it. Pad all shards alike."
        )
