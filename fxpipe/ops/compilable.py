"""The forms that the ops take in a stage that goes through `torch.compile`.

The compiler sees each layer with its weight frozen, so its backward pass has only the input
gradient. An operator that it cannot see into passes the layer's input and output gradient on to
the schedule, which is how a compiled stage runs under a zero-bubble schedule.

Importing this module registers operators, so only compiled stages do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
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
from fxpipe.ops import tokens
from fxpipe.ops.context import current_context, seeded
from fxpipe.ops.conv import ConvOptions, convolution
from fxpipe.ops.dropout import RngSite, apply_mask, draw_mask
from fxpipe.ops.embedding import add_embedding_gradient, embedding_lookup
from fxpipe.ops.linear_layer import addmm, addmm_gradient, as_matrix, linear, linear_gradient
from fxpipe.ops.matmul import CallWrapper
from fxpipe.ops.substitution import ANCHOR, Substitute, substitute
from fxpipe.ops.weight_grad import DeferredWeightGrad, GradientRule
from fxpipe.passes.sliced_head import score

Tokens = torch.compiler.disable(lambda *args: tokens.Tokens(*args))


def compile_stage(
    forward: Callable[..., Any],
    nodes: Iterable[Node],
    device: torch.device,
    read_weight: Callable[[str], Tensor],
) -> Callable[..., Any]:
    """Compiles a stage's `forward`. `read_weight` gives a weight's tensor for the current step."""
    compiled = torch.compile(forward)
    rules = {}
    for node in nodes:
        eager = substitute(node, device)
        if eager and eager.deferred_weight and (rule := _gradient_rule(node, eager)):
            rules[node.name] = str(eager.deferred_weight.target), rule

    def run(*args: Any, **kwargs: Any) -> Any:
        if rules and not (callbacks := current_context().grad_callbacks):
            for key, (weight, rule) in rules.items():
                callbacks[key] = partial(rule, read_weight(weight))
        with patches.compiler_settings():
            return compiled(*args, **kwargs)

    return run


def is_compilable(node: Node) -> bool:
    """False for the user's code, which may do anything, and for random calls other than dropout,
    which must draw under our seed."""
    if (op := info(node).op) is None or node.target in (F.dropout, score):
        return True
    library = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    return op.steps is not None and not op.random and not op.effects and library == "torch"


def compilable_form(node: Node, eager: Substitute | None, shared: bool) -> Substitute | None:
    """What the compiler should see in place of `eager`, which `substitute` chose for the node."""
    about = info(node)
    if about.op and about.op.random:
        return Substitute(dropout, (ANCHOR, (about.serial, shared)), seeds_itself=True)
    if eager is None or eager.layer is eager.kernels.wrap_call:
        return eager
    is_linear = eager.layer in (linear, addmm)
    wrapper = eager.kernels.wrap_compiled_linear if is_linear else eager.kernels.wrap_call
    wrapper = wrapper or plain_call
    call = value(node).dtype, node.target
    if _gradient_rule(node, eager) is None:
        return Substitute(wrapper, call)
    return Substitute(deferred, (ANCHOR, node.name, wrapper, *call))


# What generated code calls


@torch.compiler.disable
def eagerly(site: RngSite | None, call: Callable[[], Any]) -> Any:
    """Runs a call between the compiled parts, seeded for `site` if it draws random numbers."""
    with seeded(*site) if site else nullcontext():
        return call()


def plain_call(dtype: torch.dtype, func: Any, /, *args: Any, **kwargs: Any) -> Tensor:
    """The `CallWrapper` that changes nothing."""
    return func(*args, **kwargs)


def deferred(
    anchor: Tensor,
    key: str,
    wrapper: CallWrapper,
    dtype: torch.dtype,
    func: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    """Runs a layer with its weight detached. Its backward pass calls `grad_callbacks[key]`."""
    at = 2 if func is torch.addmm else 1  # the weight's position, just after the input's
    result = wrapper(dtype, func, *args[:at], args[at].detach(), *args[at + 1 :], **kwargs)
    return _ReportGradient.apply(result, args[at - 1].detach(), anchor, key)


def dropout(
    anchor: Tensor,
    site: RngSite,
    input: Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> Tensor:
    """`seeded_dropout`, with the mask from an operator that the compiler cannot see into."""
    return apply_mask(input, _dropout_mask(anchor.detach(), *site, input.shape, p), p, inplace)


@torch.library.custom_op("fxpipe::dropout_mask", mutates_args=())
def _dropout_mask(
    anchor: Tensor, serial: int, shared: bool, shape: Sequence[int], p: float
) -> Tensor:
    return draw_mask((serial, shared), shape, p, anchor.device)


_dropout_mask.register_fake(
    lambda anchor, serial, shared, shape, p: anchor.new_empty(shape, dtype=torch.uint8)
)


# Weight gradients


class _ReportGradient(torch.autograd.Function):
    """The identity, whose backward pass also reports a layer's input and output gradient."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, x: Tensor, anchor: Tensor, key: str) -> Tensor:
        ctx.save_for_backward(x)
        ctx.key = key
        return result.clone()  # which the compiler leaves out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return grad, None, _report_gradient(ctx.key, ctx.saved_tensors[0], grad), None


@torch.library.custom_op("fxpipe::report_gradient", mutates_args=())
def _report_gradient(key: str, x: Tensor, grad: Tensor) -> Tensor:
    current_context().grad_callbacks[key](x, grad)
    return grad.new_zeros((), dtype=torch.float32)


_report_gradient.register_fake(lambda key, x, grad: grad.new_empty((), dtype=torch.float32))


def _gradient_rule(node: Node, eager: Substitute) -> GradientRule | None:
    """What takes the gradient that compiled code reports. None: autograd computes the weight's."""
    if eager.deferred_weight is None:
        return None
    if eager.layer is embedding_lookup:
        padding_idx: Any = node.kwargs.get("padding_idx")
        return partial(add_embedding_gradient, padding_idx=padding_idx)
    if leaves_of(node.args, SymbolicSize):
        return None
    if eager.layer is convolution:
        options: Any = node.args[3:]
        return partial(_submit, ConvOptions.of(len(value(eager.deferred_weight).shape), *options))
    return partial(_submit, linear_gradient if eager.layer is linear else addmm_gradient)


def _submit(rule: GradientRule, weight: Tensor, x: Tensor, grad: Tensor) -> None:
    context = current_context()
    # Compiled code goes on to reuse its buffers, so whatever has to wait is copied.
    x, grad = (t.to(grad.dtype, copy=context.deferred_grads is not None) for t in (x, grad))
    if weight.dim() == 2:
        x, grad = as_matrix(x), as_matrix(grad)
    context.submit(DeferredWeightGrad(weight, rule, x, grad))
