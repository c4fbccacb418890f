"""From a traced program to the chain of units that the search works on, at any micro-batch size."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from torch import nn
from torch.fx import Node

from fxpipe.ir.graph import info
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.opaque.module import OpaqueModule
from fxpipe.partition.cost.chain import Chain, ChainWeight
from fxpipe.partition.cost.chain_weights import describe, list_weights
from fxpipe.partition.cost.memory import MemoryModel
from fxpipe.partition.cost.profile import DeviceProfile
from fxpipe.partition.cost.replicated import for_processes
from fxpipe.partition.cost.timing import TimeModel
from fxpipe.partition.hardware.devices import Cluster, Device
from fxpipe.partition.parallelism import Parallelism

# Python's seconds in every step, to hand a rank its work and to collect a weight's gradient.
_PER_RANK, _PER_WEIGHT = 300e-6, 30e-6


class ProgramCosts:
    """Each part is worked out when first needed, since some programs are never planned."""

    def __init__(
        self,
        program: Program,
        model: nn.Module,
        cluster: Cluster,
        profiles: Mapping[Device, DeviceProfile],
        parallelism: Parallelism,
        split: Container[str],
    ) -> None:
        """`split` names the weights of which a tensor rank holds only its part."""
        self._parallelism, self._split = parallelism, split
        self.program, self.units = program, program.units
        self._model, self._cluster, self._profiles = model, cluster, profiles

    @cached_property
    def names(self) -> tuple[str, ...]:
        """Such as `transformer.h.3.mlp.c_fc:addmm`, which another trace is likely to share."""
        return tuple(_unique_names(self._leaders))

    def on(self, cluster: Cluster, profiles: Mapping[Device, DeviceProfile]) -> ProgramCosts:
        """The same on other ranks. What follows from the program alone is shared."""
        _ = self.names, self._modules, self._timing, self._memory, self._weights
        costs = copy.copy(self)
        costs._cluster, costs._profiles = cluster, profiles
        return costs

    def measure(self, batch: SizePoint, counts: Iterable[int]) -> None:
        """Learns the real times of the calls that matter, with `batch` cut in each of `counts`."""
        samples = [self._microbatch(batch, count) for count in counts]
        for profile in self._profiles.values():
            self._timing.measure(profile, batch, samples)

    def chain(self, batch: SizePoint, count: int) -> Chain:
        """The costs of the largest micro-batch, with `batch` cut in `count`."""
        point, timing, memory = self._microbatch(batch, count), self._timing, self._memory
        (weights, slices), first = self._weights, self._profiles[self._cluster.devices[0]]
        chain = Chain(
            names=self.names,
            modules=self._modules,
            seconds={d: timing.seconds(profile, point) for d, profile in self._profiles.items()},
            saved_bytes=memory.saved.nbytes(point),
            deferred_bytes=memory.deferred.nbytes(point),
            scratch_bytes=memory.scratch(point),
            edges=memory.edges(point),
            weights=weights,
            slices=slices,
            batch=memory.whole_batch(batch),
            python_seconds=tuple(timing.python.sum(axis=0).tolist()),
            serial_seconds=timing.serial_seconds(first, batch) + self._bookkeeping(weights),
            exchanged_bytes=timing.exchanged_bytes(first.device, point) if self._split else None,
        )
        return chain if self._cluster.threaded else for_processes(chain, self.program, batch)

    def _microbatch(self, batch: SizePoint, count: int) -> SizePoint:
        batching = self.program.batching
        if batching.symbol is None or count == 1:
            return batch
        rows = batching.symbol.name
        return batching.sizes.vary(batch, {rows: -(-batch[rows] // count)})

    def _bookkeeping(self, weights: Iterable[ChainWeight]) -> float:
        ranks, trains = len(self._cluster), self.program.trace.context.grad
        trained = sum(weight.trainable for weight in weights) * trains
        seconds = _PER_RANK * ranks + _PER_WEIGHT * trained
        return seconds if self._cluster.threaded else seconds / ranks

    @cached_property
    def _unit_of(self) -> dict[Node, int]:
        return {node: index for index, unit in enumerate(self.units) for node in unit}

    @cached_property
    def _leaders(self) -> list[Node]:
        return [max(unit, key=_importance) for unit in self.units]

    @cached_property
    def _modules(self) -> tuple[str, ...]:
        return tuple(info(node).module for node in self._leaders)

    @cached_property
    def _timing(self) -> TimeModel:
        return TimeModel(self.program, self._unit_of, self._parallelism)

    @cached_property
    def _memory(self) -> MemoryModel:
        cluster = self._cluster  # A trace for hardware that is absent was made on a CPU.
        fuses = not cluster.present and all(device.asynchronous for device in cluster.devices)
        return MemoryModel(self.program, self._unit_of, fuses)

    @cached_property
    def _readers(self) -> dict[str, list[int]]:
        """The units that read each weight, or slice of one, in order."""
        readers = defaultdict(list)
        for node, unit in self._unit_of.items():
            names = [str(n.target) for n in node.all_input_nodes if n.op == "get_attr"]
            for name in names + (
                node.target.buffers if isinstance(node.target, OpaqueModule) else []
            ):
                readers[name].append(unit)
        return dict(readers)

    @cached_property
    def _weights(self) -> tuple[tuple[ChainWeight, ...], tuple[ChainWeight, ...]]:
        """The model's weights, and the slices that are read in place of some of them."""
        traced = self.program.trace.weights
        homes: dict[str, int] = {}
        for name, units in self._readers.items():
            homes.setdefault(traced.whole(name), units[0])
        readers = {name: [home, *self._readers.get(name, ())] for name, home in homes.items()}
        slices = (
            describe(name, traced[name], [homes[whole], *units], traced[whole].requires_grad)
            for name, units in self._readers.items()
            if (whole := traced.whole(name)) != name
        )
        held = (
            replace(w, nbytes=w.nbytes // self._parallelism.tensor) if w.name in self._split else w
            for w in list_weights(self._model, readers, self._modules)
        )
        return tuple(held), tuple(slices)


def _importance(node: Node) -> tuple[bool, bool]:
    """A unit is named after a call that reads a weight, or else one that is more than a view."""
    about = info(node)
    return any(n.op == "get_attr" for n in about.operands), bool(about.op and not about.base)


def _unique_names(nodes: Iterable[Node]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for node in nodes:
        name = f"{info(node).module}:{node.name.rstrip('0123456789').rstrip('_')}"
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}"
