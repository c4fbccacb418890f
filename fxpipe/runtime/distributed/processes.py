"""The crew under torchrun: this process is one rank, and runs the same script as the others.

Every process runs the prologue and the tail for itself, and gets the stages' results, so the
caller's code sees the same tensors everywhere. A process that reads another's weight borrows it for
the step, and sends its gradient back.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fxpipe.comm import Manifest
from fxpipe.comm.port import Port
from fxpipe.comm.world import World
from fxpipe.partition.free_memory import with_free_memory, with_least_free
from fxpipe.partition.hardware import Cluster, Devices, resolve_cluster
from fxpipe.partition.plan import Plan
from fxpipe.randomness import StepSeed
from fxpipe.runtime.compiled import Compiled
from fxpipe.runtime.crew import Crew
from fxpipe.runtime.distributed import agreement
from fxpipe.runtime.distributed.draws import Draws
from fxpipe.runtime.distributed.replicas import Replicas
from fxpipe.runtime.distributed.residence import SpreadResidence
from fxpipe.runtime.mesh import DATA, PIPELINE, TENSOR, Mesh
from fxpipe.runtime.parcels import Parcel
from fxpipe.tracer import Inputs

T = TypeVar("T")
_ALONE = 2**18  # bytes from which a parcel travels by itself, which saves packing it


class Processes(Crew):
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
        self.mesh = mesh = Mesh(grid, world.rank, device.type)
        self.rank, self.peers = mesh.index(PIPELINE), mesh.team(PIPELINE)
        self.ranks, self._operators = [self.rank], [world.operator]
        self.residence: SpreadResidence = SpreadResidence(model, self)
        self.timeout, self._backend_name = timeout, backend
        self._replica = mesh.team(PIPELINE, TENSOR)  # the ranks that get the same batch
        self._others = mesh.team(DATA)
        self._opened = time.monotonic()  # when the ranks began their latest operation
        with world.together():
            self.cluster = self._meet()
            agreement.unify(world, self._connect(), model, loss_fn)
        self.replicas = Replicas(self) if len(self._others) > 1 else None

    def _meet(self) -> Cluster:
        """The devices of this process's pipeline."""
        module = torch.get_device_module(self.device)
        about = getattr(module, "get_device_properties", lambda device: None)(self.device)
        seat = socket.gethostname(), str(getattr(about, "uuid", self.device))
        seats, devices, grids = zip(
            *self.world.gather("makes a pipeline", (seat, self.device, self.mesh.grid.tolist())),
            strict=True,
        )
        agreement.check_same(grids, "the mesh")
        agreement.check_same([device.type for device in devices], "the kind of device")
        self._all_devices = devices
        self.own_devices = self.device.type != "cpu" and len(set(seats)) == len(seats)
        sharers = resolve_cluster([self.device] * seats.count(seat), one_process=False)
        share = with_free_memory(sharers, self.residence.model).devices[0]
        shares, hosts = self.world.gather("describes its device", share), [h for h, _ in seats]
        copies = ([shares[rank] for rank in ranks.flat] for ranks in self.mesh.grid)
        return Cluster(
            tuple(map(with_least_free, (shares[peer] for peer in self.peers), copies)),
            present=True,
            hosts=tuple(hosts.index(hosts[peer]) for peer in self.peers),
            one_process=False,
        )

    def _connect(self) -> Port:
        """The connections are new after a failure."""
        return self.world.port(self._backend_name, self._all_devices, self.own_devices)

    def _describe(self, rank: int) -> str:
        stages, place = self.residence.stage_ranks, self.mesh.place(rank)[0]
        held = [str(stage) for stage, home in enumerate(stages) if home == place] or [str(place)]
        return f"Rank {rank} (stage {' and stage '.join(held)})"

    def run(self, jobs: Mapping[int, Callable[[Port], None]]) -> None:
        """In the caller's thread, but with the modes that a worker's thread has."""
        with (
            torch.inference_mode(False),  # first, as it resets the next
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(self.device.type, enabled=False),
        ):
            jobs[self.rank](self._port)

    def group(self, axis: str) -> Any:
        """For collectives along an axis of the mesh."""
        own = torch.distributed.get_default_backend_for_device(self.device)
        chosen = self._backend_name if self._backend_name in ("gloo", "nccl") else None
        return self.world.group(
            self.mesh.teams(axis), chosen or (own if self.own_devices else "gloo")
        )

    @property
    def is_busy(self) -> bool:
        return self.world.busy

    def guarded(self) -> AbstractContextManager[Any]:
        """Surrounds communication, so that a failure reaches every rank."""
        return self.world.together(self.timeout, self._describe)

    @contextmanager
    def _together(self, opening: Callable[[], Any], closing: Callable[[], Any]) -> Iterator[None]:
        with self.guarded():
            opening()
            self._opened = time.monotonic()
            self._port = self._connect()
            for axis in (DATA, TENSOR):  # now, as making a group takes every process of the job
                if self.mesh.size(axis) > 1:
                    self.group(axis)
            yield
            self._port.flush()
            closing()

    def operation(self, what: str) -> AbstractContextManager[Any]:
        def meet(when: str) -> None:
            self.world.gather(when, None)

        return self._together(lambda: meet(what), self.patiently()(lambda: meet(f"ends: {what}")))

    def patiently(self) -> Any:
        return self.world.patiently()

    def calling(self, what: str, inputs: Inputs, seed: StepSeed) -> AbstractContextManager[Any]:
        def begin() -> None:
            batch = agreement.batch_digest(inputs)
            notes = self._roll_call(what, (batch, seed.peek(), self.residence.stale))
            if len({digest for digest, _, _ in notes[0]}) > 1:
                agreement.explain_batches(self.world, self._replica, inputs)
            seed.adopt(notes[-1][0][1])
            if any(stale for _, _, stale in notes[0]):
                self._port = self._connect()
                self.residence.refresh_buffers()

        def end() -> None:
            # The ranks' generators must stay in step, or their next shuffles would differ.
            if self._anywhere(f"ends: {what}", seed.used):
                StepSeed.draw()

        return self._together(begin, end)

    def returning(self, grads: Sequence[Tensor | None]) -> AbstractContextManager[Any]:
        ours = self.is_busy  # inside train_step

        def begin() -> None:
            if not ours:
                found = self.world.gather("runs backward", agreement.sketch(grads), self._replica)
                agreement.check_sketches(found, self._replica)

        # No rank adds to `.grad` until all know that the step is whole.
        return self._together(begin, lambda: self._anywhere("ends backward", False))

    def _roll_call(self, what: str, note: T) -> list[list[T]]:
        """The notes of this replica's ranks, and then each replica's first."""
        notes = self.world.gather(what, note, self._replica)
        return [notes, self.world.gather(what, notes[0], self._others)]

    def _anywhere(self, what: str, flag: bool) -> bool:
        """Whether any process has the flag. None gets past here unless all do."""
        flag = any(self.world.gather(what, flag, self._replica))
        return any(self.world.gather(what, flag, self._others))

    def gather(self, what: str, item: T) -> list[T]:
        return self.world.gather(what, item)

    def decide(self, what: str, make: Callable[[], T]) -> T:
        self._regroup(what, None)
        return self.world.decide(what, make)

    def _regroup(self, what: str, note: T, ranks: Sequence[int] | None = None) -> list[T]:
        """The others are doing what this rank has just done, such as tracing, and get as long."""
        with self.world.patiently(self.timeout + time.monotonic() - self._opened):
            return self.world.gather(what, note, ranks)

    def settle(
        self, program: Callable[[], Any], known: Plan | None, make: Callable[[], Plan]
    ) -> Plan:
        note = program(), known and agreement.plan_digest(known)
        programs, plans = zip(*self._regroup("has traced", note, self._replica), strict=True)
        agreement.check_programs(programs, self._replica)
        if known and len(set(plans)) == 1:
            return known
        return self.world.decide("plans", lambda: known or make(), self._replica)

    def draws(self, compiled: Compiled) -> Draws | None:
        return Draws(self, compiled) if compiled.program.trace.state.generators else None

    def exchange(
        self, purpose: str, parcels: Iterable[Parcel], optional: bool = False, wait: bool = True
    ) -> dict[Any, Any]:
        messages: dict[Any, list[Parcel]] = {}
        irregular: list[Parcel] = []
        for parcel in parcels:
            if parcel.spec is None:
                irregular.append(parcel)
                continue
            alone = parcel.key if parcel.spec.nbytes >= _ALONE else None
            for destination in parcel.destinations:
                if destination != parcel.source and self.rank in (destination, parcel.source):
                    messages.setdefault((parcel.source, destination, alone), []).append(parcel)
        receipts = []
        for (source, destination, _), contents in messages.items():
            manifest = Manifest.of(purpose, tuple(parcel.spec for parcel in contents), optional)
            if source == self.rank:
                self._port.send(self.peers[destination], [p.tensor for p in contents], manifest)
            else:
                receipts.append((contents, self._port.receive(self.peers[source], manifest)))
        arrived: dict[Any, Any] = {}
        for contents, receipt in receipts:
            arrived.update(zip((parcel.key for parcel in contents), receipt(), strict=True))
        if messages and wait:
            self._port.flush()
        return arrived | self._exchange_irregular(purpose, irregular)

    def _exchange_irregular(self, purpose: str, parcels: Sequence[Parcel]) -> dict[Any, Any]:
        if not parcels:
            return {}
        ours = [parcel.tensor if parcel.source == self.rank else None for parcel in parcels]
        found = self.world.gather_tensors(f"shares {purpose}", ours, self.peers, self.device)
        return {
            parcel.key: found[parcel.source][index]
            for index, parcel in enumerate(parcels)
            if self.rank in parcel.destinations and parcel.source != self.rank
        }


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
