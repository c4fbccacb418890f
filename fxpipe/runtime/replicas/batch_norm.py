"""Synchronised batch normalisation: the replicas exchange only each channel's statistics."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class SyncBatchNorm(TorchFunctionMode):
    """Replaces `F.batch_norm`. `gather` stacks every replica's tensor, and has a gradient."""

    def __init__(self, gather: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._gather = gather

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is F.batch_norm else func)(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """`F.batch_norm` in training mode, as if on the rows of all replicas."""
        # The two parts of the input's gradient nearly cancel, so they are added before rounding.
        x = input.to(torch.promote_types(input.dtype, torch.float32))
        count, mean, var = self._statistics(x)
        with torch.no_grad():
            for running, found in ((running_mean, mean), (running_var, var * count / (count - 1))):
                if running is not None:
                    running.lerp_(found.to(running.dtype), momentum)
        # Torch's kernel has no gradient for given statistics, so theirs goes through the affine
        # terms. These keep their values: `stretch` is exactly 1, and `drift` exactly 0.
        scale = torch.rsqrt(var + eps)
        stretch, drift = scale / scale.detach(), (mean - mean.detach()) * scale
        gain = stretch if weight is None else stretch * weight
        shift = -drift if weight is None else -drift * weight
        shift = shift if bias is None else shift + bias
        y = F.batch_norm(x, mean.detach(), var.detach(), gain, shift, False, 0.0, eps)
        return y.to(input.dtype)

    def _statistics(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each channel, the count, mean and biased variance over all replicas."""
        var, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
        count = torch.full_like(mean, x.numel() // x.shape[1])
        counts, means, variances = self._gather(torch.stack([count, mean, var])).unbind(1)
        count = counts.detach().sum(0)
        shares = counts.detach() / count
        mean = (shares * means).sum(0)
        return count, mean, (shares * (variances + (means - mean).square())).sum(0)
