"""Describes each indexing operator as a gather or a scatter, given the values of its indices.

A description is None where it would not be exact. An index that is out of range has none either, so
that the operator itself raises the error.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpipe.ir.axis_rules.axis_map import AxisMap, Label, Labels, right_aligned
from fxpipe.ir.axis_rules.operator_table import OperatorTable
from fxpipe.ir.graph import InnerTensor
from fxpipe.lazy.graph import Signature
from fxpipe.lazy.slicing.labelled import Chosen, LabelledSlicer
from fxpipe.lazy.slicing.lookups import GatherSlicer, MovedTensor, ScatterSlicer
from fxpipe.lazy.slicing.pieces import aten_of, changing
from fxpipe.lazy.slicing.slicer import SlicedCall, Slicer

Indices = Mapping[
    int, np.ndarray
]  # by their places among the inputs, as `constants.read` gives them
_MOST_PLACES = 2**24  # a larger table would cost more than it saves

# Each takes the slicer that knows no values, and the values of all indices.
LOOKUPS: OperatorTable[Callable[[Slicer, Indices], Slicer | None]] = OperatorTable()


def _moved(tensor: InnerTensor, moving: Sequence[int], shape: Any = None) -> MovedTensor:
    """`tensor` is an input, or else the output, whose index does not matter."""
    return MovedTensor(tensor.id, tensor.shape, tuple(shape or tensor.shape), tuple(moving))


def _places(coordinates: Sequence[np.ndarray], shape: Sequence[int]) -> np.ndarray | None:
    """The places in row-major order of these coordinates, which broadcast."""
    if math.prod(np.broadcast_shapes(*(along.shape for along in coordinates))) > _MOST_PLACES:
        return None
    places = np.zeros((), dtype=np.int64)
    for along, length in zip(coordinates, shape, strict=True):
        if along.size and not 0 <= along.min() <= along.max() < length:
            return None
        places = places * length + along
    return places


def _values(tensor: InnerTensor, indices: Indices) -> np.ndarray:
    return np.broadcast_to(indices[tensor.id], tensor.shape)


# Along one axis


@LOOKUPS.register("index_select embedding unfold")
def _gather_along(plain: Slicer, indices: Indices) -> Slicer | None:
    call = aten_of(plain.signature)
    given, source, output = call.arguments, call.inputs[0], call.outputs[0]
    axis = given.get("dim", given.get("dimension", 0)) % len(source.shape)
    if call.name == "unfold":
        moving = [axis, len(source.shape)]
        index = np.arange(output.shape[axis])[:, None] * given["step"] + np.arange(given["size"])
    elif call.name == "index_select":
        moving, index = [axis], _values(given["index"], indices)
    elif given["padding_idx"] < 0 and not given["scale_grad_by_freq"] and not given["sparse"]:
        moving, index = list(range(len(output.shape) - 1)), _values(given["indices"], indices)
    else:  # those options change the gradient
        return None
    if (table := _places([index], [source.shape[axis]])) is None:
        return None
    return GatherSlicer(plain, _moved(source, [axis]), _moved(output, moving), table)


@LOOKUPS.register("index_copy index_add index_fill slice_scatter select_scatter")
def _scatter_along(plain: Slicer, indices: Indices) -> Slicer | None:
    call = aten_of(plain.signature)
    given, base = call.arguments, call.inputs[0]
    axis = given["dim"] % len(base.shape)
    length, source = base.shape[axis], given.get("source", given.get("src", given.get("value")))
    if call.name == "slice_scatter":
        index = np.arange(length)[given["start"] : given["end"] : given["step"]]
    elif call.name == "select_scatter":
        index = np.array([given["index"] % length])
    else:
        index = _values(given["index"], indices).reshape(-1)
    if (writes := _places([index], [length])) is None:
        return None
    reads = np.arange(len(writes))
    if isinstance(source, InnerTensor):
        shape = [*base.shape[:axis], len(writes), *base.shape[axis + 1 :]]
        if call.name == "index_fill" or math.prod(source.shape) != math.prod(shape):
            return None
        source = _moved(source, [axis], shape)
    return ScatterSlicer(plain, _moved(base, [axis]), source, writes, reads, given.get("alpha"))


# With an index for each element


@LOOKUPS.register("gather scatter scatter_add")
def _by_element(plain: Slicer, indices: Indices) -> Slicer | None:
    call = aten_of(plain.signature)
    given, base = call.arguments, call.inputs[0]
    shape, index, rank = given["index"].shape, indices[given["index"].id], len(base.shape)
    if (
        "reduce" in given
        or given.get("sparse_grad")
        or any(len(t.shape) != rank for t in call.inputs)
    ):
        return None
    dim = given["dim"] % rank
    moving = [
        axis
        for axis in range(rank)
        if axis == dim or index.shape[axis] > 1 or len({t.shape[axis] for t in call.inputs}) > 1
    ]
    index = index.reshape([index.shape[axis] for axis in moving])
    own = np.ix_(*(np.arange(shape[axis]) for axis in moving))
    indexed = _moved(base, moving)
    coordinates = [index if axis == dim else along for axis, along in zip(moving, own, strict=True)]
    if (places := _places(coordinates, indexed.moving_shape)) is None:
        return None
    if call.name == "gather":
        return GatherSlicer(plain, indexed, _moved(call.outputs[0], moving), places)
    source = _moved(given["src"], moving) if "src" in given else given["value"]
    reads = _places(own, source.moving_shape if "src" in given else [shape[a] for a in moving])
    alpha = 1 if call.name == "scatter_add" else None
    return None if reads is None else ScatterSlicer(plain, indexed, source, places, reads, alpha)


@LOOKUPS.register("masked_scatter")
def _masked_scatter(plain: Slicer, indices: Indices) -> Slicer | None:
    """The last axes, along which the mask does not vary, take the source's elements in blocks."""
    call = aten_of(plain.signature)
    base, mask, source = call.inputs
    if base.shape != call.outputs[0].shape:
        return None
    values = indices[mask.id]
    values = values.reshape((1,) * (len(base.shape) - values.ndim) + values.shape)
    rank, count = values.ndim, math.prod(source.shape)
    while rank > 1 and values.shape[rank - 1] == 1 and not count % base.shape[rank - 1]:
        rank, count = rank - 1, count // base.shape[rank - 1]
    if math.prod(base.shape[:rank]) > _MOST_PLACES:
        return None
    writes = np.flatnonzero(np.broadcast_to(values.reshape(values.shape[:rank]), base.shape[:rank]))
    if len(writes) > count:
        return None
    blocks = _moved(source, [0], (count, *base.shape[rank:]))
    return ScatterSlicer(plain, _moved(base, range(rank)), blocks, writes, np.arange(len(writes)))


