"""The torch functions that look at a tensor without a call to an operator, as `tolist` does."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxpipe._torch import compat
from fxpipe._torch.remote_parameters import RemoteParameter
from fxpipe.ir.graph import (
    ROOT,
    Untraceable,
    current_context,
    entering,
    leaves_of,
    map_leaves,
    where,
)
from fxpipe.lazy.recording.dispatch import RecordingMode
from fxpipe.lazy.recording.gradients import retain_grad
from fxpipe.lazy.recording.reads import ValueReader
from fxpipe.lazy.recording.tensors.aliasing import TensorState
from fxpipe.lazy.recording.tensors.lazy import LazyTensor, PostponedTensor, postponed_in
from fxpipe.state.call_stack import current_line

Handler = Callable[..., Any]  # takes the reader, the function, and the function's arguments
_HANDLERS: dict[Any, Handler] = {}
_COND = torch.ops.higher_order.cond


class PythonCallMode(TorchFunctionMode):
    """Answers those functions, and lets all others through to the `RecordingMode`."""

    def __init__(self, reader: ValueReader, below: RecordingMode) -> None:
        super().__init__()
        self._reader = reader
        self._below = below
        self._device_type = reader.tracker.builder.device.type

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is _COND:
            with self:
                return args[1 if args[0] else 2](*args[3])
        if (handler := _HANDLERS.get(func)) is not None:
            func = partial(handler, self._reader, func)
        elif isinstance(func, compat.HigherOrderOperator) and not compat.inside_functorch():
            func = partial(_higher_order, self._reader, func)
        self._below.autocasts = autocasts = torch.is_autocast_enabled(self._device_type)
        if autocasts:  # its cache would take each lazy tensor for a weight that cannot change
            torch.set_autocast_cache_enabled(False)
        if types:
            for tensor in postponed_in((args, kwargs)) if PostponedTensor in types else ():
                self._reader.tracker.adopt(tensor)
            if any(issubclass(kind, RemoteParameter) for kind in types):
                with compat.without_subclass_functions():  # it refuses use, but is only named
                    return func(*args, **(kwargs or {}))
        return func(*args, **kwargs) if kwargs else func(*args)


def _handles(*functions: Any) -> Callable[[Handler], Handler]:
    def add(handler: Handler) -> Handler:
        _HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return add


def _getters(*names: str) -> list[Any]:
    return [getattr(Tensor, name).__get__ for name in names]


def _higher_order(reader: ValueReader, op: Any, *args: Any, **kwargs: Any) -> Any:
    """An operator that takes functions, such as `scan`."""
    tracker = reader.tracker
    if any(map(tracker.is_lazy, leaves_of((args, kwargs), Tensor))):
        raise tracker.builder.refusal(f"calls the higher-order operator {op.__name__}")
    context = current_context(tracker.builder.device)
    with tracker.builder.paused(), entering(context, tracker.builder.device):
        return op(*args, **kwargs)


# Values


@_handles(
    Tensor.tolist, Tensor.__repr__, Tensor.__format__, Tensor.__reduce_ex__, Tensor.__bool__,
    Tensor.item, Tensor.__int__, Tensor.__float__, Tensor.__index__, Tensor.__complex__,
)  # fmt: skip
def _read(reader: ValueReader, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    tracker = reader.tracker
    if tracker.is_lazy(tensor):
        is_flag = func is Tensor.__bool__ or (func is Tensor.item and tensor.dtype == torch.bool)
        if is_flag and (answer := reader.predict(tensor)) is not None:
            return answer
        tensor = reader.peek(tensor)
    elif not compat.is_functorch_wrapper(tensor) and type(tensor) is Tensor:
        with compat.without_dispatch_modes():
            return func(tensor, *args, **kwargs)
    with tracker.builder.paused():
        return func(tensor, *args, **kwargs)


@_handles(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
def _share(reader: ValueReader, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Whoever gets the memory may write to it unseen."""
    tracker = reader.tracker
    is_lazy = tracker.is_lazy(tensor)
    if is_lazy:
        tensor = reader.exports.copy_of(tensor, reader.peek(tensor))
    with tracker.builder.paused():
        if not is_lazy:
            tracker.real.before_write(tensor)
            reader.exports.watch(tensor)
        return func(tensor, *args, **kwargs)


