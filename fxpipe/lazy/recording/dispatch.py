"""Sees each ATen call of the model's. Runs it if it involves nothing lazy, and else records it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.ir.axis_rules.table import rule_for
from fxpipe.ir.graph import ExecutionContext, InnerTensor, leaves_of, map_leaves
from fxpipe.lazy.recording.canonical import CANONICAL_FORMS
from fxpipe.lazy.recording.checks import DeferredCheck
from fxpipe.lazy.recording.eager import run_eagerly
from fxpipe.lazy.recording.operators import (
    OperatorTraits,
    WritingToCopies,
    functional_form,
    tensors_in,
    traits_of,
    written_in,
)
from fxpipe.lazy.recording.reads import ValueReader
from fxpipe.lazy.recording.signatures import InferredCall
from fxpipe.lazy.recording.tensors.aliasing import TensorState
from fxpipe.lazy.recording.tensors.lazy import LazyTensor
from fxpipe.lazy.recording.tensors.strided import Geometry

aten = torch.ops.aten
_AS_STRIDED, _DETACH = aten.as_strided.default, aten.detach.default
_has_autocast_kernel = cache(compat.has_autocast_kernel)


class RecordingMode(compat.UncompiledDispatchMode):
    """It runs below autograd, where composite operators are whole, and below autocast."""

    def __init__(self, reader: ValueReader, call_foreign: Callable[[Any, Any, Any], Any]) -> None:
        super().__init__()
        self.autocasts = False  # for the call that is being made. In here, torch always says no
        self._reader = reader
        self._tracker = reader.tracker
        self._builder = reader.tracker.builder
        self._device = self._builder.device
        self._call_foreign = call_foreign
        self._may_need_gradients = torch.is_grad_enabled()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._dispatch(op, args, kwargs or {})

    def _dispatch(self, op: compat.OpOverload, args: Any, kwargs: Any) -> Any:
        traits, tensors = traits_of(op), tensors_in(args, kwargs)
        if not any(map(self._tracker.is_lazy, tensors)):
            return self._run(op, traits, args, kwargs, tensors)
        if self._may_need_gradients and compat.inside_custom_function():
            raise self._builder.refusal("uses weights that its autograd function is not passed")
        if (form := CANONICAL_FORMS.get(op)) is not None:
            result = self._reentering(op, form, self._tracker, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if not traits.is_aten and (traits.writes or rule_for(op) is None):
            return self._reentering(op, self._call_foreign, op, args, kwargs)
        if traits.reshapes_in_place:
            return self._reshape_in_place(op, args, kwargs)
        if traits.writes and (written := written_in(op, args, kwargs)):
            return self._write(op, traits, args, kwargs, written)
        if traits.decomposes:
            return self._reentering(op, compat.decompose, op, args, kwargs)
        if traits.is_check:
            return self._check(op, args, kwargs)
        if traits.reads_values:
            return self._evaluate(op, args, kwargs, tensors)
        if traits.is_view:
            return self._view(op, args, kwargs)
        return self._record(op, args, kwargs, tensors)

    def _autocasts_inside(self, op: compat.OpOverload) -> bool:
        """Whether autocast has passed a composite operator by, and applies to its parts."""
        return self.autocasts and not _has_autocast_kernel(op, self._device.type)

    def _reentering(self, op: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls a function that stands for `op`, and whose own torch calls are seen in turn."""
        outer = self.autocasts
        self.autocasts = inner = self._autocasts_inside(op)
        compat.push_dispatch_mode(self)
        try:
            if not inner:
                return function(*args, **kwargs)
            with _autocast_enabled(self._device):
                return function(*args, **kwargs)
        finally:
            compat.pop_dispatch_mode(None)
            self.autocasts = outer

    def _run(self, op: Any, traits: OperatorTraits, args: Any, kwargs: Any, tensors: Any) -> Any:
        if traits.is_composite and self._autocasts_inside(op):
            with _autocast_enabled(self._device):
                return run_eagerly(self._tracker.real, op, args, kwargs, tensors)
        return run_eagerly(self._tracker.real, op, args, kwargs, tensors)

    # Recorded calls

    def _values(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        value_of = self._tracker.value_of

        def convert(item: Any) -> Any:
            if isinstance(item, Tensor):
                return value_of(item)
            return [*map(convert, item)] if type(item) is list else item

        return [*map(convert, args)], {name: convert(item) for name, item in kwargs.items()}

    def _context(self, target: Any) -> ExecutionContext:
        """Autocast's own casts are calls of the graph, so it stays on only for a composite."""
        is_operator = self.autocasts and isinstance(target, compat.OpOverload)
        casts = is_operator and traits_of(target).is_composite and self._autocasts_inside(target)
        autocast = torch.get_autocast_dtype(self._device.type) if casts else None
        return self._builder.context(torch.is_grad_enabled(), autocast)

    def _record(self, target: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if kwargs.get("generator") is not None:
            return self._evaluate(target, args, kwargs, tensors)
        context, values = self._context(target), self._values(args, kwargs)
        try:
            inferred, inputs = self._builder.infer(target, *values, context)
        except Exception:  # It needs values; or it is a mistake, which the real call will name.
            inferred = None
        if inferred is None:
            return self._evaluate(target, args, kwargs, tensors)
        return self._answer(inferred, inputs, context, self._device_for(tensors, kwargs))

    def _answer(
        self, inferred: InferredCall, inputs: Any, context: ExecutionContext, device: torch.device
    ) -> Any:
        new_tensor = self._tracker.new_tensor
        outputs = [
            new_tensor(TensorState(value), device)
            if value.tensor is None
            else value.tensor.to(device)
            for value in self._builder.add_or_compute(inferred.signature, inputs, context)
        ]
        return _result(inferred, outputs)

    def _device_for(self, tensors: list[Tensor], kwargs: Any) -> torch.device:
        """Where Python is to believe that a call's results are."""
        if self._device.type == "cpu":
            return self._device
        if (device := kwargs.get("device")) is not None and device.type != "meta":
            return device
        devices = [*map(self._tracker.device_of, filter(self._tracker.is_lazy, tensors))]
        return next((device for device in devices if device.type != "cpu"), devices[0])

    def _view(self, op: compat.OpOverload, args: Any, kwargs: Any) -> Any:
        tracker, base = self._tracker, args[0]
        grad = torch.is_grad_enabled()
        device, state = tracker.device_of(base), tracker.state_of(base)
        if op is _AS_STRIDED:
            geometry = _strided_geometry(state, *args[1:], **kwargs)
            whole = state.view(tracker.states.read(state), 0, grad)
            return tracker.new_tensor(TensorState.within(whole.shared()[0], geometry), device)
        context = self._builder.context(grad)
        value = tracker.states.read(state)
        try:
            inferred, inputs = self._builder.infer(op, (value, *args[1:]), kwargs, context)
        except (RuntimeError, ValueError):  # a real kernel may give other strides than we foresaw
            if op is not aten.view.default or base.is_contiguous():
                raise
            return self._reentering(op, lambda: base.contiguous().view(args[1]))
        if not inferred.is_view:
            return self._answer(inferred, inputs, context, device)
        values = self._builder.add_or_compute(inferred.signature, inputs, context)
        keeps_history = op is not _DETACH and (grad or not value.meta.requires_grad)
        views = [
            tracker.new_tensor(state.view(view, offset, keeps_history), device)
            for view, offset in zip(values, inferred.offsets, strict=True)
        ]
        return _result(inferred, views)

    def _check(self, op: compat.OpOverload, args: Any, kwargs: Any) -> None:
        if op is not aten.record_stream.default:
            check = DeferredCheck(op, self._values(args, kwargs), self._builder.place)
            self._reader.checks.append(check)

    def _evaluate(self, target: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        """For a call whose results cannot be described without values."""
        tracker = self._tracker
        unknown = [
            t for t in tensors if tracker.is_lazy(t) and tracker.value_of(t).constant is None
        ]
        indices = [t for t in unknown if not (t.is_floating_point() or t.is_complex())]
        if isinstance(target, compat.OpOverload) and 0 < len(indices) < len(unknown):
            self._reader.read(indices)  # which mostly settle the shapes, and are small
            if all(tracker.value_of(index).constant is not None for index in indices):
                return self._dispatch(target, args, kwargs)
        return self._reader.run_now(target, args, kwargs, self._context(target))

    # Writes

    def _write(self, op: Any, traits: OperatorTraits, args: Any, kwargs: Any, written: Any) -> Any:
        outer, self.autocasts = self.autocasts, False  # autocast leaves such calls alone
        try:
            outs = {each.name for each in compat.schema(op).arguments if each.is_out}
            fresh = None
            if (functional := functional_form(op)) is not None:
                inputs = {name: item for name, item in kwargs.items() if name not in outs}
                news = leaves_of(self._dispatch(functional, args, inputs), Tensor)
            elif traits.is_composite:
                return self._reentering(op, compat.decompose, op, args, kwargs)
            else:
                fresh, news = self._record(
                    WritingToCopies(op), args, kwargs, tensors_in(args, kwargs)
                )
        finally:
            self.autocasts = outer
        for tensor, new in zip(written, news, strict=True):
            if outs and tensor.shape != new.shape:
                self._dispatch(aten.resize_.default, (tensor, list(new.shape)), {})
            self._assign(tensor, new)
        returned = fresh or written
        count = len(compat.schema(op).returns)
        return None if not count else returned[0] if count == 1 else tuple(returned)

    def _assign(self, tensor: Tensor, new: Tensor) -> None:
        if new.shape != tensor.shape:
            raise RuntimeError(
                f"output with shape {list(tensor.shape)} doesn't match the broadcast shape "
                f"{list(new.shape)}"
            )
        if not torch.can_cast(new.dtype, tensor.dtype):
            raise RuntimeError(
                f"result type {new.dtype} can't be cast to the desired output type {tensor.dtype}"
            )
        if new is tensor:  # as from dropout in evaluation
            return
        value = self._tracker.value_of(new)
        if new.dtype != tensor.dtype:
            value = self._builder.call(compat.aten("_to_copy"), value, dtype=tensor.dtype)
        self._tracker.write(tensor, value, torch.is_grad_enabled())

    def _reshape_in_place(self, op: compat.OpOverload, args: Any, kwargs: Any) -> Tensor:
        tracker, tensor = self._tracker, args[0]
        if op is aten.resize_.default and list(tensor.shape) == args[1]:
            return tensor
        if op is aten.resize_.default and type(tensor) is LazyTensor and not tensor.numel():
            view = tracker.new_tensor(
                TensorState(tracker.value_of(torch.zeros(args[1], dtype=tensor.dtype))),
                tensor.device,
            )
        elif (functional := functional_form(op)) is None or not functional.is_view:
            raise self._builder.refusal(f"calls {op} on a tensor that depends on parameters")
        elif type(tensor) is LazyTensor:
            view = self._dispatch(functional, args, kwargs)
        elif tensor.requires_grad or id(tensor) in tracker.real.weights:
            raise self._builder.refusal("reshapes a weight or an input in place")
        else:  # its storage is pending, and any geometry on that will do
            return run_eagerly(tracker.real, op, args, kwargs, [tensor])
        compat.set_geometry(tensor, view.shape, view.stride(), view.storage_offset())
        tensor.lazy_state = view.lazy_state
        if tensor.is_leaf:
            tensor.requires_grad = view.requires_grad
        return tensor


def _result(inferred: InferredCall, outputs: list[Any]) -> Any:
    if type(inferred.result) is InnerTensor:
        return outputs[0]
    return map_leaves(lambda x: outputs[x.id] if type(x) is InnerTensor else x, inferred.result)


def _strided_geometry(
    state: TensorState, size: Any, stride: Any, storage_offset: int | None = None
) -> Geometry:
    _, own = state.shared()
    offset = own.offset if storage_offset is None else storage_offset * own.dtype.itemsize
    return Geometry(tuple(size), tuple(stride), own.dtype, offset)


def _autocast_enabled(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.get_autocast_dtype(device.type))
