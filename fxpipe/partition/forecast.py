"""The detail behind a plan's figures, which its pictures are drawn from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from fxpipe.partition.blocks import block_of
from fxpipe.partition.cost.prefix_costs import PrefixCosts
from fxpipe.partition.schedule.simulate import Timeline


@dataclass(frozen=True)
class BlockCost:
    """As much of a block, or of a module outside the blocks, as lies in one stage."""

    module: str
    stage: int
    seconds: float  # per micro-batch
    resident_bytes: int  # weights, their gradients and state, and buffers


@dataclass(frozen=True)
class Forecast:
    parts: tuple[BlockCost, ...]  # in the order in which they run
    limits: tuple[int, ...]  # the bytes that each rank may hold
    # Per rank, flat: each action's start and end in nanoseconds, and the most bytes held meanwhile.
    log: tuple[tuple[int, ...], ...]


def forecast(
    prices: PrefixCosts,
    cuts: Sequence[int],
    ranks: Sequence[int],
    limits: Sequence[int],
    timeline: Timeline,
) -> Forecast:
    owners, parts = list(_owners(prices.chain.modules)), []
    for stage, bounds in enumerate(pairwise([0, *cuts, len(prices)])):
        for module, run in groupby(range(*bounds), owners.__getitem__):
            units = list(run)
            seconds, resident = (
                totals[units[-1] + 1] - totals[units[0]]
                for totals in (prices.seconds[ranks[stage]], prices.resident)
            )
            parts.append(BlockCost(module, stage, float(seconds), int(resident)))
    scales = (1e9, 1e9, 1)
    log = (tuple(round(x * scales[i % 3]) for i, x in enumerate(row)) for row in timeline.log)
    return Forecast(tuple(parts), tuple(limits), tuple(log))


def _owners(modules: Sequence[str]) -> Iterator[str]:
    """A container's own operations, between its children, count with the child before them."""
    owners = {path: block_of(path) or path for path in set(modules)}
    containers = {o[:i] for o in owners.values() for i, c in enumerate(o) if c == "."} | {""}
    owner = next((owners[path] for path in modules if owners[path] not in containers), "")
    for path in modules:
        owner = owner if owners[path] in containers else owners[path]
        yield owner
