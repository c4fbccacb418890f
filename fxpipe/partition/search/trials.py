"""The state of a search: the candidates simulated so far, the best of them, and the effort spent.

Effort is counted in simulated actions, never in time, so one request always gives one plan.
"""

from __future__ import annotations

from math import inf
from operator import attrgetter

from fxpipe.partition.search.space import PlanCandidate, PlanEvaluation, ScheduleChoice, SearchSpace

PROMISING = 1.03  # A plan this close to the best may overtake it with some more work.
_TIGHT = 0.7  # Above this share of its limit, a rank's memory may be what slows it.
_SETUP = 8  # the effort of preparing one stage for a simulation

_WORST = PlanEvaluation(
    PlanCandidate(microbatches=0, ranks=(), cuts=(), schedule=ScheduleChoice("")),
    seconds=inf,
    bubble=1.0,
    peak_bytes=(),
    overflow=2**63,
    parameter_free_ranks=0,
)

score = attrgetter("score")


class SearchTrials:
    """Evaluates each candidate once. A plan whose step is longer than `deadline` is of no use."""

    def __init__(self, space: SearchSpace, deadline: float = inf) -> None:
        self.space = space
        self.request = space.request
        self.deadline = deadline
        self.evaluations: dict[PlanCandidate, PlanEvaluation] = {}
        self.best = _WORST
        self.spent = 0
        self.worthwhile = 1 + self.request.tolerance  # the least speed-up that counts

    @property
    def time_to_beat(self) -> float:
        return min(self.best.time_to_beat, self.deadline)

    def evaluate(self, candidate: PlanCandidate) -> PlanEvaluation:
        if candidate not in self.evaluations:
            self.evaluations[candidate] = self.space.evaluate(candidate)
            self.best = min(self.best, self.evaluations[candidate], key=score)
            self.spent += effort(candidate)
        return self.evaluations[candidate]

    def fit(self, candidate: PlanCandidate) -> PlanEvaluation:
        """Evaluates `candidate`, adding recomputation stage by stage on ranks that overflow."""
        best = latest = self.evaluate(candidate)
        while latest.overflow and (more := self.recompute_more(latest, share=1.0)):
            latest = self.evaluate(more)
            best = min(best, latest, key=score)
        return best

    def recompute_more(
        self, evaluation: PlanEvaluation, share: float = _TIGHT
    ) -> PlanCandidate | None:
        """On each rank above `share` of its limit, recomputes the stage where that saves most."""
        candidate = evaluation.candidate
        stages = self.space.stages(candidate)
        more = set()
        for rank in self.tight_ranks(evaluation, share):
            savings = {
                s: stage.kept_bytes(False) - stage.kept_bytes(True)
                for s, stage in enumerate(stages)
                if stage.rank == rank and s not in candidate.recompute
            }
            if any(savings.values()):
                more.add(max(savings, key=savings.__getitem__))
        if not more or not self.space.may_recompute(candidate.schedule):
            return None
        return candidate._replace(recompute=candidate.recompute | more)

    def tight_ranks(self, evaluation: PlanEvaluation, share: float = _TIGHT) -> list[int]:
        """The ranks whose peak is above `share` of their limit."""
        peaks, limits = evaluation.peak_bytes, self.request.limits
        return [rank for rank, peak in enumerate(peaks) if peak > share * limits[rank]]

    def hopeless(self, microbatches: int, stages: int) -> bool:
        """Whether even perfect balance would leave such a plan too slow to be chosen."""
        least = self.space.balanced_seconds(microbatches, stages)
        return least > min(self.best.time_to_beat * self.worthwhile, self.deadline)

    def contenders(
        self, rival: PlanEvaluation, candidate: PlanCandidate, cuts: list[tuple[int, ...]]
    ) -> list[tuple[float, PlanCandidate]]:
        """`candidate` with those of `cuts` that might beat `rival`, sorted by lower bound."""
        bounds = zip(self.space.lower_bounds(candidate, cuts), cuts, strict=True)
        target = min(rival.time_to_beat, self.deadline)
        return sorted((least, candidate._replace(cuts=c)) for least, c in bounds if least < target)

    def simplest(self) -> PlanEvaluation:
        """The simplest plan among those about as good as the best."""
        close = (one for one in self.evaluations.values() if one.within(self.worthwhile, self.best))
        return min(close, key=self.complexity)

    def complexity(self, evaluation: PlanEvaluation) -> tuple[float, ...]:
        """Sorts by stages, then recomputation, micro-batches, the schedule's place, and time."""
        count, ranks, _, schedule, recompute = evaluation.candidate
        place = self.space.schedules(count, ranks).index(schedule)
        return len(ranks), len(recompute), count, place, evaluation.seconds


def effort(candidate: PlanCandidate) -> int:
    """The cost of simulating `candidate`, in actions."""
    return len(candidate.ranks) * (3 * candidate.microbatches + _SETUP)
