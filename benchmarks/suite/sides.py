"""How each library runs a workload. A step gives this rank's part of the loss, or the output."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from benchmarks.suite.team import Runner, Side
from benchmarks.suite.workload import Stage, Workload, shared_weights
from fxpipe import auto_pipeline
from fxpipe.partition.schedule.named import looped, v_shaped

RANKS = 2


class Schedule(NamedTuple):
    """One of the peer's."""

    kind: type
    laps: int  # stages per rank
    shape: Callable[[int, int], tuple[int, ...]]
    like: str  # the nearest of fxpipe's

    @property
    def splits_backward(self) -> bool:
        return self.like == "zb-v"

    def ranks(self, count: int) -> tuple[int, ...]:
        return self.shape(self.laps * count, count)


SCHEDULES = {
    "GPipe": Schedule(pipelining.ScheduleGPipe, 1, looped, "fthenb"),
    "1F1B": Schedule(pipelining.Schedule1F1B, 1, looped, "1f1b"),
    "interleaved": Schedule(pipelining.ScheduleInterleaved1F1B, 2, looped, "interleaved"),
    "interleaved ZB": Schedule(pipelining.ScheduleInterleavedZeroBubble, 2, looped, "zb-v"),
    "ZB-V": Schedule(pipelining.ScheduleZBVZeroBubble, 2, v_shaped, "zb-v"),
    "DualPipeV": Schedule(pipelining.ScheduleDualPipeV, 2, v_shaped, "zb-v"),
}


@dataclass(frozen=True)
class Setting:
    schedule: str
    microbatches: int
    cuts: Sequence[int]  # the first layer of each later stage

    def __str__(self) -> str:
        return f"{self.schedule} x{self.microbatches}, cut at {' '.join(map(str, self.cuts))}"


def unsplit(work: Workload, threads: int, compile: bool = False) -> Side:
    def train() -> Tensor:
        work.model.zero_grad()
        loss = work.loss(work.batch)
        loss.backward()
        return loss.detach()

    def build() -> Runner:
        if compile:
            work.model.compile()
        return _runner(work, train, lambda: work.model(**work.inputs))

    return Side(build, threads=threads)


def fxpipe(work: Workload, ranks: int = RANKS, portable: bool = False, **options: Any) -> Side:
    """With `ranks=1`, one process drives two workers. `portable` turns the CPU plug-in off."""

    def build() -> Runner:
        training = work.model.training
        example, loss_fn = (work.batch, work.loss_fn) if training else (work.inputs, None)
        with torch.set_grad_enabled(training):
            pipe = auto_pipeline(work.model, example_kwargs=example, loss_fn=loss_fn, **options)

        def train() -> Tensor:
            pipe.zero_grad()
            return pipe.train_step(**work.batch) / ranks

        plan = pipe.plan
        setting = f"{plan.schedule} x{plan.microbatches}, {len(plan.stages)} stages"
        return _runner(work, train, lambda: pipe(**work.inputs), setting)

    environment = {"FXPIPE_CPU_KERNELS": "0"} if portable else {}
    return Side(build, ranks, RANKS if ranks == 1 else 1, environment)


def peer(work: Workload, setting: Setting, ranks: int = RANKS, compile: bool = False) -> Side:
    """`torch.distributed.pipelining`, with a summed loss and one gradient for a tied weight."""

    def build() -> Runner:
        rank, schedule = dist.get_rank(), SCHEDULES[setting.schedule]
        modules, owners = work.stages(setting.cuts), schedule.ranks(ranks)
        tied, share = shared_weights(modules, owners), work.share
        stages = [
            pipelining.PipelineStage(module, index, len(modules), torch.device("cpu"))
            for index, module in enumerate(modules)
            if owners[index] == rank
        ]
        work.keep_only(stage.submod for stage in stages)
        if compile:
            share = torch.compile(share)
            for layer in work.layers:
                layer.function = torch.compile(layer.function)
        runtime = schedule.kind(
            stages if schedule.laps > 1 else stages[0],
            setting.microbatches,
            loss_fn=share if work.model.training else None,
            scale_grads=False,
        )
        inputs = work.state if rank == owners[0] else ()

        def train() -> Tensor:
            work.model.zero_grad()
            losses: list[Tensor] = []
            scoring = {"target": work.target, "losses": losses} if rank == owners[-1] else {}
            runtime.step(*inputs, **scoring, return_outputs=False)
            _sum_gradients(tied)
            return torch.tensor([loss.item() for loss in losses], dtype=torch.float64).sum()

        return _runner(work, train, lambda: runtime.eval(*inputs), str(setting))

    return Side(build, ranks)


