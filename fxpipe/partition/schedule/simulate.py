"""What a schedule would cost: when each action runs, how long ranks idle, and what they hold.

`Simulator` holds the rules. `simulate` drives it with a given schedule, and `greedy.py` drives it
while choosing one, so the two cannot disagree.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from math import inf
from operator import itemgetter
from typing import NamedTuple

from fxpipe.partition.schedule.actions import (
    Action,
    ActionKind,
    B,
    F,
    I,
    R,
    Schedule,
    W,
    dependency_order,
)

cached_action = lru_cache(maxsize=2**17)(Action)  # Looking one up is quicker than making it.


class MessageCost(NamedTuple):
    """The activations or gradients that a stage sends to one other stage."""

    stage: int  # that receives it
    wire: float  # seconds for which it occupies the link
    latency: float


class StageCost(NamedTuple):
    """One stage's seconds and bytes, for one micro-batch unless said otherwise."""

    rank: int
    forward: float
    input_grad: float
    weight_grad: float
    overhead: float = 0.0  # per action
    input_bytes: int = 0
    saved_bytes: int = 0  # for the backward pass
    deferred_bytes: int = 0  # held between I and W
    scratch_bytes: int = 0  # held only during an action
    sent_bytes: int = 0  # to other ranks, in both passes
    resident_bytes: int = 0  # weights, gradients, optimizer state and buffers, held all step
    outputs: Sequence[MessageCost] = ()
    gradients: Sequence[MessageCost] = ()
    fetch: float = 0.0  # per step, until the inputs and its copies of others' weights are there
    give_back: float = 0.0  # per step, to add the gradients of other ranks' copies of its weights
    reduce: float = 0.0  # per step, on the replicas' link, while the rank goes on with other stages

    @property
    def seconds(self) -> float:
        return self.forward + self.input_grad + self.weight_grad

    @property
    def has_backward(self) -> bool:
        return self.input_grad + self.weight_grad > 0

    def kept_bytes(self, recompute: bool) -> int:
        """What a micro-batch holds here between its forward and backward passes."""
        if not self.has_backward:
            return 0
        return self.input_bytes if recompute else self.input_bytes + self.saved_bytes


class ActionEffect(NamedTuple):
    """What one kind of action does at one stage."""

    rank: int
    hop: int | None  # None if it neither waits for a message nor sends one
    seconds: float
    growth: int  # bytes that the rank holds afterwards, less those before
    extra: int  # the most it holds meanwhile, less those before
    messages: Sequence[tuple[int, int, float, float]]  # hop, rank, wire seconds, latency


@dataclass(frozen=True)
class Timeline:
    """A simulated step."""

    schedule: Schedule
    step_seconds: float
    busy_seconds: tuple[float, ...]  # per rank
    peak_bytes: tuple[int, ...]  # per rank
    # Per rank, flat: each action's start, end and bytes. The search makes many timelines and reads
    # none of this, and so many small objects would keep the garbage collector busy.
    log: Sequence[Sequence[float]] = field(repr=False)

    @property
    def bubble(self) -> float:
        """The share of the step for which the average rank is idle."""
        capacity = self.step_seconds * len(self.busy_seconds)
        return max(0.0, 1 - sum(self.busy_seconds) / capacity) if capacity else 0.0


def simulate(
    stages: Sequence[StageCost], schedule: Schedule, recompute: Collection[int] = ()
) -> Timeline:
    """Simulates one step of a valid schedule, as `with_recomputation` in `recompute` makes it."""
    order, counts = _order_and_counts(schedule)
    written = {stage for kind, stage in counts if kind is R}
    added = set(recompute) - written
    simulator = Simulator(stages, counts[F, 0], written | added, backward=len(counts) > len(stages))
    for action in order:
        if action[1] in added and action[0] in (B, I):
            simulator.run(cached_action(R, action[1], action[2]))
        simulator.run(action)
    return simulator.timeline()


@lru_cache(maxsize=16)  # The search simulates a few schedules with many different cuts.
def _order_and_counts(schedule: Schedule) -> tuple[list[Action], Counter[tuple[ActionKind, int]]]:
    """The actions in an order in which they can run, and how many there are by kind and stage."""
    order = dependency_order(schedule)
    return order, Counter(map(itemgetter(0, 1), order))


def uniform_stages(ranks: Sequence[int]) -> list[StageCost]:
    """The stages that papers draw: equal passes, free messages, one byte per live micro-batch."""
    return [StageCost(rank, 1.0, 1.0, 1.0, saved_bytes=1, deferred_bytes=1) for rank in ranks]


