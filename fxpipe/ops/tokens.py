"""Packs a micro-batch's needed tokens together, and spreads them out again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxpipe._torch.devices import move

_TILE = 8  # an accelerator gets a multiple of this many tokens
_LEAST_SHARE = 1 / 16  # of the tokens, that are worth leaving out
_LEAST_ON_ACCELERATOR = 512  # tokens; with fewer, launching the copies takes longer than they save


class Tokens:
    """Converts tensors to and from the form that holds only the tokens which are `needed`.

    Packed, a tensor keeps its number of axes: [batch, length, ...] becomes [1, needed, ...].
    Unpacked again, it has zeros for the other tokens. Where too few tokens could be left out,
    tensors pass through as they are, unless the mask is `strict`.
    """

    def __init__(self, needed: Tensor, device: torch.device, strict: bool = False) -> None:
        needed = needed.cpu()
        total, count = len(needed), int(needed.sum())
        padding, least = 0, total * _LEAST_SHARE
        if device.type != "cpu":
            padding = -count % _TILE
            least = max(least, _LEAST_ON_ACCELERATOR)
        self.packs = count < total and (strict or total - count - padding >= least)
        if not self.packs:
            return
        order = needed.argsort(descending=True, stable=True)
        slots = order.argsort()
        parts = (
            # The token in each slot. Padding repeats a needed token, on which any call is safe.
            torch.cat([order[:count], order[:1].repeat(padding)]),
            torch.arange(count, count + padding, device="cpu"),  # the slots of that padding
            slots.where(slots < count, 0),  # the slot of each token
            order[count:],  # the tokens that are left out
        )
        moved = move(torch.cat(parts), device).split([len(part) for part in parts])  # in one copy
        self._kept, self._padding, self._slots, self._dropped = map(torch.clone, moved)

    def pack(self, tensor: Tensor, axes: int) -> Tensor:
        """Keeps the needed tokens of a tensor whose first `axes` axes count tokens."""
        if not self.packs:
            return tensor
        rows = tensor.flatten(0, axes - 1)
        return _Take.apply(rows, self._kept, None, self._slots, self._dropped)[(None,) * (axes - 1)]

    def unpack(self, tensor: Tensor, tokens: tuple[int, ...]) -> Tensor:
        """Puts the tokens back in their places, along leading axes of sizes `tokens`."""
        if not self.packs:
            return tensor
        rows = tensor.flatten(0, len(tokens) - 1)
        rows = _Take.apply(rows, self._slots, self._dropped, self._kept, self._padding)
        return rows.view(*tokens, *rows.shape[1:])

    def reshape(self, tensor: Tensor, tokens: tuple[int, ...], rest: tuple[int, ...]) -> Tensor:
        """Reshapes to `(*tokens, *rest)`, or to the packed form of that shape."""
        tokens = (1,) * (len(tokens) - 1) + (-1,) if self.packs else tokens
        return tensor.reshape(*tokens, *rest).contiguous()


class _Take(torch.autograd.Function):
    """`_take`, whose backward pass is `_take` with the inverse index.

    A token that is left out has no gradient, so nothing ever has to be added.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, index: Tensor, zeros: Any, back_index: Tensor, back_zeros: Tensor
    ) -> Tensor:
        ctx.back_index, ctx.back_zeros = back_index, back_zeros
        return _take(rows, index, zeros)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return _take(grad, ctx.back_index, ctx.back_zeros), None, None, None, None


def _take(rows: Tensor, index: Tensor, zeros: Tensor | None) -> Tensor:
    """`rows[index]`, with zeros at the places in `zeros`."""
    if not rows.shape[0]:
        return rows.new_zeros(index.shape[0], *rows.shape[1:])
    taken = rows.index_select(0, index)
    return taken if zeros is None or not zeros.shape[0] else taken.index_fill_(0, zeros, 0)
