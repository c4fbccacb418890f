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

from fxpipe.codegen.export import export
from fxpipe.codegen.package import PackageSource
from fxpipe.colocate import following_devices
from fxpipe.partition.plan import Plan
from fxpipe.randomness import StepSeed
from fxpipe.runtime.compiled import Compiled
from fxpipe.runtime.crew import Crew
from fxpipe.runtime.distributed.branches import trace_shard
from fxpipe.runtime.one_row import with_two_rows
from fxpipe.runtime.planning import Planning, Prepared, Variant, explaining
from fxpipe.runtime.python_run import PythonRun
from fxpipe.runtime.retries import Retries
from fxpipe.runtime.step import Step, scale
from fxpipe.storage.store import Store
from fxpipe.tracer import Inputs, Program, Trace, Untraced
from fxpipe.tracer.functions import is_tracing
from fxpipe.tracer.graph import LOSS, Untraceable, value
from fxpipe.tracer.sizes import Point
from fxpipe.tracer.structure import build, flatten
from fxpipe.tracer.subject import default_loss
from fxpipe.transfers import Readback, device_guard


class Engine:
    def __init__(self, planning: Planning, crew: Crew, store: Store, compile: bool = False) -> None:
        self.planning, self.crew, self.store, self._compile = planning, crew, store, compile
        if planning.traces.home.type == "meta":  # The store has put its other tensors on the CPU.
            planning.traces.home = torch.device("cpu")
        self.plan = planning.planner.placement  # of the latest call
        self.latest: Inputs | None = None  # kept for export, which traces the current mode
        self.lock = threading.RLock()
        self.is_placed, self._warned = False, set[str]()
        self._retries = Retries(crew)

    def prepare(self, inputs: Inputs, seed: StepSeed, for_loss: bool) -> None:
        """The first time, plans and moves each weight to the device of its stage."""
        if not self.is_placed:
            decide = partial(self.crew.decide, "places the weights")
            traceable = with_two_rows(inputs) if self.crew.replicas else inputs
            self.place(self.planning.place(traceable, seed, for_loss, decide))
            self.latest = inputs.detached()

    def place(self, plan: Plan) -> None:
        self.plan = plan = replace(plan, parallelism=self.planning.planner.parallelism)
        self.crew.residence.place(plan)
        owners = self.crew.residence.owners
        self.store.place({name: self.crew.devices[rank] for name, rank in owners.items()})
        self.is_placed = True
        if self.planning.planner.parallelism.replaces_parameters:  # which the first trace holds
            self.planning = self.planning.afresh()

    def call(self, inputs: Inputs, loss_scale: Any, seed: StepSeed) -> Any:
        """The model's output; or with a `loss_scale`, the loss, having back-propagated it."""
        if is_tracing():
            raise Untraceable("calls another pipeline, whose output is better passed as a target")
        what = "calls the pipeline" if loss_scale is None else "calls train_step"
        with self.lock, self._retries.calling():
            while True:
                self.planning.traces.expect(self._retries.expected)
                python, readback = PythonRun(), Readback()
                try:
                    with (
                        python,
                        self._retries.trying(),
                        self.crew.calling(what, inputs, seed, readback),
                    ):
                        return self._call(inputs, loss_scale, seed, readback, python)
                except Exception as error:
                    if not self._retries.recover(error, self.planning.traces):
                        raise

    def _call(
        self, inputs: Inputs, loss_scale: Any, seed: StepSeed, readback: Readback, python: PythonRun
    ) -> Any:
        for_loss = loss_scale is not None
        given = (*inputs.tensors, loss_scale)
        contained = for_loss and not any(getattr(item, "requires_grad", False) for item in given)
        is_shard = bool(self.crew.replicas)
        python.match, known = self.planning.find(inputs, seed, for_loss, readback, is_shard)
        known = known and replace(known, self_contained=contained)
        agreed = self.crew.agree(known)
        ready = known if agreed else self._trace_and_plan(inputs, seed, for_loss, contained, python)
        if isinstance(ready, Untraced):
            with (
                self.crew.residence.running_whole(ready.reason),
                explaining(inputs),
                seed.unmanaged(),
            ):
                result = self._call_untraced(inputs, loss_scale)
        else:
            assert ready
            result = self._call_traced(Step(ready, seed, self.crew), inputs, loss_scale, python)
        self.latest = inputs.detached()
        return result

    def _trace_and_plan(
        self, inputs: Inputs, seed: StepSeed, for_loss: bool, contained: bool, python: PythonRun
    ) -> Prepared | Untraced:
        self.prepare(inputs, seed, for_loss)
        planning, replicas = self.planning, self.crew.replicas

        def get(batch: Inputs) -> tuple[Trace | Untraced, Point]:
            if replicas or not python.match:
                python.undo()
                python.match = planning.match(batch, seed, for_loss)
            return planning.planner.localise(python.match.trace), python.match.point

        trace, point = trace_shard(replicas, inputs, seed, get) if replicas else get(inputs)
        if isinstance(trace, Untraced):
            plan = planning.plan_untraced(trace)
            self._adopt(self.crew.settle(lambda: None, plan, lambda: plan), trace.reason)
            return trace
        if for_loss:
            _check_loss(trace.loss and value(trace.loss), planning.loss_fn)
        variant = planning.variant(trace, for_loss)
        prepared = Prepared(variant, self._plan(variant, point, not for_loss), point, contained)
        self.crew.compare_shards(prepared)
        return prepared

    def _call_traced(self, step: Step, inputs: Inputs, loss_scale: Any, python: PythonRun) -> Any:
        program, trace, for_loss = step.program, step.trace, loss_scale is not None
        step.stages.in_place = for_loss and self.planning.is_tight(step.plan)
        self._adopt(step.plan, program.obstacle if step.plan.microbatches == 1 else None)
        home = inputs.tensors[0].device if inputs.tensors else self.crew.devices[0]
        with (
            step.stages.user_code.journaled(self._retries, inputs.tensors, step.stages.in_place),
            self._undoing_gradients(step) if for_loss else nullcontext(),
        ):
            with explaining(inputs):
                results = step.forward(inputs.tensors, loss_scale)
            step.stages.user_code.check()
            kept = (results[node].to(home) for node in trace.kept)
            python.finish(map(Tensor.detach, kept) if for_loss else kept)
            if trace.loss is not None and for_loss:
                return _back_propagate(results[trace.loss], loss_scale).to(home)
        moved = {node: tensor.to(home) for node, tensor in results.items()}
        return python.output(trace, moved, step.point)

    @contextmanager
    def _undoing_gradients(self, step: Step) -> Iterator[None]:
        """Autograd gives the tail's weights their gradients before the stages have committed."""
        weights = step.trace.weights
        outside = step.supply.loans.read_outside
        early = (weight for name, weight in weights.items() if name in outside)
        before = {w: w.grad if w.grad is None else w.grad.clone() for w in early if w.is_leaf}
        try:
            yield
        except BaseException:
            if step.stages.touched_gradients:
                self.crew.uncommitted = weights
            for weight, grad in before.items():
                weight.grad = grad
            raise

    def _call_untraced(self, inputs: Inputs, loss_scale: Any) -> Any:
        args, kwargs, target = inputs.call()
        loss_fn = self.planning.loss_fn
        spread = len({*self.crew.devices, *(tensor.device for tensor in inputs.tensors)}) > 1
        first = self.crew.devices[0]
        with following_devices(first) if spread else device_guard(first):
            result = self.planning.model(*args, **kwargs)
            if loss_scale is not None:
                loss = loss_fn(result, *target) if loss_fn else default_loss(result)
                _check_loss(loss, loss_fn)
                result = _back_propagate(loss, loss_scale)
        if not spread or not inputs.tensors:
            return result
        tensors, spec = flatten(result)
        return build(spec, [tensor.to(inputs.tensors[0].device) for tensor in tensors])

    def module_outputs(self, inputs: Inputs, seed: StepSeed) -> list[tuple[str, list[Tensor]]]:
        """What each module call returns inside the pipeline, joined over the micro-batches."""
        trace, point = self.planning.trace(inputs, seed, for_loss=False)
        if isinstance(trace, Untraced):
            return []
        returns = [(path, nodes) for path, nodes in trace.returns if path != LOSS]
        program = Program(trace, [node for _, nodes in returns for node in nodes])
        variant = Variant(self.planning.planner.costs(program))
        prepared = Prepared(variant, self._plan(variant, point, barrier=True), point)
        results = Step(prepared, seed, self.crew).forward(inputs.tensors)
        return [(path, [results[node].detach() for node in nodes]) for path, nodes in returns]

    def export(self, folder: Path) -> Path:
        """The job's first process writes the package."""
        crew = self.crew
        whole = crew.residence.whole(torch.device("cpu"), to_all=False)
        with self.lock, crew.operation("exports"), whole:
            crew.decide("exports", lambda: self._export(folder))
        return folder

    def _export(self, folder: Path) -> Path:
        assert self.latest
        planning, inputs = self._unsplit_planning(), self.latest.without_target()
        with torch.inference_mode(False), torch.enable_grad():
            trace, point = planning.traces.get(inputs, None, StepSeed(), for_export=True)
            if isinstance(trace, Untraced):
                plan = planning.plan_untraced(trace)
                return export(folder, PackageSource(planning.model, inputs, None, (), plan))
            variant = planning.variant(trace, for_loss=False)
            plan = planning.describe(variant, point)
            cuts = planning.planner.cuts(plan, variant.costs.names)
            any_batch = planning.traces.holds_for_one_row(trace, inputs)
            any_mode = planning.traces.holds_in_other_mode(trace, inputs)
            package = PackageSource(
                planning.model, inputs, variant.program, cuts, plan, any_batch, any_mode
            )
            return export(folder, package)

    def _unsplit_planning(self) -> Planning:
        """Traces of borrowed weights must not be kept, or the weights would stay too."""
        return self.planning.afresh() if self.crew.spans_processes else self.planning

    def _plan(self, variant: Variant, point: Point, barrier: bool) -> Plan:
        """One plan for all ranks. The first for a variant also compiles it."""
        settle = partial(self.crew.settle, partial(variant.identify, point))
        plan = self.planning.plan(variant, point, barrier, settle)
        if variant.compiled is None:
            cuts = self.planning.planner.cuts(plan, variant.costs.names)
            variant.compiled = Compiled(
                variant.program, cuts, plan.ranks, self.crew.devices, self._compile
            )
        return plan

    def _adopt(self, plan: Plan, no_overlap: str | None) -> None:
        self.plan = plan
        pins = self.planning.planner.pins
        message = pins.shortfall(plan.microbatches, no_overlap)
        if no_overlap and not (pins.microbatches or self._warned) and len(self.crew.devices) > 1:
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
