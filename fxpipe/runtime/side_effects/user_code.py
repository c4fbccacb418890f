"""Surrounds a step's stages, so that the user's code in them runs as if the caller had called it.

It reads the caller's per-thread values (`caller`), and what it writes is checked (`effects`) and
reaches the other processes (`distributed/python_state`). A program without such code pays nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, cast

from torch import Tensor
from torch.nn.attention import sdpa_kernel

from fxpipe._torch import compat
from fxpipe.partition.plan import Plan
from fxpipe.partition.schedule.actions import Schedule
from fxpipe.runtime.execution.executor import Pass, Runners
from fxpipe.runtime.runners.threads import ThreadRunner
from fxpipe.runtime.side_effects.caller_context import CallerContext
from fxpipe.runtime.side_effects.journal import EffectJournal
from fxpipe.runtime.side_effects.retries import RetryPolicy
from fxpipe.runtime.side_effects.state_sync import PythonStateSync, aligned_generators
from fxpipe.runtime.side_effects.watchlist import EffectWatchlist
from fxpipe.runtime.staged_program import StagedProgram

if TYPE_CHECKING:
    from fxpipe.runtime.runners.processes import ProcessRunner


class UserCodeContext:
    def __init__(self, compiled: StagedProgram, plan: Plan, runner: ThreadRunner) -> None:
        self._compiled, self._plan, self._crew = compiled, plan, runner
        self._is_present = any(stage.runs_user_code for stage in compiled.stages)
        self._attention = compat.attention_backends()
        self._journal: EffectJournal | None = None
        self._retries: RetryPolicy | None = None
        self._at_first: CallerContext | None = None  # for recomputation, which may come much later
        self._recomputes = False

    @contextmanager
    def journaled(
        self, retries: RetryPolicy, inputs: Sequence[Tensor], in_place: bool
    ) -> Iterator[None]:
        """Surrounds the step. `in_place`: its stages add to `.grad` as they go."""
        compiled, spans = self._compiled, self._crew.spans_processes
        if EffectWatchlist not in compiled.notes:
            compiled.notes[EffectWatchlist] = EffectWatchlist(compiled.program, compiled.stores)
        watchlist = compiled.notes[EffectWatchlist]
        with ExitStack() as stack:
            if spans and watchlist.generators:
                runner = cast("ProcessRunner", self._crew)
                mixes = bool(runner.replicas and runner.replicas.scopes.mixing)
                model = runner.placement.model
                stack.enter_context(
                    aligned_generators(runner.groups, model, watchlist.generators, mixes)
                )
            if watchlist.modules:
                self._retries = retries
                self._journal = EffectJournal(watchlist, self._traced_writes(inputs), retries.shown)
                stack.enter_context(self._journal.recording())
            weights = self._compiled.program.trace.weights.values() if in_place else ()
            spoils_gradients = any(w.is_leaf and w.grad is not None for w in weights)
            can_undo = self._journal is not None or not self._compiled.has_effects
            retries.journal, retries.repeatable = self._journal, can_undo and not spoils_gradients
            yield

    def check(self) -> None:
        """Comes after the tail, whose opaque calls no pass through the schedule has covered."""
        if self._journal and self._compiled.tail.opaque:
            self._journal.check()

    def _traced_writes(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        trace = self._compiled.program.trace
        stored = (trace.weights[name] for name in self._compiled.stores)
        return [*stored, *(inputs[index] for index in trace.updates)]

    @contextmanager
    def returning(self) -> Iterator[None]:
        """Surrounds the backward pass."""
        with ExitStack() as stack:
            if self._journal and self._journal.is_late and self._retries:
                stack.enter_context(self._journal.reopened(self._recomputes))
                stack.enter_context(self._retries.after_the_call(self._journal))
            yield

    @contextmanager
    def running(self, schedule: Schedule, work: Pass) -> Iterator[None]:
        """Surrounds one pass through the schedule."""
        self._recomputes = any(stage.recomputes for stage in work.stages.values())
        with ExitStack() as stack:
            # Recomputation must draw the same masks, and threads may undo each other's choices.
            if self._recomputes or self._is_present:
                stack.enter_context(sdpa_kernel(self._attention))
            if self._is_present:
                self._prepare(stack, schedule, work)
            yield

    def _prepare(self, stack: ExitStack, schedule: Schedule, work: Pass) -> None:
        journal, runner = self._journal, self._crew
        if journal:
            stack.enter_context(journal.recording())
            if len(runner.peers) > len(runner.ranks) and journal.watchlist.stages_have_effects:
                group = cast("ProcessRunner", runner).groups.pipeline
                ranks = {s.index: s.rank for s in self._compiled.stages if s.runs_user_code}
                shared = PythonStateSync(group, runner.placement.model, schedule, ranks, journal)
                work.around = shared.taking_turn
                stack.push(lambda failed, *_: None if failed else shared.exchange())
            ran_once = self._plan.microbatches == 1 and not self._recomputes
            if not (journal.is_late and ran_once and not runner.spans_processes):
                stack.enter_context(journal.checking())
        caller = CallerContext()
        stack.callback(caller.deliver)
        if self._recomputes and self._at_first is None:
            self._at_first = CallerContext(frozen=True)
        backward = partial(caller.run, journal.observe_backward) if journal else caller.run
        for stage in work.stages.values():
            if stage.wiring.runs_user_code:
                stage.runners = Runners(caller.run, (self._at_first or caller).run, backward)
