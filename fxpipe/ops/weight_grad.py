"""Deferred weight gradients: the W pass of a zero-bubble schedule.

The previous stage waits only for a layer's input gradient. The weight gradient can fill idle time
later, as one product for several micro-batches, added straight into `weight.grad`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fxpipe.ops.matmul import TORCH_KERNELS
from fxpipe.ops.plugin import kernels_for

# Adds to a weight's gradient, given the weight, the layer's input and its output's gradient.
GradientRule = Callable[[Tensor, Tensor, Tensor], None]

_GRAD_BUFFER = "fxpipe_grad_buffer"  # the attribute of a weight that `reserve_grad_buffer` sets


@dataclass
class DeferredWeightGrad:
    """One micro-batch's part of one weight's gradient, not yet computed."""

    weight: Tensor
    rule: GradientRule
    x: Tensor
    grad: Tensor

    def compute(self) -> None:
        self.rule(self.weight, self.x, self.grad)


def compute_weight_grads(deferred: Sequence[DeferredWeightGrad]) -> None:
    """Adds each to its weight's `.grad`, joining one layer's micro-batches where that pays."""
    layers: dict[Hashable, list[DeferredWeightGrad]] = {}
    for part in deferred:
        layers.setdefault((id(part.weight), part.rule, part.x.shape[1:]), []).append(part)
    for parts in layers.values():
        first = parts[0]
        # Joining copies the activations, and saves a pass over the weight's gradient for each.
        if len(parts) > 1 and first.x.numel() + first.grad.numel() < first.weight.numel():
            x = torch.cat([part.x for part in parts])
            grad = torch.cat([part.grad for part in parts])
            first.rule(first.weight, x, grad)
        else:
            for part in parts:
                part.compute()


def reserve_grad_buffer(weight: Tensor, buffer: Tensor | None) -> None:
    """Offers uninitialised memory in which `add_product` may start a weight's gradient."""
    setattr(weight, _GRAD_BUFFER, buffer)


def accumulate(weight: Tensor, grad: Tensor) -> None:
    """Adds `grad` to `weight.grad`, which may become `grad` itself."""
    if weight.grad is not None:
        weight.grad.add_(grad)
    elif (grad.dtype, grad.stride()) == (weight.dtype, weight.stride()):
        weight.grad = grad
    else:
        weight.grad = torch.empty_like(weight).copy_(grad)


def add_product(weight: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to a matrix's `.grad`, with no temporary where the kernel allows."""
    total = weight.grad
    kernels = kernels_for(left.dtype, left.is_cpu)
    writes_in_place = kernels is TORCH_KERNELS and left.dtype == weight.dtype
    buffer = getattr(weight, _GRAD_BUFFER, None) if total is None else None
    if total is None and writes_in_place and weight.is_contiguous():
        weight.grad = torch.empty_like(weight) if buffer is None else buffer
        torch.mm(left, right, out=weight.grad)
    elif buffer is not None:
        weight.grad = buffer.copy_(kernels.mm(left, right))
    elif total is not None and writes_in_place and not total.is_sparse and total.is_contiguous():
        total.addmm_(left, right)
    else:
        accumulate(weight, kernels.mm(left, right))
