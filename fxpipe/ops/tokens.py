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
    """Packed, a tensor keeps its number of axes: [batch, length, ...] becomes [1, needed, ...].

    Unpacked again, it has zeros for the other tokens. Where too few tokens could be left out,
    tensors pass through as they are, unless the mask is `strict`.
    """

    def __init__(self, needed: Tensor, device: torch.device, strict: bool = False) -> None:
        needed, total = needed.cpu(), len(needed)
        count, spare, least = int(needed.sum()), 0, total * _LEAST_SHARE
        if device.type != "cpu":
            spare, least = -count % _TILE, max(least, _LEAST_ON_ACCELERATOR)
        self.packs = count < total and (strict or total - count - spare >= least)
        if self.packs:
            order = needed.argsort(descending=True, stable=True)
            slots = order.argsort()
            # Spare slots repeat a needed token, on which any call is safe.
            kept = torch.cat([order[:count], order[:1].repeat(spare)])
            spares = torch.arange(count, count + spare, device="cpu")
            parts = kept, spares, slots * (slots < count), order[count:]
            moved = move(torch.cat(parts), device).split([len(part) for part in parts])
            self._kept, self._spares, self._slots, self._dropped = map(torch.clone, moved)

    def pack(self, tensor: Tensor, axes: int) -> Tensor:
        if not self.packs:
            return tensor
        rows = tensor.flatten(0, axes - 1)
        return _Take.apply(rows, self._kept, None, self._slots, self._dropped)[(None,) * (axes - 1)]

    def unpack(self, tensor: Tensor, tokens: tuple[int, ...]) -> Tensor:
        if not self.packs:
            return tensor
        rows = tensor.flatten(0, len(tokens) - 1)
        rows = _Take.apply(rows, self._slots, self._dropped, self._kept, self._spares)
        return rows.view(*tokens, *rows.shape[1:])

    def reshape(self, tensor: Tensor, tokens: tuple[int, ...], rest: tuple[int, ...]) -> Tensor:
        tokens = (*[1] * (len(tokens) - 1), -1) if self.packs else tokens
        return tensor.reshape(*tokens, *rest).contiguous()


class _Take(torch.autograd.Function):
    """A token that is left out has no gradient, so going back takes rows too, and adds nothing."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, there: Tensor, blank: Any, back: Tensor, blank_back: Tensor
    ) -> Tensor:
        ctx.back, ctx.blank_back = back, blank_back
        return _take(rows, there, blank)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return _take(grad, ctx.back, ctx.blank_back), None, None, None, None


def _take(rows: Tensor, index: Tensor, blank: Tensor | None) -> Tensor:
    """`rows[index]`, with zeros at the places in `blank`."""
    if not rows.shape[0]:
        return rows.new_zeros(index.shape[0], *rows.shape[1:])
    taken = rows.index_select(0, index)
    return taken if blank is None or not blank.shape[0] else taken.index_fill_(0, blank, 0)
