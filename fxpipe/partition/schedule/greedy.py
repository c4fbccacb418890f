"""List scheduling for the actual costs: simulate the step, and let each free rank pick its action.

Forward passes and input gradients come first, since other ranks wait for them: a rank takes the one
that is most overdue, unless that puts too many micro-batches in flight. Weight gradients fill the
time in which it would idle, and run sooner only to make room. The oldest micro-batch can always
move, so this never deadlocks.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Collection, Sequence
from math import inf

from fxpipe.partition.schedule.actions import Action, B, F, I, R, W
from fxpipe.partition.schedule.simulate import Simulator, StageCost, Timeline, cached_action

# Hops that a micro-batch may trail the one before it, per stage on the rank, and still go first.
# Much less starves the later stages at the start; much more starves the earlier ones at the end.
_PACE = 0.7


def greedy_schedule(
    stages: Sequence[StageCost],
    microbatches: int,
    depth: float,
    limits: Sequence[float] | None = None,
    recompute: Collection[int] = (),
    split_backward: bool = True,
) -> Timeline:
    """Schedules a training step within `limits`, each rank's bytes, if any order stays within them.

    At `depth` 1, just enough micro-batches are in flight to keep equal stages busy until the first
    gradient returns; at inf, every rank runs all its forward passes first. With `split_backward`,
    a backward pass is an I and a W.
    """
    simulator = Simulator(stages, microbatches, recompute)
    free_at = simulator.free_at
    stages_per_rank = len(stages) / len(free_at)
    in_flight = [2 * depth * (len(stages) - s) / stages_per_rank for s in range(len(stages))]
    activations = [0.0] * len(free_at)
    for count, cost in zip(in_flight, stages, strict=True):
        activations[cost.rank] += count * max(cost.kept_bytes(False), cost.deferred_bytes, 1)
    schedulers = [
        _RankScheduler(simulator, rank, in_flight, max(activations), limit, split_backward)
        for rank, limit in enumerate(limits or [inf] * len(free_at))
    ]
    rank_of_hop = [stage.rank for stage in (*stages, *stages[::-1])]
    wakeups = [(simulator.ready_at[0][0], rank_of_hop[0])]
    while wakeups:
        now, rank = heapq.heappop(wakeups)
        if now < free_at[rank] or not (action := schedulers[rank].choose(now)):
            continue
        kind, stage, microbatch = action
        if stage in recompute and kind in (B, I):
            simulator.run(cached_action(R, stage, microbatch))
        simulator.run(action)
        heapq.heappush(wakeups, (free_at[rank], rank))
        hop = simulator.effects[stage][kind].hop
        if hop is not None and hop + 1 < len(rank_of_hop):
            arrival = simulator.ready_at[hop + 1][microbatch]
            receiver = rank_of_hop[hop + 1]
            if arrival >= free_at[receiver]:
                heapq.heappush(wakeups, (arrival, receiver))
    return simulator.timeline()


def greedy_forward_schedule(stages: Sequence[StageCost], microbatches: int) -> Timeline:
    """Schedules a step with no backward pass: a free rank moves the oldest micro-batch it can.

    Stages that were balanced for training may be far from equal here, and then fixed rounds stall.
    """
    simulator = Simulator(stages, microbatches, backward=False)
    free_at, ready_at = simulator.free_at, simulator.ready_at
    done = [0] * len(stages)  # micro-batches, by stage
    stages_of = [
        [s for s, cost in enumerate(stages) if cost.rank == rank] for rank in range(len(free_at))
    ]
    wakeups = [(ready_at[0][0], stages[0].rank)]
    while wakeups:
        now, rank = heapq.heappop(wakeups)
        waiting = ((done[s], s) for s in stages_of[rank] if done[s] < microbatches)
        due = [(m, s) for m, s in waiting if ready_at[s][m] <= now]
        if due and now >= free_at[rank]:
            microbatch, stage = min(due)
            simulator.run(cached_action(F, stage, microbatch))
            done[stage] += 1
            heapq.heappush(wakeups, (free_at[rank], rank))
            if stage + 1 < len(stages):
                arrival = ready_at[stage + 1][microbatch]
                heapq.heappush(wakeups, (arrival, stages[stage + 1].rank))
    return simulator.timeline()


class _RankScheduler:
    """Picks one rank's actions. A stage takes micro-batches in order, so counters say what is next.

    `in_flight` has the micro-batches that each stage would like to hold, and `activations` the
    bytes beyond which deferred weight gradients run early.
    """

    def __init__(
        self,
        simulator: Simulator,
        rank: int,
        in_flight: Sequence[float],
        activations: float,
        limit: float,
        split_backward: bool,
    ) -> None:
        self.simulator = simulator
        self.rank = rank
        self.microbatches = len(simulator.ready_at[0])
        self.stages = [s for s, stage in enumerate(simulator.stages) if stage.rank == rank]
        self.backward_kinds = {
            s: I if split_backward and simulator.stages[s].weight_grad else B for s in self.stages
        }
        self.forwards = dict.fromkeys(self.stages, 0)
        self.backwards = dict.fromkeys(self.stages, 0)
        self.deferred: deque[Action] = deque()
        self.forwards_first = in_flight[0] == inf
        self.pace = _PACE * len(self.stages)
        # Room is kept for the most that any one backward pass needs on top of what is held.
        effects = simulator.effects
        needs = (effects[s][R].growth + effects[s][k].extra for s, k in self.backward_kinds.items())
        room = limit - simulator.held[rank] - max(needs, default=0)
        self.ceiling = simulator.held[rank] + min(room, activations)
        wanted = {s: min(in_flight[s], self.microbatches) for s in self.stages}
        self.most_in_flight = self._most_in_flight(wanted, room)

    def choose(self, now: float) -> Action | None:
        """The action to start now, which the caller must then run."""
        ready_at = self.simulator.ready_at
        last_hop = 2 * len(self.simulator.stages) - 1
        may_go_back = not self.forwards_first or min(self.forwards.values()) == self.microbatches
        due = []
        for stage in self.stages:
            ahead, behind = self.forwards[stage], self.backwards[stage]
            if (
                ahead < self.microbatches
                and ahead - behind < self.most_in_flight[stage]
                and ready_at[stage][ahead] <= now
            ):
                due.append((stage + self.pace * ahead, F, stage, ahead))
            hop = last_hop - stage
            if may_go_back and behind < ahead and ready_at[hop][behind] <= now:
                due.append((hop + self.pace * behind, self.backward_kinds[stage], stage, behind))
        if not due:
            return self.deferred.popleft() if self.deferred else None
        _, kind, stage, microbatch = min(due)
        growth = self.simulator.effects[stage][kind].growth
        if self.deferred and self.simulator.held[self.rank] + growth > self.ceiling:
            return self.deferred.popleft()
        (self.forwards if kind is F else self.backwards)[stage] += 1
        if kind is I:
            self.deferred.append(cached_action(W, stage, microbatch))
        return cached_action(kind, stage, microbatch)

    def _most_in_flight(self, wanted: dict[int, float], room: float) -> dict[int, int]:
        """The most micro-batches in flight at each stage: as many as wanted, or as fit."""
        most = {s: max(1, round(count)) for s, count in wanted.items()}
        kept = {s: self.simulator.effects[s][F].growth for s in most}
        while not self.forwards_first and sum(most[s] * kept[s] for s in most) > room:
            reducible = [s for s in most if most[s] > 1 and kept[s]]
            if not reducible:
                break
            most[max(reducible, key=lambda s: most[s] / wanted[s])] -= 1
        return most