class Simulator:
    """A simulated step in progress.

    A micro-batch makes 2S hops through S stages: hop `s` is the forward pass of stage `s`, and hop
    `2S - 1 - s` its backward pass. Each hop waits for the one before it and for its messages.
    """

    def __init__(
        self,
        stages: Sequence[StageCost],
        microbatches: int,
        recompute: Collection[int] = (),
        backward: bool = True,
    ) -> None:
        ranks = range(1 + max(stage.rank for stage in stages))
        self.stages = stages
        self.backward = backward
        self.free_at = [0.0 for _ in ranks]  # when each rank finishes what it has begun
        self.held = [sum(s.resident_bytes for s in stages if s.rank == rank) for rank in ranks]
        # By hop and micro-batch: when it may start, or inf while the hop before has not begun.
        self.ready_at = [[inf] * microbatches for _ in range(2 * len(stages) + 1)]
        self.ready_at[0] = [stages[0].fetch] * microbatches
        self.effects = [self._effects(s, s in recompute) for s in range(len(stages))]
        self._actions: list[list[Action]] = [[] for _ in ranks]
        self._log: list[list[float]] = [[] for _ in ranks]
        # By hop and micro-batch: when the last of the messages sent so far arrives.
        self._arrived = [[stage.fetch] * microbatches for stage in (*stages, *stages[::-1])]
        self._arrived.append([0.0] * microbatches)
        self._link_free_at = [[0.0 for _ in ranks] for _ in ranks]

    def run(self, action: Action) -> None:
        """Runs `action` next on its rank. What it waits for must have been run.

        This is the search's inner loop, so it compares in place of calling `max`.
        """
        kind, stage, microbatch = action
        rank, hop, seconds, growth, extra, messages = self.effects[stage][kind]
        start = self.free_at[rank]
        actions = self._actions[rank]
        if hop is not None:
            ready = self.ready_at[hop][microbatch]
            start = ready if ready > start else start
        elif kind is W and seconds and actions[-1][:2] == action[:2]:
            seconds -= self.stages[stage].overhead  # It joins the previous W's matrix product.
        end = self.free_at[rank] = start + seconds
        actions.append(action)
        self._log[rank] += start, end, self.held[rank] + extra
        self.held[rank] += growth
        if hop is not None:
            links = self._link_free_at[rank]
            for to_hop, to_rank, wire, latency in messages:
                sent = links[to_rank] = (links[to_rank] if links[to_rank] > end else end) + wire
                arrived = self._arrived[to_hop]
                if sent + latency > arrived[microbatch]:
                    arrived[microbatch] = sent + latency
            arrival = self._arrived[hop + 1][microbatch]
            self.ready_at[hop + 1][microbatch] = arrival if arrival > end else end

    def timeline(self) -> Timeline:
        """The result, once every action has been run."""
        ends = list(self.free_at)
        if self.backward:
            if any(stage.reduce for stage in self.stages):
                ends = [self._end_of_reductions(rank) for rank in range(len(ends))]
            for stage in self.stages:
                ends[stage.rank] += stage.give_back
        return Timeline(
            schedule=tuple(map(tuple, self._actions)),
            step_seconds=max(ends),
            busy_seconds=tuple(sum(log[1::3]) - sum(log[::3]) for log in self._log),
            peak_bytes=tuple(int(max(log[2::3], default=0)) for log in self._log),
            log=self._log,
        )

    def _end_of_reductions(self, rank: int) -> float:
        """When a rank is done. Each stage all-reduces its gradients once they are complete."""
        ends = zip(self._actions[rank], self._log[rank][1::3], strict=True)
        complete_at = {action.stage: moment for action, moment in ends}
        end = 0.0
        for stage in sorted(complete_at, key=complete_at.__getitem__):
            end = max(end, complete_at[stage]) + self.stages[stage].reduce
        return end

    def _effects(self, index: int, recompute: bool) -> dict[ActionKind, ActionEffect]:
        stage = self.stages[index]
        last_hop = 2 * len(self.stages) - 1
        backward_hop = last_hop - index
        outputs = [(s, self.stages[s].rank, *cost) for s, *cost in stage.outputs]
        gradients = [(last_hop - s, self.stages[s].rank, *cost) for s, *cost in stage.gradients]

        def effect(
            hop: int | None, work: float, growth: int, messages: Sequence = ()
        ) -> ActionEffect:
            seconds = work + stage.overhead if work else 0.0
            extra = max(growth, 0) + stage.scratch_bytes
            return ActionEffect(stage.rank, hop, seconds, growth, extra, messages)

        kept = stage.kept_bytes(recompute) if self.backward else 0  # after F
        live = stage.kept_bytes(False) if self.backward else 0  # when the backward pass begins
        deferred = stage.deferred_bytes if stage.weight_grad else 0
        return {
            F: effect(index, stage.forward, kept, outputs),
            R: effect(None, stage.forward if stage.has_backward else 0.0, live - kept),
            B: effect(backward_hop, stage.input_grad + stage.weight_grad, -live, gradients),
            I: effect(backward_hop, stage.input_grad, deferred - live, gradients),
            W: effect(None, stage.weight_grad, -deferred),
        }
