"""What runs the ranks. Here they are threads; `distributed/processes.py` makes each a process.

With every rank in one process there is nothing to agree on and nothing to fetch, so most of these
methods do nothing until that subclass gives them work.
"""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fxpipe._torch.devices import Readback
from fxpipe._torch.rng import StepSeed
from fxpipe.comm import Endpoint, Log
from fxpipe.comm.channel import WaitTracker
from fxpipe.comm.group import Group, SingleProcess, ThreadGroup
from fxpipe.comm.mesh import Mesh
from fxpipe.comm.registry import find_backend
from fxpipe.ir.inputs import Inputs
from fxpipe.partition.plan import Plan
from fxpipe.partition.schedule.actions import Action
from fxpipe.runtime.params.placement import ParameterPlacement
from fxpipe.runtime.params.transfers import Transfer
from fxpipe.runtime.runners.workers import WorkerThreads

if TYPE_CHECKING:
    from fxpipe.runtime.params.fetcher import ParameterFetcher
    from fxpipe.runtime.program_cache import PreparedCall
    from fxpipe.runtime.replicas.averaging import GradientAverager
    from fxpipe.runtime.replicas.data_parallel import Replicas
    from fxpipe.runtime.staged_program import StagedProgram

T = TypeVar("T")
Observer = Callable[[int, Action, int], AbstractContextManager[Any]]


class ThreadRunner:
    replicas: Replicas | None = None
    spans_processes = False

    def __init__(
        self,
        model: nn.Module,
        devices: Sequence[torch.device],
        timeout: float,
        backend: str,
        copy: bool = False,
    ) -> None:
        self.devices = list(devices)  # of each rank, as this process sees it
        self.ranks: Sequence[int] = range(len(devices))  # those that run in this process
        self.peers: Sequence[int] = range(len(devices))  # each rank's number for the backend
        self.mesh = Mesh(np.arange(len(devices)).reshape(-1, 1, 1), 0)
        self.placement = ParameterPlacement(model, self.devices)
        self.world: Group = SingleProcess()
        self.lock = threading.Lock()
        # Surrounds each run of like actions, given its rank, its first action and its length.
        self.observer: Observer | None = None
        # The weights of a step that has begun to change `.grad`, and may still fail.
        self.uncommitted: Mapping[str, Tensor] | None = None
        # Buffers that the call under way may write, each with its values from before.
        self._saved_buffers: list[tuple[Tensor, Tensor]] = []
        self._operators = [WaitTracker(rank, timeout) for rank in self.ranks]
        self._backend, self._copy = find_backend(backend), copy
        self._workers = WorkerThreads(devices)
        self._ports: dict[int, Group] = {}

    def run(self, jobs: Mapping[int, Callable[[Group], None]]) -> None:
        """Runs each rank's job. The first error stops them all."""
        ports = self._ports
        if not ports:
            store, name = torch.distributed.HashStore(), uuid.uuid4().hex
            endpoint = partial(Endpoint, devices=tuple(self.devices), store=store, name=name)

        def work(rank: int) -> None:
            if rank not in ports:
                backend = self._backend(endpoint(rank, copy=self._copy))
                ports[rank] = ThreadGroup(backend, rank, self.devices, self._operators[rank])
            jobs[rank](ports[rank])
            ports[rank].flush()

        def abort() -> None:
            self._ports = {}
            for port in list(ports.values()):
                port.abort()

        self._workers.run([partial(work, rank) for rank in self.ranks], abort)

    @property
    def is_busy(self) -> bool:
        """Whether the caller is inside an operation that other processes take part in."""
        return False

    def operation(self, what: str) -> AbstractContextManager[Any]:
        """Surrounds anything that all ranks do together. `what` reads like "saves"."""
        return nullcontext()

    def extended_timeout(self) -> AbstractContextManager[Any]:
        """Surrounds waits for work that happens once, to which a short timeout does not apply."""
        return nullcontext()

    @contextmanager
    def calling(
        self, what: str, inputs: Inputs, seed: StepSeed, readback: Readback
    ) -> Iterator[None]:
        """An operation on a batch, which begins with `agree`. `readback` is its one host wait."""
        self._workers.check_process()
        with self._restoring_buffers(), self._clearing_uncommitted():
            yield

    def save_buffers(self, buffers: Iterable[Tensor]) -> None:
        """They get their present values back if the call fails."""
        self._saved_buffers += [(buffer, buffer.detach().clone()) for buffer in buffers]

    @contextmanager
    def _restoring_buffers(self) -> Iterator[None]:
        self._saved_buffers = []
        try:
            yield
        except BaseException:
            with suppress(RuntimeError):  # The error may have been the device's own.
                for buffer, values in reversed(self._saved_buffers):
                    if buffer.shape != values.shape:  # an opaque module has resized it
                        buffer.data = buffer.new_empty(values.shape)
                    buffer.data.copy_(values)
            raise
        finally:
            self._saved_buffers = []

    def agree(self, prepared: PreparedCall | None) -> bool:
        """Gives all ranks one seed, and checks their inputs. Returns whether all can go on with
        what they have prepared, and so need neither trace nor plan."""
        return prepared is not None

    def compare_shards(self, prepared: PreparedCall) -> None:
        """Tells the replicas what `agree` would have, had they all been prepared."""

    def connect_stages(self, compiled: StagedProgram) -> None:
        """Makes the communicators that a step will need, while there is memory for them."""

    def commit_gradients(
        self, supply: ParameterFetcher, averaging: GradientAverager | None, alone: bool
    ) -> None:
        """Returns once every rank has finished its backward pass with no error."""

    @contextmanager
    def _clearing_uncommitted(self) -> Iterator[None]:
        """No optimizer may step on a part of a failed step's gradients."""
        try:
            yield
        except BaseException as error:
            self._clear_uncommitted(error)
            raise

    def _clear_uncommitted(self, error: BaseException) -> None:
        weights, self.uncommitted = self.uncommitted, None
        if weights is not None:
            for weight in (*self.placement.model.parameters(), *weights.values()):
                if weight.is_leaf and weight.requires_grad:
                    weight.grad = None
            error.add_note(
                "The gradients held a part of this step, so they have been cleared. Repeat "
                "any earlier steps that they had accumulated."
            )

    def returning(self, grads: Sequence[Tensor | None]) -> AbstractContextManager[Any]:
        """An operation that back-propagates `grads`, which must be the same on all ranks."""
        return nullcontext()

    def gather(self, what: str, item: T) -> list[T]:
        """The item of each process of the job."""
        return [item]

    def decide(self, what: str, make: Callable[[], T]) -> T:
        """What `make` returns on the job's first process."""
        return make()

    def settle(
        self, program: Callable[[], Any], known: Plan | None, make: Callable[[], Plan]
    ) -> Plan:
        """One plan for all ranks, which must all have traced the same `program()`."""
        return known or make()

    def exchange(
        self, purpose: str, parcels: Iterable[Transfer], optional: bool = False, wait: bool = True
    ) -> dict[Any, Any]:
        """What other processes send to this one. Without `wait`, our own may still be leaving."""
        return {}

    @contextmanager
    def logging(self) -> Iterator[Log]:
        log = Log()
        for operator in self._operators:
            operator.log = log
        try:
            yield log
        finally:
            for operator in self._operators:
                operator.log = None
        with self.operation("ends a log"):
            for totals in self.gather("ends a log", log.totals):
                log.totals |= totals
