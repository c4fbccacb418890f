"""Turns the search's result into a `Plan`, or into an error that says why none fits."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

from fxpipe._text import format_bytes
from fxpipe.partition.blocks import Blocks
from fxpipe.partition.plan import BlockCost, Forecast, Plan, PlanStage
from fxpipe.partition.schedule.actions import Schedule, recomputing_stages
from fxpipe.partition.schedule.simulate import Simulator, StageCost, Timeline
from fxpipe.partition.schedule.validation import validate
from fxpipe.partition.search.request import HEADROOM
from fxpipe.partition.search.space import PlanCandidate, PlanEvaluation, ScheduleChoice, SearchSpace


class DoesNotFit(ValueError):
    """The request is sound, and no plan for it fits in memory."""


def write_plan(space: SearchSpace, chosen: PlanEvaluation, timeline: Timeline) -> Plan:
    """The plan for the chosen candidate, with its comparisons and notes."""
    request, candidate = space.request, chosen.candidate
    # The search trusts the named schedules' functions, but nothing runs unchecked.
    validate(timeline.schedule, candidate.ranks, candidate.microbatches, request.backward)
    chain = space.costs(candidate.microbatches).chain
    blocks = Blocks(chain.modules)
    even = _best_even_split(space, blocks)
    return Plan(
        stages=_stages(space, candidate, timeline, blocks),
        microbatches=candidate.microbatches,
        schedule=candidate.schedule.name,
        actions=timeline.schedule,
        step_seconds=chosen.seconds,
        bubble=chosen.bubble,
        peak_bytes=chosen.peak_bytes,
        shapes={w.name: tuple(map(int, w.shape)) for w in chain.weights if not w.is_buffer},
        even_split_seconds=even.seconds if len(request.cluster) > 1 else None,
        even_split_fits=not even.overflow,
        one_rank_seconds=min(
            count * min(space.one_rank_seconds(count, stages=1)) + chain.serial_seconds
            for count in space.costs_by_count
        ),
        notes=(*request.notes, *_notes(space, candidate, timeline.schedule)),
        parallelism=request.parallelism,
        forecast=_forecast(space, candidate, timeline, blocks),
    )


def does_not_fit(space: SearchSpace, closest: PlanEvaluation, enough: int) -> DoesNotFit:
    """The error for a failed search. `enough` is a `memory_limit` with which it succeeds."""
    request, peaks = space.request, closest.peak_bytes
    rank = max(range(len(peaks)), key=lambda rank: peaks[rank] - request.limits[rank])
    stages = space.stages(closest.candidate)
    resident = sum(stage.resident_bytes for stage in stages if stage.rank == rank)
    remedies = [f"A memory_limit of {enough} bytes ({format_bytes(enough)}) would fit"]
    needed = -(-sum(peaks) * len(peaks) // sum(request.limits))
    if needed > len(peaks):
        remedies.append(f"this limit needs about {needed * request.parallelism.copies} devices")
    restricts = {
        "microbatches": request.microbatches is not None and request.microbatches < request.rows,
        "schedule": request.schedule_name != "auto",
        "recompute": request.recompute is False,
        "the cuts": bool(request.cuts) and request.ranks is None,
    }
    if resident < request.limits[rank]:
        remedies.append("smaller inputs need less")
        if options := [name for name in restricts if restricts[name]]:
            remedies.append(f"leaving {' and '.join(options)} to the planner may help")
        if request.barrier:
            remedies.append("train_step holds fewer activations than a separate backward()")
    device = request.cluster.devices[rank]
    occupied = ""
    if device.free is not None:
        free, whole = format_bytes(device.free), format_bytes(device.memory)
        occupied = f"The rank had {free} free of its {whole} on {device.name}. "
    return DoesNotFit(
        f"No plan fits in memory. The closest needs {format_bytes(peaks[rank])} on rank {rank}, "
        f"{format_bytes(closest.overflow)} over its limit of {format_bytes(request.limits[rank])}; "
        f"weights, gradients, optimizer state and the batch take {format_bytes(resident)} of that. "
        f"{occupied}{'; '.join(remedies)}."
    )


def _notes(space: SearchSpace, candidate: PlanCandidate, actions: Schedule) -> Iterator[str]:
    request = space.request
    if request.backward and request.schedule_name not in ("auto", candidate.schedule.name):
        yield (
            f"Schedule {request.schedule_name} applies to train_step. Here the caller starts the "
            "backward pass, so every forward pass comes first."
        )
    if request.headroom < HEADROOM:
        yield (
            f"No plan leaves {HEADROOM:.0%} of the memory free, so this one leaves as little as "
            f"{request.headroom:.0%}, and may run out."
        )
    if space.needs_extra_forward(actions):
        yield "The loss mixes rows, so the step includes a forward pass without gradients."


def _stages(
    space: SearchSpace, candidate: PlanCandidate, timeline: Timeline, blocks: Blocks
) -> tuple[PlanStage, ...]:
    request = space.request
    costs = space.costs(candidate.microbatches)
    stage_costs = space.stages(candidate)
    chain = costs.chain
    recompute = recomputing_stages(timeline.schedule)
    memory = _stage_peaks(stage_costs, timeline.schedule, recompute, request.backward)
    stages = []
    for index, (start, end) in enumerate(pairwise([0, *candidate.cuts, len(chain)])):
        cost, recomputes = stage_costs[index], index in recompute
        stage = PlanStage(
            rank=cost.rank,
            device=request.cluster.devices[cost.rank].name,
            start=chain.names[start] if start < len(chain) else "",
            modules=blocks.describe(start, end),
            parameters=[],
            buffers=[],
            recompute=recomputes,
            seconds=cost.seconds + cost.forward if recomputes else cost.seconds,
            memory_bytes=memory[index],
            sent_bytes=int(cost.sent_bytes),
            tensor_bytes=costs.bytes_to_tensor_peers(start, end, recomputes),
            replica_bytes=costs.bytes_to_replicas(start, end),
        )
        stages.append(stage)
    for weight in chain.weights:
        owner = stages[bisect_right(candidate.cuts, min(weight.readers))]
        (owner.buffers if weight.is_buffer else owner.parameters).append(weight.name)
    return tuple(stages)


def _stage_peaks(
    costs: Sequence[StageCost], schedule: Schedule, recompute: frozenset[int], backward: bool
) -> list[int]:
    """The most bytes that each stage holds by itself."""
    effects = Simulator(costs, 1, recompute, backward).effects
    held = [cost.resident_bytes for cost in costs]
    peaks = list(held)
    for actions in schedule:
        for kind, stage, _ in actions:
            peaks[stage] = max(peaks[stage], held[stage] + effects[stage][kind].extra)
            held[stage] += effects[stage][kind].growth
    return peaks


def _best_even_split(space: SearchSpace, blocks: Blocks) -> PlanEvaluation:
    """An even split at its best micro-batch count, of those that the search tried."""
    request = space.request
    ranks = tuple(range(len(request.cluster)))
    cuts = blocks.even_cuts(len(ranks))
    schedule = ScheduleChoice("1f1b" if request.backward else "forward")
    plain = space.with_request(replace(request, recompute=False))
    candidates = (PlanCandidate(count, ranks, cuts, schedule) for count in space.costs_by_count)
    return min(map(plain.evaluate, candidates), key=lambda one: (one.overflow > 0, one.seconds))


def _forecast(
    space: SearchSpace, candidate: PlanCandidate, timeline: Timeline, blocks: Blocks
) -> Forecast:
    costs = space.costs(candidate.microbatches)
    labels = blocks.labels()
    parts = []
    for stage, bounds in enumerate(pairwise([0, *candidate.cuts, len(costs)])):
        totals = costs.seconds[candidate.ranks[stage]]
        for module, run in groupby(range(*bounds), labels.__getitem__):
            units = list(run)
            start, end = units[0], units[-1] + 1
            seconds = float(totals[end] - totals[start])
            resident = int(costs.resident[end] - costs.resident[start])
            parts.append(BlockCost(module, stage, seconds, resident))
    scales = (1e9, 1e9, 1)  # to nanoseconds, nanoseconds and bytes
    log = (tuple(round(x * scales[i % 3]) for i, x in enumerate(row)) for row in timeline.log)
    return Forecast(tuple(parts), space.request.limits, tuple(log))
