"""Our stages under the schedules of `torch.distributed.pipelining`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fxpipe.adapters.cutter import CutOptions, ModelCutter
from fxpipe.adapters.training import TrainingAdapter


def to_torch_pipelining(
    model: nn.Module,
    example_args: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    loss_fn: Callable[..., Any] | None = None,
    microbatches: int | None = None,
    schedule: str = "1F1B",
    device: torch.device | str | None = None,
    **options: Unpack[CutOptions],
) -> TorchPipeline:
    """Cuts `model` over the ranks of the default process group. Every rank calls it."""
    from torch.distributed.pipelining import schedules

    kind = schedules.get_schedule_class(schedule)
    if torch.__version__ < "2.12":  # type: ignore[operator]
        raise RuntimeError(
            f"The stages of torch {torch.__version__}'s pipelining cannot send integers to each "
            "other. Upgrade torch, or use auto_pipeline."
        )
    if not dist.is_initialized():
        raise RuntimeError(
            "There is no process group. Start the script with torchrun, and call "
            "torch.distributed.init_process_group first."
        )
    ranks = list(range(dist.get_world_size()))  # of each stage
    if kind in (schedules.ScheduleZBVZeroBubble, schedules.ScheduleDualPipeV):
        ranks += ranks[::-1]
    elif issubclass(kind, schedules.PipelineScheduleMulti):
        ranks *= 2
    here = _own_device() if device is None else torch.device(device)
    if here.type != "cpu" and here.index is not None:  # which NCCL's own tensors follow
        torch.accelerator.set_device_index(here)
    example = example_args, example_kwargs
    cutter = ModelCutter(
        model,
        example,
        len(ranks),
        here,
        options,
        for_loss=True,
        loss_fn=loss_fn,
        microbatches=microbatches,
    )
    return TorchPipeline(TrainingAdapter(cutter, here), kind, ranks, microbatches)


class TorchPipeline(nn.Module):
    """This rank's stages. It is trained like the pipeline that `auto_pipeline` returns."""

    def __init__(
        self, adapter: TrainingAdapter, kind: type, ranks: list[int], microbatches: int | None
    ) -> None:
        super().__init__()
        self.plan = adapter.plan
        self.training = adapter.model.training
        self._adapter = adapter
        self._schedule_class = kind
        self._ranks = ranks
        self._own = [stage for stage, rank in enumerate(ranks) if rank == dist.get_rank()]
        self.stages = nn.ModuleList(map(adapter.stage, self._own))
        self._schedules: dict[Any, Any] = {}  # only the latest, since it holds large buffers
        self._loss_scale: Any = 1.0  # of the step under way
        self._losses: list[Tensor] = []  # of its micro-batches, on the last stage's rank

        self.microbatches = microbatches or max(self.plan.microbatches, len(ranks))
        if not microbatches and (obstacle := adapter.microbatch_obstacle):
            warnings.warn(f"fxpipe runs one micro-batch: {obstacle}.", stacklevel=3)
            self.microbatches = 1
        elif not microbatches and len(self._own) > 1:  # these schedules go in rounds
            self.microbatches += -self.microbatches % dist.get_world_size()

        self._tied = _tied_weights(adapter, ranks)
        for weight, group in self._tied:  # the ranks may have built the model from other seeds
            dist.broadcast(weight.detach(), dist.get_global_rank(group, 0), group)

    def train_step(
        self, /, *args: Any, target: Any = None, loss_scale: Any = 1.0, **kwargs: Any
    ) -> Tensor:
        """Adds the gradient of `loss * loss_scale` to each `.grad`, and returns the loss."""
        self._adapter.set_batch(args, kwargs, target, self.microbatches)
        # Earlier steps' gradients are set aside: they have been summed over the ranks already.
        tied = [
            (weight, group, weight.grad) for weight, group in self._tied if weight.requires_grad
        ]
        for weight, _, _ in tied:
            weight.grad = None
        loss = self._run(loss_scale)
        for weight, group, earlier in tied:
            grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            dist.all_reduce(grad, group=group)
            weight.grad = grad if earlier is None else earlier.add_(grad)
        return loss

    @torch.no_grad()
    def eval_step(self, /, *args: Any, target: Any = None, **kwargs: Any) -> Tensor:
        """The loss, without gradients. Not every schedule of torch's can run without them."""
        adapter = self._adapter
        rank = dist.get_rank()
        losses = []
        adapter.set_batch(args, kwargs, target, self.microbatches)
        for number in torch.arange(self.microbatches, device=adapter.device).split(1):
            message: Any = (number,)
            for index, stage in zip(self._own, self.stages, strict=True):
                if index and self._ranks[index - 1] != rank:
                    message = adapter.batch.formats[index - 1].empty(adapter.device)
                    for tensor in message:
                        dist.recv(tensor, self._ranks[index - 1])
                message = stage(message)
                if index == len(self._ranks) - 1:
                    losses.append(message)
                elif self._ranks[index + 1] != rank:
                    for tensor in message:
                        dist.send(tensor, self._ranks[index + 1])
        return self._mean(losses)

    def clip_grad_norm_(self, max_norm: float, norm_type: float = 2.0) -> Tensor:
        """Clips by the whole model's gradient norm, and returns that norm."""
        adapter = self._adapter
        counted = (w for n, w in adapter.weights.items() if adapter.holders[n][0] in self._own)
        own = nn.utils.get_total_norm([w.grad for w in counted if w.grad is not None], norm_type)
        norms = torch.zeros(dist.get_world_size(), dtype=torch.float64, device=adapter.device)
        norms[dist.get_rank()] = own
        dist.all_reduce(norms)
        total = torch.linalg.vector_norm(norms, norm_type)
        nn.utils.clip_grads_with_norm_(self.parameters(), max_norm, total)
        return total

    def full_state_dict(self) -> dict[str, Any]:
        """Every weight, on the CPU. The model itself is brought up to date as well."""
        return self._adapter.full_state_dict(self._ranks)

    def train(self, mode: bool = True) -> TorchPipeline:
        self._adapter.model.train(mode)
        return super().train(mode)

    def _run(self, loss_scale: Any) -> Tensor:
        """Runs torch's schedule. Its "inputs" and "targets" are the micro-batches' numbers."""
        self._loss_scale = loss_scale
        self._losses = []
        numbers = torch.arange(self.microbatches, device=self._adapter.device)
        inputs = [numbers] if 0 in self._own else []
        self._schedule().step(*inputs, target=numbers, return_outputs=False)
        return self._mean(self._losses)

    def _scaled_loss(self, loss: Tensor, target: Tensor) -> Tensor:
        """The schedule's loss function. The last stage has computed the loss already."""
        self._losses.append(loss.detach())
        return loss * (self._loss_scale / self.microbatches)

    def _mean(self, losses: list[Tensor]) -> Tensor:
        """The mean of the last stage's losses, on every rank."""
        device = self._adapter.device
        dtype = self._adapter.batch.chain.loss_dtype
        loss = torch.stack(losses).mean() if losses else torch.empty((), dtype=dtype, device=device)
        dist.broadcast(loss, self._ranks[-1])
        return loss

    def _schedule(self) -> Any:
        """The schedule for this batch. torch fixes its messages' shapes, so those key the cache."""
        from torch.distributed import pipelining

        batch = self._adapter.batch
        device = self._adapter.device
        count = len(self._ranks)
        messages = [each.empty() for each in batch.formats]
        key = batch.chain, *(len(tensor) for message in messages for tensor in message)
        if key not in self._schedules:
            loss = torch.empty((), dtype=batch.chain.loss_dtype, device="meta")
            messages = [messages[0][-1:], *messages, (loss,)]  # the first stage takes the number
            for message in messages[1:]:
                message[0].requires_grad_()
            stages = [
                pipelining.PipelineStage(stage, i, count, device, messages[i], messages[i + 1])
                for i, stage in zip(self._own, self.stages, strict=True)
            ]
            too_few = self._schedule_class is pipelining.Schedule1F1B and self.microbatches < count
            kind = pipelining.ScheduleGPipe if too_few else self._schedule_class
            schedule = kind(
                stages if len(stages) > 1 else stages[0],
                self.microbatches,
                loss_fn=self._scaled_loss,
                scale_grads=False,  # which would also divide earlier steps' gradients
            )
            self._schedules = {key: schedule}
        return self._schedules[key]


def _tied_weights(adapter: TrainingAdapter, stage_ranks: list[int]) -> list[tuple[Tensor, Any]]:
    """The weights that this rank shares with others, each with their process group.

    Every rank calls it, since all take part in making each group.
    """
    sharers = {
        name: tuple(sorted({stage_ranks[stage] for stage in stages}))
        for name, stages in adapter.tied.items()
    }
    groups = {ranks: dist.new_group(list(ranks)) for ranks in dict.fromkeys(sharers.values())}
    return [
        (adapter.weights[name], groups[ranks])
        for name, ranks in sharers.items()
        if dist.get_rank() in ranks and len(ranks) > 1
    ]


def _own_device() -> torch.device:
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None or dist.get_backend() == "gloo":
        return torch.device("cpu")
    return torch.device(kind.type, int(os.environ.get("LOCAL_RANK", 0)))
