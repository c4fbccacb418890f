"""A plan as people read it: one row per stage and a summary, within 100 columns."""

from __future__ import annotations

import math
import textwrap
import unicodedata
from collections.abc import Callable, Iterator

from tabulate import tabulate

from fxpipe._text import counted, format_bytes, format_count, format_seconds, printable
from fxpipe.partition.plan import Plan, PlanStage

WIDTH = 100
HEADERS = ("stage", "rank", "device", "modules", "params", "time", "memory", "sends")
ALIGN = ("right", "right", "left", "left", "right", "right", "right", "right")
_MODULES = HEADERS.index("modules")


def render(plan: Plan) -> str:
    """The text that printing a plan gives."""
    rows = [cells(plan, index) for index in range(len(plan.stages))]
    # The module ranges get the width that the other columns leave, and wrap within it.
    widths = [
        max(len(header) + 2, *(_columns(row[column]) for row in rows))
        for column, header in enumerate(HEADERS)
    ]
    room = WIDTH - (sum(widths) - widths[_MODULES]) - 2 * (len(widths) - 1)
    for row in rows:
        row[_MODULES] = "\n".join(_wrap(row[_MODULES], room))
    table = tabulate(rows, HEADERS, "simple", disable_numparse=True, colalign=ALIGN)
    notes = [part for note in (*summary(plan), *plan.notes) for part in note.split("\n")]
    lines = [line for note in notes for line in _wrap(printable(note), WIDTH)]
    return "\n".join([*(line.rstrip() for line in table.split("\n")), "", *lines])


def parameter_count(plan: Plan, stage: PlanStage) -> int:
    return sum(math.prod(plan.shapes.get(name, (0,))) for name in stage.parameters)


def cells(plan: Plan, index: int) -> list[str]:
    """A stage's row, with a cell for each of `HEADERS`."""
    stage = plan.stages[index]
    device = printable(stage.device)
    return [
        f"{index}*" if stage.recompute else str(index),
        str(stage.rank),
        device if _columns(device) <= 14 else _wrap(device, 11)[0] + "...",
        printable(stage.modules),
        format_count(parameter_count(plan, stage)),
        format_seconds(stage.seconds),
        format_bytes(stage.memory_bytes),
        format_bytes(stage.sent_bytes),
    ]


def summary(plan: Plan) -> list[str]:
    """The sentences under the table."""
    lines = list(_layout(plan)) if plan.parallelism.copies > 1 else []
    batches = counted(plan.microbatches, "micro-batch", "es")
    lines.append(
        f"Schedule {plan.schedule}, {batches}. Predicted step {format_seconds(plan.step_seconds)}, "
        f"{plan.bubble:.1%} idle, at most {format_bytes(max(plan.peak_bytes))} on a rank."
    )
    lines.append("Time and bytes sent are per micro-batch.")
    if any(stage.recompute for stage in plan.stages):
        lines[-1] += " Stages marked * recompute."
    if plan.even_split_seconds and plan.step_seconds:
        split = "An even split under 1F1B" if plan.backward else "An even split"
        ending = "." if plan.even_split_fits else ", and would not fit in memory."
        lines.append(
            f"{split} would take {format_seconds(plan.even_split_seconds)}, "
            f"{plan.even_split_seconds / plan.step_seconds:.2f}x as long{ending}"
        )
    pipelined = plan.pipeline_parallel > 1 or plan.parallelism.copies == 1
    if pipelined and plan.one_rank_seconds and plan.one_rank_seconds < 1.05 * plan.step_seconds:
        alone = format_seconds(plan.one_rank_seconds)
        if plan.pipeline_parallel == 1:
            cause = "there is only one rank"
        elif plan.microbatches == 1:
            cause = "with one micro-batch, the ranks take turns"
        else:
            cause = f"one rank alone would take {alone}, if the model fits on it"
        lines.append(f"Pipelining cannot speed this up: {cause}.")
    return lines


def _layout(plan: Plan) -> Iterator[str]:
    """Sentences about data and tensor parallelism."""
    ranks, copies = plan.pipeline_parallel, plan.parallelism.copies
    yield (
        f"{plan.parallelism} x {ranks} pipeline = {copies * ranks} devices. A row shows one of the "
        f"{copies} that run its stage, and the whole stage's parameters."
    )

    def most(sent: Callable[[PlanStage], int]) -> str:
        totals = (sum(sent(s) for s in plan.stages if s.rank == rank) for rank in range(ranks))
        return format_bytes(max(totals))

    if plan.tensor_parallel > 1:
        sent = most(lambda stage: stage.tensor_bytes)
        yield f"A device also sends up to {sent} to its tensor peers for each micro-batch."
    if plan.data_parallel > 1:
        sent = most(lambda stage: stage.replica_bytes)
        yield f"A device also sends up to {sent} to other replicas in each step."


def _columns(text: str) -> int:
    """The width of `text` in a terminal."""
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _wrap(text: str, width: int) -> list[str]:
    """Lines of at most `width` terminal columns, where some characters take two."""
    characters = width if _columns(text) == len(text) else width // 2
    return textwrap.wrap(text, max(characters, 1), break_on_hyphens=False) or [""]
