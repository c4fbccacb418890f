"""`F.linear` and `torch.addmm`, with a backward pass that defers the weight gradient.

The autograd function gets the weight twice: as the `leaf` that owns the gradient, and as the
detached, perhaps autocast, tensor to compute with.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxpipe.ops.context import StageContext, current_context
from fxpipe.ops.plugin import kernels_for
from fxpipe.ops.weight_grad import DeferredWeightGrad, add_product

# Where the schedule defers nothing, these layers only save one pass over the weight's gradient, at
# a cost in Python. That pays for a weight of this many elements.
_LEAST_ON_CPU = 2**14
_LEAST_ON_ACCELERATOR = 2**24


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    context = current_context()
    if not _pays(context, weight):
        return F.linear(x, weight, bias)
    x, cast, bias = context.autocast(x, weight, bias)
    return _Linear.apply(x, weight, cast, bias, True)


def addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    context = current_context()
    if not _pays(context, weight):
        return torch.addmm(bias, x, weight)
    x, cast, bias = context.autocast(x, weight, bias)
    return _Linear.apply(x, weight, cast, bias, False)


def linear_gradient(weight: Tensor, x: Tensor, grad: Tensor) -> None:
    """The `GradientRule` of a weight of shape [out, in]."""
    add_product(weight, grad.t(), x)


def addmm_gradient(weight: Tensor, x: Tensor, grad: Tensor) -> None:
    """The `GradientRule` of a weight of shape [in, out]."""
    add_product(weight, x.t(), grad)


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _pays(context: StageContext, weight: Tensor) -> bool:
    least = _LEAST_ON_CPU if weight.is_cpu else _LEAST_ON_ACCELERATOR
    return context.defers_weight_grads or weight.numel() >= least


class _Linear(torch.autograd.Function):
    """`transposed`: the weight is [out, in], as `F.linear` takes it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, leaf: Tensor, weight: Tensor, bias: Any, transposed: bool
    ) -> Tensor:
        # It saves just what torch would, since the model may overwrite the rest. That includes
        # an `x` which has to be copied to become a matrix.
        needs = ctx.needs_input_grad
        ctx.save_for_backward(as_matrix(x) if needs[1] else None, weight if needs[0] else None)
        ctx.set_materialize_grads(False)
        ctx.leaf, ctx.transposed = leaf, transposed
        ctx.kernels = kernels = kernels_for(x.dtype, x.is_cpu)
        result = kernels.linear(x, weight, bias) if transposed else kernels.addmm(bias, x, weight)
        return result.detach()  # autograd refuses writes to a view that was made in here

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:  # type: ignore[override]
        if grad is None:  # from a custom function. The weight's gradient is then None, not zero.
            return (None,) * 5
        x, weight = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = None
        if weight is not None:
            grad_x = ctx.kernels.matmul(grad, weight if ctx.transposed else weight.t())
        if x is not None:
            rule = linear_gradient if ctx.transposed else addmm_gradient
            deferred = DeferredWeightGrad(ctx.leaf, rule, x.detach(), as_matrix(grad))
            current_context().submit(deferred)
        # Autograd sums a gradient down to the shape of the bias.
        grad_bias = grad if ctx.needs_input_grad[3] else None
        return grad_x, None, None, grad_bias, None
