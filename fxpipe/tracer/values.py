"""Computes the nodes that need no parameter, on the real inputs: for guards and for probes."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe.absent import has_values
from fxpipe.randomness import StepSeed
from fxpipe.tracer import graph
from fxpipe.tracer.graph import concrete, info, reachable
from fxpipe.tracer.sizes import Point


class Values:
    def __init__(
        self, weights: Mapping[str, Tensor], point: Point, device: torch.device, seed: StepSeed
    ) -> None:
        self.known: dict[Node, Any] = {}  # the caller adds the inputs
        self._weights, self._point, self._device, self._seed = weights, point, device, seed

    def of(self, node: Node) -> Any:
        """None if the node needs a parameter, or a tensor whose values are elsewhere."""
        if node.op == "get_attr":
            return self._weights[str(node.target)]
        if not info(node).free:
            return None
        needed = reachable([node], lambda n: () if n in self.known else n.all_input_nodes)
        for step in sorted(needed - self.known.keys()):
            self.known[step] = self.of(step) if step.op == "get_attr" else self._compute(step)
        return self.known[node]

    def _compute(self, node: Node) -> Any:
        sources = info(node).operands or node.all_input_nodes[:1]
        known = [self.known[source] for source in sources]
        if any(k is None or (isinstance(k, Tensor) and not has_values(k)) for k in known):
            return None
        args, kwargs = concrete((node.args, node.kwargs), self._here, self._point, self._device)
        # The step will draw the same numbers, so a guard on a random value holds for it.
        seeded = self._seed.seeded(self._device, info(node).serial, 0)
        with seeded if graph.is_noisy(node) else nullcontext():
            return graph.run(node, args, kwargs, self._device)

    def _here(self, node: Node) -> Any:
        item = self.known[node]
        return item.detach().to(self._device) if isinstance(item, Tensor) else item
