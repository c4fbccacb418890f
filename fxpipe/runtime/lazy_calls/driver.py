"""Surrounds each lazy call: aligns the ranks' generators, undoes a failure, and tries again."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

from fxpipe._torch import rng
from fxpipe.lazy.recording.checks import NotFinite
from fxpipe.partition.plan import Plan
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.lazy_calls.step import LazyOutcome, LazyStep
from fxpipe.runtime.lowering.cache import ExecutableCache
from fxpipe.runtime.program_cache import ProgramCache
from fxpipe.runtime.runners.runner import Runner
from fxpipe.runtime.side_effects.retries import RetryPolicy
from fxpipe.state.rollback import StateRollback
from fxpipe.state.watcher import StateWatcher


class LazyDriver:
    """Runs the lazy calls of one pipeline."""

    def __init__(
        self,
        cache: ProgramCache,
        runner: Runner,
        executables: ExecutableCache,
        retries: RetryPolicy,
    ) -> None:
        self._cache = cache
        self._runner = runner
        self._executables = executables
        self._retries = retries
        self._expects_finite = True  # until one of the model's tests for overflow has found any

    def run(
        self, call: PipelineCall, reason: str, announce: Callable[[Plan], None] = lambda plan: None
    ) -> LazyOutcome:
        """`announce` is given each plan before it runs. `Untraceable` means that nothing has."""
        if self._runner.rounds:
            self._runner.rounds.align_generators()
        devices = [self._cache.choice.model.device]
        generators = rng.get_state(devices)
        while True:
            step = LazyStep(
                call,
                reason,
                self._cache,
                self._runner,
                self._executables,
                announce,
                self._expects_finite,
            )
            try:
                with self._rollback.saved([call.inputs.call()], hides_iterators=False):
                    return step.run()
            except BaseException as error:
                rng.set_state(generators, devices)
                if not isinstance(error, NotFinite):
                    self._retries.begin_step(None, repeatable=not step.has_added_in_place)
                    raise
            self._expects_finite = False
            if step.has_added_in_place:
                raise FloatingPointError(
                    "The model's own test has found an infinity or a NaN, after the stages had "
                    "gone on as if there were none. Call again: they will wait for it from now on."
                )

    @cached_property
    def _rollback(self) -> StateRollback:
        state = StateWatcher.around(self._cache.model, self._cache.loss_fn)
        return StateRollback(state, written=(), volatile=())
