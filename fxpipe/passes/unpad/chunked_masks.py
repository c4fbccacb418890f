"""Reads an attention mask a few rows at a time, to find the tokens that it shows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.graph import LateBound, value
from fxpipe.ir.layouts import BatchShard
from fxpipe.ir.rematerialization import Rematerialization
from fxpipe.ir.sizes import numel
from fxpipe.passes.batch_dim.analysis import Batching
from fxpipe.passes.unpad.masks import sized

# Each chunk costs some twenty kernel launches, so there are only a few, unless that would make them
# too large. A small mask is not worth dividing.
_CHUNKS = 8
_SMALLEST, _LARGEST = 2**16, 2**26  # elements


class ChunkedMaskReader:
    """The target of a node that calls `masks.visible` or `masks.reached` on chunks of a mask.

    A mask that the stages rematerialize is rematerialized here too, for one chunk at a time.
    """

    def __init__(
        self, func: Callable[..., Tensor], mask: Node, large: Rematerialization, batching: Batching
    ) -> None:
        self.func, self.__name__, self.mask, self._batching = func, func.__name__, mask, batching
        leads_with_rows = len(value(mask).shape) == 4 and batching.layouts.get(mask) == BatchShard(
            0
        )
        self._recipe = large.recipe(mask) if mask in large.nodes and leads_with_rows else None
        self._inputs = self._recipe.inputs if self._recipe else [mask]
        self._symbols = [*batching.sizes.independent, *batching.sizes.numbers]

    def arguments(self) -> tuple[Any, ...]:
        """What the node takes in place of the mask."""
        return tuple(self._inputs), sized(self._symbols), LateBound.DEVICE

    def __call__(
        self,
        given: Sequence[Any],
        bars: bool,
        dtype: torch.dtype,
        shape: tuple[int, int],
        *queries: Tensor,
    ) -> Tensor:
        tensors, lengths, device = given
        sizes, symbol, (count, keys) = self._batching.sizes, self._batching.symbol, shape
        named = zip(self._symbols, lengths, strict=True)
        point = sizes.vary(sizes.hints, {each.name: length for each, length in named})
        inputs = dict(zip(self._inputs, tensors, strict=True))
        # One row of the batch may be several sequences, as the choices of a question are.
        rows = point[symbol.name] if self._recipe and symbol is not None else count
        sequences = count // rows
        row_size = sequences * numel(value(self.mask).shape[-3:], point)
        chunk_size = min(max(rows * row_size // _CHUNKS, _SMALLEST), _LARGEST)
        step = max(chunk_size // row_size, 1)

        found = []
        for start in range(0, rows, step):
            stop = min(start + step, rows)
            if self._recipe:
                mask = self._recipe.compute(inputs, point, range(start, stop), device)
            else:
                mask = inputs[self.mask]
                mask = mask[start:stop] if mask.dim() == 4 and len(mask) > 1 else mask
            own = (tokens.view(rows, -1)[start:stop] for tokens in queries)
            found.append(self.func(mask, bars, dtype, ((stop - start) * sequences, keys), *own))
            del mask  # before the next is built
        return torch.cat(found)
