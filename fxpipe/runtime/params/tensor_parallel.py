"""Tensor parallelism in a running job: the ranks' collectives, and their parts of the weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fxpipe._torch import remote_parameters
from fxpipe.comm.distributed_group import DistributedGroup
from fxpipe.ops import to_dense
from fxpipe.passes.tensor_parallel.collectives import TensorGroup


@dataclass(frozen=True)
class TensorParallelRanks(TensorGroup):
    """Runs the collectives of a tensor-parallel graph on the group along the tensor axis.

    Each is guarded by itself, since the caller's own backward pass may be what has led to it.
    """

    group: DistributedGroup

    @classmethod
    def of(cls, group: DistributedGroup) -> TensorParallelRanks:
        return cls(group.size, group.rank, group)

    def all_reduce(self, x: Tensor, largest: bool = False) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        with self.group.guarded():
            self.group.all_reduce("all-reduce", x, largest)()
        return x

    def all_gather(self, x: Tensor) -> Tensor:
        output = x.new_empty(self.size, *x.shape)
        with self.group.guarded():
            self.group.all_gather("all-gather", output, x.contiguous())
        return output

    def reduce_scatter(self, x: Tensor) -> Tensor:
        output = x.new_empty(x.shape[1:])
        with self.group.guarded():
            self.group.reduce_scatter("reduce-scatter", output, x.contiguous())
        return output


def split_weights(
    model: nn.Module, group: DistributedGroup, names: Iterable[str], axes: Mapping[str, int]
) -> None:
    """Replaces these parameters by DTensors, of which only this rank's part reaches its device.

    Those in `axes` are sharded along the given axis. The others become replicated DTensors, because
    an optimizer's fast kernels refuse a mixture with plain tensors.
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = group.device_mesh()

    def distribute(whole: Tensor, axis: int | None) -> Tensor:
        part = whole if axis is None else whole.chunk(mesh.size(), axis)[mesh.get_local_rank()]
        device = part.device if part.is_meta else group.device
        part = part.to(device, copy=True, memory_format=torch.contiguous_format)
        return DTensor.from_local(part, mesh, [Replicate() if axis is None else Shard(axis)])

    replacements: dict[nn.Parameter, nn.Parameter] = {}
    for name in names:
        old = model.get_parameter(name)
        axis = axes.get(name)
        new = nn.Parameter(distribute(old.detach(), axis), old.requires_grad)
        new.grad = None if old.grad is None else distribute(to_dense(old.grad), axis)
        replacements[old] = new
    remote_parameters.replace_parameters(model, replacements)
