"""Convolutions, whose backward pass hands over the weight gradient, as in `weighted`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxpipe.layers import cpu
from fxpipe.layers.gradients import Share, accumulate, add_product, submit
from fxpipe.layers.turn import current
from fxpipe.layers.weighted import autocast

# The CPU's kernels lay the weight out anew at each call, and cannot add to a gradient. With small
# images that is much of their time, and a plain product of matrices is faster.
_MOST_UNFOLDED = 2**22  # elements
_MOST_PIXELS = 64


@dataclass(frozen=True)
class Window:
    """A convolution's options. Called, it is the `Gradient` of the convolution's weight."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @classmethod
    def of(cls, axes: int, *options: Any) -> Window:
        """`axes`: of the weight."""
        listed = ([*each] if isinstance(each, Sequence) else [each] for each in options[:3])
        # One number stands for every axis.
        stride, padding, dilation = (tuple(some * ((axes - 2) // len(some))) for some in listed)
        return cls(stride, padding, dilation, options[3])

    def options(self) -> tuple[Any, ...]:
        return self.stride, self.padding, self.dilation, False, (0,) * len(self.stride), self.groups

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        wide = cpu.widen(x, weight, bias)
        if wide[0] is x:
            return torch.convolution(x, weight, bias, *self.options())
        with torch.autocast("cpu", enabled=False):
            return torch.convolution(*wide, *self.options()).to(x.dtype)

    def backward(self, grad: Tensor, x: Tensor, weight: Tensor, wanted: list[bool]) -> Any:
        """The gradients of the input, the weight and the bias, or None for those not wanted."""
        found = [None] * 3
        is_pointwise = weight.shape[2:] == self.stride == (1, 1) and not any(self.padding)
        if (
            wanted[0]
            and is_pointwise
            and self.unfolds(x, weight)
            and x[0, 0].numel() <= _MOST_PIXELS
        ):
            pixels = cpu.product(grad.movedim(1, -1).contiguous(), weight.flatten(1))
            found[0], wanted = pixels.movedim(-1, 1).contiguous(), [False, *wanted[1:]]  # type: ignore[call-overload]
        if any(wanted):
            backward = torch.ops.aten.convolution_backward
            rest = backward(*cpu.widen(grad, x, weight), [len(weight)], *self.options(), wanted)
            found = [
                new if want else old for old, new, want in zip(found, rest, wanted, strict=True)
            ]
        return found

    def unfolds(self, x: Tensor, weight: Tensor) -> bool:
        """Whether to treat it as a product with a matrix that has a column for each window."""
        plain = x.is_cpu and self.groups == 1 and self.dilation == (1, 1) and weight.is_contiguous()
        return plain and cpu.enabled() and 0 < x.numel() * weight[0, 0].numel() <= _MOST_UNFOLDED

    def __call__(self, weight: Tensor, x: Tensor, grad: Tensor) -> None:
        if not self.unfolds(x, weight):
            like = weight.detach().to(x.dtype)
            accumulate(weight, self.backward(grad, x, like, [False, True, False])[1])
            return
        rows, columns = self.padding
        windows = F.pad(x, (columns, columns, rows, rows)) if rows or columns else x
        for axis in (2, 3):
            windows = windows.unfold(axis, weight.shape[axis], self.stride[axis - 2])
        unfolded = windows.permute(1, 4, 5, 0, 2, 3).reshape(weight[0].numel(), -1)
        add_product(weight, grad.transpose(0, 1).flatten(1), unfolded.t())


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, leaf: Tensor, weight: Tensor, bias: Any, window: Window
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.leaf, ctx.window = leaf, window
        return window.forward(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        apart = needs[1] and (current().postponed is not None or ctx.window.unfolds(x, weight))
        wanted = [needs[0], needs[1] and not apart, needs[3]]
        grad_x, grad_weight, grad_bias = ctx.window.backward(grad, x, weight, wanted)
        if apart:
            submit(Share(ctx.leaf, ctx.window, x.detach(), grad))
        return grad_x, grad_weight, None, grad_bias, None


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    x, cast, bias = autocast(x, weight, bias)
    return _Convolution.apply(x, weight, cast, bias, Window.of(weight.dim(), *options))
