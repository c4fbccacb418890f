"""Catches the calls that no torch mode sees: those of modules and of custom autograd functions."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from fxpipe._torch import compat, patches
from fxpipe._torch.redirect import redirect_functions, unredirected
from fxpipe.ir.graph import leaves_of, reachable
from fxpipe.ir.pytree import flatten, unflatten
from fxpipe.lazy.foreign.calls import ForeignCalls
from fxpipe.lazy.recording.tensors.tracker import ValueTracker
from fxpipe.tracer.autograd_functions import run_checkpointed
from fxpipe.tracer.replay.overrides import intercepting_modules


class CallInterceptor:
    """Notes which module is running, and hands what may be one call to `ForeignCalls`."""

    def __init__(self, model: nn.Module, tracker: ValueTracker, foreign: ForeignCalls) -> None:
        self._paths = {module: path for path, module in model.named_modules()}
        self._tracker = tracker
        self._builder = tracker.builder
        self._foreign = foreign
        self._thread = threading.get_ident()  # the stages call the same modules in others

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            intercepting_modules(self._paths, self._call_module),
            patches.intercept_function_apply(self._apply),
            redirect_functions(_custom_forwards(), self._forward),
            self._foreign.intercepting(),
        ):
            yield

    def call_operator(self, op: compat.OpOverload, args: Any, kwargs: Any) -> Any:
        """For an operator of another library."""
        if "c10d" in op.namespace:
            raise self._builder.refusal("communicates with other processes")
        return self._foreign.call(op, args, kwargs)

    def _call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run, builder = partial(compat.call_with_hooks, module, *args, **kwargs), self._builder
        if builder.is_paused or threading.get_ident() != self._thread:
            return run()
        outer, builder.module = builder.module, self._paths[module]
        try:
            return self._foreign.call_module(module, builder.module, run, args, kwargs)
        finally:
            builder.module = outer

    def _lazy_tensors(self, args: Any, kwargs: Any) -> list[Tensor]:
        if self._builder.is_paused:
            return []
        with compat.without_torch_function():
            return [*filter(self._tracker.is_lazy, leaves_of((args, kwargs), Tensor))]

    def _apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if function is CheckpointFunction and not self._builder.is_paused:
            return self._checkpoint(*args)
        is_marker = function.__module__ == CheckpointFunction.__module__  # it only saves inputs
        if is_marker or not self._lazy_tensors(args, kwargs):
            return patches.original_function_apply(function, *args, **kwargs)
        if function is compat.BackwardHookFunction:
            raise self._builder.refusal("has a backward hook")
        return self._foreign.call(function, args, kwargs)

    def _checkpoint(self, *args: Any) -> Any:
        """A reentrant checkpoint, which gives a gradient only to the tensors that it returns."""
        with self._builder.reentrant_checkpoint(), self._tracker.noting_new_tensors() as made:
            result = run_checkpointed(*args)
        returned = {*map(id, result if isinstance(result, tuple) else [result])}
        with compat.without_torch_function():
            for tensor in made:
                if id(tensor) not in returned:
                    self._tracker.detach(tensor)
        return result

    def _forward(self, forward: FunctionType, args: Any, kwargs: Any) -> Any:
        """Catches a custom function that was called as in `swish = Swish.apply`, past `_apply`."""
        function = compat.function_of(args[0]) if args and compat.inside_custom_function() else None
        lazy = self._lazy_tensors(args, kwargs) if function else []
        if not lazy or not all(map(self._autograd_knows, lazy)):
            return unredirected(forward)(*args, **kwargs)
        context = args[0]
        with compat.outside_custom_function(), torch.set_grad_enabled(bool(context.next_functions)):
            outputs, spec = flatten(self._foreign.call(function, args[1:], kwargs))
        context.mark_non_differentiable(*(each for each in outputs if not each.requires_grad))
        return unflatten(spec, outputs)

    def _autograd_knows(self, tensor: Tensor) -> bool:
        """Whether autograd is right about this tensor. Only it saw the caller's gradient mode."""
        with compat.without_torch_function():
            return self._tracker.value_of(tensor).meta.requires_grad == tensor.requires_grad


def _custom_forwards() -> list[FunctionType]:
    """The `forward` of each lasting custom autograd function that is not torch's or ours."""
    return [
        function.forward
        for function in reachable([torch.autograd.Function], type.__subclasses__)
        if not function.__module__.startswith(("torch.", "fxpipe."))
        and "<locals>" not in function.__qualname__
        and inspect.isfunction(function.forward)
        and function.forward is not torch.autograd.Function.forward
    ]
