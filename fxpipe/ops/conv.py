"""Convolutions, whose backward pass hands over the weight gradient, as in `weighted`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxpipe.ops import cpu, winograd
from fxpipe.ops.weight_grad import DeferredWeightGrad, accumulate, add_product, submit
from fxpipe.ops.weighted import autocast

# The CPU's kernels lay the weight out anew at each call, and cannot add to a gradient. With small
# images that is much of their time, and a plain product of matrices is faster.
_MOST_UNFOLDED = 2**22  # elements
_MOST_PIXELS = 64


@dataclass(frozen=True)
class ConvOptions:
    """A convolution's options. Called, it is the `GradientRule` of the convolution's weight."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @classmethod
    def of(cls, axes: int, *options: Any) -> ConvOptions:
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

    def input_gradient(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        if self._tiles(grad, weight):
            grad, weight = cpu.widen(grad, weight)
            return winograd.input_gradient(grad, x, weight)
        is_pointwise = weight.shape[2:] == (1, 1) and not any(self.padding)
        skips = x.shape[2:] != grad.shape[2:]
        is_slow = skips or x.shape[2:].numel() <= _MOST_PIXELS
        if not (is_pointwise and is_slow and self._unfolds(x, weight)):
            return self._torchs(grad, x, weight, wanted=0)
        found = cpu.channels_first(cpu.product(cpu.channels_last(grad), weight.flatten(1)))
        if skips:
            read, found = found, torch.zeros_like(x)
            found[:, :, :: self.stride[0], :: self.stride[1]] = read
        return found

    def __call__(self, weight: Tensor, x: Tensor, grad: Tensor) -> None:
        if self._tiles(grad, weight):
            grad, x = cpu.widen(grad, x)
            accumulate(weight, winograd.weight_gradient(grad, x))
        elif self._unfolds(x, weight):
            rows, columns = self.padding
            windows = F.pad(x, (columns, columns, rows, rows)) if rows or columns else x
            for axis in (2, 3):
                windows = windows.unfold(axis, weight.shape[axis], self.stride[axis - 2])
            unfolded = windows.permute(1, 4, 5, 0, 2, 3).reshape(weight[0].numel(), -1)
            add_product(weight, grad.transpose(0, 1).flatten(1), unfolded.t())
        else:
            accumulate(weight, self._torchs(grad, x, weight.detach().to(x.dtype), wanted=1))

    def _torchs(self, grad: Tensor, x: Tensor, weight: Tensor, wanted: int) -> Tensor:
        arguments = *cpu.widen(grad, x, weight), None, *self.options()
        mask = [wanted == index for index in range(3)]
        return torch.ops.aten.convolution_backward(*arguments, mask)[wanted]

    def _is_plain(self, x: Tensor) -> bool:
        return x.is_cpu and self.groups == 1 and self.dilation == (1, 1) and cpu.enabled()

    def _unfolds(self, x: Tensor, weight: Tensor) -> bool:
        """Whether to treat it as a product with a matrix that has a column for each window."""
        small = 0 < x.numel() * weight[0, 0].numel() <= _MOST_UNFOLDED
        return small and self._is_plain(x) and weight.is_contiguous()

    def _tiles(self, grad: Tensor, weight: Tensor) -> bool:
        fits = self._is_plain(grad) and self.stride == (1, 1) and max(self.padding) <= 1
        fits = fits and (grad.dtype not in cpu.HALVES or cpu.widens(grad.dtype))
        return fits and winograd.pays(grad, weight)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, leaf: Tensor, weight: Tensor, bias: Any, window: ConvOptions
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.leaf, ctx.window = leaf, window
        return window.forward(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        (x, weight), needs = ctx.saved_tensors, ctx.needs_input_grad
        grad_x = ctx.window.input_gradient(grad, x, weight) if needs[0] else None
        if needs[1]:
            submit(DeferredWeightGrad(ctx.leaf, ctx.window, x.detach(), grad))
        # Asked for the bias's gradient, the CPU's kernel would compute the weight's as well.
        grad_bias = grad.sum((0, *range(2, grad.dim()))) if needs[3] else None
        return grad_x, None, None, grad_bias, None


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    x, cast, bias = autocast(x, weight, bias)
    return _Convolution.apply(x, weight, cast, bias, ConvOptions.of(weight.dim(), *options))
