"""Convolutions, with a backward pass that defers the weight gradient, as in `linear_layer.py`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxpipe.ops.context import current_context
from fxpipe.ops.plugin import kernels_for
from fxpipe.ops.weight_grad import DeferredWeightGrad, accumulate

_INPUT_ONLY, _WEIGHT_ONLY = (True, False, False), (False, True, False)


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """Takes the positional arguments of `torch.conv1d`, `conv2d` or `conv3d`."""
    x, cast, bias = current_context().autocast(x, weight, bias)
    return _Convolution.apply(x, weight, cast, bias, ConvOptions.of(weight.dim(), *options))


@dataclass(frozen=True)
class ConvOptions:
    """A convolution's options. Called, it is the `GradientRule` of the convolution's weight."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    @classmethod
    def of(
        cls, weight_axes: int, stride: Any, padding: Any, dilation: Any, groups: int
    ) -> ConvOptions:
        """From options as torch takes them, where one number may stand for every spatial axis."""

        def per_axis(option: int | Sequence[int]) -> tuple[int, ...]:
            numbers = tuple(option) if isinstance(option, Sequence) else (option,)
            return numbers * ((weight_axes - 2) // len(numbers))

        return cls(per_axis(stride), per_axis(padding), per_axis(dilation), groups)

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        operands = kernels_for(x.dtype, x.is_cpu).widen(x, weight, bias)
        if operands[0] is x:
            return torch.convolution(x, weight, bias, *self._arguments())
        with torch.autocast(x.device.type, enabled=False):
            return torch.convolution(*operands, *self._arguments()).to(x.dtype)

    def input_gradient(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        return self._backward(grad, x, weight, _INPUT_ONLY)[0]

    def __call__(self, weight: Tensor, x: Tensor, grad: Tensor) -> None:
        accumulate(weight, self._backward(grad, x, weight.detach().to(x.dtype), _WEIGHT_ONLY)[1])

    def _backward(self, grad: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[bool]) -> Any:
        operands = kernels_for(grad.dtype, grad.is_cpu).widen(grad, x, weight)
        return torch.ops.aten.convolution_backward(*operands, None, *self._arguments(), wanted)

    def _arguments(self) -> tuple[Any, ...]:
        """The options as `torch.convolution` takes them."""
        transposed, output_padding = False, (0,) * len(self.stride)
        return self.stride, self.padding, self.dilation, transposed, output_padding, self.groups


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, leaf: Tensor, weight: Tensor, bias: Any, options: ConvOptions
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        ctx.leaf, ctx.options = leaf, options
        return options.forward(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:  # type: ignore[override]
        if grad is None:
            return (None,) * 5
        x, weight = ctx.saved_tensors
        needs = ctx.needs_input_grad
        grad_x = ctx.options.input_gradient(grad, x, weight) if needs[0] else None
        if needs[1]:
            current_context().submit(DeferredWeightGrad(ctx.leaf, ctx.options, x.detach(), grad))
        # Asked for the bias's gradient, the CPU's kernel would compute the weight's as well.
        grad_bias = grad.sum((0, *range(2, grad.dim()))) if needs[3] else None
        return grad_x, None, None, grad_bias, None
