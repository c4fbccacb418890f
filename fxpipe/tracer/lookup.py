"""Finds the trace that holds for one call: by its sizes, its guards, and a replay of its tape."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from inspect import getattr_static
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe import torch_internals as internals
from fxpipe.randomness import StepSeed
from fxpipe.tracer.builder import Handle
from fxpipe.tracer.graph import where
from fxpipe.tracer.guards import failed_guard
from fxpipe.tracer.inputs import Inputs
from fxpipe.tracer.matching import Matcher
from fxpipe.tracer.recorder import ValueGuard
from fxpipe.tracer.replay import Diverged, Divergence, Replay
from fxpipe.tracer.sizes import Point
from fxpipe.tracer.structure import Spec
from fxpipe.tracer.trace import Trace, Untraced
from fxpipe.tracer.values import Values, best_device
from fxpipe.transfers import Readback

# Is given a trace that may hold, the call's sizes, and whether a branch is still unchecked.
Meanwhile = Callable[[Trace, Point, bool], None]


@dataclass(eq=False)
class Entry:
    """A trace in the cache."""

    trace: Trace | Untraced
    key: Hashable
    shapes: list[tuple[int, ...]]  # of the inputs that it was made for
    spec: Spec | None = None  # their Python values, unless an `Untraced` is to serve for any
    calls: int = 1

    def __post_init__(self) -> None:
        self.facts = _facts(self.trace)


@dataclass(eq=False)
class Match:
    """A trace that holds for a call whose Python has run, and has had its effects."""

    entry: Entry
    point: Point
    output: Spec | None = None  # the model's output, around the graph's results
    kept: Sequence[Handle] = ()  # what the model holds in place of the trace's `kept`
    deferred: Sequence[Callable[[], None]] = ()  # effects that could not be undone
    undo: Callable[[], None] = lambda: None

    @property
    def trace(self) -> Trace | Untraced:
        return self.entry.trace


@dataclass(eq=False)
class Lookup:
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
    meanwhile: Meanwhile | None = None
    divergence: Divergence | None = None
    failed_guard: ValueGuard | None = None
    _points: dict[Entry, Point | None] = field(default_factory=dict)

    def among(self, entries: Sequence[Entry]) -> Match | None:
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
        return next((Match(e, {}) for e in untraced if e.spec in (None, self.inputs.spec)), None)

    def confirm(self, entry: Entry) -> Match | None:
        """Replays a trace that was just made. A second replay tells why a first one has failed."""
        if isinstance(entry.trace, Untraced):
            return Match(entry, {})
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

    def _admit(self, entry: Entry) -> Point | None:
        """The call's sizes, if all holds that can be checked without running the model."""
        if entry not in self._points:
            made, point = entry.trace, None
            if isinstance(made, Trace) and not any(made.state.changes()):
                point = self._bind(made, entry) if _facts(made) == entry.facts else None
            holds = point is not None and self._guards_hold(made, point)  # type: ignore[arg-type]
            self._points[entry] = point if holds else None
        return self._points[entry]

    def _bind(self, made: Trace, entry: Entry) -> Point | None:
        symbolic, inputs = set(made.sizes.axes.values()), self.inputs
        fits = all(
            size == tensor.shape[axis] or (inputs.twins.get(index, index), axis) in symbolic
            for index, (shape, tensor) in enumerate(zip(entry.shapes, inputs.tensors, strict=True))
            for axis, size in enumerate(shape)
        )
        return made.sizes.bind(inputs.tensors) if fits else None

    def _guards_hold(self, made: Trace, point: Point) -> bool:
        tensors = self.inputs.tensors
        device = best_device((guard.node for guard in made.guards), tensors, point, self.device)
        values = Values(made.weights, point, device, self.seed)
        values.known.update(zip(made.placeholders, tensors, strict=True))
        meanwhile = self.meanwhile and partial(self.meanwhile, made, point)
        failed = failed_guard(made.guards, values, self.readback, meanwhile)
        self.failed_guard = self.failed_guard or failed
        return failed is None

    def _replay(self, entry: Entry, point: Point, others: Sequence[Entry]) -> Match:
        first = entry.trace
        assert isinstance(first, Trace)
        traced = {e.trace.tape: e for e in (entry, *others) if isinstance(e.trace, Trace)}
        alternatives = [(tape, partial(self._admit, other)) for tape, other in traced.items()]
        replay = Replay(self.model, self.loss_fn, Matcher(first.tape, point), alternatives[1:])
        with first.undo.saved(self.inputs.constants.values()) as undo:
            with torch.inference_mode(False), torch.set_grad_enabled(first.context.grad):
                replay.run(self.inputs, self.device, self.loss_only)
            entry = traced[replay.matcher.tape]
            assert isinstance(entry.trace, Trace)
            self._take_values(entry.trace, replay.matcher)
        return Match(entry, replay.matcher.point, replay.output, replay.kept, replay.deferred, undo)

    def _take_values(self, made: Trace, matcher: Matcher) -> None:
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
        self, made: Trace, given: Mapping[str, Tensor], others: Mapping[str, Tensor]
    ) -> bool:
        if self.for_export:  # whose stages hold the tensors that they were built with
            return all(tensor.equal(made.weights[name]) for name, tensor in others.items())
        traced = (captured.tensor for captured in made.tape.captured.values())
        return _sharing(given.values()) == _sharing(traced)


def _sharing(tensors: Iterable[Tensor]) -> list[int]:
    """For each tensor, the first that has its memory."""
    first: dict[int, int] = {}
    return [first.setdefault(internals.storage_id(t), i) for i, t in enumerate(tensors)]


def _facts(made: Trace | Untraced) -> list[Any]:
    """What can change about weights and opaque modules while they stay the same objects."""
    if isinstance(made, Untraced):
        return []
    weights = [(t.requires_grad, t.dtype, t.shape) for t in made.weights.values()]
    classes = [type(module) for each in made.tape.intercepted for module in each.modules()]
    return [weights, classes, {kind: getattr_static(kind, "forward") for kind in set(classes)}]
