"""All stages of one step, which autograd sees as one function of the micro-batches and weights.

What differs between calls is only when the schedule's actions run:

                                       in the function's forward     in its backward
    pipe(x), or a loss that mixes rows   the forward actions           the backward actions
    a linear loss                        all of them                   none
    a loss that mixes rows, under 1F1B   forward, without gradients    all of them
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe import ops
from fxpipe._torch import compat
from fxpipe._torch.devices import Readback, move
from fxpipe._torch.rng import StepSeed
from fxpipe.comm import MessageSpec
from fxpipe.comm.backend import StridedSpec, spec_of
from fxpipe.comm.group import Group
from fxpipe.ir.graph import value
from fxpipe.ir.layouts import MicrobatchInput
from fxpipe.partition.plan import Plan
from fxpipe.partition.schedule.actions import (
    ActionKind,
    Schedule,
    forwards_first,
    recomputing_stages,
)
from fxpipe.runtime.execution.executor import Pass, StageState, execute
from fxpipe.runtime.lowering.message_order import Post, Route, itinerary
from fxpipe.runtime.microbatches import Microbatches
from fxpipe.runtime.params.fetcher import ParameterFetcher
from fxpipe.runtime.params.transfers import Transfer
from fxpipe.runtime.replicas.averaging import GradientAverager
from fxpipe.runtime.runners.threads import ThreadRunner
from fxpipe.runtime.side_effects.user_code import UserCodeContext
from fxpipe.runtime.staged_program import ProgramStage, StagedProgram, spec_at


class PipelinedBody:
    def __init__(
        self,
        compiled: StagedProgram,
        plan: Plan,
        batches: Microbatches,
        seed: StepSeed,
        runner: ThreadRunner,
        supply: ParameterFetcher,
        alone: bool,
    ) -> None:
        self.compiled, self.plan, self.batches = compiled, plan, batches
        self.in_place = False  # add to `.grad` as the step goes, and not once it is whole
        self._alone = alone  # the backward pass will cover nothing but this call
        self._seed, self._crew, self._supply = seed, runner, supply
        self._phases = _phases(plan.actions)
        self._everyone = range(len(plan.actions))
        self._runs: dict[int, StageState] = {}  # of this process's stages
        self._results: list[tuple[ProgramStage, Node, int]] = []  # the function's outputs
        self._feeds: list[
            tuple[ProgramStage, MicrobatchInput, int, StridedSpec]
        ] = []  # its inputs, before the weights
        self._manifests: dict[tuple[int, int, int], MessageSpec] = {}
        self._specs: dict[tuple[Node, int], StridedSpec | None] = {}
        self._early = self._released = False
        self.user_code = UserCodeContext(compiled, plan, runner)
        self._averaging = (
            GradientAverager(runner.replicas, runner.placement, supply, alone)
            if runner.replicas
            else None
        )

    @property
    def touched_gradients(self) -> bool:
        """Whether the user's `.grad` may hold a part of this step."""
        began = any(run.began_backward for run in self._runs.values())
        return began and any(gradient.in_place for gradient in self._supply.gradients.values())

    def run(
        self, values: Mapping[Node, Tensor], seeds: Mapping[Node, Tensor] | None, total: int
    ) -> dict[Node, Tensor]:
        """The body's joined results. `seeds` are their gradients, if those are known already, and
        `total` is the number of rows in all replicas."""
        sources = self._set_up(values, total)
        self._early = seeds is not None
        for run in self._runs.values() if seeds else ():
            for node in run.wiring.joined:
                if seeds and node in seeds:
                    shares = self.batches.weights(self.compiled.program.layout(node))
                    each = {s: (seeds[node] * s).to(run.turn.device) for s in set(shares)}
                    run.seeds.update({(node, i): each[share] for i, share in enumerate(shares)})

        sources += [gradient.weight for gradient in self._supply.gradients.values()]
        # A process with nothing to train still takes part in the backward pass.
        results = (
            _Function.apply(self, *sources, _ANCHOR) if self._phases.trains else self.forward()
        )
        pieces: dict[Node, list[Tensor]] = {}
        for (_, node, _), result in zip(self._results, results, strict=True):
            pieces.setdefault(node, []).append(result.to(self.compiled.devices[-1]))
        return self.batches.join(pieces)

    def forward(self) -> list[Tensor]:
        phases = self._phases
        if self._early:
            self._execute_with_gradients(self.plan.actions)
        else:
            self._execute(phases.forward, Pass(self._runs, phases.trains and phases.apart))
        self._supply.keep_from_stages({index: run.weights for index, run in self._runs.items()})
        ours = {key: run.results.pop(key) for run in self._runs.values() for key in [*run.results]}
        parcels = (
            Transfer(
                (node, i), stage.rank, self._everyone, self._spec(node, i), ours.get((node, i))
            )
            for stage, node, i in self._results
        )
        for key, result in self._crew.exchange("results", parcels).items():
            ours[key] = result if self.batches.count > 1 else result.clone()  # out of its buffer
        return [ours[node, index] for _, node, index in self._results]

    def backward(self, grads: Sequence[Tensor | None]) -> list[Tensor | None]:
        if self._released:
            raise RuntimeError(
                "This pipeline call has been back-propagated already. To do so twice, pass "
                "retain_graph=True the first time."
            )
        retain, phases, supply = compat.keeps_graph(), self._phases, self._supply
        with self.user_code.returning(), self._crew.returning(grads):
            if not self._early:
                if supply.sharding:
                    supply.sharding.reopen()
                for (stage, node, index), grad in zip(self._results, grads, strict=True):
                    if grad is not None and stage.index in self._runs:
                        self._runs[stage.index].seeds[node, index] = grad
                rest = phases.backward if phases.apart else self.plan.actions
                self._execute_with_gradients(rest, retain)
            supply.return_gradients()
            found = self._feed_gradients()
            self._crew.commit_gradients(supply, self._averaging, self._alone)
        found += [gradient.finish() for gradient in supply.gradients.values()]
        if not retain:
            self._release()
        return found

    def _feed_gradients(self) -> list[Tensor | None]:
        ours: dict[Any, Tensor | None] = {
            (stage, *key): run.feed_grads.pop(key)
            for stage, run in self._runs.items()
            for key in [*run.feed_grads]
        }
        parcels = [
            Transfer(key := (stage.index, feed, i), stage.rank, self._everyone, spec, ours.get(key))
            for stage, feed, i, spec in self._feeds
        ]
        for key, grad in self._crew.exchange("input gradients", parcels, optional=True).items():
            ours[key] = grad if grad is None else grad.clone()
        return [ours.get(parcel.key) for parcel in parcels]

    def constant(self, results: Sequence[Tensor]) -> list[Tensor]:
        pairs = zip(self._results, results, strict=True)
        return [result for (_, node, _), result in pairs if not value(node).requires_grad]

    def _set_up(self, values: Mapping[Node, Tensor], total: int) -> list[Tensor]:
        """Returns the pieces of the prologue's values that need gradients."""
        compiled, batches, phases, supply = self.compiled, self.batches, self._phases, self._supply
        sizes = [compiled.sizes(point, total) for point in batches.points]
        readback = Readback()
        read = {feed.node for feeds in compiled.feeds.values() for feed in feeds if feed.on_host}
        on_host = {node: readback.start(values[node]) for node in read}
        readback.wait()

        def place(feed: MicrobatchInput, device: torch.device) -> Tensor:
            return on_host[feed.node] if feed.on_host else move(values[feed.node], device)

        pieces = {
            device: batches.split({feed: place(feed, device) for feed in feeds})
            for device, feeds in compiled.feeds.items()
        }
        supply.borrow_for_stages(phases.trains)
        sources = []
        for stage, device in zip(compiled.stages, compiled.devices, strict=True):
            feeds = {feed: pieces[device][feed] for feed in stage.segment.feeds}
            trained = {feed: parts for feed, parts in feeds.items() if parts[0].requires_grad}
            for index in range(batches.count):
                self._results += [(stage, node, index) for node in stage.joined]
                for feed, parts in trained.items():
                    self._feeds.append((stage, feed, index, spec_of(parts[index])))
                    sources.append(parts[index])
            if stage.rank in self._crew.ranks:
                feeds |= {feed: [p.detach() for p in parts] for feed, parts in trained.items()}
                turn = ops.StageContext(
                    self._seed, device, stage.index in phases.defers_weight_grads
                )
                weights = supply.stand_ins(stage, turn, phases.trains)
                recomputes = stage.index in phases.recomputes
                self._runs[stage.index] = StageState(stage, weights, feeds, sizes, turn, recomputes)
        return sources

    def _spec(self, node: Node, microbatch: int) -> StridedSpec | None:
        if (key := (node, self.batches.rows[microbatch])) not in self._specs:
            self._specs[key] = spec_at(value(node), self.batches.points[microbatch])
        return self._specs[key]

    def _manifest(self, route: Route) -> MessageSpec:
        source, destination, microbatch = route
        if (key := (source, destination, self.batches.rows[microbatch])) not in self._manifests:
            specs = tuple(self._spec(n, microbatch) for n in self.compiled.links[key[:2]])
            back = source > destination
            self._manifests[key] = MessageSpec.of(
                "gradients" if back else "activations", specs, back
            )
        return self._manifests[key]

    def _execute_with_gradients(self, schedule: Schedule, retain: bool = False) -> None:
        averaging = self._averaging
        self._supply.begin_gradients(self.in_place)
        finished = averaging.stage_finished if averaging else None
        self._execute(schedule, Pass(self._runs, True, retain, finished))

    def _execute(self, schedule: Schedule, work: Pass) -> None:
        runner, plan = self._crew, self.plan
        seconds = tuple(stage.seconds for stage in plan.stages)
        legs = itinerary(schedule, plan.ranks, tuple(self.compiled.links), seconds)

        def job(rank: int, group: Group) -> None:
            post = Post(group, legs[rank], self._manifest)
            execute(schedule[rank], work, post, runner.observer and partial(runner.observer, rank))

        jobs: dict[int, Callable[[Group], None]] = {
            rank: partial(job, rank) for rank in runner.ranks
        }
        with runner.lock, self.user_code.running(schedule, work):
            for run in self._runs.values():
                run.wiring.code.bind(run.weights)
            try:
                runner.run(jobs)
            finally:  # the modules are cached, and must not keep a failed step's gradients
                for run in self._runs.values():
                    run.wiring.code.bind({})

    def _release(self) -> None:
        """The autograd graph may outlive the step, and should not keep its tensors."""
        self._runs, self._results, self._feeds = {}, [], []
        self._released = True
        del self._supply, self._averaging, self.user_code


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stages: PipelinedBody, *sources: Tensor) -> tuple[Tensor, ...]:
        ctx.stages = stages
        ctx.set_materialize_grads(False)
        results = stages.forward()
        ctx.mark_non_differentiable(*stages.constant(results))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A pipeline cannot be differentiated twice (create_graph=True). Compute this term "
                "with the unsplit model, or inside the model's forward."
            )
        return None, *ctx.stages.backward(grads), None


with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class _Phases:
    """What a step needs to know about its schedule."""

    def __init__(self, schedule: Schedule) -> None:
        self.forward, self.backward = (
            tuple(
                tuple(a for a in rank if (a.kind is ActionKind.FORWARD) == wanted)
                for rank in schedule
            )
            for wanted in (True, False)
        )
        self.trains, self.apart = any(self.backward), forwards_first(schedule)
        self.recomputes = recomputing_stages(schedule)
        self.defers_weight_grads = {
            a.stage for rank in schedule for a in rank if a.kind is ActionKind.WEIGHT_GRAD
        }


_phases = lru_cache(64)(_Phases)
