"""The processes of one side of a comparison, and the race between sides.

Each side is forked from the process that imported the libraries and built the model. It starts in
milliseconds, shares no allocator or setting with another, and waits on a pipe between its turns.
The parent must therefore never start a thread pool or run a backward pass.
"""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.suite.memory import Meter, libc

PATIENCE = 900  # seconds for one answer, which may include compilation
_SIGNAL_AT_PARENTS_DEATH = 1


@dataclass(frozen=True)
class Runner:
    """One rank's part of a side."""

    step: Callable[[], Any]
    setting: str = ""
    result: Callable[[Any], Any] = lambda output: None  # what to show of the latest step


@dataclass(frozen=True)
class Side:
    build: Callable[[], Runner]  # called on every rank
    ranks: int = 1
    threads: int = 1
    environment: Mapping[str, str] = field(default_factory=dict)


class SideFailed(RuntimeError):
    pass


class Team:
    """A running side. It has built its runners, and taken one step to warm up."""

    def __init__(self, side: Side) -> None:
        context = multiprocessing.get_context("fork")
        self._folder = tempfile.TemporaryDirectory()
        self._pipes: list[Connection] = []
        self._processes = []
        self.seconds: list[float] = []
        self.allocated = self.resident = 0  # the fullest rank's peaks, less what the parent held
        began = time.perf_counter()
        for rank in range(side.ranks):
            ours, theirs = context.Pipe()
            arguments = side, rank, Path(self._folder.name, "store"), theirs
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()
        self.setting = self._answers()[0]
        self.step()
        self.seconds.clear()
        self.start_up = time.perf_counter() - began

    def step(self) -> None:
        """Times a step, from the first rank's start to the last rank's end."""
        starts, ends, allocated, resident = zip(*self._ask("step"), strict=True)
        self.seconds.append(max(ends) - min(starts))
        self.allocated, self.resident = max(allocated), max(resident)

    def results(self) -> list[Any]:
        return self._ask("result")

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def __enter__(self) -> Team:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, request: str) -> list[Any]:
        for pipe in self._pipes:
            pipe.send(request)
        return self._answers()

    def _answers(self) -> list[Any]:
        answers: dict[Any, Any] = {}
        try:
            while waiting := [pipe for pipe in self._pipes if pipe not in answers]:
                if not (ready := wait(waiting, PATIENCE)):
                    raise SideFailed(f"No answer in {PATIENCE} s.")
                answers |= {pipe: _receive(pipe) for pipe in ready}
        except BaseException:
            self.close()
            raise
        return [answers[pipe] for pipe in self._pipes]


def race(teams: Mapping[str, Team], rounds: int) -> None:
    """The sides take turns, in an order that reverses with each round."""
    order = list(teams.values())
    for _ in range(rounds):
        for team in order:
            team.step()
        order.reverse()


def apart(function: Callable[[], Any]) -> Any:
    """Calls a function in a process of its own."""

    def build() -> Runner:
        return Runner(function, result=lambda output: output)

    with Team(Side(build)) as team:
        return team.results()[0]


def _receive(pipe: Any) -> Any:
    try:
        answer = pickle.loads(pipe.recv_bytes())
    except (EOFError, ConnectionError):
        raise SideFailed("A rank died.") from None
    if isinstance(answer, SideFailed):
        raise answer
    return answer


def _serve(side: Side, rank: int, store: Path, pipe: Connection) -> None:
    def answer(item: Any) -> None:
        pipe.send_bytes(pickle.dumps(item))  # `send` would move tensors to shared memory

    libc.prctl(_SIGNAL_AT_PARENTS_DEATH, signal.SIGKILL)
    try:
        meter = Meter()
        _join(side, rank, store)
        runner, output = side.build(), None
        meter.restart()
        watching = meter.sampling()  # it costs time, so it is for the warm-up alone
        answer(runner.setting)
        while True:
            if pipe.recv() == "result":
                answer(runner.result(output))
                continue
            output = None
            if side.ranks > 1:
                dist.barrier()
            with watching:
                start = time.perf_counter()
                output = runner.step()
                end = time.perf_counter()
            watching = nullcontext()
            answer((start, end, meter.allocated, meter.resident))
    except Exception:
        answer(SideFailed(traceback.format_exc()))


def _join(side: Side, rank: int, store: Path) -> None:
    """Sets a process up as torchrun and the first lines of a script would."""
    os.environ.update(side.environment, OMP_NUM_THREADS=str(side.threads))
    torch.set_num_threads(side.threads)
    if side.ranks > 1:
        place = {"RANK": rank, "WORLD_SIZE": side.ranks}
        place |= {f"LOCAL_{name}": number for name, number in place.items()}
        os.environ.update({name: str(n) for name, n in place.items()}, GLOO_SOCKET_IFNAME="lo")
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=side.ranks)
