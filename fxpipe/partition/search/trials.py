"""The search's ledger: the plans simulated so far, the best of them, and the effort spent.

Effort is counted in simulated actions, never in time, so one request always gives one plan.
"""

from __future__ import annotations

from math import inf
from operator import attrgetter

from fxpipe.partition.search.space import PlanCandidate, PlanEvaluation, ScheduleChoice, SearchSpace

PROMISING = 1.03  # A plan this close to the best may overtake it with some more work.
_TIGHT = 0.7  # Above this share of its limit, a rank's memory may be what slows it.
_SETUP = 8  # the effort of preparing one stage for a simulation

score = attrgetter("score")


class SearchTrials:
    def __init__(self, space: SearchSpace, deadline: float = inf) -> None:
        """A plan whose step takes longer than `deadline` is of no use."""
        self.space, self.deadline = space, deadline
        self.outcomes: dict[PlanCandidate, PlanEvaluation] = {}
        self.best = PlanEvaluation(
            PlanCandidate(0, (), (), ScheduleChoice("")), inf, 1.0, (), overflow=2**63, bare=0
        )
        self.spent = 0
        self.worthwhile = 1 + space.request.tolerance

    @property
    def time_to_beat(self) -> float:
        return min(self.best.time_to_beat, self.deadline)

    def evaluate(self, choice: PlanCandidate) -> PlanEvaluation:
        if choice not in self.outcomes:
            self.outcomes[choice] = self.space.evaluate(choice)
            self.best = min(self.best, self.outcomes[choice], key=score)
            self.spent += effort(choice)
        return self.outcomes[choice]

    def fit(self, choice: PlanCandidate) -> PlanEvaluation:
        """Evaluate `choice`, adding recomputation stage by stage on each rank that overflows."""
        best = outcome = self.evaluate(choice)
        while outcome.overflow and (more := self.recompute_more(outcome, share=1.0)):
            outcome = self.evaluate(more)
            best = min(best, outcome, key=score)
        return best

    def recompute_more(
        self, outcome: PlanEvaluation, share: float = _TIGHT
    ) -> PlanCandidate | None:
        """On each rank above `share` of its limit, recompute the stage where that saves most."""
        choice, more = outcome.choice, set()
        stages = self.space.stages(*choice[:3])
        for rank in self.tight_ranks(outcome, share):
            savings = {
                s: stage.kept_bytes(False) - stage.kept_bytes(True)
                for s, stage in enumerate(stages)
                if stage.rank == rank and s not in choice.recompute
            }
            if any(savings.values()):
                more.add(max(savings, key=savings.__getitem__))
        if not more or not self.space.may_recompute(choice.order):
            return None
        return choice._replace(recompute=choice.recompute | more)

    def tight_ranks(self, outcome: PlanEvaluation, share: float = _TIGHT) -> list[int]:
        limits = self.space.request.limits
        return [rank for rank, peak in enumerate(outcome.peak_bytes) if peak > share * limits[rank]]

    def hopeless(self, microbatches: int, stages: int) -> bool:
        """Whether even perfect balance would leave such a plan too slow to be chosen."""
        least = self.space.balanced_seconds(microbatches, stages)
        return least > min(self.best.time_to_beat * self.worthwhile, self.deadline)

    def contenders(
        self, rival: PlanEvaluation, choice: PlanCandidate, cuts: list[tuple[int, ...]]
    ) -> list[tuple[float, PlanCandidate]]:
        """`choice` with those of `cuts` that might beat `rival`, by the least time of each."""
        bounds = zip(self.space.least_seconds(choice, cuts), cuts, strict=True)
        target = min(rival.time_to_beat, self.deadline)
        return sorted((least, choice._replace(cuts=c)) for least, c in bounds if least < target)

    def simplest(self) -> PlanEvaluation:
        """The simplest plan among those about as good as the best."""
        close = (o for o in self.outcomes.values() if o.within(self.worthwhile, self.best))
        return min(close, key=self.complexity)

    def complexity(self, outcome: PlanEvaluation) -> tuple[float, ...]:
        count, ranks, _, order, recompute = outcome.choice
        plainness = self.space.orders(count, ranks).index(order)
        return len(ranks), len(recompute), count, plainness, outcome.seconds


def effort(choice: PlanCandidate) -> int:
    return len(choice.ranks) * (3 * choice.microbatches + _SETUP)
