"""The body of a traced program: splits its feeds by rows, and joins its stages' results."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe._torch.rng import StepSeed
from fxpipe.ir.graph import value
from fxpipe.runtime.execution.body import PipelinedBody, attach
from fxpipe.runtime.execution.traced_state import TracedStepState
from fxpipe.runtime.lowering.instructions import Phase
from fxpipe.runtime.lowering.mode import CallMode
from fxpipe.runtime.runners.runner import Runner
from fxpipe.runtime.side_effects.user_code import TracedUserCode


class TracedBody(PipelinedBody):
    """The forward pass and the backward pass of all stages, for one call.

    The forward pass is `prepare`, a run of the schedule inside `schedule_pass`, and `results`.
    `self_contained`: the backward pass will cover nothing but this call's weights.
    """

    _state: TracedStepState
    _user_code: TracedUserCode

    def __init__(
        self,
        state: TracedStepState,
        runner: Runner,
        user_code: TracedUserCode,
        self_contained: bool,
    ) -> None:
        super().__init__(state, runner, user_code)
        self._self_contained = self_contained
        self._trained_feeds: list[Tensor] = []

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
        state, rounds = self._state, self._runner.rounds
        with self._user_code.backward_pass(), rounds.backward(grads) if rounds else nullcontext():
            if self._mode is not CallMode.FUSED:
                for (stage, node, microbatch), grad in zip(state.results, grads, strict=True):
                    if grad is not None and stage in state.stages:
                        state.stages[stage].grad_outputs[node, microbatch] = grad
            self._run_backward(retain_graph)
            if rounds:
                rounds.commit_gradients(state.parameters, state.averager, self._self_contained)
        found = [*state.take_feed_grads(), *state.parameters.take_gradients()]
        if not retain_graph:
            state.release()
        return found

    @contextmanager
    def schedule_pass(self, phase: Phase) -> Iterator[None]:
        bindings = self._state.bindings
        with super().schedule_pass(phase):
            for code, weights in bindings:
                code.bind(weights)
            try:
                yield
            finally:  # the modules are cached, and must not keep a failed step's gradients
                for code, _ in bindings:
                    code.bind({})

    def _split_grad_outputs(self, grad_outputs: Mapping[Node, Tensor]) -> None:
        """Gives each micro-batch the gradient of a total, times its weight in that total."""
        state = self._state
        for stage in state.stages.values():
            for node in stage.work[0].ports.joined:
                if node in grad_outputs:
                    weights = state.batches.weights(state.staged.program.layout(node))
                    device = stage.context.device
                    scaled = {w: (grad_outputs[node] * w).to(device) for w in set(weights)}
                    for microbatch, weight in enumerate(weights):
                        stage.grad_outputs[node, microbatch] = scaled[weight]

    def _attach_to_autograd(self, results: list[Tensor]) -> list[Tensor]:
        feeds, self._trained_feeds = self._trained_feeds, []
        pairs = zip(self._state.results, results, strict=True)
        constants = [tensor for result, tensor in pairs if not value(result.node).requires_grad]
        weights = self._state.parameters.trained_weights()
        return attach(self, results, constants, [*feeds, *weights])

    def _join(self, results: Sequence[Tensor]) -> dict[Node, Tensor]:
        state = self._state
        pieces: dict[Node, list[Tensor]] = {}
        for result, tensor in zip(state.results, results, strict=True):
            pieces.setdefault(result.node, []).append(tensor.to(state.staged.devices[-1]))
        return state.batches.join(pieces)
