"""Finds a division and a plan for each recorded graph. A plan serves graphs of about its size."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from fxpipe.lazy.division.linearity import is_linear
from fxpipe.lazy.division.result import Division
from fxpipe.lazy.graph import calls_for
from fxpipe.partition.microbatching import division_notes
from fxpipe.partition.plan import Plan
from fxpipe.partition.planner import Planner
from fxpipe.partition.search.result import DoesNotFit
from fxpipe.runtime.lazy_calls.recording import RecordedGraph

_CAPACITY = 256  # plans
_GROWTH = 1.25  # of a graph's work, beyond which it is planned again, unless memory is short

# Chooses for all processes, given a division, its known plan, and a maker of a new one.
Agree = Callable[[Division, Plan | None, Callable[[], Plan]], Plan]


class Purpose(NamedTuple):
    """What a plan depends on besides its graph."""

    reason: str  # for running lazily
    barrier: bool  # the caller starts the backward pass, so every forward pass comes first
    stateful: bool  # running a forward pass again would give another result


class LazyPlans:
    """The plans of one model's recorded graphs. Calls run on fake tensors of `device`."""

    def __init__(self, planner: Planner, device: torch.device) -> None:
        self.notes: tuple[str, ...] = ()  # for every plan
        self._planner = planner
        self._device = device
        self._counts: dict[Hashable, int] = {}  # of micro-batches, as a search has chosen them
        self._plans: dict[Hashable, tuple[int, Plan]] = {}  # each with the work that it is for

    def first(self, graph: RecordedGraph, purpose: Purpose) -> Plan:
        """The plan that decides which stage holds each weight."""
        count = self._given_count(graph)
        return self._make(graph, purpose, graph.divide(count or self._ample), not count)

    def find(
        self, graph: RecordedGraph, purpose: Purpose, agree: Agree
    ) -> tuple[Division, Plan | None]:
        """The division to run, and its plan. One that is all tail needs none."""
        stages, work = self._survey(graph)
        size = purpose, graph.loss is None, len(graph.batches), stages, work.bit_length()
        count = self._counts.get(size) or self._given_count(graph)
        if len(stages) < 2 <= len(self._placement.stages) and graph.loss is None:
            # It lies between two reads of values, with no other stage to overlap.
            count = self._counts.get(size, 1)
        division = graph.divide(count or self._ample)
        while division.microbatches:
            key = size, len(division.microbatches), division.obstacle, _has_gradients(division)
            known = self._known(key, work) if count else None
            plan = agree(division, known, partial(self._make, graph, purpose, division, not count))
            if plan.microbatches == len(division.microbatches):
                self._keep(key, work, plan)
                # If the batch has set the limit, a later one may have more rows or documents.
                is_limited = plan.microbatches == division.most
                self._counts[size] = count or max(plan.microbatches, self._ample * is_limited)
                return division, plan
            count, division = plan.microbatches, graph.divide(plan.microbatches)
            if len(division.microbatches) == count:
                self._keep((size, count, division.obstacle, _has_gradients(division)), work, plan)
                count = max(count, self._ample) if count == division.most else count
        agree(division, self._placement, lambda: self._placement)
        return division, None

    @property
    def _placement(self) -> Plan:
        assert self._planner.placement
        return self._planner.placement

    @property
    def _ample(self) -> int:
        """A number of micro-batches that keeps the ranks busy."""
        return 2 * len(self._planner.cluster)

    def _given_count(self, graph: RecordedGraph) -> int | None:
        """The number of micro-batches, unless the search is to choose it."""
        return self._planner.constraints.count or (self._ample if len(graph.batches) > 1 else None)

    def _survey(self, graph: RecordedGraph) -> tuple[frozenset[int], int]:
        """The stages whose weights a graph reads, and the number of elements that it computes."""
        calls, owners = calls_for(graph.results), self._placement.weight_stages
        weights = {value.weight for call in calls for value in call.inputs}
        work = sum(math.prod(meta.shape) for call in calls for meta in call.signature.outputs)
        return frozenset(owners[name] for name in weights if name in owners), work

    def _known(self, key: Hashable, work: int) -> Plan | None:
        if key not in self._plans:
            return None
        planned_for, plan = self._plans[key]
        growth = 1 if self._planner.is_memory_tight(plan) else _GROWTH
        return plan if work <= growth * planned_for else None

    def _keep(self, key: Hashable, work: int, plan: Plan) -> None:
        planned_for, former = self._plans.pop(key, (work, None))
        self._plans[key] = planned_for if plan is former else work, plan  # as the most recent
        if len(self._plans) > _CAPACITY:
            del self._plans[next(iter(self._plans))]

    def _make(
        self, graph: RecordedGraph, purpose: Purpose, division: Division, searches: bool
    ) -> Plan:
        """Plans for the division's micro-batches, or for more if they do not fit.

        With `searches`, it chooses their number.
        """
        planner, count = self._planner, max(len(division.microbatches), 1)
        of_division = tuple(division_notes(division, planner.constraints))
        recorded = f"The model is recorded at each call, not traced, because {purpose.reason}."
        try:
            plan = planner.plan_lazy(
                planner.lazy_costs(graph.results, graph.divide, self._device),
                most=max(division.most, count) if searches else count,
                count=None if searches else count,
                backward=_has_gradients(division),
                linear=graph.loss is not None and is_linear(division, graph.loss),
                barrier=purpose.barrier,
                stateful=purpose.stateful,
                notes=(recorded, *of_division, *self.notes),
            )
        except DoesNotFit:
            if searches or count >= (planner.constraints.count or math.inf):
                raise
            finer = graph.divide(planner.constraints.count or 2 * count)
            if len(finer.microbatches) <= count:
                raise
            return self._make(graph, purpose, finer, searches=False)
        if plan.microbatches == 1 < count:  # The search has chosen not to divide.
            return replace(plan, notes=tuple(n for n in plan.notes if n not in of_division))
        return plan


