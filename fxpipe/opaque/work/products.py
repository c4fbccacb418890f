"""Recognises the products of data with a weight, or with experts taken from a stack of weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxpipe._torch import compat
from fxpipe._torch.remote_parameters import is_plain

# On a tensor that was taken from a weight: its `WeightPart`, and its version at that time.
_PART = "fxpipe_weight_part"
MATMULS = {
    *(torch.matmul, torch.mm, torch.bmm),
    *(Tensor.matmul, Tensor.__matmul__, Tensor.mm, Tensor.bmm),
}
_TRANSPOSES_MATRICES = Tensor.mT.__get__  # type: ignore[attr-defined]
_REVERSES = {torch.t, Tensor.t, Tensor.T.__get__}  # type: ignore[attr-defined]
TRANSPOSES = {torch.transpose, Tensor.transpose, _TRANSPOSES_MATRICES, *_REVERSES}


class WeightPart(NamedTuple):
    """`weight[key]`, perhaps with its last two axes swapped. A key of None takes it all."""

    weight: Tensor
    key: int | Tensor | None = None
    transposed: bool = False

    def swapped(self) -> WeightPart:
        return self._replace(transposed=not self.transposed)


class WeightProduct(NamedTuple):
    """A call that computes `x @ matrix + bias`, where `matrix` has the values of `part`."""

    x: Tensor
    matrix: Tensor
    part: WeightPart
    bias: Tensor | None = None
    offsets: Tensor | None = None  # of a grouped product: where each matrix's rows of `x` end
    transposed: bool = False  # the call returns the transpose, as the weight was on its left

    @property
    def flops(self) -> int:
        return 2 * self.x.numel() * self.matrix.shape[-1]


class WeightProductMode(TorchFunctionMode):
    """Hands each product with one of `weights` to `multiply`.

    It leaves alone those in a checkpoint that the code opens, which would run again without it.
    """

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._weights = {
            id(weight): weight
            for weight in weights
            if is_plain(weight) and weight.layout == torch.strided and weight.is_floating_point()
        }
        self._hooks: Any = None

    def __enter__(self) -> Any:
        self._hooks = compat.saved_tensor_hooks()
        return super().__enter__()

    def multiply(self, product: WeightProduct, call: Callable[[], Tensor]) -> Tensor:
        """The product's result. `call` computes it as the code has asked."""
        return call()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if (product := self._as_product(func, args, kwargs)) and self._may_replace(product):
            return self.multiply(product, lambda: func(*args, **kwargs))
        result = func(*args, **kwargs)
        if (part := self._taken_part(func, args, result)) and not result.is_inference():
            setattr(result, _PART, (part, compat.version(result)))
        return result

    def _part(self, tensor: Any) -> WeightPart | None:
        if id(tensor) in self._weights:
            return WeightPart(tensor)
        if found := getattr(tensor, _PART, None):
            part, version = found
            is_intact = compat.version(tensor) == version
            return part if is_intact and tensor.requires_grad == part.weight.requires_grad else None
        return None

    def _taken_part(self, func: Any, args: Any, result: Any) -> WeightPart | None:
        """What a call has returned, if it indexes a stack or transposes a part."""
        if func is Tensor.__getitem__ and id(args[0]) in self._weights and args[0].dim() == 3:
            weight, index = args
            if type(index) is int:
                return WeightPart(weight, index)
            if isinstance(index, Tensor) and index.dtype == torch.int64 and index.dim() < 2:
                return WeightPart(weight, index.clone())  # the code may go on to write to it
        elif func in TRANSPOSES and args and (part := self._part(args[0])) and result.dim() > 1:
            axes = {axis % result.dim() for axis in args[1:] if isinstance(axis, int)}
            is_last_two = axes == {result.dim() - 2, result.dim() - 1}
            if (
                is_last_two
                or func == _TRANSPOSES_MATRICES
                or (func in _REVERSES and result.dim() == 2)
            ):
                return part.swapped()
        return None

    def _as_product(self, func: Any, args: Any, kwargs: dict[str, Any]) -> WeightProduct | None:
        if func is F.linear and len(args) > 1 and (part := self._part(args[1])):
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            if args[1].dim() == 2:
                return WeightProduct(args[0], args[1].t(), part.swapped(), bias)
        elif func is torch.addmm and len(args) == 3 and not kwargs:
            if part := self._part(args[2]):
                return WeightProduct(args[1], args[2], part, args[0])
        elif func in MATMULS and len(args) == 2 and not kwargs:
            left, right = args
            if (part := self._part(right)) and _are_aligned(left, right):
                return WeightProduct(left, right, part)
            if (part := self._part(left)) and _are_aligned(right, left):
                return WeightProduct(right.mT, left.mT, part.swapped(), transposed=True)
        elif func is compat.grouped_mm and len(args) == 2 and (part := self._part(args[1])):
            given = {name for name, item in kwargs.items() if item is not None}
            if given == {"offs"} and (args[0].dim(), args[1].dim()) == (2, 3):
                return WeightProduct(args[0], args[1], part, offsets=kwargs["offs"])
        return None

    def _may_replace(self, product: WeightProduct) -> bool:
        x = product.x
        return (
            type(x) is Tensor
            and x.layout == torch.strided
            and x.dim() > 1
            and x.device == product.matrix.device
            and compat.saved_tensor_hooks() == self._hooks
            and not (compat.inside_functorch() or compat.inside_forward_ad())
        )


def _are_aligned(data: Any, weight: Tensor) -> bool:
    """Whether one matrix serves all the data, or each of a batch of matrices has its own."""
    if not isinstance(data, Tensor) or data.dim() < 2:
        return False
    return weight.dim() == 2 or (weight.dim() == data.dim() == 3 and len(weight) == len(data))
