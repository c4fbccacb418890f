"""Tensor parallelism in a running job: the ranks' collectives, and their parts of the weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fxpipe import absent
from fxpipe.comm.groups import span
from fxpipe.partition.tensor.collectives import Team
from fxpipe.runtime.mesh import TENSOR

if TYPE_CHECKING:
    from fxpipe.runtime.distributed.processes import Processes


@dataclass(frozen=True)
class Peers(Team):
    """The tensor ranks of this process's stages. They wait and fail as any other ranks do."""

    crew: Processes

    @classmethod
    def of(cls, crew: Processes) -> Peers:
        return cls(crew.mesh.size(TENSOR), crew.mesh.index(TENSOR), crew)

    def total(self, x: Tensor, largest: bool = False) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        how = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM
        self._run("all-reduce", dist.all_reduce, x, op=how)
        return x

    def gather(self, x: Tensor) -> Tensor:
        whole = x.new_empty(self.size, *x.shape)
        collect = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
        self._run("all-gather", collect, whole.view(-1), x.contiguous().view(-1))
        return whole

    def scatter_total(self, x: Tensor) -> Tensor:
        if self.crew.group(TENSOR).name() == "gloo":  # whose reduce-scatter is an all-reduce anyway
            return self.total(x)[self.rank].clone()
        part = x.new_empty(x.shape[1:])
        scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
        self._run("reduce-scatter", scatter, part.view(-1), x.contiguous().view(-1))
        return part

    def _run(self, what: str, collective: Any, *tensors: Tensor, **options: Any) -> None:
        crew, operator = self.crew, self.crew.world.operator
        with crew.guarded():  # The caller's own backward pass may be what has led here.
            group, peer = crew.group(TENSOR), crew.mesh.team(TENSOR)[self.rank - 1]
            work = collective(*tensors, **options, group=group, async_op=True)
            limit = [span(operator.timeout)] if group.name() == "gloo" else []
            operator.attend(what, peer, tensors[0].nbytes, work.wait, *limit)


def split_weights(crew: Processes, names: Iterable[str], axes: Mapping[str, int]) -> None:
    """Replaces these parameters by DTensors, of which only this rank's part reaches its device.

    Whole ones become DTensors too, because an optimizer's fast kernels refuse a mixture.
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard

    model, mesh = crew.residence.model, crew.mesh.torch[TENSOR]

    def distributed(whole: Tensor, axis: int | None) -> Tensor:
        part = whole if axis is None else whole.chunk(mesh.size(), axis)[mesh.get_local_rank()]
        device = part.device if part.is_meta else crew.device
        part = part.to(device, copy=True, memory_format=torch.contiguous_format)
        return DTensor.from_local(part, mesh, [Replicate() if axis is None else Shard(axis)])

    successors: dict[nn.Parameter, nn.Parameter] = {}
    for name in names:
        old, axis = model.get_parameter(name), axes.get(name)
        new = successors[old] = nn.Parameter(distributed(old.detach(), axis), old.requires_grad)
        new.grad = None if old.grad is None else distributed(old.grad.to_dense(), axis)
    absent.replace(model, successors)
