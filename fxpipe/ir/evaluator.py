"""Computes the nodes that need no parameter, on the real inputs: for guards and for probes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe._torch.devices import Readback, device_guard, move
from fxpipe._torch.remote_parameters import has_values
from fxpipe._torch.rng import StepSeed
from fxpipe.ir import graph
from fxpipe.ir.graph import concrete_arguments, info, reachable
from fxpipe.ir.sizes import SizePoint, numel

HOST = torch.device("cpu")
_MAX_ON_HOST = 2**18  # elements


class NodeEvaluator:
    """Computes parameter-free nodes on demand, each once, at one call's sizes.

    The caller first puts the values of the graph's inputs in `known`.
    """

    def __init__(
        self, weights: Mapping[str, Tensor], point: SizePoint, device: torch.device, seed: StepSeed
    ) -> None:
        self.known: dict[Node, Any] = {}
        self._weights = weights
        self._point = point
        self._device = device
        self._seed = seed

    def of(self, node: Node) -> Any:
        """A node's value; None if it needs a parameter, or a tensor whose values are elsewhere."""
        if node.op == "get_attr":
            return self._weights[str(node.target)]
        if not info(node).parameter_free:
            return None
        needed = reachable([node], lambda n: () if n in self.known else n.all_input_nodes)
        with device_guard(self._device):
            for each in sorted(needed - self.known.keys()):
                self.known[each] = self.of(each) if each.op == "get_attr" else self._compute(each)
        return self.known[node]

    def read_later(self, node: Node, readback: Readback) -> Callable[[], Any]:
        """Starts to copy to the host the operands of a node such as `item`, without waiting.

        Returns a function that gives the node's value after `readback.wait()`.
        """
        operands = {source: self.of(source) for source in node.all_input_nodes}
        if not all(map(_is_small, operands.values())):
            return partial(self.of, node)
        on_host = {source: readback.start(tensor) for source, tensor in operands.items()}
        args, kwargs = concrete_arguments(
            (node.args, node.kwargs), on_host.__getitem__, self._point, HOST
        )
        return partial(graph.run_node, node, args, kwargs, HOST)

    def _compute(self, node: Node) -> Any:
        sources = info(node).operands or node.all_input_nodes[:1]
        known = [self.known[source] for source in sources]
        if any(k is None or (isinstance(k, Tensor) and not has_values(k)) for k in known):
            return None
        args, kwargs = concrete_arguments(
            (node.args, node.kwargs), self._on_device, self._point, self._device
        )
        # The step will draw the same numbers, so a guard on a random value holds for it.
        seeded = self._seed.seeded(self._device, info(node).serial, 0)
        with seeded if graph.is_random_node(node) else nullcontext():
            return graph.run_node(node, args, kwargs, self._device)

    def _on_device(self, node: Node) -> Any:
        item = self.known[node]
        return move(item.detach(), self._device) if isinstance(item, Tensor) else item


def best_device(
    nodes: Iterable[Node], inputs: Sequence[Tensor], point: SizePoint, device: torch.device
) -> torch.device:
    """Where to compute values that Python will read.

    A little integer arithmetic on a batch in host memory gives the same there, with no wait.
    """
    if device == HOST or not all(tensor.is_cpu for tensor in inputs):
        return device

    def suits_host(node: Node) -> bool:
        meta = info(node).value
        if node.op == "get_attr" or graph.is_random_node(node) or graph.is_probed(node):
            return False
        if meta is None:
            return True
        is_exact = not (meta.dtype.is_floating_point or meta.dtype.is_complex)
        return is_exact and numel(meta.shape, point) <= _MAX_ON_HOST

    return HOST if all(map(suits_host, graph.ancestors(nodes))) else device


def _is_small(item: Any) -> bool:
    return isinstance(item, Tensor) and has_values(item) and item.numel() <= _MAX_ON_HOST
