"""Reads a dense attention mask a few rows at a time, to find the keys that it shows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.annotations import Batching
from fxpipe.ir.graph import LateBound, value
from fxpipe.ir.layouts import BatchShard
from fxpipe.ir.rematerialization import Rematerialization
from fxpipe.ir.sizes import numel
from fxpipe.passes.unpad.masks import shape_argument

# Each chunk costs some twenty kernel launches, so there are only a few, unless that would make them
# too large. A small mask is not worth dividing.
_CHUNKS = 8
_MIN_CHUNK_ELEMENTS = 2**16
_MAX_CHUNK_ELEMENTS = 2**26


class ChunkedMaskReader:
    """The target of a node that calls `visible_keys` or `reachable_keys` on chunks of a mask.

    A mask that the stages rematerialize is rematerialized here too, for one chunk at a time.
    """

    def __init__(
        self,
        func: Callable[..., Tensor],
        mask: Node,
        rematerialization: Rematerialization,
        batching: Batching,
    ) -> None:
        self.func = func
        self.__name__ = func.__name__
        self.mask = mask
        self._batching = batching
        self._recipe = None
        rows_first = len(value(mask).shape) == 4 and batching.layouts.get(mask) == BatchShard(0)
        if rows_first and mask in rematerialization.nodes:
            self._recipe = rematerialization.recipe(mask)
        self._inputs = self._recipe.inputs if self._recipe else [mask]
        self._symbols = [*batching.sizes.independent, *batching.sizes.numbers]

    def arguments(self) -> tuple[Any, ...]:
        """What the node takes in place of the mask: tensors, the step's sizes, and the device."""
        return tuple(self._inputs), shape_argument(self._symbols), LateBound.DEVICE

    def __call__(
        self,
        arguments: Sequence[Any],
        true_hides: bool,
        dtype: torch.dtype,
        shape: tuple[int, int],
        *queries: Tensor,
    ) -> Tensor:
        tensors, symbol_values, device = arguments
        sizes, symbol = self._batching.sizes, self._batching.symbol
        names = (each.name for each in self._symbols)
        point = sizes.vary(sizes.hints, dict(zip(names, symbol_values, strict=True)))
        inputs = dict(zip(self._inputs, tensors, strict=True))
        sequences, keys = shape
        # One row of the batch may be several sequences, as the choices of a question are.
        rows = point[symbol.name] if self._recipe and symbol is not None else sequences
        sequences_per_row = sequences // rows
        row_size = sequences_per_row * numel(value(self.mask).shape[-3:], point)
        chunk_size = min(max(rows * row_size // _CHUNKS, _MIN_CHUNK_ELEMENTS), _MAX_CHUNK_ELEMENTS)
        rows_per_chunk = max(chunk_size // row_size, 1)

        found = []
        for start in range(0, rows, rows_per_chunk):
            stop = min(start + rows_per_chunk, rows)
            if self._recipe:
                mask = self._recipe.compute(inputs, point, range(start, stop), device)
            else:
                mask = inputs[self.mask]
                if mask.dim() == 4 and len(mask) > 1:
                    mask = mask[start:stop]
            own_shape = (stop - start) * sequences_per_row, keys
            own_queries = (tokens.view(rows, -1)[start:stop] for tokens in queries)
            found.append(self.func(mask, true_hides, dtype, own_shape, *own_queries))
            del mask  # before the next is built
        return torch.cat(found)
