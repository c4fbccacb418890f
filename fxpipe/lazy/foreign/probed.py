"""Calls that are known from probes: custom functions and operators, and opaque modules."""

from __future__ import annotations

import contextvars
import math
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe._torch.devices import device_guard
from fxpipe.ir.graph import (
    AutogradFunctionCall,
    TensorMeta,
    Untraceable,
    current_context,
    entering,
    leaves_of,
)
from fxpipe.ir.pytree import Constant, TreeSpec, flatten, paths, unflatten
from fxpipe.lazy.foreign.probed_state import ProbedState
from fxpipe.lazy.foreign.probing import Findings, ProbeRequest, SharedProbes, probe
from fxpipe.lazy.foreign.size_patterns import guess_pattern
from fxpipe.lazy.foreign.target import ForeignTarget, laid_out_as
from fxpipe.lazy.graph import Call, Value
from fxpipe.lazy.slicing.foreign import IndependentAxesSlicer
from fxpipe.lazy.slicing.slicer import Slicer
from fxpipe.opaque.module import OpaqueModule, ReboundWeight
from fxpipe.opaque.periodic_weights import PeriodicWeights
from fxpipe.opaque.probe import Prober
from fxpipe.state.call_monitor import ProfileHookPaused
from fxpipe.state.watcher import StateWatcher

_KEPT = 8  # outcomes for one kind of call, and targets for one outcome
_KINDS = 4096
_FEW = 64


class UnforeseenCall(RuntimeError):
    """A foreign call has not done as its probes did. `callee` names it for all processes."""

    def __init__(self, message: str, callee: str) -> None:
        super().__init__(message)
        self.callee = callee


@dataclass(eq=False)
class _Outcome:
    """One round of probes. It has no findings if the call cannot be a `Call`."""

    state: ProbedState
    settings: list[Hashable]
    findings: Findings | None
    targets: dict[Hashable, ProbedTarget] = field(default_factory=dict)

    def holds(self, sizes: Sequence[int], settings: list[Hashable]) -> bool:
        has_sizes = self.findings is None or self.findings.holds(sizes)
        return has_sizes and settings == self.settings and self.state.holds()


class ProbedTarget(ForeignTarget):
    """Runs a function or a module as it is, and checks that it does as its probes did."""

    def __init__(
        self,
        callee: Any,
        label: str,
        invoke: Callable[[Sequence[Tensor]], Any],
        inputs: Sequence[Value],
        sizes: Sequence[int],
        outcome: _Outcome,
    ) -> None:
        findings = outcome.findings
        assert findings
        metas = [value.meta for value in inputs]
        super().__init__(callee, metas, findings.outputs(sizes), findings.op.random)
        self.is_module = isinstance(callee, nn.Module)
        self.summary = findings.op
        self.carrier = findings.carrier
        # Code that cannot be tracked may have effects on a path that no probe has taken.
        is_known = findings.routes or math.isinf(findings.most_elements)
        self.divides = bool(findings.independent) and is_known
        self.state = outcome.state
        self._result = findings.op.result
        self._label = label
        self._invoke = invoke
        self._is_weight = [value.weight is not None for value in inputs]
        self._slicer = IndependentAxesSlicer(self.signature, *findings.axes(sizes))

    def run(
        self,
        tensors: Sequence[Any],
        shapes: Sequence[tuple[int, ...] | None],
        changes: Mapping[str, Any],
    ) -> list[Tensor]:
        given = zip(tensors, self.signature.inputs, self._is_weight, strict=True)
        pieces = [t if is_weight else laid_out_as(t, meta) for t, meta, is_weight in given]
        versions = compat.versions(pieces)
        with self.state.restored() if self.state.may_change else nullcontext():
            was_intact = self.state.holds()
            try:
                results = flatten(self._invoke(pieces))[0]
            except ReboundWeight as error:
                if was_intact:
                    self.state.undo_changes()
                raise self._unforeseen(str(error)) from None
            surprise = self.state.undo_changes() if was_intact else None
        found = [tuple(result.shape) for result in results]
        pairs = zip(shapes, found, strict=False)
        if len(found) != len(shapes) or any(want not in (None, have) for want, have in pairs):
            surprise = f"returns the shapes {found} in place of {list(shapes)}"
        if compat.versions(pieces) != versions:
            surprise = "writes to an input, a buffer or a parameter"
        if surprise:
            raise self._unforeseen(surprise)
        return results

    def _unforeseen(self, surprise: str) -> UnforeseenCall:
        message = f"{self._label} {surprise}, which it did in none of its probes."
        return UnforeseenCall(message, self._label)

    def result(self, tensors: Sequence[Tensor]) -> Any:
        return unflatten(self._result, tensors)

    def slicer(self, call: Call) -> Slicer:
        return self._slicer


