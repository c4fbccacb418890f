"""Prints a trace for people to read.

sizes: s0 = 4 (batch)
x: float32[s0, 8] = input  # rows on axis 0
# first
linear: float32[s0, 8] = linear(x, first.weight, first.bias)  # rows on axis 0
return linear
"""

from __future__ import annotations

from typing import Any

from torch.fx import Node

from fxpipe.ir.graph import LateBound, OpaqueTarget, SealedPath, ancestors, has_effects, info, where
from fxpipe.ir.layouts import REPLICATE, BatchShard
from fxpipe.ir.pytree import format_path
from fxpipe.ir.sizes import SymbolicSize
from fxpipe.ir.trace import Trace


def format_trace(trace: Trace) -> str:
    """One line for each input and each call that a result, a guard or a side effect needs."""
    nodes = list(trace.graph.nodes)
    guarded = [guard.node for guard in trace.guards]
    live = ancestors([*trace.outputs, *guarded, *filter(has_effects, nodes)])
    lines = [f"sizes: {_format_sizes(trace)}"]
    module = None
    for node in nodes:
        if node.op == "get_attr" or node not in live:
            continue
        if node.op == "call_function" and info(node).module != module:
            module = info(node).module
            lines.append(f"# {where(module, None)}")
        line = f"{node.name}{_format_type(node, trace)} = {_format_call(node, trace)}"
        notes = ", ".join(_notes(node, trace))
        lines.append(f"{line}  # {notes}" if notes else line)
    lines += [f"guard {guard.node.name} == {guard.value!r}" for guard in trace.guards]
    lines.append(f"return {', '.join(node.name for node in trace.outputs)}")
    return "\n".join(lines)


def _format_sizes(trace: Trace) -> str:
    parts = []
    for symbol in trace.sizes.independent:
        text = f"{symbol} = {trace.sizes.hints[symbol.name]}"
        parts.append(f"{text} (batch)" if symbol == trace.batching.symbol else text)
    return ", ".join(parts) or "fixed"


def _format_type(node: Node, trace: Trace) -> str:
    if (meta := info(node).value) is None:
        return ""
    shape = ", ".join(str(trace.sizes.resolve(dim)) for dim in meta.shape)
    return f": {str(meta.dtype).removeprefix('torch.')}[{shape}]"


def _format_call(node: Node, trace: Trace) -> str:
    if node.op == "placeholder":
        return "input"
    target: Any = node.target
    if isinstance(target, OpaqueTarget):
        name = f"opaque[{target.path}]"
    else:
        name = node.name.rstrip("0123456789").rstrip("_")
    arguments = [_format_argument(item, trace) for item in node.args]
    for key, item in node.kwargs.items():
        if item is not None:
            arguments.append(f"{key}={_format_argument(item, trace)}")
    return f"{name}({', '.join(arguments)})"


def _format_argument(item: Any, trace: Trace) -> str:
    if isinstance(item, Node):
        return str(item.target) if item.op == "get_attr" else item.name
    if isinstance(item, (tuple, list, dict)):
        parts = item.values() if isinstance(item, dict) else item
        return f"[{', '.join(_format_argument(part, trace) for part in parts)}]"
    if isinstance(item, slice):
        parts = [item.start, item.stop] if item.step is None else [item.start, item.stop, item.step]
        return ":".join("" if part is None else _format_argument(part, trace) for part in parts)
    if isinstance(item, SymbolicSize):
        return str(trace.sizes.resolve(item.expr))
    if isinstance(item, SealedPath):
        return format_path(item.steps)
    if item is LateBound.DEVICE:
        return "device"
    return "..." if item is ... else repr(item)


def _notes(node: Node, trace: Trace) -> list[str]:
    """What the recorder and the passes have found out about a node."""
    about, batching = info(node), trace.batching
    layout, verdict = batching.layouts.get(node), batching.verdicts.get(node)
    notes = []
    if isinstance(layout, BatchShard):
        notes.append(f"rows on axis {layout.axis}")
    elif layout not in (None, REPLICATE):
        notes.append(layout.name.lower().replace("_", " "))
    flags = {
        "mixes rows": verdict and verdict.mixes,
        "parameter-free": about.parameter_free and node.op == "call_function",
        f"writes {about.stores}": about.stores,
        "skips tokens": node in trace.needed.packed,
        "defers its weight gradient": about.defers_weight_grad,
        "no grad": trace.context.grad and not about.context.grad,
        f"autocast to {about.context.autocast}": about.context.autocast,
        f"checkpoint {about.context.checkpoint}": about.context.checkpoint is not None,
    }
    return notes + [text for text, holds in flags.items() if holds]
