"""Tells when an opaque module uses autograd history from outside its own call.

A probe or a cut hands the module its inputs as fresh leaves. Questions about where they came from,
and hooks on gradients that other readers add to, would then get other answers than in the model.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fxpipe.ir.graph import leaves_of
from fxpipe.state.call_monitor import current_line, is_called_by_torch

_HISTORY = {Tensor.grad_fn.__get__, Tensor.is_leaf.__get__}  # type: ignore[attr-defined,union-attr]
_GRADIENT = {Tensor.grad.__get__, Tensor.grad.__set__, Tensor.retain_grad}  # type: ignore[union-attr]
_HOOKS = {Tensor.register_hook, Tensor.register_post_accumulate_grad_hook}
_PASSES = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
FUNCTIONS: set[Any] = _HISTORY | _GRADIENT | _HOOKS | _PASSES


def objection(func: Any, args: Any, kwargs: Any, operands: Sequence[Tensor]) -> str | None:
    """Why a call to one of `FUNCTIONS` needs more of the model than this module, if it does.

    `operands` are the module's inputs and parameters.
    """
    if func in _PASSES:
        sources = args[1] if func is torch.autograd.grad else kwargs.get("inputs")
        if _stays_inside(args[0], sources, operands):
            return None
        return f"differentiates beyond its own call at {current_line()}"
    is_operand = any(args[0] is operand for operand in operands)
    is_the_same_here = func in _HISTORY and isinstance(args[0], nn.Parameter)
    if not is_operand or is_the_same_here or (func not in _HOOKS and is_called_by_torch()):
        return None
    return f"uses the gradient or the history of an input or a weight at {current_line()}"


def _stays_inside(outputs: Any, sources: Any, operands: Sequence[Tensor]) -> bool:
    """Whether the call holds every path from `outputs` to `sources`, or else to any leaf."""
    by_node = {_node(operand): operand for operand in operands if operand.requires_grad}
    reached = _first_reached(map(_node, _differentiable(outputs)), by_node)
    if sources is None:
        return not reached
    # What the call has made itself cannot lie behind an input.
    outside = [
        _node(source)
        for source in _differentiable(sources)
        if _node(source) in by_node or isinstance(source, nn.Parameter)
    ]
    inputs = {node for node in reached if not isinstance(by_node[node], nn.Parameter)}
    return all(node in reached and inputs <= {node} for node in outside)


def _differentiable(item: Any) -> list[Tensor | GradientEdge]:
    items = [item] if isinstance(item, (Tensor, GradientEdge)) else list(item)
    edges = [each for each in items if isinstance(each, GradientEdge)]
    return [*edges, *(tensor for tensor in leaves_of(items, Tensor) if tensor.requires_grad)]


def _node(item: Tensor | GradientEdge) -> Any:
    return (item if isinstance(item, GradientEdge) else get_gradient_edge(item)).node


def _first_reached(starts: Iterable[Any], ends: dict[Any, Tensor]) -> set[Any]:
    """Walks autograd's graph backwards, and stops at `ends`."""
    pending, seen = list(starts), set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            if node not in ends:
                pending += [source for source, _ in node.next_functions]
    return seen & ends.keys()
