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
from fxpipe.ir.trace import Trace, Untraced
from fxpipe.tracer.proxy import Proxy
from fxpipe.tracer.recorder import ValueGuard
from fxpipe.tracer.replay.matcher import TapeMatcher
from fxpipe.tracer.replay.replayable import ReplayableTrace
from fxpipe.tracer.replay.replayer import Diverged, Divergence, Replayer
from fxpipe.tracer.replay.value_guards import failed_guard

# Is given a trace that may hold, the call's sizes, and whether a branch is still unchecked.
BeforeReadback = Callable[[Trace, SizePoint, bool], None]


@dataclass(eq=False)
class CacheEntry:
    """A trace in the cache."""

    trace: ReplayableTrace | Untraced
    key: Hashable
    shapes: list[tuple[int, ...]]  # of the inputs that it was made for
    spec: TreeSpec | None = None  # their Python values, unless an `Untraced` is to serve for any
    calls: int = 1

    def __post_init__(self) -> None:
        self.facts = _facts(self.trace)


@dataclass(eq=False)
class TraceMatch:
    """A trace that holds for a call whose Python has run, and has had its effects."""

    entry: CacheEntry
    point: SizePoint
    output: TreeSpec | None = None  # the model's output, around the graph's results
    kept: Sequence[Proxy] = ()  # what the model holds in place of the trace's `kept`
    deferred: Sequence[Callable[[], None]] = ()  # effects that could not be undone
    undo: Callable[[], None] = lambda: None

    @property
    def trace(self) -> ReplayableTrace | Untraced:
        return self.entry.trace


