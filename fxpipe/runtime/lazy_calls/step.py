"""Carries out one lazy call: records the model, and has the ranks compute what it needs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fxpipe._torch import patches
from fxpipe.ir.pytree import flatten, unflatten
from fxpipe.lazy.division.result import Division
from fxpipe.lazy.graph import Value
from fxpipe.partition.plan import Plan
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.execution.loss import back_propagate_loss
from fxpipe.runtime.lazy.run import LazyRun
from fxpipe.runtime.lazy_calls.digest import DivisionDigest
from fxpipe.runtime.lazy_calls.plans import Purpose, in_turn
from fxpipe.runtime.lazy_calls.recording import CallRecording
from fxpipe.runtime.lowering.cache import ExecutableCache
from fxpipe.runtime.lowering.instructions import Executable
from fxpipe.runtime.program_cache import ProgramCache
from fxpipe.runtime.runners.runner import Runner


class LazyOutcome(NamedTuple):
    """What a lazy call returns, and how it has run."""

    result: Any  # the model's output; or for a `train_step`, the loss
    plan: Plan
    executable: Executable | None  # of its last evaluation
    obstacle: str | None  # why it had only one micro-batch


class LazyStep:
    """One call, and the `Evaluator` of its recording.

    `announce` is given each plan before it runs.
    """

    def __init__(
        self,
        call: PipelineCall,
        reason: str,
        cache: ProgramCache,
        runner: Runner,
        executables: ExecutableCache,
        announce: Callable[[Plan], None],
        expects_finite: bool,
    ) -> None:
        self._call = call
        self._reason = reason
        self._cache = cache
        self._rounds = runner.rounds
        self._announce = announce
        self._recording = CallRecording(cache.choice.model, self, expects_finite)
        self.has_added_in_place = False  # to `.grad`, which cannot be undone
        self._evaluations: list[tuple[Plan, str | None]] = []  # each with its obstacle
        tensors = call.inputs.tensors
        self._device = tensors[0].device if tensors else runner.devices[0]
        self._ranks = LazyRun(runner, call, executables, self._device)

    def run(self) -> LazyOutcome:
        try:
            # The graph and its division are many small objects, and none of them is in a cycle.
            with patches.paused_garbage_collection(), self._ranks:
                with self._call.seed.unmanaged():
                    result = self._recording.run(self._call)
                result = self._train(result) if self._call.for_loss else self._return(result)
            plan, obstacle = self._summary()
            return LazyOutcome(result, plan, self._ranks.executable, obstacle)
        except BaseException:
            self._recording.recorder.abandon()
            raise
        finally:
            del self._recording  # which refers to this object, and would keep its tensors

    def compute(self, values: Sequence[Value]) -> None:
        self._evaluate(values, loss=None)

    def fetch(self, source: Value) -> Tensor:
        return self._ranks.fetch(source)

    def _summary(self) -> tuple[Plan, str | None]:
        """The plan that describes the whole call, and why it has one micro-batch, if it has."""
        placement = self._cache.planner.placement
        assert placement
        plans, obstacles = zip(*self._evaluations or [(placement, None)], strict=True)
        reads, obstacle = self._recording.recorder.reads, next(filter(None, obstacles), None)
        if not reads or (len(plans) == 1 and (plans[0].microbatches > 1 or obstacle)):
            return plans[0], obstacle
        cause = f"{reads[0]} has to wait for a value"
        plan = in_turn(plans, placement, cause)
        return plan, obstacle or cause if plan.microbatches == 1 else None

    def _train(self, lazy_loss: Tensor) -> Tensor:
        recorder = self._recording.recorder
        source, values = recorder.value_of(lazy_loss), recorder.alive()
        self._evaluate(values, loss=source if source in values else None)
        loss = self.fetch(source)
        recorder.finish(detach=True)
        return back_propagate_loss(loss, self._call.loss_scale).to(self._device)

    def _return(self, output: Any) -> Any:
        """The output with its values, on the inputs' device."""
        recorder = self._recording.recorder
        values = recorder.alive()
        self._evaluate(values, loss=None)
        self._ranks.fetch_all(values)  # in one exchange
        recorder.finish()
        tensors, spec = flatten(output)
        if all(tensor.device == self._device for tensor in tensors):
            return output
        return unflatten(spec, [tensor.to(self._device) for tensor in tensors])

    def _evaluate(self, values: Sequence[Value], loss: Value | None) -> None:
        if not values:
            return
        cache, for_loss = self._cache, self._call.for_loss
        cache.choice.writes_weights |= self._recording.recorder.writes_weights
        purpose = Purpose(self._reason, not for_loss, cache.choice.writes_weights)
        graph = self._recording.graph(values, loss)
        division, plan = cache.lazy_plans.find(graph, purpose, self._agree)
        if plan:
            self._evaluations.append((plan, division.obstacle))
            self._announce(plan)
            self.has_added_in_place = loss is not None and cache.is_memory_tight(plan)
        self._ranks.evaluate(division, values, plan, loss, self.has_added_in_place)

    def _agree(self, division: Division, known: Plan | None, make: Callable[[], Plan]) -> Plan:
        if self._rounds is None:
            return known or make()
        return self._rounds.agree_on_plan(DivisionDigest.of(division), known, make)
