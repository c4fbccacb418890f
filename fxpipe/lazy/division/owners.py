"""Finds which micro-batch owns each part of the layers' values, or what keeps rows together."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from fxpipe.lazy.division.criteria import Criterion, criteria, row_axes, row_parts
from fxpipe.lazy.division.parts import Parts, are_disjoint, as_partition, merge
from fxpipe.lazy.division.propagation import BackwardSlice, Propagator
from fxpipe.lazy.division.subgraph import Subgraph
from fxpipe.lazy.graph import Call, Value
from fxpipe.lazy.regions import whole

# Every micro-batch repeats what all rows share, such as a projection of learnt queries. If that is
# more than this share of the layers' work, it is taken for a sign that rows mix.
_MOST_SHARED = 0.15


@dataclass
class Ownership:
    """For the layers and the calls before them: what each of `count` micro-batches computes."""

    needs: dict[Value, Parts] = field(default_factory=dict)
    count: int = 1
    most: int = 1
    obstacle: str | None = None

    def of(self, value: Value) -> Parts:
        """A partition of a value among the micro-batches. Empty if they share it."""
        parts = self.needs.get(value)
        return as_partition(parts, value.meta.shape) if parts else ()


def find_owners(
    graph: Subgraph, count: int, rows: Sequence[int], propagator: Propagator
) -> Ownership:
    """Takes the first criterion under which the micro-batches stay apart, or else makes one."""
    obstacle = None
    for criterion in criteria(graph, count, rows, propagator.slicer) if count > 1 else ():
        found = _slice_layers(graph, criterion, propagator)
        if stay_apart(graph, found, len(criterion.parts)):
            return Ownership(found.needs, len(criterion.parts), criterion.most)
        obstacle = obstacle or describe_mixing(graph, found)
    if count > 1 and obstacle is None:
        obstacle = "the batch has only one row, and the model keeps no documents in it apart"
    values = (value for call in graph.before_layers for value in graph.outputs[call] if value)
    needs: dict[Value, Parts] = {
        value: ((0, whole(value.meta.shape)),) for value in values if not graph.is_weight(value)
    }
    return Ownership(needs, obstacle=obstacle)


def repeated_share(graph: Subgraph, found: BackwardSlice) -> float:
    """The layers' work that is done again, as a share of their work."""
    work = sum(
        cost * math.prod(meta.shape)
        for layer, cost in graph.layers.items()
        for meta in layer.signature.outputs
    )
    return sum(_repeated_work(graph, found).values()) / max(work, 1)


def _repeated_work(graph: Subgraph, found: BackwardSlice) -> dict[Call, float]:
    layers = (layer for layer in graph.layers if layer in found.calls)
    return {layer: graph.layers[layer] * found.calls[layer].repeated for layer in layers}


def stay_apart(graph: Subgraph, found: BackwardSlice, count: int) -> bool:
    return repeated_share(graph, found) <= _MOST_SHARED * max(count - 1, 1)


def describe_mixing(graph: Subgraph, found: BackwardSlice) -> str:
    """Names the first call that has a divided output, after the layer that is repeated most."""
    repeated = _repeated_work(graph, found)
    layer = max(repeated, key=repeated.__getitem__)
    after = {layer}
    for call in graph.calls:
        if call in found.calls and (call is layer or any(v.call in after for v in call.inputs)):
            needs = (found.needs.get(value, ()) for value in graph.outputs[call] if value)
            if any(len(parts) > 1 and are_disjoint(parts) for parts in needs):
                return f"{call.place} mixes the rows of the batch"
            after.add(call)
    return f"{layer.place} mixes the rows of the batch"


def _slice_layers(graph: Subgraph, criterion: Criterion, propagator: Propagator) -> BackwardSlice:
    """Slices back from the criterion, and from each layer that this does not reach."""
    wanted = {criterion.value: criterion.parts}
    found = propagator.backward(graph, wanted)
    while pending := _unreached_outputs(graph, found):
        images = _follow_forward(graph, Ownership(found.needs), found, propagator)
        # A layer that the criterion leads to goes with it. Another tower has rows of its own.
        more = {value: images[value] for value in pending if value in images}
        for value, parts in (more or {pending[0]: _own_rows(pending[0], criterion)}).items():
            wanted[value] = merge(wanted.get(value, ()), parts)
        found = propagator.backward(graph, wanted)
    return found


def _unreached_outputs(graph: Subgraph, found: BackwardSlice) -> list[Value]:
    """The outputs of the layers that have not been sliced and that no layer reads, latest first."""
    read: set[Call | None] = set()
    outputs: list[Value] = []
    layers = set(graph.layers)
    for call in reversed(graph.calls):
        if call in read or call in layers:
            if call not in read and call not in found.calls:
                outputs += filter(None, graph.outputs[call])
            read.update(value.call for value in call.inputs)
    return outputs


def _follow_forward(
    graph: Subgraph, ownership: Ownership, found: BackwardSlice, propagator: Propagator
) -> dict[Value, Parts]:
    """Partitions of the values that lie between those that have been sliced and later layers."""
    images: dict[Value, Parts] = {}
    for call in graph.calls:
        if call in graph.before_layers and call not in found.calls:
            inputs = tuple([images.get(value) or ownership.of(value) for value in call.inputs])
            if any(inputs) and (outputs := propagator.image(call, inputs)):
                pairs = zip(graph.outputs[call], outputs, strict=True)
                images.update((value, parts) for value, parts in pairs if value and parts)
    return images


def _own_rows(value: Value, criterion: Criterion) -> Parts:
    """A guess at the rows of a value that has nothing to do with the criterion's."""
    shape, count = value.meta.shape, len(criterion.parts)
    if axes := row_axes(shape, criterion.most):
        return row_parts(shape, axes[0], criterion.most, count)
    if len(shape) > 1 and shape[0] > 1:
        return row_parts(shape, 0, shape[0], count)
    return ((0, whole(shape)),)