@dataclass(eq=False)
class TraceLookup:
    """One call's search among traces. It remembers why the latest of them did not hold."""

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
    divergence: Divergence | None = None
    failed_guard: ValueGuard | None = None
    _points: dict[CacheEntry, SizePoint | None] = field(default_factory=dict)

    def among(self, entries: Sequence[CacheEntry]) -> TraceMatch | None:
        """An `Untraced` comes last, since nothing tells when its cause has passed."""
        for index, entry in enumerate(entries):
            if (point := self._admit(entry)) is None:
                continue
            try:
                return self._replay(entry, point, entries[index + 1 :])
            except Diverged as stop:
                if self.divergence is None or (stop.divergence.sites and not self.divergence.sites):
                    self.divergence = stop.divergence
        untraced = (entry for entry in entries if isinstance(entry.trace, Untraced))
        return next(
            (TraceMatch(e, {}) for e in untraced if e.spec in (None, self.inputs.spec)), None
        )

    def confirm(self, entry: CacheEntry) -> TraceMatch | None:
        """Replays a trace that was just made. A second replay tells why a first one has failed."""
        if isinstance(entry.trace, Untraced):
            return TraceMatch(entry, {})
        failures = []
        for _ in range(2):
            try:
                match = self._replay(entry, entry.trace.sizes.hints, ())
            except Diverged as stop:
                failures.append(stop.divergence)
                continue
            if not failures:
                return match
            match.undo()
        first = self.divergence = failures[0]
        if len(failures) == 1 or first.calls != failures[1].calls:
            raise RuntimeError(
                f"{where(first.module, first.line)} computes something else each time that it "
                "runs, from state that fxpipe cannot wind back after tracing, such as an iterator "
                "inside a library. Advance that state outside forward, and pass the value in."
            )
        return None

    def _admit(self, entry: CacheEntry) -> SizePoint | None:
        """The call's sizes, if all holds that can be checked without running the model."""
        if entry not in self._points:
            made, point = entry.trace, None
            if isinstance(made, ReplayableTrace) and not any(made.state.changes()):
                point = self._bind(made, entry) if _facts(made) == entry.facts else None
            holds = point is not None and self._guards_hold(made, point)  # type: ignore[arg-type]
            self._points[entry] = point if holds else None
        return self._points[entry]

    def _bind(self, made: ReplayableTrace, entry: CacheEntry) -> SizePoint | None:
        symbolic, inputs = set(made.sizes.axes.values()), self.inputs
        fits = all(
            size == tensor.shape[axis] or (inputs.twins.get(index, index), axis) in symbolic
            for index, (shape, tensor) in enumerate(zip(entry.shapes, inputs.tensors, strict=True))
            for axis, size in enumerate(shape)
        )
        return made.sizes.bind(inputs.tensors) if fits else None

    def _guards_hold(self, made: ReplayableTrace, point: SizePoint) -> bool:
        tensors = self.inputs.tensors
        device = best_device((guard.node for guard in made.guards), tensors, point, self.device)
        values = NodeEvaluator(made.weights, point, device, self.seed)
        values.known.update(zip(made.placeholders, tensors, strict=True))
        before_readback = self.before_readback and partial(self.before_readback, made, point)
        failed = failed_guard(made.guards, values, self.readback, before_readback)
        self.failed_guard = self.failed_guard or failed
        return failed is None

    def _replay(
        self, entry: CacheEntry, point: SizePoint, others: Sequence[CacheEntry]
    ) -> TraceMatch:
        first = entry.trace
        assert isinstance(first, ReplayableTrace)
        traced = {e.trace.tape: e for e in (entry, *others) if isinstance(e.trace, ReplayableTrace)}
        alternatives = [(tape, partial(self._admit, other)) for tape, other in traced.items()]
        replay = Replayer(
            self.model, self.loss_fn, TapeMatcher(first.tape, point), alternatives[1:]
        )
        with first.undo.saved(self.inputs.constants.values()) as undo:
            with torch.inference_mode(False), torch.set_grad_enabled(first.context.grad):
                replay.run(self.inputs, self.device, self.loss_only)
            entry = traced[replay.matcher.tape]
            assert isinstance(entry.trace, ReplayableTrace)
            self._take_values(entry.trace, replay.matcher)
        return TraceMatch(
            entry, replay.matcher.point, replay.output, replay.kept, replay.deferred, undo
        )

    def _take_values(self, made: ReplayableTrace, matcher: TapeMatcher) -> None:
        """Gives the graph the numbers and tensors that the replay came upon, and checks again
        whatever was checked without them."""
        tape, point = made.tape, matcher.point
        numbers = [name for name in tape.variables if point[name] != made.sizes.hints[name]]
        if numbers and not made.sizes.hold_at(point):
            call = tape.variables[numbers[0]]
            raise Diverged(Divergence(call.module, call.line, is_pinned=True))
        given = {captured.name: tensor for captured, tensor in matcher.tensors.items()}
        others = {name: t for name, t in given.items() if t is not made.weights[name]}
        if others and not self._may_replace(made, given, others):
            raise Diverged(Divergence())
        former = {name: made.weights[name] for name in others}
        if not self.for_export:
            made.weights.update(others)
        if (numbers or others) and not self._guards_hold(made, point):
            made.weights.update(former)  # with which they do
            raise Diverged(Divergence())
        if any(made.state.changes()):  # as it would after an opaque call, but before that has run
            raise Diverged(Divergence())

    def _may_replace(
        self, made: ReplayableTrace, given: Mapping[str, Tensor], others: Mapping[str, Tensor]
    ) -> bool:
        if self.for_export:  # whose stages hold the tensors that they were built with
            return all(tensor.equal(made.weights[name]) for name, tensor in others.items())
        traced = (captured.tensor for captured in made.tape.captured.values())
        return _sharing(given.values()) == _sharing(traced)


def _sharing(tensors: Iterable[Tensor]) -> list[int]:
    """For each tensor, the first that has its memory."""
    first: dict[int, int] = {}
    return [first.setdefault(compat.storage_id(t), i) for i, t in enumerate(tensors)]


def _facts(made: ReplayableTrace | Untraced) -> list[Any]:
    """What can change about weights and opaque modules while they stay the same objects."""
    if isinstance(made, Untraced):
        return []
    weights = [(t.requires_grad, t.dtype, t.shape) for t in made.weights.values()]
    classes = [type(module) for each in made.tape.intercepted for module in each.modules()]
    return [weights, classes, {kind: getattr_static(kind, "forward") for kind in set(classes)}]
