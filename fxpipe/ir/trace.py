"""Traces a model: makes attempts until one runs through with no side effect and no surprise."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Node

from fxpipe._torch import compat
from fxpipe.ir.evaluator import NodeEvaluator
from fxpipe.ir.fake_tensors import FakeTensorRunner
from fxpipe.ir.graph import (
    ROOT,
    ExecutionContext,
    SourceLine,
    TracedWeights,
    Untraceable,
    ancestors,
    current_context,
    info,
    listing,
    value,
    where,
)
from fxpipe.ir.pytree import TreeSpec
from fxpipe.ir.rematerialization import Rematerialization
from fxpipe.ir.sizes import Dim, SizesTooComplex, SizeSymbols, SymbolicSize, TraceSizes
from fxpipe.opaque.module import OpaqueModule
from fxpipe.opaque.periodic_weights import PeriodicWeights
from fxpipe.opaque.probe import Prober
from fxpipe.passes.batch_dim.analysis import Batching, choose_batching
from fxpipe.passes.batch_dim.candidates import BatchAxisCandidates, input_batch_axes
from fxpipe.passes.cse import share_repeats
from fxpipe.passes.hoisting import hoist_upkeep
from fxpipe.passes.unpad.analysis import TokenPacking, find_needed
from fxpipe.state.containers import WatchedRng
from fxpipe.state.rollback import StateRollback
from fxpipe.state.watcher import StateGuard, StateWatcher
from fxpipe.tracer.attempt import RestartState, TraceAttempt
from fxpipe.tracer.hints import TracingHints
from fxpipe.tracer.recorder import ValueGuard
from fxpipe.tracer.replay.overrides import intercepting_modules
from fxpipe.tracer.replay.tape import Tape
from fxpipe.tracer.request import TraceRequest
from fxpipe.tracer.shortcuts import CallStack, is_as_general, joins, with_most_shortcuts

_MOST_ATTEMPTS = 40  # an attempt finds all the opaque modules that it can, so a few are usual
_MOST_MEASURED = 2**25  # elements of a mask; beyond it, two rows stand for the batch


@dataclass(eq=False)
class Trace:
    graph: Graph
    sizes: TraceSizes
    context: ExecutionContext  # that the model was called in
    inputs: TreeSpec
    placeholders: list[Node]
    weights: TracedWeights
    output: TreeSpec
    results: list[Node | SymbolicSize]  # the leaves of the output
    loss: Node | None
    updates: dict[int, Node]  # the final value of each input that the model writes in place
    guards: list[ValueGuard]
    returns: list[tuple[str, list[Node]]]  # the tensors of each module call, as it ended
    batching: Batching
    kept: list[Node]  # the tensors that the model stores in Python state
    tape: Tape
    undo: StateRollback
    state: StateGuard  # of what the opaque modules can read, since a replay does not run those
    size_conditions: dict[Dim, SourceLine]  # the conditions on sizes that the model branched on
    needed: TokenPacking = field(default_factory=TokenPacking)

    @property
    def opaque(self) -> dict[str, OpaqueModule]:
        targets = (node.target for node in self.graph.nodes)
        return {target.path: target for target in targets if isinstance(target, OpaqueModule)}


@dataclass(eq=False)
class Untraced:
    """A model whose own `forward` has to run at every call."""

    reason: str
    error: Exception | None = None  # what went wrong, if it may be the user's own mistake


def trace(subject: TraceRequest, advice: TracingHints, fixed: bool = False) -> Trace | Untraced:
    """Generalises over as many sizes as the model allows, unless they are to stay `fixed`."""
    for name, weight in subject.weights.items():
        if nn.parameter.is_lazy(weight):
            raise ValueError(f"{name} has no shape yet. Call the model once before splitting it.")
    tensors = subject.inputs.tensors

    def most(index: int, axis: int) -> bool:
        # Size arithmetic through convolutions is slow, and images seldom change size.
        return tensors[index].dim() < 4 or axis < 2 or (index, axis) in advice.varying

    levels = [most, lambda index, axis: axis == 0, lambda index, axis: False]
    for symbolic in levels[-1:] if fixed else levels:
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(subject.grad):
                return _Tracing(subject, advice, symbolic, symbolic is most).run()
        except SizesTooComplex:
            continue
        except Untraceable as failure:
            failure.place = failure.place or where(ROOT, None)
            outcome = Untraced(str(failure), failure.error)
            if failure.error is None:
                break
    return outcome


class _Tracing:
    def __init__(
        self,
        subject: TraceRequest,
        advice: TracingHints,
        symbolic: Callable[[int, int], bool],
        limited: bool,
    ) -> None:
        self.subject, self.advice, self.symbolic, self.limited = subject, advice, symbolic, limited
        self.lessons, self.stand_ins = self._first_lessons(), PeriodicWeights()

    def _first_lessons(self, unrolls: bool = False) -> RestartState:
        return RestartState(
            irregular=self.advice.irregular,
            varying=self.advice.numbers,
            unstable=self.advice.unstable,
            unrolls=unrolls,
            cuts=self.advice.cuts,
            effects=self.advice.effects,
        )

    def run(self) -> Trace:
        with intercepting_modules(self.subject.modules.values(), self._enter):
            state = self._watch()
            try:
                attempt, batching = self._second_opinion(*self._analysed(self._converge(state)))
                attempt, batching = self._take_shortcuts(attempt, batching)
            except BaseException:
                state.restore(state.initial)
                raise
            attempt.state.restore(attempt.state.initial)
        recorder, writes, volatile = attempt.recorder, attempt.writes, self.lessons.volatile
        tape, ignored = recorder.writer.tape, {*volatile, *writes.written, *self.advice.volatile}
        for func, cells in writes.readers.items():
            tape.guards[func] = StateGuard(attempt.state, cells, ignored)
        tape.intercepted = [
            module
            for module in self.subject.modules.values()
            if id(module) in tape.opaque or vars(module).get(compat.CALL_OVERRIDE)
        ]
        return Trace(
            recorder.builder.graph,
            batching.sizes,
            current_context(self.subject.device),
            self.subject.inputs.spec,
            attempt.placeholders,
            recorder.builder.weights,
            attempt.output,
            attempt.results,
            attempt.loss,
            attempt.updates,
            recorder.guards,
            attempt.returns,
            batching,
            attempt.kept,
            tape,
            StateRollback(attempt.state, writes.written, volatile),
            StateGuard(attempt.state, set().union(*writes.readers.values()), ignored),
            recorder.monitor.size_conditions,
            TokenPacking() if self.subject.for_export else self._needed(attempt, batching),
        )

    def _needed(self, attempt: TraceAttempt, batching: Batching) -> TokenPacking:
        needed = find_needed(attempt.recorder.builder.graph, attempt.outputs, batching)
        subject, sizes, symbol = self.subject, batching.sizes, batching.symbol
        point, tensors = sizes.hints, list(subject.inputs.tensors)
        if symbol is not None and needed.largest(point) > _MOST_MEASURED:
            rows = [point[symbol.name] * quarter // 4 for quarter in (1, 3)]
            point = sizes.vary(point, {symbol.name: len(rows)})
            for index, axis in sizes.places(symbol):
                tensors[index] = tensors[index].movedim(axis, 0)[rows].movedim(0, axis)
        if needed.masks and needed.largest(point) <= _MOST_MEASURED:
            values = NodeEvaluator(
                attempt.recorder.builder.weights, point, subject.device, subject.seed
            )
            for node, tensor in zip(attempt.placeholders, tensors, strict=True):
                values.known.setdefault(node, tensor)  # an input may have been passed twice
            try:
                needed.measure(values.of, point, subject.device)
            except (RuntimeError, IndexError):  # If the inputs are to blame, the step will say so.
                return TokenPacking()
        return needed

    def _enter(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._current.enter(*args, **kwargs)

    def _watch(self) -> StateWatcher:
        subject = self.subject
        passed = subject.inputs.constants.values()
        return StateWatcher.around(subject.model, subject.loss_fn, *passed)

    def _attempt(self, prober: Prober, fakes: FakeTensorRunner | None = None) -> TraceAttempt:
        """Starts with fresh symbols unless given some: a failed run leaves needless guards."""
        prober.state.restore(prober.state.initial)
        fakes = fakes or FakeTensorRunner(SizeSymbols(self.limited), self.subject.device)
        attempt = self._current = TraceAttempt(self.subject, prober, self.lessons, fakes)
        attempt.recorder.no_guards = self.advice.no_guards
        attempt.recorder.shards = self.advice.shards
        attempt.recorder.writer.scales_sizes = not self.advice.shards
        attempt.recorder.split = self.advice.split
        attempt.run(self.symbolic)
        return attempt

    def _converge(self, state: StateWatcher) -> TraceAttempt:
        prober, cold = Prober(state, self.subject.device, self.stand_ins), True
        for _ in range(_MOST_ATTEMPTS):
            try:
                attempt = self._attempt(prober)
            except Untraceable:
                if self.lessons.unrolls or not self.lessons.loops:
                    raise
                self.lessons = self._first_lessons(unrolls=True)
                continue
            if attempt.cached_noise and cold:  # it is drawn once, and a constant from now on
                cold = False
            elif not attempt.learnt:
                if not attempt.changes:
                    return attempt
                if self.subject.for_export and (settled := self._settle(attempt)):
                    return settled
                if attempt.changes <= self.lessons.suspects:
                    raise Untraceable(state.describe(next(iter(attempt.changes))))
                if not (attempt.healed and cold):  # a cache that it filled may be the difference
                    self.lessons.suspects |= attempt.changes
                cold = False
        raise Untraceable("changes other Python state each time that it runs")

    def _settle(self, first: TraceAttempt) -> TraceAttempt | None:
        """A write that happens once, as a library sets itself up, is made and not exported."""
        draws = any(isinstance(first.state.cells[key], WatchedRng) for key, _ in first.changes)
        if draws or first.writes.holders or self.lessons.suspects:
            return None
        state = self._watch()
        for address in self.lessons.volatile:
            state.adopt(address, first.state.cells[address[0]])
        # The first attempt's symbols make the second quick, but what they have learnt since can
        # itself change the graph.
        for fakes in (first.recorder.fakes, None):
            second = self._attempt(Prober(state, self.subject.device, self.stand_ins), fakes)
            if second.changes or second.learnt:
                break
            if listing(first.recorder.builder.graph) == listing(second.recorder.builder.graph):
                return second
        state.restore(state.initial)
        return None

    def _analysed(self, attempt: TraceAttempt) -> tuple[TraceAttempt, Batching]:
        advice = self.advice
        rows = input_batch_axes(self.subject.inputs, advice.batch_axes) if advice.shards else ()
        graph, sizes = attempt.recorder.builder.graph, attempt.recorder.symbols.finish(rows)
        hoist_upkeep(graph)
        if not self.subject.for_export:
            share_repeats(graph)
        axes = BatchAxisCandidates(self.subject.inputs, sizes, advice.batch_axes, advice.found_axis)
        batching = choose_batching(graph, axes, attempt.prober)
        if batching.symbol is None:
            batching.pinned = attempt.pinned
        elif not batching.middle:
            advice.found_axis = advice.found_axis or axes.place(batching.symbol)
        return attempt, batching

    def _second_opinion(
        self, attempt: TraceAttempt, batching: Batching
    ) -> tuple[TraceAttempt, Batching]:
        """Expert routing shuffles all rows and puts them back, which only a probe can see."""
        if not batching.middle or not _routes(batching.middle[0]):
            return attempt, batching
        lessons = self.lessons
        modules = {info(node).module for node in batching.middle if _routes(node)}
        for routers in (modules, {path.rpartition(".")[0] for path in modules}):
            if any(map(self.subject.is_large, routers)):
                break
            reasons = {path: f"{where(path, None)} routes rows by their values" for path in routers}
            self.lessons = replace(
                lessons, opaque=lessons.opaque | reasons, volatile=set(lessons.volatile)
            )
            with contextlib.suppress(Untraceable):
                again = self._analysed(self._converge(attempt.state))
                if not again[1].middle:
                    return again
        self.lessons = lessons
        return attempt, batching

    def _take_shortcuts(
        self, general: TraceAttempt, batching: Batching
    ) -> tuple[TraceAttempt, Batching]:
        """An export keeps the general path, since it cannot trace again for another mask."""
        checks, lessons, state = general.recorder.fake_checks.asked, self.lessons, general.state
        if not checks or self.subject.for_export or not self.advice.shortcuts:
            return general, batching

        def attempt(declined: Collection[CallStack]) -> tuple[TraceAttempt, Batching] | None:
            self.lessons = lessons.copy(declined=declined)
            # The known calls make the first attempt quick, but it may pin their sizes for good.
            fakes = None if declined else general.recorder.fakes
            with contextlib.suppress(Untraceable, SizesTooComplex):
                other = self._attempt(Prober(state, self.subject.device, self.stand_ins), fakes)
                if not (other.learnt or other.changes) and _mark_shortcuts(other, general):
                    _, its_batching = self._analysed(other)
                    if self._may_replace(other, its_batching, general, batching):
                        return other, its_batching
            return None

        found = with_most_shortcuts(checks, attempt)
        self.lessons = lessons
        return found or (general, batching)

    def _may_replace(
        self, new: TraceAttempt, batching: Batching, old: TraceAttempt, was: Batching
    ) -> bool:
        reads = ancestors(guard.node for guard in new.recorder.guards if guard.shortcut)
        large = Rematerialization(new.recorder.builder.graph, batching).nodes
        if not is_as_general(batching, was) or not large.isdisjoint(reads):
            return False
        # Another replica may take another shortcut, or none.
        return not self.advice.shards or joins(batching, new.outputs) == joins(was, old.outputs)


def _mark_shortcuts(attempt: TraceAttempt, general: TraceAttempt) -> bool:
    """Marks the guards that the general trace does without, and says whether all are shortcuts.

    A number, such as a count of tokens, would end the trace at almost every step.
    """
    recorder, own_branches = attempt.recorder, set(general.recorder.reads.values())
    for index, guard in enumerate(recorder.guards):
        if recorder.reads[guard.node] in own_branches:
            continue
        has_asked = info(guard.node).module in recorder.fake_checks.modules
        if not has_asked or not isinstance(guard.value, bool):
            return False
        recorder.guards[index] = replace(guard, shortcut=True)
    return True


def _routes(node: Node) -> bool:
    """Whether a node works on indices that parameters have chosen."""
    chosen = (value(operand) for operand in info(node).operands if not info(operand).parameter_free)
    return any(not meta.dtype.is_floating_point for meta in chosen) and not info(node).stores
