"""Ranks the ways to divide some devices into data x tensor x pipeline.

A search takes seconds for a large model, so each layout first gets an estimate in closed form. The
planner then searches them in that order, until it has enough plans and the rest cannot win.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from math import inf

from torch import nn
from torch.fx import Node

from fxpipe.ir.graph import value
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.ir.trace import Trace, Untraced
from fxpipe.partition.constraints import Constraints
from fxpipe.partition.cost.program_costs import ProgramCosts
from fxpipe.partition.hardware.devices import Cluster
from fxpipe.partition.parallelism import Parallelism, check_sizes
from fxpipe.partition.plan import Plan
from fxpipe.partition.planner import Planner
from fxpipe.partition.schedule.named import ANY_STAGES_PER_RANK
from fxpipe.partition.search.request import SearchRequest
from fxpipe.partition.search.result import DoesNotFit
from fxpipe.partition.search.space import SearchSpace
from fxpipe.passes.tensor_parallel.tp_plan import NothingToSplit, TensorPlan, has_own_tp_plan

_HOPELESS = 2.0  # times the best step; a layout this slow is no alternative
_DOUBT = 0.97  # another layout's estimate may be this much truer than any so far
_WORTH_SHARDING = 0.98  # FSDP2 is tried first where it brings an estimate down to this share

# Returns the model's trace, given the weights that tensor ranks will shard.
Tracer = Callable[[frozenset[str]], tuple[Trace | Untraced, SizePoint]]
Sizes = tuple[int | None, int | None, int | None]  # pipeline, data and tensor; None is left open


def rank_layouts(
    model: nn.Module,
    cluster: Cluster,
    constraints: Constraints,
    tracer: Tracer,
    *,
    tp_plan: TensorPlan,
    sizes: Sizes,
    fsdp: bool | None,
    sequence: bool | None,
    top: int,
) -> list[Plan]:
    """The `top` fastest plans for one batch, which the replicas share, each in another layout.

    Those of `sizes`, `fsdp` and `sequence` that are not None hold for all of them.
    """
    check_sizes(*sizes)
    if type(top) is not int or top < 1:
        raise ValueError(f"top={top!r}: give a whole number, 1 or more.")
    layouts = list(_layouts(model, cluster, constraints, cache(tracer), tp_plan, sizes, sequence))
    if not layouts:
        raise ValueError(
            f"No layout of {len(cluster)} devices suits this model and batch. Each replica needs a "
            "row of the batch and each pipeline rank a stage, and the sizes given have to divide "
            "the devices. Pass the whole batch of a step, or change the devices or the sizes."
        )
    groups = sorted((x.fsdp_variants(fsdp) for x in layouts), key=lambda group: group[0].estimate)
    if plans := _fastest_plans(groups, top):
        return plans
    every = (layout for group in groups for layout in group)
    roomiest = min(every, key=lambda x: (round(x.resident_share, 2), len(x.request.cluster)))
    try:
        return [roomiest.plan(suggests_limit=True)]
    except DoesNotFit as error:
        closest = f"{roomiest.request.parallelism} x {len(roomiest.request.cluster)} pipeline"
        raise DoesNotFit(f"No layout of {len(cluster)} devices fits. {closest}: {error}") from None


@dataclass
class _Layout:
    """One way to divide the devices, ready to be estimated or searched."""

    planner: Planner
    costs: ProgramCosts
    point: SizePoint  # of one replica's share of the batch
    request: SearchRequest

    @classmethod
    def of(cls, planner: Planner, costs: ProgramCosts, point: SizePoint) -> _Layout:
        backward = any(value(node).requires_grad for node in costs.program.joined)
        return cls(planner, costs, point, planner.request(costs, point, backward, barrier=False))

    def fsdp_variants(self, fsdp: bool | None) -> list[_Layout]:
        """This layout without FSDP2 and with it, as `fsdp` allows, in the order to try them."""
        parallelism = self.request.parallelism
        if parallelism.data == 1 or (fsdp is not None and not fsdp):
            return [self]
        request = replace(self.request, parallelism=replace(parallelism, fsdp=True))
        sharded = replace(self, request=request)
        if fsdp or sharded.estimate < _WORTH_SHARDING * self.estimate:
            return [sharded]
        return [self, sharded]

    @cached_property
    def resident_share(self) -> float:
        """The share of the memory that is held all step, if the weights spread perfectly."""
        costs = self._space.costs(self.request.counts()[-1])
        limits = self.request.limits
        return (costs.resident[-1] + len(limits) * costs.replicated) / sum(limits)

    @cached_property
    def estimate(self) -> float:
        """The step's seconds in closed form, or inf if no plan can fit."""
        if self.resident_share >= 1:
            return inf
        request, counts = self.request, self.request.counts()
        likely = counts[0] if len(request.cluster) == 1 else request.representative_counts()[0]
        return min(map(self._estimate_for, {likely, counts[-1]}))

    def plan(self, suggests_limit: bool = False) -> Plan:
        request = replace(self.request, suggests_limit=suggests_limit)
        return self.planner.solve(request, self.costs, self.point)

    @cached_property
    def _space(self) -> SearchSpace:
        return SearchSpace(self.request)

    def _estimate_for(self, microbatches: int) -> float:
        """Assumes perfect balance, two stages per rank's bubble, and the least recomputation."""
        ranks = len(self.request.cluster)
        stages = ranks * max(ANY_STAGES_PER_RANK) if ranks > 1 else 1
        costs = self._space.costs(microbatches)
        (model,) = costs.stages(cuts=(), ranks=(0,))
        room = (1 - self.resident_share) * sum(self.request.limits) / ranks
        if model.saved_bytes / stages > room:
            return inf
        held = model.saved_bytes * min(microbatches, (ranks + 1) / 2) / ranks
        recomputed = microbatches * model.forward / ranks * max(1 - room / held, 0) if held else 0.0
        exposed = model.seconds * (ranks - 1) / (2 * ranks) + model.reduce / stages
        exposed += (model.fetch - costs.chain.serial_seconds + model.give_back) / ranks
        return self._space.balanced_seconds(microbatches, ranks) + recomputed + exposed


