"""The interface of what runs a pipeline's ranks. `threads.py` and `processes.py` implement it."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch

from fxpipe._torch.devices import Readback
from fxpipe.comm import Log
from fxpipe.comm.channel import WaitTracker
from fxpipe.comm.group import Group
from fxpipe.comm.mesh import Mesh
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.execution.executor import ComputeObserver
from fxpipe.runtime.execution.step_state import StepState
from fxpipe.runtime.lowering.instructions import Phase
from fxpipe.runtime.params.placement import ParameterPlacement
from fxpipe.runtime.replicas.data_parallel import Replicas
from fxpipe.runtime.runners.rollback import TensorRollback
from fxpipe.runtime.runners.rounds import ControlRounds


class Runner(ABC):
    """Runs the instructions of the ranks that live in this process, and says where the rest are."""

    devices: Sequence[torch.device]  # of each rank, as this process sees it
    ranks: Sequence[int]  # those that run in this process
    mesh: Mesh
    placement: ParameterPlacement
    world: Group  # all processes of the job
    trackers: Sequence[WaitTracker]  # one for each of `ranks`
    # These are None when all ranks are in this process.
    pipeline_group: Group | None = None  # the processes of this pipeline
    rounds: ControlRounds | None = None
    replicas: Replicas | None = None  # also None without data parallelism

    def __init__(self, rollback: TensorRollback) -> None:
        self.rollback = rollback
        self.schedule_lock = threading.Lock()  # backward passes may start in any thread
        self.observer: ComputeObserver | None = None

    @abstractmethod
    def run(self, phase: Phase, state: StepState) -> None:
        """Runs one phase of the step's instructions. The first error on any rank stops them all."""

    @abstractmethod
    def operation(self, what: str) -> AbstractContextManager[None]:
        """Surrounds something that all ranks do together. `what` reads like "saves"."""

    @abstractmethod
    def calling(
        self, what: str, call: PipelineCall, readback: Readback
    ) -> AbstractContextManager[None]:
        """Surrounds an operation on a batch, and rolls it back if it fails.

        `readback` is its one wait for the device. Processes must begin it with `rounds.open`.
        """

    @property
    def spans_processes(self) -> bool:
        return self.rounds is not None

    @contextmanager
    def without_replicas(self) -> Iterator[None]:
        """Inside, each replica treats its own shard as the whole batch."""
        replicas, self.replicas = self.replicas, None
        try:
            yield
        finally:
            self.replicas = replicas

    @contextmanager
    def observing(self, observer: ComputeObserver) -> Iterator[None]:
        """Inside, `observer` surrounds each compute instruction."""
        outer, self.observer = self.observer, observer
        try:
            yield
        finally:
            self.observer = outer

    @contextmanager
    def logging(self) -> Iterator[Log]:
        """Counts the messages sent inside. Afterwards the log covers every process."""
        log = Log()
        for tracker in self.trackers:
            tracker.log = log
        try:
            yield log
        finally:
            for tracker in self.trackers:
                tracker.log = None
        with self.operation("ends a log"):
            for totals in self.world.all_gather_object("ends a log", log.totals):
                log.totals |= totals
