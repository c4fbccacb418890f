"""Slices the calls that read or write elements at places which are known on the host.

Each tensor's *moving* axes count as one flat axis, along which a table gives the places. Its other
axes, such as the features, line up with those of the output in order, and cost the table nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fxpipe.lazy.graph import Signature
from fxpipe.lazy.regions import Region, as_array, positions_of, shape_of, size_of
from fxpipe.lazy.slicing.constants import HostArray
from fxpipe.lazy.slicing.pieces import (
    Index,
    PartSlicer,
    aten_of,
    closure,
    compact,
    filled,
    flat_positions,
    no_part,
    on_contiguous,
    on_device,
    only,
    pick,
    with_arguments,
)
from fxpipe.lazy.slicing.reshapes import reshaping, same_elements
from fxpipe.lazy.slicing.slicer import Regions, SlicedCall, Slicer


@dataclass(frozen=True)
class MovedTensor:
    """An input or the output of a call. `shape` may be a reshape of its own `true_shape`."""

    index: int  # among the inputs or the outputs
    true_shape: tuple[int, ...]
    shape: tuple[int, ...]
    moving: tuple[int, ...]  # ascending

    @property
    def moving_shape(self) -> tuple[int, ...]:
        return tuple(self.shape[axis] for axis in self.moving)

    @property
    def others(self) -> list[int]:
        return [axis for axis in range(len(self.shape)) if axis not in self.moving]

    def ids(self) -> np.ndarray:
        """Numbers the places along the flat axis."""
        return np.arange(math.prod(self.moving_shape)).reshape(self.moving_shape)

    def split(self, region: Region) -> tuple[np.ndarray, Region]:
        """A region of `shape` as its places along the flat axis, and its other positions."""
        flat = flat_positions(tuple(region[axis] for axis in self.moving), self.moving_shape)
        return as_array(flat), tuple(region[axis] for axis in self.others)

    def merge(self, moving: Region, others: Region) -> Region:
        """The region of `shape` with these positions. It broadcasts where it has size 1."""
        positions = dict(zip(self.moving, moving, strict=True))
        for axis, own in zip(self.others, others, strict=True):
            positions[axis] = own if self.shape[axis] > 1 else range(1)
        return tuple(positions[axis] for axis in range(len(self.shape)))

    def flatten(self, piece: Tensor, at: int) -> Tensor:
        """A piece of `shape`, with its flat axis after `at` of the others."""
        others = self.others
        piece = piece.permute([*others[:at], *self.moving, *others[at:]])
        return piece.flatten(at, at + len(self.moving) - 1) if self.moving else piece.unsqueeze(at)

    def unflatten(self, flat: Tensor, at: int, region: Region) -> Tensor:
        order = [*self.others[:at], *self.moving, *self.others[at:]]
        piece = flat.reshape([len(region[axis]) for axis in order])
        return piece.permute(np.argsort(order).tolist())

    def read(self, places: Index, others: Region, at: int) -> tuple[Region, Callable[..., Tensor]]:
        """The region that has these places, and a function from its piece to them, flattened."""
        moving, within = closure(places, self.moving_shape)
        needed, convert = reshaping(self.true_shape, self.shape, self.merge(moving, others))
        return needed, lambda piece: pick(self.flatten(convert(piece), at), at, within)

    def following(self, source: MovedTensor, table: np.ndarray, owned: Region) -> Regions | None:
        """The image of a region of `source`, where `table` has the source of each place."""
        if not size_of(owned):
            return no_part([self.true_shape])
        region = same_elements(owned, source.true_shape, source.shape)
        if region is None:
            return None
        owned_places, others = source.split(region)
        places = np.flatnonzero(np.isin(table, owned_places))
        if not len(places):
            return no_part([self.true_shape])
        moving, _ = closure(compact(places), self.moving_shape)
        if size_of(moving) > len(places):
            return None
        others = tuple(
            positions if source.shape[axis] > 1 else range(self.shape[own])
            for positions, axis, own in zip(others, source.others, self.others, strict=True)
        )
        found = same_elements(self.merge(moving, others), self.shape, self.true_shape)
        return None if found is None else (found,)


class GatherSlicer(PartSlicer):
    """Place `i` of the output is place `table[i]` of the source. `plain` follows the indices."""

    def __init__(
        self, plain: Slicer, source: MovedTensor, output: MovedTensor, table: np.ndarray
    ) -> None:
        super().__init__(plain.signature)
        self._plain, self._source, self._output = plain, source, output
        self._table = np.broadcast_to(table, output.moving_shape).ravel()

    def slice_nonempty(self, wanted: Regions) -> SlicedCall:
        source, output = self._source, self._output
        region, convert = reshaping(output.shape, output.true_shape, wanted[0] or ())
        places, others = output.split(region)
        at = min(output.moving, default=0)
        needed, read = source.read(compact(self._table[places]), others, at)

        def run(pieces: Sequence[Any], _: torch.device) -> list[Tensor]:
            return [convert(output.unflatten(read(pieces[source.index]), at, region))]

        return SlicedCall(only(len(self.signature.inputs), {source.index: needed}), wanted, run)

    def image(self, owned: Regions) -> Regions | None:
        if (region := owned[self._source.index]) is None:
            return self._plain.image(owned)
        return self._output.following(self._source, self._table, region)


class ScatterSlicer(PartSlicer):
    """The output is `base`, with place `reads[i]` of the source written to place `writes[i]`.

    The source may be a number. With `alpha`, that multiple of it is added to what is there.
    """

    def __init__(
        self,
        plain: Slicer,
        base: MovedTensor,
        source: Any,
        writes: np.ndarray,
        reads: np.ndarray,
        alpha: Any = None,
    ) -> None:
        super().__init__(plain.signature)
        self._base, self._source, self._alpha = base, source, alpha
        self._writes, self._reads = (each.ravel() for each in np.broadcast_arrays(writes, reads))

    def slice_nonempty(self, wanted: Regions) -> SlicedCall:
        base, source, alpha, region = self._base, self._source, self._alpha, wanted[0] or ()
        count, dtype = len(self.signature.inputs), self.signature.outputs[0].dtype
        places, others = base.split(region)
        is_inside = np.isin(self._writes, places)
        if not is_inside.any():
            kept = only(count, {base.index: region})
            return SlicedCall(kept, wanted, lambda pieces, _: [pieces[base.index]])
        writes = compact(np.searchsorted(places, self._writes[is_inside]))
        reads, at = self._reads[is_inside], min(base.moving, default=0)
        inputs: dict[int, Region | None] = {base.index: region}
        if alpha is None and len(positions_of(np.asarray(writes))) == len(writes) == len(places):
            del inputs[base.index]  # all of it is overwritten
            reads, writes = reads[np.argsort(writes)], range(len(places))
        if isinstance(source, MovedTensor):
            inputs[source.index], read = source.read(compact(reads), others, at)
        elif base.index not in inputs:
            return filled(self.signature, wanted, source)
        shape = [*shape_of(others[:at]), len(writes), *shape_of(others[at:])]

        def run(pieces: Sequence[Any], device: torch.device) -> list[Tensor]:
            if isinstance(source, MovedTensor):
                flat = read(pieces[source.index]).to(device, dtype).expand(shape)
            else:
                flat = torch.full((), source, dtype=dtype, device=device).expand(shape)
            if base.index in inputs:
                flat = _write(base.flatten(pieces[base.index], at), at, writes, flat, alpha)
            return [base.unflatten(flat, at, region)]

        return SlicedCall(only(count, inputs), wanted, run)

    def image(self, owned: Regions) -> Regions | None:
        base, source = self._base, self._source
        if owned[base.index] is not None:
            return (owned[base.index],)
        if not isinstance(source, MovedTensor) or (region := owned[source.index]) is None:
            return None
        if not len(self._writes):
            return None
        table = np.full(base.moving_shape, -1)
        table.reshape(-1)[self._writes] = self._reads
        return base.following(source, _without_gaps(table).ravel(), region)


class BagSlicer(PartSlicer):
    """For `embedding_bag`, whose constant `offsets` say which indices each of its rows combines.

    Its other outputs serve only its backward pass, and are left out unless they are wanted.
    """

    def __init__(self, signature: Signature, offsets: HostArray) -> None:
        super().__init__(signature)
        self._given = given = aten_of(signature).arguments
        ends = np.append(
            np.broadcast_to(offsets.array, given["offsets"].shape), given["indices"].shape
        )
        self._lengths = np.diff(ends[: signature.outputs[0].shape[0] + 1])

    def slice_nonempty(self, wanted: Regions) -> SlicedCall:
        given, everything = self._given, Slicer.slice(self, wanted)
        if wanted[0] is None or any(region is not None for region in wanted[1:]):
            return everything
        bags = as_array(wanted[0][0])
        bag_of_index = np.repeat(np.arange(len(self._lengths)), self._lengths)
        own = positions_of(np.flatnonzero(np.isin(bag_of_index, bags)))
        offsets = np.append(0, self._lengths[bags].cumsum())
        inputs = list(everything.inputs)
        inputs[given["offsets"].id] = None
        for tensor in filter(None, (given["indices"], given["per_sample_weights"])):
            inputs[tensor.id] = (own,)
        combine = on_contiguous(with_arguments(self.signature, include_last_offset=True).run)

        def run(pieces: Sequence[Any], device: torch.device) -> list[Tensor | None]:
            pieces = list(pieces)
            pieces[given["offsets"].id] = on_device(offsets, device).to(given["indices"].dtype)
            return [combine(pieces, device)[0], *(None for _ in wanted[1:])]

        output = wanted[0][0], range(self.signature.outputs[0].shape[1])
        return SlicedCall(tuple(inputs), only(len(wanted), {0: output}), run)


def _write(flat: Tensor, axis: int, places: Index, values: Tensor, alpha: Any) -> Tensor:
    if alpha is not None:
        return flat.index_add(axis, on_device(places, flat.device), values, alpha=alpha)
    if isinstance(places, range) and not flat.is_complex():  # for which it has no gradient
        return flat.slice_scatter(values, axis, places.start, places.stop)
    return flat.index_copy(axis, on_device(places, flat.device), values)


def _without_gaps(table: np.ndarray) -> np.ndarray:
    """Fills each -1 from the nearest entry before it, or else after it. The last axis goes first,
    so that padding stays with its row."""
    for axis in reversed(range(table.ndim)):
        table = np.moveaxis(table, axis, -1)
        is_known = table >= 0
        before = np.maximum.accumulate(np.where(is_known, np.arange(table.shape[-1]), 0), axis=-1)
        nearest = np.maximum(before, is_known.argmax(-1)[..., None])
        table = np.moveaxis(np.take_along_axis(table, nearest, -1), -1, axis)
    return table