def torchgpipe(work: Workload, setting: Setting) -> Side:
    """It has one worker for all CPU partitions, so that worker gets both cores."""

    def build() -> Runner:
        from torchgpipe import GPipe

        chain = nn.Sequential(*map(_Tupled, work.stages(setting.cuts)))
        devices, chunks = ["cpu"] * RANKS, setting.microbatches
        pipe = GPipe(chain, [1] * RANKS, devices=devices, chunks=chunks, checkpoint="never")

        def train() -> Tensor:
            work.model.zero_grad()
            loss = work.share(pipe(work.state), work.target)
            loss.backward()
            return loss.detach()

        return _runner(work, train, lambda: pipe(work.state), f"x{chunks}")

    return Side(build, threads=RANKS)


def deepspeed(work: Workload, setting: Setting) -> Side:
    """Its pipeline engine, for training in float32, with the optimizer's own work left out."""

    def build() -> Runner:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # it prints as it starts
        import deepspeed

        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it needs a compiler
        deepspeed.init_distributed(dist_backend="gloo", auto_mpi_discovery=False, verbose=False)
        count, stages = setting.microbatches, work.stages(setting.cuts)
        states = zip(*(tensor.chunk(count) for tensor in work.state), strict=True)
        pieces = list(zip(states, work.target.chunk(count), strict=True))
        tied, layers = shared_weights(stages, range(RANKS)), _packed(stages, pieces[0][0])
        work.keep_only([stages[dist.get_rank()]])
        module = deepspeed.PipelineModule(
            layers,
            RANKS,
            loss_fn=lambda output, target: work.share(output, target) * count,
            partition_method="uniform",
        )
        gradients: dict[str, Tensor] = {}

        class Recorder(torch.optim.SGD):
            def step(self, closure: Any = None) -> None:
                _sum_gradients(tied)
                gradients.update(work.gradients())  # the engine is about to drop them

        config = {
            "train_batch_size": work.rows,
            "gradient_accumulation_steps": count,
            "gradient_clipping": 0.0,
            "steps_per_print": 2**30,
        }
        optimizer = Recorder(module.parameters())
        engine, *_ = deepspeed.initialize(model=module, optimizer=optimizer, config=config)

        def train() -> Tensor:
            gradients.clear()
            return engine.train_batch(iter(pieces)) / RANKS

        return Runner(train, str(setting), lambda loss: (loss, gradients))

    return Side(build, RANKS, environment={"DS_ACCELERATOR": "cpu"})


def _runner(
    work: Workload, train: Callable[[], Tensor], forward: Callable[[], Any], setting: str = ""
) -> Runner:
    if work.model.training:
        return Runner(train, setting, lambda loss: (loss, work.gradients()))
    return Runner(torch.no_grad()(forward), setting, lambda output: output)


def _sum_gradients(weights: Sequence[nn.Parameter]) -> None:
    for weight in weights:
        dist.all_reduce(weight.grad)


class _Tupled(nn.Module):
    """A stage that takes its tensors as one argument, and may convert them on the way."""

    def __init__(self, stage: Stage, before: Any = None, after: Any = None) -> None:
        super().__init__()
        self.stage, self.before, self.after = stage, before, after

    def forward(self, state: Any) -> Any:
        state = (state,) if isinstance(state, Tensor) else state
        output = self.stage(*(self.before(*state) if self.before else state))
        return self.after(*output) if self.after else output


def _packed(stages: Sequence[Stage], example: Sequence[Tensor]) -> list[nn.Module]:
    """DeepSpeed runs a backward pass for each float at a cut, so they cross it as one tensor."""
    first, second = stages
    with torch.no_grad():
        crossing = first(*example)
    if isinstance(crossing, Tensor):
        return [_Tupled(first), _Tupled(second)]
    shapes = [tensor.shape if tensor.is_floating_point() else None for tensor in crossing]

    def pack(*state: Tensor) -> tuple[Tensor, ...]:
        floats = torch.cat([tensor.flatten() for tensor in state if tensor.is_floating_point()])
        return floats, *(tensor for tensor in state if not tensor.is_floating_point())

    def unpack(floats: Tensor, *others: Tensor) -> list[Tensor]:
        parts, rest = iter(floats.split([s.numel() for s in shapes if s])), iter(others)
        return [next(parts).view(shape) if shape else next(rest) for shape in shapes]

    return [_Tupled(first, after=pack), _Tupled(second, before=unpack)]
