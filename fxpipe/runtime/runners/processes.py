"""The crew under torchrun: this process is one rank, and runs the same script as the others.

Every process runs the prologue and the tail for itself, and gets the stages' results, so the
caller's code sees the same tensors everywhere. A process that reads another's weight borrows it for
the step, and sends its gradient back.
"""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fxpipe._torch.devices import Readback
from fxpipe._torch.rng import StepSeed
from fxpipe.comm.distributed_group import DistributedGroup, MeshGroups
from fxpipe.comm.group import Group
from fxpipe.comm.mesh import PIPELINE, Mesh
from fxpipe.comm.world import World
from fxpipe.ir.inputs import Inputs
from fxpipe.partition.hardware.free_memory import with_free_memory, with_least_free
from fxpipe.partition.hardware.resolve import Cluster, Devices, resolve_cluster
from fxpipe.partition.plan import Plan
from fxpipe.runtime import consistency
from fxpipe.runtime.params.distributed_placement import DistributedPlacement
from fxpipe.runtime.params.fetcher import Loans, ParameterFetcher
from fxpipe.runtime.params.transfers import Transfer, exchange
from fxpipe.runtime.program_cache import PreparedCall
from fxpipe.runtime.replicas.averaging import GradientAverager
from fxpipe.runtime.replicas.data_parallel import Replicas
from fxpipe.runtime.runners.rounds import Call, commit, commit_gradients
from fxpipe.runtime.runners.threads import ThreadRunner
from fxpipe.runtime.staged_program import StagedProgram

T = TypeVar("T")


