"""Carries parts through calls: backward to what they need, and forward to what they give."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple, TypeVar

from fxpipe.lazy.division.parts import Parts, are_disjoint, as_partition, merge, total_size
from fxpipe.lazy.division.subgraph import Subgraph
from fxpipe.lazy.graph import Call, Value
from fxpipe.lazy.regions import Region, contains, size_of, whole
from fxpipe.lazy.slicing.slicer import Regions, SlicedCall, Slicer
from fxpipe.lazy.slicing.table import slicer_for

T = TypeVar("T")


class DividedCall(NamedTuple):
    """One call, for all the micro-batches that run it."""

    sliced: Sequence[tuple[int, SlicedCall]]
    inputs: tuple[Parts, ...]  # that they need
    outputs: tuple[Parts, ...]  # that they compute
    repeated: int  # the elements that they compute beyond the size of the outputs
    shares_seed: bool = False

    @classmethod
    def of(cls, slicer: Slicer, sliced: Sequence[tuple[int, SlicedCall]]) -> DividedCall:
        signature = slicer.signature
        inputs = _by_tensor([(i, call.inputs) for i, call in sliced], len(signature.inputs))
        outputs = _by_tensor([(i, call.outputs) for i, call in sliced], len(signature.outputs))
        size = sum(math.prod(meta.shape) for meta in signature.outputs)
        return cls(sliced, inputs, outputs, max(sum(map(total_size, outputs)) - size, 0))


@dataclass
class BackwardSlice:
    """All that the micro-batches compute and need, for their parts of some values."""

    needs: dict[Value, Parts]
    calls: dict[Call, DividedCall] = field(default_factory=dict)  # the latest first


class Propagator:
    """Asks the slicers, once for each distinct call and distinct parts. It lasts for one graph."""

    def __init__(self) -> None:
        self.slicer = cache(slicer_for)
        self._divide = cache(_divide)
        self._image = cache(_image)

    def backward(
        self,
        graph: Subgraph,
        wanted: Mapping[Value, Parts],
        sums: Mapping[Call, DividedCall] | None = None,
    ) -> BackwardSlice:
        """Slices the graph backward. The calls in `sums` have been divided already."""
        found = BackwardSlice(dict(wanted))
        needs, sums = found.needs, sums or {}
        for call in reversed(graph.calls):
            outputs = tuple(
                [needs.get(value, ()) if value else () for value in graph.outputs[call]]
            )
            if not any(outputs):
                continue
            divided = found.calls[call] = sums.get(call) or self.divide(call, outputs)
            for value, parts in zip(call.inputs, divided.inputs, strict=True):
                if value.call:
                    needs[value] = merge(needs.get(value, ()), parts)
            # An output that comes along with the others goes where they do.
            for output, parts in zip(graph.outputs[call], divided.outputs, strict=True):
                if output:
                    needs.setdefault(output, parts)
        return found

    def divide(self, call: Call, outputs: tuple[Parts, ...]) -> DividedCall:
        """The call, sliced so that each micro-batch computes its parts of the outputs."""
        return self._divide(self.slicer(call), outputs)

    def image(self, call: Call, inputs: tuple[Parts, ...]) -> tuple[Parts, ...] | None:
        """Partitions of the outputs that go with these of the inputs, if there are any."""
        return self._image(self.slicer(call), inputs)

    def partial(self, call: Call, inputs: tuple[Parts, ...]) -> DividedCall | None:
        """The call as a sum of one term for each micro-batch, if it is one."""
        slicer = self.slicer(call)
        terms = _for_each_owner(slicer, inputs, slicer.partial)
        return DividedCall.of(slicer, terms) if terms else None


def reads_only_own(divided: DividedCall, owned: Sequence[Parts]) -> bool:
    """Whether each micro-batch needs just its own part of every input that has owners."""
    for needed, parts in zip(divided.inputs, owned, strict=True):
        if not parts or needed == parts:
            continue
        own = dict(parts)
        for microbatch, region in needed:
            if size_of(region) and not (microbatch in own and contains(own[microbatch], region)):
                return False
    return True


def _divide(slicer: Slicer, outputs: tuple[Parts, ...]) -> DividedCall:
    signature = slicer.signature
    # Micro-batches that need the same random numbers must draw them alike.
    shares_seed = signature.random and not all(map(are_disjoint, outputs))
    everything = tuple(whole(meta.shape) for meta in signature.outputs)
    slice_for = cache(slicer.slice)
    sliced = [
        (microbatch, slice_for(everything if shares_seed else regions))
        for microbatch, regions in _by_microbatch(outputs)
    ]
    return DividedCall.of(slicer, sliced)._replace(shares_seed=shares_seed)


def _image(slicer: Slicer, inputs: tuple[Parts, ...]) -> tuple[Parts, ...] | None:
    shapes = [meta.shape for meta in slicer.signature.outputs]
    owners = {microbatch for parts in inputs for microbatch, _ in parts}
    if len(owners) == 1:  # such as a call on one image
        (owner,) = owners
        return tuple(((owner, whole(shape)),) for shape in shapes)
    images = _by_tensor(_for_each_owner(slicer, inputs, slicer.image), len(shapes))
    outputs = tuple(map(as_partition, images, shapes))
    return outputs if any(outputs) else None


def _for_each_owner(
    slicer: Slicer, inputs: tuple[Parts, ...], ask: Callable[[Regions], T | None]
) -> list[tuple[int, T]]:
    """The answer for each micro-batch that owns some of the inputs. None at all if one fails."""
    answers = []
    for microbatch, regions in _by_microbatch(inputs):
        owned: list[Region | None] = []
        for region, parts, meta in zip(regions, inputs, slicer.signature.inputs, strict=True):
            if region is None and parts:  # others own all of it
                if not meta.shape:
                    return []
                region = whole(0 for _ in meta.shape)
            owned.append(region)
        if (answer := ask(tuple(owned))) is None:
            return []
        answers.append((microbatch, answer))
    return answers


def _by_microbatch(tensors: Sequence[Parts]) -> Iterator[tuple[int, Regions]]:
    """Each micro-batch that has a part of any of the tensors, with its region of each."""
    regions = list(map(dict, tensors))
    for microbatch in sorted(set().union(*regions)):
        yield microbatch, tuple(each.get(microbatch) for each in regions)


def _by_tensor(microbatches: Sequence[tuple[int, Regions]], count: int) -> tuple[Parts, ...]:
    """The inverse of `_by_microbatch`, for `count` tensors."""
    return tuple(
        tuple((i, region) for i, regions in microbatches if (region := regions[index]) is not None)
        for index in range(count)
    )
