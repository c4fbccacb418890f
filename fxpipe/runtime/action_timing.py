"""Times each action of the steps that run inside `pipe.record()`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from fxpipe.partition.plan import Plan
from fxpipe.partition.schedule.actions import Action, F
from fxpipe.runtime.engine import Engine
from fxpipe.runtime.lowering.instructions import Compute
from fxpipe.viz.recording import RecordedLane, Recording
from fxpipe.viz.spans import ActionSpan


@contextmanager
def record(engine: Engine) -> Iterator[Recording]:
    """Yields a recording, which gets every process's actions when the block ends."""
    runner = engine.runner
    recording = Recording()
    if runner.observer:
        raise RuntimeError("This pipeline is being recorded already. End that `with` block first.")
    with runner.operation("begins a recording"):
        for device in {runner.devices[rank] for rank in runner.ranks} - {torch.device("cpu")}:
            torch.accelerator.synchronize(device)
        # The processes leave this together, which is all that sets their clocks alike.
        processes = len(runner.world.all_gather_object("begins a recording", None))
    clocks = {rank: _Clock(runner.devices[rank]) for rank in runner.ranks}
    entries: dict[int, list[_Entry]] = {rank: [] for rank in runner.ranks}

    @contextmanager
    def observe(rank: int, instruction: Compute) -> Iterator[None]:
        start = clocks[rank].mark()
        yield
        assert engine.plan
        entries[rank].append(_Entry(engine.plan, instruction, start, clocks[rank].mark()))

    with runner.observing(observe):
        yield recording
    where = f", process {runner.mesh.rank}" if processes > len(runner.devices) else ""
    ours = [
        RecordedLane(rank, f"rank {rank}{where}", _steps(entries[rank], clocks[rank]))
        for rank in runner.ranks
    ]
    with runner.operation("ends a recording"):
        gathered = runner.world.all_gather_object("ends a recording", ours)
    recording.lanes = [lane for lanes in gathered for lane in lanes]
    if all(lane.steps for lane in recording.lanes):
        recording.plan = entries[runner.ranks[0]][-1].plan


class _Entry(NamedTuple):
    """One instruction that has run, between two marks of its rank's clock."""

    plan: Plan
    instruction: Compute
    start: Any
    end: Any


class _Clock:
    """One rank's clock. On an accelerator a mark is an event, so the host never waits for it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._origin = self.mark()

    def mark(self) -> Any:
        if self._device.type == "cpu":
            return time.perf_counter()
        event = torch.Event(self._device, enable_timing=True)
        event.record(torch.accelerator.current_stream(self._device))
        return event

    def seconds(self, mark: Any) -> float:
        if self._device.type == "cpu":
            return mark - self._origin
        mark.synchronize()
        return self._origin.elapsed_time(mark) / 1000


def _steps(entries: list[_Entry], clock: _Clock) -> list[list[ActionSpan]]:
    """Divides the actions into steps. One begins at a new plan, or at a repeated forward pass."""
    steps: list[list[ActionSpan]] = []
    seen: set[Action] = set()
    latest = None
    for plan, instruction, start, end in entries:
        action = instruction.action
        if plan is not latest or (action.kind is F and action in seen):
            steps.append([])
            seen = set()
            latest = plan
        seen.add(action)
        times = clock.seconds(start), clock.seconds(end)
        steps[-1].append(ActionSpan(action.kind, action.stage, instruction.microbatches, *times))
    return steps
