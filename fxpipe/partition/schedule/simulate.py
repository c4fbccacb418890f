"""What a schedule would cost: when each action runs, how long ranks idle, and what they hold.

`Simulator` holds the rules. `simulate` drives it with a given schedule, and `greedy.py` drives it while
choosing one, so the two cannot disagree.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import inf
from operator import itemgetter
from typing import NamedTuple

from fxpipe.partition.schedule.actions import Action, B, F, I, R, Schedule, W


class MessageCost(NamedTuple):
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
    saved_bytes: int = 0
    deferred_bytes: int = 0
    scratch_bytes: int = 0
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
        """What a micro-batch holds here between its two passes."""
        return self.has_backward * (self.input_bytes + (0 if recompute else self.saved_bytes))


@dataclass(frozen=True)
class Timeline:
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


def simulate(stages: Sequence[StageCost], schedule: Schedule) -> Timeline:
    """Run a valid schedule on paper."""
    kinds = Counter(map(itemgetter(0, 1), chain.from_iterable(schedule)))
    recompute = {stage for kind, stage in kinds if kind is R}
    clock = Simulator(stages, kinds[F, 0], recompute, backward=len(kinds) > len(stages))
    queues = [list(reversed(actions)) for actions in schedule]
    while queues := [queue for queue in queues if queue]:
        stuck = True
        for queue in queues:
            while queue and clock.run(queue[-1]):
                queue.pop()
                stuck = False
        if stuck:
            raise ValueError(f"The schedule deadlocks at {queues[0][-1]}; validate() says why.")
    return clock.timeline()


def uniform_stages(
    ranks: Sequence[int], forward: float = 1.0, input_grad: float = 1.0, weight_grad: float = 1.0
) -> list[StageCost]:
    """The stages that papers draw: all alike, free messages, one byte per live micro-batch."""
    return [
        StageCost(rank, forward, input_grad, weight_grad, saved_bytes=1, deferred_bytes=1)
        for rank in ranks
    ]


class Simulator:
    """A step in progress.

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
        self._reduces = backward and any(stage.reduce for stage in stages)
        self.free = [0.0 for _ in ranks]  # when each rank finishes what it has begun
        self.held = [sum(s.resident_bytes for s in stages if s.rank == rank) for rank in ranks]
        self._actions: list[list[Action]] = [[] for _ in ranks]
        self._log: list[list[float]] = [[] for _ in ranks]
        # By hop and micro-batch: when it may start, or inf while the hop before has not begun.
        self.ready = [[inf] * microbatches for _ in range(2 * len(stages) + 1)]
        self.ready[0] = [stages[0].fetch] * microbatches
        self._arrived = [[stage.fetch] * microbatches for stage in (*stages, *stages[::-1])]
        self._arrived.append([0.0] * microbatches)
        self._link_free = [[0.0 for _ in ranks] for _ in ranks]
        self.effects = [self._effects(s, s in recompute) for s in range(len(stages))]

    def run(self, action: Action) -> bool:
        """Run `action` next on its rank; False if what it waits for has not begun."""
        kind, stage, microbatch = action
        rank, hop, seconds, growth, extra, messages = self.effects[stage][kind]
        start, actions = self.free[rank], self._actions[rank]
        if hop is not None:
            ready = self.ready[hop][microbatch]
            if ready == inf:
                return False
            start = ready if ready > start else start
        elif kind is W and seconds and actions[-1][:2] == action[:2]:
            seconds -= self.stages[stage].overhead  # It joins the previous one's matrix product.
        end = self.free[rank] = start + seconds
        actions.append(action)
        self._log[rank] += start, end, self.held[rank] + extra
        self.held[rank] += growth
        if hop is not None:
            links = self._link_free[rank]
            for to_hop, to_rank, wire, latency in messages:
                sent = links[to_rank] = (links[to_rank] if links[to_rank] > end else end) + wire
                arrived = self._arrived[to_hop]
                if sent + latency > arrived[microbatch]:
                    arrived[microbatch] = sent + latency
            arrival = self._arrived[hop + 1][microbatch]
            self.ready[hop + 1][microbatch] = arrival if arrival > end else end
        return True

    def timeline(self) -> Timeline:
        ends = list(map(self._reduced, range(len(self.free)))) if self._reduces else [*self.free]
        for stage in self.stages if self.backward else ():
            ends[stage.rank] += stage.give_back
        busy = tuple(sum(log[1::3]) - sum(log[::3]) for log in self._log)
        peaks = tuple(int(max(log[2::3], default=0)) for log in self._log)
        return Timeline(tuple(map(tuple, self._actions)), max(ends), busy, peaks, self._log)

    def _reduced(self, rank: int) -> float:
        """When a rank is done. Each stage reduces its gradients as soon as they are complete."""
        ends = zip(self._actions[rank], self._log[rank][1::3], strict=True)
        complete, end = {action.stage: moment for action, moment in ends}, 0.0
        for stage in sorted(complete, key=complete.__getitem__):
            end = max(end, complete[stage]) + self.stages[stage].reduce
        return end

    def _effects(self, index: int, recompute: bool) -> dict[str, ActionEffect]:
        stage, last_hop = self.stages[index], 2 * len(self.stages) - 1
        rank, back = stage.rank, last_hop - index
        outputs = [(s, self.stages[s].rank, *cost) for s, *cost in stage.outputs]
        gradients = [(last_hop - s, self.stages[s].rank, *cost) for s, *cost in stage.gradients]

        def effect(
            hop: int | None, work: float, growth: int, messages: Sequence = ()
        ) -> ActionEffect:
            seconds = work + stage.overhead if work else 0.0
            return ActionEffect(
                rank, hop, seconds, growth, max(growth, 0) + stage.scratch_bytes, messages
            )

        kept, live = (stage.kept_bytes(r) * self.backward for r in (recompute, False))
        deferred = stage.deferred_bytes if stage.weight_grad else 0
        return {
            F: effect(index, stage.forward, kept, outputs),
            R: effect(None, stage.forward * stage.has_backward, live - kept),
            B: effect(back, stage.input_grad + stage.weight_grad, -live, gradients),
            I: effect(back, stage.input_grad, deferred - live, gradients),
            W: effect(None, stage.weight_grad, -deferred),
        }


class ActionEffect(NamedTuple):
    """What one kind of action does at one stage."""

    rank: int
    hop: int | None  # None if it neither waits for a message nor sends one
    seconds: float
    growth: int  # bytes that the rank holds afterwards, less those before
    extra: int  # the most it holds meanwhile, less those before
    messages: Sequence[tuple[int, int, float, float]]  # hop, rank, wire seconds, latency
