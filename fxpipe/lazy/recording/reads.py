"""Gives Python the values of lazy tensors, with as few evaluations as it can."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.ir.graph import ExecutionContext, entering, leaves_of, map_leaves
from fxpipe.ir.pytree import flatten, unflatten
from fxpipe.lazy.graph import Call, Evaluator, Value, calls_for
from fxpipe.lazy.recording.checks import DeferredCheck, confirm, if_finite
from fxpipe.lazy.recording.exports import ExportedMemory
from fxpipe.lazy.recording.gradients import LazyLeaves
from fxpipe.lazy.recording.local import run_calls
from fxpipe.lazy.recording.operators import traits_of
from fxpipe.lazy.recording.signatures import describe
from fxpipe.lazy.recording.tensors.aliasing import TensorState
from fxpipe.lazy.recording.tensors.tracker import ValueTracker

_FEW_CALLS = 16
_SMALL_WEIGHTS = 1 << 16  # elements


class ValueReader:
    """An evaluation computes all that Python can still reach, so that no call ever runs twice.

    `before_read` is called whenever Python needs a value, and may raise.
    """

    def __init__(
        self,
        tracker: ValueTracker,
        evaluator: Evaluator,
        before_read: Callable[[], None],
        expects_finite: bool,
    ) -> None:
        self.tracker = tracker
        self.leaves = LazyLeaves(tracker)
        self.exports = ExportedMemory(tracker)
        self.checks: list[DeferredCheck] = []
        self.places: list[str] = []  # of the reads that have caused an evaluation
        self._builder = tracker.builder
        self._evaluator = evaluator
        self._before_read = before_read
        self._expects_finite = expects_finite
        self._hooked: set[Value] = set()

    def due(self, values: Iterable[Value | None]) -> list[Value]:
        """What an evaluation of these values has to compute."""
        checked = leaves_of([check.arguments for check in self.checks], Value)
        distinct = dict.fromkeys([*values, *checked])
        return [value for value in distinct if value is not None and value.call is not None]

    def evaluate(self, values: Iterable[Value | None]) -> None:
        """Turns these values into sources, and makes the checks that were waiting."""
        self.leaves.before_evaluation()
        due, device = self.due(values), self._builder.device
        checks, self.checks = self.checks, []
        with self._builder.paused():
            if due:
                self._evaluator.compute(due)
            for check in checks:
                check.run(partial(self.fetch, device=device))

    def fetch(self, source: Value, device: torch.device) -> Tensor:
        """A source's tensor. One that needs no gradient is a constant from now on."""
        with self._builder.paused():
            if (tensor := source.constant) is None:
                tensor = self._evaluator.fetch(source)
                if source.weight is None and not source.meta.requires_grad:
                    source.tensor, source.rank = tensor, None
            return tensor.to(device)

    def read(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Real tensors with the values and the histories of these."""
        self._before_read()
        values = [*map(self.tracker.value_of, tensors)]
        if any(value.call is not None for value in values):
            self.places.append(self._builder.place)
            self.evaluate([*self.tracker.reachable(), *values])
        return [*map(self.fetch, values, map(self.tracker.device_of, tensors))]

    def peek(self, tensor: Tensor) -> Tensor:
        """As `read`, for Python only to look at. A few calls on small weights or on earlier results
        are made in this process, so that the calls around them need not be evaluated yet."""
        value, device = self.tracker.value_of(tensor), self._builder.device
        if value.call is None or not _is_at_hand(value):
            return self.read([tensor])[0]
        self._before_read()
        with self._builder.paused():
            (result,) = run_calls([value], partial(self.fetch, device=device), device)
            if not value.meta.requires_grad:
                value.call, value.tensor = None, result
            return result.to(self.tracker.device_of(tensor))

    def predict(self, flag: Tensor) -> bool | None:
        """The truth of a test for overflow, which is checked later. None for any other flag."""
        if not self._expects_finite or flag.numel() != 1:
            return None
        value = self.tracker.value_of(flag)
        with self._builder.paused():
            if (expected := if_finite(value, torch.device("cpu"))) is None:
                return None
            answer = bool(expected)
        self.checks.append(DeferredCheck(confirm, ((value, answer), {}), self._builder.place))
        return answer

    def hookable(self, tensor: Tensor) -> Tensor:
        """A real tensor in which the gradients of all uses of a lazy one will meet."""
        value = self.tracker.value_of(tensor)
        if value not in self._hooked:
            calls = calls_for(self.due(self.tracker.reachable()))
            if value.call is None or any(value in call.inputs for call in calls):
                raise self._builder.refusal("hooks the gradient of a tensor that it has used")
            (real,) = self.read([tensor])
            if value.meta.requires_grad and not real.requires_grad:  # in a dry run
                real.requires_grad_()
            value.tensor, value.rank = real, None
            self._hooked.add(value)
        assert value.tensor is not None
        return value.tensor

    def run_now(self, function: Any, args: Any, kwargs: Any, context: ExecutionContext) -> Any:
        """Makes a call that cannot be recorded for real, under autograd."""
        tracker = self.tracker
        may_write = not isinstance(function, compat.OpOverload) or traits_of(function).writes
        tensors = {id(tensor): tensor for tensor in leaves_of((args, kwargs), Tensor)}.values()
        lazy = [tensor for tensor in tensors if tracker.is_lazy(tensor)]
        originals = self.read(lazy)
        with self._builder.paused():
            for tensor in tensors:
                if may_write and not tracker.is_lazy(tensor):
                    tracker.real.before_write(tensor)
            given = [original.clone() for original in originals] if may_write else originals
            by_id = dict(zip(map(id, lazy), given, strict=True))
            args, kwargs = map_leaves(lambda leaf: by_id.get(id(leaf), leaf), (args, kwargs))
            with entering(context, self._builder.device):
                outputs, spec = flatten(function(*args, **kwargs))
            triples = zip(lazy, given, originals, strict=True)
            written = {copy: tensor for tensor, copy, old in triples if _differs(copy, old)}
        for copy, tensor in written.items():
            self._write(tensor, copy, context.grad)
        return unflatten(spec, [written[t] if t in written else self._result(t) for t in outputs])

    def _write(self, tensor: Tensor, copy: Tensor, grad: bool) -> None:
        grad = grad and id(tensor) not in self.tracker.real.weights
        copy = copy if grad else copy.detach()
        self.tracker.write(tensor, Value(describe(copy), tensor=copy), grad)

    def _result(self, tensor: Tensor) -> Tensor:
        """One that has a history is lazy, so that a write to it needs no writing back."""
        if tensor.grad_fn is None or tensor.layout != torch.strided:
            return tensor
        state = TensorState(Value(describe(tensor), tensor=tensor))
        return self.tracker.new_tensor(state, tensor.device)


def _differs(copy: Tensor, original: Tensor) -> bool:
    """A kernel may write without advancing the version."""
    if copy is original:
        return False
    if not copy.is_inference() and compat.version(copy):
        return True
    return not copy.is_meta and not bool(((copy == original) | (copy != copy)).all())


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
