"""`F.embedding`, with a backward pass that adds only to the rows that were read."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxpipe.ops.context import current_context
from fxpipe.ops.embedding_grad import EmbeddingGradient


def embedding_lookup(
    ids: Tensor, weight: Tensor, padding_idx: int | None = None, **unused: Any
) -> Tensor:
    """Takes the arguments of `F.embedding`. No option but `padding_idx` may have an effect."""
    return _Embedding.apply(ids, weight, padding_idx)


def add_embedding_gradient(
    weight: Tensor, ids: Tensor, grad: Tensor, padding_idx: int | None
) -> None:
    """Adds one lookup's gradient to the current stage's sum for the table `weight`."""
    ids, grad = ids.flatten(), grad.reshape(-1, grad.shape[-1])
    if padding_idx is not None:
        grad = grad.masked_fill((ids == padding_idx % len(weight))[:, None], 0)
    context = current_context()
    if weight not in context.embeddings:
        context.embeddings[weight] = EmbeddingGradient(weight, context.microbatches)
    context.embeddings[weight].add(ids, grad)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.set_materialize_grads(False)
        ctx.leaf, ctx.padding_idx = weight, padding_idx
        return F.embedding(ids, weight).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:  # type: ignore[override]
        if grad is not None:
            add_embedding_gradient(ctx.leaf, ctx.saved_tensors[0], grad, ctx.padding_idx)
        return None, None, None
