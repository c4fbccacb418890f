"""Runs the body, the part of a program that is cut into stages, and presents it to autograd.

The stages build autograd graphs of their own, on detached inputs and weights. The caller's graph
has a single node for all of them, which is attached to their results once they have run. When
autograd reaches it, it runs whatever the mode has left of the schedule, and hands over the sums of
the gradients. Tied weights, parameter hooks and `autograd.grad` therefore behave as usual.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe._torch import compat
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.graph import value
from fxpipe.runtime.execution.step_state import StepState
from fxpipe.runtime.lowering.instructions import Phase
from fxpipe.runtime.lowering.mode import CallMode
from fxpipe.runtime.runners.runner import Runner
from fxpipe.runtime.side_effects.user_code import UserCodeContext


class PipelinedBody:
    """The forward pass and the backward pass of all stages, for one call.

    The forward pass is `prepare`, a run of the schedule inside `schedule_pass`, and `results`.
    `self_contained`: the backward pass will cover nothing but this call's weights.
    """

    def __init__(
        self, state: StepState, runner: Runner, user_code: UserCodeContext, self_contained: bool
    ) -> None:
        self._state = state
        self._mode = state.executable.mode
        self._runner = runner
        self._user_code = user_code
        self._self_contained = self_contained
        self._trained_feeds: list[Tensor] = []

    @property
    def has_touched_gradients(self) -> bool:
        """Whether the user's `.grad` may hold a part of this step."""
        began = any(stage.began_backward for stage in self._state.stages.values())
        return began and self._state.parameters.has_added_in_place

    def prepare(
        self, feeds: Mapping[Node, Tensor], grad_outputs: Mapping[Node, Tensor], seed: StepSeed
    ) -> None:
        """Gives the stages their weights, and the micro-batches of the prologue's values.

        In the fused mode, `grad_outputs` has the gradients of the body's results.
        """
        pieces = self._state.split_feeds(feeds)
        self._runner.run(Phase.BEFORE_SCHEDULE, self._state)
        self._trained_feeds = self._state.create_stages(pieces, seed)
        self._split_grad_outputs(grad_outputs)

    def results(self) -> dict[Node, Tensor]:
        """Ends the forward pass, and returns its results, joined over the micro-batches."""
        state = self._state
        with torch.no_grad():
            state.parameters.keep_stage_writes()
            self._runner.run(Phase.AFTER_SCHEDULE, state)
        results = state.take_results()
        if self._mode.has_backward:
            results = self._attach_to_autograd(results)
        return self._join(results)

    def backward(self, grads: Sequence[Tensor | None], retain_graph: bool) -> list[Tensor | None]:
        """The gradients of the autograd node's inputs, from those of its outputs."""
        state, runner, rounds = self._state, self._runner, self._runner.rounds
        with self._user_code.backward_pass(), rounds.backward(grads) if rounds else nullcontext():
            if self._mode is not CallMode.FUSED:
                results = state.executable.results
                for (stage, node, microbatch), grad in zip(results, grads, strict=True):
                    if grad is not None and stage in state.stages:
                        state.stages[stage].grad_outputs[node, microbatch] = grad
                state.retain_graph = retain_graph
                with self.schedule_pass(Phase.BACKWARD_SCHEDULE):
                    runner.run(Phase.BACKWARD_SCHEDULE, state)
            state.parameters.collect_gradients()
            runner.run(Phase.AFTER_BACKWARD, state)
            if rounds:
                rounds.commit_gradients(state.parameters, state.averager, self._self_contained)
        found = [*state.take_feed_grads(), *state.parameters.take_gradients()]
        if not retain_graph:
            state.stages.clear()
        return found

    @contextmanager
    def schedule_pass(self, phase: Phase) -> Iterator[None]:
        """Surrounds one pass through the schedule."""
        state, stages = self._state, self._state.stages.values()
        if self._mode is CallMode.FUSED or phase is Phase.BACKWARD_SCHEDULE:
            with torch.no_grad():
                state.parameters.begin_gradients()
        # Freed memory is reused at once on the stream that allocated it, whatever other streams
        # have queued. The caller's streams wait for the workers' only when the pass ends.
        held = [tensor for stage in stages for tensor in stage.tensors_it_may_free()]
        with (
            torch.no_grad(),
            self._runner.schedule_lock,
            self._user_code.schedule_pass(state, phase),
        ):
            for stage in stages:
                stage.code.bind(stage.weights)
            try:
                yield
            finally:  # the modules are cached, and must not keep a failed step's gradients
                for stage in stages:
                    stage.code.bind({})
        del held

    def _split_grad_outputs(self, grad_outputs: Mapping[Node, Tensor]) -> None:
        """Gives each micro-batch the gradient of a total, times its weight in that total."""
        state = self._state
        for stage in state.stages.values():
            for node in stage.definition.joined:
                if node in grad_outputs:
                    weights = state.batches.weights(state.staged.program.layout(node))
                    device = stage.context.device
                    scaled = {w: (grad_outputs[node] * w).to(device) for w in set(weights)}
                    for microbatch, weight in enumerate(weights):
                        stage.grad_outputs[node, microbatch] = scaled[weight]

    def _attach_to_autograd(self, results: list[Tensor]) -> list[Tensor]:
        feeds, self._trained_feeds = self._trained_feeds, []
        pairs = zip(self._state.executable.results, results, strict=True)
        constants = [tensor for result, tensor in pairs if not value(result.node).requires_grad]
        weights = self._state.parameters.trained_weights()
        # With the anchor, a process that has nothing to train still takes part in backward passes.
        return list(_BodyFunction.apply(self, results, constants, *feeds, *weights, _ANCHOR))

    def _join(self, results: Sequence[Tensor]) -> dict[Node, Tensor]:
        state = self._state
        pieces: dict[Node, list[Tensor]] = {}
        for result, tensor in zip(state.executable.results, results, strict=True):
            pieces.setdefault(result.node, []).append(tensor.to(state.staged.devices[-1]))
        return state.batches.join(pieces)


class _BodyFunction(torch.autograd.Function):
    """Makes results that the stages have computed already a function of their inputs."""

    @staticmethod
    def forward(
        ctx: Any, body: PipelinedBody, results: list[Tensor], constants: list[Tensor], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.body = body
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*constants)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "A pipeline cannot be differentiated twice (create_graph=True). Compute this term "
                "with the unsplit model, or inside the model's forward."
            )
        if ctx.body is None:
            raise RuntimeError(
                "This pipeline call has been back-propagated already. To do so twice, pass "
                "retain_graph=True the first time."
            )
        retain_graph = compat.keeps_graph()
        found = ctx.body.backward(grads, retain_graph)
        if not retain_graph:
            ctx.body = None  # the graph may outlive the step, and should not keep its tensors
        return None, None, None, *found, None


with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)
