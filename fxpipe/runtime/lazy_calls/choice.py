"""Decides which calls run lazily. A model that traces well never does.

Where the static trace falls short, the call is rehearsed, and runs lazily if its division does
better. That then holds for all calls of its kind, which no longer look for a trace.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from fxpipe._text import counted
from fxpipe.ir.graph import LOSS, Untraceable, info, value, where
from fxpipe.ir.program import Program
from fxpipe.ir.pytree import leaf_paths
from fxpipe.ir.sizes import SizePoint
from fxpipe.ir.trace import Trace, Untraced
from fxpipe.partition.microbatching import most_microbatches
from fxpipe.partition.planner import Planner
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.lazy.switch import ALWAYS, NEVER, VARIABLE, lazy_setting
from fxpipe.runtime.lazy_calls.recording import LazyModel
from fxpipe.runtime.lazy_calls.rehearsal import Rehearsal, rehearse
from fxpipe.runtime.lazy_calls.sandbox import Irreversible
from fxpipe.tracer.replay.lookup import TraceMatch
from fxpipe.tracer.replay.value_guards import guard_left_to_chance

# A kind of call that needs this many traces within this many calls will go on needing new ones.
_MANY_TRACES, _FEW_CALLS = 4, 12
# If reads of values leave no larger share of the layers together, the stages take turns.
_SHORT_STRETCH = 1 / 3
_PATIENCE = 3  # calls in a row that the recorder may refuse before their kind is given up
# A division can find a way round these, but `microbatches=N` has a meaning for them already.
_MIXING = ("batch_norm", "flip", "roll")

Gather = Callable[[str, Any], Sequence[Any]]  # an item from each process


class Shortfall(NamedTuple):
    """Why the static trace leaves something to be desired, and what lazy execution has to beat."""

    reason: str
    microbatches: int = 0  # that the division must have at least; 0 if any recording is better
    exact: bool = False  # it must repeat no work, since rows that mix have a meaning already
    has_no_answer: bool = False  # the trace gives an error, or runs untraced, so turns will do
    few_rows: bool = False  # is the cause, so that another batch may be divided where this is not
    tail_weights: frozenset[str] = frozenset()  # that it must keep out of its tail


class _Verdict(NamedTuple):
    reason: str | None  # for running lazily
    may_change: bool = False  # with another batch
    refusal: str | None = None  # the recorder's


@dataclass
class _Kind:
    """What is known about one kind of call."""

    reason: str | None = None  # for running lazily
    refusal: str | None = None  # why the recorder cannot run it
    refusals: int = 0  # of its latest calls
    traced_at: deque[int] = field(default_factory=lambda: deque(maxlen=_MANY_TRACES))
    shortcuts: str | None = None  # that its latest trace takes

    def note_trace(self, trace: Trace | Untraced, call: int) -> bool:
        """Notes the new trace of the call with this number. Says whether there are too many."""
        if isinstance(trace, Untraced):
            return False
        former, self.shortcuts = self.shortcuts, repr([g.value for g in trace.guards if g.shortcut])
        if former in (None, self.shortcuts):  # The tracer itself gives up shortcuts that vary.
            self.traced_at.append(call)
        return len(self.traced_at) == _MANY_TRACES and call - self.traced_at[0] < _FEW_CALLS


@dataclass
class _Backoff:
    """Counts down the calls until a trace is compared with a rehearsal again."""

    interval: float = 0
    left: float = math.inf
    is_due: bool = False


class LazyChoice:
    """Chooses between the static trace and lazy execution, for each kind of call of one model."""

    def __init__(self, model: LazyModel, planner: Planner) -> None:
        self.model = model
        self.gather: Gather = lambda what, item: [item]
        self.writes_weights = False  # some call does, so no stage may run a forward pass again
        self._planner = planner
        self._calls = 0  # that have looked for a trace
        self._is_in_use = False  # whether any kind runs lazily
        self._kinds: dict[Hashable, _Kind] = {}
        # For each trace that has been seen, and each number of rows at which it fell short.
        self._trials: WeakKeyDictionary[Trace | Untraced, dict[int, _Backoff]] = WeakKeyDictionary()

    @property
    def is_possible(self) -> bool:
        """Replicas and tensor ranks need a static trace."""
        return self._planner.parallelism.copies == 1 and lazy_setting() != NEVER

    @property
    def may_skip_trace(self) -> bool:
        """Whether a trace with one micro-batch is of no use. Some of `split_at`'s cuts need one."""
        return self.is_possible and self._wanted > 1 and not self._planner.constraints.split_at

    def reason(self, call: PipelineCall) -> str | None:
        """Why calls of this kind run lazily, if that has been decided."""
        return self._kind(call).reason if self._is_in_use and self.is_possible else None

    def demand(self, call: PipelineCall) -> Shortfall | None:
        """What speaks for running this call lazily, whatever its trace would be."""
        is_forced = call.batches or lazy_setting() == ALWAYS
        if not is_forced or not self.is_possible or self._kind(call).refusal:
            return None
        reason = "several batches make one step" if call.batches else f"{VARIABLE}={ALWAYS}"
        return Shortfall(reason, has_no_answer=True)

    def is_due(self, match: TraceMatch | None) -> bool:
        """Counts a call, given its trace if it has found one. Says whether to rehearse it."""
        self._calls += 1
        if match is None:
            return False
        if not (backoff := self._trials.get(match.trace, {}).get(_rows(match.trace, match.point))):
            return False
        backoff.left -= 1
        backoff.is_due = backoff.left == 0
        return backoff.is_due

    def shortfall(
        self, call: PipelineCall, static: Program | Untraced, point: SizePoint
    ) -> Shortfall | None:
        """What speaks against a call's static program, unless that has been weighed lately."""
        if not self.is_possible or self.demand(call):
            return None
        if (kind := self._kind(call)).refusal:
            _add_refusal(static, kind.refusal)
            return None
        trace = _trace_of(static)
        retraces = trace not in self._trials and kind.note_trace(trace, self._calls)
        backoff = self._trials.setdefault(trace, {}).get(_rows(trace, point))
        if backoff and not backoff.is_due:
            found = None
        elif isinstance(static, Untraced):
            found = Shortfall(static.reason, has_no_answer=True)
        else:
            found = self._of_program(static, point, retraces)
        return next(filter(None, self.gather("has traced", found)), None)

    def decide(
        self,
        call: PipelineCall,
        shortfall: Shortfall,
        static: Program | Untraced | None = None,
        point: SizePoint | None = None,
    ) -> Rehearsal | None:
        """Rehearses the call, and sets its `reason` if that does better than `static`.

        All processes follow the first. Returns the rehearsal, if there has been one.
        """
        rehearsal = None
        try:
            rehearsal = rehearse(self.model, call)
        except Irreversible:  # Only the call itself can tell.
            verdict = _Verdict(shortfall.reason if shortfall.has_no_answer else None)
        except Untraceable as refusal:
            verdict = _Verdict(None, refusal=str(refusal))
        except Exception:  # The other ways of running the model raise it too, if it is the user's.
            if lazy_setting() == ALWAYS:
                raise
            verdict = _Verdict(None, may_change=True)
        else:
            self.writes_weights |= rehearsal.writes_weights
            verdict = self._judge(call, shortfall, rehearsal)
        verdict = self.gather("has rehearsed", verdict)[0]
        self._kind(call).reason = verdict.reason
        self._is_in_use |= verdict.reason is not None
        if static is None:
            self._kind(call).refusal = verdict.refusal
        else:
            _add_refusal(static, verdict.refusal)
            trace = _trace_of(static)
            trials = self._trials.setdefault(trace, {})
            backoff = trials.setdefault(_rows(trace, point or {}), _Backoff())
            backoff.interval = 2 * backoff.interval + 1 if verdict.may_change else math.inf
            backoff.left, backoff.is_due = backoff.interval, False
        return rehearsal

    def note_success(self, call: PipelineCall) -> None:
        self._kind(call).refusals = 0

    @contextmanager
    def despite(self, call: PipelineCall, refusal: str) -> Iterator[None]:
        """Inside, a call that the recorder has refused does not run lazily.

        The next of its kind tries again, since the cause may be a rare branch.
        """
        kind = self._kind(call)
        reason, kind.reason, kind.refusal = kind.reason, None, refusal
        kind.refusals += 1
        try:
            yield
        finally:
            if kind.refusals < _PATIENCE:
                kind.reason, kind.refusal = reason, None

    @property
    def _wanted(self) -> int:
        """The number of micro-batches that the user has asked for, or that fills the ranks."""
        ranks = len(self._planner.cluster)
        return self._planner.constraints.count or (1 if ranks == 1 else max(ranks, 3))

    def _of_program(self, program: Program, point: SizePoint, retraces: bool) -> Shortfall | None:
        wanted = self._wanted
        guard = guard_left_to_chance(program.trace)
        if _surely_mixes(program) and (program.per_microbatch or not (retraces or guard)):
            return None
        try:
            count = min(most_microbatches(program, point, self._planner.constraints), wanted)
        except ValueError:  # a refusal of the micro-batches that the user has asked for
            return Shortfall(f"in its trace, {program.obstacle}", 2, has_no_answer=True)
        exact = program.per_microbatch
        if guard:
            place = where(info(guard.node).module, info(guard.node).line)
            return Shortfall(f"{place} branches on a random number", count, exact)
        if retraces:
            return Shortfall("new shapes or values keep ending its traces", count, exact)
        if wanted == 1:
            return None
        if program.obstacle:
            return Shortfall(f"in its trace, {program.obstacle}", max(count, 2), exact)
        if count < wanted:
            reason = f"its trace allows only {counted(count, 'micro-batch', 'es')}"
            return Shortfall(reason, count + 1, few_rows=True)
        return _layer_in_tail(program, count)

    def _judge(self, call: PipelineCall, shortfall: Shortfall, rehearsal: Rehearsal) -> _Verdict:
        if not shortfall.microbatches:
            return _Verdict(shortfall.reason)
        # A read between layers sees the whole batch, and so may mix its rows unseen.
        takes_turns = rehearsal.longest_stretch < (1 if shortfall.exact else _SHORT_STRETCH)
        if takes_turns and not shortfall.has_no_answer:
            return _Verdict(None)
        division = rehearsal.graph.divide(max(self._wanted, 2))
        in_tail = {value.weight for each in division.tail for value in each.inputs}
        mixes = division.obstacle is not None or division.repeated > 0
        if (shortfall.exact and mixes) or not shortfall.tail_weights.isdisjoint(in_tail):
            return _Verdict(None)
        if len(division.microbatches) >= shortfall.microbatches:
            return _Verdict(shortfall.reason)
        # Another batch may have more documents, which it takes integers or a mask to mark.
        has_marks = any(not t.is_floating_point() for t in call.inputs.tensors)
        return _Verdict(None, may_change=shortfall.few_rows and has_marks)

    def _kind(self, call: PipelineCall) -> _Kind:
        """Calls are of one kind if they give tensors for the same arguments, in the same mode."""
        arguments = frozenset(path[:2] for path in leaf_paths(call.inputs.spec))
        key = arguments, call.for_loss, self.model.module.training, torch.is_grad_enabled()
        return self._kinds.get(key) or self._kinds.setdefault(key, _Kind())


