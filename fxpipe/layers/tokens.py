"""Packs a micro-batch's needed tokens together, and spreads them out again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fxpipe.transfers import move

_TILE = 8  # an accelerator gets a multiple of this many tokens
_LEAST_SHARE = 1 / 16  # of the tokens, that are worth leaving out
_LEAST_ON_ACCELERATOR = 512  # tokens; with fewer, launching the copies takes longer than they save


class Tokens:
    """Packed, a tensor keeps its number of axes: [batch, length, ...] becomes [1, needed, ...].

    Where too few tokens could be left out, tensors pass through as they are.
    """

    def __init__(self, needed: Tensor, device: torch.device) -> None:
        needed, total = needed.cpu(), len(needed)
        count, least = max(int(needed.sum()), 1), max(total * _LEAST_SHARE, 1)
        if device.type != "cpu":
            count, least = count + -count % _TILE, max(least, _LEAST_ON_ACCELERATOR)
        self.packs = total - count >= least
        if self.packs:
            order = needed.argsort(descending=True, stable=True)
            # Those left out repeat the first needed token. Zeros could lead to a 0 / 0 later on.
            slots = order.argsort()
            both = move(torch.cat([order, slots * (slots < count)]), device)
            sizes = count, total - count, total
            self._kept, self._dropped, self._slots = (part.clone() for part in both.split(sizes))

    def pack(self, tensor: Tensor, axes: int) -> Tensor:
        if not self.packs:
            return tensor
        rows = _Take.apply(tensor.flatten(0, axes - 1), self._kept, self._slots, self._dropped)
        return rows[(None,) * (axes - 1)]

    def unpack(self, tensor: Tensor, tokens: tuple[int, ...]) -> Tensor:
        if not self.packs:
            return tensor
        rows = _Take.apply(tensor.flatten(0, len(tokens) - 1), self._slots, self._kept, None)
        return rows.view(*tokens, *rows.shape[1:])

    def reshape(self, tensor: Tensor, tokens: tuple[int, ...], rest: tuple[int, ...]) -> Tensor:
        tokens = (*[1] * (len(tokens) - 1), -1) if self.packs else tokens
        return tensor.reshape(*tokens, *rest).contiguous()


class _Take(torch.autograd.Function):
    """A token that is left out has no gradient, so going back takes rows too, and adds nothing."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, there: Tensor, back: Tensor, unread: Any) -> Tensor:
        ctx.back, ctx.unread = back, unread
        return rows.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        grad = grad.index_select(0, ctx.back)
        return grad if ctx.unread is None else grad.index_fill_(0, ctx.unread, 0), None, None, None
