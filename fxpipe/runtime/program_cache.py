"""Joins the tracer to the planner: for each call, a valid trace and a plan that suits its sizes."""

from __future__ import annotations

import copy
import inspect
import operator
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.fx import Node

from fxpipe._torch.devices import Readback
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.ir.trace import Trace, Untraced
from fxpipe.lazy.foreign.calls import KnownCalls
from fxpipe.partition.constraints import Constraints
from fxpipe.partition.hardware.devices import Cluster
from fxpipe.partition.microbatching import most_microbatches
from fxpipe.partition.parallelism import Parallelism
from fxpipe.partition.plan import Plan
from fxpipe.partition.planner import Planner
from fxpipe.partition.search.result import DoesNotFit
from fxpipe.passes.tensor_parallel.collectives import TensorGroup
from fxpipe.passes.tensor_parallel.tp_plan import TensorPlan
from fxpipe.runtime.cached_program import CachedProgram, PreparedCall
from fxpipe.runtime.call import PipelineCall, WeightedBatch, explaining_batch_mismatch
from fxpipe.runtime.lazy_calls.choice import LazyChoice, Shortfall
from fxpipe.runtime.lazy_calls.plans import LazyPlans, Purpose
from fxpipe.runtime.lazy_calls.recording import LazyModel
from fxpipe.runtime.lazy_calls.rehearsal import Rehearsal
from fxpipe.runtime.microbatches import dense
from fxpipe.runtime.replicas.one_row import with_one_row, with_two_rows
from fxpipe.tracer.cache import CAPACITY, TraceCache
from fxpipe.tracer.replay.lookup import TraceMatch
from fxpipe.tracer.trace import TracingStopped

MakePlan = Callable[[], Plan]


