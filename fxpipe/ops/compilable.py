"""The layers of a stage that goes through `torch.compile`.

The compiler sees each layer with its weight frozen, so its backward pass has only the input
gradient. An operator that it cannot see into hands the rest to the schedule, which is how a
compiled stage runs under a zero-bubble schedule.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe._torch import patches
from fxpipe.ir.graph import info, leaves_of, value
from fxpipe.ir.sizes import SymbolicSize
from fxpipe.ops import conv, cpu, noise, substitution, tokens, weighted
from fxpipe.ops.context import current_context, seeded
from fxpipe.ops.substitution import Substitute
from fxpipe.ops.weight_grad import DeferredWeightGrad, GradientRule, submit
from fxpipe.ops.widening import widened
from fxpipe.passes.layer_weights import deferrable_weight, embedding_weight, layer_weight
from fxpipe.passes.sliced_head import score

Tokens = torch.compiler.disable(lambda *args: tokens.Tokens(*args))
Handover = Callable[[Tensor, Tensor, Tensor], None]  # given a weight, an input and a gradient


class Anchor:
    """As an argument, the stage's own scalar that requires a gradient.

    The compiler drops an operator whose result goes unused, so ours give this one's gradient.
    """


def compiled(forward: Callable[..., Any]) -> Callable[..., Any]:
    forward = torch.compile(forward)

    def run(*args: Any, **kwargs: Any) -> Any:
        with patches.compiler_settings():
            return forward(*args, **kwargs)

    return run


def substitute(node: Node, device: torch.device, shared: bool = False) -> Substitute | None:
    """Like `substitution.substitute`. Only calls for which `is_compilable` holds come here."""
    about, on_cpu = info(node), device.type == "cpu"
    if about.op and about.op.random:
        return Substitute(dropout, (Anchor, (about.serial, shared)), seeds_itself=True)
    eager = substitution.substitute(node, device)
    if eager is None or eager.layer is widened:
        return eager
    dtype, func, weight = value(node).dtype, node.target, layer_weight(node)
    route = weight and on_cpu and cpu.route_for(dtype)
    through = widened if route and cpu.widens(dtype) else plainly
    through = rerouted if route and func in (F.linear, torch.addmm) else through
    if handover(node) is None:
        return Substitute(through, (dtype, func))
    return Substitute(deferred, (Anchor, node.name, through, dtype, func))


def is_compilable(node: Node) -> bool:
    """Noise is drawn under a seed of our own, and the user's code may do anything."""
    if (op := info(node).op) is None or node.target in (F.dropout, score):
        return True
    library = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    return op.steps is not None and not op.random and not op.effects and library == "torch"


@torch.compiler.disable
def eagerly(site: noise.Site | None, call: Callable[[], Any]) -> Any:
    with seeded(*site) if site else nullcontext():
        return call()


def plainly(dtype: torch.dtype, func: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    return func(*args, **kwargs)


def rerouted(dtype: torch.dtype, func: Any, /, *args: Any) -> Tensor:
    if func is torch.addmm:
        bias, x, matrix = args
    else:
        x, matrix, bias = args[0], args[1].t(), args[2] if len(args) > 2 else None
    result = _product(x.to(dtype), matrix.to(dtype))
    return result if bias is None else result + bias.to(dtype)


@torch.library.custom_op("fxpipe::product", mutates_args=())
def _product(x: Tensor, matrix: Tensor) -> Tensor:
    return cpu.product(x, matrix).contiguous()


_product.register_fake(lambda x, matrix: x.new_empty(*x.shape[:-1], matrix.shape[1]))
_product.register_autograd(
    lambda ctx, grad: (_product(grad, ctx.saved_tensors[0].t()), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


def deferred(
    anchor: Tensor, key: str, through: Any, dtype: Any, func: Any, /, *args: Any, **kwargs: Any
) -> Tensor:
    at = 2 if func is torch.addmm else 1
    result = through(dtype, func, *args[:at], args[at].detach(), *args[at + 1 :], **kwargs)
    return _Tap.apply(result, args[at - 1].detach(), anchor, key)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, x: Tensor, anchor: Tensor, key: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.key = key
        return result.clone()  # which the compiler leaves out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return grad, None, _hand_over(ctx.key, ctx.saved_tensors[0], grad), None


@torch.library.custom_op("fxpipe::hand_over", mutates_args=())
def _hand_over(key: str, x: Tensor, grad: Tensor) -> Tensor:
    current_context().handovers[key](x, grad)
    return grad.new_zeros((), dtype=torch.float32)


_hand_over.register_fake(lambda key, x, grad: grad.new_empty((), dtype=torch.float32))


def handover(node: Node) -> tuple[str, Handover] | None:
    """The name of the weight whose gradient a node leaves to the schedule, and what takes it."""
    if weight := embedding_weight(node):
        return str(weight.target), partial(_look_up, node.kwargs.get("padding_idx"))
    if not (weight := deferrable_weight(node)) or leaves_of(node.args, SymbolicSize):
        return None
    if (axes := len(value(weight).shape)) > 2:
        return str(weight.target), partial(_submit, conv.ConvOptions.of(axes, *node.args[3:]))
    plain = node.target is F.linear
    gradient = weighted.linear_gradient if plain else weighted.addmm_gradient
    return str(weight.target), partial(_submit, gradient)


# Compiled code goes on to reuse its buffers, so whatever has to wait is copied.
def _submit(gradient: GradientRule, weight: Tensor, x: Tensor, grad: Tensor) -> None:
    x, grad = (
        t.to(grad.dtype, copy=current_context().deferred_grads is not None) for t in (x, grad)
    )
    if weight.dim() == 2:
        x, grad = weighted.as_matrix(x), weighted.as_matrix(grad)
    submit(DeferredWeightGrad(weight, gradient, x, grad))


def _look_up(padding: Any, weight: Tensor, ids: Tensor, grad: Tensor) -> None:
    weighted.embedding_gradient(weight, ids, grad, padding)


def dropout(
    anchor: Tensor,
    site: noise.Site,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Tensor:
    factors = noise.scaled(_kept(anchor.detach(), *site, input.shape, p), input.dtype, p)
    return input.mul_(factors) if inplace else input * factors


@torch.library.custom_op("fxpipe::kept", mutates_args=())
def _kept(anchor: Tensor, serial: int, shared: bool, shape: Sequence[int], p: float) -> Tensor:
    return noise.draw((serial, shared), shape, p, anchor.device)


_kept.register_fake(
    lambda anchor, serial, shared, shape, p: anchor.new_empty(shape, dtype=torch.uint8)
)