def _add_refusal(static: Program | Untraced, refusal: str | None) -> None:
    """Has the last resort also name the line that keeps the model from running lazily."""
    if isinstance(static, Untraced) and refusal and refusal not in static.reason:
        static.reason += f", and it cannot be recorded at each call either, since {refusal}"


def _trace_of(static: Program | Untraced) -> Trace | Untraced:
    return static if isinstance(static, Untraced) else static.trace


def _rows(trace: Trace | Untraced, point: SizePoint) -> int:
    symbol = None if isinstance(trace, Untraced) else trace.batching.symbol
    return 1 if symbol is None else point[symbol.name]


def _surely_mixes(program: Program) -> bool:
    """Whether rows mix by the very nature of a call, and do not just seem to, as in a reshape."""
    live = set(program.body)
    ops = (info(node).op for node in program.batching.cross_batch_nodes if node in live)
    steps = (step for op in ops if op for step in op.steps or ())
    return any(name in step.name for step in steps for name in _MIXING)


def _layer_in_tail(program: Program, count: int) -> Shortfall | None:
    """A call such as a fused loss, which applies a weight to the whole batch while stages wait."""
    for node in program.tail:
        about = info(node)
        weights = [n for n in about.operands if n.op == "get_attr" and len(value(n).shape) > 1]
        if weights and about.module != LOSS and program.batching.has_rows(node):
            reason = f"in its trace, {where(about.module, about.line)} needs the whole batch"
            names = frozenset(program.trace.weights.whole(str(n.target)) for n in weights)
            return Shortfall(reason, count, tail_weights=names)
    return None
