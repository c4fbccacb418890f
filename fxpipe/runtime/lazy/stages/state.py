"""What the instructions of one lazy evaluation work on, in one process."""

from __future__ import annotations

from collections.abc import Container, Sequence

import torch
from torch import Tensor

from fxpipe._torch.devices import move
from fxpipe._torch.rng import StepSeed
from fxpipe.comm import MessageSpec
from fxpipe.comm.group import Group
from fxpipe.lazy.graph import Value
from fxpipe.lazy.regions import Region, join, take, whole
from fxpipe.runtime.execution.stage_state import StageState, StageWork
from fxpipe.runtime.execution.step_state import StepState, spec_of_message
from fxpipe.runtime.lazy.stages.staged import Feed, StagedDivision, spec_of_piece
from fxpipe.runtime.lowering.instructions import Executable, Route
from fxpipe.runtime.params.fetcher import ParameterFetcher
from fxpipe.runtime.params.transfers import Transfer, exchange


class LazyStepState(StepState):
    """Each micro-batch has its own code, feeds and messages.

    Of the `sources`, only those that this process holds are read. `on_host` are not moved.
    """

    def __init__(
        self,
        staged: StagedDivision,
        executable: Executable,
        parameters: ParameterFetcher,
        sources: Sequence[Value],
        on_host: Container[Value],
    ) -> None:
        super().__init__(executable, parameters)
        self.staged = staged
        self._sources = sources  # until the stages have been created
        self._on_host = on_host
        # A source, its tensor when the stages were given it, and the alias that they were given.
        self._aliases: list[tuple[Value, Tensor, Tensor]] = []
        self._fetched: dict[Feed, Tensor] = {}
        self._remote_feed_grads: dict[Feed, Tensor | None] = {}

    def message_spec(self, route: Route) -> MessageSpec | None:
        specs = self.staged.messages.get(route)
        return spec_of_message(route, specs) if specs else None

    def fetch_feeds(self, group: Group) -> None:
        transfers = []
        for feed in self.staged.feeds:
            holder, reader = self.staged.sources[feed.source].rank, self._rank_of(feed)
            if holder is not None and holder != reader:
                own = self._piece(feed) if holder == group.rank else None
                transfers.append(self._transfer(feed, holder, (reader,), own))
        self._fetched = exchange(group, "results", transfers, wait=False)

    def create_stages(self, ranks: Sequence[int], seed: StepSeed) -> None:
        """Fills `stages` with those of these ranks, once their weights and feeds have arrived."""
        staged = self.staged
        feeds = {feed[:3]: feed for feed in staged.feeds}
        constants: dict[tuple[int, torch.device], Tensor] = {}
        self.parameters.create_accumulators()
        for stage in staged.stages:
            index, device = stage.outline.index, stage.outline.device
            if stage.outline.rank not in ranks:
                continue
            context = self._context_for(stage.outline, seed)
            weights = self.parameters.for_stage(stage.outline, context)
            work = []
            for microbatch in range(self.executable.plan.microbatches):
                ports, routine, keys = staged.parts[index, microbatch]
                given = {}
                for source, key in keys.items():
                    if (name := staged.sources[source].weight) is not None:
                        given[key] = weights[name]
                    elif feed := feeds.get((index, microbatch, source)):
                        given[key] = move(self._piece(feed), device)
                    else:
                        if (source, device) not in constants:
                            constants[source, device] = self._constant(
                                self._sources[source], device
                            )
                        given[key] = constants[source, device]
                work.append(StageWork(ports, routine, given))
            self.stages[index] = StageState(stage, work, context)
        self._separate_generators()
        self._sources = ()

    def restore_constants(self) -> None:
        """Comes before a recomputation. If the model has gone on to overwrite a constant, the
        recorder has given its source a copy."""
        for source, original, alias in self._aliases:
            if source.tensor is not None and source.tensor is not original:
                alias.data = source.tensor

    def release(self) -> None:
        super().release()
        self._aliases.clear()

    def take_result(self, index: int) -> Tensor | None:
        """A joined value, if a stage of this process has made it."""
        staged = self.staged
        if (stage := self.stages.get(staged.makers[index])) is None:
            return None
        meta = staged.joined[index]
        pieces = [
            (p.region, stage.results.pop((p.key, p.microbatch))) for p in staged.pieces[index]
        ]
        if not pieces:
            return torch.zeros(meta.shape, dtype=meta.dtype, device=stage.context.device)
        return join(meta.shape, pieces)

    def give_gradient(self, index: int, grad: Tensor) -> None:
        """Gives each micro-batch its part of a joined value's gradient."""
        if (stage := self.stages.get(self.staged.makers[index])) is not None:
            grad = move(grad, stage.context.device)
            for microbatch, key, region in self.staged.pieces[index]:
                stage.grad_outputs[key, microbatch] = take(grad, whole(grad.shape), region)

    def broadcast_feed_grads(self, group: Group) -> None:
        transfers = []
        for feed in self.staged.feeds:
            meta, _, holder = self.staged.sources[feed.source]
            if meta.requires_grad:
                holders = range(group.size) if holder is None else (holder,)
                stage = self.stages.get(feed.stage)
                own = stage.feed_grads.get(self._key_of(feed)) if stage else None
                transfers.append(self._transfer(feed, self._rank_of(feed), holders, own))
        for feed, grad in exchange(group, "input gradients", transfers, optional=True).items():
            self._remote_feed_grads[feed] = None if grad is None else grad.clone()

    def take_feed_grads(self) -> dict[int, list[tuple[Region, Tensor]]]:
        """The pieces of each source's gradient, in the same order in every process."""
        found: dict[int, list[tuple[Region, Tensor]]] = {}
        for feed in self.staged.feeds:
            if feed.stage in self.stages:
                grad = self.stages[feed.stage].feed_grads.pop(self._key_of(feed), None)
            else:
                grad = self._remote_feed_grads.pop(feed, None)
            if grad is not None:
                found.setdefault(feed.source, []).append((feed.region, grad))
        return found

    def _piece(self, feed: Feed) -> Tensor:
        if feed in self._fetched:
            return self._fetched.pop(feed)
        tensor = self._sources[feed.source].tensor
        assert tensor is not None
        return take(tensor.detach(), whole(tensor.shape), feed.region)

    def _constant(self, source: Value, device: torch.device) -> Tensor:
        tensor = source.constant
        assert tensor is not None
        if source not in self._on_host and (moved := move(tensor, device)) is not tensor:
            return moved
        self._aliases.append((source, tensor, alias := tensor.detach()))
        return alias

    def _key_of(self, feed: Feed) -> tuple[int, int]:
        """A feed's key and micro-batch, by which its stage knows it."""
        return self.staged.parts[feed.stage, feed.microbatch].keys[feed.source], feed.microbatch

    def _rank_of(self, feed: Feed) -> int:
        return self.staged.stages[feed.stage].outline.rank

    def _transfer(
        self, feed: Feed, source: int, destinations: Sequence[int], tensor: Tensor | None
    ) -> Transfer:
        spec = spec_of_piece(feed.region, self.staged.sources[feed.source].meta.dtype)
        return Transfer(feed, source, destinations, spec, tensor)
