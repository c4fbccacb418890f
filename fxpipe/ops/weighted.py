"""Linear and embedding layers, whose backward pass hands over the weight gradient.

Each takes the arguments of the torch function that it replaces. Its autograd function also gets the
weight twice: as the `leaf` that owns the gradient, and as the tensor to compute with.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxpipe.ops import cpu
from fxpipe.ops.context import current_context
from fxpipe.ops.embedding_grad import EmbeddingGradient
from fxpipe.ops.weight_grad import DeferredWeightGrad, add_product, submit


def autocast(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Any]:
    """The casts that autocast would make; the weight's is made once per step."""
    kind = x.device.type
    if not torch.is_autocast_enabled(kind) or weight.dtype == torch.float64:
        return x, weight.detach(), bias
    dtype, casts = torch.get_autocast_dtype(kind), current_context().casts
    if (cast := casts.get((weight, dtype))) is None:
        cast = casts[weight, dtype] = weight.detach().to(dtype)
    return x.to(dtype), cast, bias if bias is None else bias.to(dtype)


def linear_gradient(weight: Tensor, x: Tensor, grad: Tensor) -> None:
    add_product(weight, grad.t(), x)


def addmm_gradient(weight: Tensor, x: Tensor, grad: Tensor) -> None:
    add_product(weight, x.t(), grad)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, leaf: Tensor, weight: Tensor, bias: Any, plain: bool
    ) -> Tensor:
        # It keeps just what torch would, since the model may overwrite the rest. That includes
        # an `x` which has to be copied to become a matrix.
        needs = ctx.needs_input_grad
        ctx.save_for_backward(as_matrix(x) if needs[1] else None, weight if needs[0] else None)
        ctx.leaf, ctx.plain = leaf, plain
        if cpu.route(x):
            result = cpu.product(x, weight.t() if plain else weight, bias)
        else:
            result = F.linear(x, weight, bias) if plain else torch.addmm(bias, x, weight)
        return result.detach()  # autograd refuses writes to a view that was made in here

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.contiguous()
        grad_x = cpu.product(grad, weight if ctx.plain else weight.t()) if needs[0] else None
        if x is not None:
            gradient = linear_gradient if ctx.plain else addmm_gradient
            submit(DeferredWeightGrad(ctx.leaf, gradient, x.detach(), as_matrix(grad)))
        # Autograd sums a gradient down to the shape of the bias.
        return grad_x, None, None, grad if needs[3] else None, None


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _is_worth_it(weight: Tensor) -> bool:
    """With nothing to postpone, the saving is one pass over the weight, at a cost in Python."""
    return current_context().defers_weight_grads or weight.numel() >= (
        2**14 if weight.is_cpu else 2**24
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if not _is_worth_it(weight):
        return F.linear(x, weight, bias)
    x, cast, bias = autocast(x, weight, bias)
    return _Linear.apply(x, weight, cast, bias, True)


def addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    if not _is_worth_it(weight):
        return torch.addmm(bias, x, weight)
    x, cast, bias = autocast(x, weight, bias)
    return _Linear.apply(x, weight, cast, bias, False)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.leaf, ctx.padding = weight, padding
        return F.embedding(ids, weight).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        embedding_gradient(ctx.leaf, ctx.saved_tensors[0], grad, ctx.padding)
        return None, None, None


def embedding_gradient(weight: Tensor, ids: Tensor, grad: Tensor, padding: int | None) -> None:
    ids, grad = ids.flatten(), as_matrix(grad)
    if padding is not None:
        grad = grad.masked_fill((ids == padding % len(weight))[:, None], 0)
    turn = current_context()
    if weight not in turn.embeddings:
        turn.embeddings[weight] = EmbeddingGradient(weight, turn.microbatches)
    turn.embeddings[weight].add(ids, grad)


def embedding(ids: Tensor, weight: Tensor, padding_idx: int | None = None, **_: Any) -> Tensor:
    return _Embedding.apply(ids, weight, padding_idx)
