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
    device = torch.device(name)
    stages = stages or dist.get_world_size()
    cutter = ModelCutter(
        model,
        (example_args, example_kwargs),
        stages,
        device,
        options,
        for_loss=True,
        loss_fn=loss_fn,
        microbatches=microbatches,
    )
    return _module_class()(TrainingAdapter(cutter, device), microbatches)


class _TiedWeight(nn.Module):
    """DeepSpeed ties whole layers, so a shared weight gets a layer that does nothing."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, message: Any) -> Any:
        return message


@cache
def _module_class() -> type:
    """Defines the module's class, whose base exists only once DeepSpeed has been imported."""
    from deepspeed.pipe import PipelineModule, TiedLayerSpec

    class DeepSpeedPipeline(PipelineModule):
        """This rank's stage, as a module that DeepSpeed's engine trains."""

        def __init__(self, adapter: TrainingAdapter, microbatches: int | None) -> None:
            count = len(adapter.plan.stages)
            weights = adapter.weights
            own = dist.get_rank() * count // dist.get_world_size()
            tied = {n: held for n, held in adapter.tied.items() if weights[n].requires_grad}
            layers: list[Any] = []
            for stage in range(count):  # equally many each, so that DeepSpeed cuts where we did
                layers.append(adapter.stage(stage) if stage == own else nn.Identity())
                layers += [
                    TiedLayerSpec(str(key), _TiedWeight, weights[name])
                    if stage in held
                    else nn.Identity()
                    for key, (name, held) in enumerate(tied.items())
                ]
            super().__init__(layers, count, partition_method="uniform", dynamic_shape=True)
            # Otherwise DeepSpeed clips float32 gradients by the norm of the first stage's alone.
            for parameter in self.parameters():
                parameter.model_parallel = not parameter.ds_pipe_replicated
            self.plan = adapter.plan
            self._adapter = adapter
            self._microbatches = microbatches
            self._group = self.mpu().get_pipe_parallel_group()

        def train_batch(
            self, engine: Any, /, *args: Any, target: Any = None, **kwargs: Any
        ) -> Tensor:
            """One optimizer step of `engine` on this replica's whole batch. Returns the loss."""
            self._adapter.model.train()
            return engine.train_batch(self._data_iterator(engine, args, kwargs, target))

        @torch.no_grad()
        def eval_batch(
            self, engine: Any, /, *args: Any, target: Any = None, **kwargs: Any
        ) -> Tensor:
            """The loss in evaluation mode."""
            self._adapter.model.eval()
            return engine.eval_batch(self._data_iterator(engine, args, kwargs, target))

        def full_state_dict(self) -> dict[str, Any]:
            """Every weight, on the CPU. The model itself is brought up to date as well."""
            return self._adapter.full_state_dict(self.mpu().pp_group, self._group)

        def _data_iterator(self, engine: Any, args: Any, kwargs: Any, target: Any) -> Any:
            """Sets the batch. The engine's "data" and "labels" are the micro-batches' numbers."""
            count = engine.gradient_accumulation_steps()
            if self._microbatches not in (None, count):
                raise ValueError(
                    f"microbatches={self._microbatches}, and DeepSpeed's "
                    f"gradient_accumulation_steps is {count}. Make them equal."
                )
            self._adapter.set_batch(args, kwargs, target, count, self._group)
            return (((number,), number) for number in torch.arange(count).split(1))

    return DeepSpeedPipeline
