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
from fxpipe.partition.cost.chain_weights import chain_weight, list_weights
from fxpipe.partition.cost.memory import MemoryModel
from fxpipe.partition.cost.profile import DeviceProfile
from fxpipe.partition.cost.replicated import for_processes
from fxpipe.partition.cost.timing import TimeModel
from fxpipe.partition.hardware.devices import Cluster, Device
from fxpipe.partition.parallelism import Parallelism

# Python's seconds in every step, to hand a rank its work and to collect a weight's gradient.
_PER_RANK = 300e-6
_PER_WEIGHT = 30e-6


class ProgramCosts:
    """The cost model of one program: gives its `Chain` for any batch and micro-batch count.

    `sharded` names the weights of which a tensor rank holds only its part. Each analysis runs when
    it is first needed, since some programs are never planned.
    """

    def __init__(
        self,
        program: Program,
        model: nn.Module,
        cluster: Cluster,
        profiles: Mapping[Device, DeviceProfile],
        parallelism: Parallelism,
        sharded: Container[str],
    ) -> None:
        self.program = program
        self.units = program.units
        self._model = model
        self._cluster = cluster
        self._profiles = profiles
        self._parallelism = parallelism
        self._sharded = sharded

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The units' names, such as `h.3.mlp.c_fc:addmm`, which other traces mostly share."""
        return tuple(_unique_names(self._naming_nodes))

    def on(self, cluster: Cluster, profiles: Mapping[Device, DeviceProfile]) -> ProgramCosts:
        """The cost model on other ranks. The analyses run now, so that both can share them."""
        _ = self.names, self._modules, self._timing, self._memory, self._weights
        costs = copy.copy(self)
        costs._cluster = cluster
        costs._profiles = profiles
        return costs

    def measure(self, batch: SizePoint, counts: Iterable[int]) -> None:
        """Learns the real times of the calls that matter, with `batch` cut in each of `counts`."""
        samples = [self._microbatch(batch, count) for count in counts]
        for profile in self._profiles.values():
            self._timing.measure(profile, batch, samples)

    def chain(self, batch: SizePoint, count: int) -> Chain:
        """The costs of the largest micro-batch, with `batch` cut in `count`."""
        point = self._microbatch(batch, count)
        timing, memory = self._timing, self._memory
        weights, slices = self._weights
        first = self._profiles[self._cluster.devices[0]]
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
            serial_seconds=timing.serial_seconds(first, batch)
            + bookkeeping_seconds(self._cluster, weights, self.program.trace.context.grad),
            exchanged_bytes=timing.exchanged_bytes(first.device, point) if self._sharded else None,
        )
        return chain if self._cluster.threaded else for_processes(chain, self.program, batch)

    def _microbatch(self, batch: SizePoint, count: int) -> SizePoint:
        """The sizes of the largest of `count` micro-batches."""
        batching = self.program.batching
        if batching.symbol is None or count == 1:
            return batch
        rows = batching.symbol.name
        return batching.sizes.vary(batch, {rows: -(-batch[rows] // count)})

    @cached_property
    def _unit_of(self) -> dict[Node, int]:
        return {node: index for index, unit in enumerate(self.units) for node in unit}

    @cached_property
    def _naming_nodes(self) -> list[Node]:
        return [max(unit, key=_naming_priority) for unit in self.units]

    @cached_property
    def _modules(self) -> tuple[str, ...]:
        return tuple(info(node).module for node in self._naming_nodes)

    @cached_property
    def _timing(self) -> TimeModel:
        return TimeModel(self.program, self._unit_of, self._parallelism)

    @cached_property
    def _memory(self) -> MemoryModel:
        # A trace for hardware that is absent was made on a CPU, whose attention may not be fused.
        return MemoryModel(self.program, self._unit_of, self._cluster.has_absent_accelerators)

    @cached_property
    def _readers(self) -> dict[str, list[int]]:
        """The units that read each weight, or slice of one, in order."""
        readers = defaultdict(list)
        for node, unit in self._unit_of.items():
            names = [str(n.target) for n in node.all_input_nodes if n.op == "get_attr"]
            if isinstance(node.target, OpaqueModule):
                names += node.target.buffers
            for name in names:
                readers[name].append(unit)
        return dict(readers)

    @cached_property
    def _weights(self) -> tuple[tuple[ChainWeight, ...], tuple[ChainWeight, ...]]:
        """The model's weights, and the slices that are read in place of some of them."""
        traced = self.program.trace.weights
        owners: dict[str, int] = {}
        for name, units in self._readers.items():
            owners.setdefault(traced.whole(name), units[0])
        readers = {name: [owner, *self._readers.get(name, ())] for name, owner in owners.items()}
        slices = (
            chain_weight(name, traced[name], [owners[whole], *units], traced[whole].requires_grad)
            for name, units in self._readers.items()
            if (whole := traced.whole(name)) != name
        )
        held = (
            replace(w, nbytes=w.nbytes // self._parallelism.tensor)
            if w.name in self._sharded
            else w
            for w in list_weights(self._model, readers, self._modules)
        )
        return tuple(held), tuple(slices)


def bookkeeping_seconds(cluster: Cluster, weights: Iterable[ChainWeight], trains: bool) -> float:
    """Python's seconds in every step, whatever the graph."""
    trained = sum(weight.trainable for weight in weights) if trains else 0
    seconds = _PER_RANK * len(cluster) + _PER_WEIGHT * trained
    return seconds if cluster.threaded else seconds / len(cluster)


def _naming_priority(node: Node) -> tuple[bool, bool]:
    """A unit is named after a call that reads a weight, or else one that is more than a view."""
    about = info(node)
    return any(n.op == "get_attr" for n in about.operands), bool(about.op and not about.base)


def _unique_names(nodes: Iterable[Node]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    for node in nodes:
        name = f"{info(node).module}:{node.name.rstrip('0123456789').rstrip('_')}"
        seen[name] += 1
        yield name if seen[name] == 1 else f"{name}#{seen[name]}"
