"""Recognises functions that a model spells out, and records torch's own kernel for them instead.

One kernel makes one pass over the data where the steps made several, and keeps less for the
backward pass. The steps stay in the graph, and never run unless something else reads them.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.graph import info, leaves_of, map_leaves, value
from fxpipe.passes.switches import Rewrite
from fxpipe.tracer.proxy import TrackedTensor

if TYPE_CHECKING:
    from fxpipe.tracer.recorder import Recorder

PRODUCTS = {Tensor.mul, torch.mul}  # with one of which each of these functions ends
_ACTIVATIONS: tuple[Any, ...] = (F.gelu, partial(F.gelu, approximate="tanh"), F.silu)
_CURVES = {"tanh", "erf", "sigmoid"}
_SMOOTH = _CURVES | {"add", "sub", "mul", "div", "pow"}
_MOST_STEPS = 10

Fused = tuple[Callable[..., Tensor], list[Node]]  # a function, and the tensors that it takes


def fuse(recorder: Recorder, product: Tensor) -> Tensor:
    """What the model should go on with in place of a product that was just recorded."""
    if not Rewrite.FUSIONS.enabled:
        return product
    builder = recorder.builder
    with recorder.aside():
        node = builder.node(recorder.track(product))
        if info(node).parameter_free or not (
            found := _activation(node) or _norm(node) or _scaled_norm(node)
        ):
            return product
        function, sources = found
        if any(info(info(source).base or source).stores for source in sources):
            return product
        handles = [builder.handle(TrackedTensor(source)) for source in sources]
    with recorder:
        result = function(*handles).to(value(node).dtype)
    with recorder.aside():
        if value(recorder.track(result).node) != value(node):  # it lies otherwise in memory
            return product
    for source in sources:
        info(info(source).base or source).read_late = True
    return result


def _operation(node: Any, last: Node) -> str:
    """The one ATen operation of a call that ran in the same modes as `last`."""
    if not isinstance(node, Node) or not (op := info(node).op) or not op.steps or op.writes:
        return ""
    names = [step.name for step in op.steps if step.name not in ("to_copy", "detach")]
    same = info(node).context == info(last).context and info(node).value
    return "" if len(names) > 1 or not same else names[0] if names else op.steps[0].name


def _activation(last: Node) -> Fused | None:
    """Smooth functions that agree at many points are one function, however each is written."""
    steps, sources = list[Node](), {last}
    while len(steps) < _MOST_STEPS and _is_smooth(node := max(sources), last):
        steps.insert(0, node)
        sources = sources - {node} | {*node.all_input_nodes}
        if len(sources) == 1 and any(_operation(step, last) in _CURVES for step in steps):
            x = _sample_points()
            y, limit = _evaluate(steps, dict.fromkeys(sources, x)), _tolerance(value(last).dtype)
            for function in _ACTIVATIONS if _is_float(*sources) else ():
                if torch.allclose(function(x), y, rtol=limit, atol=limit):
                    return function, [*sources]
    return None


def _sample_points() -> Tensor:
    """Close together where the curves bend, and far out too, where a soft cap would show."""
    near = torch.linspace(-9.1, 9.3, 47, dtype=torch.float64, device="cpu")
    far = torch.logspace(1, 30, 59, dtype=torch.float64, device="cpu")
    return torch.cat([near, far, -far])


def _tolerance(dtype: torch.dtype) -> float:
    return 1e-11 if dtype == torch.float64 else 1e-8


def _is_smooth(node: Node, last: Node) -> bool:
    leaves = leaves_of((node.args, dict(node.kwargs)), object)
    plain = all(isinstance(leaf, (Node, int, float)) for leaf in leaves)
    return plain and _operation(node, last) in _SMOOTH


def _evaluate(steps: list[Node], known: dict[Any, Any]) -> Tensor:
    for step in steps:
        args, kwargs = map_leaves(lambda leaf: known.get(leaf, leaf), (step.args, step.kwargs))
        known[step] = step.target(*args, **kwargs)  # type: ignore[operator]
    return known[steps[-1]]


def _norm(last: Node) -> Fused | None:
    """`x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)`"""
    for x, factor in _both_ways(last):
        chain = [factor]
        for name in ("rsqrt", "add", "mean", "pow"):
            if _operation(chain[-1], last) != name or len(chain[-1].all_input_nodes) != 1:
                break
            chain += chain[-1].all_input_nodes
        else:
            _, add, mean, power = (_arguments(node) for node in chain[:4])
            source, eps = chain[-1], add["other"]
            shape = value(source).shape
            fits = (
                _is_float(x) and x in (source, _uncast(source, last)),
                power.get("exponent") == 2 and isinstance(eps, float) and add["alpha"] == 1,
                mean.get("keepdim") and mean["dim"] in ([-1], [len(shape) - 1]),
                # Steps in less precision than the model's have a rounding that it would notice.
                value(_uncast(source, last)).dtype.itemsize <= value(source).dtype.itemsize,
            )
            if all(fits) and shape and isinstance(shape[-1], int):
                return partial(F.rms_norm, normalized_shape=shape[-1:], eps=eps), [source]
    return None


def _scaled_norm(last: Node) -> Fused | None:
    """A weight times such a norm. The kernel computes in float32 by itself, so casts can go."""
    for weight, scaled in _both_ways(last):
        norm = _uncast(scaled, last)
        if norm.target is F.rms_norm and len(norm.all_input_nodes) == 1:
            x, shape, eps = _uncast(norm.all_input_nodes[0], last), norm.args[1], norm.kwargs["eps"]
            alike = value(x).dtype == value(weight).dtype == value(scaled).dtype
            widened = value(norm).dtype == torch.promote_types(value(x).dtype, torch.float32)
            same = info(norm).context == info(last).context and value(weight).shape == shape
            if alike and widened and same and eps is not None:
                return lambda x, weight: F.rms_norm(x, shape, weight, eps), [x, weight]  # noqa: B023
    return None


def _both_ways(product: Node) -> list[tuple[Node, Node]]:
    factors = product.all_input_nodes
    return [(factors[0], factors[1]), (factors[1], factors[0])] if len(factors) == 2 else []


def _uncast(node: Node, last: Node) -> Node:
    is_cast = _operation(node, last) == "to_copy" and _is_float(info(node).operands[0])
    return info(node).operands[0] if is_cast else node


def _is_float(node: Node) -> bool:
    return value(node).dtype.is_floating_point


def _arguments(node: Node) -> dict[str, Any]:
    steps = info(node).op.steps or ()  # type: ignore[union-attr]
    return next(step.arguments for step in steps if step.name not in ("to_copy", "detach"))