class ProbedCalls:
    """Probes the foreign calls of one model, and remembers what it finds."""

    def __init__(self) -> None:
        self._outcomes: dict[Hashable, deque[_Outcome]] = defaultdict(partial(deque, maxlen=_KEPT))
        self._shared = SharedProbes()
        self._distrusted: set[str] = set()
        self._periodic_weights = PeriodicWeights()

    def distrust(self, callee: str) -> None:
        """Has the callee of an `UnforeseenCall` run at once from now on, on the whole batch."""
        self._distrusted.add(callee)

    def function_target(
        self, function: Any, arguments: TreeSpec, inputs: Sequence[Value], device: torch.device
    ) -> ProbedTarget | None:
        """For an autograd function's class or an operator. None if it has to run at once."""
        call = AutogradFunctionCall(function) if isinstance(function, type) else function

        def invoke(tensors: Sequence[Tensor]) -> Any:
            args, kwargs = unflatten(arguments, tensors)
            return call(*args, **kwargs)

        place = partial(unflatten, arguments)
        if len(leaves_of(place(inputs), Value)) != len(inputs):  # some are inside other objects
            return None
        request = _request(call, place, inputs, len(inputs), device)
        label = getattr(function, "__qualname__", None) or str(function)
        return self._target(function, label, arguments, request, invoke, device)

    def module_target(
        self, opaque: OpaqueModule, inputs: Sequence[Value], device: torch.device
    ) -> ProbedTarget | None:
        """`inputs` ends with the module's weights. None unless it keeps some axis independent."""
        names = list(opaque.parameters)
        first = len(inputs) - len(names)

        def split(items: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
            return list(items[:first]), dict(zip(names, items[first:], strict=True))

        def invoke(tensors: Sequence[Tensor]) -> Any:
            leaves, weights = split(tensors)
            args, kwargs = unflatten(opaque.arguments, leaves)
            return opaque.invoke(weights, args, kwargs, nullcontext())

        request = _request(opaque, lambda nodes: (split(nodes), {}), inputs, first, device)
        target = self._target(opaque.callee, opaque.path, opaque.arguments, request, invoke, device)
        return target if target and target.divides else None

    def _target(
        self,
        callee: Any,
        label: str,
        arguments: TreeSpec,
        request: ProbeRequest,
        invoke: Callable[[Sequence[Tensor]], Any],
        device: torch.device,
    ) -> ProbedTarget | None:
        if any(f"{each}.".startswith(f"{label}.") for each in self._distrusted):  # or its parent
            return None
        inputs, (shapes, sizes) = request.inputs, request.pattern
        kinds = [(v.meta.dtype, v.meta.requires_grad, v.constant is None) for v in inputs]
        key = callee, arguments, shapes, *kinds, request.context
        if len(self._outcomes) > _KINDS:  # as when a number among the arguments keeps changing
            self._outcomes.clear()
        outcomes = self._outcomes[key]
        settings = _settings(request)
        outcome = next((each for each in outcomes if each.holds(sizes, settings)), None)
        if outcome is None:
            if len(outcomes) == _KEPT and not any(each.findings for each in outcomes):
                return None
            outcome = _in_own_thread(partial(self._probe, callee, arguments, request, device))
            outcomes.appendleft(outcome)
        if outcome.findings is None:
            return None
        metas: tuple[TensorMeta, ...] = tuple(value.meta for value in inputs)
        if metas not in outcome.targets:
            if len(outcome.targets) == _KEPT:
                del outcome.targets[next(iter(outcome.targets))]
            outcome.targets[metas] = ProbedTarget(callee, label, invoke, inputs, sizes, outcome)
        return outcome.targets[metas]

    def _probe(
        self, callee: Any, arguments: TreeSpec, request: ProbeRequest, device: torch.device
    ) -> _Outcome:
        passed = (leaf.value for _, leaf in paths(arguments) if isinstance(leaf, Constant))
        state = StateWatcher.around(callee, *passed)
        prober = Prober(state, device, self._periodic_weights)
        kind = None
        if isinstance(request.callee, OpaqueModule):
            kind = request.callee.kind(), arguments, request.context
        try:
            with device_guard(device), entering(request.context, device):
                findings = probe(request, prober, self._shared, kind)
        except (Exception, Untraceable):  # The real call will raise it, if it is the user's error.
            findings = None
        if findings and _may_select(findings, request):
            findings = None
        caches = findings.caches if findings else set()
        return _Outcome(ProbedState(state, callee, caches), _settings(request), findings)


def _request(
    callee: Callable[..., Any],
    arguments: Callable[[Any], Any],
    inputs: Sequence[Value],
    weights: int,
    device: torch.device,
) -> ProbeRequest:
    data = [index for index, value in enumerate(inputs[:weights]) if value.weight is None]
    main = max(
        data, key=lambda i: (inputs[i].constant is None, len(inputs[i].meta.shape)), default=None
    )
    pattern = guess_pattern([value.meta for value in inputs], data, main)
    return ProbeRequest(callee, arguments, inputs, weights, pattern, current_context(device))


def _settings(request: ProbeRequest) -> list[Hashable]:
    """The values of the few integers in tensors without rows, which count as Python's would."""
    given = zip(request.inputs[: request.weights], request.pattern.shapes, strict=False)
    fixed = (value.constant for value, shape in given if all(type(n) is int for n in shape))
    return [
        tuple(tensor.flatten().tolist())
        for tensor in fixed
        if tensor is not None and not tensor.is_floating_point() and tensor.numel() <= _FEW
    ]


def _may_select(findings: Findings, request: ProbeRequest) -> bool:
    """Whether the shapes that it returns may follow from the values of a mask or of offsets, which
    its probes did not vary."""
    given = (v for v in request.inputs[: request.weights] if v.constant is not None)
    has_indices = any(not value.meta.dtype.is_floating_point for value in given)
    has_shape = any(meta.shape for meta in findings.op.outputs)
    return has_indices and has_shape and not findings.independent and findings.carrier is None


def _in_own_thread(work: Callable[[], _Outcome]) -> _Outcome:
    """A new thread has none of the recorder's modes, nor the model's saved-tensor hooks."""
    with ProfileHookPaused(), ThreadPoolExecutor(1, "fxpipe-probe") as thread:
        return thread.submit(contextvars.copy_context().run, work).result()
