"""Weights for a probe that take next to no memory or time, however large they are.

Element [i, j, ...] of a periodic weight is `values[(i + j + ...) % period]`, so it repeats along
every axis of every view. A product with it is therefore computed, exactly, from one small corner.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.multiprocessing.reductions import StorageWeakRef

from fxpipe._torch.compat import storage_of
from fxpipe._torch.remote_parameters import has_values
from fxpipe.ir.graph import op_name

LARGE = 2**18  # elements, above which a weight is replaced if its values are elsewhere
HUGE = 2**24  # and above which it is replaced even if they are here
_PERIOD = 127  # a prime, so that no usual width is a multiple
_CORNER = _PERIOD + 1  # some kernels need aligned rows

aten = torch.ops.aten


class PeriodicWeights:
    """Makes periodic weights, recognises their views, and computes with them cheaply."""

    def __init__(self) -> None:
        self._storages: set[StorageWeakRef] = set()
        self.enabled = True  # until some code turns out to rely on how a weight lies in memory

    def replaces(self, weight: Tensor, device: torch.device) -> bool:
        """Whether a probe on `device` is to use a periodic weight in place of this one.

        A parameter may take any values in training, so its own prove no more than random ones.
        """
        if not (isinstance(weight, nn.Parameter) and weight.is_floating_point()):
            return False
        if self.enabled and device.type == "cpu":  # elsewhere, kernels are often given pointers
            return weight.dim() > 1 and weight.numel() > (HUGE if has_values(weight) else LARGE)
        # There may be no room for a stack of experts that is not in memory already.
        return weight.dim() > 2 and weight.numel() > HUGE and not has_values(weight)

    def disable(self) -> None:
        self.enabled = False

    def make(
        self, shape: Sequence[int], dtype: torch.dtype, seed: int, device: torch.device
    ) -> Tensor:
        values = torch.randn(_PERIOD, generator=torch.Generator().manual_seed(seed), device="cpu")
        line = (values * max(shape) ** -0.5).repeat(sum(shape) // _PERIOD + 1)
        return self._register(line.to(device, dtype)).as_strided(shape, [1] * len(shape))

    def __contains__(self, tensor: object) -> bool:
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            return False
        return storage_of(tensor) in self._storages

    def call(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs an operator, without materialising the periodic weights among `args` if it can."""
        if not self._storages or not any(map(self.__contains__, args)):
            return op(*args, **kwargs)
        name, first = op_name(op), args[0]
        if op.namespace != "aten":
            return op(*(arg.contiguous() if arg in self else arg for arg in args), **kwargs)
        if op is aten.view.default or name == "clone":
            result = first.reshape(args[1]) if name == "view" else op(*args, **kwargs)
            if result not in self:  # The real weight may have given a view, and been written.
                self.disable()
            return result
        if name == "to_copy":
            length = first.untyped_storage().nbytes() // first.itemsize
            line = self._register(op(first.as_strided([length], [1], 0), **kwargs))
            return line.as_strided(first.shape, first.stride(), first.storage_offset())
        if op in (aten.addmm.default, aten.baddbmm.default) and not kwargs:
            product = aten.mm if name == "addmm" else aten.bmm
            return first + self.call(product.default, args[1:], {})
        is_matmul = op in (aten.mm.default, aten.bmm.default)
        if (is_matmul or (name == "grouped_mm" and args[1].dim() == 3)) and args[1] in self:
            return _product(op, *args, **kwargs)
        if is_matmul:
            return _product(op, args[1].mT, first.mT).mT.contiguous()
        return op(*args, **kwargs)

    def _register(self, tensor: Tensor) -> Tensor:
        self._storages.add(storage_of(tensor))
        return tensor


def _product(op: Any, data: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`op(data, weight)` for a periodic weight. It first adds up the features that would be
    multiplied by equal elements, and afterwards repeats the columns that are equal."""
    periods = F.pad(data, (0, -data.shape[-1] % _PERIOD)).unflatten(-1, (-1, _PERIOD))
    folded = F.pad(periods.sum(-2), (0, _CORNER - _PERIOD)).contiguous()
    corner = weight[..., :_PERIOD, :_PERIOD]
    corner = F.pad(corner, (0, _CORNER - corner.shape[-1], 0, _CORNER - corner.shape[-2]))
    columns = torch.arange(weight.shape[-1], device=data.device) % _PERIOD
    return op(folded, corner.contiguous(), *args, **kwargs).index_select(-1, columns)
