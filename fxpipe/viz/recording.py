"""What `pipe.record()` gives: real times, drawn beside the prediction or saved for Perfetto."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fxpipe._text import counted, format_seconds
from fxpipe.partition.plan import Plan
from fxpipe.viz.page import figure, page
from fxpipe.viz.spans import KIND_NAMES, ActionSpan, predicted


class RecordedLane(NamedTuple):
    """The recorded actions of one rank of one copy of the pipeline."""

    rank: int
    name: str
    steps: list[list[ActionSpan]]  # in seconds since the recording began


@dataclass(repr=False)
class Recording:
    """The actions of the steps inside `with pipe.record()`. It is empty until that block ends."""

    plan: Plan | None = None  # of the last step
    lanes: list[RecordedLane] = field(default_factory=list)

    @property
    def last_step(self) -> list[list[ActionSpan]]:
        """Each rank's actions, in seconds since the first of them began."""
        rows = self._last_rows()
        began = min(row[0].start for row in rows)
        return [[span.shifted(-began) for span in row] for row in rows]

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the plan's page, with the last step under its prediction."""
        Path(path).write_text(page(self._plan(), recorded=self.last_step), encoding="utf-8")

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes every step, and the last one's prediction, in the JSON that Perfetto opens."""
        began = min(row[0].start for row in self._last_rows())
        recorded = [(lane.name, [s for step in lane.steps for s in step]) for lane in self.lanes]
        expected = [
            (f"rank {rank}", [span.shifted(began) for span in row])
            for rank, row in enumerate(predicted(self._plan()) or ())
        ]
        events = [*_events(1, "Recorded", recorded), *_events(2, "Predicted", expected)]
        trace = {"traceEvents": events, "displayTimeUnit": "ms", "otherData": {"version": 1}}
        Path(path).write_text(json.dumps(trace), encoding="utf-8")

    def _repr_html_(self) -> str | None:
        return figure(self.plan, recorded=self.last_step) if self.plan else None

    def __repr__(self) -> str:
        if self.plan is None:
            return "Nothing is recorded. Run a step inside `with pipe.record()`, and let it end."
        steps = counted(len(self.lanes[0].steps), "step")
        rows = self.last_step
        seconds = max(row[-1].end for row in rows)
        busy = sum(span.end - span.start for row in rows for span in row)
        return (
            f"{steps} recorded. The last took {format_seconds(seconds)} "
            f"from its first action to its last, {1 - busy / (seconds * len(rows)):.1%} idle; the "
            f"plan predicts {format_seconds(self.plan.step_seconds)}, {self.plan.bubble:.1%} idle."
        )

    def _plan(self) -> Plan:
        if self.plan is None:
            raise RuntimeError(repr(self))
        return self.plan

    def _last_rows(self) -> list[list[ActionSpan]]:
        """Each rank's actions in the last step. Where the pipeline has copies, the first one's."""
        first = {lane.rank: lane for lane in reversed(self.lanes)}
        return [first[rank].steps[-1] for rank in range(len(self._plan().actions))]


def _events(
    group: int, title: str, rows: list[tuple[str, list[ActionSpan]]]
) -> Iterator[dict[str, Any]]:
    """Chrome trace events for one group of tracks, each a name with its actions."""
    yield {"ph": "M", "name": "process_name", "pid": group, "args": {"name": title}}
    for index, (name, spans) in enumerate(rows):
        # Perfetto takes a thread's number to be unique, and no process's.
        track = {"pid": group, "tid": 1_000_000 * group + index}
        yield {"ph": "M", "name": "thread_name", **track, "args": {"name": name}}
        for span in spans:
            # Whole microseconds, or rounding makes neighbours overlap, and Perfetto drops one.
            start, end = round(span.start * 1e6), round(span.end * 1e6)
            yield {
                "ph": "X",
                "name": KIND_NAMES[span.kind],
                **track,
                "ts": start,
                "dur": end - start,
                "args": {"stage": span.stage, "micro-batches": span.numbers},
            }
