"""Ranks the ways to divide some devices into data x tensor x pipeline.

Each layout first gets an optimistic estimate. The planner then searches them in that order, until
it has enough plans and no other estimate is below the best of those.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property

from torch import nn
from torch.fx import Node

from fxpipe.partition.costs import Costs
from fxpipe.partition.hardware import Cluster
from fxpipe.partition.parallelism import Parallelism, check_sizes
from fxpipe.partition.plan import Plan
from fxpipe.partition.planner import Pins, Planner
from fxpipe.partition.report import DoesNotFit
from fxpipe.partition.request import LAPS, Request
from fxpipe.partition.space import Space
from fxpipe.partition.tensor.styles import NothingToSplit, TensorPlan, has_own_plan
from fxpipe.tracer import Program, Trace, Untraced
from fxpipe.tracer.graph import value
from fxpipe.tracer.sizes import Point

_HOPELESS = 2.0  # times the best step; a layout this slow is no alternative
_TIGHT = 0.7  # of the memory limit; above it, FSDP2 may buy time with the room that it frees

# The model's trace, given the weights that tensor ranks will divide.
Tracer = Callable[[frozenset[str]], tuple[Trace | Untraced, Point]]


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
    costs: Costs
    point: Point  # of one replica's share of the batch

    @cached_property
    def request(self) -> Request:
        program = self.costs.program
        backward = any(value(node).requires_grad for node in program.joined)
        return self.planner.request(self.costs, self.point, backward, barrier=False)

    @cached_property
    def _space(self) -> Space:
        return Space(self.request)

    @cached_property
    def crowding(self) -> float:
        """What the weights and their state take of the memory, if they spread perfectly."""
        return self._space.prices(self.request.counts()[-1]).resident[-1] / sum(self.request.limits)

    @cached_property
    def estimate(self) -> float:
        """Perfect balance at the largest micro-batches, and the least of filling and reducing."""
        space, counts, ranks = self._space, self.request.counts(), len(self.planner.cluster)
        stages = ranks * max(LAPS) if ranks > 1 else 1
        finest = space.prices(counts[-1]).stages((), (0,))[0]
        exposed = (finest.forward * (ranks - 1) + finest.reduce) / stages
        return space.balanced_seconds(counts[0], ranks) + exposed

    def with_fsdp(self) -> _Layout:
        planner = self.planner
        return _resized(self, planner.cluster, replace(planner.parallelism, fsdp=True), self.point)

    def plan(self, advise: bool = False) -> Plan:
        return self.planner.answer(replace(self.request, advises=advise), self.costs, self.point)


def rank_layouts(
    model: nn.Module,
    cluster: Cluster,
    pins: Pins,
    tracer: Tracer,
    tp_plan: TensorPlan,
    wishes: Wishes,
) -> list[Plan]:
    """Plans for one batch, which the replicas share, fastest first."""
    layouts = list(_layouts(model, cluster, pins, cache(tracer), tp_plan, wishes))
    if not layouts:
        raise ValueError(
            f"No layout of {len(cluster)} devices suits this model and batch. Each replica needs a "
            "row of the batch and each pipeline rank a stage, and the sizes given have to divide "
            "the devices. Pass the whole batch of a step, or change the devices or the sizes."
        )
    plans: list[Plan] = []
    for layout in sorted(layouts, key=lambda layout: layout.estimate):
        margin = 1.0 if len(plans) >= wishes.top else _HOPELESS
        if plans and layout.estimate > margin * plans[0].step_seconds:
            break
        if plan := _best_plan(layout, wishes):
            plans = sorted([*plans, plan], key=lambda plan: plan.step_seconds)
    if plans:
        return plans[: wishes.top]
    roomiest = min(layouts, key=lambda layout: (round(layout.crowding, 2), layout.estimate))
    try:
        return [roomiest.plan(advise=True)]
    except DoesNotFit as error:
        closest = f"{roomiest.planner.parallelism} x {len(roomiest.planner.cluster)} pipeline"
        raise DoesNotFit(f"No layout of {len(cluster)} devices fits. {closest}: {error}") from None


def _best_plan(layout: _Layout, wishes: Wishes) -> Plan | None:
    plans = list(_fitting(layout))
    roomy = plans and max(plans[0].peak_bytes) < _TIGHT * min(layout.request.limits)
    if wishes.fsdp is None and layout.planner.parallelism.data > 1 and not roomy:
        plans += _fitting(layout.with_fsdp())
    return min(plans, key=lambda plan: plan.step_seconds, default=None)


def _fitting(layout: _Layout) -> Iterator[Plan]:
    if layout.crowding < 1:
        with contextlib.suppress(DoesNotFit):
            yield layout.plan()


def _layouts(
    model: nn.Module,
    cluster: Cluster,
    pins: Pins,
    tracer: Tracer,
    tp_plan: TensorPlan,
    wishes: Wishes,
) -> Iterator[_Layout]:
    devices, splits = len(cluster), tp_plan is not None or has_own_plan(model)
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
            planner = Planner(model, alone.pipeline(cluster), pins, alone, tp_plan)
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
    return _Layout(planner, planner.costs(Program(trace, results, trace.loss)), point)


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
            yield _resized(whole, ranks, parallelism, program.trace.sizes.vary(whole.point, share))


def _resized(layout: _Layout, ranks: Cluster, parallelism: Parallelism, point: Point) -> _Layout:
    planner = layout.planner.resized(ranks, parallelism)
    return _Layout(planner, planner.costs(layout.costs.program, like=layout.costs), point)


def _divisors(number: int, wished: int | None, most: int) -> list[int]:
    options = range(1, most + 1) if wished is None else [wished]
    return [size for size in options if number % size == 0]
