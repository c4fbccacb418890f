"""The forward pass and the backward pass of all stages, for one lazy evaluation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from fxpipe._torch.rng import StepSeed
from fxpipe.lazy.regions import join
from fxpipe.runtime.execution.body import PipelinedBody
from fxpipe.runtime.lazy.stages.state import LazyStepState
from fxpipe.runtime.lowering.instructions import Phase
from fxpipe.runtime.lowering.mode import CallMode
from fxpipe.runtime.runners.runner import Runner
from fxpipe.runtime.side_effects.user_code import UserCodeContext


def stand_in() -> Tensor:
    """Takes the place in autograd's graph of another rank's tensor, or of that one's gradient."""
    return torch.zeros((), dtype=torch.float32, device="cpu")


class LazyBody(PipelinedBody):
    """Computes the joined values. For autograd, its inputs are the sources in `trained`.

    That maps each source that needs a gradient to its device, or to None if another rank holds it.
    """

    _state: LazyStepState

    def __init__(
        self, state: LazyStepState, runner: Runner, trained: Mapping[int, torch.device | None]
    ) -> None:
        super().__init__(state, runner, UserCodeContext(state.executable, runner))
        self._trained = trained

    def forward(self, seed: StepSeed, grad_outputs: Mapping[int, Tensor]) -> list[Tensor | None]:
        """The joined values that this process holds. In the fused mode, `grad_outputs` has their
        gradients, and the stages' backward passes run too."""
        state, runner = self._state, self._runner
        with torch.no_grad():
            runner.run(Phase.BEFORE_SCHEDULE, state)
            state.create_stages(runner.ranks, seed)
            for index, grad in grad_outputs.items():
                state.give_gradient(index, grad)
            with self.schedule_pass(Phase.SCHEDULE):
                runner.run(Phase.SCHEDULE, state)
            results = [state.take_result(index) for index in range(len(state.staged.joined))]
        if not self._mode.has_backward:
            self.release()
        return results

    def backward(self, grads: Sequence[Tensor | None], retain_graph: bool) -> list[Tensor | None]:
        """With the stand-ins, every process finds the same values to have gradients."""
        state, rounds = self._state, self._runner.rounds
        given = {index: grad for index, grad in enumerate(grads) if grad is not None}
        found: list[Tensor | None] = [None] * len(self._trained)
        if given:
            with rounds.groups.guarded() if rounds else nullcontext():
                if self._mode is not CallMode.FUSED:
                    state.restore_constants()
                    for index, grad in given.items():
                        state.give_gradient(index, grad)
                self._run_backward(retain_graph)
                found = self._take_gradients(*state.staged.gradient_paths.reached(given))
        if not retain_graph:
            self.release()
        return found

    def release(self) -> None:
        self._state.release()

    def _take_gradients(self, possible: int, certain: int) -> list[Tensor | None]:
        """Given the sources that may have a gradient, and those that must, as sets of bits."""
        state = self._state
        sources, pieces = state.staged.sources, state.take_feed_grads()
        # All processes must agree on whether a result that one of them holds has a gradient.
        results = (index for index in self._trained if sources[index].rank is not None)
        if any((possible & ~certain) >> index & 1 for index in results):
            for theirs in self._runner.world.all_gather_object("runs backward", list(pieces)):
                certain |= sum(1 << index for index in theirs)

        found: list[Tensor | None] = []
        for index, device in self._trained.items():
            meta, weight, _ = sources[index]
            grad, is_due = None, certain >> index & 1
            if device is None:
                found.append(stand_in() if is_due and weight is None else None)
                continue
            if weight is not None and (accumulator := state.parameters.gradients.get(weight)):
                grad, is_due = accumulator.finish(), is_due and not accumulator.in_place
            elif index in pieces:
                grad = join(meta.shape, [(part, each.to(device)) for part, each in pieces[index]])
            if grad is None and is_due:
                grad = torch.zeros(meta.shape, dtype=meta.dtype, device=device)
            found.append(grad)
        return found
