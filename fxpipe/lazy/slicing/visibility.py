"""`Visibility`: which keys each query of an attention sees, as a summary of its mask."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fxpipe.lazy.regions import Positions, Region, as_array, positions_of
from fxpipe.lazy.slicing.constants import HostArray, unexpanded
from fxpipe.lazy.slicing.slicer import Documents

_CHUNK = 2**24  # elements of a mask that are examined at once
_BLOCK = 128  # keys that are counted in one byte


@dataclass(frozen=True)
class Visibility:
    """For each query, a span of keys outside of which all of its weights are exactly zero."""

    shape: tuple[int, ...]  # of the queries: that of the scores without its last axis
    # Broadcasts to [4, *shape]: the span's start and stop; whether the mask does nothing but select
    # that span; and whether it hides every key, which a finite penalty makes all alike.
    table: HostArray
    shared: range = range(0)  # more keys, which every query sees

    def spans(self, queries: Region) -> np.ndarray:
        """The table for a region of the queries."""
        table = self.table.array
        for axis, positions in enumerate(queries, start=1):
            if table.shape[axis] > max(len(positions), 1):
                table = table.take(as_array(positions), axis)
        return table

    def keys(self, queries: Region) -> Positions:
        """The keys that any of these queries sees. For those that see none, any key will do."""
        start, stop = self.spans(queries)[:2].reshape(2, -1)
        ended = np.bincount(stop)
        seen = np.flatnonzero(np.cumsum(np.bincount(start, minlength=len(ended)) - ended))
        seen = seen if len(seen) else start[:1]
        return positions_of(np.concatenate([seen, as_array(self.shared)]))

    def broadcast_to(self, shape: tuple[int, ...]) -> Visibility:
        table = self.table.array
        padded = table.reshape(4, *[1] * (len(shape) - len(self.shape)), *table.shape[1:])
        return replace(self, shape=shape, table=HostArray(padded))

    def reshaped(self, shape: tuple[int, ...]) -> Visibility:
        if shape == self.shape:
            return self
        table = np.broadcast_to(self.table.array, (4, *self.shape)).reshape(4, *shape)
        return replace(self, shape=shape, table=HostArray(_collapsed(table)))

    def documents(self) -> Documents | None:
        """For self-attention, whose output has the axes of the scores."""
        table, length, leading = self.table.array, self.shape[-1], self.shape[:-1]
        if table.shape[-1] != length:
            return None
        varying = [axis for axis in range(len(leading)) if table.shape[axis + 1] > 1]
        row_axis = varying[0] if varying else 0 if len(leading) > 1 else None
        rows = leading[row_axis] if row_axis is not None else 1
        table = np.moveaxis(table, row_axis + 1, 1) if row_axis else table
        start, stop, _, is_blind = table.reshape(4, rows if varying else 1, -1, length)
        # A query that is masked out is padding, which stays with the document before it.
        start = np.where(is_blind, length, start).min(1)
        stop = np.where(is_blind, 0, stop).max(1)
        latest = np.maximum.accumulate(stop, axis=1)[:, :-1]
        earliest = np.minimum.accumulate(start[:, ::-1], axis=1)[:, ::-1][:, 1:]
        cuts = np.arange(1, length)
        is_cut = (latest > 0) & (latest <= cuts) & (earliest >= cuts) & (stop[:, 1:] > 0)
        if not is_cut.any():
            return None
        offsets = [np.array([0, *cuts[row], length]) for row in is_cut]
        return Documents(row_axis, len(leading), offsets * (rows // len(offsets)))


def summarise(mask: Tensor, shape: tuple[int, ...], gap: float = 0) -> Visibility | None:
    """For a mask that broadcasts to scores of this shape. None if it treats all keys alike.

    A boolean mask is true for the visible keys. An additive one hides those that lie `gap` or more
    below their query's highest. It is examined on its own device, with one wait for that.
    """
    mask = unexpanded(mask)
    if mask.shape[-1] == 1:
        return None
    chunks = mask.flatten(0, -2).split(max(_CHUNK // shape[-1], 1))
    table = torch.cat([_table(chunk, gap) for chunk in chunks], dim=1).cpu().numpy()
    table = table.reshape(4, *mask.shape[:-1])
    own_key = np.arange(table.shape[-1]).clip(max=shape[-1] - 1)
    table[:2] = np.where(table[1] > table[0], table[:2], own_key)  # an empty span, in its document
    return Visibility(shape[:-1], HostArray(_collapsed(table)))


def _table(rows: Tensor, gap: float) -> Tensor:
    """The table of a `Visibility`, for a matrix that has each query's mask."""
    if rows.dtype == torch.bool:
        start, stop, count = _extent(rows)
        is_blind = count == 0
    else:
        highest = rows.amax(1).to(torch.promote_types(rows.dtype, torch.float32))
        is_hidden = rows <= (highest - gap).to(rows.dtype)[:, None]
        start, stop, _ = _extent(is_hidden.logical_not_())
        count = _block_counts(rows == 0).sum(1) * (highest == 0)
        is_blind = highest <= -gap
    is_plain = (count > 0) & (count == stop - start)
    return torch.stack([start, stop, is_plain.long(), is_blind.long()])


def _extent(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Where each row's true entries start and stop, and their number.

    `argmax` and wide sums are slow, so they see only the blocks' counts, and one block at each end.
    """
    counts = _block_counts(rows)
    has_any, within = counts.clamp(max=1), torch.arange(_BLOCK, device=rows.device)

    def first_true(block: Tensor, order: Tensor) -> Tensor:
        keys = (block * _BLOCK + order).clamp(max=rows.shape[1] - 1)
        return keys.gather(1, rows.gather(1, keys).view(torch.uint8).argmax(1, keepdim=True))[:, 0]

    start = first_true(has_any.argmax(1, keepdim=True), within)
    last_block = counts.shape[1] - 1 - has_any.flip(1).argmax(1, keepdim=True)
    stop, count = first_true(last_block, within.flip(0)) + 1, counts.sum(1)
    return start, torch.where(count > 0, stop, start), count


def _block_counts(rows: Tensor) -> Tensor:
    blocks = rows.shape[1] // _BLOCK
    full, rest = rows.view(torch.uint8).tensor_split([blocks * _BLOCK], dim=1)
    parts = full.unflatten(1, (blocks, _BLOCK)), rest[:, None]
    return torch.cat([part.sum(2, dtype=torch.uint8) for part in parts], dim=1)


def _collapsed(table: np.ndarray) -> np.ndarray:
    """A copy with size 1 along each axis of the queries along which it does not vary."""
    for axis in range(1, table.ndim):
        first = table.take([0], axis)
        table = first if (table == first).all() else table
    return np.array(table)
