"""Writing up the search's result: a Plan with its comparisons, or why there can be none."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

from fxpipe.partition.blocks import Blocks
from fxpipe.partition.cost.chain import Chain
from fxpipe.partition.cost.prefix_costs import PrefixCosts
from fxpipe.partition.forecast import forecast
from fxpipe.partition.hardware.resolve import Cluster
from fxpipe.partition.plan import Plan, PlanStage
from fxpipe.partition.schedule.actions import forwards_first, recomputing_stages
from fxpipe.partition.schedule.named import SCHEDULES, canonical_name, looped, v_shaped
from fxpipe.partition.schedule.simulate import Simulator, StageCost, Timeline, simulate
from fxpipe.partition.search.request import HEADROOM
from fxpipe.partition.search.space import PlanCandidate, PlanEvaluation, ScheduleChoice, SearchSpace
from fxpipe.viz.table import format_bytes


class DoesNotFit(ValueError):
    """The request is sound, and no plan for it fits in memory."""


def even_split(
    chain: Chain, cluster: Cluster, microbatches: int, schedule: str = "1f1b"
) -> Timeline:
    """Simulate a named schedule on equally many blocks per stage, as people split by hand.

    "interleaved" and "zb-v" get two stages per rank, and the others one.
    """
    name = canonical_name(schedule)
    if name not in SCHEDULES:
        raise ValueError(f"{schedule!r} is planned, not fixed: name one of {', '.join(SCHEDULES)}.")
    stages = len(cluster) * (2 if name in ("interleaved", "zb-v") else 1)
    ranks = (v_shaped if name == "zb-v" else looped)(stages, len(cluster))
    cuts = Blocks(chain.modules).even_cuts(stages)
    costs = PrefixCosts(chain, cluster, backward=name != "forward").stages(cuts, ranks)
    return simulate(costs, SCHEDULES[name](ranks, microbatches))


def write_plan(space: SearchSpace, outcome: PlanEvaluation, timeline: Timeline) -> Plan:
    request, choice = space.request, outcome.choice
    chain = space.prices(choice.microbatches).chain
    blocks = Blocks(chain.modules)
    even, notes = _best_even_split(space, blocks), list(request.notes)
    if request.backward and request.schedule_name not in ("auto", choice.order.name):
        notes.append(
            f"Schedule {request.schedule_name} applies to train_step. Here the caller starts the "
            "backward pass, so every forward pass comes first."
        )
    if request.headroom < HEADROOM:
        notes.append(
            f"No plan leaves {HEADROOM:.0%} of the memory free, so this one leaves as little as "
            f"{request.headroom:.0%}, and may run out."
        )
    if request.joins and request.backward and not forwards_first(timeline.schedule):
        notes.append("The loss mixes rows, so the step includes a forward pass without gradients.")
    return Plan(
        stages=_stages(space, choice, timeline, blocks),
        microbatches=choice.microbatches,
        schedule=choice.order.name,
        actions=timeline.schedule,
        step_seconds=outcome.seconds,
        bubble=outcome.bubble,
        peak_bytes=outcome.peak_bytes,
        shapes={w.name: tuple(map(int, w.shape)) for w in chain.weights if not w.is_buffer},
        even_split_seconds=even.seconds if len(request.cluster) > 1 else None,
        even_split_fits=not even.overflow,
        one_rank_seconds=min(
            count * (float(seconds[-1]) + (1 + request.backward) * device.action_overhead)
            + chain.serial_seconds
            for count, prices in space.priced.items()
            for seconds, device in zip(prices.seconds, request.cluster.devices, strict=True)
        ),
        notes=tuple(notes),
        parallelism=request.parallelism,
        forecast=forecast(
            space.prices(choice.microbatches), choice.cuts, choice.ranks, request.limits, timeline
        ),
    )


def does_not_fit(space: SearchSpace, closest: PlanEvaluation, enough: int) -> DoesNotFit:
    request, peaks = space.request, closest.peak_bytes
    rank = max(range(len(peaks)), key=lambda rank: peaks[rank] - request.limits[rank])
    stages = space.stages(*closest.choice[:3])
    resident = sum(stage.resident_bytes for stage in stages if stage.rank == rank)
    remedies = [f"A memory_limit of {enough} bytes ({format_bytes(enough)}) would fit"]
    needed = -(-sum(peaks) * len(peaks) // sum(request.limits))
    if needed > len(peaks):
        remedies.append(f"this limit needs about {needed * request.parallelism.copies} devices")
    constraints = {
        "microbatches": request.microbatches is not None and request.microbatches < request.rows,
        "schedule": request.schedule_name != "auto",
        "recompute": request.recompute is False,
        "the cuts": bool(request.cuts) and request.ranks is None,
    }
    if resident < request.limits[rank]:
        remedies.append("smaller inputs need less")
        if pinned := [name for name, is_set in constraints.items() if is_set]:
            remedies.append(f"leaving {' and '.join(pinned)} to the planner may help")
        if request.barrier:
            remedies.append("train_step holds fewer activations than a separate backward()")
    device, occupied = request.cluster.devices[rank], ""
    if device.free is not None:
        free, whole = format_bytes(device.free), format_bytes(device.memory)
        occupied = f"The rank had {free} free of its {whole} on {device.name}. "
    return DoesNotFit(
        f"No plan fits in memory. The closest needs {format_bytes(peaks[rank])} on rank {rank}, "
        f"{format_bytes(closest.overflow)} over its limit of {format_bytes(request.limits[rank])}; "
        f"weights, gradients, optimizer state and the batch take {format_bytes(resident)} of that. "
        f"{occupied}{'; '.join(remedies)}."
    )


def _stages(
    space: SearchSpace, choice: PlanCandidate, timeline: Timeline, blocks: Blocks
) -> tuple[PlanStage, ...]:
    prices, costs = space.prices(choice.microbatches), space.stages(*choice[:3])
    chain = prices.chain
    bounds = [0, *choice.cuts, len(chain)]
    recompute = recomputing_stages(timeline.schedule)
    memory = _stage_peaks(costs, timeline, recompute, space.request.backward)
    stages = tuple(
        PlanStage(
            rank=cost.rank,
            device=space.request.cluster.devices[cost.rank].name,
            start=chain.names[bounds[s]] if bounds[s] < len(chain) else "",
            modules=blocks.describe(bounds[s], bounds[s + 1]),
            parameters=[],
            buffers=[],
            recompute=s in recompute,
            seconds=cost.seconds + cost.forward * (s in recompute),
            memory_bytes=memory[s],
            sent_bytes=int(cost.sent_bytes),
            tensor_bytes=prices.to_tensor_peers(bounds[s], bounds[s + 1], s in recompute),
            replica_bytes=prices.to_replicas(bounds[s], bounds[s + 1]),
        )
        for s, cost in enumerate(costs)
    )
    for weight in chain.weights:
        home = stages[bisect_right(choice.cuts, min(weight.readers))]
        (home.buffers if weight.is_buffer else home.parameters).append(weight.name)
    return stages


def _stage_peaks(
    costs: Sequence[StageCost], timeline: Timeline, recompute: frozenset[int], backward: bool
) -> list[int]:
    effects = Simulator(costs, 1, recompute, backward).effects
    held = [cost.resident_bytes for cost in costs]
    peaks = list(held)
    for actions in timeline.schedule:
        for kind, stage, _ in actions:
            peaks[stage] = max(peaks[stage], held[stage] + effects[stage][kind].extra)
            held[stage] += effects[stage][kind].growth
    return peaks


def _best_even_split(space: SearchSpace, blocks: Blocks) -> PlanEvaluation:
    """An even split at its best micro-batch count, of those that the search priced."""
    request = space.request
    ranks = tuple(range(len(request.cluster)))
    cuts, order = (
        blocks.even_cuts(len(ranks)),
        ScheduleChoice("1f1b" if request.backward else "forward"),
    )
    plain = SearchSpace(replace(request, recompute=False))
    plain.priced = space.priced
    outcomes = (plain.evaluate(PlanCandidate(count, ranks, cuts, order)) for count in space.priced)
    return min(outcomes, key=lambda outcome: (outcome.overflow > 0, outcome.seconds))
