"""Shards a process's parameters over the replicas, with FSDP2.

FSDP2 works on modules, and stages work on tensors. So it is given a module that only hands out its
parameters: calling that gathers them for the step, and a gradient that flows back into it is
scattered when the backward pass ends. That is never put off: a gradient that waited inside FSDP2
would be out of reach of `zero_grad`.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Container, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxpipe import absent
from fxpipe.runtime.distributed.dtensors import local
from fxpipe.runtime.mesh import DATA
from fxpipe.tracer.graph import TracedWeights

if TYPE_CHECKING:
    from fxpipe.runtime.distributed.processes import Processes


class ShardedWeights:
    def __init__(self, model: nn.Module, crew: Processes) -> None:
        from torch.distributed.fsdp import fully_shard

        self._crew, mesh = crew, crew.mesh.torch[DATA]
        crew.world.entrusted.append(mesh.get_group())
        kinds: dict[torch.dtype, dict[str, nn.Parameter]] = {}  # FSDP2 takes one dtype at a time
        for name, parameter in model.named_parameters():
            if not absent.is_absent(parameter) and parameter.dim():
                kinds.setdefault(parameter.dtype, {})[name] = parameter
        self.names = {name for parameters in kinds.values() for name in parameters}
        self._holders: list[Any] = []
        for parameters in kinds.values():
            holder = _Holder(parameters, self._used_anywhere)
            self._holders.append(fully_shard(holder, mesh=mesh, reshard_after_forward=False))
            absent.replace(model, dict(zip(parameters.values(), holder.held, strict=True)))

    def open(self, weights: TracedWeights, changed: Collection[str]) -> TracedWeights:
        """The weights of one step, gathered."""
        if name := min(self.names.intersection(changed), default=None):
            raise ValueError(
                f"The model's forward writes to {name}, and with fsdp=True it would change only a "
                "gathered copy. Make that change outside forward, or leave fsdp out."
            )
        opened, grad = copy.copy(weights), torch.is_grad_enabled()
        # FSDP2 keeps the tensors of its first call, so they may not be inference tensors.
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            for holder in self._holders:
                holder.reshard()  # what an earlier call has left gathered may be out of date
                opened.update(holder(frozenset(weights)))
        return opened

    def reopen(self) -> None:
        """Another call's backward pass may have freed what this one's is about to read."""
        for holder in self._holders:
            holder.unshard()

    def close(self) -> None:
        for holder in self._holders:
            holder.reshard()

    def _used_anywhere(self, used: list[bool]) -> list[bool]:
        crew = self._crew
        with crew.guarded():
            found = crew.world.gather("scatters gradients", used, crew.mesh.team(DATA))
        return [any(flags) for flags in zip(*found, strict=True)]


class _Holder(nn.Module):
    def __init__(self, parameters: Mapping[str, Tensor], used_anywhere: Callable[..., Any]) -> None:
        super().__init__()
        self.names, self.used_anywhere = list(parameters), used_anywhere
        self.held = nn.ParameterList(parameters.values())

    def forward(self, wanted: Container[str]) -> dict[str, Tensor]:
        tensors = _Aligned.apply(self.used_anywhere, *map(local, self.held))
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
        return None, *(
            torch.zeros_like(like) if grad is None and anywhere else grad
            for grad, like, anywhere in zip(grads, ctx.like, used, strict=True)
        )
