"""Decides whether a batch may be divided as the user asks, and explains that in the plan."""

from __future__ import annotations

from collections.abc import Iterator

from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.lazy.division.result import Division
from fxpipe.partition.constraints import Constraints
from fxpipe.passes.batch_dim.hazards import MicrobatchHazards


def most_microbatches(program: Program, point: SizePoint, constraints: Constraints) -> int:
    """The number of micro-batches that the batch may be cut into.

    Where rows mix and the user asks for micro-batches, each is treated as a whole batch. Raises
    ValueError if that would not give what the unsplit model gives on each of them.
    """
    if not program.divisible or (program.obstacle and constraints.microbatches is None):
        return 1
    rows = _rows(program, point)
    if not program.per_microbatch:
        return rows
    if program.batching.rival:
        name, axis = program.batching.rival
        raise ValueError(
            f"The batch axis is ambiguous, and micro-batches would change the result: "
            f"{program.obstacle}. Say which it is, as in batch_axes={{{name!r}: {axis}}}, or "
            "leave microbatches out."
        )
    count = min(rows, constraints.microbatches or 1)
    if hazard := MicrobatchHazards(program, constraints.rowless).first(point, [count]):
        raise ValueError(
            f"microbatches={constraints.microbatches} would give a wrong result, so leave it out. "
            f"Since {program.obstacle}, each micro-batch would have to stand for the batch, but "
            f"{hazard}."
        )
    return rows


def microbatch_notes(program: Program, point: SizePoint, constraints: Constraints) -> Iterator[str]:
    """Notes for the plan: why it has fewer micro-batches than expected, or what they mean."""
    count = min(most_microbatches(program, point, constraints), constraints.microbatches or 1)
    if shortfall := constraints.microbatch_shortfall(count, program.obstacle):
        yield _sentence(shortfall)
    elif program.obstacle and constraints.microbatches is None:
        note = f"One micro-batch, so stages do not overlap: {program.obstacle}."
        if _allows_any_count(program.for_microbatches(), point, constraints):
            note += " Pass microbatches=N to let each micro-batch stand for the batch there."
        yield note
    if program.per_microbatch:
        yield f"Each micro-batch stands for the whole batch where {program.obstacle}."


def division_notes(division: Division, constraints: Constraints) -> Iterator[str]:
    """As `microbatch_notes`, for a recorded graph."""
    if shortfall := constraints.microbatch_shortfall(len(division.microbatches), division.obstacle):
        yield _sentence(shortfall)
    elif division.obstacle and constraints.microbatches is None:
        yield f"One micro-batch, so stages do not overlap: {division.obstacle}."
    if division.repeated >= 0.01:
        yield f"Micro-batches share values, so {division.repeated:.0%} of the work is repeated."


def _sentence(text: str) -> str:
    return f"{text[0].upper()}{text[1:]}."


def _allows_any_count(program: Program, point: SizePoint, constraints: Constraints) -> bool:
    """Whether `microbatches=N` would be accepted, so that a note may recommend it."""
    if not program.divisible or program.batching.rival:
        return False
    counts = range(2, max(_rows(program, point) // 2, 2) + 1)  # one row has no statistics
    return MicrobatchHazards(program, constraints.rowless).first(point, counts) is None


def _rows(program: Program, point: SizePoint) -> int:
    assert program.batching.symbol is not None
    return point[program.batching.symbol.name]
