"""Divides a graph: finds the owners of the layers' values, sorts the calls that follow the layers
into body and tail, and slices the body backward from what the tail and the caller read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fxpipe._torch.patches import paused_garbage_collection
from fxpipe.lazy.division.owners import (
    Ownership,
    describe_mixing,
    find_owners,
    repeated_share,
    stay_apart,
)
from fxpipe.lazy.division.parts import Parts, merge
from fxpipe.lazy.division.propagation import BackwardSlice, DividedCall, Propagator, reads_only_own
from fxpipe.lazy.division.result import Division, LazyMicrobatch, SlicedStep
from fxpipe.lazy.division.subgraph import Subgraph
from fxpipe.lazy.foreign.attached_losses import move_to_results
from fxpipe.lazy.graph import Call, Value
from fxpipe.lazy.regions import whole
from fxpipe.lazy.slicing.constants import reading_once

# A batch's results, the micro-batches that it should have, and its likely numbers of rows.
BatchResults = tuple[Sequence[Value], int, Sequence[int]]


@paused_garbage_collection()
@reading_once()
def divide(results: Sequence[Value], count: int, rows: Sequence[int]) -> Division:
    """Up to `count` micro-batches. `rows` has the batch's likely sizes, the likeliest first."""
    move_to_results(results)
    graph, propagator = Subgraph(results), Propagator()
    if not graph.layers:
        return Division(body=(), microbatches=(), joined=(), tail=graph.calls)
    return _divide(graph, find_owners(graph, count, rows, propagator), propagator)


@paused_garbage_collection()
@reading_once()
def divide_each(batches: Sequence[BatchResults], results: Sequence[Value]) -> Division:
    """Divides several batches, each by itself, for `results` that may depend on all of them."""
    move_to_results(results)
    graph, propagator = Subgraph(results), Propagator()
    if not graph.layers:
        return Division(body=(), microbatches=(), joined=(), tail=graph.calls)
    together = Ownership(count=0, most=0)
    for own_results, count, rows in batches:
        if not (own_graph := Subgraph(own_results)).layers:
            continue
        own = find_owners(own_graph, count, rows, propagator)
        for value, parts in own.needs.items():
            later = tuple((together.count + index, region) for index, region in parts)
            together.needs[value] = merge(together.needs.get(value, ()), later)
        together.count += own.count
        together.most += own.most
    together.count = max(together.count, 1)
    return _divide(graph, together, propagator)


def _divide(graph: Subgraph, ownership: Ownership, propagator: Propagator) -> Division:
    if ownership.count == 1:
        return _undivided(graph, propagator, ownership.obstacle)
    phases = _Phases(graph, ownership, propagator)
    found = propagator.backward(graph, phases.joined, phases.sums)
    if not stay_apart(graph, found, ownership.count):
        return _undivided(graph, propagator, describe_mixing(graph, found))
    return Division(
        body=[call for call in graph.calls if call in phases.body],
        microbatches=_microbatches(found, phases.joined, ownership.count),
        joined=list(phases.joined),
        tail=[call for call in graph.calls if call not in phases.body],
        most=ownership.most,
        repeated=repeated_share(graph, found),
    )


def _undivided(graph: Subgraph, propagator: Propagator, obstacle: str | None) -> Division:
    joined: dict[Value, Parts] = {value: ((0, whole(value.meta.shape)),) for value in graph.results}
    microbatches = _microbatches(propagator.backward(graph, joined), joined, count=1)
    return Division(graph.calls, microbatches, graph.results, tail=(), obstacle=obstacle)


def _microbatches(
    found: BackwardSlice, joined: dict[Value, Parts], count: int
) -> list[LazyMicrobatch]:
    microbatches = [LazyMicrobatch() for _ in range(count)]
    for call, divided in reversed(found.calls.items()):
        for index, sliced in divided.sliced:
            microbatches[index].steps.append(SlicedStep(call, sliced, divided.shares_seed))
    for value, parts in joined.items():
        for index, region in parts:
            microbatches[index].results[value] = region
    return microbatches


class _Phases:
    """Extends the body beyond the layers, as far as each micro-batch needs only what it owns."""

    def __init__(self, graph: Subgraph, ownership: Ownership, propagator: Propagator) -> None:
        self.body = set(graph.before_layers)
        self.sums: dict[Call, DividedCall] = {}  # each micro-batch computes a term of these
        self._graph = graph
        self._ownership = replace(ownership, needs=dict(ownership.needs))
        self._propagator = propagator

        whole_batch: set[Call | None] = set()  # the calls whose outputs exist only once joined
        for call in graph.calls:
            if call in self.body:
                self._assign_spare_outputs(call)
            elif any(value.call in whole_batch for value in call.inputs):
                whole_batch.add(call)
            elif any(inputs := tuple(map(self._ownership.of, call.inputs))):
                if self._continues(call, inputs) or self._is_sum(call, inputs):
                    self.body.add(call)
                if call in self.sums or call not in self.body:
                    whole_batch.add(call)
        # A call on what all micro-batches share goes with its readers.
        for call in reversed(graph.calls):
            if call in self.body:
                self.body.update(value.call for value in call.inputs if value.call)

        read = [value for call in graph.calls if call not in self.body for value in call.inputs]
        self.joined: dict[Value, Parts] = {
            value: self._owners(value)
            for value in (*read, *graph.results)
            if value.call in self.body
        }

    def _assign_spare_outputs(self, call: Call) -> None:
        """Gives owners to the outputs that no layer needs, such as an unused part of a `split`."""
        needs, outputs = self._ownership.needs, self._graph.outputs[call]
        if all(value is None or needs.get(value) for value in outputs):
            return
        inputs = tuple(map(self._ownership.of, call.inputs))
        if any(inputs) and (image := self._propagator.image(call, inputs)):
            pairs = zip(outputs, image, strict=True)
            needs.update((value, parts) for value, parts in pairs if value and not needs.get(value))

    def _continues(self, call: Call, inputs: tuple[Parts, ...]) -> bool:
        """Gives the call's outputs owners, if it keeps the micro-batches apart."""
        if (image := self._propagator.image(call, inputs)) is None:
            return False
        pairs = list(zip(self._graph.outputs[call], image, strict=True))
        if any(value and not parts and all(value.meta.shape) for value, parts in pairs):
            return False
        outputs = tuple(parts if value else () for value, parts in pairs)
        if not reads_only_own(self._propagator.divide(call, outputs), inputs):
            return False
        self._ownership.needs.update((value, parts) for value, parts in pairs if value)
        return True

    def _is_sum(self, call: Call, inputs: tuple[Parts, ...]) -> bool:
        terms = self._propagator.partial(call, inputs)
        if terms is None or not reads_only_own(terms, inputs):
            return False
        self.sums[call] = terms
        return True

    def _owners(self, value: Value) -> Parts:
        """The parts that add up to a value. The first micro-batch gives one that all share."""
        if value.call in self.sums:
            return self.sums[value.call].outputs[value.index]
        return self._ownership.of(value) or ((0, whole(value.meta.shape)),)
