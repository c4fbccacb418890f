"""What lowering and the fetching of weights know about a step's stages.

An outline says who reads what and who talks to whom, and nothing about the computation. So a traced
program and a lazy call are lowered and executed alike.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from fxpipe.ir.graph import TensorMeta


@dataclass(frozen=True)
class StageOutline:
    """Where one stage runs, and the weights that it reads and writes."""

    index: int
    rank: int
    device: torch.device
    weights: Sequence[str]
    runs_user_code: bool  # an opaque module, a custom autograd function or a custom operator
    stores: Collection[str] = ()
    broadcasts_results: bool = False  # to every process, at the end of the forward pass


@dataclass(frozen=True)
class Outline:
    """The stages of a step. A *feed* is a tensor that one reads, and that exists before them."""

    stages: Sequence[StageOutline]
    # Each source stage with each destination, in the order in which a stage sends its messages.
    links: Sequence[tuple[int, int]]
    weights: Mapping[str, TensorMeta]
    feeds_need_gradients: bool
    has_remote_feeds: bool = False  # that only another rank holds
    parts: Mapping[str, tuple[str, slice]] = field(default_factory=dict)  # see `TracedWeights`
    outside_reads: Collection[str] = ()  # by the prologue, the tail or the caller
    stores: Collection[str] = ()  # the weights that the step writes
    tail_stores: Collection[str] = ()
    has_effects: bool = False  # a step that fails within its stages may have changed something
    # The buffers that opaque modules may write, each with the rank on which that happens.
    opaque_writes: Mapping[str, int] = field(default_factory=dict)

    def whole(self, name: str) -> str:
        """The weight that a slice was taken from. Any other name is its own."""
        return self.parts[name][0] if name in self.parts else name

    @cached_property
    def stage_reads(self) -> list[str]:
        """The weights that the stages read, in the order of their first use."""
        return list(dict.fromkeys(name for stage in self.stages for name in stage.weights))

    @cached_property
    def whole_outside_reads(self) -> set[str]:
        """`outside_reads`, with the name of the whole weight in place of each slice's."""
        return set(map(self.whole, self.outside_reads))

    @cached_property
    def whole_reads(self) -> set[str]:
        """All the weights that a step reads, whole or in part."""
        return self.whole_outside_reads.union(map(self.whole, self.stage_reads))
