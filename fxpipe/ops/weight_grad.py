"""Weight gradients, which the layers leave to the schedule.

The previous stage waits only for the input gradient. The weight gradient can fill idle time later,
as one product for several micro-batches, added straight into the sum.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from fxpipe.ops import cpu
from fxpipe.ops.context import current_context


class GradientRule(Protocol):
    """Adds to a weight's gradient, given a layer's input and its output's gradient."""

    def __call__(self, weight: Tensor, x: Tensor, grad: Tensor) -> None: ...


@dataclass
class DeferredWeightGrad:
    """One micro-batch's part of one weight's gradient, not yet computed."""

    weight: Tensor
    gradient: GradientRule
    x: Tensor
    grad: Tensor


def submit(share: DeferredWeightGrad) -> None:
    if (deferred_grads := current_context().deferred_grads) is None:
        share.gradient(share.weight, share.x, share.grad)
    else:
        deferred_grads.append(share)


def compute_weight_grads(shares: Sequence[DeferredWeightGrad]) -> None:
    groups: dict[Any, list[DeferredWeightGrad]] = {}
    for share in shares:
        groups.setdefault((id(share.weight), share.gradient, share.x.shape[1:]), []).append(share)
    for first, *others in groups.values():
        # Joining copies the activations, and saves a pass over the weight's gradient for each.
        if others and first.x.numel() + first.grad.numel() < first.weight.numel():
            joined = (torch.cat([getattr(s, k) for s in (first, *others)]) for k in ("x", "grad"))
            first.gradient(first.weight, *joined)
        else:
            for share in (first, *others):
                share.gradient(share.weight, share.x, share.grad)


def accumulate(weight: Tensor, grad: Tensor) -> None:
    if weight.grad is not None:
        weight.grad.add_(grad)
    elif (grad.dtype, grad.stride()) == (weight.dtype, weight.stride()):
        weight.grad = grad
    else:
        weight.grad = cpu.empty_like(weight).copy_(grad)


def reserve_grad_buffer(weight: Tensor, room: Tensor | None) -> None:
    """Offers uninitialised memory for a weight's gradient."""
    weight.room = room  # type: ignore[attr-defined]


def add_product(weight: Tensor, left: Tensor, right: Tensor) -> None:
    """Axes of the weight after its first count as one."""
    total, route = weight.grad, cpu.route(left)
    direct, multiply = route is None and left.dtype == weight.dtype, route or torch.mm
    room = getattr(weight, "room", None) if total is None else None
    if total is None and direct and weight.is_contiguous():
        weight.grad = cpu.empty_like(weight) if room is None else room
        torch.mm(left, right, out=weight.grad.flatten(1))
    elif room is not None:
        weight.grad = room.copy_(multiply(left, right))
    elif total is not None and direct and not total.is_sparse and total.is_contiguous():
        total.flatten(1).addmm_(left, right)
    else:
        accumulate(weight, multiply(left, right).view(weight.shape))
