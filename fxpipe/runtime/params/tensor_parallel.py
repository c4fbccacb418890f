"""Tensor parallelism in a running job: the ranks' collectives, and their parts of the weights."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fxpipe._torch import remote_parameters
from fxpipe.comm.mesh import TENSOR
from fxpipe.ops import to_dense
from fxpipe.passes.tensor_parallel.collectives import TensorGroup

if TYPE_CHECKING:
    from fxpipe.runtime.runners.processes import ProcessRunner


@dataclass(frozen=True)
class TensorParallelRanks(TensorGroup):
    """The tensor ranks of this process's stages. They wait and fail as any other ranks do."""

    runner: ProcessRunner

    @classmethod
    def of(cls, runner: ProcessRunner) -> TensorParallelRanks:
        return cls(runner.mesh.size(TENSOR), runner.mesh.index(TENSOR), runner)

    def total(self, x: Tensor, largest: bool = False) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        how = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM
        with self.runner.guarded():  # The caller's own backward pass may be what has led here.
            self.runner.group(TENSOR).all_reduce("all-reduce", x, how)()
        return x

    def gather(self, x: Tensor) -> Tensor:
        whole = x.new_empty(self.size, *x.shape)
        with self.runner.guarded():
            self.runner.group(TENSOR).all_gather("all-gather", whole, x.contiguous())
        return whole

    def reduce_scatter(self, x: Tensor) -> Tensor:
        part = x.new_empty(x.shape[1:])
        with self.runner.guarded():
            self.runner.group(TENSOR).reduce_scatter("reduce-scatter", part, x.contiguous())
        return part


def split_weights(runner: ProcessRunner, names: Iterable[str], axes: Mapping[str, int]) -> None:
    """Replaces these parameters by DTensors, of which only this rank's part reaches its device.

    Whole ones become DTensors too, because an optimizer's fast kernels refuse a mixture.
    """
    from torch.distributed.tensor import DTensor, Replicate, Shard

    model, mesh = runner.placement.model, runner.device_mesh(TENSOR)

    def distributed(whole: Tensor, axis: int | None) -> Tensor:
        part = whole if axis is None else whole.chunk(mesh.size(), axis)[mesh.get_local_rank()]
        device = part.device if part.is_meta else runner.device
        part = part.to(device, copy=True, memory_format=torch.contiguous_format)
        return DTensor.from_local(part, mesh, [Replicate() if axis is None else Shard(axis)])

    successors: dict[nn.Parameter, nn.Parameter] = {}
    for name in names:
        old, axis = model.get_parameter(name), axes.get(name)
        new = successors[old] = nn.Parameter(distributed(old.detach(), axis), old.requires_grad)
        new.grad = None if old.grad is None else distributed(to_dense(old.grad), axis)
    remote_parameters.replace_parameters(model, successors)
