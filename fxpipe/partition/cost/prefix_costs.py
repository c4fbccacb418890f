"""From a chain's units to the costs of stages, quickly enough to try hundreds of layouts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise, product

import numpy as np

from fxpipe.partition.cost.chain import Chain, ChainWeight
from fxpipe.partition.hardware.devices import Cluster
from fxpipe.partition.hardware.nccl_memory import communicator_bytes
from fxpipe.partition.parallelism import Parallelism
from fxpipe.partition.schedule.simulate import MessageCost, StageCost

Crossing = tuple[int, int, int]  # a tensor, its stage, and another stage that reads it


class PrefixCosts:
    """A chain's costs as prefix sums, so that any range of units costs one subtraction.

    The arrays are indexed by cut: entry `i` is the total of the units before unit `i`.
    """

    def __init__(
        self,
        chain: Chain,
        cluster: Cluster,
        backward: bool = True,
        optimizer_slots: int = 2,
        parallelism: Parallelism | None = None,
    ) -> None:
        self.chain = chain
        self.cluster = cluster
        self.backward = backward
        self.parallelism = parallelism = parallelism or Parallelism()
        self._replicas = [parallelism.data_ring(device) for device in cluster.devices]
        passes = np.array([1.0, 1.0, 1.0] if backward else [1.0, 0.0, 0.0])
        by_device = {d: _prefix_sums(chain.seconds[d] * passes) for d in set(cluster.devices)}
        totals = {device: seconds.sum(axis=1) for device, seconds in by_device.items()}
        self.passes = np.stack([by_device[d] for d in cluster.devices])  # [rank, cut, pass]
        self.seconds = [totals[device] for device in cluster.devices]  # [rank][cut]
        self.saved = _prefix_sums(chain.saved_bytes if backward else np.zeros(len(chain)))
        self.deferred = _prefix_sums(chain.deferred_bytes if backward else np.zeros(len(chain)))

        owned = (*chain.weights, *chain.batch)
        self._resident_tensors = (*owned, *chain.slices)
        owners = [min(weight.readers) for weight in owned]
        held = [_resident_bytes(w, parallelism, optimizer_slots, backward) for w in owned]
        self.resident = self._prefix_sums_by_unit(owners, held)
        self.replicated = chain.replicated_bytes + (chain.result_gradient_bytes if backward else 0)
        reduced = [w.nbytes if w.trainable and backward else 0 for w in owned]
        gathered = [w.nbytes if parallelism.fsdp and not w.is_buffer else 0 for w in owned]
        # An all-reduce moves the gradients twice. FSDP2 moves them once, and the weights once.
        self.reduced = self._prefix_sums_by_unit(owners, reduced) * (1 if parallelism.fsdp else 2)
        self.gathered = self._prefix_sums_by_unit(owners, gathered)
        self.parameters = self._prefix_sums_by_unit(owners, [not w.is_buffer for w in owned])
        self._edges = _Reads([(e.producer, e.readers) for e in chain.edges])
        self._weights = _Reads([(min(w.readers), w.readers) for w in self._resident_tensors])

        sizes = [edge.nbytes for edge in chain.edges]
        produced = self._prefix_sums_by_unit([edge.producer for edge in chain.edges], sizes)
        consumed = self._prefix_sums_by_unit(
            [max(e.readers, default=e.producer) for e in chain.edges], sizes
        )
        self.crossing = produced - consumed  # [cut] the bytes made before it and read after it

    def __len__(self) -> int:
        return len(self.chain)

    def stages(self, cuts: Sequence[int], ranks: Sequence[int]) -> list[StageCost]:
        """The simulator's input for stages that are divided at `cuts` and placed on `ranks`."""
        bounds = [0, *cuts, len(self)]
        stage_of = np.repeat(np.arange(len(ranks)), np.diff(bounds))
        crossings = list(self._edges.across(stage_of))
        outputs, gradients, sent = self._messages(crossings, ranks)
        received, at_cuts = self._held_at_cuts(crossings, stage_of, ranks)
        weight_reads = list(self._weights.across(stage_of))
        copied, fetch, give_back = self._weight_copies(weight_reads, ranks)
        overheads = self._rank_overheads(crossings, weight_reads, stage_of, ranks)
        gathering, overlapped, last = self._data_parallel_seconds(bounds, ranks)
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
        weight_reads: Sequence[Crossing],
        stage_of: np.ndarray,
        ranks: Sequence[int],
    ) -> dict[int, int]:
        """The bytes that each rank holds for no stage in particular.

        These are the whole batch's tensors, and a communicator for each direction in which the
        rank exchanges anything with another.
        """
        flows = [(a, b, self.chain.edges[i].differentiable) for i, a, b in crossings]
        flows += [(a, b, self._resident_tensors[i].trainable) for i, a, b in weight_reads]
        pairs = {(ranks[a], ranks[b]) for a, b, _ in flows}
        pairs |= {(ranks[b], ranks[a]) for a, b, trained in flows if trained and self.backward}
        broadcasting = {ranks[stage_of[unit]] for unit in self.chain.broadcasters}
        pairs.update(product(broadcasting, range(len(self.cluster))))
        communicators = communicator_bytes(self.cluster, self.parallelism, pairs)
        return {rank: self.replicated + nbytes for rank, nbytes in enumerate(communicators)}

    def _data_parallel_seconds(
        self, bounds: Sequence[int], ranks: Sequence[int]
    ) -> tuple[list[float], list[float], list[float]]:
        """Each rank's all-gather, each stage's overlapped reduction, and each one's final one.

        FSDP2 takes all of a rank's weights at once, so its reduction overlaps nothing.
        """
        gathering = [0.0] * len(self.cluster)
        nothing = [0.0] * len(ranks)
        if self.parallelism.data == 1:
            return gathering, nothing, nothing
        reducing = []
        gathered, reduced = (np.diff(t[bounds]).tolist() for t in (self.gathered, self.reduced))
        for rank, weights, gradients in zip(ranks, gathered, reduced, strict=True):
            gathering[rank] += self._replicas[rank].seconds(weights)
            reducing.append(self._replicas[rank].seconds(gradients))
        if self.parallelism.fsdp:
            return gathering, nothing, reducing
        return gathering, reducing, nothing

    def bytes_to_replicas(self, start: int, end: int) -> int:
        """The bytes that a device sends to other replicas in a step, for these units."""
        moved = sum(totals[end] - totals[start] for totals in (self.reduced, self.gathered))
        return int(self._replicas[0].sent(moved))

    def bytes_to_tensor_peers(self, start: int, end: int, recompute: bool) -> int:
        """The bytes that a device sends to its tensor peers for a micro-batch, for these units."""
        if (exchanged := self.chain.exchanged_bytes) is None:
            return 0
        passes = (2 if recompute else 1, 1 if self.backward else 0)
        return int(exchanged[start:end].sum(axis=0) @ passes)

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
        received = [0] * len(ranks)
        correction = [0] * len(ranks)
        counted = set()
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

    def _weight_copies(
        self, weight_reads: Sequence[Crossing], ranks: Sequence[int]
    ) -> tuple[list[int], list[float], list[float]]:
        """For each stage, what reading other stages' weights costs: bytes, and seconds each way."""
        nbytes = [0] * len(ranks)
        fetch = [0.0] * len(ranks)
        give_back = [0.0] * len(ranks)
        sending = [0.0] * len(self.cluster)  # A rank's copies queue on its link.
        first_slice = len(self._resident_tensors) - len(self.chain.slices)
        for index, owner, reader in weight_reads:
            weight = self._resident_tensors[index]
            owner_rank, rank = ranks[owner], ranks[reader]
            shares_memory = self.cluster.shares_memory(owner_rank, rank)
            nbytes[reader] += 0 if shares_memory else weight.nbytes
            # Each stage sums a gradient of its own, but a slice in shared memory uses the whole's.
            if weight.trainable and self.backward and not (shares_memory and index >= first_slice):
                transfer = self.cluster.link(owner_rank, rank).seconds(weight.nbytes)
                addition = 3 * weight.nbytes / self.cluster.devices[owner_rank].bandwidth
                nbytes[reader] += weight.nbytes
                sending[owner_rank] += transfer
                if not shares_memory:
                    fetch[reader] = max(fetch[reader], sending[owner_rank])
                give_back[owner] += transfer + addition
        return nbytes, fetch, give_back

    def _prefix_sums_by_unit(self, units: Sequence[int], amounts: Sequence[float]) -> np.ndarray:
        return _prefix_sums(np.bincount(np.array(units, int), amounts, minlength=len(self)))


