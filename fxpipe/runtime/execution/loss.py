"""Checks, scales and back-propagates the loss of a `train_step`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def check_loss(loss: Any, has_loss_fn: bool) -> None:
    """Raises unless `loss`, a tensor or its traced metadata, is a scalar that needs a gradient."""
    if not hasattr(loss, "requires_grad"):
        raise ValueError(
            "loss_fn must return a tensor."
            if has_loss_fn
            else "The model's output is no scalar and has no `loss`, so train_step has nothing to "
            "minimise. Pass labels to the model, or loss_fn to auto_pipeline."
        )
    if any(dim != 1 for dim in loss.shape):
        raise ValueError("The loss has more than one element. Reduce it to a scalar in loss_fn.")
    if not loss.requires_grad:
        raise ValueError("The loss depends on nothing that requires gradients: unfreeze a weight.")


def scale_loss(loss: Tensor, factor: float | Tensor) -> Tensor:
    """`loss * factor`. A `GradScaler`'s factor is a tensor, which may be on another device."""
    if isinstance(factor, Tensor) and not factor.is_cpu:
        factor = factor.to(loss.device)
    return loss * factor


def back_propagate_loss(loss: Tensor, factor: float | Tensor) -> Tensor:
    """Runs the backward pass in this thread, and returns the unscaled loss."""
    with torch.autograd.set_multithreading_enabled(False):
        scale_loss(loss, factor).backward()
    return loss.detach()
