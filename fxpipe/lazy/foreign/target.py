"""`ForeignTarget`: the target of a call whose inside is unknown."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from fxpipe.ir.graph import CallSummary, TensorMeta
from fxpipe.lazy.graph import Call, Signature
from fxpipe.lazy.slicing.slicer import Slicer
from fxpipe.opaque.declared.declaration import placeholders


class ForeignTarget:
    """Takes a call's tensors as its arguments, and returns the tensors of its result."""

    is_module = False
    summary: CallSummary | None = None  # what its probes found, if it had any

    def __init__(
        self,
        callee: Any,
        inputs: Sequence[TensorMeta],
        outputs: Sequence[TensorMeta],
        random: bool = False,
    ) -> None:
        self.callee = callee
        self.name: str = getattr(callee, "__name__", type(callee).__name__)
        args = tuple(placeholders(inputs))
        self.signature = Signature(self, args, {}, tuple(inputs), tuple(outputs), random)
        self._whole = Slicer(self.signature)

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        return self.run(tensors, [meta.shape for meta in self.signature.outputs], {})

    def run(
        self,
        tensors: Sequence[Any],
        shapes: Sequence[tuple[int, ...] | None],
        changes: Mapping[str, Any],
    ) -> list[Tensor]:
        """Makes the call, with `changes` to its arguments. Its results must have these shapes."""
        raise NotImplementedError

    def result(self, tensors: Sequence[Tensor]) -> Any:
        """What the callee returns, given the tensors in it."""
        raise NotImplementedError

    def slicer(self, call: Call) -> Slicer:
        return self._whole


def laid_out_as(piece: Tensor, meta: TensorMeta) -> Tensor:
    """A piece without gaps, whose axes lie in memory as those of the whole tensor did.

    Code that ran on the whole tensor may rely on that, in a `view` or in a kernel.
    """
    if 0 in meta.stride:
        return piece
    order = sorted(range(piece.dim()), key=lambda axis: -meta.stride[axis])
    if (permuted := piece.permute(order)).is_contiguous():
        return piece
    return permuted.contiguous().permute([order.index(axis) for axis in range(piece.dim())])
