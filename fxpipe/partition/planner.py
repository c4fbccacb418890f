"""The planner: from a traced program to a `Plan`, by way of its costs and a search."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from fxpipe._text import parse_bytes
from fxpipe.ir.graph import info
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.ir.trace import Trace, Untraced
from fxpipe.lazy.division.result import Division
from fxpipe.lazy.graph import Value
from fxpipe.opaque.module import OpaqueModule
from fxpipe.partition.blocks import merge_runs
from fxpipe.partition.constraints import Constraints, cuts_matching
from fxpipe.partition.cost.chain import Chain
from fxpipe.partition.cost.lazy_calls import CallCosts, Corrections
from fxpipe.partition.cost.lazy_costs import LazyCosts
from fxpipe.partition.cost.profile import DeviceProfile
from fxpipe.partition.cost.program_costs import ProgramCosts
from fxpipe.partition.hardware.devices import Cluster
from fxpipe.partition.hardware.free_memory import with_free_memory
from fxpipe.partition.microbatching import microbatch_notes, most_microbatches
from fxpipe.partition.parallelism import Parallelism
from fxpipe.partition.plan import Plan
from fxpipe.partition.search.driver import search
from fxpipe.partition.search.request import SearchRequest
from fxpipe.partition.search.result import DoesNotFit
from fxpipe.partition.untraced.chain import ModuleChain
from fxpipe.passes.manager import When, run_passes
from fxpipe.passes.tensor_parallel import TensorParallelContext, unshardable_weights
from fxpipe.passes.tensor_parallel.collectives import TensorGroup
from fxpipe.passes.tensor_parallel.tp_plan import TensorPlan, WeightSharding, read_tp_plan

# The least gain to be believed on real hardware: from measured costs, and for a step that is too
# short to be worth measuring.
_TOLERANCE = 0.02
_ROUGH_TOLERANCE = 0.15
# Shares of a memory limit to leave for what the estimate does not count: kernels' workspace,
# message buffers and the traces themselves. The largest that leaves a plan is used.
_RESERVES = (0.17, 0.12, 0.08, 0.04)


class Planner:
    """Makes the plans of one model.

    The first plan decides which stage holds each weight, and the caller stores it as `placement`.
    Later plans keep that, and decide again only what may follow the batch: micro-batches, schedule
    and recomputation. `cluster` has the ranks of one pipeline, and a call is one replica's.
    """

    measures = True  # whether to time the calls that have not been timed yet

    def __init__(
        self,
        model: nn.Module,
        cluster: Cluster,
        constraints: Constraints,
        parallelism: Parallelism | None = None,
        tp_plan: TensorPlan = None,
        tensor_group: TensorGroup | None = None,
    ) -> None:
        constraints.check(model, cluster)
        self.model = model
        self.cluster = cluster
        self.constraints = constraints
        self.placement = constraints.plan  # the plan whose stages hold the weights
        self._profiles = {device: DeviceProfile(device, cluster) for device in cluster.devices}
        self._corrections: Corrections = {}  # for recorded graphs
        self.parallelism = constraints.parallelism(parallelism)
        size = self.parallelism.tensor
        self._tensor_group = tensor_group or TensorGroup(size, 0)
        self._sharding = WeightSharding(size)
        if size > 1 and not constraints.plan:
            self._sharding = read_tp_plan(model, tp_plan, size)
            if self._sharding.sequence:
                self.parallelism = replace(self.parallelism, sequence=True)
        self._sharded_traces: WeakKeyDictionary[Trace, Trace] = WeakKeyDictionary()
        self._counted: Chain | None = None  # the latest costs of the model when it ran untraced

    @property
    def split_axes(self) -> Mapping[str, int]:
        """The weights that tensor ranks divide. Like placement, this is decided once."""
        return self.placement.split_axes if self.placement else self._sharding.axes

    def tensor_rank_trace(self, trace: Trace | Untraced) -> Trace | Untraced:
        """The trace that this tensor rank runs: with sharded weights, and collectives as nodes."""
        if self.parallelism.tensor == 1 or isinstance(trace, Untraced):
            return trace
        if trace not in self._sharded_traces:
            if self.placement is None:
                self._sharding.keep_whole_all(unshardable_weights(trace))
            context = TensorParallelContext(
                self.split_axes, self._tensor_group, self.parallelism.sequence
            )
            self._sharded_traces[trace] = run_passes(When.PER_TENSOR_RANK, trace, context)
        return self._sharded_traces[trace]

    def resized(self, cluster: Cluster, parallelism: Parallelism) -> Planner:
        """A planner for other numbers of ranks and replicas, with the same tensor ranks."""
        planner = copy.copy(self)
        planner.cluster = cluster
        planner.parallelism = parallelism
        planner._profiles = {device: DeviceProfile(device, cluster) for device in cluster.devices}
        return planner

    def costs(self, program: Program, like: ProgramCosts | None = None) -> ProgramCosts:
        """The cost model of `program`. `like` is its model on other ranks, which saves work."""
        if like:
            return like.on(self.cluster, self._profiles)
        if (self.constraints.microbatches or 0) * self.parallelism.data > 1:
            program = program.for_microbatches()
        return ProgramCosts(
            program, self.model, self.cluster, self._profiles, self.parallelism, self.split_axes
        )

    def plan(self, costs: ProgramCosts, point: SizePoint, backward: bool, barrier: bool) -> Plan:
        """Plans a call with the sizes in `point`.

        With `barrier`, the caller starts the backward pass, so every forward pass comes first.
        """
        return self.solve(self.request(costs, point, backward, barrier), costs, point)

    def request(
        self, costs: ProgramCosts, point: SizePoint, backward: bool, barrier: bool
    ) -> SearchRequest:
        """The first half of `plan`: states the problem."""
        program = costs.program
        chain = cache(partial(costs.chain, point))
        rows = most_microbatches(program, point, self.constraints)
        request = self._request(self.constraints, chain, rows, backward)
        notes = (
            *microbatch_notes(program, point, self.constraints),
            *_opaque_notes(program),
            *self._sharding.notes(),
        )
        return _for_call(request, program.linear, barrier, program.stateful, notes)

    def solve(self, request: SearchRequest, costs: ProgramCosts, point: SizePoint) -> Plan:
        """The second half of `plan`: reuses the saved plan, or else profiles and searches."""
        if saved := self.constraints.reusable_plan(request, costs.names):
            return saved
        if self.measures:
            costs.measure(point, request.representative_counts())
        unit_modules = [{info(node).module for node in unit} for unit in costs.units]
        return self._search(self._with_tolerance(request), unit_modules)

    def lazy_costs(
        self, results: Sequence[Value], divide: Callable[[int], Division], device: torch.device
    ) -> LazyCosts:
        """The cost model of a graph that was recorded on `device`, and that `divide` divides."""
        call_costs = CallCosts(device, self.cluster.has_absent_accelerators)
        return LazyCosts(
            results,
            divide,
            self.model,
            self.cluster,
            self._profiles,
            self._corrections,
            call_costs,
            self.placement.weight_stages if self.placement else {},
        )

    def plan_lazy(
        self,
        costs: LazyCosts,
        *,
        most: int,
        count: int | None,
        backward: bool,
        linear: bool,
        barrier: bool,
        stateful: bool,
        notes: tuple[str, ...],
    ) -> Plan:
        """Plans a recorded graph for `count` micro-batches, or else for up to `most`."""
        request = self._request(self.constraints, cache(costs.chain), most, backward)
        request = _for_call(request, linear, barrier and backward, stateful, notes)
        request = replace(request, microbatches=count)
        if saved := self.constraints.reusable_plan(request, costs.names):
            return saved
        if self.measures:
            costs.measure()
        plan = self._search(self._with_tolerance(request), costs.unit_modules)
        more = costs.notes(plan.microbatches, plan.step_seconds)
        return replace(plan, notes=(*plan.notes, *more))

    def is_memory_tight(self, plan: Plan) -> bool:
        """Whether a second copy of the gradients, at most half of a peak, might not fit."""
        limit = self.constraints.memory_limit
        limits = (parse_bytes(limit) if limit else d.available for d in self.cluster.devices)
        return any(1.5 * peak > room for peak, room in zip(plan.peak_bytes, limits, strict=True))

    def plan_untraced(
        self, model: Untraced, inputs: Inputs | None, loss_fn: Callable[..., Any] | None = None
    ) -> Plan:
        """Spreads a model that has no graph over the ranks, by the costs of a run on `inputs`."""
        if self.parallelism.tensor > 1:
            raise ValueError(
                f"tensor_parallel={self.parallelism.tensor} needs the model's graph, and there is "
                f"none because {model.reason}. Change that code, or use tensor_parallel=1."
            )
        modules = ModuleChain(self.model, self.cluster, whole_blocks=not self.constraints.split_at)
        note = (
            f"The model runs as it is, with its weights spread over the devices and no overlap "
            f"between them, because {model.reason}."
        )
        # Code that needs real weights can be counted only while one process has them all.
        self._counted = (inputs and modules.of_run(inputs, loss_fn)) or self._counted
        chain = self._counted
        if chain is None or chain.weights != modules.of_weights().weights:
            chain, note = modules.of_weights(), f"{note} Times count only the weights."
        backward = torch.is_grad_enabled() and any(weight.trainable for weight in chain.weights)
        constraints = replace(self.constraints, schedule="fthenb", recompute=False)
        request = self._request(constraints, lambda count: chain, rows=1, backward=backward)
        return self._search(replace(request, notes=(note,)), [{path} for path in chain.modules])

    def cuts(self, plan: Plan, names: Sequence[str]) -> tuple[int, ...]:
        """The index in `names` of each later stage's first unit."""
        index = {name: position for position, name in enumerate(names)}
        return tuple(index.get(stage.start, len(names)) for stage in plan.stages[1:])

    def _request(
        self, constraints: Constraints, chain: Callable[[int], Chain], rows: int, backward: bool
    ) -> SearchRequest:
        # Until the weights are placed, free memory is read afresh: the first batch may come long
        # after the pipeline was made. From then on, what the steps allocate is the plan's own.
        measured = any(device.free is not None for device in self.cluster.devices)
        if measured and self.cluster.threaded and self.placement is None:
            self.cluster = with_free_memory(self.cluster, self.model)
        request = constraints.request(chain, rows, self.cluster, backward)
        return replace(request, parallelism=self.parallelism)

    def _with_tolerance(self, request: SearchRequest) -> SearchRequest:
        """On real hardware, a gain counts only if the times are exact enough to show it."""
        if not self.cluster.present:
            return request
        if any(profile.measured for profile in self._profiles.values()):
            return replace(request, tolerance=_TOLERANCE)
        # Such times cannot show what a smaller peak costs, so seek only the reserve.
        return replace(request, tolerance=_ROUGH_TOLERANCE, small_peak=1 - _RESERVES[0])

    def _search(self, request: SearchRequest, unit_modules: Sequence[Collection[str]]) -> Plan:
        """Searches with the user's cuts or, once the weights are placed, with those that suit."""
        if (placement := self.placement) is None:
            request.check_enough_units(len(unit_modules))
            cuts = self.constraints.cuts(self.model, unit_modules)
            plan = self._search_with_reserve(replace(request, cuts=cuts or None))
            return replace(plan, split_axes=dict(self.split_axes))
        cuts = cuts_matching(placement, request.chain(request.counts()[-1]))
        plan = self._search_with_reserve(replace(request, cuts=cuts, ranks=placement.ranks))
        stages = (
            replace(new, parameters=old.parameters, buffers=old.buffers)
            for new, old in zip(plan.stages, placement.stages, strict=True)
        )
        return replace(plan, stages=tuple(stages), split_axes=placement.split_axes)

    def _search_with_reserve(self, request: SearchRequest) -> Plan:
        """On real hardware, leaves as large a reserve within a `memory_limit` as a plan allows."""
        if self.cluster.present and request.memory_limit is not None:
            for reserve in _RESERVES:
                with suppress(DoesNotFit):
                    return search(replace(request, reserve=reserve, suggests_limit=False))
        return search(request)


def _for_call(
    request: SearchRequest, linear: bool, barrier: bool, stateful: bool, notes: tuple[str, ...]
) -> SearchRequest:
    """Adds what a call's loss and its side effects mean for the schedule."""
    loss_mixes_rows = request.backward and not barrier and not linear
    if stateful:  # Running a stage again would repeat its side effects.
        request = replace(request, recompute=False)
        barrier = barrier or loss_mixes_rows
    return replace(request, loss_mixes_rows=loss_mixes_rows, barrier=barrier, notes=notes)


def _opaque_notes(program: Program) -> Iterator[str]:
    """A note for each reason why modules are opaque. Repeated blocks share one."""
    targets = (node.target for node in (*program.prologue, *program.body, *program.tail))
    reasons = {target.path: target.reason for target in targets if isinstance(target, OpaqueModule)}
    by_cause: dict[str, list[str]] = {}
    for path, reason in reasons.items():
        by_cause.setdefault(reason.removeprefix(path), []).append(path)
    for first, *others in by_cause.values():
        likewise = f" Likewise {', '.join(merge_runs(others))}." if others else ""
        yield f"Runs whole, as an opaque call: {reasons[first]}.{likewise}"
