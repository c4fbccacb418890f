"""The CPU plug-in: faster matrix products, from among torch's own kernels.

- Half-precision products crawl on a processor with no units for them, so there they are widened to
  float32, in which torch sums them anyway, and rounded once.
- On AMD processors MKL leaves half of the AVX-512 units idle, so there oneDNN multiplies float32.

The choice follows from the processor's features, the dtype and the sizes, so a run repeats bit for
bit. `FXPIPE_CPU_KERNELS=0` turns the plug-in off.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.ir.graph import map_leaves
from fxpipe.ops.matmul import HALF_DTYPES, TORCH_KERNELS, MatmulKernels

_BLOCK = 2**21  # elements of a matrix that are widened at a time, and then stay in the cache
_FEW_ROWS = 4  # below this, widening a weight takes longer than applying it
_MOST_TERMS = 768  # in a sum that oneDNN adds; its error is then about twice that of the BLAS
_LEAST_FOR_ONEDNN = 2**20  # multiplications; with fewer, setting it up takes longer than it saves

# With any of these features a processor multiplies the dtype natively.
_NATIVE = {
    torch.bfloat16: {"avx512_bf16", "amx_bf16", "bf16", "sve_bf16"},
    torch.float16: {"avx512_fp16", "amx_fp16", "fp16_arith"},
}
_AMD_WITH_AVX512 = {"sse4a", "avx512_f"}  # only AMD has SSE4a


@cache
def processor_features() -> frozenset[str]:
    """The processor's instruction sets, as torch names them. Empty if torch cannot tell."""
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    return frozenset(name for name, present in capabilities.items() if present is True)


def choose_kernels(dtype: torch.dtype) -> MatmulKernels:
    """The kernels for products of `dtype` on this processor."""
    return _choose_kernels(dtype, processor_features())


@cache
def _choose_kernels(dtype: torch.dtype, features: frozenset[str]) -> MatmulKernels:
    has_libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    prefers_onednn = has_libraries and _AMD_WITH_AVX512.issubset(features)
    if dtype == torch.float32 and prefers_onednn:
        return OneDnnKernels()
    if dtype in HALF_DTYPES and features and _NATIVE[dtype].isdisjoint(features):
        return WideningKernels(_onednn_mm if prefers_onednn else torch.mm)
    return TORCH_KERNELS


def widened(
    dtype: torch.dtype, func: Callable[..., Tensor], /, *args: Any, **kwargs: Any
) -> Tensor:
    """Runs `func(*args, **kwargs)` in float32, and rounds its result to `dtype`."""
    autocasts = torch.is_autocast_enabled("cpu")

    def widen(leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and leaf.dtype in (*HALF_DTYPES, torch.float32)):
            return leaf
        # Autocast's rounding matters: it turns a mask of float32's lowest into -inf.
        return (leaf.to(dtype) if autocasts else leaf).float()

    args, kwargs = map_leaves(widen, (args, kwargs))
    with torch.autocast("cpu", enabled=False):
        return func(*args, **kwargs).to(dtype)


def compiled_linear(dtype: torch.dtype, func: Any, /, *args: Any) -> Tensor:
    """`F.linear` or `torch.addmm` with a frozen weight, as an operator that the compiler keeps."""
    if func is torch.addmm:
        bias, x, matrix = args
    else:
        x, matrix = args[0], args[1].t()
        bias = args[2] if len(args) > 2 else None
    result = _product_operator(x.to(dtype), matrix.to(dtype))
    return result if bias is None else result + bias.to(dtype)


@torch.library.custom_op("fxpipe::product", mutates_args=())
def _product_operator(x: Tensor, matrix: Tensor) -> Tensor:
    return choose_kernels(x.dtype).matmul(x, matrix).contiguous()


_product_operator.register_fake(lambda x, matrix: x.new_empty(*x.shape[:-1], matrix.shape[1]))
_product_operator.register_autograd(
    lambda ctx, grad: (_product_operator(grad, ctx.saved_tensors[0].t()), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


class _CpuKernels(MatmulKernels):
    """Builds the layers' products on a subclass's `mm`, whose result is in float32."""

    wrap_compiled_linear = staticmethod(compiled_linear)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self.matmul(x, weight.t(), bias)

    def addmm(self, bias: Tensor, x: Tensor, matrix: Tensor) -> Tensor:
        return self.matmul(x, matrix, bias)

    def matmul(self, x: Tensor, matrix: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ matrix + bias`, rounded once."""
        if bias is not None and bias.shape != matrix.shape[1:]:
            return self.matmul(x, matrix).add_(bias)
        if x.numel() < _FEW_ROWS * x.shape[-1] and matrix.stride(0) == 1:
            return x @ matrix if bias is None else (x @ matrix).add_(bias)
        rows, width = x.reshape(-1, x.shape[-1]).float(), matrix.shape[1]
        with torch.autocast("cpu", enabled=False):
            if x.dtype == torch.float32:
                result = self.mm(rows, matrix)
                result = result if bias is None else result.add_(bias)
            else:
                result = x.new_empty(len(rows), width)
                step = max(_BLOCK // len(matrix), 256)
                for start in range(0, width, step):
                    columns = slice(start, start + step)
                    part = self.mm(rows, matrix[:, columns])
                    result[:, columns] = part if bias is None else part.add_(bias[columns])
        return result.view(*x.shape[:-1], width)


class OneDnnKernels(_CpuKernels):
    """Multiplies float32 through oneDNN."""

    def mm(self, left: Tensor, right: Tensor) -> Tensor:
        # oneDNN adds a sum's terms one by one, where the default BLAS adds them in blocks. A sum
        # over a slice of the vocabulary would be forty times less exact, so long ones are divided.
        count = max(math.ceil(len(right) / _MOST_TERMS), 1)
        parts = map(_onednn_mm, left.tensor_split(count, 1), right.tensor_split(count))
        return reduce(Tensor.add_, parts)


class WideningKernels(_CpuKernels):
    """Multiplies half precision in float32. Rounding the result hides the order of additions."""

    wrap_call = staticmethod(widened)

    def __init__(self, float32_mm: Callable[[Tensor, Tensor], Tensor]) -> None:
        self._float32_mm = float32_mm

    def mm(self, left: Tensor, right: Tensor) -> Tensor:
        return self._float32_mm(left.float(), right.float())

    def widen(self, *tensors: Tensor | None) -> tuple[Any, ...]:
        return tuple(None if tensor is None else tensor.float() for tensor in tensors)


def _onednn_mm(left: Tensor, right: Tensor) -> Tensor:
    if left.numel() * right.shape[1] < _LEAST_FOR_ONEDNN:
        return left @ right
    return compat.onednn_linear(left, right.t())
