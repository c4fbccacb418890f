"""Which weights and gradients travel between ranks in a step.

Each function takes `holders`: for each weight, the ranks that have its values without a fetch.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fxpipe.runtime.lowering.instructions import WeightRoute
from fxpipe.runtime.lowering.outline import Outline

Holders = Mapping[str, Sequence[int]]


def fetches(outline: Outline, holders: Holders) -> list[WeightRoute]:
    """The weights that a stage reads on a rank that does not hold them, such as tied weights."""
    return [
        WeightRoute(name, holders[name][0], (rank,))
        for name, rank in _reads(outline)
        if rank not in holders[name]
    ]


def gradient_returns(outline: Outline, holders: Holders) -> list[WeightRoute]:
    """The gradients that a rank computes for weights which another rank holds.

    A rank that holds the weight too has summed its slices' gradients, and sends the whole.
    """
    sent = dict.fromkeys(
        (outline.whole(name) if rank in holders[name] else name, rank)
        for name, rank in _reads(outline)
        if outline.weights[name].requires_grad and any(holder != rank for holder in holders[name])
    )
    return [WeightRoute(name, rank, holders[name]) for name, rank in sent]


def write_backs(outline: Outline, holders: Holders) -> list[WeightRoute]:
    """The weights that traced code writes in a stage, and that another rank holds."""
    return [
        WeightRoute(name, stage.rank, holders[name])
        for stage in outline.stages
        for name in sorted(stage.stores)
        if any(holder != stage.rank for holder in holders[name])
    ]


def connections(outline: Outline, holders: Holders, size: int) -> frozenset[tuple[int, int]]:
    """Each of the `size` ranks that sends something in a step, with each rank that it sends to."""
    ranks = [stage.rank for stage in outline.stages]
    pairs = {(ranks[source], ranks[destination]) for source, destination in outline.links}
    for route in (*fetches(outline, holders), *gradient_returns(outline, holders)):
        pairs.update((route.source, destination) for destination in route.destinations)
    to_all = {stage.rank for stage in outline.stages if stage.broadcasts_results or stage.stores}
    to_all.update(holders[name][0] for name in outline.outside_reads if len(holders[name]) == 1)
    pairs.update((source, destination) for source in to_all for destination in range(size))
    return frozenset(pairs)


def _reads(outline: Outline) -> list[tuple[str, int]]:
    """Each weight, with each rank on which a stage reads it."""
    pairs = ((name, stage.rank) for stage in outline.stages for name in stage.weights)
    return list(dict.fromkeys(pairs))
