"""Checks that each rival gets the unsplit model's answer: python -m benchmarks.suite.check

The models are narrow, and have no dropout.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks.suite import compare, models, sides
from benchmarks.suite.sides import Setting
from benchmarks.suite.team import Side, Team, apart
from benchmarks.suite.workload import Workload

MICROBATCHES = 4
OTHERS = ("DeepSpeed", "torchgpipe", "fxpipe", "one process")
Answer = tuple[Tensor, dict[str, Tensor]]


def check(name: str, names: list[str]) -> Iterator[str]:
    """Yields each side that is right, and raises at the first that is not."""
    work = compare.prepare(name, "float32", "training", tiny=True)
    loss, gradients = apart(lambda: _expected(work))
    floor = 1e-5 * float(torch.nn.utils.get_total_norm(gradients.values()))
    for side, entry in _entries(work).items():
        if side not in names:
            continue
        with Team(entry) as team:
            team.step()
            answers: list[Answer] = team.results()
        torch.testing.assert_close(sum(part for part, _ in answers).float(), loss)
        assert {key for _, found in answers for key in found} == set(gradients), side
        for _, found in answers:
            expected = {key: gradients[key] for key in found}
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=floor)
        yield side


def _entries(work: Workload) -> dict[str, Side]:
    settings = {
        name: Setting(name, MICROBATCHES, work.even_cuts(schedule.laps * sides.RANKS))
        for name, schedule in sides.SCHEDULES.items()
    }
    halves = {"tuned": settings["1F1B"], "halves": settings["1F1B"]}
    peers = {name: sides.peer(work, setting) for name, setting in settings.items()}
    return compare.entries(work, "training", halves) | peers


def _expected(work: Workload) -> Answer:
    count = MICROBATCHES if work.mixes_rows else 1
    pieces = ({key: t.chunk(count)[i] for key, t in work.batch.items()} for i in range(count))
    loss = torch.stack([work.loss(piece) for piece in pieces]).mean()
    loss.backward()
    return loss.detach(), work.gradients()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for option, choices in (("models", [*models.MODELS]), ("sides", [*sides.SCHEDULES, *OTHERS])):
        parser.add_argument(f"--{option}", nargs="+", choices=choices, default=choices)
    options = parser.parse_args()
    torch.set_num_threads(1)
    for model in options.models:
        for right in check(model, options.sides):
            print(f"{model} is right under {right}", flush=True)
