"""What the sweep found for one case, and the file that keeps it between runs."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

VERDICTS = {
    "right": "equal to the unsplit model, really split, and several micro-batches at every step",
    "serial": "equal and really split, but in some step the stages take turns",
    "batchnorm": "equal and really split, but batch norm in training needs the whole batch",
    "mixing": "equal, but the unsplit model lets one row or document change another",
    "unsplit": "equal, but not really split",
    "refused": "fxpipe raised an error",
    "wrong": "no error, and a different loss, gradient or buffer",
    "timeout": "over the time limit",
    "skipped": "no small, repeatable, unsplit run to compare with",
}


@dataclass(frozen=True)
class Result:
    name: str  # group/architecture
    verdict: str
    reason: str = ""
    model: str = ""
    dtype: str = ""  # that decided the verdict
    error: float | None = None  # the largest relative difference
    tolerance: float = 0  # for that
    microbatches: list[int] = field(default_factory=list)  # of each step
    seconds: list[float] = field(default_factory=list)  # of processor time, for each step
    traces: list[int] = field(default_factory=list)  # made by the end of each step
    notes: list[str] = field(default_factory=list)

    @property
    def group(self) -> str:
        return self.name.partition("/")[0]


def load(path: Path | None) -> dict[str, Result]:
    """The latest result of each case, oldest first."""
    lines = path.read_text().splitlines() if path and path.exists() else []
    latest: dict[str, Result] = {}
    for line in lines:
        result = Result(**json.loads(line))
        latest.pop(result.name, None)
        latest[result.name] = result
    return latest


def append(path: Path, result: Result) -> None:
    with path.open("a") as file:
        print(json.dumps(asdict(result)), file=file)
