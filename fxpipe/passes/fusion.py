"""Replaces functions that a model spells out (GELU, SiLU, RMS norm) by torch's own kernels.

One kernel makes one pass over the data where the steps made several, and keeps less for the
backward pass. Each of these functions ends in a product, which is the node that is replaced. The
earlier steps stay in the graph, and never run unless something else reads them.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.builder import GraphBuilder
from fxpipe.ir.graph import base_of, info, leaves_of, map_leaves, op_of, value
from fxpipe.ir.trace import Trace
from fxpipe.passes.context import PassContext

_PRODUCTS = {Tensor.mul, torch.mul}
_ACTIVATIONS: tuple[tuple[Callable[..., Tensor], dict[str, Any]], ...] = (
    (F.gelu, {}),
    (F.gelu, {"approximate": "tanh"}),
    (F.silu, {"inplace": False}),
)
_CURVES = {"tanh", "erf", "sigmoid"}
_SMOOTH = _CURVES | {"add", "sub", "mul", "div", "pow"}
_INCIDENTAL = ("to_copy", "detach")  # ATen operations that autocast and autograd add to a call
_MAX_STEPS = 10


@dataclass(frozen=True)
class _Kernel:
    """The one call that computes what a product and the steps before it do."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def emit(self, builder: GraphBuilder, dtype: torch.dtype) -> Node:
        result = builder.call(self.function, *self.args, **self.kwargs)
        return builder.call(Tensor.to, result, dtype)


def fuse_functions(trace: Trace, context: PassContext) -> Trace:
    """Goes through the products in order, so that a fused norm can then absorb its weight."""
    with GraphBuilder(trace, context.fakes) as builder:
        for node in list(trace.graph.nodes):
            if node.target not in _PRODUCTS or node.kwargs or info(node).parameter_free:
                continue
            if kernel := _activation(node) or _norm(node) or _scaled_norm(node):
                _fuse(builder, node, kernel)
    return trace


def _fuse(builder: GraphBuilder, product: Node, kernel: _Kernel) -> None:
    """The kernel reads its operands later than the first step did, perhaps after a write."""
    operands = leaves_of((kernel.args, kernel.kwargs), Node)
    owners = [info(base_of(operand)) for operand in operands]
    if any(owner.stores for owner in owners):
        return
    if builder.replace(product, partial(kernel.emit, builder, value(product).dtype)):
        for owner in owners:
            owner.read_late = True


def _operation(node: Node, product: Node) -> str:
    """The one ATen operation of a call that ran in the same modes as `product`, or else ""."""
    about = info(node)
    if not about.op or not about.op.steps or about.op.writes or not about.value:
        return ""
    names = [step.name for step in about.op.steps if step.name not in _INCIDENTAL]
    if len(names) > 1 or about.context != info(product).context:
        return ""
    return names[0] if names else about.op.steps[0].name


def _activation(product: Node) -> _Kernel | None:
    """Matches GELU and SiLU by their values, however they are written.

    Takes in smooth elementwise steps, latest first, until they have a single source. Smooth
    functions that agree at many points are one function.
    """
    steps: list[Node] = []
    sources = {product}
    while len(steps) < _MAX_STEPS and _is_smooth(node := max(sources), product):
        steps.insert(0, node)
        sources = sources - {node} | {*node.all_input_nodes}
        if len(sources) != 1 or not any(_operation(step, product) in _CURVES for step in steps):
            continue
        (source,) = sources
        if not _is_float(source):
            continue
        x = _sample_points()
        y = _evaluate(steps, {source: x})
        limit = _tolerance(value(product).dtype)
        for function, options in _ACTIVATIONS:
            if torch.allclose(function(x, **options), y, rtol=limit, atol=limit):
                return _Kernel(function, (source,), options)
    return None


