"""Random chains for the planner's benchmarks and tests: no model is built or traced."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import cache

import numpy as np

from fxpipe.partition.cost.chain import Chain, ChainEdge, ChainWeight
from fxpipe.partition.hardware.devices import Cluster, Device, Link


def random_problem(seed: int, units: int, ranks: int) -> tuple[Callable[[int], Chain], Cluster]:
    """Uneven units, skips, a tied weight, frozen layers, slow links and unequal devices."""
    rng = random.Random(seed)
    link = Link(rng.choice([1e8, 1e9, 1e10]), 1e-4)
    speeds = [rng.choice([1, 1, 1, 2]) for _ in range(ranks)]
    # Like CPUs, they have no communicators, whose buffers would outweigh these small chains.
    alike = {"action_overhead": 5e-4, "link": link, "network": link, "asynchronous": False}
    devices = [Device(f"d{s}", 2**40, {"float32": s}, 1e10, **alike) for s in speeds]
    frozen = rng.choice([0, 0, 0, units // 3])
    trains = np.arange(units) >= frozen
    work = np.array([[rng.lognormvariate(-3, 0.7)] for _ in range(units)])
    work = work * [[1, rng.uniform(0.8, 1.4) * t, rng.uniform(0.3, 1.1) * t] for t in trains]
    saved = np.array([rng.randint(4, 40) * 2**20 for _ in range(units)]) * trains
    sizes = [rng.randint(1, 8) * 2**20 for _ in range(units)]
    readers = [{u + 1, rng.choice([u + 1] * 3 + [units - 1])} for u in range(units - 1)]
    owners = [(0, units - 1) if rng.random() < 0.4 else (0,), *((u,) for u in range(1, units))]
    weights = tuple(
        ChainWeight(f"layers.{u}.weight", (n,), 4 * n, bool(trains[u]), False, owners[u])
        for u, n in enumerate(rng.randint(1, 4) * 2**17 for _ in range(units))
    )

    @cache
    def chain(count: int) -> Chain:
        seconds = work * (1 / count + 0.02)  # Small micro-batches are less efficient.
        return Chain(
            names=tuple(f"unit{u}" for u in range(units)),
            modules=tuple(f"layers.{u}" for u in range(units)),
            seconds={device: seconds / device.flops["float32"] for device in devices},
            saved_bytes=saved // count,
            deferred_bytes=saved // (2 * count),
            scratch_bytes=saved // (8 * count),
            edges=tuple(
                ChainEdge(u, tuple(sorted(r)), sizes[u] // count, bool(trains[u]))
                for u, r in enumerate(readers)
            ),
            weights=weights,
        )

    return chain, Cluster(tuple(devices))
