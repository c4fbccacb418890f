"""`Division`: what each micro-batch runs, and what runs once on their joined results."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fxpipe.lazy.graph import Call, Value
from fxpipe.lazy.regions import Region
from fxpipe.lazy.slicing.slicer import SlicedCall


class SlicedStep(NamedTuple):
    """One call of the body, for one micro-batch.

    It reads `take(piece, held, sliced.inputs[i])` of each input. `held` is the region that the
    micro-batch has computed, or all of a source.
    """

    call: Call
    sliced: SlicedCall
    # A random call that several micro-batches need. Each computes all of it, from the same seed.
    shares_seed: bool = False


@dataclass
class LazyMicrobatch:
    """The calls of one micro-batch, in order. It reads nothing that another has computed."""

    steps: list[SlicedStep] = field(default_factory=list)
    # Its part of each joined value, which lies within the region that its call has computed.
    results: dict[Value, Region] = field(default_factory=dict)


@dataclass
class Division:
    """A graph, sorted into a body that runs in micro-batches and a tail that runs once.

    A joined value is `regions.join` of the micro-batches' pieces, and is zero if there are none.
    """

    body: Sequence[Call]  # with those that no micro-batch needs, whose weights' gradients are zero
    microbatches: Sequence[LazyMicrobatch]  # none if there is no body
    joined: Sequence[Value]  # the values of the body that the tail or the caller reads
    tail: Sequence[Call]
    most: int = 1  # micro-batches that the batch has rows or documents for
    obstacle: str | None = None  # why there is only one, naming the module and the line
    repeated: float = 0.0  # the layers' work that is done more than once, as a share of their work