def _has_gradients(division: Division) -> bool:
    return any(value.meta.requires_grad for value in division.joined)


def in_turn(plans: Sequence[Plan], placement: Plan, cause: str) -> Plan:
    """Describes a call whose evaluations run these plans one after another, as `cause` has it."""
    main = max(plans, key=lambda plan: plan.step_seconds)
    seconds = sum(plan.step_seconds for plan in plans)
    resident = [0] * len(main.stages)
    for part in main.forecast.parts if main.forecast else ():
        resident[part.stage] += part.resident_bytes
    others = [plan for plan in plans if plan is not main and plan.backward]
    peaks, stages = list(main.peak_bytes), []
    for index, (stage, placed) in enumerate(zip(main.stages, placement.stages, strict=True)):
        # The others' activations wait for the backward pass too.
        held = sum(max(plan.stages[index].memory_bytes - resident[index], 0) for plan in others)
        peaks[stage.rank] += held
        busy = sum(plan.stages[index].seconds * plan.microbatches for plan in plans)
        sent = sum(plan.stages[index].sent_bytes * plan.microbatches for plan in plans)
        stage = replace(
            stage,
            modules=placed.modules,
            seconds=busy / main.microbatches,
            sent_bytes=sent // main.microbatches,
            memory_bytes=stage.memory_bytes + held,
        )
        stages.append(stage)
    note = f"The stages run in {len(plans)} turns, because {cause}."
    if main.microbatches == 1:
        note = f"One micro-batch, so stages do not overlap: {cause}."
    return replace(
        main,
        stages=tuple(stages),
        step_seconds=seconds,
        bubble=sum(plan.bubble * plan.step_seconds for plan in plans) / (seconds or 1),
        peak_bytes=tuple(peaks),
        even_split_seconds=None,
        one_rank_seconds=sum(plan.one_rank_seconds or 0 for plan in plans),
        notes=(*(each for each in main.notes if "though microbatches=" not in each), note),
    )
