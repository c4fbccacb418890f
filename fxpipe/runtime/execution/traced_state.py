"""What the instructions of a traced program's step work on, in one process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe._torch.devices import Readback, move
from fxpipe._torch.rng import StepSeed
from fxpipe.comm import MessageSpec
from fxpipe.comm.backend import spec_of
from fxpipe.comm.group import Group
from fxpipe.ir.graph import value
from fxpipe.ir.layouts import MicrobatchInput
from fxpipe.kernels.signature import StridedSpec
from fxpipe.runtime.execution.stage_state import StageState, StageWork
from fxpipe.runtime.execution.step_state import StepState, spec_of_message
from fxpipe.runtime.lowering.instructions import Executable, Route
from fxpipe.runtime.microbatches import Microbatches
from fxpipe.runtime.params.fetcher import ParameterFetcher
from fxpipe.runtime.params.transfers import Transfer, exchange
from fxpipe.runtime.replicas.averaging import GradientAverager
from fxpipe.runtime.replicas.cross_replica_stage import cross_replica_code
from fxpipe.runtime.replicas.data_parallel import Replicas
from fxpipe.runtime.replicas.replica_batch import ReplicaBatch
from fxpipe.runtime.staged_program import StagedProgram, spec_at


class _TrainedFeed(NamedTuple):
    """One micro-batch of a prologue's value that needs a gradient from a stage."""

    stage: int
    feed: MicrobatchInput
    microbatch: int


class StageResult(NamedTuple):
    """One micro-batch's value of a node that the tail or the caller reads."""

    stage: int
    node: Node
    microbatch: int


