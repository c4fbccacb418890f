"""The crew under torchrun: this process is one rank, and runs the same script as the others.

Every process runs the prologue and the tail for itself, and gets the stages' results, so the
caller's code sees the same tensors everywhere. A process that reads another's weight borrows it for
the step, and sends its gradient back.
"""

from __future__ import annotations

import os
import socket
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fxpipe._torch.devices import Readback
from fxpipe._torch.rng import StepSeed
from fxpipe.comm.backend import contiguous_spec
from fxpipe.comm.c10d.collectives import Collectives
from fxpipe.comm.channel import Channel
from fxpipe.comm.connections import Connections
from fxpipe.comm.mesh import AXES, DATA, PIPELINE, TENSOR, Mesh
from fxpipe.comm.world import World
from fxpipe.ir.inputs import Inputs
from fxpipe.partition.hardware.free_memory import with_free_memory, with_least_free
from fxpipe.partition.hardware.resolve import Cluster, Devices, resolve_cluster
from fxpipe.partition.plan import Plan
from fxpipe.runtime import consistency
from fxpipe.runtime.params.distributed_placement import DistributedPlacement
from fxpipe.runtime.params.fetcher import Loans, ParameterFetcher
from fxpipe.runtime.params.transfers import Transfer
from fxpipe.runtime.program_cache import PreparedCall
from fxpipe.runtime.replicas.averaging import GradientAverager
from fxpipe.runtime.replicas.data_parallel import Replicas
from fxpipe.runtime.runners.exchange import exchange
from fxpipe.runtime.runners.rounds import Call, commit, commit_gradients
from fxpipe.runtime.runners.threads import ThreadRunner
from fxpipe.runtime.runners.workers import check_not_forked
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
        self.world = world = World.join(device)
        self.mesh = mesh = Mesh(grid, world.rank)
        self.rank, self.peers = mesh.index(PIPELINE), mesh.team(PIPELINE)
        self.ranks, self._operators = [self.rank], [world.operator]
        self.placement: DistributedPlacement = DistributedPlacement(model, self)
        self.timeout, self._backend_name = timeout, backend
        self._process = os.getpid()
        self.call: Call | None = None  # that is under way
        self._replica = mesh.team(PIPELINE, TENSOR)  # the ranks that get the same batch
        self._connections: Connections | None = None
        self._connected: weakref.WeakSet[Loans] = weakref.WeakSet()
        self._opened = time.monotonic()  # when the ranks began their latest operation
        with world.together():
            self.cluster = self._meet()
            consistency.broadcast_weights(
                world, self.connect(), consistency.initial_tensors(model, loss_fn)
            )
        self.replicas = Replicas(self) if mesh.size(DATA) > 1 else None

    def _meet(self) -> Cluster:
        """The devices of this process's pipeline."""
        module = torch.get_device_module(self.device)
        about = getattr(module, "get_device_properties", lambda device: None)(self.device)
        seat = socket.gethostname(), str(getattr(about, "uuid", self.device))
        seats, devices, grids = zip(
            *self.world.gather("makes a pipeline", (seat, self.device, self.mesh.grid.tolist())),
            strict=True,
        )
        consistency.check_same(grids, "the mesh")
        consistency.check_same([device.type for device in devices], "the kind of device")
        self._all_devices = devices
        self.own_devices = self.device.type != "cpu" and len(set(seats)) == len(seats)
        sharers = resolve_cluster([self.device] * seats.count(seat), one_process=False)
        share = with_free_memory(sharers, self.placement.model).devices[0]
        shares, hosts = self.world.gather("describes its device", share), [h for h, _ in seats]
        copies = ([shares[rank] for rank in ranks.flat] for ranks in self.mesh.grid)
        return Cluster(
            tuple(map(with_least_free, (shares[peer] for peer in self.peers), copies)),
            present=True,
            hosts=tuple(hosts.index(hosts[peer]) for peer in self.peers),
            one_process=False,
        )

    @cached_property
    def _transport(self) -> str:
        """Of the collectives."""
        if self._backend_name in ("gloo", "nccl"):
            return self._backend_name
        own = torch.distributed.get_default_backend_for_device(self.device)
        return own if self.own_devices else "gloo"

    def connect(self) -> Connections:
        """After a failure they are made again, which takes every process of the job."""
        if self._connections is None or not self._connections.is_open:
            # FSDP2 numbers the replicas as torch's own groups do, in the order of their ranks.
            teams = {DATA: sorted(self.mesh.team(DATA)), TENSOR: self.mesh.team(TENSOR)}
            teams = {axis: team for axis, team in teams.items() if len(team) > 1}
            devices = self._all_devices, self.own_devices
            self._connections = self.world.connect(
                self, self._backend_name, *devices, self._transport, teams
            )
            self._connected.clear()
        return self._connections

    @property
    def _live(self) -> Connections:
        """Inside an operation, connections that have been aborted must fail, and not be renewed."""
        assert self._connections
        return self._connections

    @property
    def port(self) -> Channel:
        return self._live.port

    def group(self, axis: str) -> Collectives:
        """For collectives along an axis of the mesh."""
        return self._live.groups[axis]

    def device_mesh(self, axis: str) -> Any:
        """The same axis for DTensors. All ranks must ask for it together."""
        grid = self.mesh.grid.tolist()
        return self.world.device_mesh(self._transport, self.device.type, grid, AXES)[axis]

    def synchronize(self) -> None:
        """Waits until this rank's messages have arrived or left. Raises unless all of them have."""
        self._live.synchronize()

    def connect_stages(self, compiled: StagedProgram) -> None:
        if (loans := Loans.of(compiled, self)) not in self._connected:
            with self.extended_timeout():
                self._live.connect((self.peers[a], self.peers[b]) for a, b in loans.pairs())
            self._connected.add(loans)

    def _describe(self, rank: int) -> str:
        stages, place = self.placement.stage_ranks, self.mesh.place(rank)[0]
        held = [str(stage) for stage, home in enumerate(stages) if home == place] or [str(place)]
        return f"Rank {rank} (stage {' and stage '.join(held)})"

    def run(self, jobs: Mapping[int, Callable[[Channel], None]]) -> None:
        """In the caller's thread, but with the modes that a worker's thread has."""
        with (
            torch.inference_mode(False),  # first, as it resets the next
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(self.device.type, enabled=False),
        ):
            jobs[self.rank](self.port)

    @property
    def is_busy(self) -> bool:
        return self.world.busy

    @contextmanager
    def guarded(self, begins: bool = False) -> Iterator[None]:
        """Surrounds communication, so that a failure reaches every rank.

        What `begins` an operation has a round of control messages first, and connects after that.
        Anything else is a part of a backward pass, and may be the first to come after a failure.
        """
        check_not_forked(self._process)
        if self.is_busy:
            with self.world.together(self.timeout, self._describe):
                yield
            return
        if begins:
            self.uncommitted = None  # from a backward pass that the user's own code has ended
        with self._clearing_uncommitted(), self.world.together(self.timeout, self._describe):
            if not begins:
                self.connect()
            yield

    @contextmanager
    def operation(self, what: str) -> Iterator[None]:
        nested = self.is_busy  # then the model may be running on borrowed weights
        with self.guarded(begins=True):
            changes = self.world.gather(what, not nested and self.placement.has_changed())
            self._opened = time.monotonic()
            self.connect()
            if any(changes):
                self.placement.sync_changes()
            yield
            with self.extended_timeout():
                self.synchronize()
                self.world.gather(f"ends: {what}", None)

    def extended_timeout(self) -> Any:
        return self.world.extended_timeout()

    @contextmanager
    def calling(
        self, what: str, inputs: Inputs, seed: StepSeed, readback: Readback
    ) -> Iterator[None]:
        nested = self.is_busy
        with self._restoring_buffers(), self.guarded(begins=True):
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
            self.replicas.adopt(self._regroup("has planned", ours, self.replicas.team))

    @contextmanager
    def returning(self, grads: Sequence[Tensor | None]) -> Iterator[None]:
        with self.guarded():
            if self.call is None:  # the caller's own backward pass
                found = self.world.gather(
                    "runs backward", consistency.gradient_fingerprints(grads), self._replica
                )
                consistency.check_gradient_fingerprints(found, self._replica)
            yield

    def commit_gradients(
        self, supply: ParameterFetcher, averaging: GradientAverager | None, alone: bool
    ) -> None:
        commit_gradients(self, supply, averaging, alone)

    def gather(self, what: str, item: T) -> list[T]:
        return self.world.gather(what, item)

    def decide(self, what: str, make: Callable[[], T]) -> T:
        self._regroup(what, None)
        return self.world.decide(what, make)

    def _regroup(self, what: str, note: T, ranks: Sequence[int] | None = None) -> list[T]:
        """The others are doing what this rank has just done, such as tracing, and get as long."""
        with self.world.extended_timeout(self.timeout + time.monotonic() - self._opened):
            return self.world.gather(what, note, ranks)

    def settle(
        self, program: Callable[[], Any], known: Plan | None, make: Callable[[], Plan]
    ) -> Plan:
        note = program(), known and consistency.plan_digest(known)
        programs, plans = zip(*self._regroup("has traced", note, self._replica), strict=True)
        consistency.check_programs(programs, self._replica)
        if known and len(set(plans)) == 1:
            return known
        return self.world.decide("plans", lambda: known or make(), self._replica)

    def exchange(
        self, purpose: str, parcels: Iterable[Transfer], optional: bool = False, wait: bool = True
    ) -> dict[Any, Any]:
        parcels = self._with_specs(purpose, list(parcels))
        arrived = exchange(self.port, self.rank, self.peers, purpose, parcels, optional)
        if parcels and wait:
            self.port.flush()
        return arrived

    def _with_specs(self, purpose: str, parcels: list[Transfer]) -> list[Transfer]:
        """Where only the source knows a shape, it tells the others. It may have no tensor."""
        if all(parcel.spec for parcel in parcels):
            return parcels
        ours = {
            index: contiguous_spec(parcel.tensor.shape, parcel.tensor.dtype)
            for index, parcel in enumerate(parcels)
            if parcel.spec is None and parcel.source == self.rank and parcel.tensor is not None
        }
        told = self.world.gather(f"shares {purpose}", ours, self.peers)
        specs = (p.spec or told[p.source].get(index) for index, p in enumerate(parcels))
        return [p._replace(spec=spec) for p, spec in zip(parcels, specs, strict=True) if spec]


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
