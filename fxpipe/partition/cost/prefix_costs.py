"""From a chain's units to the costs of stages, quickly enough to try hundreds of layouts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise, product

import numpy as np

from fxpipe.partition.cost.chain import Chain, ChainWeight
from fxpipe.partition.hardware.nccl_memory import communicator_bytes
from fxpipe.partition.hardware.resolve import Cluster
from fxpipe.partition.parallelism import Parallelism
from fxpipe.partition.schedule.simulate import MessageCost, StageCost

Crossing = tuple[int, int, int]  # a tensor, its stage, and another stage that reads it


class PrefixCosts:
    """A chain as running totals, so that any range of units is priced by one subtraction."""

    def __init__(
        self,
        chain: Chain,
        cluster: Cluster,
        backward: bool = True,
        optimizer_slots: int = 2,
        parallelism: Parallelism | None = None,
    ) -> None:
        self.chain, self.cluster, self.backward = chain, cluster, backward
        self.parallelism = parallelism = parallelism or Parallelism()
        self._replicas = [parallelism.data_ring(device) for device in cluster.devices]
        passes = np.array([1.0, backward, backward])
        by_device = {d: _running(chain.seconds[d] * passes) for d in set(cluster.devices)}
        totals = {device: seconds.sum(axis=1) for device, seconds in by_device.items()}
        self.passes = np.stack([by_device[d] for d in cluster.devices])  # [rank, cut, pass]
        self.seconds = [totals[device] for device in cluster.devices]  # [rank][cut]
        self.saved = _running(chain.saved_bytes) * backward
        self.deferred = _running(chain.deferred_bytes) * backward

        owned = (*chain.weights, *chain.batch)
        self._lasting = (*owned, *chain.slices)
        homes = [min(weight.readers) for weight in owned]
        held = [resident_bytes(w, parallelism, optimizer_slots, backward) for w in owned]
        self.resident = self._by_unit(homes, held)
        self.replicated = chain.replicated_bytes + chain.result_gradient_bytes * backward
        reduced = [w.nbytes * (w.trainable and backward) for w in owned]
        gathered = [w.nbytes * (parallelism.fsdp and not w.is_buffer) for w in owned]
        # An all-reduce moves the gradients twice. FSDP2 moves them once, and the weights once.
        self.reduced = self._by_unit(homes, reduced) * (1 if parallelism.fsdp else 2)
        self.gathered = self._by_unit(homes, gathered)
        self.parameters = self._by_unit(homes, [not w.is_buffer for w in owned])
        self._edges = _Reads([(e.producer, e.readers) for e in chain.edges])
        self._weights = _Reads([(min(w.readers), w.readers) for w in self._lasting])

        sizes = [edge.nbytes for edge in chain.edges]
        born = self._by_unit([edge.producer for edge in chain.edges], sizes)
        dead = self._by_unit([max(e.readers, default=e.producer) for e in chain.edges], sizes)
        self.crossing = born - dead  # [cut] the bytes made before it and read after it

    def __len__(self) -> int:
        return len(self.chain)

    def stages(self, cuts: Sequence[int], ranks: Sequence[int]) -> list[StageCost]:
        bounds = [0, *cuts, len(self)]
        stage_of = np.repeat(np.arange(len(ranks)), np.diff(bounds))
        crossings = list(self._edges.across(stage_of))
        outputs, gradients, sent = self._messages(crossings, ranks)
        received, at_cuts = self._held_at_cuts(crossings, stage_of, ranks)
        loans = list(self._weights.across(stage_of))
        copied, fetch, give_back = self._copies(loans, ranks)
        overheads = self._rank_overheads(crossings, loans, stage_of, ranks)
        gathering, overlapped, last = self._with_replicas(bounds, ranks)
        stages = []
        for s, (rank, (start, end)) in enumerate(zip(ranks, pairwise(bounds), strict=True)):
            forward, inputs, weights = (self.passes[rank][end] - self.passes[rank][start]).tolist()
            scratch = self.chain.scratch_bytes[start:end]
            if not self.backward:  # Nothing is saved, so the values in transit are what counts.
                scratch = scratch + self.crossing[start:end]
            resident = int(self.resident[end] - self.resident[start]) + copied[s]
            stage = StageCost(
                rank,
                forward,
                inputs,
                weights,
                overhead=self.cluster.devices[rank].action_overhead,
                input_bytes=received[s],
                saved_bytes=max(int(self.saved[end] - self.saved[start]) + at_cuts[s], 0),
                deferred_bytes=int(self.deferred[end] - self.deferred[start]),
                scratch_bytes=int(scratch.max(initial=0)),
                sent_bytes=sent[s],
                resident_bytes=resident + overheads.pop(rank, 0),  # with the rank's first stage
                outputs=outputs[s],
                gradients=gradients[s],
                fetch=fetch[s] + gathering[rank] + self.chain.serial_seconds,
                give_back=give_back[s] + last[s],
                reduce=overlapped[s],
            )
            stages.append(stage)
        return stages

    def _rank_overheads(
        self,
        crossings: Sequence[Crossing],
        loans: Sequence[Crossing],
        stage_of: np.ndarray,
        ranks: Sequence[int],
    ) -> dict[int, int]:
        """The bytes that each rank holds for no stage in particular: the whole batch's tensors,
        and a communicator for each direction in which it exchanges anything with another."""
        flows = [(a, b, self.chain.edges[i].differentiable) for i, a, b in crossings]
        flows += [(a, b, self._lasting[i].trainable) for i, a, b in loans]
        pairs = {(ranks[a], ranks[b]) for a, b, _ in flows}
        pairs |= {(ranks[b], ranks[a]) for a, b, trained in flows if trained and self.backward}
        broadcasting = {ranks[stage_of[unit]] for unit in self.chain.broadcasters}
        pairs.update(product(broadcasting, range(len(self.cluster))))
        communicators = communicator_bytes(self.cluster, self.parallelism, pairs)
        return {rank: self.replicated + nbytes for rank, nbytes in enumerate(communicators)}

    def _with_replicas(
        self, bounds: Sequence[int], ranks: Sequence[int]
    ) -> tuple[list[float], list[float], list[float]]:
        """Seconds: each rank's to gather its weights, and each stage's to reduce its gradients
        while others work, or after them. FSDP2 takes all of a rank's weights at once."""
        gathering, nothing = [0.0] * len(self.cluster), [0.0] * len(ranks)
        if self.parallelism.data == 1:
            return gathering, nothing, nothing
        reducing = []
        gathered, reduced = (np.diff(t[bounds]).tolist() for t in (self.gathered, self.reduced))
        for rank, weights, gradients in zip(ranks, gathered, reduced, strict=True):
            gathering[rank] += self._replicas[rank].seconds(weights)
            reducing.append(self._replicas[rank].seconds(gradients))
        return gathering, *((nothing, reducing) if self.parallelism.fsdp else (reducing, nothing))

    def to_replicas(self, start: int, end: int) -> int:
        """The bytes that a device sends to other replicas in a step, for these units."""
        moved = sum(totals[end] - totals[start] for totals in (self.reduced, self.gathered))
        return int(self._replicas[0].sent(moved))

    def to_tensor_peers(self, start: int, end: int, recompute: bool) -> int:
        """The same to its tensor peers, for a micro-batch."""
        if (exchanged := self.chain.exchanged_bytes) is None:
            return 0
        return int(exchanged[start:end].sum(axis=0) @ (1 + recompute, self.backward))

    def _messages(
        self, crossings: Sequence[Crossing], ranks: Sequence[int]
    ) -> tuple[list[list[MessageCost]], list[list[MessageCost]], list[int]]:
        """For each stage: its forward and backward messages, and the bytes that it sends."""
        packed: dict[tuple[int, int], int] = {}
        sent = [0] * len(ranks)
        for index, source, reader in crossings:
            edge = self.chain.edges[index]
            back = [(reader, source)] if edge.differentiable and self.backward else []
            for pair in [(source, reader), *back]:
                packed[pair] = packed.get(pair, 0) + edge.nbytes
        outputs: list[list[MessageCost]] = [[] for _ in ranks]
        gradients: list[list[MessageCost]] = [[] for _ in ranks]
        for (source, reader), nbytes in sorted(packed.items()):
            if ranks[source] != ranks[reader]:
                link = self.cluster.link(ranks[source], ranks[reader])
                message = MessageCost(reader, nbytes / link.bandwidth, link.latency)
                (outputs if source < reader else gradients)[source].append(message)
                sent[source] += nbytes
        return outputs, gradients, sent

    def _held_at_cuts(
        self, crossings: Sequence[Crossing], stage_of: np.ndarray, ranks: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        """For each stage: the bytes of its inputs, and a correction to its units' saved bytes.

        A stage keeps its inputs and outputs until its backward pass, whether or not a unit saves
        them. Stages that share memory keep one copy between them.
        """
        received, correction, counted = [0] * len(ranks), [0] * len(ranks), set()
        for index, source, reader in crossings:
            edge = self.chain.edges[index]
            received[reader] += edge.nbytes
            if self.cluster.shares_memory(ranks[source], ranks[reader]):
                correction[reader] -= edge.nbytes
            if index not in counted:
                counted.add(index)
                correction[source] += edge.nbytes
                if edge.saved_by is not None:
                    correction[stage_of[edge.saved_by]] -= edge.nbytes
        return received, correction if self.backward else [0] * len(ranks)

    def _copies(
        self, loans: Sequence[Crossing], ranks: Sequence[int]
    ) -> tuple[list[int], list[float], list[float]]:
        """For each stage, what reading other stages' weights costs: bytes, and seconds each way."""
        nbytes, fetch, give_back = [0] * len(ranks), [0.0] * len(ranks), [0.0] * len(ranks)
        sending = [0.0] * len(self.cluster)  # A rank's copies queue on its link.
        first_slice = len(self._lasting) - len(self.chain.slices)
        for index, owner, reader in loans:
            weight, home, rank = self._lasting[index], ranks[owner], ranks[reader]
            in_reach = self.cluster.shares_memory(home, rank)
            nbytes[reader] += 0 if in_reach else weight.nbytes
            # Each stage sums a gradient of its own, except that slices in reach share the whole's.
            if weight.trainable and self.backward and not (in_reach and index >= first_slice):
                transfer = self.cluster.link(home, rank).seconds(weight.nbytes)
                addition = 3 * weight.nbytes / self.cluster.devices[home].bandwidth
                nbytes[reader] += weight.nbytes
                sending[home] += transfer
                fetch[reader] = max(fetch[reader], sending[home] * (not in_reach))
                give_back[owner] += transfer + addition
        return nbytes, fetch, give_back

    def _by_unit(self, units: Sequence[int], amounts: Sequence[float]) -> np.ndarray:
        return _running(np.bincount(np.array(units, int), amounts, minlength=len(self)))


def resident_bytes(
    weight: ChainWeight, parallelism: Parallelism, slots: int, backward: bool
) -> float:
    """A weight with its gradient and optimizer state, on one device."""
    trained = weight.trainable and backward
    lasting = weight.nbytes * (1 + (1 + slots) * trained)
    if not parallelism.fsdp or weight.is_buffer:
        return lasting
    # Every micro-batch needs the whole weight, and adds to a whole gradient.
    return lasting / parallelism.data + weight.nbytes * (1 + trained)


class _Reads:
    """Which units read each of some tensors, and where each tensor comes from."""

    def __init__(self, tensors: Sequence[tuple[int, Sequence[int]]]) -> None:
        rows = [(i, unit, r) for i, (unit, readers) in enumerate(tensors) for r in readers]
        self.tensor, self.source, self.reader = np.array(rows, int).reshape(-1, 3).T

    def across(self, stage_of: np.ndarray) -> Iterator[Crossing]:
        """Each once, and in order."""
        source, reader = stage_of[self.source], stage_of[self.reader]
        apart = np.flatnonzero(source != reader)
        columns = (column[apart].tolist() for column in (self.tensor, source, reader))
        return iter(sorted(set(zip(*columns, strict=True))))


def _running(amounts: np.ndarray) -> np.ndarray:
    """Totals of the units before each cut, from 0 to the end."""
    totals = np.zeros((len(amounts) + 1, *np.shape(amounts)[1:]))
    np.cumsum(amounts, axis=0, out=totals[1:])
    return totals