class StageCode(Protocol):
    """A stage's generated module, or a wrapper that exchanges rows with other replicas."""

    def bind(self, weights: Mapping[str, Tensor | None]) -> None: ...

    def __call__(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> tuple[Any, ...]: ...


class TracedStepState(StepState):
    """All micro-batches run the same generated code, on their rows of the prologue's values.

    `ranks` are those that run in this process. The last three are for data parallelism.
    """

    def __init__(
        self,
        staged: StagedProgram,
        executable: Executable,
        ranks: Sequence[int],
        batches: Microbatches,
        parameters: ParameterFetcher,
        *,
        replicas: Replicas | None,
        shard: ReplicaBatch | None,
        averager: GradientAverager | None,
    ) -> None:
        super().__init__(executable, parameters)
        self.staged = staged
        self.batches = batches
        self.replicas = replicas
        self.shard = shard
        self.averager = averager
        self.results = [  # in the order in which autograd sees them
            StageResult(stage.index, node, microbatch)
            for stage in staged.stages
            for microbatch in range(batches.count)
            for node in stage.joined
        ]
        self.bindings: list[tuple[StageCode, Mapping[str, Tensor]]] = []  # each stage's weights
        self._ranks = ranks
        self._trained_feeds: dict[_TrainedFeed, StridedSpec] = {}
        self._remote_results: dict[StageResult, Tensor] = {}
        self._remote_feed_grads: dict[_TrainedFeed, Tensor | None] = {}
        # Micro-batches with equally many rows share their entries.
        self._specs: dict[tuple[Node, int], StridedSpec | None] = {}
        self._message_specs: dict[tuple[int, int, int], MessageSpec] = {}

    def split_feeds(
        self, values: Mapping[Node, Tensor]
    ) -> dict[torch.device, dict[MicrobatchInput, Sequence[Tensor]]]:
        """The micro-batches of the prologue's values, on each device where a stage reads them."""
        feeds = self.staged.feeds
        readback = Readback()
        read_on_host = {feed.node for some in feeds.values() for feed in some if feed.on_host}
        on_host = {node: readback.start(values[node]) for node in read_on_host}
        readback.wait()

        def place(feed: MicrobatchInput, device: torch.device) -> Tensor:
            return on_host[feed.node] if feed.on_host else move(values[feed.node], device)

        return {
            device: self.batches.split({feed: place(feed, device) for feed in some})
            for device, some in feeds.items()
        }

    def create_stages(
        self,
        pieces: Mapping[torch.device, Mapping[MicrobatchInput, Sequence[Tensor]]],
        seed: StepSeed,
    ) -> list[Tensor]:
        """Fills `stages`, given `split_feeds`. Returns the pieces that need gradients.

        Every process returns those of all stages, since each back-propagates the prologue.
        """
        staged, batches = self.staged, self.batches
        total = self.shard.batches.total if self.shard else batches.total
        sizes = [staged.sizes(point, total) for point in batches.points]
        self.parameters.create_accumulators()
        trained_pieces = []
        for stage in staged.stages:
            feeds = {feed: pieces[stage.device][feed] for feed in stage.segment.feeds}
            trained = {feed: parts for feed, parts in feeds.items() if parts[0].requires_grad}
            for microbatch in range(batches.count):
                for feed, parts in trained.items():
                    key = _TrainedFeed(stage.index, feed, microbatch)
                    self._trained_feeds[key] = spec_of(parts[microbatch])
                    trained_pieces.append(parts[microbatch])
            if stage.rank not in self._ranks:
                continue
            feeds |= {feed: [part.detach() for part in parts] for feed, parts in trained.items()}
            context = self._context_for(stage.outline, seed)
            shard = self.shard
            wrapper = cross_replica_code(shard, stage.segment, stage.device) if shard else None
            code: StageCode = wrapper or stage.code
            self.bindings.append((code, self.parameters.for_stage(stage.outline, context)))
            work = [
                StageWork(
                    stage.ports,
                    partial(code, sizes=sizes[microbatch]),
                    {feed: parts[microbatch] for feed, parts in feeds.items()},
                )
                for microbatch in range(batches.count)
            ]
            self.stages[stage.index] = StageState(stage, work, context)
        self._separate_generators()
        return trained_pieces

    def release(self) -> None:
        super().release()
        self.bindings.clear()

    def message_spec(self, route: Route) -> MessageSpec:
        source, destination, microbatch = route
        key = source, destination, self.batches.rows[microbatch]
        if key not in self._message_specs:
            nodes = self.staged.links[source, destination]
            specs = tuple(self._spec(node, microbatch) for node in nodes)
            self._message_specs[key] = spec_of_message(route, specs)
        return self._message_specs[key]

    def broadcast_results(self, group: Group) -> None:
        transfers = []
        for result in self.results:
            stage, node, microbatch = result
            own = self.stages[stage].results[node, microbatch] if stage in self.stages else None
            source, spec = self.staged.stages[stage].rank, self._spec(node, microbatch)
            transfers.append(Transfer(result, source, range(group.size), spec, own))
        for result, tensor in exchange(group, "results", transfers).items():
            # Joining several micro-batches copies them out of the receive buffer anyway.
            self._remote_results[result] = tensor if self.batches.count > 1 else tensor.clone()

    def take_results(self) -> list[Tensor]:
        """The tensors of `results`, which this object then holds no longer."""
        return [
            self.stages[result.stage].results.pop((result.node, result.microbatch))
            if result.stage in self.stages
            else self._remote_results.pop(result)
            for result in self.results
        ]

    def broadcast_feed_grads(self, group: Group) -> None:
        transfers = []
        for key, spec in self._trained_feeds.items():
            stage, feed, microbatch = key
            state = self.stages.get(stage)
            own = state.feed_grads.get((feed, microbatch)) if state else None
            source = self.staged.stages[stage].rank
            transfers.append(Transfer(key, source, range(group.size), spec, own))
        for key, grad in exchange(group, "input gradients", transfers, optional=True).items():
            self._remote_feed_grads[key] = None if grad is None else grad.clone()

    def take_feed_grads(self) -> list[Tensor | None]:
        """The gradients of the pieces that `create_stages` returned."""
        return [
            self.stages[key.stage].feed_grads.pop((key.feed, key.microbatch), None)
            if key.stage in self.stages
            else self._remote_feed_grads.pop(key, None)
            for key in self._trained_feeds
        ]

    def _spec(self, node: Node, microbatch: int) -> StridedSpec | None:
        key = node, self.batches.rows[microbatch]
        if key not in self._specs:
            self._specs[key] = spec_at(value(node), self.batches.points[microbatch])
        return self._specs[key]
