"""Carries out a call: finds its trace and its plan, lowers the plan, and runs the step."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxpipe._torch.devices import Readback
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.graph import LOSS, Untraceable, value
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.ir.trace import Trace, Untraced
from fxpipe.partition.plan import Plan
from fxpipe.runtime.cached_program import CachedProgram, PreparedCall
from fxpipe.runtime.call import PipelineCall, explaining_batch_mismatch
from fxpipe.runtime.execution.loss import check_loss
from fxpipe.runtime.execution.python_run import PythonRun
from fxpipe.runtime.execution.step import PipelineStep
from fxpipe.runtime.execution.untraced import run_untraced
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
        self._retries = RetryPolicy(runner)
        self._warnings: set[str] = set()
        if program_cache.traces.original_device.type == "meta":
            # The store has put other tensors on the CPU.
            program_cache.traces.original_device = torch.device("cpu")

    def call(self, call: PipelineCall) -> Any:
        """The model's output; or for a `train_step`, the loss, having back-propagated it."""
        if is_tracing():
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
                        prepared = self._prepare(call, python, readback)
                        if isinstance(prepared, Untraced):
                            result = self._run_untraced(call, prepared)
                        else:
                            step = self._step(call, prepared)
                            with step.undone_on_failure(retries):
                                result = step.finish(step.forward(), python)
                        self.latest_inputs = call.inputs.detached()
                    return result
                except Exception as error:
                    result = step = None  # the next attempt may need their memory
                    if not retries.recover(error, self.program_cache.traces):
                        raise

    @contextmanager
    def running(self, what: str, inputs: Inputs, seed: StepSeed) -> Iterator[None]:
        """Surrounds an operation on a batch that runs no schedule, such as generation."""
        with self.lock, self.runner.calling(what, PipelineCall(inputs, seed), Readback()):
            if self.runner.rounds:
                self.runner.rounds.open(None, self.runner.replicas)
            yield

    def ensure_placed(self, inputs: Inputs, seed: StepSeed, for_loss: bool) -> None:
        """The first time, plans for this batch, and moves each weight to its stage's device."""
        if self.runner.placement.is_placed:
            return
        traceable = with_two_rows(inputs) if self.runner.replicas else inputs
        plan_for_all = partial(self.run_on_first_process, "places the weights")
        self.place(self.program_cache.place(traceable, seed, for_loss, plan_for_all))
        self.latest_inputs = inputs.detached()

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
        """What each module call returns inside the pipeline, joined over the micro-batches."""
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
    ) -> PreparedCall | Untraced:
        """The call's program and plan: an earlier call's, if they serve on every rank."""
        rounds, replicas = self.runner.rounds, self.runner.replicas
        python.match, known = self.program_cache.find(call, readback, is_shard=bool(replicas))
        all_ranks_agree = rounds is None or rounds.open(known, replicas)
        if known and all_ranks_agree:
            return known

        self.ensure_placed(call.inputs, call.seed, call.for_loss)
        trace, point = self._trace(call, python)
        if isinstance(trace, Untraced):
            return trace
        if call.for_loss:
            check_loss(trace.loss and value(trace.loss), self.program_cache.loss_fn is not None)
        cached = self.program_cache.program_for(trace, call.for_loss)
        prepared = self._plan_and_stage(call, cached, point)
        if rounds and replicas:
            rounds.compare_shards(prepared, replicas)
        return prepared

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

    def _run_untraced(self, call: PipelineCall, untraced: Untraced) -> Any:
        cache, runner = self.program_cache, self.runner
        plan = own_plan = cache.plan_untraced(untraced)
        if runner.rounds:
            plan = runner.rounds.agree_on_plan(None, own_plan, lambda: own_plan)
        self._publish(plan, None, untraced.reason)
        with (
            runner.placement.running_unsplit(untraced.reason),
            explaining_batch_mismatch(call.inputs),
            call.seed.unmanaged(),
        ):
            return run_untraced(cache.model, cache.loss_fn, call, runner.devices)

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
