"""The tensors that enter and leave a stage, for one micro-batch."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Key = Any  # names a tensor: a node of a trace, or a number in a lazy call
Links = Mapping[int, Sequence[Key]]  # what a stage exchanges with each other stage


@dataclass(frozen=True, eq=False)
class Ports:
    """A stage's inputs and outputs, in the order in which its code takes and returns them."""

    inputs: Sequence[Key]
    outputs: Sequence[Key]
    receives: Links
    sends: Links
    joined: Sequence[Key]  # its outputs that the tail or the caller reads
    trained: Collection[Key]  # the inputs and outputs that need gradients

    @cached_property
    def differentiated(self) -> list[Key]:
        """Its inputs that need gradients."""
        return [key for key in self.inputs if key in self.trained]

    @cached_property
    def sends_gradients(self) -> Links:
        return self._needing_gradients(self.receives)

    @cached_property
    def receives_gradients(self) -> Links:
        return self._needing_gradients(self.sends)

    def _needing_gradients(self, links: Links) -> Links:
        found = {stage: [k for k in keys if k in self.trained] for stage, keys in links.items()}
        return {stage: keys for stage, keys in found.items() if keys}