def _resident_bytes(
    weight: ChainWeight, parallelism: Parallelism, slots: int, backward: bool
) -> float:
    """A weight with its gradient and optimizer state, on one device."""
    trained = weight.trainable and backward
    with_state = weight.nbytes * (2 + slots if trained else 1)
    if not parallelism.fsdp or weight.is_buffer:
        return with_state
    # Every micro-batch needs the whole weight, and adds to a whole gradient.
    return with_state / parallelism.data + weight.nbytes * (2 if trained else 1)


class _Reads:
    """Which units read each of some tensors, and where each tensor comes from."""

    def __init__(self, tensors: Sequence[tuple[int, Sequence[int]]]) -> None:
        rows = [(i, unit, r) for i, (unit, readers) in enumerate(tensors) for r in readers]
        self.tensor, self.source, self.reader = np.array(rows, int).reshape(-1, 3).T

    def across(self, stage_of: np.ndarray) -> Iterator[Crossing]:
        """The reads from another stage, given each unit's stage: each once, and in order."""
        source, reader = stage_of[self.source], stage_of[self.reader]
        apart = np.flatnonzero(source != reader)
        columns = (column[apart].tolist() for column in (self.tensor, source, reader))
        return iter(sorted(set(zip(*columns, strict=True))))


def _prefix_sums(amounts: np.ndarray) -> np.ndarray:
    """Totals of the units before each cut, from 0 to the end."""
    totals = np.zeros((len(amounts) + 1, *np.shape(amounts)[1:]))
    np.cumsum(amounts, axis=0, out=totals[1:])
    return totals
