"""Carries out one call: finds its trace and plan, places the weights the first time, and runs."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch.colocate import colocate_model_calls
from fxpipe._torch.devices import Readback, device_guard
from fxpipe._torch.rng import StepSeed
from fxpipe.codegen.export.files import export
from fxpipe.codegen.export.package import PackageSource
from fxpipe.ir.graph import LOSS, Untraceable, value
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.program import Program
from fxpipe.ir.pytree import flatten, unflatten
from fxpipe.ir.sizes import SizePoint
from fxpipe.ir.trace import Trace, Untraced
from fxpipe.partition.plan import Plan
from fxpipe.runtime.execution.python_run import PythonRun
from fxpipe.runtime.execution.step import PipelineStep, scale
from fxpipe.runtime.program_cache import (
    CachedProgram,
    PreparedCall,
    ProgramCache,
    explaining_batch_mismatch,
)
from fxpipe.runtime.replicas.branches import trace_shard
from fxpipe.runtime.replicas.one_row import with_two_rows
from fxpipe.runtime.runners.threads import ThreadRunner
from fxpipe.runtime.side_effects.retries import RetryPolicy
from fxpipe.runtime.staged_program import StagedProgram
from fxpipe.storage.weight_store import WeightStore
from fxpipe.tracer.autograd_functions import is_tracing
from fxpipe.tracer.request import default_loss


class Engine:
    def __init__(
        self,
        program_cache: ProgramCache,
        runner: ThreadRunner,
        store: WeightStore,
        compile: bool = False,
    ) -> None:
        self.program_cache, self.runner, self.store, self._compile = (
            program_cache,
            runner,
            store,
            compile,
        )
        if (
            program_cache.traces.home.type == "meta"
        ):  # The store has put its other tensors on the CPU.
            program_cache.traces.home = torch.device("cpu")
        self.plan = program_cache.planner.placement  # of the latest call
        self.latest: Inputs | None = None  # kept for export, which traces the current mode
        self.lock = threading.RLock()
        self.is_placed, self._warned = False, set[str]()
        self._retries = RetryPolicy(runner)

    def prepare(self, inputs: Inputs, seed: StepSeed, for_loss: bool) -> None:
        """The first time, plans and moves each weight to the device of its stage."""
        if not self.is_placed:
            decide = partial(self.runner.decide, "places the weights")
            traceable = with_two_rows(inputs) if self.runner.replicas else inputs
            self.place(self.program_cache.place(traceable, seed, for_loss, decide))
            self.latest = inputs.detached()

    def place(self, plan: Plan) -> None:
        self.plan = plan = replace(plan, parallelism=self.program_cache.planner.parallelism)
        self.runner.placement.place(plan, self.store.place)
        self.is_placed = True
        if (
            self.program_cache.planner.parallelism.replaces_parameters
        ):  # which the first trace holds
            self.program_cache = self.program_cache.afresh()

    def call(self, inputs: Inputs, loss_scale: Any, seed: StepSeed) -> Any:
        """The model's output; or with a `loss_scale`, the loss, having back-propagated it."""
        if is_tracing():
            raise Untraceable("calls another pipeline, whose output is better passed as a target")
        what = "calls the pipeline" if loss_scale is None else "calls train_step"
        with self.lock, self._retries.calling():
            while True:
                self.program_cache.traces.expect(self._retries.expected)
                python, readback = PythonRun(), Readback()
                try:
                    with (
                        python,
                        self._retries.trying(),
                        self.runner.calling(what, inputs, seed, readback),
                    ):
                        return self._call(inputs, loss_scale, seed, readback, python)
                except Exception as error:
                    if not self._retries.recover(error, self.program_cache.traces):
                        raise

    def _call(
        self, inputs: Inputs, loss_scale: Any, seed: StepSeed, readback: Readback, python: PythonRun
    ) -> Any:
        for_loss = loss_scale is not None
        given = (*inputs.tensors, loss_scale)
        contained = for_loss and not any(getattr(item, "requires_grad", False) for item in given)
        is_shard = bool(self.runner.replicas)
        python.match, known = self.program_cache.find(inputs, seed, for_loss, readback, is_shard)
        known = known and replace(known, self_contained=contained)
        agreed = self.runner.agree(known)
        ready = known if agreed else self._trace_and_plan(inputs, seed, for_loss, contained, python)
        if isinstance(ready, Untraced):
            with (
                self.runner.placement.running_unsplit(ready.reason),
                explaining_batch_mismatch(inputs),
                seed.unmanaged(),
            ):
                result = self._call_untraced(inputs, loss_scale)
        else:
            assert ready
            result = self._call_traced(
                PipelineStep(ready, seed, self.runner), inputs, loss_scale, python
            )
        self.latest = inputs.detached()
        return result

    def _trace_and_plan(
        self, inputs: Inputs, seed: StepSeed, for_loss: bool, contained: bool, python: PythonRun
    ) -> PreparedCall | Untraced:
        self.prepare(inputs, seed, for_loss)
        program_cache, replicas = self.program_cache, self.runner.replicas

        def get(batch: Inputs) -> tuple[Trace | Untraced, SizePoint]:
            if replicas or not python.match:
                python.undo()
                python.match = program_cache.match(batch, seed, for_loss)
            return program_cache.planner.localise(python.match.trace), python.match.point

        trace, point = trace_shard(replicas, inputs, seed, get) if replicas else get(inputs)
        if isinstance(trace, Untraced):
            plan = program_cache.plan_untraced(trace)
            self._adopt(self.runner.settle(lambda: None, plan, lambda: plan), trace.reason)
            return trace
        if for_loss:
            _check_loss(trace.loss and value(trace.loss), program_cache.loss_fn)
        variant = program_cache.variant(trace, for_loss)
        prepared = PreparedCall(variant, self._plan(variant, point, not for_loss), point, contained)
        self.runner.compare_shards(prepared)
        return prepared

    def _call_traced(
        self, step: PipelineStep, inputs: Inputs, loss_scale: Any, python: PythonRun
    ) -> Any:
        program, trace, for_loss = step.program, step.trace, loss_scale is not None
        step.stages.in_place = for_loss and self.program_cache.is_memory_tight(step.plan)
        self._adopt(step.plan, program.obstacle if step.plan.microbatches == 1 else None)
        home = inputs.tensors[0].device if inputs.tensors else self.runner.devices[0]
        with (
            step.stages.user_code.journaled(self._retries, inputs.tensors, step.stages.in_place),
            self._undoing_gradients(step) if for_loss else nullcontext(),
        ):
            with explaining_batch_mismatch(inputs):
                results = step.forward(inputs.tensors, loss_scale)
            step.stages.user_code.check()
            kept = (results[node].to(home) for node in trace.kept)
            python.finish(map(Tensor.detach, kept) if for_loss else kept)
            if trace.loss is not None and for_loss:
                return _back_propagate(results[trace.loss], loss_scale).to(home)
        moved = {node: tensor.to(home) for node, tensor in results.items()}
        return python.output(trace, moved, step.point)

    @contextmanager
    def _undoing_gradients(self, step: PipelineStep) -> Iterator[None]:
        """Autograd gives the tail's weights their gradients before the stages have committed."""
        weights = step.trace.weights
        outside = step.supply.loans.read_outside
        early = (weight for name, weight in weights.items() if name in outside)
        before = {w: w.grad if w.grad is None else w.grad.clone() for w in early if w.is_leaf}
        try:
            yield
        except BaseException:
            if step.stages.touched_gradients:
                self.runner.uncommitted = weights
            for weight, grad in before.items():
                weight.grad = grad
            raise

    def _call_untraced(self, inputs: Inputs, loss_scale: Any) -> Any:
        args, kwargs, target = inputs.call()
        loss_fn = self.program_cache.loss_fn
        spread = len({*self.runner.devices, *(tensor.device for tensor in inputs.tensors)}) > 1
        first = self.runner.devices[0]
        with colocate_model_calls(first) if spread else device_guard(first):
            result = self.program_cache.model(*args, **kwargs)
            if loss_scale is not None:
                loss = loss_fn(result, *target) if loss_fn else default_loss(result)
                _check_loss(loss, loss_fn)
                result = _back_propagate(loss, loss_scale)
        if not spread or not inputs.tensors:
            return result
        tensors, spec = flatten(result)
        return unflatten(spec, [tensor.to(inputs.tensors[0].device) for tensor in tensors])

    def module_outputs(self, inputs: Inputs, seed: StepSeed) -> list[tuple[str, list[Tensor]]]:
        """What each module call returns inside the pipeline, joined over the micro-batches."""
        trace, point = self.program_cache.trace(inputs, seed, for_loss=False)
        if isinstance(trace, Untraced):
            return []
        returns = [(path, nodes) for path, nodes in trace.returns if path != LOSS]
        program = Program(trace, [node for _, nodes in returns for node in nodes])
        variant = CachedProgram(self.program_cache.planner.costs(program))
        prepared = PreparedCall(variant, self._plan(variant, point, barrier=True), point)
        results = PipelineStep(prepared, seed, self.runner).forward(inputs.tensors)
        return [(path, [results[node].detach() for node in nodes]) for path, nodes in returns]

    def export(self, folder: Path) -> Path:
        """The job's first process writes the package."""
        runner = self.runner
        whole = runner.placement.whole(torch.device("cpu"), to_all=False)
        with self.lock, runner.operation("exports"), whole:
            runner.decide("exports", lambda: self._export(folder))
        return folder

    def _export(self, folder: Path) -> Path:
        assert self.latest
        program_cache, inputs = self._unsplit_planning(), self.latest.without_target()
        with torch.inference_mode(False), torch.enable_grad():
            trace, point = program_cache.traces.get(inputs, None, StepSeed(), for_export=True)
            if isinstance(trace, Untraced):
                plan = program_cache.plan_untraced(trace)
                return export(folder, PackageSource(program_cache.model, inputs, None, (), plan))
            variant = program_cache.variant(trace, for_loss=False)
            plan = program_cache.describe(variant, point)
            cuts = program_cache.planner.cuts(plan, variant.costs.names)
            any_batch = program_cache.traces.holds_for_one_row(trace, inputs)
            any_mode = program_cache.traces.holds_in_other_mode(trace, inputs)
            package = PackageSource(
                program_cache.model, inputs, variant.program, cuts, plan, any_batch, any_mode
            )
            return export(folder, package)

    def _unsplit_planning(self) -> ProgramCache:
        """Traces of borrowed weights must not be kept, or the weights would stay too."""
        return self.program_cache.afresh() if self.runner.spans_processes else self.program_cache

    def _plan(self, variant: CachedProgram, point: SizePoint, barrier: bool) -> Plan:
        """One plan for all ranks. The first for a variant also compiles it."""
        settle = partial(self.runner.settle, partial(variant.identify, point))
        plan = self.program_cache.plan(variant, point, barrier, settle)
        if variant.compiled is None:
            cuts = self.program_cache.planner.cuts(plan, variant.costs.names)
            variant.compiled = StagedProgram(
                variant.program, cuts, plan.ranks, self.runner.devices, self._compile
            )
        return plan

    def _adopt(self, plan: Plan, no_overlap: str | None) -> None:
        self.plan = plan
        constraints = self.program_cache.planner.constraints
        message = constraints.microbatch_shortfall(plan.microbatches, no_overlap)
        if (
            no_overlap
            and not (constraints.microbatches or self._warned)
            and len(self.runner.devices) > 1
        ):
            message = f"one micro-batch, so its stages do not overlap: {no_overlap}"
        if message and message not in self._warned:
            self._warned.add(message)
            warnings.warn(f"fxpipe runs {message}. print(pipe.plan) says more.", stacklevel=2)


def _check_loss(loss: Any, loss_fn: Callable[..., Any] | None) -> None:
    if not hasattr(loss, "requires_grad"):
        raise ValueError(
            "loss_fn must return a tensor."
            if loss_fn
            else "The model's output is no scalar and has no `loss`, so train_step has nothing to "
            "minimise. Pass labels to the model, or loss_fn to auto_pipeline."
        )
    if any(dim != 1 for dim in loss.shape):
        raise ValueError("The loss has more than one element. Reduce it to a scalar in loss_fn.")
    if not loss.requires_grad:
        raise ValueError("The loss depends on nothing that requires gradients: unfreeze a weight.")


def _back_propagate(loss: Tensor, loss_scale: Any) -> Tensor:
    with torch.autograd.set_multithreading_enabled(False):
        scale(loss, loss_scale).backward()
    return loss.detach()