@_handles(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
def _from_data(reader: ValueReader, func: Any, *args: Any, **kwargs: Any) -> Any:
    """The tensors in a list are read as numbers, out of the dispatcher's sight."""
    tracker = reader.tracker
    if func is Tensor.new_tensor:
        kwargs.setdefault("device", tracker.device_of(args[0]))

    def known(leaf: Any) -> Any:
        return reader.peek(leaf) if isinstance(leaf, Tensor) and tracker.is_lazy(leaf) else leaf

    return func(*(map_leaves(known, a) if type(a) in (list, tuple) else a for a in args), **kwargs)


@_handles(Tensor.data_ptr, Tensor.untyped_storage)
def _address(reader: ValueReader, func: Any, tensor: Tensor) -> Any:
    tracker = reader.tracker
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if caller.startswith("fxpipe."):
        return func(tensor)
    if not tracker.is_lazy(tensor):
        with tracker.builder.paused():
            tracker.real.before_write(tensor)  # which a kernel may make
            return func(tensor)
    if caller.startswith("triton."):
        raise tracker.builder.refusal("launches a Triton kernel outside an autograd function")
    if id(tensor) in tracker.real.weights:
        return func(tensor)  # only to be compared, as recurrent layers do
    raise tracker.builder.refusal("reads a tensor's memory")


@_handles(Tensor.__deepcopy__)
def _deepcopy(reader: ValueReader, func: Any, tensor: Tensor, memo: dict[int, Any]) -> Any:
    if reader.tracker.is_lazy(tensor):
        return _requires_grad_(
            reader, func, tensor.detach().clone(), _requires_grad(reader, func, tensor)
        )
    with reader.tracker.builder.paused():
        return func(tensor, memo)


@_handles(Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(reader: ValueReader, func: Any, tensor: Tensor, data: Tensor) -> None:
    tracker = reader.tracker
    if not tracker.is_lazy(tensor) and not tracker.is_lazy(data):
        with tracker.builder.paused():
            tracker.real.before_rebinding(tensor)
            return func(tensor, data)
    if tracker.is_lazy(tensor) and tracker.is_lazy(data):
        (own, place), (other, other_place) = (tracker.state_of(t).shared() for t in (tensor, data))
        if own.memory is other.memory and place == other_place:
            return None  # the end of `weight.data *= mask`
    if (tensor.shape, tensor.dtype) != (data.shape, data.dtype):
        raise tracker.builder.refusal("gives a tensor .data of another shape or type")
    copy = tracker.value_of(data.detach().clone())
    value = tracker.states.with_history(tracker.value_of(tensor), copy)
    if type(tensor) is LazyTensor:
        compat.set_geometry(tensor, value.meta.shape, value.meta.stride, 0)
        tensor.lazy_state = TensorState(value)
    else:
        tracker.real.rebind(tensor, value)
    return None


@_handles(compat.is_left_aligned)
def _may_nest(reader: ValueReader, func: Any, tensor: Tensor, is_token: Tensor) -> bool:
    """The encoder's fast path gives zeros at the padding. No mode lets it take that path."""
    if (torch.is_grad_enabled() and _requires_grad(reader, func, tensor)) or is_token.all():
        return False
    raise reader.tracker.builder.refusal("may run nn.TransformerEncoder on nested tensors")


# Devices


@_handles(*_getters("device", "is_cuda", "is_cpu", "is_meta", "is_xpu"), Tensor.get_device)
def _device(reader: ValueReader, func: Any, tensor: Tensor) -> Any:
    return func(
        _empty_on(reader.tracker.builder.device)
        if id(tensor) in reader.tracker.real.weights
        else tensor
    )


@cache
def _empty_on(device: torch.device) -> Tensor:
    return torch.empty(0, device=device)


@_handles(Tensor.to)
def _to(reader: ValueReader, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args and isinstance(args[0], Tensor):
        args = (reader.tracker.device_of(args[0]), args[0].dtype, *args[1:])
    return func(tensor, *args, **kwargs)


# Autograd


@_handles(*_getters("requires_grad"))
def _requires_grad(reader: ValueReader, func: Any, tensor: Tensor) -> bool:
    """A write to another view of its memory may have given a tensor a history."""
    tracker = reader.tracker
    if tensor.requires_grad or id(tensor) in tracker.real.weights or not tracker.is_lazy(tensor):
        return tensor.requires_grad
    return tracker.value_of(tensor).meta.requires_grad


@_handles(Tensor.requires_grad_, Tensor.requires_grad.__set__)  # type: ignore[attr-defined]
def _requires_grad_(
    reader: ValueReader, func: Any, tensor: Tensor, requires_grad: bool = True
) -> Any:
    tracker = reader.tracker
    if _requires_grad(reader, func, tensor) == requires_grad:
        return tensor
    if type(tensor) is not LazyTensor:
        if tracker.real.is_in_use(tensor):
            raise tracker.builder.refusal("freezes or thaws a tensor that it has already used")
        return tensor.requires_grad_(requires_grad)
    if requires_grad:
        reader.leaves.add(tensor)
    else:
        tracker.detach(tensor)
    return tensor


def _refuse_history(*_: Any) -> Any:
    raise Untraceable("reads a tensor's autograd history", place=where(ROOT, current_line()))


class _Nameless(type):
    __name__ = property(_refuse_history)  # type: ignore[assignment]


class _RecordedBackward(metaclass=_Nameless):
    """The `grad_fn` of a lazy tensor. It only shows that there is one."""

    __getattr__ = _refuse_history

    def __repr__(self) -> str:
        return "<RecordedBackward>"


@_handles(*_getters("grad_fn"))
def _grad_fn(reader: ValueReader, func: Any, tensor: Tensor) -> Any:
    if tensor.grad_fn is not None or _is_leaf(reader, func, tensor):
        return tensor.grad_fn
    return _RecordedBackward()


@_handles(*_getters("is_leaf"))
def _is_leaf(reader: ValueReader, func: Any, tensor: Tensor) -> bool:
    if type(tensor) is not LazyTensor and tensor.requires_grad:
        return tensor.is_leaf
    return not _requires_grad(reader, func, tensor)


@_handles(Tensor.register_hook, Tensor.retain_grad)
def _hook(reader: ValueReader, func: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    if type(tensor) is not LazyTensor and (
        tensor.requires_grad or not reader.tracker.is_lazy(tensor)
    ):
        return func(tensor, *args, **kwargs)
    if func is Tensor.register_hook:
        return reader.hookable(tensor).register_hook(*args, **kwargs)
    return retain_grad(weakref.ref(tensor), reader.hookable(tensor))


@_handles(Tensor.backward, torch.autograd.backward, torch.autograd.grad)
def _backward(reader: ValueReader, func: Any, *args: Any, **kwargs: Any) -> Any:
    raise reader.tracker.builder.refusal("runs a backward pass inside the forward pass")
