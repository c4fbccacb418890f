"""Runs every rank of a pipeline in this process, each in a thread of its own."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

import numpy as np
import torch
from torch import nn

from fxpipe._torch.devices import Readback
from fxpipe.comm import Endpoint
from fxpipe.comm.channel import WaitTracker
from fxpipe.comm.group import SingleProcess, ThreadGroup
from fxpipe.comm.mesh import Mesh
from fxpipe.comm.registry import find_backend
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.execution.executor import execute
from fxpipe.runtime.execution.step_state import StepState
from fxpipe.runtime.lowering.instructions import Phase
from fxpipe.runtime.params.placement import ParameterPlacement
from fxpipe.runtime.runners.rollback import TensorRollback
from fxpipe.runtime.runners.runner import Runner
from fxpipe.runtime.runners.workers import WorkerThreads


class ThreadRunner(Runner):
    """The runner under plain `python`. `copy`: a receiver never shares memory with its sender."""

    def __init__(
        self,
        model: nn.Module,
        devices: Sequence[torch.device],
        timeout: float,
        backend: str,
        copy: bool = False,
    ) -> None:
        super().__init__(TensorRollback(model))
        self.devices = tuple(devices)
        self.ranks = range(len(devices))
        self.mesh = Mesh(np.arange(len(devices)).reshape(-1, 1, 1), 0)
        self.placement = ParameterPlacement(model, self.devices)
        self.world = SingleProcess()
        self.trackers = [WaitTracker(rank, timeout) for rank in self.ranks]
        self._make_backend = find_backend(backend)
        self._copy = copy
        self._workers = WorkerThreads(devices)
        self._groups: dict[int, ThreadGroup] = {}  # by rank; empty at first, and after a failure

    def run(self, phase: Phase, state: StepState) -> None:
        lists = [phases.get(phase, ()) for phases in state.executable.ranks]
        if not any(lists):
            return
        groups = self._groups or self._connect()
        jobs = [partial(execute, lists[r], state, groups[r], self.observer) for r in self.ranks]
        self._workers.run(jobs, partial(self._abort, groups))

    def operation(self, what: str) -> AbstractContextManager[None]:
        return nullcontext()  # only the calling thread takes part

    @contextmanager
    def calling(self, what: str, call: PipelineCall, readback: Readback) -> Iterator[None]:
        self._workers.check_process()
        with self.rollback.restoring_buffers(), self.rollback.clearing_gradients():
            yield

    def _connect(self) -> dict[int, ThreadGroup]:
        """Each rank makes its backend in its own thread, since they may wait for each other."""
        store, name = torch.distributed.HashStore(), uuid.uuid4().hex
        groups: dict[int, ThreadGroup] = {}

        def connect(rank: int) -> None:
            endpoint = Endpoint(rank, tuple(self.devices), store, name, copy=self._copy)
            backend = self._make_backend(endpoint)
            groups[rank] = ThreadGroup(backend, rank, self.devices, self.trackers[rank])

        jobs = [partial(connect, rank) for rank in self.ranks]
        self._workers.run(jobs, partial(self._abort, groups))
        self._groups = groups
        return groups

    def _abort(self, groups: dict[int, ThreadGroup]) -> None:
        self._groups = {}
        for group in list(groups.values()):
            group.abort()