def _fastest_plans(groups: list[list[_Layout]], top: int) -> list[Plan]:
    """Searches each group's first variant that fits, unless its estimate rules it out."""
    plans: list[Plan] = []
    ratios: dict[int, float] = {}  # by tensor size, the least of a plan's step over its estimate
    for group in groups:
        estimate = group[0].estimate
        tensor = group[0].request.parallelism.tensor
        ratio = ratios.get(tensor, min([1.0, *ratios.values()]))
        margin = 1.0 if len(plans) >= top else _HOPELESS
        if plans and _DOUBT * ratio * estimate > margin * plans[0].step_seconds:
            continue
        if plan := _first_that_fits(group):
            plans = sorted([*plans, plan], key=lambda plan: plan.step_seconds)
            ratios[tensor] = min(ratios.get(tensor, inf), plan.step_seconds / estimate)
    return plans[:top]


def _first_that_fits(layouts: list[_Layout]) -> Plan | None:
    for layout in layouts:
        if layout.estimate < inf:
            with contextlib.suppress(DoesNotFit):
                return layout.plan()
    return None


def _layouts(
    model: nn.Module,
    cluster: Cluster,
    constraints: Constraints,
    tracer: Tracer,
    tp_plan: TensorPlan,
    sizes: Sizes,
    sequence: bool | None,
) -> Iterator[_Layout]:
    """Every layout that the sizes allow. The model is traced once for each tensor size."""
    given_pipeline, given_data, given_tensor = sizes
    devices = len(cluster)
    can_shard = tp_plan is not None or has_own_tp_plan(model)
    # Between hosts, tensor parallelism would spend its time on the network.
    widest = min(device.per_host for device in cluster.devices) if can_shard else 1
    for tensor in _divisors(devices, given_tensor, widest):
        data_sizes = [
            data
            for data in _divisors(devices // tensor, given_data, devices)
            if given_pipeline in (None, devices // tensor // data)
        ]
        one_replica = Parallelism(tensor=tensor, sequence=sequence is not False)
        ranks = one_replica.pipeline(cluster)
        try:
            planner = Planner(model, ranks, constraints, one_replica, tp_plan)
            if data_sizes:
                whole = _traced(planner, tracer)
                # Where rows mix before the tail, replicas would change the result.
                if whole.costs.program.obstacle and not given_data:
                    data_sizes = [data for data in data_sizes if data == 1]
                yield from _replicated(whole, cluster, data_sizes)
        except NothingToSplit:
            if given_tensor is not None:
                raise


def _traced(planner: Planner, tracer: Tracer) -> _Layout:
    """The layout with one replica, which gets the whole batch."""
    trace, point = tracer(frozenset(planner.split_axes))
    trace = planner.tensor_rank_trace(trace)
    if isinstance(trace, Untraced):
        raise ValueError(
            f"Layouts cannot be compared without the model's graph, and there is none because "
            f"{trace.reason}. make_plan can still spread its weights over the devices."
        )
    results = [] if trace.loss else [leaf for leaf in trace.results if isinstance(leaf, Node)]
    return _Layout.of(planner, planner.costs(Program(trace, results, trace.loss)), point)


def _replicated(whole: _Layout, cluster: Cluster, data_sizes: list[int]) -> Iterator[_Layout]:
    """`whole` with each number of replicas that leaves every one a row, and every rank a unit."""
    program = whole.costs.program
    symbol = program.batching.symbol
    rows = 1 if symbol is None else whole.point[symbol.name]
    for data in data_sizes:
        parallelism = replace(whole.planner.parallelism, data=data)
        ranks = parallelism.pipeline(cluster)
        if data <= rows and len(ranks) <= len(program.units):
            share = {} if symbol is None else {symbol.name: -(-rows // data)}
            planner = whole.planner.resized(ranks, parallelism)
            costs = planner.costs(program, like=whole.costs)
            yield _Layout.of(planner, costs, program.trace.sizes.vary(whole.point, share))


def _divisors(number: int, given: int | None, most: int) -> list[int]:
    """The divisors of `number` up to `most`, or only `given` if there is one and it divides."""
    options = range(1, most + 1) if given is None else [given]
    return [size for size in options if number % size == 0]
