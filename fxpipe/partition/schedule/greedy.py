"""A schedule made for the actual costs: play the step, and let each free rank choose its action.

Forward passes and input gradients come first, since other ranks wait for them: a rank takes the one
that is most overdue, unless that puts too many micro-batches in flight. Weight gradients fill the
time in which it would idle, and run sooner only to make room. The oldest micro-batch can always
move, so this never deadlocks.
"""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Collection, Sequence
from functools import lru_cache
from math import inf

from fxpipe.partition.schedule.actions import Action, B, F, I, R, W
from fxpipe.partition.schedule.simulate import Simulator, StageCost, Timeline

# Hops that a micro-batch may trail the one before it, per stage on the rank, and still go first.
# Much less starves the later stages at the start; much more starves the earlier ones at the end.
_PACE = 0.7

_action = lru_cache(maxsize=2**15)(Action)  # Looking one up is quicker than making it.


def greedy_schedule(
    stages: Sequence[StageCost],
    microbatches: int,
    depth: float,
    limits: Sequence[float] | None = None,
    recompute: Collection[int] = (),
    split: bool = True,
) -> Timeline:
    """Schedule one step within `limits`, the bytes of each rank, if any order stays within them.

    At `depth` 1, just enough micro-batches are in flight to keep equal stages busy until the first
    gradient returns; at inf, every rank runs all its forward passes first. Without `split`,
    backward passes stay whole.
    """
    clock = Simulator(stages, microbatches, recompute)
    laps = len(stages) / len(clock.free)
    wanted = [2 * depth * (len(stages) - s) / laps for s in range(len(stages))]
    share = [0.0] * len(clock.free)
    for count, cost in zip(wanted, stages, strict=True):
        share[cost.rank] += count * max(cost.kept_bytes(False), cost.deferred_bytes, 1)
    ranks = [
        _Rank(clock, rank, wanted, max(share), limits[rank] if limits else inf, recompute, split)
        for rank in range(len(clock.free))
    ]
    hosts = [stage.rank for stage in (*stages, *stages[::-1])]
    wakeups = [(clock.ready[0][0], hosts[0])]
    while wakeups:
        now, rank = heapq.heappop(wakeups)
        if now < clock.free[rank] or not (action := ranks[rank].choose(now)):
            continue
        kind, stage, microbatch = action
        if stage in recompute and kind in (B, I):
            clock.run(Action(R, stage, microbatch))
        clock.run(action)
        heapq.heappush(wakeups, (clock.free[rank], rank))
        hop = clock.effects[stage][kind].hop
        if hop is not None and hop + 1 < len(hosts):
            arrival, reader = clock.ready[hop + 1][microbatch], hosts[hop + 1]
            if arrival >= clock.free[reader]:
                heapq.heappush(wakeups, (arrival, reader))
    return clock.timeline()


def greedy_forward_schedule(stages: Sequence[StageCost], microbatches: int) -> Timeline:
    """A step with no backward pass, in which a free rank moves the oldest micro-batch that it can.

    Stages that were balanced for training may be far from equal here, and then fixed rounds stall.
    """
    clock, done = Simulator(stages, microbatches, backward=False), [0] * len(stages)
    hosted = [
        [s for s, cost in enumerate(stages) if cost.rank == r] for r in range(len(clock.free))
    ]
    wakeups = [(clock.ready[0][0], stages[0].rank)]
    while wakeups:
        now, rank = heapq.heappop(wakeups)
        waiting = ((done[s], s) for s in hosted[rank] if done[s] < microbatches)
        due = [(m, s) for m, s in waiting if clock.ready[s][m] <= now]
        if due and now >= clock.free[rank]:
            microbatch, stage = min(due)
            clock.run(_action(F, stage, microbatch))
            done[stage] += 1
            heapq.heappush(wakeups, (clock.free[rank], rank))
            if stage + 1 < len(stages):
                arrival = clock.ready[stage + 1][microbatch]
                heapq.heappush(wakeups, (arrival, stages[stage + 1].rank))
    return clock.timeline()


class _Rank:
    """One rank's choices. Each stage takes micro-batches in order, so counters say what is next."""

    def __init__(
        self,
        clock: Simulator,
        rank: int,
        wanted: Sequence[float],
        activations: float,
        limit: float,
        recompute: Collection[int],
        split: bool,
    ) -> None:
        self.clock, self.rank = clock, rank
        self.total = len(clock.ready[0])
        self.stages = [s for s, stage in enumerate(clock.stages) if stage.rank == rank]
        self.kinds = {s: I if split and clock.stages[s].weight_grad else B for s in self.stages}
        self.forwards = dict.fromkeys(self.stages, 0)
        self.backwards = dict.fromkeys(self.stages, 0)
        self.deferred: deque[Action] = deque()
        self.forwards_first = wanted[0] == inf
        self.pace = _PACE * len(self.stages)
        effects = {s: clock.effects[s] for s in self.stages}
        # Room is kept for the most that any one backward pass needs on top of what is held.
        reserve = max((e[R].growth + e[self.kinds[s]].extra for s, e in effects.items()), default=0)
        room = limit - clock.held[rank] - reserve
        self.ceiling = clock.held[rank] + min(room, activations)
        self.caps = self._caps({s: min(wanted[s], self.total) for s in self.stages}, room)

    def choose(self, now: float) -> Action | None:
        """The action to start now, which the caller then runs."""
        ready, last_hop = self.clock.ready, 2 * len(self.clock.stages) - 1
        backward = not self.forwards_first or min(self.forwards.values()) == self.total
        due = []
        for stage in self.stages:
            ahead, behind = self.forwards[stage], self.backwards[stage]
            if (
                ahead < self.total
                and ahead - behind < self.caps[stage]
                and ready[stage][ahead] <= now
            ):
                due.append((stage + self.pace * ahead, F, stage, ahead))
            hop = last_hop - stage
            if backward and behind < ahead and ready[hop][behind] <= now:
                due.append((hop + self.pace * behind, self.kinds[stage], stage, behind))
        if not due:
            return self.deferred.popleft() if self.deferred else None
        _, kind, stage, microbatch = min(due)
        growth = self.clock.effects[stage][kind].growth
        if self.deferred and self.clock.held[self.rank] + growth > self.ceiling:
            return self.deferred.popleft()
        (self.forwards if kind is F else self.backwards)[stage] += 1
        if kind is I:
            self.deferred.append(_action(W, stage, microbatch))
        return _action(kind, stage, microbatch)

    def _caps(self, wanted: dict[int, float], room: float) -> dict[int, int]:
        """The most micro-batches in flight at each stage: as many as wanted, or as fit."""
        caps = {s: max(1, round(count)) for s, count in wanted.items()}
        kept = {s: self.clock.effects[s][F].growth for s in caps}
        while not self.forwards_first and sum(caps[s] * kept[s] for s in caps) > room:
            spare = [s for s in caps if caps[s] > 1 and kept[s]]
            if not spare:
                break
            caps[max(spare, key=lambda s: caps[s] / wanted[s])] -= 1
        return caps
