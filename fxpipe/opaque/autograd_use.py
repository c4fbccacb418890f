"""Detects when an opaque module uses autograd history from outside its own call.

A probe or a cut hands the module its inputs as fresh leaves. Reading their `grad_fn`, hooking their
gradients or differentiating through them would then give other results than in the whole model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.overrides import TorchFunctionMode

from fxpipe.ir.graph import Untraceable, leaves_of, reachable
from fxpipe.state.call_stack import current_line, is_called_by_torch

_HISTORY = {Tensor.grad_fn.__get__, Tensor.is_leaf.__get__}  # type: ignore[attr-defined,union-attr]
_GRADIENT = {Tensor.grad.__get__, Tensor.grad.__set__, Tensor.retain_grad}  # type: ignore[union-attr]
_HOOKS = {Tensor.register_hook, Tensor.register_post_accumulate_grad_hook}
_BACKWARD_PASSES = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
FUNCTIONS: set[Any] = _HISTORY | _GRADIENT | _HOOKS | _BACKWARD_PASSES


class AutogradUseCheck(TorchFunctionMode):
    """Raises `Untraceable` at the first call to which there is an `objection`."""

    def __init__(self, operands: Sequence[Tensor]) -> None:
        super().__init__()
        self._operands = operands

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        uses_autograd = not torch.compiler.is_compiling() and func in FUNCTIONS
        if uses_autograd and (reason := objection(func, args, kwargs, self._operands)):
            raise Untraceable(reason)
        return func(*args, **kwargs)


def objection(
    func: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    operands: Sequence[Tensor],
) -> str | None:
    """Why a call to one of `FUNCTIONS` needs more of the model than this module, if it does.

    `operands` are the module's inputs and parameters.
    """
    if func in _BACKWARD_PASSES:
        sources = args[1] if func is torch.autograd.grad else kwargs.get("inputs")
        if _stays_inside(args[0], sources, operands):
            return None
        return f"differentiates beyond its own call at {current_line()}"
    is_operand = any(args[0] is operand for operand in operands)
    is_leaf_anyway = func in _HISTORY and isinstance(args[0], nn.Parameter)
    if not is_operand or is_leaf_anyway or (func not in _HOOKS and is_called_by_torch()):
        return None
    return f"uses the gradient or the history of an input or a weight at {current_line()}"


def _stays_inside(outputs: Any, sources: Any, operands: Sequence[Tensor]) -> bool:
    """Whether the call holds every path from `outputs` to `sources`, or else to any leaf."""
    by_node = {_node(operand): operand for operand in operands if operand.requires_grad}
    reached = _first_reached(map(_node, _differentiable(outputs)), by_node)
    if sources is None:
        return not reached
    # A source that the call has made itself cannot lie behind an input.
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


def _first_reached(starts: Iterable[Any], ends: Mapping[Any, Tensor]) -> set[Any]:
    """Walks autograd's graph backwards, and returns the `ends` at which it stops."""

    def sources(node: Any) -> list[Any]:
        if node is None or node in ends:
            return []
        return [source for source, _ in node.next_functions]

    return reachable(starts, sources) & ends.keys()
