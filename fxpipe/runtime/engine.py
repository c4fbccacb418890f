"""Carries out a call: finds its trace and its plan, lowers the plan, and runs the step."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from fxpipe._torch.devices import Readback
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.graph import LOSS, Untraceable, value
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.ir.trace import Trace, Untraced
from fxpipe.lazy.recording.builder import is_recording
from fxpipe.partition.plan import Plan
from fxpipe.runtime.cached_program import CachedProgram, PreparedCall
from fxpipe.runtime.call import PipelineCall, WeightedBatch, explaining_batch_mismatch
from fxpipe.runtime.execution.loss import check_loss
from fxpipe.runtime.execution.python_run import PythonRun
from fxpipe.runtime.execution.step import PipelineStep
from fxpipe.runtime.execution.untraced import UntracedModel
from fxpipe.runtime.lazy_calls.driver import LazyDriver
from fxpipe.runtime.lowering.cache import ExecutableCache
from fxpipe.runtime.lowering.instructions import Executable
from fxpipe.runtime.lowering.mode import CallMode
from fxpipe.runtime.program_cache import ProgramCache
from fxpipe.runtime.replicas.branches import trace_shard
from fxpipe.runtime.replicas.one_row import with_two_rows
from fxpipe.runtime.runners.runner import Runner
from fxpipe.runtime.side_effects.retries import RetryPolicy
from fxpipe.runtime.staged_program import StagedProgram
from fxpipe.storage.weight_store import WeightStore
from fxpipe.tracer.autograd_functions import is_tracing

T = TypeVar("T")

_NOT_COMPILED = "compile=True does not apply to a recorded call, whose shapes differ at each step."


class _Lazily(NamedTuple):
    """Takes the place of a prepared call for one that is to be recorded."""

    reason: str


class Engine:
    """What a `Pipeline` delegates to. It takes each call from its arguments to its result.

    `program_cache` traces and plans, `runner` runs the ranks, and `store` loads the weights.
    """

    def __init__(
        self, program_cache: ProgramCache, runner: Runner, store: WeightStore, compile: bool = False
    ) -> None:
        self.program_cache = program_cache
        self.runner = runner
        self.store = store
        self.lock = threading.RLock()
        # These three are of the latest call.
        self.plan = program_cache.planner.placement
        self.executable: Executable | None = None  # None if the model ran untraced
        self.latest_inputs: Inputs | None = None  # for export, which traces them again
        self._compile = compile
        self._executables = ExecutableCache(runner.placement, runner.spans_processes)
        self._untraced = UntracedModel(
            program_cache.model, program_cache.loss_fn, runner, program_cache.planner.cluster
        )
        self._retries = RetryPolicy(runner)
        self.lazy = LazyDriver(program_cache, runner, self._executables, self._retries)
        self._warnings: set[str] = set()
        if compile:
            program_cache.lazy_plans.notes = (_NOT_COMPILED,)
        if runner.rounds:
            program_cache.choice.gather = runner.rounds.gather
        if program_cache.traces.original_device.type == "meta":
            # The store has put other tensors on the CPU.
            program_cache.traces.original_device = torch.device("cpu")

    def call(self, call: PipelineCall) -> Any:
        """The model's output; or for a `train_step`, the loss, having back-propagated it."""
        if is_tracing() or is_recording():
            raise Untraceable("calls another pipeline, whose output is better passed as a target")
        retries = self._retries
        with self.lock, retries.calling():
            while True:
                self.program_cache.traces.expect(retries.expected)
                python, readback = PythonRun(), Readback()
                # An attempt can still fail as it returns, in the commit that ends `calling`.
                try:
                    with (
                        python,
                        retries.undoing(),
                        self.runner.calling(call.description, call, readback),
                    ):
                        prepared, result = self._prepare_or_run(call, python, readback)
                        if prepared:
                            step = self._step(call, prepared)
                            with step.undone_on_failure(retries):
                                result = step.finish(step.forward(), python)
                        latest = call.batches[-1].inputs if call.batches else call.inputs
                        self.latest_inputs = latest.detached()
                    return result
                except Exception as error:
                    step = result = None  # type: ignore[assignment]  # frees them for a retry
                    cache = self.program_cache
                    if not retries.recover(error, cache.traces, cache.choice.model.known.probed):
                        raise

    def call_batches(self, call: PipelineCall) -> Tensor:
        """The weighted loss of a `train_steps`: under one schedule, or else batch by batch."""
        with self.lock:
            if self.program_cache.choice.demand(call) and (loss := self.call(call)) is not None:
                return loss
            losses = []
            for inputs, weight in call.batches:
                own = PipelineCall(inputs, for_loss=True, loss_scale=call.loss_scale * weight)
                losses.append(self.call(own).sum() * weight)
            return sum(losses[1:], start=losses[0])

    def _prepare_or_run(
        self, call: PipelineCall, python: PythonRun, readback: Readback
    ) -> tuple[PreparedCall | None, Any]:
        """A traced call, ready to run; or else the result of running it lazily or untraced.

        Several batches that cannot be recorded are not run, and give None.
        """
        prepared = self._prepare(call, python, readback)
        if isinstance(prepared, _Lazily):
            try:
                return None, self._run_lazily(call, prepared.reason)
            except Untraceable as error:  # at a line that its rehearsal did not reach
                refusal = str(error)
            with self.program_cache.choice.despite(call, refusal):
                prepared = self._prepare_anew(call, python)
        if isinstance(prepared, Untraced):
            return None, (None if call.batches else self._run_untraced(call, prepared))
        assert isinstance(prepared, PreparedCall)
        return prepared, None

    @contextmanager
    def running(self, what: str, inputs: Inputs, seed: StepSeed) -> Iterator[None]:
        """Surrounds an operation on a batch that runs no schedule, such as generation."""
        with self.lock, self.runner.calling(what, PipelineCall(inputs, seed), Readback()):
            if self.runner.rounds:
                self.runner.rounds.open(None, self.runner.replicas)
            yield

    def ensure_placed(
        self,
        inputs: Inputs,
        seed: StepSeed,
        for_loss: bool,
        batches: tuple[WeightedBatch, ...] = (),
    ) -> None:
        """The first time, plans for this batch, and moves each weight to its stage's device."""
        if self.runner.placement.is_placed:
            return
        traceable = with_two_rows(inputs) if self.runner.replicas else inputs
        plan_for_all = partial(self.run_on_first_process, "places the weights")
        self.place(self.program_cache.place(traceable, seed, for_loss, plan_for_all, batches))
        self.latest_inputs = (batches[0].inputs if batches else inputs).detached()

    def place(self, plan: Plan) -> None:
        """Moves each weight to its stage's device, and loads it if it has no values yet."""
        parallelism = self.program_cache.planner.parallelism
        self.plan = replace(plan, parallelism=parallelism)
        self.runner.placement.place(self.plan, self.store.place)
        if parallelism.replaces_parameters:  # The traces so far hold the old ones.
            self.program_cache = self.program_cache.without_traces()

    def run_on_first_process(self, what: str, work: Callable[[], T]) -> T:
        """The job's first process does the work, and all get its result."""
        if self.runner.rounds:
            self.runner.rounds.wait_for_all(what)
        return self.runner.world.run_on_first(what, work)

    def module_outputs(self, inputs: Inputs, seed: StepSeed) -> list[tuple[str, list[Tensor]]]:
        """What each module call of a traced model returns, joined over the micro-batches."""
        trace, point = self.program_cache.trace(inputs, seed, for_loss=False)
        if isinstance(trace, Untraced):
            return []
        returns = [(path, nodes) for path, nodes in trace.returns if path != LOSS]
        program = Program(trace, [node for _, nodes in returns for node in nodes])
        cached = CachedProgram(self.program_cache.planner.costs(program))
        call = PipelineCall(inputs, seed)
        prepared = self._plan_and_stage(call, cached, point)
        results = PipelineStep(call, prepared, self._lower(call, prepared), self.runner).forward()
        return [(path, [results[node].detach() for node in nodes]) for path, nodes in returns]

    def _prepare(
        self, call: PipelineCall, python: PythonRun, readback: Readback
    ) -> PreparedCall | _Lazily | Untraced:
        """The call's program and plan: an earlier call's, if they serve on every rank."""
        cache, rounds, replicas = self.program_cache, self.runner.rounds, self.runner.replicas
        known = None
        lazily = bool(cache.choice.reason(call) or cache.choice.demand(call))
        if not lazily:
            python.match, known = cache.find(call, readback, is_shard=bool(replicas))
            if cache.choice.is_due(python.match):
                known = None
        all_ranks_agree = rounds is None or rounds.open(known, replicas, lazily)
        return known if known and all_ranks_agree else self._prepare_anew(call, python)

    def _prepare_anew(
        self, call: PipelineCall, python: PythonRun
    ) -> PreparedCall | _Lazily | Untraced:
        """Places, chooses, traces and plans, as far as that has yet to be done."""
        self.ensure_placed(call.inputs, call.seed, call.for_loss, call.batches)
        choice = self.program_cache.choice
        if not choice.reason(call) and (demand := choice.demand(call)):
            choice.decide(call, demand)
        if reason := choice.reason(call):
            python.undo()
            return _Lazily(reason)
        if call.batches:
            return Untraced("it cannot be recorded")

        static, point = self._program(call, python)
        program = static if isinstance(static, Untraced) else static.program
        # An effect on a rare branch says nothing about the other calls of this kind.
        if not self._retries.expected and (shortfall := choice.shortfall(call, program, point)):
            python.undo()
            choice.decide(call, shortfall, program, point)
            if reason := choice.reason(call):
                return _Lazily(reason)
            static, point = self._program(call, python)
        if isinstance(static, Untraced):
            return static
        prepared = self._plan_and_stage(call, static, point)
        if self.runner.rounds and self.runner.replicas:
            self.runner.rounds.compare_shards(prepared, self.runner.replicas)
        return prepared

    def _program(
        self, call: PipelineCall, python: PythonRun
    ) -> tuple[CachedProgram | Untraced, SizePoint]:
        trace, point = self._trace(call, python)
        if isinstance(trace, Untraced):
            return trace, point
        if call.for_loss:
            check_loss(trace.loss and value(trace.loss), self.program_cache.loss_fn is not None)
        return self.program_cache.program_for(trace, call.for_loss), point

    def _trace(self, call: PipelineCall, python: PythonRun) -> tuple[Trace | Untraced, SizePoint]:
        """The call's trace, as this rank runs it, and its sizes."""
        cache, replicas = self.program_cache, self.runner.replicas

        def trace(batch: Inputs) -> tuple[Trace | Untraced, SizePoint]:
            if replicas or not python.match:
                python.undo()
                python.match = cache.match(batch, call.seed, call.for_loss)
            return cache.planner.tensor_rank_trace(python.match.trace), python.match.point

        if replicas:
            return trace_shard(replicas, call.inputs, call.seed, trace)
        return trace(call.inputs)

    def _plan_and_stage(
        self, call: PipelineCall, cached: CachedProgram, point: SizePoint
    ) -> PreparedCall:
        """Finds one plan for all ranks. A program's first plan also cuts it into stages."""
        cache, rounds = self.program_cache, self.runner.rounds
        agree = partial(rounds.agree_on_plan, cached.identify(point)) if rounds else None
        plan = cache.plan(cached, point, barrier=not call.for_loss, agree=agree)
        if cached.staged is None:
            cuts, devices = cache.planner.cuts(plan, cached.costs.names), self.runner.devices
            cached.staged = StagedProgram(cached.program, cuts, plan.ranks, devices, self._compile)
        return PreparedCall(cached, cached.staged, plan, point, call.is_self_contained)

    def _lower(self, call: PipelineCall, prepared: PreparedCall) -> Executable:
        staged, plan = prepared.staged, prepared.plan
        mode = CallMode.of(plan, linear_loss=call.for_loss and staged.program.linear)
        return self._executables.get(staged, plan, mode, replicated=bool(self.runner.replicas))

    def _step(self, call: PipelineCall, prepared: PreparedCall) -> PipelineStep:
        plan, executable = prepared.plan, self._lower(call, prepared)
        in_place = call.for_loss and self.program_cache.is_memory_tight(plan)
        step = PipelineStep(call, prepared, executable, self.runner, accumulate_in_place=in_place)
        obstacle = prepared.staged.program.obstacle if plan.microbatches == 1 else None
        self._publish(plan, executable, obstacle)
        return step

    def _run_lazily(self, call: PipelineCall, reason: str) -> Any:
        call.seed.put_back()  # so that the model's Python draws what the unsplit model's would
        outcome = self.lazy.run(call, reason, announce=partial(setattr, self, "plan"))
        self.program_cache.choice.note_success(call)
        self._publish(outcome.plan, outcome.executable, outcome.obstacle)
        return outcome.result

    def _run_untraced(self, call: PipelineCall, untraced: Untraced) -> Any:
        cache, rounds = self.program_cache, self.runner.rounds
        agree = partial(rounds.agree_on_plan, None) if rounds else None
        self._publish(cache.plan_untraced(untraced, call, agree), None, untraced.reason)
        with explaining_batch_mismatch(call.inputs), call.seed.unmanaged():
            return self._untraced.run(call, untraced.reason)

    def _publish(self, plan: Plan, executable: Executable | None, obstacle: str | None) -> None:
        """Makes these the pipeline's latest, and warns once if it overlaps less than was asked.

        `obstacle` says why there is only one micro-batch.
        """
        self.plan = plan
        self.executable = executable
        constraints = self.program_cache.planner.constraints
        message = constraints.microbatch_shortfall(plan.microbatches, obstacle)
        is_news = not (constraints.microbatches or self._warnings)
        if obstacle and is_news and len(self.runner.devices) > 1:
            message = f"one micro-batch, so its stages do not overlap: {obstacle}"
        if message and message not in self._warnings:
            self._warnings.add(message)
            warnings.warn(f"fxpipe runs {message}. print(pipe.plan) says more.", stacklevel=2)
