"""Finds the trace that holds for one call: by its sizes, its guards, and a replay of its tape."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import getattr_static
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe._torch.devices import Readback
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.evaluator import NodeEvaluator, best_device
from fxpipe.ir.graph import where
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.pytree import TreeSpec
from fxpipe.ir.sizes import SizePoint
from fxpipe.ir.trace import Trace, Untraced, ValueGuard
from fxpipe.tracer.proxy import Proxy
from fxpipe.tracer.replay.matcher import TapeMatcher
from fxpipe.tracer.replay.replayable import ReplayableTrace
from fxpipe.tracer.replay.replayer import AlternativeTape, Diverged, Divergence, Replayer
from fxpipe.tracer.replay.value_guards import failed_guard

# Called before the host waits for a trace's value guards, so that other reads can share the wait.
# It is given the trace, the call's sizes, and whether a branch of the model is still unchecked.
BeforeReadback = Callable[[Trace, SizePoint, bool], None]


@dataclass(eq=False)
class CacheEntry:
    """A trace in the cache."""

    trace: ReplayableTrace | Untraced
    key: Hashable
    shapes: list[tuple[int, ...]]  # of the inputs that it was made for
    spec: TreeSpec | None = None  # their Python values, unless an `Untraced` is to serve for any
    calls: int = 1  # that it has served

    def __post_init__(self) -> None:
        self.properties = _mutable_properties(self.trace)


@dataclass(eq=False)
class TraceMatch:
    """A trace that holds for a call whose Python has run, and has had its effects."""

    entry: CacheEntry
    point: SizePoint
    output: TreeSpec | None = None  # the model's output, around the graph's results
    kept: Sequence[Proxy] = ()  # what the model holds in place of the trace's `kept`
    deferred: Sequence[Callable[[], None]] = ()  # effects that wait, since they cannot be undone
    undo: Callable[[], None] = lambda: None  # takes back the writes to Python state

    @property
    def trace(self) -> ReplayableTrace | Untraced:
        return self.entry.trace


@dataclass(eq=False)
class TraceLookup:
    """One call's search among cached traces. It remembers why they did not hold."""

    model: nn.Module
    loss_fn: Callable[..., Any] | None
    inputs: Inputs
    key: Hashable
    device: torch.device
    seed: StepSeed
    loss_only: bool
    for_export: bool
    readback: Readback = field(default_factory=Readback)
    before_readback: BeforeReadback | None = None
    divergence: Divergence | None = None  # of the first replay, or of one with only other numbers
    failed_guard: ValueGuard | None = None  # the first
    _points: dict[CacheEntry, SizePoint | None] = field(default_factory=dict)

    def find(self, entries: Sequence[CacheEntry]) -> TraceMatch | None:
        """The first entry that holds. An `Untraced` comes last, since it has no guards to fail."""
        for index, entry in enumerate(entries):
            if (point := self._check_guards(entry)) is None:
                continue
            try:
                return self._replay(entry, point, entries[index + 1 :])
            except Diverged as stop:
                if self.divergence is None or (stop.divergence.sites and not self.divergence.sites):
                    self.divergence = stop.divergence
        for entry in entries:
            if isinstance(entry.trace, Untraced) and entry.spec in (None, self.inputs.spec):
                return TraceMatch(entry, {})
        return None

    def resume(self, missed: TraceLookup | None) -> bool:
        """Takes over the findings of a search that has just failed, if that was for this very call.

        Returns whether it was. The cached traces then need not be replayed a second time.
        """
        if missed is None or missed.seed is not self.seed or missed.key != self.key:
            return False
        if list(map(id, missed.inputs.tensors)) != list(map(id, self.inputs.tensors)):
            return False
        # A guard may read a random value, and the ranks may have agreed on a seed since.
        if missed.failed_guard:
            return False
        self.divergence = missed.divergence
        return True

    def confirm(self, entry: CacheEntry) -> TraceMatch | None:
        """Replays a trace that was just made; None if the Python keeps leaving it in the same way.

        Raises if two replays differ from each other, since no trace could then hold.
        """
        if isinstance(entry.trace, Untraced):
            return TraceMatch(entry, {})
        replay = partial(self._replay, entry, entry.trace.sizes.hints, ())
        try:
            return replay()
        except Diverged as stop:
            first = self.divergence = stop.divergence
        try:
            replay().undo()
        except Diverged as stop:
            if stop.divergence.calls == first.calls:
                return None
        raise RuntimeError(
            f"{where(first.module, first.line)} computes something else each time that it "
            "runs, from state that fxpipe cannot wind back after tracing, such as an iterator "
            "inside a library. Advance that state outside forward, and pass the value in."
        )

    def _check_guards(self, entry: CacheEntry) -> SizePoint | None:
        """The call's sizes, if all holds that can be checked without running the model."""
        if entry not in self._points:
            self._points[entry] = self._evaluate_guards(entry)
        return self._points[entry]

    def _evaluate_guards(self, entry: CacheEntry) -> SizePoint | None:
        trace = entry.trace
        # The replay checks the state as well, but by then it has run Python for the wrong trace.
        if isinstance(trace, Untraced) or not trace.state.holds():
            return None
        if _mutable_properties(trace) != entry.properties:
            return None
        point = self._bind_sizes(trace, entry.shapes)
        return point if point is not None and self._value_guards_hold(trace, point) else None

    def _bind_sizes(self, trace: Trace, shapes: list[tuple[int, ...]]) -> SizePoint | None:
        """The values of the trace's symbols, if every other size is what it was in `shapes`."""
        symbolic, inputs = set(trace.sizes.axes.values()), self.inputs
        fits = all(
            size == tensor.shape[axis] or (inputs.duplicates.get(index, index), axis) in symbolic
            for index, (shape, tensor) in enumerate(zip(shapes, inputs.tensors, strict=True))
            for axis, size in enumerate(shape)
        )
        return trace.sizes.bind(inputs.tensors) if fits else None

    def _value_guards_hold(self, trace: Trace, point: SizePoint) -> bool:
        tensors = self.inputs.tensors
        device = best_device((guard.node for guard in trace.guards), tensors, point, self.device)
        values = NodeEvaluator(trace.weights, point, device, self.seed)
        values.known.update(zip(trace.placeholders, tensors, strict=True))
        before_readback = self.before_readback and partial(self.before_readback, trace, point)
        failed = failed_guard(trace.guards, values, self.readback, before_readback)
        self.failed_guard = self.failed_guard or failed
        return failed is None

    def _replay(
        self, entry: CacheEntry, point: SizePoint, others: Sequence[CacheEntry]
    ) -> TraceMatch:
        """Replays an entry's tape, from which it may switch to those of the `others`.

        Raises `Diverged`, having undone the Python's writes, if none holds.
        """
        first = entry.trace
        assert isinstance(first, ReplayableTrace)
        by_tape = {e.trace.tape: e for e in others if isinstance(e.trace, ReplayableTrace)}
        alternatives = [
            AlternativeTape(tape, partial(self._check_guards, other))
            for tape, other in by_tape.items()
        ]
        with first.undo.saved(self.inputs.constants.values()) as undo:
            with torch.inference_mode(False), torch.set_grad_enabled(first.context.grad):
                matcher = TapeMatcher(first.tape, point)
                replay = Replayer(self.model, self.loss_fn, matcher, self.device, alternatives)
                replay.run(self.inputs, self.loss_only)
            entry = by_tape.get(replay.matcher.tape, entry)
            assert isinstance(entry.trace, ReplayableTrace)
            self._take_dynamic_values(entry.trace, replay.matcher)
            # Opaque modules run after all of the Python, so they would see a write that came later.
            if not entry.trace.state.holds():
                raise Diverged(Divergence())
        return TraceMatch(
            entry,
            replay.matcher.point,
            output=replay.output,
            kept=replay.kept,
            deferred=replay.deferred,
            undo=undo,
        )

    def _take_dynamic_values(self, trace: ReplayableTrace, matcher: TapeMatcher) -> None:
        """Gives the graph the dynamic numbers and captured tensors that the replay has found, and
        checks again the guards that were checked without them."""
        numbers, point = trace.tape.dynamic_numbers, matcher.point
        changed = [name for name in numbers if point[name] != trace.sizes.hints[name]]
        if changed and not trace.sizes.hold_at(point):
            call = numbers[changed[0]]
            raise Diverged(Divergence(call.module, call.line, is_pinned=True))
        found = {captured.name: tensor for captured, tensor in matcher.tensors.items()}
        new = {name: tensor for name, tensor in found.items() if tensor is not trace.weights[name]}
        if new and not self._may_replace(trace, found, new):
            raise Diverged(Divergence())
        former = {name: trace.weights[name] for name in new}
        if not self.for_export:
            trace.weights.update(new)
        if (changed or new) and not self._value_guards_hold(trace, point):
            trace.weights.update(former)  # with which the guards do hold
            raise Diverged(Divergence())

    def _may_replace(
        self, trace: ReplayableTrace, found: Mapping[str, Tensor], new: Mapping[str, Tensor]
    ) -> bool:
        """Whether the `new` ones among the captured tensors may take the place of the trace's."""
        if self.for_export:  # whose stages hold the tensors that they were built with
            return all(tensor.equal(trace.weights[name]) for name, tensor in new.items())
        traced = (captured.tensor for captured in trace.tape.captured.values())
        return _aliasing(found.values()) == _aliasing(traced)


def _aliasing(tensors: Iterable[Tensor]) -> list[int]:
    """For each tensor, the index of the first that has its memory."""
    first: dict[int, int] = {}
    return [first.setdefault(compat.storage_id(t), i) for i, t in enumerate(tensors)]


def _mutable_properties(trace: ReplayableTrace | Untraced) -> list[Any]:
    """What can change about weights and opaque modules while they stay the same objects."""
    if isinstance(trace, Untraced):
        return []
    weights = [(t.requires_grad, t.dtype, t.shape) for t in trace.weights.values()]
    classes = [type(module) for each in trace.tape.intercepted for module in each.modules()]
    return [weights, classes, {kind: getattr_static(kind, "forward") for kind in set(classes)}]
