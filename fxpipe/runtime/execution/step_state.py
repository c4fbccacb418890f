"""What the instructions of one step work on, in one process."""

from __future__ import annotations

from abc import ABC, abstractmethod

from fxpipe import ops
from fxpipe._torch.rng import StepSeed
from fxpipe.comm import MessageSpec
from fxpipe.comm.group import Group
from fxpipe.kernels.signature import StridedSpec
from fxpipe.runtime.execution.stage_state import StageState
from fxpipe.runtime.lowering.instructions import Executable, Route
from fxpipe.runtime.lowering.outline import StageOutline
from fxpipe.runtime.params.fetcher import ParameterFetcher
from fxpipe.runtime.replicas.averaging import GradientAverager
from fxpipe.runtime.replicas.data_parallel import Replicas
from fxpipe.runtime.side_effects.state_sync import PythonStateSync


class StepState(ABC):
    """The stages of this process, their weights, and the tensors that enter and leave them."""

    # For data parallelism.
    replicas: Replicas | None = None
    averager: GradientAverager | None = None

    def __init__(self, executable: Executable, parameters: ParameterFetcher) -> None:
        self.executable = executable
        self.parameters = parameters
        self.stages: dict[int, StageState] = {}  # by index
        # These two are for the pass through the schedule that is under way.
        self.retain_graph = False
        self.python_state: PythonStateSync | None = None

    def release(self) -> None:
        """Lets go of the stages' activations and of their copies of the weights."""
        self.stages.clear()

    @abstractmethod
    def message_spec(self, route: Route) -> MessageSpec | None:
        """The shapes, strides and dtypes in a message, or None if this micro-batch has no such
        message. Both ends work them out for themselves."""

    @abstractmethod
    def broadcast_feed_grads(self, group: Group) -> None:
        """Sends the gradient of each feed to the ranks that hold the feed."""

    def fetch_feeds(self, group: Group) -> None:
        """For an outline with `has_remote_feeds`."""
        raise NotImplementedError

    def broadcast_results(self, group: Group) -> None:
        """For an outline with a stage that `broadcasts_results`."""
        raise NotImplementedError

    def _context_for(self, stage: StageOutline, seed: StepSeed) -> ops.StageContext:
        return ops.StageContext(
            seed,
            stage.device,
            defers_weight_grads=stage.index in self.executable.deferring_stages,
            microbatches=self.executable.plan.microbatches,
        )

    def _separate_generators(self) -> None:
        """Stages that run in several threads must not draw from torch's generators at once."""
        states = self.stages.values()
        if len({state.definition.outline.rank for state in states}) > 1:
            threads_draw = any(state.definition.generators.draws for state in states)
            for state in states:
                state.context.generators = state.definition.generators
                state.threads_draw = threads_draw


def spec_of_message(route: Route, specs: tuple[StridedSpec | None, ...]) -> MessageSpec:
    """The spec of a message between two stages. A gradient may be missing."""
    purpose = "gradients" if route.carries_gradients else "activations"
    return MessageSpec.of(purpose, specs, route.carries_gradients)
