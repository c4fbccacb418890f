"""Both real runtimes on 8 ranks, with each stage asleep for as long as an H100 would compute.

A stage is one convolution, whose three weights are the seconds of its three passes. In the ranks'
processes the CPU kernels of convolution only sleep, so neither runtime is changed in any way, and
each separates input gradients from weight gradients by its own means.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks import scale
from benchmarks.suite import sides
from benchmarks.suite.overhead import chain
from benchmarks.suite.team import Runner, Side, Team, apart, race
from benchmarks.suite.workload import Workload
from fxpipe._torch.rng import StepSeed
from fxpipe.partition.blocks import Blocks
from fxpipe.partition.constraints import Constraints
from fxpipe.partition.cost.prefix_costs import PrefixCosts
from fxpipe.partition.hardware.resolve import resolve_cluster
from fxpipe.partition.schedule.actions import Schedule
from fxpipe.partition.schedule.named import SCHEDULES
from fxpipe.partition.schedule.simulate import StageCost, simulate
from fxpipe.runtime.program_cache import ProgramCache

MODELS = ("Llama-3-8B", "Gemma-2-2B", "T5-3B")
RANKS, MICROBATCHES = 8, 32
STRETCH = 16  # eight ranks' Python takes turns on the cores, which longer sleeps make up for
_SCHEDULES = [name for name in sides.SCHEDULES if name != "GPipe"]  # 1F1B takes as long


@dataclass(frozen=True)
class Layout:
    stages: Sequence[StageCost]
    actions: Schedule

    @property
    def seconds(self) -> float:
        return simulate(self.stages, self.actions).step_seconds

    @property
    def once(self) -> float:
        """What the simulator charges once a step: serial work, and weights that ranks share."""
        bare = [stage._replace(fetch=0.0, give_back=0.0) for stage in self.stages]
        return self.seconds - simulate(bare, self.actions).step_seconds


def measure(model: str, rounds: int) -> dict[str, Any]:
    """At the H100's own pace against each schedule of the peer; then slowed, against its best."""
    layouts = apart(lambda: _layouts(model))
    quick = _race(layouts, 1, rounds)
    best = min(_SCHEDULES, key=lambda name: layouts[name].seconds)
    slow = _race({name: layouts[name] for name in (best, "fxpipe")}, STRETCH, min(rounds, 2))
    return {"paces": {"1": quick, str(STRETCH): slow}}


def emulation(name: str, layout: Layout, stretch: float) -> Side:
    """fxpipe, or one of the peer's schedules. Its result is the seconds that each rank slept."""
    count = 1 + max(action.microbatch for actions in layout.actions for action in actions)
    work, ranks = _sleeping_model(layout.stages, count, stretch), len(layout.actions)
    cuts = range(1, len(layout.stages))
    if name == "fxpipe":
        constraints = {"schedule": layout.actions, "split_at": [str(cut) for cut in cuts]}
        side = sides.fxpipe(work, ranks, portable=True, **constraints)
    else:
        side = sides.peer(work, sides.Setting(name, count, cuts), ranks)
    once = stretch * layout.once

    def build() -> Runner:
        runner, kernels = side.build(), _SleepingKernels()

        def step() -> float:
            kernels.slept = 0.0
            runner.step()
            time.sleep(once)
            return kernels.slept

        return Runner(step, runner.setting, lambda slept: slept)

    return replace(side, build=build)


def _race(layouts: dict[str, Layout], stretch: float, rounds: int) -> dict[str, Any]:
    with ExitStack() as stack:
        teams = {
            name: stack.enter_context(Team(emulation(name, layout, stretch)))
            for name, layout in layouts.items()
        }
        race(teams, rounds)
        for name, team in teams.items():
            work = stretch * MICROBATCHES * sum(stage.seconds for stage in layouts[name].stages)
            if abs((slept := sum(team.results())) / work - 1) > 1e-3:
                raise RuntimeError(f"{name} slept for {slept} s, and its stages add up to {work}.")
    return {
        name: {
            "seconds": [seconds / stretch for seconds in team.seconds],
            "simulated": layouts[name].seconds,
            "stages": len(layouts[name].stages),
        }
        for name, team in teams.items()
    }


def _layouts(name: str) -> dict[str, Layout]:
    model, cluster = scale.on_meta(scale.MODELS[name]), resolve_cluster(f"{RANKS}xH100")
    batch = scale.batch_for(model, MICROBATCHES)
    program_cache = ProgramCache(model, cluster, Constraints(microbatches=MICROBATCHES), None, {})
    inputs = program_cache.inputs((), batch, None)
    plan = program_cache.place(inputs, StepSeed(), for_loss=True)
    trace, point = program_cache.trace(inputs, StepSeed(), for_loss=True)
    ours = program_cache.program_for(trace, for_loss=True).costs.chain(point, MICROBATCHES)
    stages = PrefixCosts(ours, cluster).stages(
        program_cache.planner.cuts(plan, ours.names), plan.ranks
    )
    layouts = {"fxpipe": Layout(stages, plan.actions)}
    theirs = scale.as_written(model, batch, cluster, MICROBATCHES)
    for schedule in _SCHEDULES:
        ranks = sides.SCHEDULES[schedule].ranks(RANKS)
        stages = PrefixCosts(theirs, cluster).stages(
            Blocks(theirs.modules).even_cuts(len(ranks)), ranks
        )
        actions = SCHEDULES[sides.SCHEDULES[schedule].like](ranks, MICROBATCHES)
        layouts[schedule] = Layout(stages, actions)
    return layouts


def _sleeping_model(stages: Sequence[StageCost], microbatches: int, stretch: float) -> Workload:
    modules: list[nn.Module] = []
    for stage in stages:
        modules.append(layer := nn.Conv1d(1, 1, 3, padding=1, bias=False))
        seconds = [stage.forward, stage.input_grad, stage.weight_grad]
        layer.weight.data = stretch * torch.tensor([[seconds]])
    # The first stage has an input-gradient pass only if a weight comes before it.
    modules[0] = nn.Sequential(nn.PReLU(), modules[0])
    return chain(modules, torch.ones(microbatches, 1, 8))


class _SleepingKernels:
    """For as long as this lives, a convolution sleeps for each row that it is given."""

    def __init__(self) -> None:
        self.slept = 0.0
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
            self._library.impl("convolution", self._forward, "CPU")
            self._library.impl("convolution_backward", self._backward, "CPU")

    def _forward(self, x: Tensor, weight: Tensor, *_: Any) -> Tensor:
        self._sleep(len(x) * weight.tolist()[0][0][0])
        return x.clone()

    def _backward(self, grad: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
        (of_input, of_weight, _), seconds = options[-1], weight.tolist()[0][0]
        self._sleep(len(x) * (of_input * seconds[1] + of_weight * seconds[2]))
        return grad.clone() if of_input else None, weight.clone() if of_weight else None, None

    def _sleep(self, seconds: float) -> None:
        self.slept += seconds
        time.sleep(seconds)
