"""What an axis rule says about one call: a label for every axis of its inputs and outputs."""

from __future__ import annotations

import enum
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace

from fxpipe.ir.graph import AtenCall, InnerTensor, leaves_of

Label = str | int
Labels = tuple[Label | None, ...]  # one for each axis of a tensor; None if it must stay whole


class Reduction(enum.Enum):
    """How an output that lacks a label combines the positions along the axes that have it."""

    SUM = "their sum"
    MEAN = "their mean"
    CONTRACTION = "a sum of products, as in a matrix product, plus the inputs that lack the label"


@dataclass(frozen=True)
class AxisMap:
    """Labels the axes of a call as an einsum does. A matrix product is `m k, k n -> m n`.

    The call loops over each label: position `i` of an output's axis depends only on position `i` of
    the inputs' axes with the same label, and on all of the inputs that lack it. So the call can run
    on any piece of those axes. An axis labelled None must stay whole.
    """

    inputs: tuple[Labels, ...]  # in the order of `AtenCall.inputs`
    outputs: tuple[Labels, ...]
    reductions: Mapping[Label, Reduction] = field(default_factory=dict)
    # The outputs that do not depend on the labels which they lack, such as a kernel's RNG seed.
    auxiliary_outputs: Container[int] = ()

    def with_broadcasting(self, call: AtenCall) -> AxisMap:
        """Removes the label from each input axis of size 1 that is broadcast to a larger size."""
        tensors = zip((*call.inputs, *call.outputs), (*self.inputs, *self.outputs), strict=True)
        larger = {
            label
            for tensor, labels in tensors
            for label, size in zip(labels, tensor.shape, strict=True)
            if size != 1
        }
        inputs = (
            tuple(
                None if size == 1 and label in larger else label
                for label, size in zip(labels, tensor.shape, strict=True)
            )
            for tensor, labels in zip(call.inputs, self.inputs, strict=True)
        )
        return replace(self, inputs=tuple(inputs))


class AxisRule:
    """Describes the axes of an operator. This base class keeps every axis whole.

    Any rule gives the operator micro-batches. With `tensor_parallel`, calls may also run on the
    shards of tensor ranks. That asks more of the operator, since a rank makes the model's own
    Python call: no argument may state the size of a labelled axis, or be inferred from it.
    """

    copies_elements = False  # whether each element of an output is an element of the first input
    argument_names: frozenset[str] = frozenset()  # those that the rule refers to

    def __init__(self, *, tensor_parallel: bool = False) -> None:
        self.tensor_parallel = tensor_parallel

    def axis_map(self, call: AtenCall) -> AxisMap:
        return AxisMap(tuple(map(whole, call.inputs)), tuple(map(whole, call.outputs)))


def whole(tensor: InnerTensor) -> Labels:
    """The labels of a tensor that must stay whole."""
    return (None,) * len(tensor.shape)


def padded(labels: Iterable[Label | None], tensor: InnerTensor) -> Labels:
    """`labels` for the first axes of a tensor, and None for the rest."""
    return (*labels, *whole(tensor))[: len(tensor.shape)]


def right_aligned(count: int) -> Labels:
    """Labels for `count` axes that line up with others by their ends, as in broadcasting."""
    return tuple(range(-count, 0))


def named_inputs(call: AtenCall) -> list[tuple[str, InnerTensor]]:
    """`call.inputs`, each with the name of the argument that holds it."""
    arguments = call.arguments.items()
    return [(name, tensor) for name, item in arguments for tensor in leaves_of(item, InnerTensor)]


def named_axes(call: AtenCall) -> set[int]:
    """The axes of the first input that a call is told to work along. Naming none means all."""
    rank = max(len(call.inputs[0].shape), 1)
    return {axis % rank for axis in call.named_axes} or set(range(rank))
