"""Runs one rank's list of actions. Every schedule is only another list."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import groupby
from operator import call
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node

from fxpipe import ops
from fxpipe._torch import compat
from fxpipe._torch.remote_parameters import has_values
from fxpipe.ir.layouts import MicrobatchInput
from fxpipe.ir.program import has_effects
from fxpipe.opaque.module import OpaqueModule
from fxpipe.ops.generators import BACKWARD, StageGenerators
from fxpipe.partition.schedule.actions import Action, ActionKind
from fxpipe.runtime.lowering.message_order import Post, Route
from fxpipe.runtime.staged_program import ProgramStage

Arrivals = list[tuple[Any, Any]]  # nodes, each with its value or its gradient


class Runners(NamedTuple):
    """Each calls a function with its arguments, in the context that the user's code expects."""

    forward: Callable[..., Any] = call
    recompute: Callable[..., Any] = call
    backward: Callable[..., Any] = call


class _StageFacts:
    """What the executor works out about a stage once, and keeps from step to step."""

    def __init__(self, wiring: ProgramStage, device: torch.device) -> None:
        nodes = wiring.segment.nodes
        self.generators = StageGenerators(nodes, device)
        # An opaque module may ask whether gradients are on, or compute some of its own.
        self.shows_gradients = bool(wiring.segment.opaque) and _traced_with_gradients(wiring)
        self.stateful_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        for node in filter(has_effects, nodes):
            if isinstance(node.target, OpaqueModule) and isinstance(node.target.callee, nn.Module):
                self.stateful_modules.update(node.target.callee.modules())


def _traced_with_gradients(wiring: ProgramStage) -> bool:
    return wiring.segment.program.trace.context.grad


_facts: weakref.WeakKeyDictionary[ProgramStage, _StageFacts] = weakref.WeakKeyDictionary()


