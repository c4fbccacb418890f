"""Puts the model's buffers and gradients in order after a call has failed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

from torch import Tensor, nn


class TensorRollback:
    """Restores the buffers that a failed call wrote, and clears its partial gradients."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        # Buffers that the call under way may write, each with its values from before.
        self._saved_buffers: list[tuple[Tensor, Tensor]] = []
        # The weights of a step that has begun to change `.grad`, and may still fail.
        self._uncommitted: Mapping[str, Tensor] | None = None

    def save_buffers(self, buffers: Iterable[Tensor]) -> None:
        """These buffers get their present values back if the call fails."""
        self._saved_buffers += [(buffer, buffer.detach().clone()) for buffer in buffers]

    @contextmanager
    def restoring_buffers(self) -> Iterator[None]:
        """Surrounds a call."""
        self._saved_buffers = []
        try:
            yield
        except BaseException:
            with suppress(RuntimeError):  # The error may have been the device's own.
                for buffer, values in reversed(self._saved_buffers):
                    if buffer.shape != values.shape:  # an opaque module has resized it
                        buffer.data = buffer.new_empty(values.shape)
                    buffer.data.copy_(values)
            raise
        finally:
            self._saved_buffers = []

    def mark_uncommitted(self, weights: Mapping[str, Tensor]) -> None:
        """From now on a failure clears the gradients, of the model and of these weights."""
        self._uncommitted = weights

    def mark_committed(self) -> None:
        self._uncommitted = None

    @contextmanager
    def clearing_gradients(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.clear_gradients(error)
            raise

    def clear_gradients(self, error: BaseException) -> None:
        """Clears uncommitted gradients, so that no optimizer steps on a part of a failed step."""
        weights, self._uncommitted = self._uncommitted, None
        if weights is None:
            return
        for weight in (*self._model.parameters(), *weights.values()):
            if weight.is_leaf and weight.requires_grad:
                weight.grad = None
        error.add_note(
            "The gradients held a part of this step, so they have been cleared. Repeat any "
            "earlier steps that they had accumulated."
        )
