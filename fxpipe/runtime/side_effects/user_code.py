"""Makes the user's code in a step's stages run as if the calling thread had called it.

That code reads the caller's per-thread values (`caller_context.py`). What it writes is checked
(`journal.py`), and reaches the other processes (`state_sync.py`). A program that has no opaque
module, custom autograd function or custom operator pays nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.attention import sdpa_kernel

from fxpipe._torch import compat
from fxpipe.runtime.execution.stage_state import CallScopes
from fxpipe.runtime.execution.step_state import StepState
from fxpipe.runtime.lowering.instructions import Compute, Executable, Phase
from fxpipe.runtime.runners.runner import Runner
from fxpipe.runtime.side_effects.caller_context import CallerContext
from fxpipe.runtime.side_effects.journal import EffectJournal
from fxpipe.runtime.side_effects.retries import RetryPolicy
from fxpipe.runtime.side_effects.state_sync import PythonStateSync, aligned_generators
from fxpipe.runtime.staged_program import StagedProgram


class UserCodeContext:
    """The context around each pass through one step's schedule."""

    def __init__(self, executable: Executable, runner: Runner) -> None:
        stages = executable.outline.stages
        self._runner = runner
        self._has_user_code = any(stage.runs_user_code for stage in stages)
        self._recomputes = any(
            stages[index].rank in runner.ranks for index in executable.recomputing_stages
        )
        self._attention_backends = compat.attention_backends()
        self._journal: EffectJournal | None = None
        # As the forward pass found it, for recomputation, which may come much later.
        self._original_caller: CallerContext | None = None

    @contextmanager
    def schedule_pass(self, state: StepState, phase: Phase) -> Iterator[None]:
        """Surrounds one pass through the schedule."""
        with ExitStack() as stack:
            # Recomputation must draw the same masks, and threads may undo each other's choices.
            if self._recomputes or self._has_user_code:
                stack.enter_context(sdpa_kernel(self._attention_backends))
            if self._has_user_code:
                self._watch(stack, state, phase)
                stack.enter_context(self._passing_caller_context(state))
            yield

    def _watch(self, stack: ExitStack, state: StepState, phase: Phase) -> None:
        """Adds what observes the stages' side effects, if they can have any."""

    @contextmanager
    def _passing_caller_context(self, state: StepState) -> Iterator[None]:
        caller = CallerContext()
        if self._recomputes and self._original_caller is None:
            self._original_caller = CallerContext(frozen=True)
        scopes = CallScopes(
            forward=partial(_scope, caller),
            recompute=partial(_scope, self._original_caller or caller),
            backward=partial(_scope, caller, self._journal),
        )
        for stage in state.stages.values():
            if stage.definition.outline.runs_user_code:
                stage.scopes = scopes
        try:
            yield
        finally:
            caller.deliver()


class TracedUserCode(UserCodeContext):
    """Adds the contexts around a traced step and its backward pass, for its side effects."""

    def __init__(self, staged: StagedProgram, executable: Executable, runner: Runner) -> None:
        super().__init__(executable, runner)
        self._staged = staged
        self._microbatches = executable.plan.microbatches
        self._retries: RetryPolicy | None = None

    @contextmanager
    def journaled(
        self, retries: RetryPolicy, inputs: Sequence[Tensor], accumulates_in_place: bool
    ) -> Iterator[None]:
        """Surrounds the step, and tells `retries` whether and how it can be undone."""
        staged, runner = self._staged, self._runner
        watchlist, trace = staged.watchlist, staged.program.trace
        with ExitStack() as stack:
            if runner.rounds and watchlist.generators:
                groups, model = runner.rounds.groups, runner.placement.model
                mixes_rows = bool(runner.replicas and runner.replicas.scopes.mixing)
                stack.enter_context(
                    aligned_generators(groups, model, watchlist.generators, mixes_rows)
                )
            if watchlist.modules:
                written = [trace.weights[name] for name in staged.stores]
                written += [inputs[index] for index in trace.updates]
                self._retries = retries
                self._journal = EffectJournal(watchlist, written, retries.shown)
                stack.enter_context(self._journal.recording())
            adds_to_earlier_gradients = accumulates_in_place and any(
                weight.is_leaf and weight.grad is not None for weight in trace.weights.values()
            )
            can_undo = self._journal is not None or not staged.outline.has_effects
            retries.begin_step(self._journal, can_undo and not adds_to_earlier_gradients)
            yield

    def check_tail(self) -> None:
        """Checks the tail's opaque calls, which no pass through the schedule has covered."""
        if self._journal and self._staged.tail.opaque:
            self._journal.check()

    @contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Surrounds the stages' backward pass, which may come after the call has returned."""
        with ExitStack() as stack:
            if self._journal and self._journal.is_late and self._retries:
                stack.enter_context(self._journal.reopened(self._recomputes))
                stack.enter_context(self._retries.after_the_call(self._journal))
            yield

    def _watch(self, stack: ExitStack, state: StepState, phase: Phase) -> None:
        """Records what the stages write, and at the end of the pass, checks it and shares it."""
        if not (journal := self._journal):
            return
        group = self._runner.pipeline_group
        stack.enter_context(journal.recording())
        if group is not None and group.size > 1 and journal.watchlist.stages_have_effects:
            stack.enter_context(self._syncing_python_state(journal, state, phase))
        ran_once = self._microbatches == 1 and not self._recomputes
        # A late backward pass that repeats nothing has no effect that could go wrong.
        if not (journal.is_late and ran_once and group is None):
            stack.enter_context(journal.checking())

    @contextmanager
    def _syncing_python_state(
        self, journal: EffectJournal, state: StepState, phase: Phase
    ) -> Iterator[None]:
        runner = self._runner
        assert runner.rounds
        schedule = tuple(
            tuple(item.action for item in phases.get(phase, ()) if isinstance(item, Compute))
            for phases in state.executable.ranks
        )
        ranks = {stage.index: stage.rank for stage in self._staged.stages if stage.runs_user_code}
        group, model = runner.rounds.groups.pipeline, runner.placement.model
        sync = state.python_state = PythonStateSync(group, model, schedule, ranks, journal)
        try:
            yield
        finally:
            state.python_state = None
        sync.exchange()


@contextmanager
def _scope(
    caller: CallerContext, backward_journal: EffectJournal | None = None
) -> Iterator[Callable[..., Any]]:
    with (
        caller.entered() as context,
        backward_journal.observing_backward() if backward_journal else nullcontext(),
    ):
        yield context.run
