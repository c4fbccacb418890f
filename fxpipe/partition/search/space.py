"""The plans that a request allows, and what any one of them would cost."""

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
    validate,
    with_recomputation,
)
from fxpipe.partition.schedule.greedy import greedy_forward_schedule, greedy_schedule
from fxpipe.partition.schedule.named import SCHEDULES
from fxpipe.partition.schedule.simulate import StageCost, Timeline, simulate
from fxpipe.partition.search.request import SearchRequest


class ScheduleChoice(NamedTuple):
    """A schedule by name, or the settings from which `greedy.greedy_schedule` makes one."""

    name: str
    depth: float = 0.0
    split: bool = True


class PlanCandidate(NamedTuple):
    microbatches: int
    ranks: tuple[int, ...]
    cuts: tuple[int, ...]
    order: ScheduleChoice
    recompute: frozenset[int] = frozenset()


@dataclass(frozen=True)
class PlanEvaluation:
    choice: PlanCandidate
    seconds: float
    bubble: float
    peak_bytes: tuple[int, ...]
    overflow: int  # the most bytes by which a rank exceeds its limit
    bare: int  # ranks without a parameter; an optimizer refuses an empty list

    @property
    def score(self) -> tuple[int, int, float]:
        return self.overflow, self.bare, self.seconds

    @property
    def time_to_beat(self) -> float:
        return inf if self.overflow else self.seconds

    def within(self, factor: float, other: PlanEvaluation) -> bool:
        """Whether this is no worse than `other` would be if it took `factor` times as long."""
        return self.score <= (other.overflow, other.bare, other.seconds * factor)


_DEEP = ScheduleChoice("searched", 2.0)
_SEARCHED = (ScheduleChoice("searched", 1.0, split=False), ScheduleChoice("searched", 1.0), _DEEP)
_SEARCHED_FORWARDS_FIRST = ScheduleChoice("searched", inf)


