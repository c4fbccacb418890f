"""Runs the body, the part of a program that is cut into stages, and presents it to autograd.

The stages build autograd graphs of their own, on detached inputs and weights. The caller's graph
has a single node for all of them, which is attached to their results once they have run. When
autograd reaches it, it runs whatever the mode has left of the schedule, and hands over the sums of
the gradients. Tied weights, parameter hooks and `autograd.grad` therefore behave as usual.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.runtime.execution.step_state import StepState
from fxpipe.runtime.lowering.instructions import Phase
from fxpipe.runtime.lowering.mode import CallMode
from fxpipe.runtime.runners.runner import Runner
from fxpipe.runtime.side_effects.user_code import UserCodeContext


class BackwardNode(Protocol):
    """What autograd calls for results that have been given to `attach`."""

    def backward(self, grads: Sequence[Tensor | None], retain_graph: bool) -> list[Tensor | None]:
        """The gradients of the node's inputs, from those of its outputs."""


class PipelinedBody:
    """The passes of all stages through their schedule, for a traced program or a lazy call."""

    def __init__(self, state: StepState, runner: Runner, user_code: UserCodeContext) -> None:
        self._state = state
        self._mode = state.executable.mode
        self._runner = runner
        self._user_code = user_code

    @property
    def has_touched_gradients(self) -> bool:
        """Whether the user's `.grad` may hold a part of this step."""
        began = any(stage.began_backward for stage in self._state.stages.values())
        return began and self._state.parameters.has_added_in_place

    def _run_backward(self, retain_graph: bool) -> None:
        """Runs what the mode has left of the schedule, and takes each gradient to its holders."""
        state, runner = self._state, self._runner
        if self._mode is not CallMode.FUSED:
            state.retain_graph = retain_graph
            with self.schedule_pass(Phase.BACKWARD_SCHEDULE):
                runner.run(Phase.BACKWARD_SCHEDULE, state)
        state.parameters.collect_gradients()
        runner.run(Phase.AFTER_BACKWARD, state)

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
            yield
        del held


def attach(
    node: BackwardNode,
    results: list[Tensor],
    constants: list[Tensor],
    inputs: Sequence[Tensor | None],
) -> list[Tensor]:
    """Makes results that have been computed already a function of `inputs`, for autograd.

    `constants` are those of the results that need no gradient.
    """
    # With the anchor, a process that has nothing to train still takes part in backward passes.
    return list(_BodyFunction.apply(node, results, constants, *inputs, _ANCHOR))


class _BodyFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, body: BackwardNode, results: list[Tensor], constants: list[Tensor], *_: Tensor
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