# With a tensor of coordinates for each of several axes


class _AdvancedIndex:
    """The axes of `self[indices]`, where each index is a tensor of integers."""

    def __init__(self, signature: Signature) -> None:
        self.call = aten_of(signature)
        self.base = self.call.inputs[0]
        given = enumerate(self.call.arguments["indices"])
        self.indices: dict[int, InnerTensor] = {axis: index for axis, index in given if index}
        self.index_shape = np.broadcast_shapes(*(index.shape for index in self.indices.values()))
        axes = list(self.indices)
        self.start = axes[0] if axes[-1] - axes[0] + 1 == len(axes) else 0

    def result(self, of_base: Sequence[Any], of_index: Sequence[Any]) -> tuple[Any, ...]:
        """Arranges what is said about each axis of the base and the index as the result's axes."""
        others = [item for axis, item in enumerate(of_base) if axis not in self.indices]
        return (*others[: self.start], *of_index, *others[self.start :])


@LOOKUPS.register("index _unsafe_index index_put _unsafe_index_put")
def _advanced(plain: Slicer, indices: Indices) -> Slicer | None:
    if _has_masks(plain.signature):
        return None
    layout = _AdvancedIndex(plain.signature)
    given, base = layout.call.arguments, _moved(layout.base, list(layout.indices))
    coordinates = []
    for axis, tensor in layout.indices.items():
        index = indices[tensor.id]
        coordinates.append(np.where(index < 0, index + base.shape[axis], index))
    places = _places(coordinates, base.moving_shape)
    if places is None or math.prod(layout.index_shape) > _MOST_PLACES:
        return None
    moving = range(layout.start, layout.start + len(layout.index_shape))
    if "values" not in given:
        return GatherSlicer(plain, base, _moved(layout.call.outputs[0], moving), places)
    rank = len(layout.result(base.shape, layout.index_shape))
    shape = ((1,) * rank + given["values"].shape)[len(given["values"].shape) :]
    source = MovedTensor(given["values"].id, given["values"].shape, shape, tuple(moving))
    writes = np.broadcast_to(places, layout.index_shape)
    return ScatterSlicer(
        plain, base, source, writes, source.ids(), 1 if given["accumulate"] else None
    )


