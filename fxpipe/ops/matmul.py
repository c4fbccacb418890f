"""The matrix products behind the layers: torch's own, unless a plug-in overrides them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

HALF_DTYPES = (torch.bfloat16, torch.float16)

# Called as `wrapper(dtype, func, *args, **kwargs)`, it gives `func`'s result, which is of `dtype`.
CallWrapper = Callable[..., Tensor]


class MatmulKernels:
    """Torch's default kernels. A plug-in derives from this class; see `plugin.py`."""

    # Runs any call that multiplies matrices on these kernels, under ordinary autograd.
    wrap_call: CallWrapper | None = None
    # The same for a linear layer with a frozen weight, in a form that `torch.compile` can trace.
    wrap_compiled_linear: CallWrapper | None = None

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def addmm(self, bias: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
        return torch.addmm(bias, x, matrix)

    def matmul(self, x: Tensor, matrix: Tensor) -> Tensor:
        return x @ matrix

    def mm(self, left: Tensor, right: Tensor) -> Tensor:
        """The product of two matrices. A plug-in may give it in a wider dtype than theirs."""
        return torch.mm(left, right)

    def widen(self, *tensors: Tensor | None) -> tuple[Any, ...]:
        """A convolution's operands, in the dtype in which to compute."""
        return tensors


TORCH_KERNELS = MatmulKernels()
