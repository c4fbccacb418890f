"""Our stages as a DeepSpeed `PipelineModule`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Unpack

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fxpipe.adapters.cutter import CutOptions, ModelCutter, require
from fxpipe.adapters.training import TrainingAdapter


def to_deepspeed(
    model: nn.Module,
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    microbatches: int | None = None,
    stages: int | None = None,
    **options: Unpack[CutOptions],
) -> Any:
    """A module for `deepspeed.initialize`. Every rank calls it.

    With fewer `stages` than ranks, DeepSpeed makes data-parallel replicas of them.
    """
    deepspeed = require("deepspeed", "deepspeed")
    if not deepspeed.comm.is_initialized():
        raise RuntimeError("There is no process group. Call deepspeed.init_distributed first.")
    name = deepspeed.get_accelerator().device_name(int(os.environ.get("LOCAL_RANK", 0)))
    device, example = torch.device(name), (example_args, example_kwargs)
    stages = stages or dist.get_world_size()
    cutter = ModelCutter(model, example, stages, device, options, True, loss_fn, microbatches)
    return _module_class()(TrainingAdapter(cutter, device), microbatches)


class _Tie(nn.Module):
    """DeepSpeed ties whole layers, so a shared weight gets a layer that does nothing."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, message: Any) -> Any:
        return message


@cache
def _module_class() -> type:
    from deepspeed.pipe import PipelineModule, TiedLayerSpec

    class DeepSpeedPipeline(PipelineModule):
        def __init__(self, training: TrainingAdapter, microbatches: int | None) -> None:
            count, weights = len(training.plan.stages), training.weights
            own = dist.get_rank() * count // dist.get_world_size()
            tied = {n: held for n, held in training.tied.items() if weights[n].requires_grad}
            layers: list[Any] = []
            for stage in range(count):  # equally many each, so that DeepSpeed cuts where we did
                layers.append(training.stage(stage) if stage == own else nn.Identity())
                layers += [
                    TiedLayerSpec(str(key), _Tie, weights[name]) if stage in held else nn.Identity()
                    for key, (name, held) in enumerate(tied.items())
                ]
            super().__init__(layers, count, partition_method="uniform", dynamic_shape=True)
            # Otherwise DeepSpeed clips float32 gradients by the norm of the first stage's alone.
            for parameter in self.parameters():
                parameter.model_parallel = not parameter.ds_pipe_replicated
            training.group = self.mpu().get_pipe_parallel_group()
            self.plan, self._training, self._microbatches = training.plan, training, microbatches

        def train_batch(
            self, engine: Any, /, *args: Any, target: Any = None, **kwargs: Any
        ) -> Tensor:
            """One optimizer step of `engine` on this replica's whole batch. Returns the loss."""
            self._training.model.train()
            return engine.train_batch(self._load(engine, args, kwargs, target))

        @torch.no_grad()
        def eval_batch(
            self, engine: Any, /, *args: Any, target: Any = None, **kwargs: Any
        ) -> Tensor:
            """The loss in evaluation mode."""
            self._training.model.eval()
            return engine.eval_batch(self._load(engine, args, kwargs, target))

        def full_state_dict(self) -> dict[str, Any]:
            """Every weight, on the CPU. The model itself is brought up to date as well."""
            return self._training.gather(self.mpu().pp_group)

        def _load(self, engine: Any, args: Any, kwargs: Any, target: Any) -> Any:
            count = engine.gradient_accumulation_steps()
            if self._microbatches not in (None, count):
                raise ValueError(
                    f"microbatches={self._microbatches}, and DeepSpeed's "
                    f"gradient_accumulation_steps is {count}. Make them equal."
                )
            self._training.load(args, kwargs, target, count)
            return (((number,), number) for number in torch.arange(count).split(1))

    return DeepSpeedPipeline
