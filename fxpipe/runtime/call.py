"""What the user has asked of a pipeline in one call."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from torch import Tensor

from fxpipe._torch.export_support import GuardError
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.inputs import Inputs


class WeightedBatch(NamedTuple):
    """One batch of `train_steps`, and the factor of its loss."""

    inputs: Inputs
    weight: float | Tensor


@dataclass(frozen=True)
class PipelineCall:
    """One call of `pipe(...)`, or with `for_loss`, of `pipe.train_step(...)`."""

    inputs: Inputs
    seed: StepSeed = field(default_factory=StepSeed)
    for_loss: bool = False  # it returns the loss, having back-propagated `loss * loss_scale`
    loss_scale: float | Tensor = 1.0
    batches: tuple[WeightedBatch, ...] = ()  # of `train_steps`, whose `inputs` hold them all

    def copied(self) -> PipelineCall:
        """The same call on copies of its tensors, for a run that may write to them."""
        if not self.batches:
            return replace(self, inputs=self.inputs.copied())
        return replace(
            self, batches=tuple(b._replace(inputs=b.inputs.copied()) for b in self.batches)
        )

    @property
    def description(self) -> str:
        """What a rank does in this call, for messages such as "Rank 0 calls train_step"."""
        if self.batches:
            return "calls train_steps"
        return "calls train_step" if self.for_loss else "calls the pipeline"

    @property
    def is_self_contained(self) -> bool:
        """Whether a backward pass follows at once, and reaches none of the call's arguments."""
        arguments = *self.inputs.tensors, self.loss_scale
        return self.for_loss and not any(getattr(x, "requires_grad", False) for x in arguments)


@contextmanager
def explaining_batch_mismatch(inputs: Inputs) -> Iterator[None]:
    """Explains a shape error of the model's, if its inputs differ in their numbers of rows."""
    try:
        yield
    except GuardError:  # fxpipe's own, which the caller acts on
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        mismatch = inputs.batch_size_mismatch()
        if mismatch and any(word in str(error) for word in ("size", "shape", "bounds")):
            raise ValueError(
                f"The model failed ({error}), and {mismatch}. Give each input the same number of "
                "rows."
            ) from error
        raise
