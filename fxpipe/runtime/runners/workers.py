"""A thread for each rank, with its own stream or its own share of the cores."""

from __future__ import annotations

import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import nullcontext, suppress
from functools import partial

import torch

from fxpipe._torch import patches
from fxpipe.comm import Aborted
from fxpipe.comm.distributed_group import check_not_forked
from fxpipe.comm.failures.interrupt import interrupt
from fxpipe.runtime.side_effects.caller_context import TorchSettings

_GRACE = 2.0  # seconds for which a failed step waits for the other ranks to stop
Job = Callable[[], None]


class WorkerThreads:
    """One thread for each device. They start at the first job, and end with this object."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self._workers: dict[int, _Worker] = {}  # by rank
        self._process = os.getpid()
        weakref.finalize(self, _shut_down, self._workers.values())

    def run(self, jobs: Sequence[Job], abort: Callable[[], None]) -> None:
        """Runs a job on each rank. The first error, or Ctrl-C, calls `abort`, and is raised.

        The workers' streams wait for the caller's beforehand, and the reverse afterwards.
        """
        workers = self._start()
        accelerators = {device for device in self._devices if device.type != "cpu"}
        caller_streams = [torch.accelerator.current_stream(device) for device in accelerators]
        worker_streams = [worker.stream for worker in workers if worker.stream]
        _order_streams(caller_streams, worker_streams)
        settings = TorchSettings()
        futures = [worker.submit(job, settings) for worker, job in zip(workers, jobs, strict=True)]
        try:
            done, _ = wait(futures, return_when=FIRST_EXCEPTION)
            for future in done:
                future.result()
        except BaseException:
            abort()
            self._stop(futures)
            raise
        finally:
            _order_streams(worker_streams, caller_streams)
            futures.clear()  # a failed one holds the error, whose traceback holds this frame

    def check_process(self) -> None:
        """Raises in a forked child, to which the threads have not been copied."""
        if self._workers:
            check_not_forked(self._process)

    def _start(self) -> list[_Worker]:
        """The workers in the order of their ranks. Those that are missing are started."""
        self.check_process()
        if len(self._workers) < len(self._devices):
            self._process = os.getpid()
            cores = torch.get_num_threads()
            sharers = max(sum(device.type == "cpu" for device in self._devices), 1)
            share, spare = divmod(cores, sharers)
            for rank, device in enumerate(self._devices):
                if rank not in self._workers:
                    own_cores = share + 1 if rank < spare else max(share, 1)
                    self._workers[rank] = _Worker(rank, device, own_cores)
            # A worker's setting is also the default for new threads.
            patches.set_thread_count(cores)
        return [self._workers[rank] for rank in range(len(self._devices))]

    def _stop(self, futures: Sequence[Future[None]]) -> None:
        """A worker in the middle of a long action is interrupted, and replaced at the next job."""
        wait(futures, timeout=_GRACE / 10)
        busy = [rank for rank, future in enumerate(futures) if not future.done()]
        for rank in busy:
            interrupt(self._workers[rank].ident or 0)
        wait(futures, timeout=_GRACE)
        _shut_down([self._workers.pop(rank) for rank in busy])


class _Worker(threading.Thread):
    """Runs the jobs of one rank, in the order in which they are submitted."""

    def __init__(self, rank: int, device: torch.device, cores: int) -> None:
        super().__init__(name=f"fxpipe-{rank}", daemon=True)
        self.stream = None if device.type == "cpu" else torch.Stream(device)
        self._tasks = queue.SimpleQueue[tuple[Job, TorchSettings | None, Future[None]] | None]()
        self.start()
        self.submit(partial(self._set_up, device, cores), None).result()

    def submit(self, job: Job, settings: TorchSettings | None) -> Future[None]:
        future: Future[None] = Future()
        self._tasks.put((job, settings, future))
        return future

    def shut_down(self) -> None:
        self._tasks.put(None)

    def run(self) -> None:
        with suppress(Aborted):  # an interruption that came just after its job ended
            while task := self._tasks.get():
                job, settings, future = task
                try:
                    with settings.applied() if settings else nullcontext():
                        job()
                except BaseException as error:
                    future.set_exception(error)
                else:
                    future.set_result(None)
                del task, job, settings, future  # they hold the step's tensors

    def _set_up(self, device: torch.device, cores: int) -> None:
        torch.get_num_threads()  # lets torch initialise this thread before its count is set
        patches.set_thread_count(cores)
        # Backward passes then run here, not on the one thread that autograd keeps per device.
        torch.autograd.set_multithreading_enabled(False)
        if self.stream:
            torch.accelerator.set_device_index(device)
            torch.accelerator.set_stream(self.stream)
            self.stream.synchronize()  # gives this thread a context, which cuBLAS expects


def _order_streams(before: Sequence[torch.Stream], after: Sequence[torch.Stream]) -> None:
    """Later work on some streams waits for the work so far on others; the host does not wait."""
    for event in [stream.record_event() for stream in before]:
        for stream in after:
            stream.wait_event(event)


def _shut_down(workers: Iterable[_Worker]) -> None:
    for worker in workers:
        worker.shut_down()