def _sample_points() -> Tensor:
    """Close together where the curves bend, and far out too, where a soft cap would show."""
    near = torch.linspace(-9.1, 9.3, 47, dtype=torch.float64, device="cpu")
    far = torch.logspace(1, 30, 59, dtype=torch.float64, device="cpu")
    return torch.cat([near, far, -far])


def _tolerance(dtype: torch.dtype) -> float:
    return 1e-11 if dtype == torch.float64 else 1e-8


def _is_smooth(node: Node, product: Node) -> bool:
    leaves = leaves_of((node.args, dict(node.kwargs)), object)
    plain = all(isinstance(leaf, (Node, int, float)) for leaf in leaves)
    return plain and _operation(node, product) in _SMOOTH


def _evaluate(steps: list[Node], known: dict[Any, Any]) -> Tensor:
    for step in steps:
        args, kwargs = map_leaves(lambda leaf: known.get(leaf, leaf), (step.args, step.kwargs))
        known[step] = step.target(*args, **kwargs)  # type: ignore[operator]
    return known[steps[-1]]


def _norm(product: Node) -> _Kernel | None:
    """Matches `x * rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)`."""
    for x, factor in _factors_both_ways(product):
        chain = _chain(factor, ("rsqrt", "add", "mean", "pow"), product)
        if chain is None:
            continue
        add, mean, power = map(_aten_arguments, chain[1:4])
        source, eps = chain[4], add["other"]
        shape, uncast = value(source).shape, _uncast(source, product)
        fits = (
            _is_float(x) and x in (source, uncast),
            power.get("exponent") == 2 and isinstance(eps, float) and add["alpha"] == 1,
            mean.get("keepdim") and mean["dim"] in ([-1], [len(shape) - 1]),
            # Steps in less precision than the model's have a rounding that it would notice.
            value(uncast).dtype.itemsize <= value(source).dtype.itemsize,
        )
        if all(fits) and shape and isinstance(shape[-1], int):
            return _Kernel(F.rms_norm, (source, shape[-1:]), {"weight": None, "eps": eps})
    return None


def _scaled_norm(product: Node) -> _Kernel | None:
    """Matches a weight times an RMS norm. The kernel computes in float32, so casts can go."""
    for weight, scaled in _factors_both_ways(product):
        norm = _uncast(scaled, product)
        if norm.target is not F.rms_norm or len(norm.all_input_nodes) != 1:
            continue
        x = _uncast(norm.all_input_nodes[0], product)
        shape, eps = norm.args[1], norm.kwargs["eps"]
        fits = (
            value(x).dtype == value(weight).dtype == value(scaled).dtype,
            value(norm).dtype == torch.promote_types(value(x).dtype, torch.float32),
            info(norm).context == info(product).context,
            value(weight).shape == shape and eps is not None,
        )
        if all(fits):
            return _Kernel(F.rms_norm, (x, shape), {"weight": weight, "eps": eps})
    return None


def _chain(node: Node, operations: tuple[str, ...], product: Node) -> list[Node] | None:
    """`node`, its operand and so on back, if they are these operations on one tensor each."""
    chain = [node]
    for name in operations:
        if _operation(chain[-1], product) != name or len(chain[-1].all_input_nodes) != 1:
            return None
        chain += chain[-1].all_input_nodes
    return chain


def _factors_both_ways(product: Node) -> list[tuple[Node, Node]]:
    factors = product.all_input_nodes
    return [(factors[0], factors[1]), (factors[1], factors[0])] if len(factors) == 2 else []


def _uncast(node: Node, product: Node) -> Node:
    """The operand of a cast from one floating-point type, or else the node itself."""
    is_cast = _operation(node, product) == "to_copy" and _is_float(info(node).operands[0])
    return info(node).operands[0] if is_cast else node


def _is_float(node: Node) -> bool:
    return value(node).dtype.is_floating_point


def _aten_arguments(node: Node) -> dict[str, Any]:
    steps = op_of(node).steps or ()
    return next(step.arguments for step in steps if step.name not in _INCIDENTAL)