@dataclass
class StageState:
    """One stage during one step. Lists and dictionaries are indexed by micro-batch."""

    wiring: ProgramStage
    weights: dict[str, Tensor]
    feeds: Mapping[MicrobatchInput, Sequence[Tensor]]
    sizes: Sequence[Mapping[str, int]]
    turn: ops.StageContext
    recomputes: bool = False
    began_backward: bool = False
    runners: Runners = field(default_factory=Runners)
    results: dict[tuple[Node, int], Tensor] = field(default_factory=dict)
    seeds: dict[tuple[Node, int], Tensor] = field(default_factory=dict)  # the results' gradients
    feed_grads: dict[tuple[MicrobatchInput, int], Tensor] = field(default_factory=dict)
    _inputs: dict[int, dict[Any, Tensor]] = field(default_factory=dict)
    _outputs: dict[int, dict[Node, Tensor]] = field(default_factory=dict)
    _postponed: dict[int, list[ops.DeferredWeightGrad]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.wiring not in _facts:
            _facts[self.wiring] = _StageFacts(self.wiring, self.turn.device)
        self._facts = _facts[self.wiring]
        self.generators, self._threads_draw = self._facts.generators, False
        self.turn.microbatches = len(self.sizes)

    def run_beside_other_threads(self, threads_draw: bool) -> None:
        self.turn.generators, self._threads_draw = self.generators, threads_draw

    def may_free(self) -> Iterator[Tensor]:
        """The caller's tensors that this stage's actions might free: the seeds, and whatever an
        opaque module can replace. Feeds and stand-ins stay with the stage until the step ends."""
        yield from self.seeds.values()
        for module in self._facts.stateful_modules:
            parameters, buffers = compat.weight_tables(module)
            for item in (*parameters.values(), *buffers.values(), *vars(module).values()):
                if isinstance(item, Tensor) and not item.is_cpu and has_values(item):
                    yield item.detach()  # which keeps the memory if `item.data` is assigned to

    def receive(self, kind: ActionKind, microbatch: int, post: Post) -> Arrivals:
        arrivals: Arrivals = []
        for source, nodes in self.wiring.awaits(kind).items():
            message = post.receive(Route(source, self.wiring.index, microbatch))
            arrivals += zip(nodes, message, strict=True)
        return arrivals

    def forward(self, microbatch: int, arrivals: Arrivals, post: Post, training: bool) -> None:
        wiring = self.wiring
        inputs: dict[Any, Tensor] = dict(arrivals)
        for feed, pieces in self.feeds.items():
            inputs[feed] = pieces[microbatch]
        if training or self._facts.shows_gradients:
            for key in wiring.differentiated:
                inputs[key] = inputs[key].detach().requires_grad_()
        if training:
            self._inputs[microbatch] = inputs
        keep_graph = training and not self.recomputes
        outputs = self.runners.forward(self._compute, microbatch, inputs, keep_graph)
        for destination, nodes in wiring.sends.items():
            post.send(
                Route(wiring.index, destination, microbatch), [outputs[n].detach() for n in nodes]
            )
        for node in wiring.joined:
            self.results[node, microbatch] = outputs[node].detach()

    def recompute(self, microbatch: int) -> None:
        self.runners.recompute(self._compute, microbatch, self._inputs[microbatch], True)

    def _compute(self, microbatch: int, inputs: Mapping[Any, Tensor], keep_graph: bool) -> Any:
        code = self.wiring.code
        with (
            torch.set_grad_enabled(keep_graph or self._facts.shows_gradients),
            self._taking(microbatch),
        ):
            values = code([inputs[key] for key in code.segment.inputs], self.sizes[microbatch])
        outputs = dict(zip(code.segment.outputs, values, strict=True))
        if keep_graph:
            self._outputs[microbatch] = outputs
        return outputs

    def backward(
        self, microbatch: int, grads: Arrivals, post: Post, postpone: bool, retain: bool
    ) -> None:
        wiring, self.began_backward = self.wiring, True
        take = dict.get if retain else dict.pop
        inputs, outputs = take(self._inputs, microbatch), take(self._outputs, microbatch)
        assert inputs is not None and outputs is not None
        grads += [(node, self.seeds.pop((node, microbatch), None)) for node in wiring.joined]
        roots = [(outputs[n], g) for n, g in grads if g is not None and outputs[n].requires_grad]
        del outputs, grads[:]

        shares = self._postponed.setdefault(microbatch, []) if postpone else None
        seeded = self.generators.seeds_backward(self._threads_draw)
        with (
            self._taking(microbatch, shares),
            ops.seeded(BACKWARD) if seeded else nullcontext(),
        ):
            if roots:
                tensors, seeds = zip(*roots, strict=True)
                self.runners.backward(compat.back_propagate, tensors, seeds, retain)
        found = {}
        for key in wiring.differentiated:
            found[key], inputs[key].grad = inputs[key].grad, None
        for destination, nodes in wiring.sends_back.items():
            post.send(Route(wiring.index, destination, microbatch), [found[n] for n in nodes])
        for feed in self.feeds:
            if (grad := found.get(feed)) is not None:
                self.feed_grads[feed, microbatch] = grad

    def add_weight_gradients(self, microbatches: Iterable[int]) -> None:
        with torch.no_grad(), self._taking(0):
            ops.compute_weight_grads(
                [share for index in microbatches for share in self._postponed.pop(index)]
            )

    def _taking(
        self, microbatch: int, deferred_grads: list[ops.DeferredWeightGrad] | None = None
    ) -> Any:
        self.turn.microbatch, self.turn.deferred_grads = microbatch, deferred_grads
        return ops.use_context(self.turn)


@dataclass
class Pass:
    """One run through a schedule."""

    stages: Mapping[int, StageState]
    training: bool  # a backward pass will follow
    retain: bool = False  # and perhaps another one after that
    finished: Callable[[int], None] | None = None  # is told when a stage has done its last action
    around: Callable[[Action], AbstractContextManager[Any]] | None = None  # each action

    def __post_init__(self) -> None:
        if len({stage.wiring.rank for stage in self.stages.values()}) > 1:
            threads_draw = any(stage.generators.draws for stage in self.stages.values())
            for stage in self.stages.values():
                stage.run_beside_other_threads(threads_draw)
        # Freed memory is reused at once on the stream that allocated it, whatever other streams
        # have queued. The caller's streams wait for the workers' only when the pass ends.
        self._held = [tensor for stage in self.stages.values() for tensor in stage.may_free()]


Watch = Callable[[Action, int], AbstractContextManager[Any]]


def execute(actions: tuple[Action, ...], work: Pass, post: Post, watch: Watch | None) -> None:
    for action, microbatches, is_last in _batched(actions):
        kind, index, microbatch = action
        stage = work.stages[index]
        try:
            arrivals = stage.receive(kind, microbatch, post)
            with (
                watch(action, len(microbatches)) if watch else _UNWATCHED,
                work.around(action) if work.around else _UNWATCHED,
            ):
                if kind is ActionKind.FORWARD:
                    stage.forward(microbatch, arrivals, post, work.training)
                elif kind is ActionKind.RECOMPUTE:
                    stage.recompute(microbatch)
                elif kind is ActionKind.WEIGHT_GRAD:
                    stage.add_weight_gradients(microbatches)
                else:
                    stage.backward(
                        microbatch, arrivals, post, kind is ActionKind.INPUT_GRAD, work.retain
                    )
            del arrivals
        except Exception as error:
            error.add_note(f"While stage {index} ran on {stage.turn.device}.")
            raise
        if is_last and work.finished:
            work.finished(index)


_UNWATCHED = nullcontext()


@lru_cache(256)
def _batched(actions: tuple[Action, ...]) -> list[tuple[Action, list[int], bool]]:
    """Neighbouring weight-gradient actions of a stage become one. Each stage's last is marked."""
    runs = [
        list(run)
        for _, run in groupby(actions, lambda a: a[:2] if a.kind is ActionKind.WEIGHT_GRAD else a)
    ]
    last = {run[0].stage: run for run in runs}
    return [(run[0], [a.microbatch for a in run], last[run[0].stage] is run) for run in runs]