class ProgramCache:
    """A model's traces, the programs made from them, and their plans. It runs nothing.

    `device` is where to trace and to check guards: under torchrun, the rank's own.
    """

    def __init__(
        self,
        model: nn.Module,
        cluster: Cluster,
        constraints: Constraints,
        loss_fn: Callable[..., Any] | None,
        batch_axes: Mapping[str, int | None],
        parallelism: Parallelism | None = None,
        tp_plan: TensorPlan = None,
        tensor_group: TensorGroup | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.model = model
        self.loss_fn = loss_fn
        self.planner = Planner(model, cluster, constraints, parallelism, tp_plan, tensor_group)
        device = device or torch.device(cluster.devices[0].name if cluster.present else "cpu")
        shards = self.planner.parallelism.data > 1
        self._new_traces = partial(
            TraceCache, model, device, batch_axes, has_replicas=shards, cuts=constraints.split_at
        )
        self.traces = self._new_traces(self.planner.split_axes)
        lazy_model = LazyModel(model, loss_fn, batch_axes, device, KnownCalls(model))
        self.choice = LazyChoice(lazy_model, self.planner)
        self.lazy_plans = LazyPlans(self.planner, device)
        self._programs: OrderedDict[tuple[Trace, bool], CachedProgram] = OrderedDict()
        self._untraced_plans: dict[Hashable, Plan] = {}  # the latest last

    def without_traces(self, split: Container[str] | None = None) -> ProgramCache:
        """An empty cache with the same planner, and so the same placement.

        `split` names the weights that tensor parallelism divides, in place of the planner's choice.
        """
        other = copy.copy(self)
        other.traces = self._new_traces(self.planner.split_axes if split is None else split)
        other.traces.original_device = self.traces.original_device
        other._programs = OrderedDict()
        return other

    @property
    def needs_target(self) -> bool:
        """Whether `loss_fn` takes more than the model's output."""
        if self.loss_fn is None:
            return False
        loss_fn = self.loss_fn.forward if isinstance(self.loss_fn, nn.Module) else self.loss_fn
        try:
            inspect.signature(loss_fn).bind(None)
        except TypeError:
            return True
        except ValueError:  # a builtin, such as torch.mean, has no signature
            pass
        return False

    def inputs(self, args: Sequence[Any], kwargs: Mapping[str, Any], target: Any) -> Inputs:
        """The arguments of a `train_step`. Without a `loss_fn`, a target goes to the model."""
        if target is not None and self.loss_fn is None:
            if not _takes_target(self.model.forward):
                raise TypeError(
                    "Nothing takes the target: the model has no such argument, and there is no "
                    "loss_fn. Pass one, as in auto_pipeline(model, loss_fn=F.cross_entropy)."
                )
            return Inputs.of(self.model.forward, args, {**kwargs, "target": target}, None)
        return Inputs.of(self.model.forward, args, kwargs, target)

    def training_inputs(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], target: Any
    ) -> Inputs:
        """As `inputs`, for a call that must compute the loss."""
        if target is None and self.needs_target:
            raise TypeError("loss_fn takes a target as well as the output: pass target=.")
        return self.inputs(args, kwargs, target)

    def place(
        self,
        inputs: Inputs,
        seed: StepSeed,
        for_loss: bool,
        run_planner: Callable[[MakePlan], Plan] = operator.call,
        batches: tuple[WeightedBatch, ...] = (),
    ) -> Plan:
        """Makes the first plan, which decides for good which stage holds each weight.

        It plans for training if anything can be trained. `run_planner` lets one process plan for
        all, once each has traced.
        """
        trains = any(parameter.requires_grad for parameter in self.model.parameters())
        grad = trains or torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            call = PipelineCall(inputs, seed, for_loss, batches=batches)
            self.planner.placement = run_planner(self._first_plan(call))
        return self.planner.placement

    def _first_plan(self, call: PipelineCall) -> MakePlan:
        """Traces or rehearses the call, and returns what plans from that."""
        choice = self.choice
        if (demand := choice.demand(call)) and (
            make := self._first_lazy_plan(call, choice.decide(call, demand))
        ):
            return make
        if call.batches:
            call = replace(call, inputs=call.batches[0].inputs, batches=())
        try:
            with self.traces.stoppable(choice.may_skip_trace):
                static, point = self._first_program(call)
        except TracingStopped as reason:
            rehearsal = choice.decide(call, Shortfall(str(reason), microbatches=2))
            if make := self._first_lazy_plan(call, rehearsal):
                return make
            static, point = self._first_program(call)
        program = static if isinstance(static, Untraced) else static.program
        if shortfall := choice.shortfall(call, program, point):
            rehearsal = choice.decide(call, shortfall, program, point)
            if make := self._first_lazy_plan(call, rehearsal):
                if isinstance(static, CachedProgram):
                    return partial(self._plan_either, make, static, point)
                if static.error is None or (rehearsal and rehearsal.is_complete):
                    return make
        if isinstance(static, CachedProgram):
            return partial(self.plan, static, point, barrier=False)
        if static.error and self.traces.original_device.type == "meta":
            raise static.error
        return partial(self.plan_untraced, static, call)

    def _plan_either(self, make_lazy: MakePlan, cached: CachedProgram, point: SizePoint) -> Plan:
        """A trace can be cut in more places than a recording, as between two activations."""
        try:
            return make_lazy()
        except ValueError as error:
            if not isinstance(error, DoesNotFit):
                with suppress(ValueError):
                    return self.describe(cached, point)
            raise

    def _first_program(self, call: PipelineCall) -> tuple[CachedProgram | Untraced, SizePoint]:
        try:
            trace, point = self.trace(call.inputs, call.seed, call.for_loss)
        except Exception as error:
            if (failure := self.traces.unchecked_failure) is None:
                raise
            # With no weights to run it on, the error may be the user's or only the tracer's.
            return Untraced(failure.reason, error), {}
        if isinstance(trace, Untraced):
            return trace, point
        cached = self.program_for(trace, trace.loss is not None and call.for_loss)
        if len(cached.program.units) >= len(self.planner.cluster) or not trace.opaque:
            return cached, point
        untraced = Untraced("too much of it runs inside opaque calls")
        self.traces.replace_latest(untraced)
        return untraced, point

    def _first_lazy_plan(self, call: PipelineCall, rehearsal: Rehearsal | None) -> MakePlan | None:
        """What plans for the call, if it is to run lazily."""
        if (reason := self.choice.reason(call)) is None:
            return None
        if rehearsal is None:
            return partial(self.plan_untraced, Untraced(reason), call)
        purpose = Purpose(reason, barrier=False, stateful=rehearsal.writes_weights)
        return partial(self.lazy_plans.first, rehearsal.graph, purpose)

    def trace(
        self, inputs: Inputs, seed: StepSeed, for_loss: bool
    ) -> tuple[Trace | Untraced, SizePoint]:
        """A trace that holds for these inputs, as this rank runs it, and the inputs' sizes."""
        loss_fn = self.loss_fn if for_loss else None
        with explaining_batch_mismatch(inputs):
            trace, point = self.traces.get(inputs, loss_fn, seed, for_loss)
        return self.planner.tensor_rank_trace(trace), point

    def match(self, inputs: Inputs, seed: StepSeed, for_loss: bool) -> TraceMatch:
        """As `trace`, for a call that will run: what the model's Python has written is kept."""
        with explaining_batch_mismatch(inputs):
            return self.traces.match(inputs, self.loss_fn if for_loss else None, seed, for_loss)

    def find(
        self, call: PipelineCall, readback: Readback, is_shard: bool
    ) -> tuple[TraceMatch | None, PreparedCall | None]:
        """An earlier call's trace that holds for this one, and its plan and stages if they serve.

        It neither traces nor plans. It waits for `readback` once, for guards and token masks.
        """
        inputs, for_loss = call.inputs, call.for_loss
        traceable = with_two_rows(inputs) if is_shard else inputs
        candidates: dict[Trace | Untraced, PreparedCall] = {}

        def prepare(candidate: Trace, point: SizePoint, speculative: bool) -> None:
            """Is called for each trace that may match, before its guards' values are known."""
            trace = self.planner.tensor_rank_trace(candidate)
            candidates.pop(candidate, None)  # it was prepared for other sizes
            if not isinstance(trace, Trace) or (trace, for_loss) not in self._programs:
                return
            cached = self.program_for(trace, for_loss)
            if traceable is not inputs:
                point = with_one_row(trace, point)
            plan, staged = cached.known_plan(point, barrier=not for_loss), cached.staged
            if plan and staged:
                tensors, device = list(map(dense, inputs.tensors)), self.traces.device
                masks = staged.token_masks.start(tensors, point, device, readback, speculative)
                candidates[candidate] = PreparedCall(
                    cached, staged, plan, point, call.is_self_contained, masks
                )

        loss_fn = self.loss_fn if for_loss else None
        with explaining_batch_mismatch(inputs):
            found = self.traces.find(traceable, loss_fn, call.seed, for_loss, readback, prepare)
        readback.wait()
        return found, candidates.get(found.trace) if found else None

    def program_for(self, trace: Trace, for_loss: bool) -> CachedProgram:
        """The program that computes a trace's outputs, or with `for_loss`, only its loss."""
        key = trace, for_loss
        if key not in self._programs:
            results = [] if for_loss else [leaf for leaf in trace.results if isinstance(leaf, Node)]
            program = Program(trace, results, trace.loss if for_loss else None)
            self._programs[key] = CachedProgram(self.planner.costs(program))
        self._programs.move_to_end(key)
        if len(self._programs) > CAPACITY:
            self._programs.popitem(last=False)
        return self._programs[key]

    def plan(
        self,
        cached: CachedProgram,
        point: SizePoint,
        barrier: bool,
        agree: Callable[[Plan | None, MakePlan], Plan] | None = None,
    ) -> Plan:
        """A program's plan for these sizes. With `barrier`, all forward actions come first.

        `agree` chooses for all processes, from the cached plan, if any, and a maker of a new one.
        """
        backward = cached.has_gradients
        make = partial(self.planner.plan, cached.costs, point, backward, barrier and backward)
        known = cached.known_plan(point, barrier)
        plan = agree(known, make) if agree else known or make()
        cached.keep_plan(point, barrier, plan)
        return plan

    def plan_untraced(
        self,
        model: Untraced,
        call: PipelineCall,
        agree: Callable[[Plan | None, MakePlan], Plan] | None = None,
    ) -> Plan:
        """The plan for a call that runs the model's own code. `agree` is as in `plan`."""
        shapes = tuple(tensor.shape for tensor in call.inputs.tensors)
        key = model.reason, shapes, call.for_loss, torch.is_grad_enabled()
        inputs = None if call.batches else call.inputs
        loss_fn = self.loss_fn if call.for_loss else None
        make = partial(self.planner.plan_untraced, model, inputs, loss_fn)
        known = self._untraced_plans.pop(key, None)
        plan = self._untraced_plans[key] = agree(known, make) if agree else known or make()
        if len(self._untraced_plans) > CAPACITY:
            del self._untraced_plans[next(iter(self._untraced_plans))]
        return plan

    def describe(self, cached: CachedProgram, point: SizePoint) -> Plan:
        """Where a program's nodes fall, for code that runs it on the whole batch at once."""
        unlimited = copy.copy(self.planner)
        unlimited.constraints = replace(self.planner.constraints, memory_limit=2**62)
        try:
            most_microbatches(cached.program, point, unlimited.constraints)
        except ValueError:  # only a recorded call can have them
            unlimited.constraints = replace(unlimited.constraints, microbatches=None)
        unlimited.measures = self.planner.placement is None  # or else the cuts are fixed already
        return unlimited.plan(cached.costs, point, cached.has_gradients, barrier=False)

    def is_memory_tight(self, plan: Plan) -> bool:
        return self.planner.is_memory_tight(plan)


def _takes_target(forward: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(forward).parameters.values()
    except ValueError:  # compiled code has no signature
        return True
    return any(p.name == "target" or p.kind is p.VAR_KEYWORD for p in parameters)
