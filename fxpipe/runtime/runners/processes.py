"""Runs one rank of a pipeline in this process, under torchrun. All processes run one script.

Every process runs the prologue and the tail for itself, and receives the stages' results, so the
caller's code sees the same tensors everywhere. A process that reads another's weight fetches it
for the step, and sends its gradient back.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from fxpipe._torch.devices import Readback
from fxpipe.comm.distributed_group import MeshGroups
from fxpipe.comm.mesh import PIPELINE, Mesh
from fxpipe.comm.world import World
from fxpipe.partition.hardware.devices import Cluster, with_least_free
from fxpipe.partition.hardware.free_memory import with_free_memory
from fxpipe.partition.hardware.resolve import Devices, resolve_cluster
from fxpipe.runtime import consistency
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.execution.executor import execute
from fxpipe.runtime.execution.step_state import StepState
from fxpipe.runtime.lowering.instructions import Phase
from fxpipe.runtime.params.distributed_placement import DistributedPlacement
from fxpipe.runtime.replicas.data_parallel import Replicas
from fxpipe.runtime.runners.rollback import TensorRollback
from fxpipe.runtime.runners.rounds import ControlRounds
from fxpipe.runtime.runners.runner import Runner


class ProcessRunner(Runner):
    """The runner under torchrun. All processes of the job construct it together.

    `grid` arranges the job's ranks as pipeline x data x tensor.
    """

    placement: DistributedPlacement
    rounds: ControlRounds

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Callable[..., Any] | None,
        devices: Devices,
        grid: np.ndarray,
        timeout: float,
        backend: str,
    ) -> None:
        super().__init__(TensorRollback(model))
        self.device = device = _own_device(devices, grid)
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        self.devices = [device] * len(grid)
        self.mesh = Mesh(grid, World.join(device).rank)
        self.groups = groups = MeshGroups(
            self.mesh, device, backend, timeout, self._describe, self.rollback.clear_gradients
        )
        self.world = groups.world
        self.pipeline_group = groups.pipeline
        self.ranks = [groups.pipeline.rank]
        self.trackers = [groups.tracker]
        with groups.job.collective_section():
            self.cluster = self._gather_cluster(model)
            consistency.broadcast_weights(groups.world, consistency.initial_tensors(model, loss_fn))
        self.placement = DistributedPlacement(model, groups)
        self.replicas = Replicas(groups.data) if groups.data.size > 1 else None
        self.rounds = ControlRounds(groups, self.placement, self.rollback)

    def run(self, phase: Phase, state: StepState) -> None:
        group = self.groups.pipeline
        self.groups.connect_pairs(state.executable.connections)
        instructions = state.executable.ranks[group.rank].get(phase, ())
        if not phase.runs_stages:
            execute(instructions, state, group)
            return
        # The stages run in the caller's thread, but in the modes that a worker thread would have.
        with (
            torch.inference_mode(False),  # first, as it resets the next
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(self.device.type, enabled=False),
        ):
            execute(instructions, state, group, self.observer)

    def operation(self, what: str) -> AbstractContextManager[None]:
        return self.rounds.operation(what)

    @contextmanager
    def calling(self, what: str, call: PipelineCall, readback: Readback) -> Iterator[None]:
        with self.rollback.restoring_buffers(), self.rounds.calling(what, call, readback):
            yield

    def _gather_cluster(self, model: nn.Module) -> Cluster:
        """The devices of this pipeline, each with the least free memory of its counterparts."""
        groups = self.groups
        sharers = resolve_cluster([self.device] * groups.device_sharers, one_process=False)
        own = with_free_memory(sharers, model).devices[0]
        described = groups.world.all_gather_object("describes its device", own)
        peers, hosts = groups.pipeline.ranks, groups.hosts
        devices = (
            with_least_free(described[peer], [described[rank] for rank in counterparts.flat])
            for peer, counterparts in zip(peers, self.mesh.grid, strict=True)
        )
        return Cluster(
            tuple(devices),
            present=True,
            hosts=tuple(hosts.index(hosts[peer]) for peer in peers),
            one_process=False,
        )

    def _describe(self, rank: int) -> str:
        """A rank of the job, as an error message names it."""
        position = self.mesh.coordinates(rank)[PIPELINE]
        stage_ranks = enumerate(self.placement.stage_ranks)
        stages = [stage for stage, holder in stage_ranks if holder == position] or [position]
        return f"Rank {rank} (stage {' and stage '.join(map(str, stages))})"


def _own_device(devices: Devices, grid: np.ndarray) -> torch.device:
    """This process's device. `devices` has one for each process, or for each rank of a pipeline."""
    joined = torch.distributed.is_initialized()
    rank = torch.distributed.get_rank() if joined else int(os.environ.get("RANK", 0))
    counted = isinstance(devices, int)
    named = () if devices is None or counted else resolve_cluster(devices).devices
    count = devices if counted else len(named) or grid.size
    if count not in (grid.size, len(grid)):
        raise ValueError(
            f"devices={devices!r} names {count} ranks, but this job has {grid.size} processes, and "
            "each is a rank. Leave devices out, start as many processes, or pass data_parallel."
        )
    if named:
        index = rank if count == grid.size else Mesh(grid, rank).index(PIPELINE)
        return torch.device(named[index].name)
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    return torch.device(accelerator.type, local_rank % torch.accelerator.device_count())
