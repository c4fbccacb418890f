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
from fxpipe.partition.cost.program_costs import ProgramCosts
from fxpipe.partition.hardware.resolve import Cluster
from fxpipe.partition.parallelism import Parallelism, check_sizes
from fxpipe.partition.plan import Plan
from fxpipe.partition.planner import Constraints, Planner
from fxpipe.partition.search.request import LAPS, SearchRequest
from fxpipe.partition.search.result import DoesNotFit
from fxpipe.partition.search.space import SearchSpace
from fxpipe.passes.tensor_parallel.tp_plan import NothingToSplit, TensorPlan, has_own_tp_plan

_HOPELESS = 2.0  # times the best step; a layout this slow is no alternative
_DOUBT = 0.97  # another layout's estimate may be this much truer than any so far
_WORTH_SHARDING = 0.98  # FSDP2 is tried first where it brings an estimate down to this share

# The model's trace, given the weights that tensor ranks will divide.
Tracer = Callable[[frozenset[str]], tuple[Trace | Untraced, SizePoint]]


@dataclass(frozen=True)
class Wishes:
    """The user's own choices. None leaves one open."""

    pipeline: int | None = None
    data: int | None = None
    tensor: int | None = None
    fsdp: bool | None = None
    sequence: bool | None = None
    top: int = 5  # the most plans to return

    def __post_init__(self) -> None:
        check_sizes(self.pipeline, self.data, self.tensor)
        if type(self.top) is not int or self.top < 1:
            raise ValueError(f"top={self.top!r}: give a whole number, 1 or more.")


@dataclass
class _Layout:
    planner: Planner
    costs: ProgramCosts
    point: SizePoint  # of one replica's share of the batch
    request: SearchRequest

    @classmethod
    def of(cls, planner: Planner, costs: ProgramCosts, point: SizePoint) -> _Layout:
        backward = any(value(node).requires_grad for node in costs.program.joined)
        return cls(planner, costs, point, planner.request(costs, point, backward, barrier=False))

    def with_fsdp(self) -> _Layout:
        sharded = replace(self.request.parallelism, fsdp=True)
        return replace(self, request=replace(self.request, parallelism=sharded))

    @cached_property
    def _space(self) -> SearchSpace:
        return SearchSpace(self.request)

    @cached_property
    def crowding(self) -> float:
        """What lasts all step takes this share of the memory, if the weights spread perfectly."""
        prices, limits = self._space.prices(self.request.counts()[-1]), self.request.limits
        return (prices.resident[-1] + len(limits) * prices.replicated) / sum(limits)

    @cached_property
    def estimate(self) -> float:
        """It is infinite if no plan can fit."""
        counts = self.request.counts()
        telling = (
            counts[0] if len(self.request.cluster) == 1 else self.request.representative_counts()[0]
        )
        return min(map(self._seconds, {telling, counts[-1]})) if self.crowding < 1 else inf

    def _seconds(self, count: int) -> float:
        """With perfect balance, the bubble of two laps, and the least recomputation that fits."""
        request, ranks = self.request, len(self.request.cluster)
        stages = ranks * max(LAPS) if ranks > 1 else 1
        (model,) = (prices := self._space.prices(count)).stages((), (0,))
        room = (1 - self.crowding) * sum(request.limits) / ranks
        if model.saved_bytes / stages > room:
            return inf
        held = model.saved_bytes * min(count, (ranks + 1) / 2) / ranks
        again = count * model.forward / ranks * max(1 - room / held, 0) if held else 0.0
        exposed = model.seconds * (ranks - 1) / (2 * ranks) + model.reduce / stages
        exposed += (model.fetch - prices.chain.serial_seconds + model.give_back) / ranks
        return self._space.balanced_seconds(count, ranks) + again + exposed

    def plan(self, advise: bool = False) -> Plan:
        return self.planner.answer(replace(self.request, advises=advise), self.costs, self.point)


