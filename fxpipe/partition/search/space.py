"""The candidate plans that a request allows, and what any one of them would cost."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import inf
from typing import NamedTuple

import numpy as np

from fxpipe.partition.cost.prefix_costs import PrefixCosts
from fxpipe.partition.schedule.actions import (
    Schedule,
    as_schedule,
    forwards_first,
    recomputing_stages,
)
from fxpipe.partition.schedule.greedy import greedy_forward_schedule, greedy_schedule
from fxpipe.partition.schedule.named import SCHEDULES
from fxpipe.partition.schedule.simulate import StageCost, Timeline, simulate
from fxpipe.partition.schedule.validation import validate
from fxpipe.partition.search.request import SearchRequest


class ScheduleChoice(NamedTuple):
    """A schedule by name. For "searched", it also has the arguments of `greedy_schedule`."""

    name: str
    depth: float = 0.0
    split_backward: bool = True


class PlanCandidate(NamedTuple):
    """One point of the search space: every decision that a plan records."""

    microbatches: int
    ranks: tuple[int, ...]  # of each stage
    cuts: tuple[int, ...]  # the first unit of each stage but the first
    schedule: ScheduleChoice
    recompute: frozenset[int] = frozenset()  # stages


@dataclass(frozen=True)
class PlanEvaluation:
    """A candidate with its simulated time and memory."""

    candidate: PlanCandidate
    seconds: float
    bubble: float
    peak_bytes: tuple[int, ...]
    overflow: int  # the most bytes by which a rank exceeds its limit
    parameter_free_ranks: int  # worth avoiding, since an optimizer refuses an empty list

    @property
    def score(self) -> tuple[int, int, float]:
        """Lower is better."""
        return self.overflow, self.parameter_free_ranks, self.seconds

    @property
    def time_to_beat(self) -> float:
        return inf if self.overflow else self.seconds

    def within(self, factor: float, other: PlanEvaluation) -> bool:
        """Whether this is no worse than `other` would be if it took `factor` times as long."""
        return self.score <= (other.overflow, other.parameter_free_ranks, other.seconds * factor)


_GPIPE = ScheduleChoice("fthenb")
_GREEDY_FORWARDS_FIRST = ScheduleChoice("searched", depth=inf)
_GREEDY_DEEP = ScheduleChoice("searched", depth=2.0)
_GREEDY = (
    ScheduleChoice("searched", depth=1.0, split_backward=False),
    ScheduleChoice("searched", depth=1.0),
    _GREEDY_DEEP,
)


class SearchSpace:
    """Lists the schedules for a placement, simulates candidates, and bounds their times."""

    def __init__(self, request: SearchRequest) -> None:
        self.request = request
        self.costs_by_count: dict[int, PrefixCosts] = {}  # the micro-batch counts tried so far
        self._stage_costs = cache(self._compute_stage_costs)
        self._actions = cache(self._generate_actions)

    def with_request(self, request: SearchRequest) -> SearchSpace:
        """Shares this space's caches, so `request` may differ only in limits and recomputation."""
        other = copy.copy(self)
        other.request = request
        return other

    def with_reserve(self, reserve: float) -> SearchSpace:
        """The same candidates, with that share of each limit left free."""
        return self.with_request(replace(self.request, reserve=reserve))

    def costs(self, microbatches: int) -> PrefixCosts:
        """The costs of one micro-batch, with the batch cut into that many."""
        if microbatches not in self.costs_by_count:
            request = self.request
            self.costs_by_count[microbatches] = PrefixCosts(
                request.chain(microbatches),
                request.cluster,
                backward=request.backward,
                optimizer_slots=request.optimizer_slots,
                parallelism=request.parallelism,
            )
        return self.costs_by_count[microbatches]

    def stages(self, candidate: PlanCandidate) -> Sequence[StageCost]:
        return self._stage_costs(candidate.microbatches, candidate.ranks, candidate.cuts)

    def schedules(self, microbatches: int, ranks: tuple[int, ...]) -> list[ScheduleChoice]:
        """The schedules that may run this placement, simplest first."""
        request, name = self.request, self.request.schedule_name
        if not request.backward:
            return [ScheduleChoice("forward")]
        if name not in ("auto", "searched"):
            if request.barrier and not forwards_first(self._actions(name, ranks, microbatches)):
                return [_GPIPE]
            return [ScheduleChoice(name)]
        if request.barrier:
            named, greedy = [_GPIPE], [_GREEDY_FORWARDS_FIRST]
        else:
            named = _training_schedules(several_per_rank=len(ranks) > len(request.cluster))
            greedy = [_GREEDY_FORWARDS_FIRST, *_GREEDY] if request.loss_mixes_rows else [*_GREEDY]
        return greedy if name == "searched" else named + greedy

    def likely_schedule(self, microbatches: int, ranks: tuple[int, ...]) -> ScheduleChoice:
        """The schedule by which to judge a placement, before there is time to try them all."""
        schedules = self.schedules(microbatches, ranks)
        preferred = (s for s in (_GREEDY_FORWARDS_FIRST, _GREEDY_DEEP) if s in schedules)
        return next(preferred, schedules[0])

    def in_flight(
        self, microbatches: int, ranks: tuple[int, ...], schedule: ScheduleChoice
    ) -> list[int]:
        """About how many micro-batches each stage holds at once."""
        stages, width = len(ranks), len(self.request.cluster)
        if not self.request.backward:
            return [1] * stages
        if schedule in (_GPIPE, _GREEDY_FORWARDS_FIRST):
            return [microbatches] * stages
        if stages == width:
            return [min(microbatches, width - stage) for stage in range(stages)]
        return [min(microbatches, width)] * stages

    def may_recompute(self, schedule: ScheduleChoice) -> bool:
        """Whether recomputation is the search's to choose."""
        request = self.request
        if schedule.name == "custom" and request.actions and recomputing_stages(request.actions):
            return False
        return request.backward and request.recompute is None

    def timeline(self, candidate: PlanCandidate) -> Timeline:
        """Simulates the candidate's schedule."""
        microbatches, ranks, _, schedule, recompute = candidate
        stages = self.stages(candidate)
        if self.request.recompute:
            recompute = frozenset(s for s, stage in enumerate(stages) if stage.has_backward)
        if schedule.name == "searched":
            limits = self.request.limits
            return greedy_schedule(
                stages, microbatches, schedule.depth, limits, recompute, schedule.split_backward
            )
        actions = self._actions(schedule.name, ranks, microbatches)
        if schedule.name == "forward" and len(ranks) > len(set(ranks)):
            both = simulate(stages, actions), greedy_forward_schedule(stages, microbatches)
            return min(both, key=lambda timeline: timeline.step_seconds)
        return simulate(stages, actions, recompute)

    def needs_extra_forward(self, schedule: Schedule) -> bool:
        """Whether the step must begin with a forward pass without gradients, to get the loss."""
        request = self.request
        return request.loss_mixes_rows and request.backward and not forwards_first(schedule)

    def evaluate(self, candidate: PlanCandidate) -> PlanEvaluation:
        """Simulates a whole step."""
        request, timeline = self.request, self.timeline(candidate)
        seconds = timeline.step_seconds
        busy = sum(timeline.busy_seconds)
        if self.needs_extra_forward(timeline.schedule):
            forward = self._actions("forward", candidate.ranks, candidate.microbatches)
            extra = simulate(self.stages(candidate), forward)
            seconds += extra.step_seconds
            busy += sum(extra.busy_seconds)
        seconds += self._interpreter_lock_seconds(candidate, timeline)
        excess = (p - limit for p, limit in zip(timeline.peak_bytes, request.limits, strict=True))
        return PlanEvaluation(
            candidate,
            seconds,
            bubble=max(0.0, 1 - busy / (seconds * len(request.cluster))) if seconds else 0.0,
            peak_bytes=timeline.peak_bytes,
            overflow=max(0, *excess),
            parameter_free_ranks=self.parameter_free_ranks(candidate),
        )

    def parameter_free_ranks(self, candidate: PlanCandidate) -> int:
        """How many ranks would own no parameter."""
        costs = self.costs(candidate.microbatches)
        before = costs.parameters[[0, *candidate.cuts, len(costs)]].tolist()
        owners = {rank for s, rank in enumerate(candidate.ranks) if before[s + 1] > before[s]}
        return len(self.request.cluster) - len(owners)

    def one_rank_seconds(self, microbatches: int, stages: int) -> list[float]:
        """For each rank, one micro-batch's time if it ran the whole model in that many stages."""
        actions = 2 * stages if self.request.backward else stages
        pairs = zip(self.request.cluster.devices, self.costs(microbatches).seconds, strict=True)
        return [float(totals[-1]) + actions * device.action_overhead for device, totals in pairs]

    def balanced_seconds(self, microbatches: int, stages: int) -> float:
        """The step if the work could be shared out perfectly and no rank ever waited."""
        alone = self.one_rank_seconds(microbatches, stages)
        shared = microbatches / sum(1 / seconds for seconds in alone) if all(alone) else 0.0
        return shared + self.costs(microbatches).chain.serial_seconds

    def lower_bounds(self, candidate: PlanCandidate, cuts: Sequence[Sequence[int]]) -> list[float]:
        """For `candidate` with each of `cuts`, a step time that no schedule can beat.

        A rank waits for its first micro-batch and does its work. Then either its weight gradients
        remain, or its last input gradient has yet to pass through the stages before it.
        """
        count, ranks = candidate.microbatches, candidate.ranks
        costs, devices = self.costs(count), self.request.cluster.devices
        bounds = np.zeros((len(cuts), len(ranks) + 1), int)
        bounds[:, 1:-1] = np.reshape(cuts, (len(cuts), len(ranks) - 1))
        bounds[:, -1] = len(costs)
        seconds = costs.passes[ranks, bounds[:, 1:]] - costs.passes[ranks, bounds[:, :-1]]
        forward, inputs, weights = seconds.transpose(2, 0, 1)  # Each is [cuts, stage].
        recomputed = forward * [s in candidate.recompute for s in range(len(ranks))] * (inputs > 0)
        overhead = np.array([devices[rank].action_overhead for rank in ranks])
        urgent = sum(work + overhead * (work > 0) for work in (forward, recomputed, inputs))
        on_rank = np.equal.outer(ranks, range(len(devices)))  # [stage, rank]
        first_stages = on_rank.argmax(axis=0)
        fill = (forward.cumsum(axis=1) - forward)[:, first_stages]
        drain = (inputs.cumsum(axis=1) - inputs)[:, first_stages]
        finish = fill + count * urgent @ on_rank + np.maximum(count * weights @ on_rank, drain)
        return (finish.max(axis=1) + costs.chain.serial_seconds).tolist()

    def may_fit(self, candidate: PlanCandidate) -> bool:
        """False if even one micro-batch at a time is too much for these stages."""
        room = list(self.request.limits)
        stages = self.stages(candidate)
        for stage in stages:
            room[stage.rank] -= stage.resident_bytes
        return all(stage.kept_bytes(False) <= room[stage.rank] for stage in stages)

    def _interpreter_lock_seconds(self, candidate: PlanCandidate, timeline: Timeline) -> float:
        """What threads lose by sharing the interpreter lock.

        Where Python is all the work they lose all their overlap, and where it is little they
        seldom want the lock at once.
        """
        cluster, chain = self.request.cluster, self.costs(candidate.microbatches).chain
        span = timeline.step_seconds - chain.serial_seconds
        busy = sum(timeline.busy_seconds)
        if not cluster.threaded or not 0 < span < busy:
            return 0.0
        passes = chain.python_seconds if self.request.backward else chain.python_seconds[:1]
        by_rank = zip(timeline.schedule, cluster.devices, strict=True)
        python = candidate.microbatches * sum(passes)
        python += sum(len(actions) * device.action_overhead for actions, device in by_rank)
        return python * (1 - span / busy) * min(python / span, 1)

    def _compute_stage_costs(
        self, microbatches: int, ranks: tuple[int, ...], cuts: tuple[int, ...]
    ) -> Sequence[StageCost]:
        return self.costs(microbatches).stages(cuts, ranks)

    def _generate_actions(self, name: str, ranks: tuple[int, ...], microbatches: int) -> Schedule:
        if name != "custom":
            return SCHEDULES[name](ranks, microbatches)
        function, written = self.request.schedule, self.request.actions
        if written is None:
            assert callable(function)
            actions = as_schedule(function(ranks, microbatches))
        else:  # A short batch leaves out the later micro-batches, which cannot cause a deadlock.
            actions = tuple(tuple(a for a in row if a.microbatch < microbatches) for row in written)
        validate(actions, ranks, microbatches)
        return actions


def _training_schedules(several_per_rank: bool) -> list[ScheduleChoice]:
    """The named schedules that are meant for several stages per rank, or for one.

    GPipe is always among them, since it needs no extra forward pass where the loss mixes rows.
    """
    choices = []
    for name, schedule in SCHEDULES.items():
        suits = any((count > 1) == several_per_rank for count in schedule.stages_per_rank)
        if schedule.backward and (suits or name == _GPIPE.name):
            choices.append(ScheduleChoice(name))
    return choices
