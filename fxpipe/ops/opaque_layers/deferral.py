"""Defers the weight gradients of the matrix products inside an opaque module, such as experts'.

An expert's gradient is added straight to its part of the stack's. Autograd would first make a
tensor as large as the whole stack for each.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.opaque.work.products import WeightPart, WeightProduct, WeightProductMode
from fxpipe.ops.context import current_context
from fxpipe.ops.linear_layer import as_matrix
from fxpipe.ops.plugin import kernels_for
from fxpipe.ops.weight_grad import DeferredWeightGrad, accumulate, add_product


class DeferringProducts(WeightProductMode):
    """Surrounds one call of an opaque module in a stage. `weights` are the stage's own leaves."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__(weight for weight in weights if weight.requires_grad and weight.is_leaf)
        self.is_running = True  # so a backward pass is the module's own, and not the schedule's

    def __exit__(self, *error: Any) -> None:
        self.is_running = False
        super().__exit__(*error)

    def multiply(self, product: WeightProduct, call: Callable[[], Tensor]) -> Tensor:
        if not torch.is_grad_enabled():
            return call()
        x, matrix, part, bias, offsets, transposed = product
        kind = x.device.type
        if offsets is None and torch.is_autocast_enabled(kind) and matrix.dtype != torch.float64:
            dtype = torch.get_autocast_dtype(kind)
            x, matrix = x.to(dtype), matrix.to(dtype)
        if not transposed:
            return _Product.apply(x, matrix, bias, offsets, part, self, call)
        return _Product.apply(x, matrix, bias, offsets, part, self, lambda: call().mT).mT


def stack_call(func: Any, weights: Iterable[int], /, *args: Any, **kwargs: Any) -> Tensor:
    """For a traced call that takes matrices from a stack, or multiplies by them. `weights` are the
    positions of the arguments that are weights."""
    with DeferringProducts(args[position] for position in weights):
        return func(*args, **kwargs)


class _Product(torch.autograd.Function):
    """`x @ matrix + bias`, as `call` computes it."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        matrix: Tensor,
        bias: Tensor | None,
        offsets: Tensor | None,
        part: WeightPart,
        mode: DeferringProducts,
        call: Callable[[], Tensor],
    ) -> Tensor:
        ctx.save_for_backward(x, matrix, offsets)
        ctx.part, ctx.mode = part, mode
        if isinstance(part.key, Tensor) and not part.key.dim():
            ctx.part = part._replace(key=int(part.key))  # indexing has read it already
        return call().detach()  # autograd refuses writes to a view that was made in here

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        x, matrix, offsets = ctx.saved_tensors
        grad = grad.contiguous()
        grad_x = _multiply(grad, matrix.mT, offsets) if ctx.needs_input_grad[0] else None
        grad_matrix = None
        if ctx.mode.is_running or torch.is_grad_enabled():
            left, right = (x, grad) if matrix.dim() > 2 else (as_matrix(x), as_matrix(grad))
            grad_matrix = _multiply(left.mT, right, offsets)
        else:
            rule = partial(_add_gradient, ctx.part, offsets)
            current_context().submit(DeferredWeightGrad(ctx.part.weight, rule, x.detach(), grad))
        # Autograd sums a gradient down to the shape of the bias.
        return grad_x, grad_matrix, grad if ctx.needs_input_grad[2] else None, *[None] * 4


def _multiply(left: Tensor, right: Tensor, offsets: Tensor | None) -> Tensor:
    return left @ right if offsets is None else compat.grouped_mm(left, right, offs=offsets)


def _add_gradient(
    part: WeightPart, offsets: Tensor | None, weight: Tensor, x: Tensor, grad: Tensor
) -> None:
    """The `GradientRule` of a part of `weight`."""
    left, right = (grad, x) if part.transposed else (x, grad)
    if weight.dim() == 2:
        add_product(weight, as_matrix(left).t(), as_matrix(right))
    elif part.key is None:
        accumulate(weight, _multiply(left.mT, right, offsets))
    elif isinstance(part.key, Tensor):
        terms = _multiply(left.mT, right, offsets).to(weight.dtype)
        _total(weight).index_put_((part.key,), terms, accumulate=True)
    elif left.dtype == weight.dtype:
        _total(weight)[part.key].addmm_(as_matrix(left).t(), as_matrix(right))
    else:
        term = kernels_for(left.dtype, left.is_cpu).mm(as_matrix(left).t(), as_matrix(right))
        _total(weight)[part.key].add_(term)


def _total(weight: Tensor) -> Tensor:
    """The gradient so far, to which a part can be added in place."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad
