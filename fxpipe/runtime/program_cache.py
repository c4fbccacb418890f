"""Joins the tracer to the planner: for each call, a valid trace and a plan that suits its size."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from operator import call
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from fxpipe._torch.devices import Readback
from fxpipe._torch.export_support import GuardError
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.graph import value
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.ir.trace import Trace, Untraced
from fxpipe.partition.cost.program_costs import ProgramCosts
from fxpipe.partition.hardware.resolve import Cluster, parse_bytes
from fxpipe.partition.parallelism import Parallelism
from fxpipe.partition.plan import Plan
from fxpipe.partition.planner import Constraints, Planner
from fxpipe.passes.tensor_parallel.collectives import TensorGroup
from fxpipe.passes.tensor_parallel.tp_plan import TensorPlan
from fxpipe.runtime.consistency import program_digest
from fxpipe.runtime.microbatches import dense
from fxpipe.runtime.replicas.one_row import with_one_row, with_two_rows
from fxpipe.runtime.staged_program import StagedProgram
from fxpipe.tracer.cache import CAPACITY, TraceCache
from fxpipe.tracer.replay.lookup import TraceMatch

_PLANS = 64  # kept for each program
Make = Callable[[], Plan]


def _alone(known: Plan | None, make: Make) -> Plan:
    return known or make()


@dataclass(eq=False)
class CachedProgram:
    """One program, with its plans, and whatever the runtime compiles for it."""

    costs: ProgramCosts
    plans: OrderedDict[Any, tuple[SizePoint, Plan]] = field(default_factory=OrderedDict)
    compiled: Any = None

    @property
    def program(self) -> Program:
        return self.costs.program

    @cached_property
    def digest(self) -> int:
        return program_digest(self.program)

    def identify(self, point: SizePoint) -> tuple[Any, ...]:
        """Equal on two ranks that would run the same step."""
        return self.digest, *sorted(point.items())


@dataclass(frozen=True)
class PreparedCall:
    """All that a call needs before it can run."""

    variant: CachedProgram
    plan: Plan
    point: SizePoint
    self_contained: bool = False  # a train_step, none of whose arguments needs a gradient
    masks: Mapping[Node, Tensor] = field(default_factory=dict)  # of tokens, if on the host already

    @cached_property
    def alone(self) -> bool:
        """Whether a backward pass follows at once, and reaches nothing but this call's weights."""
        weights = self.variant.program.trace.weights.values()
        return self.self_contained and all(weight.is_leaf for weight in weights)

    @property
    def compiled(self) -> StagedProgram:
        return self.variant.compiled

    @property
    def digest(self) -> tuple[Any, ...]:
        return self.variant.identify(self.point)


class ProgramCache:
    def __init__(
        self,
        model: nn.Module,
        cluster: Cluster,
        constraints: Constraints,
        loss_fn: Callable[..., Any] | None,
        batch_axes: Mapping[str, int | None],
        parallelism: Parallelism | None = None,
        tp_plan: TensorPlan = None,
        team: TensorGroup | None = None,
        device: torch.device | None = None,
    ) -> None:
        """`device` is where to trace and to check guards: under torchrun, the rank's own."""
        self.model, self.loss_fn = model, loss_fn
        self.planner = Planner(model, cluster, constraints, parallelism, tp_plan, team)
        device = device or torch.device(cluster.devices[0].name if cluster.present else "cpu")
        shards = self.planner.parallelism.data > 1
        self._new_traces = partial(
            TraceCache, model, device, batch_axes, shards=shards, cuts=constraints.split_at
        )
        self.traces = self._new_traces(self.planner.split_axes)
        self._variants: OrderedDict[tuple[Trace, bool], CachedProgram] = OrderedDict()
        self._untraced: weakref.WeakKeyDictionary[Untraced, Plan] = weakref.WeakKeyDictionary()

    def afresh(self, split: Container[str] | None = None) -> ProgramCache:
        """The same placement, with no traces yet. `split` names other weights as divided."""
        other, split = copy.copy(self), self.planner.split_axes if split is None else split
        other.traces, other._variants = self._new_traces(split), OrderedDict()
        other.traces.home = self.traces.home
        return other

    @property
    def needs_target(self) -> bool:
        loss_fn = self.loss_fn.forward if isinstance(self.loss_fn, nn.Module) else self.loss_fn
        try:
            return loss_fn is not None and not inspect.signature(loss_fn).bind(None)
        except TypeError:
            return True
        except ValueError:  # a builtin, such as torch.mean, has no signature
            return False

    def inputs(self, args: Any, kwargs: Mapping[str, Any], target: Any) -> Inputs:
        """Without a `loss_fn`, a target can only be meant for the model."""
        if target is not None and self.loss_fn is None:
            if not _takes_target(self.model.forward):
                raise TypeError(
                    "Nothing takes the target: the model has no such argument, and there is no "
                    "loss_fn. Pass one, as in auto_pipeline(model, loss_fn=F.cross_entropy)."
                )
            kwargs, target = {**kwargs, "target": target}, None
        return Inputs.of(self.model.forward, args, kwargs, target)

    def place(
        self, inputs: Inputs, seed: StepSeed, for_loss: bool, decide: Callable[[Make], Plan] = call
    ) -> Plan:
        """Decides which stage holds each weight: for training, if anything can be trained.

        `decide` lets one process plan for all.
        """
        trains = any(parameter.requires_grad for parameter in self.model.parameters())
        grad = trains or torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            self.planner.placement = decide(self._first_plan(inputs, seed, for_loss))
        return self.planner.placement

    def _first_plan(self, inputs: Inputs, seed: StepSeed, for_loss: bool) -> Make:
        trace, point = self.trace(inputs, seed, for_loss)
        if isinstance(trace, Trace):
            variant = self.variant(trace, trace.loss is not None and for_loss)
            if len(variant.program.units) >= len(self.planner.cluster) or not trace.opaque:
                return partial(self.plan, variant, point, barrier=False)
            trace = Untraced("too much of it runs inside opaque calls")
            self.traces.replace_latest(trace)
        return partial(self.plan_untraced, trace)

    def trace(
        self, inputs: Inputs, seed: StepSeed, for_loss: bool
    ) -> tuple[Trace | Untraced, SizePoint]:
        with explaining_batch_mismatch(inputs):
            made, point = self.traces.get(
                inputs, self.loss_fn if for_loss else None, seed, for_loss
            )
        return self.planner.localise(made), point

    def match(self, inputs: Inputs, seed: StepSeed, for_loss: bool) -> TraceMatch:
        """As `trace`, for a call that is going to run."""
        with explaining_batch_mismatch(inputs):
            return self.traces.match(inputs, self.loss_fn if for_loss else None, seed, for_loss)

    def find(
        self, inputs: Inputs, seed: StepSeed, for_loss: bool, readback: Readback, is_shard: bool
    ) -> tuple[TraceMatch | None, PreparedCall | None]:
        """The trace of an earlier call that holds for this one, and what was planned and compiled
        for it, if that serves too."""
        traceable = with_two_rows(inputs) if is_shard else inputs
        candidates: dict[Trace, PreparedCall] = {}

        def prepare(made: Trace, point: SizePoint, speculative: bool) -> None:
            trace = self.planner.localise(made)
            candidates.pop(made, None)  # found with other numbers
            if not isinstance(trace, Trace) or (trace, for_loss) not in self._variants:
                return
            variant = self.variant(trace, for_loss)
            point = point if traceable is inputs else with_one_row(trace, point)
            key, _, plan = _known_plan(variant, point, barrier=not for_loss)
            if plan and variant.compiled:
                variant.plans.move_to_end(key)
                tensors, start = (
                    list(map(dense, inputs.tensors)),
                    variant.compiled.token_masks.start,
                )
                masks = start(tensors, point, self.traces.device, readback, speculative)
                candidates[made] = PreparedCall(variant, plan, point, masks=masks)

        loss_fn = self.loss_fn if for_loss else None
        with explaining_batch_mismatch(inputs):
            found = self.traces.find(traceable, loss_fn, seed, for_loss, readback, prepare)
        readback.wait()
        return found, candidates.get(found.trace) if found else None  # type: ignore[arg-type]

    def variant(self, trace: Trace, for_loss: bool) -> CachedProgram:
        """For the loss alone, outputs that nobody reads are never computed."""
        if (key := (trace, for_loss)) not in self._variants:
            results = [] if for_loss else [leaf for leaf in trace.results if isinstance(leaf, Node)]
            program = Program(trace, results, trace.loss if for_loss else None)
            self._variants[key] = CachedProgram(self.planner.costs(program))
        return _recent(self._variants, key, CAPACITY)

    def is_memory_tight(self, plan: Plan) -> bool:
        """Whether a second copy of the gradients, at most half of a peak, might not fit."""
        limit = self.planner.constraints.memory_limit
        limits = (
            parse_bytes(limit) if limit else d.available for d in self.planner.cluster.devices
        )
        return any(1.5 * peak > room for peak, room in zip(plan.peak_bytes, limits, strict=True))

    def plan_untraced(self, model: Untraced) -> Plan:
        if model not in self._untraced:
            self._untraced[model] = self.planner.plan_untraced(model)
        return self._untraced[model]

    def describe(self, variant: CachedProgram, point: SizePoint) -> Plan:
        """Where a program's nodes fall, for code that runs it on the whole batch at once."""
        unlimited = copy.copy(self.planner)
        unlimited.constraints = replace(self.planner.constraints, memory_limit=2**62)
        unlimited.measures = self.planner.placement is None  # or else the cuts are settled
        return unlimited.plan(variant.costs, point, _has_gradients(variant.program), barrier=False)

    def plan(
        self,
        variant: CachedProgram,
        point: SizePoint,
        barrier: bool,
        settle: Callable[[Plan | None, Make], Plan] = _alone,
    ) -> Plan:
        """`barrier`: the caller starts the backward pass, so every forward pass comes first."""
        backward = _has_gradients(variant.program)
        key, sizes, known = _known_plan(variant, point, barrier)
        make = partial(self.planner.plan, variant.costs, point, backward, barrier and backward)
        variant.plans[key] = sizes, settle(known, make)
        return _recent(variant.plans, key, _PLANS)[1]


def _known_plan(
    variant: CachedProgram, point: SizePoint, barrier: bool
) -> tuple[Any, SizePoint, Plan | None]:
    """The key of a call's plan, the sizes that it is for, and the plan if there is one yet."""
    trace = variant.program.trace
    symbol, backward = trace.batching.symbol, _has_gradients(variant.program)
    # A plan serves for lengths down to half of the one that it was made for.
    names = [s.name for s in trace.sizes.independent if s != symbol]
    rows = point[symbol.name] if symbol is not None else 1
    key = barrier and backward, rows, *((point[name] - 1).bit_length() for name in names)
    sizes, known = variant.plans.get(key, (point, None))
    if any(point[name] > sizes[name] for name in names):
        return key, point, None
    return key, sizes, known


def _has_gradients(program: Program) -> bool:
    return program.trace.context.grad and any(value(n).requires_grad for n in program.joined)


def _recent(cache: OrderedDict[Any, Any], key: Any, capacity: int) -> Any:
    cache.move_to_end(key)
    while len(cache) > capacity:
        cache.popitem(last=False)
    return cache[key]


@contextmanager
def explaining_batch_mismatch(inputs: Inputs) -> Iterator[None]:
    """A model's own error for inputs of different heights seldom says that this is the cause."""
    try:
        yield
    except GuardError:  # fxpipe's own, which the caller acts on
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        batch_size_mismatch = inputs.batch_size_mismatch()
        if batch_size_mismatch and any(word in str(error) for word in ("size", "shape", "bounds")):
            raise ValueError(
                f"The model failed ({error}), and {batch_size_mismatch}. Give each input the same "
                "number of rows."
            ) from error
        raise


def _takes_target(forward: Callable[..., Any]) -> bool:
    try:
        parameters = inspect.signature(forward).parameters.values()
    except ValueError:  # compiled code has no signature
        return True
    return any(p.name == "target" or p.kind is p.VAR_KEYWORD for p in parameters)
