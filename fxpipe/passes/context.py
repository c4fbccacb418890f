"""What a pass is given besides the trace."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass

import torch

from fxpipe._torch.rng import StepSeed
from fxpipe.ir.fake_tensors import FakeTensorRunner
from fxpipe.ir.inputs import Inputs
from fxpipe.opaque.probe import Prober


@dataclass(frozen=True, kw_only=True)
class PassContext:
    """The call that was recorded, the tools for learning about nodes, and the user's options."""

    inputs: Inputs
    device: torch.device
    seed: StepSeed
    for_export: bool  # the stages will be written out as source files
    fakes: FakeTensorRunner  # finds the shapes of new nodes, for `GraphBuilder`
    prober: Prober  # runs a node on real tensors
    batch_axes: Mapping[str, int | None]  # as the user stated them, by the input's name
    known_batch_axis: tuple[str, int] | None  # the input and axis that an earlier trace found
    split_weights: Container[str]  # that tensor parallelism will divide
