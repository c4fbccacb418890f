"""Plans one model: decides its placement once, then only what may follow the batch."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from weakref import WeakKeyDictionary

from torch import nn

from fxpipe.ir.graph import info
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.ir.trace import Trace, Untraced
from fxpipe.opaque.module import OpaqueModule
from fxpipe.partition.blocks import merge_runs
from fxpipe.partition.constraints import Constraints, cuts_matching
from fxpipe.partition.cost.chain_weights import chain_of_modules
from fxpipe.partition.cost.profile import DeviceProfile
from fxpipe.partition.cost.program_costs import ProgramCosts
from fxpipe.partition.hardware.free_memory import with_free_memory
from fxpipe.partition.hardware.resolve import Cluster
from fxpipe.partition.microbatching import microbatch_notes, most_microbatches
from fxpipe.partition.parallelism import Parallelism
from fxpipe.partition.plan import Plan
from fxpipe.partition.search.driver import search
from fxpipe.partition.search.request import SearchRequest
from fxpipe.partition.search.result import DoesNotFit
from fxpipe.passes.tensor_parallel.collectives import TensorGroup
from fxpipe.passes.tensor_parallel.rewrite import localise, unshardable_weights
from fxpipe.passes.tensor_parallel.tp_plan import TensorPlan, WeightSharding, read_tp_plan

__all__ = ["Constraints", "Planner"]

# The least gain to be believed on real hardware: from measured costs, and for a step that is too
# short to be worth measuring.
_TOLERANCE, _ROUGH_TOLERANCE = 0.02, 0.15
# Shares of a memory limit for kernels' workspace, message buffers and the traces themselves.
_UNSEEN = (0.17, 0.12, 0.08, 0.04)


class Planner:
    """`cluster` has the ranks of one pipeline, and a call is one replica's."""

    measures = True  # whether to time the calls that have not been timed yet

    def __init__(
        self,
        model: nn.Module,
        cluster: Cluster,
        constraints: Constraints,
        parallelism: Parallelism | None = None,
        tp_plan: TensorPlan = None,
        team: TensorGroup | None = None,
    ) -> None:
        constraints.check(model, cluster)
        self.model, self.cluster, self.constraints = model, cluster, constraints
        self.placement = constraints.plan  # the plan whose stages hold the weights
        self._profiles = {device: DeviceProfile(device, cluster) for device in cluster.devices}
        self.parallelism = constraints.parallelism(parallelism)
        size = self.parallelism.tensor
        self._sharding, self._team = WeightSharding(size), team or TensorGroup(size, 0)
        if size > 1 and not constraints.plan:
            self._sharding = read_tp_plan(model, tp_plan, size)
            if self._sharding.sequence:
                self.parallelism = replace(self.parallelism, sequence=True)
        self._local: WeakKeyDictionary[Trace, Trace] = WeakKeyDictionary()

    @property
    def split_axes(self) -> Mapping[str, int]:
        """The weights that tensor ranks divide. Like placement, this is decided once."""
        return self.placement.split_axes if self.placement else self._sharding.axes

    def localise(self, trace: Trace | Untraced) -> Trace | Untraced:
        """The trace that this tensor rank runs."""
        if self.parallelism.tensor == 1 or isinstance(trace, Untraced):
            return trace
        if trace not in self._local:
            if self.placement is None:
                self._sharding.spare(unshardable_weights(trace))
            sequence = self.parallelism.sequence
            self._local[trace] = localise(trace, self.split_axes, self._team, sequence)
        return self._local[trace]

    def resized(self, cluster: Cluster, parallelism: Parallelism) -> Planner:
        """For other numbers of ranks and replicas, with the same tensor ranks."""
        planner = copy.copy(self)
        planner.cluster, planner.parallelism = cluster, parallelism
        planner._profiles = {device: DeviceProfile(device, cluster) for device in cluster.devices}
        return planner

    def costs(self, program: Program, like: ProgramCosts | None = None) -> ProgramCosts:
        """`like` is the same program's on other ranks, and saves analysing it again."""
        if like:
            return like.on(self.cluster, self._profiles)
        if (self.constraints.microbatches or 0) * self.parallelism.data > 1:
            program = program.for_microbatches()
        shared = self.model, self.cluster, self._profiles, self.parallelism
        return ProgramCosts(program, *shared, self.split_axes)

    def plan(self, costs: ProgramCosts, point: SizePoint, backward: bool, barrier: bool) -> Plan:
        """`barrier`: the caller starts the backward pass, so every forward pass comes first."""
        return self.answer(self.request(costs, point, backward, barrier), costs, point)

    def answer(self, request: SearchRequest, costs: ProgramCosts, point: SizePoint) -> Plan:
        if ready := self.constraints.ready_plan(request, costs.names):
            return ready
        if self.measures:
            costs.measure(point, request.representative_counts())
        if self.cluster.present:
            measured = any(profile.measured for profile in self._profiles.values())
            if measured:
                request = replace(request, tolerance=_TOLERANCE)
            else:  # Such times cannot show what a smaller peak costs, so seek only the reserve.
                request = replace(request, tolerance=_ROUGH_TOLERANCE, small_peak=1 - _UNSEEN[0])
        return self._search(request, [{info(n).module for n in unit} for unit in costs.units])

    def request(
        self, costs: ProgramCosts, point: SizePoint, backward: bool, barrier: bool
    ) -> SearchRequest:
        program, pinned = costs.program, self._pinned()
        joins = backward and not barrier and not program.linear
        return replace(
            pinned,
            chain=cache(partial(costs.chain, point)),
            rows=most_microbatches(program, point, self.constraints),
            backward=backward,
            schedule=pinned.schedule if backward else None,
            joins=joins,
            # Running a stage again would repeat its side effects.
            barrier=barrier or (joins and program.stateful),
            recompute=False if program.stateful else pinned.recompute,
            notes=(
                *microbatch_notes(program, point, self.constraints),
                *_opaque_notes(program),
                *self._sharding.notes(),
            ),
            parallelism=self.parallelism,
        )

    def plan_untraced(self, model: Untraced) -> Plan:
        if self.parallelism.tensor > 1:
            raise ValueError(
                f"tensor_parallel={self.parallelism.tensor} needs the model's graph, and there is "
                f"none because {model.reason}. Change that code, or use tensor_parallel=1."
            )
        chain = chain_of_modules(self.model, self.cluster.devices)
        note = (
            f"The model runs as it is, with its weights spread over the devices and no overlap "
            f"between them, because {model.reason}. Times count only the weights."
        )
        request = replace(
            self._pinned(),
            chain=lambda count: chain,
            backward=True,
            schedule="fthenb",
            recompute=False,
            notes=(note,),
            parallelism=self.parallelism,
        )
        return self._search(request, [{path} for path in chain.modules])

    def cuts(self, plan: Plan, names: Sequence[str]) -> tuple[int, ...]:
        """The index of each later stage's first unit."""
        index = {name: position for position, name in enumerate(names)}
        return tuple(index.get(stage.start, len(names)) for stage in plan.stages[1:])

    def _pinned(self) -> SearchRequest:
        """Until the weights are placed, free memory is read afresh: the first batch may come long
        after the pipeline was made. From then on, what the steps allocate is the plan's own."""
        measured = any(device.free is not None for device in self.cluster.devices)
        if measured and self.cluster.threaded and self.placement is None:
            self.cluster = with_free_memory(self.cluster, self.model)
        return self.constraints.request(self.cluster)

    def _search(self, request: SearchRequest, contents: Sequence[Collection[str]]) -> Plan:
        """`contents` has the modules of each unit."""
        if (placement := self.placement) is None:
            request.check_enough(len(contents))
            plan = self._fit(
                replace(request, cuts=self.constraints.cuts(self.model, contents) or None)
            )
            return replace(plan, split_axes=dict(self.split_axes))
        cuts = cuts_matching(placement, request.chain(request.counts()[-1]))
        plan = self._fit(replace(request, cuts=cuts, ranks=placement.ranks))
        stages = (
            replace(new, parameters=old.parameters, buffers=old.buffers)
            for new, old in zip(plan.stages, placement.stages, strict=True)
        )
        return replace(plan, stages=tuple(stages), split_axes=placement.split_axes)

    def _fit(self, request: SearchRequest) -> Plan:
        """On real hardware a limit keeps what room it can for what the estimate does not see."""
        for spare in _UNSEEN if self.cluster.present and request.memory_limit is not None else ():
            with suppress(DoesNotFit):
                return search(replace(request, spare=spare, advises=False))
        return search(request)


def _opaque_notes(program: Program) -> Iterator[str]:
    """One for each cause, which the modules of repeated blocks share."""
    targets = (node.target for node in (*program.prologue, *program.body, *program.tail))
    reasons = {target.path: target.reason for target in targets if isinstance(target, OpaqueModule)}
    by_cause: dict[str, list[str]] = {}
    for path, reason in reasons.items():
        by_cause.setdefault(reason.removeprefix(path), []).append(path)
    for first, *others in by_cause.values():
        likewise = f" Likewise {', '.join(merge_runs(others))}." if others else ""
        yield f"Runs whole, as an opaque call: {reasons[first]}.{likewise}"
