"""`LazyRecorder`: runs a model's Python once, and builds the graph of what needs its parameters."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointFunction

from fxpipe._torch import compat, patches
from fxpipe._torch.redirect import redirect_functions, unredirected
from fxpipe.ir.graph import current_context, entering, leaves_of, reachable
from fxpipe.ir.pytree import flatten, unflatten
from fxpipe.lazy.foreign.calls import ForeignCalls
from fxpipe.lazy.graph import Evaluator, Signature, Value
from fxpipe.lazy.recording.aliasing import TensorState
from fxpipe.lazy.recording.builder import CallBuilder
from fxpipe.lazy.recording.dispatch import RecordingMode
from fxpipe.lazy.recording.python_calls import PythonCallMode
from fxpipe.lazy.recording.real_tensors import WriteBack
from fxpipe.lazy.recording.tensor import LazyTensor
from fxpipe.lazy.recording.tracker import ValueTracker, not_computed
from fxpipe.tracer.autograd_functions import run_checkpointed
from fxpipe.tracer.replay.overrides import intercepting_modules


class LazyRecorder:
    """Records one call of a pipeline, which may be several calls of its model:

    with recorder.recording():
        output = model(batch)
    recorder.finish()  # has the evaluator compute what `output` holds
    """

    def __init__(
        self,
        model: nn.Module,
        device: torch.device,
        evaluator: Evaluator,
        expects_finite: bool = False,
    ) -> None:
        """`expects_finite`: tests for overflow pass at once, and may raise `NotFinite` later."""
        self.device = torch.device(device)
        self._paths = {module: path for path, module in model.named_modules()}
        self._builder = CallBuilder(self.device)
        self._tracker = ValueTracker(model, self._builder, evaluator)
        self._foreign = ForeignCalls(self, model)
        self._tracker.before_read = self._foreign.before_read
        self._tracker.expects_finite = expects_finite
        self._thread: int | None = None  # that is recording
        self._survivors: list[tuple[LazyTensor, Value]] = []
        self._write_backs: list[WriteBack] | None = None

    @property
    def reads(self) -> list[str]:
        """The places where Python has needed a value that was not computed yet."""
        return self._tracker.reads

    @property
    def writes_weights(self) -> bool:
        """Whether `finish` will change a parameter."""
        return self._tracker.real.writes_weights

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Records this thread's torch calls. A failure abandons the recording."""
        self._builder.begin()
        below = RecordingMode(self._tracker, self._call_foreign)
        try:
            with ExitStack() as stack:
                # So that lazy tensors die at the same points in every process.
                stack.enter_context(patches.paused_garbage_collection())
                stack.enter_context(patches.suspend_compilation())
                stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
                stack.enter_context(intercepting_modules(self._paths, self._call_module))
                stack.enter_context(patches.intercept_function_apply(self._apply))
                stack.enter_context(redirect_functions(_custom_forwards(), self._forward))
                stack.enter_context(self._foreign.intercepting())
                stack.enter_context(compat.below_autograd())
                stack.enter_context(below)
                stack.enter_context(PythonCallMode(self._tracker, below))
                self._thread = threading.get_ident()
                try:
                    yield
                finally:
                    self._thread = None
                    self._survivors, self._write_backs = [], None
                self._tracker.lazy_tensors()  # collects the garbage while it is all young
        except BaseException:
            self.abandon()
            raise

    @contextmanager
    def inside(self, module: str) -> Iterator[None]:
        """Attributes calls to a module path, such as `LOSS`."""
        outer, self._builder.module = self._builder.module, module
        try:
            yield
        finally:
            self._builder.module = outer

    def is_lazy(self, tensor: Tensor) -> bool:
        """Whether a call on this tensor would be recorded."""
        with compat.without_torch_function():
            return not self._builder.is_paused and self._tracker.is_lazy(tensor)

    def value_of(self, tensor: Tensor) -> Value:
        """The present value of any tensor. That of a real tensor is a source."""
        with compat.without_torch_function():
            return self._tracker.value_of(tensor)

    def alive(self) -> list[Value]:
        """What is still to be computed: the lazy tensors that Python holds, the values that were
        written to real tensors, and those that are to be checked."""
        tracker = self._tracker
        self._survivors, self._write_backs = [], None
        with compat.without_torch_function():
            tensors = [each for each in tracker.lazy_tensors() if not _is_view_of_weight(each)]
            self._survivors = [(tensor, tracker.value_of(tensor)) for tensor in tensors]
            tracker.keep_leaf_gradients()
            self._write_backs = tracker.real.write_backs()
        values = [value for _, value in (*self._survivors, *self._write_backs)]
        return not_computed([*values, *tracker.values_of_checks()])

    def finish(self, detach: bool = False) -> None:
        """Makes the lazy tensors real, and the pending writes. What `alive` has named and the
        caller has not had computed is computed first."""
        tracker = self._tracker
        if self._write_backs is None:
            self.alive()
        wanted = [*self._survivors, *(self._write_backs or ())]
        tracker.compute(
            not_computed([*(value for _, value in wanted), *tracker.values_of_checks()])
        )
        tracker.run_checks()
        results = [tracker.fetch(value, tracker.device_of(tensor)) for tensor, value in wanted]
        with self._builder.paused():
            for (tensor, _), result in zip(wanted, results, strict=True):
                result = result.detach() if detach else result
                if type(tensor) is LazyTensor:
                    tensor.become(result.contiguous() if tensor.is_contiguous() else result)
                else:
                    tracker.real.write_back(tensor, result)
        self._forget()

    def abandon(self) -> None:
        """Undoes the writes to tensors that are older than the recording, even after `finish`."""
        self._tracker.real.undo_writes()
        self._forget()

    def _forget(self) -> None:
        self._survivors, self._write_backs = [], None
        with compat.without_torch_function():
            for tensor in self._tracker.lazy_tensors():
                self._tracker.postpone(tensor)
        self._tracker.checks.clear()
        self._tracker.real.forget()

    # Calls that no mode sees

    def _is_recording(self) -> bool:
        return self._thread == threading.get_ident() and not self._builder.is_paused

    def _call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        run = partial(compat.call_with_hooks, module, *args, **kwargs)
        if not self._is_recording():
            return run()
        builder = self._builder
        outer, builder.module = builder.module, self._paths[module]
        try:
            return self._foreign.call_module(module, builder.module, run, args, kwargs)
        finally:
            builder.module = outer

    def _apply(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_recording():
            return patches.original_function_apply(function, *args, **kwargs)
        if function is CheckpointFunction:
            return self._checkpoint(*args)
        if function is compat.BackwardHookFunction:
            raise self._builder.refusal("has a backward hook")
        is_lazy = any(map(self.is_lazy, leaves_of((args, kwargs), Tensor)))
        if not is_lazy or function.__module__ == CheckpointFunction.__module__:
            return patches.original_function_apply(function, *args, **kwargs)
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

    def _forward(self, forward: Any, args: Any, kwargs: Any) -> Any:
        """Catches a custom function that was called as in `swish = Swish.apply`, past `_apply`."""
        is_applied = self._is_recording() and compat.inside_custom_function()
        function = compat.function_of(args[0]) if is_applied and args else None
        lazy = [
            each for each in leaves_of((args, kwargs), Tensor) if function and self.is_lazy(each)
        ]
        with compat.without_torch_function():
            flags = [self.value_of(each).meta.requires_grad == each.requires_grad for each in lazy]
        if not lazy or not all(flags):
            return unredirected(forward)(*args, **kwargs)
        context, *args = args
        with compat.outside_custom_function(), torch.set_grad_enabled(bool(context.next_functions)):
            outputs, spec = flatten(self._foreign.call(function, tuple(args), kwargs))
            # Autograd will overwrite their histories, which only lazy tensors keep elsewhere.
            outputs = [each.view_as(each) for each in outputs]
        context.mark_non_differentiable(*(each for each in outputs if not each.requires_grad))
        return unflatten(spec, outputs)

    def _call_foreign(self, op: compat.OpOverload, args: Any, kwargs: Any) -> Any:
        if "c10d" in op.namespace:
            raise self._builder.refusal("communicates with other processes")
        return self._foreign.call(op, args, kwargs)

    # What `ForeignCalls` needs

    def record(self, signature: Signature, inputs: Sequence[Value]) -> Sequence[Tensor]:
        """Adds a call in the present module and modes, and returns its outputs."""
        grad, autocast, _ = current_context(self.device)
        values = self._builder.add(signature, inputs, self._builder.context(grad, autocast))
        with compat.without_torch_function():
            return [self._tracker.new_tensor(TensorState(value), self.device) for value in values]

    def run_now(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Computes the arguments, and makes a call for real, under autograd."""
        context = current_context(self.device)
        with compat.without_torch_function():
            for tensor in leaves_of((args, kwargs), Tensor):
                if not self._tracker.is_lazy(tensor):
                    self._tracker.real.release(tensor)
        args, kwargs = self._tracker.with_real_tensors((args, kwargs))
        with self._builder.paused(), entering(context, self.device):
            return function(*args, **kwargs)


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


def _is_view_of_weight(tensor: LazyTensor) -> bool:
    """Such a tensor has to follow the weight's updates, which a computed copy would not."""
    history = tensor.lazy_state.history
    return history is not None and history.memory.value.weight is not None
