"""Actions with their times, predicted or recorded."""

from __future__ import annotations

from typing import NamedTuple

from fxpipe.partition.plan import Plan
from fxpipe.partition.schedule.actions import ActionKind, B, F, I, R, W

KIND_NAMES = {
    F: "forward",
    B: "backward",
    I: "input gradient",
    W: "weight gradient",
    R: "recompute",
}


class ActionSpan(NamedTuple):
    """An action with its start and end."""

    kind: ActionKind
    stage: int
    microbatches: tuple[int, ...]  # Weight gradients are computed for several at once.
    start: float  # seconds
    end: float
    nbytes: int = 0  # the most that the rank holds meanwhile, where that is predicted

    @property
    def numbers(self) -> str:
        return ",".join(map(str, self.microbatches))

    def shifted(self, seconds: float) -> ActionSpan:
        return self._replace(start=self.start + seconds, end=self.end + seconds)

    def __str__(self) -> str:
        kind = KIND_NAMES[self.kind].capitalize()
        return f"{kind} of stage {self.stage}, micro-batch {self.numbers}"


def predicted(plan: Plan) -> list[list[ActionSpan]] | None:
    """Each rank's actions; or None if the plan was saved without their times, or edited since."""
    logs = plan.forecast.log if plan.forecast else ()
    if [len(log) for log in logs] != [3 * len(actions) for actions in plan.actions]:
        return None
    return [
        [
            ActionSpan(kind, stage, (microbatch,), start / 1e9, end / 1e9, nbytes)
            for (kind, stage, microbatch), start, end, nbytes in zip(
                actions, log[::3], log[1::3], log[2::3], strict=True
            )
        ]
        for actions, log in zip(plan.actions, logs, strict=True)
    ]
