"""What each runtime spends on an action, when its stages have next to nothing to compute."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.suite import sides
from benchmarks.suite.team import Runner, Side, Team, race
from benchmarks.suite.workload import Layer, Workload

SCHEDULES = ("GPipe", "1F1B", "interleaved", "ZB-V")
MICROBATCHES, WIDTH = 32, 8
_ROUNDS = 5  # for each that was asked for, since a step takes milliseconds


def chain(modules: list[nn.Module], batch: Tensor) -> Workload:
    """A model that is its modules in turn, with a squared error."""
    target = torch.zeros_like(batch)

    def share(output: Tensor, part: Tensor) -> Tensor:
        return F.mse_loss(output, part, reduction="sum") / target.numel()

    def loss_fn(output: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(output, target)

    layers = [Layer(lambda x, module=module: (module(x),), module) for module in modules]
    model, inputs = nn.Sequential(*modules), {"input": batch}
    batches = inputs, inputs | {"target": target}
    return Workload(model, *batches, loss_fn, layers, (batch,), target, share)


def _alone(work: Workload, laps: int) -> Side:
    """The last rank's layers with no runtime and no messages, while the other core is busy too."""

    [batch], last, earlier = work.state, work.layers[-1], work.layers[: laps - 1]

    def step() -> None:
        for x, target in zip(
            batch.chunk(MICROBATCHES), work.target.chunk(MICROBATCHES), strict=True
        ):
            work.share(*last.function(x.detach().requires_grad_()), target).backward()
            for layer in earlier:
                layer.function(x.detach().requires_grad_())[0].backward(target)

    return Side(lambda: Runner(step), sides.RANKS)


def measure(name: str, rounds: int) -> dict[str, Any]:
    schedule = sides.SCHEDULES[name]
    stages = schedule.laps * sides.RANKS
    layers: list[nn.Module] = [nn.Linear(WIDTH, WIDTH) for _ in range(stages)]
    work, cuts = chain(layers, torch.randn(2 * MICROBATCHES, WIDTH)), range(1, stages)
    constraints = dict(
        microbatches=MICROBATCHES, schedule=schedule.like, split_at=list(map(str, cuts))
    )
    entries = {
        "layers": _alone(work, schedule.laps),
        "peer": sides.peer(work, sides.Setting(name, MICROBATCHES, cuts)),
        "fxpipe": sides.fxpipe(work, **constraints),
        "one process": sides.fxpipe(work, ranks=1, **constraints),
    }
    with ExitStack() as stack:
        teams = {side: stack.enter_context(Team(entry)) for side, entry in entries.items()}
        race(teams, _ROUNDS * rounds)
    actions = MICROBATCHES * schedule.laps * (3 if schedule.splits_backward else 2)  # on one rank
    times = {side: [seconds / actions for seconds in team.seconds] for side, team in teams.items()}
    return {"sides": {side: {"seconds": seconds} for side, seconds in times.items()}}
