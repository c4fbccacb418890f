"""Which weights and gradients travel between ranks in a step.

Each function takes `holders`: for each weight, the ranks that have its values without a fetch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fxpipe.runtime.lowering.instructions import WeightRoute
from fxpipe.runtime.staged_program import StagedProgram

Holders = Mapping[str, Sequence[int]]


def fetches(staged: StagedProgram, holders: Holders) -> list[WeightRoute]:
    """The weights that a stage reads on a rank that does not hold them, such as tied weights."""
    return [
        WeightRoute(name, holders[name][0], (rank,))
        for name, rank in _reads(staged)
        if rank not in holders[name]
    ]


def gradient_returns(staged: StagedProgram, holders: Holders) -> list[WeightRoute]:
    """The gradients that a rank computes for weights which another rank holds.

    A rank that holds the weight too has summed its slices' gradients, and sends the whole.
    """
    whole = staged.program.trace.weights.whole
    sent = dict.fromkeys(
        (whole(name) if rank in holders[name] else name, rank)
        for name, rank in _reads(staged)
        if staged.weights[name].requires_grad and any(holder != rank for holder in holders[name])
    )
    return [WeightRoute(name, rank, holders[name]) for name, rank in sent]


def write_backs(staged: StagedProgram, holders: Holders) -> list[WeightRoute]:
    """The weights that traced code writes in a stage, and that another rank holds."""
    return [
        WeightRoute(name, stage.rank, holders[name])
        for stage in staged.stages
        for name in sorted(stage.segment.stores)
        if any(holder != stage.rank for holder in holders[name])
    ]


def connections(staged: StagedProgram, holders: Holders, size: int) -> frozenset[tuple[int, int]]:
    """Each of the `size` ranks that sends something in a step, with each rank that it sends to."""
    ranks = [stage.rank for stage in staged.stages]
    pairs = {(ranks[source], ranks[destination]) for source, destination in staged.links}
    for route in (*fetches(staged, holders), *gradient_returns(staged, holders)):
        pairs.update((route.source, destination) for destination in route.destinations)
    to_all = {stage.rank for stage in staged.stages if stage.joined or stage.segment.stores}
    to_all.update(holders[name][0] for name in staged.outside_reads if len(holders[name]) == 1)
    pairs.update((source, destination) for source in to_all for destination in range(size))
    return frozenset(pairs)


def _reads(staged: StagedProgram) -> list[tuple[str, int]]:
    """Each weight, with each rank on which a stage reads it."""
    pairs = ((name, stage.rank) for stage in staged.stages for name in stage.segment.weights)
    return list(dict.fromkeys(pairs))
