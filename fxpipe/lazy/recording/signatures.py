"""Finds the shapes of a call's results without its values, and remembers them between calls."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.ir.fake_tensors import bind_arguments, is_random_op
from fxpipe.ir.graph import (
    ExecutionContext,
    InnerTensor,
    LateBound,
    TensorMeta,
    entering,
    leaves_of,
    map_leaves,
)
from fxpipe.lazy.graph import Signature, Value
from fxpipe.lazy.recording.operators import WritingToCopies

_CAPACITY = 1 << 14
_META = torch.device("meta")
# These depend on their input's strides, which the pieces of a value need not have.
_VIEWS_AS_RESHAPE = {*map(compat.aten, ("view", "reshape", "_unsafe_view", "_reshape_alias"))}
# The strides of their results depend on the kernel that the device picks.
_NEEDS_DEVICE = {compat.aten("scaled_dot_product_attention"), compat.aten("convolution")}


def _like_ctc_loss(log_probs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    arguments = bind_arguments(compat.aten("ctc_loss.Tensor"), (log_probs, *args), kwargs)
    return log_probs.sum() if arguments["reduction"] else log_probs.sum((0, -1))


# Stand-ins for operators that read values which their results' shapes do not depend on.
_SAME_SHAPES = {compat.aten(f"ctc_loss.{name}"): _like_ctc_loss for name in ("Tensor", "IntList")}

# Equal descriptions are mostly one object, so that a call's key can hold their ids.
interned_meta = lru_cache(maxsize=_CAPACITY)(TensorMeta)


def describe(tensor: Tensor) -> TensorMeta:
    return interned_meta(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.requires_grad)


class InferredCall(NamedTuple):
    """A signature, and what else the recorder needs in order to answer the call."""

    signature: Signature
    result: Any  # with an `InnerTensor` for each output, whose id is its index
    offsets: tuple[int, ...]  # of each output in its memory, in bytes, if the inputs have none
    is_view: bool  # `reshape` may or may not be one


class _RecentlyUsed:
    """A bounded cache in two generations, so that a hit costs one look-up."""

    def __init__(self) -> None:
        self.recent: dict[Hashable, InferredCall] = {}
        self._older: dict[Hashable, InferredCall] = {}
        self._lock = threading.Lock()

    def get(self, key: Hashable, make: Callable[[], InferredCall]) -> InferredCall:
        found = self._older.get(key) or make()
        with self._lock:
            if len(self.recent) >= _CAPACITY:
                self._older, self.recent = self.recent, {}
            return self.recent.setdefault(key, found)


SIGNATURES = _RecentlyUsed()


def arguments_key(items: Iterable[Any], inputs: list[Value]) -> tuple[Any, ...]:
    """Equal for arguments that behave alike. Appends their values to `inputs`.

    A signature holds its inputs' descriptions, so their ids stay valid while it is cached.
    """
    key: list[Any] = []
    for item in items:
        kind = type(item)
        if kind is Value:
            inputs.append(item)
            key.append(id(item.meta))
        elif kind is list or kind is tuple:
            key.append((list, arguments_key(item, inputs)))
        elif kind is float and (not item or math.isnan(item)):  # -0.0 == 0.0, and nan != nan
            key.append(repr(item))
        else:
            key.append((kind, None if kind is torch.device else item))
    return tuple(key)


def infer(
    target: Any, args: Any, kwargs: Any, context: ExecutionContext, device: torch.device
) -> InferredCall:
    """Makes a call, whose tensors are given as `Value`s, on tensors without data."""
    mode: AbstractContextManager[Any] = nullcontext()
    if context.autocast or target in _NEEDS_DEVICE:
        mode = compat.FakeTensorMode()
    else:
        device, context = _META, context._replace(autocast=None)

    def example(leaf: Any) -> Any:
        if not isinstance(leaf, Value):
            return device if isinstance(leaf, torch.device) else leaf
        meta = leaf.meta
        empty = torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device=device)
        return empty.requires_grad_(meta.requires_grad)

    with (
        mode,
        entering(context, device) if device != _META else torch.set_grad_enabled(context.grad),
    ):
        example_args, example_kwargs = map_leaves(example, (args, kwargs))
        result = _SAME_SHAPES.get(target, target)(*example_args, **example_kwargs)
    memory = {*map(compat.storage_id, leaves_of(example_args, Tensor)[:1])}
    is_view = any(compat.storage_id(each) in memory for each in leaves_of(result, Tensor))
    return _described(target, args, kwargs, result, context.grad, is_view)


def _described(
    target: Any, args: Any, kwargs: Any, result: Any, grad: bool, is_view: bool
) -> InferredCall:
    tensors: Sequence[Tensor] = leaves_of(result, Tensor)
    outputs = tuple(
        interned_meta(tuple(t.shape), t.stride(), t.dtype, grad and t.requires_grad)
        for t in tensors
    )
    inputs = tuple(value.meta for value in leaves_of((args, kwargs), Value))
    if target in _VIEWS_AS_RESHAPE:
        target, args = torch.ops.aten.reshape.default, (args[0], list(outputs[0].shape))
    args, kwargs = _numbered((tuple(args), kwargs), Value, inputs)
    op = target.op if isinstance(target, WritingToCopies) else target
    random = is_random_op(op, bind_arguments(op, args, kwargs))
    offsets = tuple(int(t.storage_offset()) * t.element_size() for t in tensors)
    signature = Signature(target, args, kwargs, inputs, outputs, random)
    return InferredCall(signature, _numbered(result, Tensor, outputs), offsets, is_view)


def _numbered(item: Any, kind: type, metas: Sequence[TensorMeta]) -> Any:
    """`item` with an `InnerTensor` for each instance of `kind`, and with no particular device."""
    inner = (InnerTensor(index, meta.shape, meta.dtype) for index, meta in enumerate(metas))

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, kind):
            return next(inner)
        return LateBound.DEVICE if isinstance(leaf, torch.device) else leaf

    return map_leaves(convert, item)
