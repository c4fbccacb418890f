"""The function mode that sees what Python learns about a tainted tensor: sizes, values, memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxpipe._torch import compat
from fxpipe.ir.graph import leaves_of
from fxpipe.opaque.taint.bits import COUNT, PACKED, STATISTIC, TOTAL, bits_of, varies_along
from fxpipe.opaque.taint.counts import BatchCount, plain
from fxpipe.opaque.taint.observations import TaintObservations, is_trackable, own_work

TO_PYTHON_VALUES = {Tensor.item, Tensor.tolist}
CHECKS_CLASSES = object()  # stands for `one_hot`, when it reads its input only to check it
_SHAPE = Tensor.shape.__get__  # type: ignore[attr-defined]
_TO_ARRAYS = {Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}
_TO_POINTERS = {Tensor.data_ptr, Tensor.untyped_storage}


class TaintFunctionMode(TorchFunctionMode):
    """Turns sizes that depend on the batch into `BatchCount`s, and checks reads and slices."""

    def __init__(self, observations: TaintObservations) -> None:
        super().__init__()
        self._seen = observations
        self._memory = observations.memory

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = self._call(func, args, kwargs)
        if not (args and isinstance(args[0], Tensor)):
            return result
        if compat.is_functorch_wrapper(args[0]):  # ATen sees the tensor inside it
            self._seen.untracked |= func in TO_PYTHON_VALUES or func in _TO_ARRAYS
            return result
        with own_work(), compat.without_dispatch_modes():
            return self._observe(func, args, kwargs, result) if is_trackable(args[0]) else result

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Makes the call, and tells the dispatch mode which function it is inside."""
        seen = self._seen
        outer = seen.function, seen.count_arguments
        seen.function = func
        seen.count_arguments = leaves_of((args, kwargs), BatchCount)
        if func is F.one_hot and _argument(args, kwargs, 1, "num_classes", -1) != -1:
            seen.function = CHECKS_CLASSES
        seen.has_hooks |= func is Tensor.register_hook
        try:
            return func(*args, **kwargs)
        finally:
            seen.function, seen.count_arguments = outer

    def _observe(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        """Notes what a call has told Python about a tensor, and returns what Python is to get."""
        tensor = args[0]
        if func in _TO_POINTERS:
            self._seen.check_kernel_is_safe()
            if not isinstance(tensor, torch.nn.Parameter):
                self._seen.exposed.append((tensor, tensor.detach().clone()))
        elif tensor not in self._memory:  # perhaps a list of which selected rows take a part each
            slices = _slices(func, tensor, args[1:], kwargs)
            bounds = (bound for _, both in slices for bound in both)
            self._seen.mixes |= any(map(self._is_data_dependent_count, bounds))
        elif func in (Tensor.size, Tensor.numel, torch.numel) or func == _SHAPE:
            return self._counted_sizes(func, tensor, [*args[1:], *kwargs.values()], result)
        elif func in TO_PYTHON_VALUES:
            return self._read_each(result, self._memory[tensor].reshape(np.shape(result)).tolist())
        elif func in _TO_ARRAYS:
            self._export(tensor)
        elif func in (Tensor.split, torch.split):
            if bits_of(self._memory[tensor]) & PACKED:  # chunks of all the tokens are harmless
                axis = _argument(args, kwargs, 2, "dim", 0) % tensor.dim()
                self._check_slice(tensor, axis, [_argument(args, kwargs, 1, "split_size", None)])
        else:
            for axis, both in _slices(func, tensor, args[1:], kwargs):
                self._check_slice(tensor, axis, both)
        return result

    def _is_data_dependent_count(self, number: Any) -> bool:
        if isinstance(number, Tensor):
            return bool(bits_of(self._memory[number]) & COUNT)
        return isinstance(number, BatchCount) and number.data_dependent

    def _export(self, tensor: Tensor) -> None:
        """Notes that NumPy, or another library, gets a tensor's values."""
        seen = self._seen
        seen.exported = [self._memory[tensor]]
        found = bits_of(*seen.exported)
        if found & STATISTIC == TOTAL | COUNT:
            seen.note_lost_counts(tensor.numpy(force=True))
        else:
            seen.mixes |= bool(found & STATISTIC)
            seen.untracked |= bool(found)

    def _read_each(self, values: Any, taint: Any) -> Any:
        """For a number, or for nested lists of them, with taints of the same form."""
        if isinstance(values, list):
            return [self._read_each(*pair) for pair in zip(values, taint, strict=True)]
        return self._seen.read(values, taint)

    def _batch_axes(self, tensor: Tensor) -> tuple[list[int], bool]:
        """The axes whose sizes depend on the batch, and whether they do so through its data."""
        if 0 in tensor.shape:
            return [axis for axis, size in enumerate(tensor.shape) if not size], True
        taint = self._memory[tensor]
        found = bits_of(taint)
        if found == PACKED and not tensor.is_floating_point():  # such as the experts in use
            return [0] if tensor.dim() else [], True
        return [a for a in range(tensor.dim()) if varies_along(taint, a)], bool(found & PACKED)

    def _counted_sizes(self, func: Any, tensor: Tensor, given: list[Any], result: Any) -> Any:
        """The result of a query about a shape, with a count for each size that the batch sets."""
        axes, data_dependent = self._batch_axes(tensor)

        def counted(size: int) -> BatchCount:
            return BatchCount(size, self._seen, data_dependent)

        if isinstance(result, torch.Size):
            return torch.Size([counted(n) if axis in axes else n for axis, n in enumerate(result)])
        depends = given[0] % tensor.dim() in axes if func is Tensor.size else bool(axes)
        return counted(result) if depends else result

    def _check_slice(self, tensor: Tensor, axis: int, bounds: list[Any]) -> None:
        """A slice of the rows with a constant bound treats them by their position in the batch."""
        axes, data_dependent = self._batch_axes(tensor)
        numbers = [bound for bound in bounds if isinstance(bound, int)]
        if axis not in axes or not numbers:
            return

        def follows_the_axis(bound: int) -> bool:
            if isinstance(bound, BatchCount):
                return bound.exact and bound.data_dependent == data_dependent
            return bound == 0

        is_fixed = any(map(plain, numbers)) and not all(map(follows_the_axis, numbers))
        if data_dependent:  # as with an expert's capacity
            overshoots = max(map(plain, numbers)) > tensor.shape[axis]
            self._seen.mixes |= overshoots or (is_fixed and not self._seen.lost_counts)
        else:
            self._seen.untracked |= is_fixed


def _argument(args: Any, kwargs: dict[str, Any], position: int, name: str, default: Any) -> Any:
    return args[position] if position < len(args) else kwargs.get(name, default)


def _slices(func: Any, tensor: Tensor, args: Any, kwargs: Any) -> Iterator[tuple[int, list[Any]]]:
    """Each axis that a call slices, with its bounds. ATen never sees a slice that cuts nothing."""
    if func in (Tensor.narrow, torch.narrow):
        given = dict(zip(("dim", "start", "length"), args, strict=False)) | kwargs
        yield given["dim"] % tensor.dim(), [given["start"], given["length"]]
    elif func in (Tensor.__getitem__, Tensor.__setitem__):
        parts = args[0] if isinstance(args[0], tuple) else (args[0],)
        spans = list(map(_axes_indexed, parts))
        axis = 0
        for part, span in zip(parts, spans, strict=True):
            if isinstance(part, slice):
                yield axis, [part.start, part.stop]
            axis += tensor.dim() - sum(spans) if part is Ellipsis else span


def _axes_indexed(part: Any) -> int:
    """How many axes one part of a subscript consumes."""
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.dim()
    return 0 if part is None or part is Ellipsis or isinstance(part, bool) else 1
