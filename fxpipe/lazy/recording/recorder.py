"""`LazyRecorder`: runs a model's Python once, and builds the graph of what needs its parameters."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import compat, patches
from fxpipe.ir.graph import current_context
from fxpipe.lazy.foreign.calls import ForeignCalls, KnownCalls
from fxpipe.lazy.graph import Evaluator, Signature, Value
from fxpipe.lazy.recording.builder import CallBuilder
from fxpipe.lazy.recording.dispatch import RecordingMode
from fxpipe.lazy.recording.interception import CallInterceptor
from fxpipe.lazy.recording.python_calls import PythonCallMode
from fxpipe.lazy.recording.reads import ValueReader
from fxpipe.lazy.recording.tensors.aliasing import TensorState
from fxpipe.lazy.recording.tensors.lazy import LazyTensor
from fxpipe.lazy.recording.tensors.real import WriteBack
from fxpipe.lazy.recording.tensors.tracker import ValueTracker
from fxpipe.tracer.replay.overrides import RealType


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
        known: KnownCalls | None = None,
    ) -> None:
        """`expects_finite`: tests for overflow pass at once, and may raise `NotFinite` later.
        `known` is shared with the model's other recordings, and spares them its probes."""
        compat.load_slow_imports()
        self.device = torch.device(device)
        self._model = model
        self._builder = CallBuilder(self.device)
        self._tracker = ValueTracker(model, self._builder)
        self._known = known or KnownCalls(model)
        self._foreign = ForeignCalls(weakref.proxy(self), model, self._known)
        before_read = self._foreign.before_read
        self._reader = ValueReader(self._tracker, evaluator, before_read, expects_finite)
        self._survivors: list[tuple[LazyTensor, Value]] = []
        self._write_backs: list[WriteBack] | None = None

    @property
    def reads(self) -> list[str]:
        """The places where Python has needed a value that was not computed yet."""
        return self._reader.places

    @property
    def writes_weights(self) -> bool:
        """Whether `finish` will change a parameter."""
        return self._tracker.real.writes_weights

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Records this thread's torch calls. A failure abandons the recording."""
        interceptor = CallInterceptor(self._model, self._tracker, self._foreign)
        below = RecordingMode(self._reader, interceptor.call_operator)
        caches_casts = torch.is_autocast_cache_enabled()
        try:
            with patches.paused_garbage_collection():
                with (
                    self._builder.recording(),
                    patches.suspend_compilation(),
                    patches.shadow_builtins(self._known.type_users.values(), {"type": RealType}),
                    interceptor.installed(),
                    compat.below_autograd(),
                    below,
                    PythonCallMode(self._reader, below),
                ):
                    yield
                    self._reader.exports.check()
                self._survivors, self._write_backs = [], None
                self._tracker.collect_garbage(is_last=True)
        except BaseException:
            self.abandon()
            raise
        finally:
            torch.set_autocast_cache_enabled(caches_casts)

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
        tracker.collect_garbage()
        with compat.without_torch_function():
            tensors = [each for each in tracker.lazy_tensors() if not self._views_a_weight(each)]
            self._survivors = [(tensor, tracker.value_of(tensor)) for tensor in tensors]
            self._write_backs = tracker.real.write_backs()
            self._reader.leaves.before_evaluation()
        return self._reader.due(value for _, value in (*self._survivors, *self._write_backs))

    def _views_a_weight(self, tensor: LazyTensor) -> bool:
        """Such a tensor is postponed, to follow the weight's updates as a copy would not."""
        history = tensor.lazy_state.history
        return history is not None and self._tracker.real.is_weight_as_it_was(history.memory)

    def finish(self, detach: bool = False) -> None:
        """Makes the lazy tensors real, and the pending writes. What `alive` has named and the
        caller has not had computed is computed first."""
        tracker = self._tracker
        if self._write_backs is None:
            self.alive()
        wanted = [*self._survivors, *(self._write_backs or ())]
        self._reader.evaluate(value for _, value in wanted)
        results = [self._reader.fetch(value, tracker.device_of(tensor)) for tensor, value in wanted]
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
        self._tracker.real.log.undo()
        self._forget()

    def _forget(self) -> None:
        self._survivors, self._write_backs = [], None
        with compat.without_torch_function():
            for tensor in self._tracker.lazy_tensors():
                self._tracker.postpone(tensor)
        self._reader.checks.clear()
        self._tracker.real.forget()

    # What `ForeignCalls` needs

    def record(self, signature: Signature, inputs: Sequence[Value]) -> Sequence[Tensor]:
        """Adds a call in the present module and modes, and returns its outputs."""
        grad, autocast, _ = current_context(self.device)
        values = self._builder.add(signature, inputs, self._builder.context(grad, autocast))
        with compat.without_torch_function():
            return [self._tracker.new_tensor(TensorState(value), self.device) for value in values]

    def run_now(self, function: Any, args: Any, kwargs: Any) -> Any:
        """Computes the arguments, and makes a call for real, under autograd."""
        with compat.without_torch_function():
            return self._reader.run_now(function, args, kwargs, current_context(self.device))
