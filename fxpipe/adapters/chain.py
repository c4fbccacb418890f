"""Stages as a chain, for engines that pass values only between neighbours.

Our own runtime sends a value straight to each stage that reads it. Here the stages in between
relay it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from fxpipe.codegen.generated import GeneratedModule
from fxpipe.codegen.segments import Segment
from fxpipe.codegen.variables import VariableNames

Values = dict[Any, Tensor]  # by the node or `MicrobatchInput` that a segment knows each as


class SegmentModule(nn.Module):
    """A segment's generated code, on ordinary autograd and with the model's own weights."""

    def __init__(self, segment: Segment, names: VariableNames, device: torch.device) -> None:
        super().__init__()
        self._segment = segment
        self._code = GeneratedModule(segment, names, device, live=False)
        self.stage = self._code.module  # a submodule, so that an exporter finds its weights
        weights = segment.program.trace.weights
        self._code.bind({name: weights[name].to(device) for name in segment.weights})

    @property
    def sizes(self) -> list[str]:
        """The names of the sizes that it reads."""
        return self._code.source.sizes

    def forward(self, values: Values, sizes: Mapping[str, int]) -> Values:
        """Returns the values that it was given, and those that it computes."""
        results = self._code([values[key] for key in self._segment.inputs], sizes)
        return values | dict(zip(self._segment.outputs, results, strict=True))


def crossing_values(
    stages: Sequence[Sequence[Segment]], results: Collection[Node], given: Sequence[Node] = ()
) -> list[list[Node]]:
    """For each cut, every value that exists before it and is read after it.

    The first stage is `given` some values, and the caller reads `results` from the last.
    """
    last_read = {key: i for i, parts in enumerate(stages) for part in parts for key in part.inputs}
    last_read |= dict.fromkeys(results, len(stages))
    crossing = []
    alive = list(given)
    for index, parts in enumerate(stages[:-1]):
        made = [node for part in parts for node in part.outputs]
        alive = [node for node in (*alive, *made) if last_read.get(node, 0) > index]
        crossing.append(alive)
    return crossing
