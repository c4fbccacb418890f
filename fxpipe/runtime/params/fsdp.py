"""Shards a process's parameters over the replicas, with FSDP2.

FSDP2 works on modules, and stages work on tensors. So it is given a module that only hands out its
parameters: calling that gathers them for the step, and a gradient that flows back into it is
scattered when the backward pass ends. That is never put off: a gradient that waited inside FSDP2
would be out of reach of `zero_grad`.
"""

from __future__ import annotations

import copy
from collections.abc import Collection, Container, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import remote_parameters
from fxpipe.comm.distributed_group import DistributedGroup
from fxpipe.ir.graph import TracedWeights
from fxpipe.runtime.params.dtensors import local_tensor


class FsdpWeights:
    """Replaces this process's parameters by shards, and gathers them for each step.

    `group` has the replicas. Parameters with no dimensions stay whole.
    """

    def __init__(self, model: nn.Module, group: DistributedGroup) -> None:
        from torch.distributed.fsdp import fully_shard

        self._group = group
        mesh = group.device_mesh()
        by_dtype: dict[torch.dtype, dict[str, nn.Parameter]] = {}  # FSDP2 takes one at a time
        for name, parameter in model.named_parameters():
            if not remote_parameters.is_remote(parameter) and parameter.dim():
                by_dtype.setdefault(parameter.dtype, {})[name] = parameter
        self._holders: list[Any] = []  # each is a `_Holder`, and an `FSDPModule` too
        self._shards: list[list[nn.Parameter]] = []  # each holder's, as the model has them
        for parameters in by_dtype.values():
            holder: Any = _Holder(parameters)
            fully_shard(holder, mesh=mesh, reshard_after_forward=False)
            holder.set_custom_all_gather(_AllGather(group))
            holder.set_custom_reduce_scatter(_ReduceScatter(group))
            holder.set_force_sum_reduction_for_comms(True)
            self._holders.append(holder)
            self._shards.append(list(holder.held))
            replacements = dict(zip(parameters.values(), holder.held, strict=True))
            remote_parameters.replace_parameters(model, replacements)
        self.names: set[str] = set()  # of the sharded parameters
        self.rename(dict(model.named_parameters()))

    def rename(self, parameters: Mapping[str, Tensor]) -> None:
        """Takes the model's present names, which change when an adapter wraps a layer."""
        names = {id(parameter): name for name, parameter in parameters.items()}
        for holder, shards in zip(self._holders, self._shards, strict=True):
            holder.names = [names.get(id(p), f"<removed {i}>") for i, p in enumerate(shards)]
        self.names = {name for holder in self._holders for name in holder.names}

    def open(
        self, weights: TracedWeights, changed: Collection[str]
    ) -> tuple[TracedWeights, GradientUsage]:
        """The weights of one step, gathered, and the record of which of them get a gradient.

        `changed` names the weights that the step writes to, which may not be sharded ones.
        """
        if name := min(self.names.intersection(changed), default=None):
            raise ValueError(
                f"The model's forward writes to {name}, and with fsdp=True it would change only a "
                "gathered copy. Make that change outside forward, or leave fsdp out."
            )
        gathered = copy.copy(weights)
        usage = GradientUsage(self._group)
        grad_enabled = torch.is_grad_enabled()
        # FSDP2 keeps the tensors of its first call, so they may not be inference tensors.
        with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
            for holder in self._holders:
                holder.reshard()  # what an earlier call has left gathered may be out of date
                gathered.update(holder(frozenset(weights), usage))
        return gathered, usage

    def trained(self) -> set[str]:
        """The names of the sharded parameters that require a gradient."""
        return {
            name
            for holder in self._holders
            for name, weight in zip(holder.names, holder.held, strict=True)
            if weight.requires_grad
        }

    def reopen(self) -> None:
        """Gathers the weights before a backward pass, if another call's has freed them."""
        for holder in self._holders:
            holder.unshard()

    def close(self) -> None:
        """Frees the gathered weights, after a step that has no backward pass."""
        for holder in self._holders:
            holder.reshard()


class GradientUsage:
    """Which of one step's sharded weights get a gradient on any replica."""

    def __init__(self, group: DistributedGroup) -> None:
        self._group = group
        self.unused: Container[str] | None = None  # if the replicas have told each other already

    def used_anywhere(self, names: Sequence[str], used_here: list[bool]) -> list[bool]:
        if self.unused is not None:
            return [name not in self.unused for name in names]
        with self._group.guarded():
            by_replica = self._group.all_gather_object("scatters gradients", used_here)
        return [any(flags) for flags in zip(*by_replica, strict=True)]


class _Collective:
    """Runs FSDP2's collectives on the pipeline's own group, which is watched and can reconnect."""

    def __init__(self, group: DistributedGroup) -> None:
        self._group = group

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class _AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        with self._group.guarded():
            self._group.all_gather("gather weights", output_tensor, input_tensor)


class _ReduceScatter(_Collective):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        with self._group.guarded():
            self._group.reduce_scatter("scatter gradients", output_tensor, input_tensor)


class _Holder(nn.Module):
    """The module that FSDP2 shards. Calling it returns the `wanted` parameters, gathered."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.names = list(parameters)
        self.held = nn.ParameterList(parameters.values())

    def forward(self, wanted: Container[str], usage: GradientUsage) -> dict[str, Tensor]:
        tensors = _FillMissingGradients.apply(self, usage, *map(local_tensor, self.held))
        return {name: t for name, t in zip(self.names, tensors, strict=True) if name in wanted}


class _FillMissingGradients(torch.autograd.Function):
    """The identity. Its backward pass gives zeros to a weight that only other replicas have used.

    All replicas must scatter the same gradients, also of an expert that got no rows on some.
    """

    @staticmethod
    def forward(ctx: Any, holder: _Holder, usage: GradientUsage, *weights: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.holder = holder
        ctx.usage = usage
        ctx.weights = [weight.detach() for weight in weights]
        aliases = tuple(weight.detach() for weight in weights)
        pairs = zip(aliases, ctx.needs_input_grad[2:], strict=True)
        ctx.mark_non_differentiable(*(alias for alias, trained in pairs if not trained))
        return aliases

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        used = ctx.usage.used_anywhere(ctx.holder.names, [grad is not None for grad in grads])
        filled = list(grads)
        for index, trained in enumerate(ctx.needs_input_grad[2:]):
            if grads[index] is None and used[index] and trained:
                filled[index] = torch.zeros_like(ctx.weights[index])
        return None, None, *filled
