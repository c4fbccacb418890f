"""Dynamic loss scaling, where an overflow on any rank skips the step on all of them."""

from __future__ import annotations

from numbers import Real
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.comm.world import World
from fxpipe.runtime.params.dtensors import local_tensor


class GradScaler(compat.ExtensibleGradScaler):
    """`torch.amp.GradScaler`, for any layout. Its default device is the accelerator or the CPU."""

    spans_ranks = True  # lets it read the `.grad` of a `LocalParameter`

    def __init__(self, device: str | torch.device | None = None, *args: Any, **kwargs: Any) -> None:
        device = device or torch.accelerator.current_accelerator(check_available=True) or "cpu"
        super().__init__(torch.device(device).type, *args, **kwargs)

    def scale(self, outputs: Any) -> Any:
        """Scales tensors, or a number as in `train_step(loss_scale=scaler.scale(1 / steps))`."""
        if isinstance(outputs, Real):
            return float(outputs) * float(current_scale(self))
        return super().scale(outputs)

    def unscale_grads(
        self, optimizer: Any, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        """Unscales this rank's gradients, and reports an overflow on any rank.

        Every check for an overflow goes through here, that of a fused optimizer too.
        """
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        ours: Any = SimpleNamespace(
            param_groups=[{"params": list(map(_with_local_grad, parameters))}]
        )
        found = super().unscale_grads(ours, inv_scale, found_inf, allow_fp16)
        world = World.current()
        if world is None and not found_inf.is_cpu:  # `update` would not wait for a copy to the CPU
            return found
        flags = [any(map(bool, found.values()))]
        if world:
            with world.collective_section():
                flags = world.all_gather_object("looks for an overflow", flags[0])
        return {found_inf.device: found_inf.fill_(any(flags))}


def current_scale(scaler: torch.amp.GradScaler) -> Tensor | float:
    """The scale, left on its device. Asking this way tells the scaler that a step has begun."""
    if not scaler.is_enabled():
        return 1.0
    return scaler.scale(torch.ones((), device=compat.scaler_device(scaler)))


def _with_local_grad(parameter: Tensor) -> Tensor:
    """A tensor whose `.grad` is this rank's part of the parameter's gradient.

    One call of torch's kernel cannot take both DTensors and plain tensors.
    """
    if parameter.grad is None or not compat.is_dtensor(parameter.grad):
        return parameter
    grad = local_tensor(parameter.grad.detach())
    holder = grad.detach()
    holder.grad = grad
    return holder