def rank_layouts(
    model: nn.Module,
    cluster: Cluster,
    constraints: Constraints,
    tracer: Tracer,
    tp_plan: TensorPlan,
    wishes: Wishes,
) -> list[Plan]:
    """Plans for one batch, which the replicas share, fastest first."""
    layouts = list(_layouts(model, cluster, constraints, cache(tracer), tp_plan, wishes))
    if not layouts:
        raise ValueError(
            f"No layout of {len(cluster)} devices suits this model and batch. Each replica needs a "
            "row of the batch and each pipeline rank a stage, and the sizes given have to divide "
            "the devices. Pass the whole batch of a step, or change the devices or the sizes."
        )
    variants = sorted((_variants(x, wishes) for x in layouts), key=lambda some: some[0].estimate)
    plans: list[Plan] = []
    errors: dict[
        int, float
    ] = {}  # by tensor size, the least ratio of a plan's step to its estimate
    for some in variants:
        margin = 1.0 if len(plans) >= wishes.top else _HOPELESS
        estimate, tensor = some[0].estimate, some[0].request.parallelism.tensor
        error = errors.get(tensor, min([1.0, *errors.values()]))
        if plans and _DOUBT * error * estimate > margin * plans[0].step_seconds:
            continue
        if plan := next(_fitting(some), None):
            plans = sorted([*plans, plan], key=lambda plan: plan.step_seconds)
            errors[tensor] = min(errors.get(tensor, inf), plan.step_seconds / estimate)
    if plans:
        return plans[: wishes.top]
    every = (layout for some in variants for layout in some)
    roomiest = min(every, key=lambda x: (round(x.crowding, 2), len(x.request.cluster)))
    try:
        return [roomiest.plan(advise=True)]
    except DoesNotFit as error:
        closest = f"{roomiest.request.parallelism} x {len(roomiest.request.cluster)} pipeline"
        raise DoesNotFit(f"No layout of {len(cluster)} devices fits. {closest}: {error}") from None


def _variants(layout: _Layout, wishes: Wishes) -> list[_Layout]:
    """Without FSDP2 and with it, in the order in which to try them."""
    if wishes.fsdp is not None or layout.request.parallelism.data == 1:
        return [layout]
    sharded = layout.with_fsdp()
    return [sharded] if sharded.estimate < _WORTH_SHARDING * layout.estimate else [layout, sharded]


def _fitting(layouts: list[_Layout]) -> Iterator[Plan]:
    for layout in layouts:
        if layout.estimate < inf:
            with contextlib.suppress(DoesNotFit):
                yield layout.plan()


def _layouts(
    model: nn.Module,
    cluster: Cluster,
    constraints: Constraints,
    tracer: Tracer,
    tp_plan: TensorPlan,
    wishes: Wishes,
) -> Iterator[_Layout]:
    devices, splits = len(cluster), tp_plan is not None or has_own_tp_plan(model)
    # Between hosts, tensor parallelism would spend its time on the network.
    widest = min(device.per_host for device in cluster.devices) if splits else 1
    for tensor in _divisors(devices, wishes.tensor, widest):
        sizes = [
            data
            for data in _divisors(devices // tensor, wishes.data, devices)
            if wishes.pipeline in (None, devices // tensor // data)
        ]
        alone = Parallelism(tensor=tensor, sequence=wishes.sequence is not False)
        with contextlib.suppress(*[NothingToSplit] * (wishes.tensor is None)):
            planner = Planner(model, alone.pipeline(cluster), constraints, alone, tp_plan)
            if sizes:
                yield from _replicated(_traced(planner, tracer), cluster, sizes, wishes)


def _traced(planner: Planner, tracer: Tracer) -> _Layout:
    trace, point = tracer(frozenset(planner.split_axes))
    trace = planner.localise(trace)
    if isinstance(trace, Untraced):
        raise ValueError(
            f"Layouts cannot be compared without the model's graph, and there is none because "
            f"{trace.reason}. make_plan can still spread its weights over the devices."
        )
    results = [] if trace.loss else [leaf for leaf in trace.results if isinstance(leaf, Node)]
    return _Layout.of(planner, planner.costs(Program(trace, results, trace.loss)), point)


def _replicated(
    whole: _Layout, cluster: Cluster, sizes: list[int], wishes: Wishes
) -> Iterator[_Layout]:
    program = whole.costs.program
    symbol = program.batching.symbol
    rows = 1 if symbol is None else whole.point[symbol.name]
    for data in sizes:
        fsdp = data > 1 and bool(wishes.fsdp)
        parallelism = replace(whole.planner.parallelism, data=data, fsdp=fsdp)
        ranks = parallelism.pipeline(cluster)
        # Where rows mix in the middle, replicas would change the result.
        allowed = data == 1 or wishes.data or not program.obstacle
        if allowed and data <= rows and len(ranks) <= len(program.units):
            share = {} if symbol is None else {symbol.name: -(-rows // data)}
            planner = whole.planner.resized(ranks, parallelism)
            costs = planner.costs(program, like=whole.costs)
            yield _Layout.of(planner, costs, program.trace.sizes.vary(whole.point, share))


def _divisors(number: int, wished: int | None, most: int) -> list[int]:
    options = range(1, most + 1) if wished is None else [wished]
    return [size for size in options if number % size == 0]