class ProcessRunner(ThreadRunner):
    """Runs this process's rank, and keeps it in step with the others."""

    spans_processes = True

    def __init__(
        self,
        model: nn.Module,
        loss_fn: Any,
        devices: Devices,
        grid: np.ndarray,
        timeout: float,
        backend: str,
    ) -> None:
        self.device = device = _own_device(devices, grid)
        super().__init__(model, [device] * len(grid), timeout, backend)
        if device.type != "cpu":
            torch.accelerator.set_device_index(device)
        self.mesh = Mesh(grid, World.join(device).rank)
        self.groups = groups = MeshGroups(
            self.mesh, device, backend, timeout, self._describe, self._clear_uncommitted
        )
        self.world: DistributedGroup = groups.world
        self.rank, self.peers = groups.pipeline.rank, groups.pipeline.ranks
        self.ranks, self._operators = [self.rank], [groups.tracker]
        self.call: Call | None = None  # that is under way
        self._connected: weakref.WeakKeyDictionary[Loans, object] = weakref.WeakKeyDictionary()
        self._opened = time.monotonic()  # when the ranks began their latest operation
        with groups.job.collective_section():
            self.cluster = self._meet(model)
            consistency.broadcast_weights(self.world, consistency.initial_tensors(model, loss_fn))
        memory = min(each.memory for each in self.cluster.devices)
        self.placement: DistributedPlacement = DistributedPlacement(model, groups, memory)
        self.replicas = Replicas(groups.data) if groups.data.size > 1 else None

    def _meet(self, model: nn.Module) -> Cluster:
        """The devices of this process's pipeline."""
        sharers = resolve_cluster([self.device] * self.groups.device_sharers, one_process=False)
        share = with_free_memory(sharers, model).devices[0]
        shares, hosts = self.gather("describes its device", share), self.groups.hosts
        copies = ([shares[rank] for rank in ranks.flat] for ranks in self.mesh.grid)
        return Cluster(
            tuple(map(with_least_free, (shares[peer] for peer in self.peers), copies)),
            present=True,
            hosts=tuple(hosts.index(hosts[peer]) for peer in self.peers),
            one_process=False,
        )

    def connect_stages(self, compiled: StagedProgram) -> None:
        loans = Loans.of(compiled, self)
        if self._connected.get(loans) is not self.groups.connections:
            self.groups.connect_pairs(loans.pairs())
            self._connected[loans] = self.groups.connections

    def _describe(self, rank: int) -> str:
        stages, place = self.placement.stage_ranks, self.mesh.coordinates(rank)[PIPELINE]
        held = [str(stage) for stage, home in enumerate(stages) if home == place] or [str(place)]
        return f"Rank {rank} (stage {' and stage '.join(held)})"

    def run(self, jobs: Mapping[int, Callable[[Group], None]]) -> None:
        """In the caller's thread, but with the modes that a worker's thread has."""
        with (
            torch.inference_mode(False),  # first, as it resets the next
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(self.device.type, enabled=False),
        ):
            jobs[self.rank](self.groups.pipeline)

    @property
    def is_busy(self) -> bool:
        return self.groups.is_busy

    @contextmanager
    def _beginning(self) -> Iterator[None]:
        if self.is_busy:
            with self.groups.guarded(begins=True):
                yield
            return
        self.uncommitted = None  # from a backward pass that the user's own code has ended
        with self._clearing_uncommitted(), self.groups.guarded(begins=True):
            yield

    @contextmanager
    def operation(self, what: str) -> Iterator[None]:
        nested = self.is_busy  # then the model may be running on borrowed weights
        with self._beginning():
            changes = self.world.all_gather_object(
                what, not nested and self.placement.has_changed()
            )
            self._opened = time.monotonic()
            self.groups.connect()
            if any(changes):
                self.placement.sync_changes()
            yield
            with self.extended_timeout():
                self.groups.synchronize()
                self.world.all_gather_object(f"ends: {what}", None)

    def extended_timeout(self) -> Any:
        return self.world.extended_timeout()

    @contextmanager
    def calling(
        self, what: str, inputs: Inputs, seed: StepSeed, readback: Readback
    ) -> Iterator[None]:
        nested = self.is_busy
        with self._restoring_buffers(), self._beginning():
            outer, self.call = self.call, Call(self, what, inputs, seed, readback, nested)
            try:
                yield
                if not self.call.is_committed:
                    commit(self)
            finally:
                self.call = outer

    def agree(self, prepared: PreparedCall | None) -> bool:
        assert self.call
        agreed = self.call.open(prepared)
        self._opened = time.monotonic()
        return agreed

    def compare_shards(self, prepared: PreparedCall) -> None:
        if self.replicas and self.call:
            ours = self.call.summarise(prepared)
            self.replicas.adopt(self._regroup("has planned", ours, self.replicas.group))

    @contextmanager
    def returning(self, grads: Sequence[Tensor | None]) -> Iterator[None]:
        with self.groups.guarded():
            if self.call is None:  # the caller's own backward pass
                replica = self.groups.replica
                ours = consistency.gradient_fingerprints(grads)
                found = replica.all_gather_object("runs backward", ours)
                consistency.check_gradient_fingerprints(found, replica.ranks)
            yield

    def commit_gradients(
        self, supply: ParameterFetcher, averaging: GradientAverager | None, alone: bool
    ) -> None:
        commit_gradients(self, supply, averaging, alone)

    def gather(self, what: str, item: T) -> list[T]:
        return self.world.all_gather_object(what, item)

    def decide(self, what: str, make: Callable[[], T]) -> T:
        self._regroup(what, None, self.world)
        return self.world.run_on_first(what, make)

    def _regroup(self, what: str, note: T, group: Group) -> list[T]:
        """The others are doing what this rank has just done, such as tracing, and get as long."""
        with self.world.extended_timeout(self.groups.timeout + time.monotonic() - self._opened):
            return group.all_gather_object(what, note)

    def settle(
        self, program: Callable[[], Any], known: Plan | None, make: Callable[[], Plan]
    ) -> Plan:
        note = program(), known and consistency.plan_digest(known)
        programs, plans = zip(*self._regroup("has traced", note, self.groups.replica), strict=True)
        consistency.check_programs(programs, self.groups.replica.ranks)
        if known and len(set(plans)) == 1:
            return known
        return self.groups.replica.run_on_first("plans", lambda: known or make())

    def exchange(
        self, purpose: str, parcels: Iterable[Transfer], optional: bool = False, wait: bool = True
    ) -> dict[Any, Any]:
        return exchange(self.groups.pipeline, purpose, parcels, optional, wait)


def _own_device(devices: Devices, grid: np.ndarray) -> torch.device:
    """`devices` has an entry for each process, or for each rank of one pipeline."""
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
        return torch.device(
            named[rank if count == grid.size else Mesh(grid, rank).index(PIPELINE)].name
        )
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return torch.device("cpu")
    local = int(os.environ.get("LOCAL_RANK", rank))
    return torch.device(kind.type, local % torch.accelerator.device_count())
