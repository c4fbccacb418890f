"""A thread for each rank, with its own stream or its own share of the cores."""

from __future__ import annotations

import os
import queue
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress

import torch

from fxpipe.comm import Aborted
from fxpipe.comm.distributed_group import check_not_forked
from fxpipe.comm.failures.interrupt import interrupt
from fxpipe.runtime.side_effects.caller_context import TorchSettings

_GRACE = 2.0  # seconds for which a failed step waits for the other ranks to stop
Job = Callable[[], None]


class WorkerThreads:
    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._workers: list[_Worker | None] = [None] * len(devices)
        self._process = os.getpid()
        weakref.finalize(self, _dismiss, self._workers)

    def run(self, jobs: Sequence[Job], abort: Callable[[], None]) -> None:
        """Runs a job on each rank. The first error, or Ctrl-C, stops them all and is raised."""
        workers = self._hire()
        ours = [torch.accelerator.current_stream(d) for d in set(self._devices) if d.type != "cpu"]
        theirs = [worker.stream for worker in workers if worker.stream]
        _order(ours, theirs)
        settings = TorchSettings()
        pairs = zip(workers, jobs, strict=True)
        futures = [worker.submit(settings.applied()(job)) for worker, job in pairs]
        try:
            done, _ = wait(futures, return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()
        except BaseException:
            abort()
            self._stop(futures)
            raise
        finally:
            _order(theirs, ours)
            futures.clear()

    def check_process(self) -> None:
        if any(self._workers):
            check_not_forked(self._process)

    def _hire(self) -> list[_Worker]:
        self.check_process()
        if None in self._workers:
            self._process = os.getpid()
            cores = torch.get_num_threads()
            sharers = max(sum(device.type == "cpu" for device in self._devices), 1)
            for rank, device in enumerate(self._devices):
                share = max(cores // sharers + (rank < cores % sharers), 1)
                self._workers[rank] = self._workers[rank] or _Worker(rank, device, share)
            torch.set_num_threads(cores)  # a worker's setting is also the default for new threads
        return [worker for worker in self._workers if worker]

    def _stop(self, futures: Sequence[Future[None]]) -> None:
        """A rank in the middle of a long action is interrupted, and replaced if it stays busy."""
        wait(futures, timeout=_GRACE / 10)
        busy = [(rank, future) for rank, future in enumerate(futures) if not future.done()]
        for rank, _ in busy:
            self._workers[rank].interrupt()  # type: ignore[union-attr]
        wait(futures, timeout=_GRACE)
        for rank, _ in busy:
            self._workers[rank].jobs.put(None)  # type: ignore[union-attr]
            self._workers[rank] = None


class _Worker:
    def __init__(self, rank: int, device: torch.device, cores: int) -> None:
        self.stream = None if device.type == "cpu" else torch.Stream(device)
        self.jobs: queue.SimpleQueue[tuple[Job, Future[None]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=f"fxpipe-{rank}", daemon=True)
        self._thread.start()
        self.submit(lambda: self._set_up(device, cores)).result()

    def _set_up(self, device: torch.device, cores: int) -> None:
        torch.get_num_threads()  # lets torch initialise this thread before its count is set
        torch.set_num_threads(cores)
        # Backward passes then run here, not on the one thread that autograd keeps per device.
        torch.autograd.set_multithreading_enabled(False)
        if self.stream:
            torch.accelerator.set_device_index(device)
            torch.accelerator.set_stream(self.stream)
            self.stream.synchronize()  # gives this thread a context, which cuBLAS expects

    def submit(self, job: Job) -> Future[None]:
        future: Future[None] = Future()
        self.jobs.put((job, future))
        return future

    def interrupt(self) -> None:
        interrupt(self._thread.ident or 0)

    def _serve(self) -> None:
        with suppress(Aborted):  # an interruption that came just after its job ended
            while task := self.jobs.get():
                _complete(*task)
                del task  # it holds the step's tensors


def _complete(job: Job, future: Future[None]) -> None:
    try:
        job()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(None)


def _order(before: Sequence[torch.Stream], after: Sequence[torch.Stream]) -> None:
    """Later work on some streams waits for the work so far on others; the host does not wait."""
    for event in [stream.record_event() for stream in before]:
        for stream in after:
            stream.wait_event(event)


def _dismiss(workers: Sequence[_Worker | None]) -> None:
    for worker in filter(None, workers):
        worker.jobs.put(None)
