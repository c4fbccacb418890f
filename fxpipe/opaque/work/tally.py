"""Adds up the arithmetic, the memory traffic and the kernel launches of a run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.ir.flops import LOOKUPS, flops, is_kernel
from fxpipe.ir.graph import AtenCall, Work, leaves_of
from fxpipe.opaque.work.products import WeightProduct, WeightProductMode


class WorkTally(WeightProductMode):
    """Counts into `work`. As a mode it sees the layers; a dispatch mode must call `count` too.

    What is computed from `weights` alone does not grow with the data, and is left out.
    """

    def __init__(self, weights: Collection[Tensor]) -> None:
        super().__init__(weights)
        self.work = Work()
        self._fixed = {compat.storage_of(w) for w in weights if w.layout == torch.strided}
        self._chosen: Counter[int] = Counter()  # how many experts the data chose, by stack

    def count(self, op: compat.OpOverload, arguments: dict[str, Any], result: Any) -> None:
        """Adds one operator's call. `arguments` are by name."""
        inputs, outputs = (_dense_tensors(item) for item in (arguments, result))
        call = AtenCall(op, arguments, inputs, outputs)
        if not outputs or not is_kernel(call):
            return
        self.work.launches += 1
        data = [tensor for tensor in inputs if compat.storage_of(tensor) not in self._fixed]
        if inputs and not data:
            self._fixed.update(map(compat.storage_of, outputs))
            return
        if call.name in LOOKUPS:
            moved = 2 * _nbytes(outputs)
        elif call.name.startswith("index_"):  # it touches as much of a tensor as it is given
            moved = 3 * _nbytes(data[-1:] if op.overloadpacket.__name__[-1] == "_" else outputs)
        else:
            moved = _nbytes((*data, *outputs))
        is_dense = len(inputs) == len(leaves_of(arguments, Tensor))
        if is_dense and (count := flops(call, {})):
            self.work.flops += count
            self.work.product_bytes += moved
        else:
            self.work.other_bytes += moved

    def multiply(self, product: WeightProduct, call: Callable[[], Tensor]) -> Tensor:
        result, work = call(), self.work
        weight, index, _ = product.part
        work.layers += 1
        work.layer_flops += product.flops
        if product.matrix.requires_grad and torch.is_grad_enabled():
            work.deferred_flops += product.flops
            work.deferred_bytes += (product.x.numel() + result.numel()) * result.itemsize
        if isinstance(index, Tensor) and not index.dim():
            self._chosen[id(weight)] += 1
            work.repeats = max(weight.shape[0] / self._chosen[id(weight)], 1)
        return result


def _dense_tensors(item: Any) -> Any:
    return tuple(
        t for t in leaves_of(item, Tensor) if t.layout == torch.strided and not t.is_nested
    )


def _nbytes(tensors: Collection[Tensor]) -> int:
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)