class SearchSpace:
    def __init__(self, request: SearchRequest) -> None:
        self.request = request
        self.priced: dict[int, PrefixCosts] = {}
        self.stages = cache(self._stages)
        self._actions = cache(self._generate)

    def sparing(self, spare: float) -> SearchSpace:
        """The same plans, with that share of each limit left free. It shares this one's caches."""
        other = copy.copy(self)
        other.request = replace(self.request, spare=spare)
        return other

    def prices(self, microbatches: int) -> PrefixCosts:
        if microbatches not in self.priced:
            request = self.request
            self.priced[microbatches] = PrefixCosts(
                request.chain(microbatches),
                request.cluster,
                request.backward,
                request.optimizer_slots,
                request.parallelism,
            )
        return self.priced[microbatches]

    def orders(self, microbatches: int, ranks: tuple[int, ...]) -> list[ScheduleChoice]:
        """The schedules that may run this placement, simplest first."""
        request, name = self.request, self.request.schedule_name
        if not request.backward:
            return [ScheduleChoice("forward")]
        if name not in ("auto", "searched"):
            runs = not request.barrier or forwards_first(self._actions(name, ranks, microbatches))
            return [ScheduleChoice(name if runs else "fthenb")]
        one_lap = len(ranks) == len(request.cluster)
        named = ["1f1b", "fthenb", "zb-h1"] if one_lap else ["interleaved", "fthenb", "zb-v"]
        searched = [_SEARCHED_FORWARDS_FIRST] * (request.joins or request.barrier)
        if request.barrier:
            named = ["fthenb"]
        else:
            searched = [*searched, *_SEARCHED]
        return searched if name == "searched" else [*map(ScheduleChoice, named), *searched]

    def likely_order(self, microbatches: int, ranks: tuple[int, ...]) -> ScheduleChoice:
        """The schedule by which to judge a placement, before there is time to try them all."""
        orders = self.orders(microbatches, ranks)
        return next((o for o in (_SEARCHED_FORWARDS_FIRST, _DEEP) if o in orders), orders[0])

    def in_flight(
        self, microbatches: int, ranks: tuple[int, ...], order: ScheduleChoice
    ) -> list[int]:
        """About how many micro-batches each stage holds at once."""
        stages, width = len(ranks), len(self.request.cluster)
        if not self.request.backward:
            return [1] * stages
        if order in (ScheduleChoice("fthenb"), _SEARCHED_FORWARDS_FIRST):
            return [microbatches] * stages
        return [min(microbatches, width - s * (stages == width)) for s in range(stages)]

    def may_recompute(self, order: ScheduleChoice) -> bool:
        """Whether recomputation is the planner's to choose."""
        request = self.request
        own = order.name == "custom" and request.actions and recomputing_stages(request.actions)
        return request.backward and request.recompute is None and not own

    def timeline(self, choice: PlanCandidate) -> Timeline:
        microbatches, ranks, cuts, order, recompute = choice
        stages = self.stages(microbatches, ranks, cuts)
        if self.request.recompute:
            recompute = frozenset(s for s, stage in enumerate(stages) if stage.has_backward)
        if order.name == "searched":
            limits = self.request.limits
            return greedy_schedule(
                stages, microbatches, order.depth, limits, recompute, order.split
            )
        actions = self._actions(order.name, ranks, microbatches)
        if order.name == "forward" and len(ranks) > len(set(ranks)):
            both = simulate(stages, actions), greedy_forward_schedule(stages, microbatches)
            return min(both, key=lambda timeline: timeline.step_seconds)
        if recompute:
            actions = with_recomputation(actions, recompute - recomputing_stages(actions))
        return simulate(stages, actions)

    def evaluate(self, choice: PlanCandidate) -> PlanEvaluation:
        request, timeline = self.request, self.timeline(choice)
        seconds, busy = timeline.step_seconds, sum(timeline.busy_seconds)
        if request.joins and request.backward and not forwards_first(timeline.schedule):
            stages = self.stages(*choice[:3])
            extra = simulate(stages, self._actions("forward", choice.ranks, choice.microbatches))
            seconds, busy = seconds + extra.step_seconds, busy + sum(extra.busy_seconds)
        seconds += self._contention(choice, timeline)
        bubble = max(0.0, 1 - busy / (seconds * len(request.cluster))) if seconds else 0.0
        excess = (p - limit for p, limit in zip(timeline.peak_bytes, request.limits, strict=True))
        return PlanEvaluation(
            choice, seconds, bubble, timeline.peak_bytes, max(0, *excess), self.bare(choice)
        )

    def bare(self, choice: PlanCandidate) -> int:
        prices = self.prices(choice.microbatches)
        before = prices.parameters[[0, *choice.cuts, len(prices)]].tolist()
        owners = {rank for s, rank in enumerate(choice.ranks) if before[s + 1] > before[s]}
        return len(self.request.cluster) - len(owners)

    def balanced_seconds(self, microbatches: int, stages: int) -> float:
        """The step if the work could be shared out perfectly and no rank ever waited."""
        actions = stages * (1 + self.request.backward)
        devices, totals = self.request.cluster.devices, self.prices(microbatches).seconds
        alone = [t[-1] + actions * d.action_overhead for d, t in zip(devices, totals, strict=True)]
        shared = microbatches / sum(1 / seconds for seconds in alone) if all(alone) else 0.0
        return shared + self.prices(microbatches).chain.serial_seconds

    def least_seconds(self, choice: PlanCandidate, cuts: Sequence[Sequence[int]]) -> list[float]:
        """For `choice` with each of `cuts`, a time that no schedule can beat.

        A rank waits for its first micro-batch and does its work. Then either its weight gradients
        remain, or its last input gradient has yet to pass through the stages before it.
        """
        count, ranks = choice.microbatches, choice.ranks
        prices, devices = self.prices(count), self.request.cluster.devices
        bounds = np.zeros((len(cuts), len(ranks) + 1), int)
        bounds[:, 1:-1], bounds[:, -1] = np.reshape(cuts, (len(cuts), len(ranks) - 1)), len(prices)
        seconds = prices.passes[ranks, bounds[:, 1:]] - prices.passes[ranks, bounds[:, :-1]]
        forward, inputs, weights = seconds.transpose(2, 0, 1)  # Each is [cuts, stage].
        again = forward * [s in choice.recompute for s in range(len(ranks))] * (inputs > 0)
        overhead = np.array([devices[rank].action_overhead for rank in ranks])
        urgent = sum(work + overhead * (work > 0) for work in (forward, again, inputs))
        hosts = np.equal.outer(ranks, range(len(devices)))  # [stage, rank]
        fill, drain = ((t.cumsum(axis=1) - t)[:, hosts.argmax(axis=0)] for t in (forward, inputs))
        finish = fill + count * urgent @ hosts + np.maximum(count * weights @ hosts, drain)
        return (finish.max(axis=1) + prices.chain.serial_seconds).tolist()

    def may_fit(self, choice: PlanCandidate) -> bool:
        """False if even one micro-batch at a time is too much for these stages."""
        room = list(self.request.limits)
        stages = self.stages(*choice[:3])
        for stage in stages:
            room[stage.rank] -= stage.resident_bytes
        return all(stage.kept_bytes(False) <= room[stage.rank] for stage in stages)

    def _contention(self, choice: PlanCandidate, timeline: Timeline) -> float:
        """What threads lose by sharing the interpreter lock: where Python is all the work, they
        lose all their overlap, and where it is little, they seldom meet."""
        cluster, chain = self.request.cluster, self.prices(choice.microbatches).chain
        span, busy = timeline.step_seconds - chain.serial_seconds, sum(timeline.busy_seconds)
        if not cluster.threaded or not 0 < span < busy:
            return 0.0
        passes = chain.python_seconds[: None if self.request.backward else 1]
        actions = zip(timeline.schedule, cluster.devices, strict=True)
        python = choice.microbatches * sum(passes)
        python += sum(len(some) * device.action_overhead for some, device in actions)
        return python * (1 - span / busy) * min(python / span, 1)

    def _stages(
        self, microbatches: int, ranks: tuple[int, ...], cuts: tuple[int, ...]
    ) -> Sequence[StageCost]:
        return self.prices(microbatches).stages(cuts, ranks)

    def _generate(self, name: str, ranks: tuple[int, ...], microbatches: int) -> Schedule:
        if name != "custom":
            return SCHEDULES[name](ranks, microbatches)
        own, written = self.request.schedule, self.request.actions
        if written is None:
            assert callable(own)
            actions = as_schedule(own(ranks, microbatches))
        else:  # A short batch leaves out the later micro-batches, which cannot cause a deadlock.
            actions = tuple(tuple(a for a in row if a.microbatch < microbatches) for row in written)
        validate(actions, ranks, microbatches)
        return actions
