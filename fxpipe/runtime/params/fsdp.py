"""Shards a process's parameters over the replicas, with FSDP2.

FSDP2 works on modules, and stages work on tensors. So it is given a module that only hands out its
parameters: calling that gathers them for the step, and a gradient that flows back into it is
scattered when the backward pass ends. That is never put off: a gradient that waited inside FSDP2
would be out of reach of `zero_grad`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxpipe._torch import remote_parameters
from fxpipe.comm.mesh import DATA
from fxpipe.ir.graph import TracedWeights
from fxpipe.runtime.params.dtensors import local_tensor

if TYPE_CHECKING:
    from fxpipe.runtime.runners.processes import ProcessRunner


class FsdpWeights:
    def __init__(self, model: nn.Module, runner: ProcessRunner) -> None:
        from torch.distributed.fsdp import fully_shard

        self._crew, mesh = runner, runner.device_mesh(DATA)
        kinds: dict[torch.dtype, dict[str, nn.Parameter]] = {}  # FSDP2 takes one dtype at a time
        for name, parameter in model.named_parameters():
            if not remote_parameters.is_remote(parameter) and parameter.dim():
                kinds.setdefault(parameter.dtype, {})[name] = parameter
        self._holders: list[Any] = []
        self._shards: list[list[nn.Parameter]] = []  # each holder's, as the model has them
        for parameters in kinds.values():
            holder: Any = _Holder(parameters)
            fully_shard(holder, mesh=mesh, reshard_after_forward=False)
            holder.set_custom_all_gather(_AllGather(runner))
            holder.set_custom_reduce_scatter(_ReduceScatter(runner))
            holder.set_force_sum_reduction_for_comms(True)
            self._holders.append(holder)
            self._shards.append(list(holder.held))
            remote_parameters.replace_parameters(
                model, dict(zip(parameters.values(), holder.held, strict=True))
            )
        self.rename(dict(model.named_parameters()))

    def rename(self, parameters: Mapping[str, Tensor]) -> None:
        """Follows the model, in which a parameter moves when an adapter wraps its layer."""
        names = {id(parameter): name for name, parameter in parameters.items()}
        for holder, shards in zip(self._holders, self._shards, strict=True):
            holder.names = [names.get(id(p), f"<removed {i}>") for i, p in enumerate(shards)]
        self.names = {name for holder in self._holders for name in holder.names}

    def open(
        self, weights: TracedWeights, changed: Collection[str]
    ) -> tuple[TracedWeights, GradientUsage]:
        """The weights of one step, gathered, and the record of which of them get a gradient."""
        if name := min(self.names.intersection(changed), default=None):
            raise ValueError(
                f"The model's forward writes to {name}, and with fsdp=True it would change only a "
                "gathered copy. Make that change outside forward, or leave fsdp out."
            )
        opened, grad = copy.copy(weights), torch.is_grad_enabled()
        usage = GradientUsage(self._crew)
        # FSDP2 keeps the tensors of its first call, so they may not be inference tensors.
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            for holder in self._holders:
                holder.reshard()  # what an earlier call has left gathered may be out of date
                opened.update(holder(frozenset(weights), usage.anywhere))
        return opened, usage

    def trained(self) -> set[str]:
        pairs = (zip(holder.names, holder.held, strict=True) for holder in self._holders)
        return {name for some in pairs for name, weight in some if weight.requires_grad}

    def reopen(self) -> None:
        """Another call's backward pass may have freed what this one's is about to read."""
        for holder in self._holders:
            holder.unshard()

    def close(self) -> None:
        for holder in self._holders:
            holder.reshard()


class GradientUsage:
    """Which of one step's sharded weights get a gradient on any replica."""

    def __init__(self, runner: ProcessRunner) -> None:
        self._crew = runner
        self.unused: Container[str] | None = None  # if the replicas have told each other already

    def anywhere(self, used: Mapping[str, bool]) -> list[bool]:
        runner, unused = self._crew, self.unused
        if unused is not None:
            return [name not in unused for name in used]
        with runner.guarded():
            found = runner.world.gather(
                "scatters gradients", [*used.values()], runner.mesh.team(DATA)
            )
        return [any(flags) for flags in zip(*found, strict=True)]


class _Collective:
    """FSDP2's collectives run on the pipeline's own group, which is watched and can reconnect."""

    def __init__(self, runner: ProcessRunner) -> None:
        self._crew = runner

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        with self._crew.guarded():
            self._crew.group(DATA).all_gather("gather weights", output_tensor, input_tensor)


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        with self._crew.guarded():
            self._crew.group(DATA).reduce_scatter("scatter gradients", output_tensor, input_tensor)


class _Holder(nn.Module):
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names, self.held = list(parameters), nn.ParameterList(parameters.values())

    def forward(self, wanted: Container[str], anywhere: Callable[..., Any]) -> dict[str, Tensor]:
        def used_anywhere(used: list[bool]) -> list[bool]:
            return anywhere(dict(zip(self.names, used, strict=True)))

        tensors = _Aligned.apply(used_anywhere, *map(local_tensor, self.held))
        return {name: t for name, t in zip(self.names, tensors, strict=True) if name in wanted}


class _Aligned(torch.autograd.Function):
    """All replicas must scatter the same gradients, also of an expert that only some have used."""

    @staticmethod
    def forward(ctx: Any, used_anywhere: Callable[..., Any], *weights: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.used_anywhere, ctx.like = used_anywhere, [weight.detach() for weight in weights]
        aliases = tuple(weight.detach() for weight in weights)
        pairs = zip(aliases, ctx.needs_input_grad[1:], strict=True)
        ctx.mark_non_differentiable(*(alias for alias, trained in pairs if not trained))
        return aliases

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        used = ctx.used_anywhere([grad is not None for grad in grads])
        used = [
            flag and trained for flag, trained in zip(used, ctx.needs_input_grad[1:], strict=True)
        ]
        return None, *(
            torch.zeros_like(like) if grad is None and anywhere else grad
            for grad, like, anywhere in zip(grads, ctx.like, used, strict=True)
        )