class AdvancedIndexSlicer(LabelledSlicer):
    """For `index` and `index_put` with indices that are not known, such as the result of `topk`.

    An index in `counting` is known to be `arange` of the axis that it indexes, as the first is in
    `x[arange(len(x)), best]`. So the call loops over that axis too.
    """

    def __init__(self, signature: Signature, counting: Sequence[int] = ()) -> None:
        layout = _AdvancedIndex(signature)
        is_read = "values" not in layout.call.arguments
        base: list[Label | None] = [
            None if axis in layout.indices else axis for axis in range(len(layout.base.shape))
        ]
        for axis, index in layout.indices.items():
            if index.id in counting:
                base[axis] = int(np.argmax(index.shape)) - len(index.shape)
        of_index = right_aligned(len(layout.index_shape))
        result = layout.result(base, of_index)
        labels: dict[int, Labels] = {layout.base.id: tuple(base)}
        for tensor in layout.call.inputs[1:]:
            own = of_index if tensor in layout.indices.values() else result
            labels[tensor.id] = ((None,) * len(tensor.shape) + own)[len(own) :]
        inputs = tuple(labels[tensor.id] for tensor in layout.call.inputs)
        axis_map = AxisMap(inputs, (result if is_read else tuple(base),))
        super().__init__(signature, axis_map.with_broadcasting(layout.call))
        self._counting = counting

    def restricted(self, chosen: Chosen) -> SlicedCall:
        inputs, outputs, run = super().restricted(chosen)
        for index in self._counting:
            run = changing(run, index, _counted)
        return SlicedCall(inputs, outputs, run)


def _counted(like: Tensor) -> Tensor:
    return torch.arange(like.numel(), device=like.device).view_as(like)


def advanced_index_slicer(signature: Signature, indices: Indices) -> Slicer:
    """`indices` has the values of those that are constants."""
    call = aten_of(signature)
    if _has_masks(signature):
        return _masked_write_slicer(signature)
    lengths = call.inputs[0].shape
    counting: dict[int, int] = {}  # by the axis of the result that each counts along
    for axis, index in enumerate(call.arguments["indices"]):
        if not index or index.id not in indices or max(index.shape, default=0) != lengths[axis]:
            continue
        if np.array_equal(_values(index, indices).ravel(), np.arange(lengths[axis])):
            counting[int(np.argmax(index.shape)) - len(index.shape)] = index.id
    return AdvancedIndexSlicer(signature, list(counting.values()))


def _has_masks(signature: Signature) -> bool:
    indices = filter(None, aten_of(signature).arguments["indices"])
    return any(index.dtype in (torch.bool, torch.uint8) for index in indices)


def _masked_write_slicer(signature: Signature) -> Slicer:
    """`x[mask] = number` is pointwise."""
    call = aten_of(signature)
    *skipped, mask = call.arguments["indices"]
    values = call.arguments.get("values")
    if any(skipped) or not mask or not values or math.prod(values.shape) != 1:
        return Slicer(signature)
    axes = tuple(range(len(call.inputs[0].shape)))
    inputs = axes, axes[len(skipped) :][: len(mask.shape)], (None,) * len(values.shape)
    return LabelledSlicer(signature, AxisMap(inputs, (axes,)))
