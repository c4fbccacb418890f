"""Maps the model's tensors, lazy or real, to the values of the graph, and back."""

from __future__ import annotations

import gc
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe.ir.graph import leaves_of, map_leaves
from fxpipe.lazy.graph import Call, Evaluator, Value
from fxpipe.lazy.recording.aliasing import Functionalizer, TensorState
from fxpipe.lazy.recording.builder import CallBuilder
from fxpipe.lazy.recording.checks import DeferredCheck, confirm, if_finite
from fxpipe.lazy.recording.local import run_calls
from fxpipe.lazy.recording.real_tensors import RealTensors
from fxpipe.lazy.recording.signatures import describe
from fxpipe.lazy.recording.tensor import LazyTensor, PostponedTensor

aten = torch.ops.aten
_FEW_CALLS = 16
_SMALL_WEIGHTS = 1 << 16  # elements


class ValueTracker:
    """Knows which values Python can still reach, and has them computed when it needs one."""

    def __init__(self, model: nn.Module, builder: CallBuilder, evaluator: Evaluator) -> None:
        self.builder = builder
        self.states = Functionalizer(builder)
        self.real = RealTensors(model, builder, self.states)
        self.checks: list[DeferredCheck] = []
        self.reads: list[str] = []  # the places that have made the evaluator compute
        self.expects_finite = False
        self.before_read = lambda: None
        self.stand_in = torch.empty(0, device=builder.device)  # says where the weights are
        self._evaluator = evaluator
        self._set_aside: list[list[weakref.ref[LazyTensor]]] = []  # older tensors
        self._leaves: list[tuple[weakref.ref[LazyTensor], Value, Tensor]] = []
        self.hooked: set[Value] = set()  # whose gradients all meet in one real tensor
        self._tensors: list[weakref.ref[LazyTensor]] = []

    def is_lazy(self, tensor: Tensor) -> bool:
        return isinstance(tensor, LazyTensor) or self.real.is_lazy(tensor)

    def value_of(self, tensor: Tensor) -> Value:
        if type(tensor) is PostponedTensor:
            self.adopt(tensor)
        if type(tensor) is LazyTensor:
            return self.states.read(tensor.lazy_state)
        return self.real.value_of(tensor)

    def state_of(self, tensor: Tensor) -> TensorState:
        return tensor.lazy_state if type(tensor) is LazyTensor else self.real.state_of(tensor)

    def device_of(self, tensor: Tensor) -> torch.device:
        """Where Python believes a tensor to be. Weights are all on the recording's device."""
        is_elsewhere = tensor.is_meta or id(tensor) in self.real.weights
        return self.builder.device if is_elsewhere else tensor.device

    def new_tensor(self, state: TensorState, device: torch.device) -> LazyTensor:
        tensor = LazyTensor.of(state, self.states.read(state).meta, device)
        self._tensors.append(weakref.ref(tensor))
        return tensor

    def adopt(self, tensor: LazyTensor) -> None:
        """Takes over a tensor that an earlier recording has postponed."""
        tensor.__class__ = LazyTensor
        self._tensors.append(weakref.ref(tensor))

    def postpone(self, tensor: LazyTensor) -> None:
        self.value_of(tensor)  # a view catches up with the writes to its memory
        tensor.postpone()

    def detach(self, tensor: LazyTensor) -> None:
        """Drops a tensor's history in place."""
        if (value := self.value_of(tensor)).meta.requires_grad:
            detached = self.states.detached(value)
            tensor.lazy_state = tensor.lazy_state.view(detached, 0, keeps_history=False)
            if tensor.is_leaf:
                tensor.requires_grad = False

    @contextmanager
    def noting_new_tensors(self) -> Iterator[list[LazyTensor]]:
        """Gives a list that afterwards has the tensors which were made meanwhile and still live."""
        older, self._tensors, survivors = self._tensors, [], []
        self._set_aside.append(older)
        try:
            yield survivors
        finally:
            survivors += _living(self._tensors)
            self._tensors = self._set_aside.pop()
            self._tensors += map(weakref.ref, survivors)

    def thaw(self, tensor: LazyTensor) -> None:
        """Makes a tensor a leaf that requires a gradient. It gets a zero added that is one."""
        value = self.states.detached(self.value_of(tensor))
        with self.builder.paused():
            zero = torch.full((), -0.0, dtype=tensor.dtype, device=self.builder.device)
        source = Value(describe(zero.requires_grad_()), tensor=zero)
        zeros = self.builder.call(aten.expand.default, source, list(tensor.shape))
        self._leaves.append((weakref.ref(tensor), zeros, zero))
        tensor.lazy_state = TensorState(self.builder.call(aten.add.Tensor, value, zeros))

    def keep_leaf_gradients(self) -> None:
        """Has each such leaf get its `.grad`, if Python still holds it and so could look."""
        for holder, zeros, zero in self._leaves:
            if holder() is not None:
                with self.builder.paused():
                    leaf = zero.detach().expand(zeros.meta.shape).requires_grad_()
                    retain_grad(holder, leaf)
                zeros.call, zeros.tensor = None, leaf
        self._leaves.clear()

    def write(self, tensor: Tensor, new: Value, grad: bool) -> None:
        """Gives a tensor the values of `new`, which is of its shape and type and is no other's."""
        self.states.write(self.state_of(tensor), new, grad)
        if new.meta.requires_grad and type(tensor) is LazyTensor and not tensor.requires_grad:
            tensor.requires_grad = True

    def covers_history(self, tensor: Tensor) -> bool:
        """Whether a tensor is all of a memory that requires a gradient."""
        state = self.state_of(tensor)
        is_whole = tensor.numel() == math.prod(state.shared()[0].memory.geometry.shape)
        return is_whole and self.states.read(state).meta.requires_grad

    def lazy_tensors(self) -> list[LazyTensor]:
        """Those that Python still holds, oldest first."""
        gc.collect(0)  # the collector is paused while recording, so all its garbage is young
        for references in (*self._set_aside, self._tensors):
            references[:] = map(weakref.ref, _living(references))
        return _living(itertools.chain(*self._set_aside, self._tensors))

    def values_of_checks(self) -> list[Value]:
        return leaves_of([check.arguments for check in self.checks], Value)

    # Values that Python needs

    def needed_later(self) -> list[Value]:
        """What is not computed yet, of all that the rest of the model's Python could read."""
        states = [tensor.lazy_state for tensor in self.lazy_tensors()]
        states += self.real.written_states()
        values = (value for state in states for value in state.needed_later())
        return not_computed([*values, *self.values_of_checks()])

    def compute(self, values: list[Value]) -> None:
        if values:
            with self.builder.paused():
                self._evaluator.compute(values)

    def read(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Real tensors with the values and the histories of these."""
        self.before_read()
        tensors = list(tensors)
        values = [self.value_of(tensor) for tensor in tensors]
        if pending := not_computed(values):
            self.reads.append(self.builder.place)
            self.keep_leaf_gradients()
            self.compute(not_computed([*self.needed_later(), *pending]))
            self.run_checks()
        devices = map(self.device_of, tensors)
        return [self.fetch(value, device) for value, device in zip(values, devices, strict=True)]

    def read_values(self, tensor: Tensor) -> Tensor:
        """As `read`, for Python to look at. A few calls on small weights or on earlier results are
        made in this process, so that the calls around them need not be evaluated yet."""
        value, device = self.value_of(tensor), self.builder.device
        if value.call is None or not _is_at_hand(value):
            return self.read([tensor])[0]
        self.before_read()
        with self.builder.paused():
            (result,) = run_calls([value], partial(self.fetch, device=device), device)
            if not value.meta.requires_grad:
                value.call, value.tensor = None, result
            return result.to(self.device_of(tensor))

    def predict(self, flag: Tensor) -> bool | None:
        """The truth of a test for overflow, which is checked later. None for any other flag."""
        if not self.expects_finite or flag.numel() != 1:
            return None
        value = self.value_of(flag)
        with self.builder.paused():
            if (expected := if_finite(value, torch.device("cpu"))) is None:
                return None
            answer = bool(expected)
        self.checks.append(DeferredCheck(confirm, ((value, answer), {}), self.builder.place))
        return answer

    def with_real_tensors(self, arguments: Any) -> Any:
        """`arguments`, with each lazy tensor read."""
        lazy = [tensor for tensor in leaves_of(arguments, Tensor) if self.is_lazy(tensor)]
        real = dict(zip(map(id, lazy), self.read(lazy), strict=True)) if lazy else {}
        return map_leaves(lambda leaf: real.get(id(leaf), leaf), arguments) if real else arguments

    def fetch(self, source: Value, device: torch.device) -> Tensor:
        """A source's tensor. One that needs no gradient is a constant from now on."""
        with self.builder.paused():
            tensor = source.constant
            if tensor is None:
                tensor = self._evaluator.fetch(source)
                if source.weight is None and not source.meta.requires_grad:
                    source.tensor, source.rank = tensor, None
            return tensor.to(device)

    def run_checks(self) -> None:
        checks, self.checks = self.checks, []
        device = self.builder.device

        def fetched(leaf: Any) -> Any:
            return self.fetch(leaf, device) if isinstance(leaf, Value) else leaf

        for function, arguments, place in checks:
            args, kwargs = map_leaves(fetched, arguments)
            try:
                with self.builder.paused():
                    function(*args, **kwargs)
            except Exception as error:
                error.add_note(f"The check was made by {place}.")
                raise


def not_computed(values: Iterable[Value | None]) -> list[Value]:
    """The distinct values that are no sources."""
    return [
        value for value in dict.fromkeys(values) if value is not None and value.call is not None
    ]


def _living(references: Iterable[weakref.ref[LazyTensor]]) -> list[LazyTensor]:
    return [tensor for each in references if type(tensor := each()) is LazyTensor]


def _is_at_hand(value: Value) -> bool:
    """Whether a value takes few calls, none of which is a layer."""
    calls: set[Call] = set()
    sources: set[Value] = set()
    pending = [value]
    while pending:
        if (call := (each := pending.pop()).call) is None:
            sources.add(each)
        elif call not in calls:
            if call.signature.random or call.signature.aten is None or len(calls) == _FEW_CALLS:
                return False
            calls.add(call)
            pending += call.inputs
    weights = [math.prod(each.meta.shape) for each in sources if each.weight is not None]
    others = [math.prod(each.meta.shape) for each in sources if each.weight is None]
    return not weights or (sum(weights) <= _SMALL_WEIGHTS and max(others, default=1) <= 1)


def retain_grad(holder: weakref.ref[Any], real: Tensor) -> None:
    """Sums the gradients of `real` in the `.grad` of a tensor that is still lazy."""
    total: Tensor | None = None

    def retain(grad: Tensor) -> None:
        nonlocal total
        total = grad.clone() if total is None else total + grad
        if (tensor := holder()) is not None:
            tensor.grad = total.to(tensor.device)

    real.register_hook(retain)
