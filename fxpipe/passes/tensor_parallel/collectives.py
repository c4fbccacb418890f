"""The calls through which tensor ranks work together. They are nodes of the local graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxpipe.passes.tensor_parallel.propagation import (
    COPIED,
    PARTIAL,
    WHOLE,
    TensorLayout,
    TensorShard,
)


@dataclass(frozen=True)
class TensorGroup:
    """The ranks that share each stage's layers. The runtime supplies how they talk."""

    size: int
    rank: int

    def total(self, x: Tensor, largest: bool = False) -> Tensor:
        """The sum of the ranks' tensors, or their maximum."""
        raise NotImplementedError

    def gather(self, x: Tensor) -> Tensor:
        """[...] to [rank, ...]."""
        raise NotImplementedError

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """[rank, ...] to this rank's part of the sum."""
        raise NotImplementedError

    def own(self, ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Where ids fall among this rank's `count` entries of a table, and whether they do."""
        # This lookup refuses an id out of range, as the whole table would.
        every = torch.arange(self.size * count, device=ids.device)
        places = every.index_select(0, ids.flatten()).view(ids.shape) - self.rank * count
        inside = (places >= 0) & (places < count)
        return places * inside, inside


@dataclass(frozen=True)
class TensorCollective:
    team: TensorGroup

    @property
    def __name__(self) -> str:
        return type(self).__qualname__.lower()


@dataclass(frozen=True)
class Redistribute(TensorCollective):
    """Moves a value between two placements, of which at most one is a split."""

    source: TensorLayout
    target: TensorLayout
    order: tuple[int, ...]  # its axes as they lie in memory, on which later views depend

    def __call__(self, x: Tensor, outer: int = 1, count: int = 1) -> Tensor:
        return _Exchange.apply(x, self, outer, count)

    def rounds(self) -> tuple[int, int]:
        """How often each pass gathers or reduce-scatters the whole value."""
        return _rounds(self.source, self.target), _rounds(*self.reverse())

    def reverse(self) -> tuple[TensorLayout, TensorLayout]:
        """The move that the gradient makes."""
        of_gradient: dict[TensorLayout, TensorLayout] = {COPIED: PARTIAL, PARTIAL: WHOLE}
        return of_gradient.get(self.target, self.target), of_gradient.get(self.source, self.source)

    def move(self, x: Tensor, sizes: tuple[int, int], backward: bool) -> Tensor:
        source, target = self.reverse() if backward else (self.source, self.target)
        split = next((p for p in (source, target) if isinstance(p, TensorShard)), None)
        if split is None:
            if source is PARTIAL:
                return self.team.total(x)
            return torch.zeros_like(x) if target is PARTIAL and self.team.rank else x.detach()
        x, axis = x.permute(self.order), self.order.index(split.axis)
        if split is source:
            x = self._join(self.team.gather(x), axis, *sizes)
        else:
            parts = self._deal(x, axis, *sizes, fill_with_zeros=backward)
            x = self.team.reduce_scatter(parts) if source is PARTIAL else parts[self.team.rank]
            x = x.flatten(axis, axis + 2).contiguous()
        # Autograd refuses writes to a view that was made inside a function.
        return x.permute([self.order.index(axis) for axis in range(x.dim())]).detach()

    def _deal(self, x: Tensor, axis: int, outer: int, count: int, fill_with_zeros: bool) -> Tensor:
        """[..., outer * count * inner, ...] to [rank, ..., outer, run, inner, ...]."""
        x = x.unflatten(axis, (outer, count, x.shape[axis] // (outer * count)))
        if missing := -count % self.team.size:
            last = x.narrow(axis + 1, count - 1, 1)
            filling = torch.zeros_like(last) if fill_with_zeros else last
            x = torch.cat([x, *[filling] * missing], axis + 1)
        return x.unflatten(axis + 1, (self.team.size, -1)).movedim(axis + 1, 0)

    def _join(self, parts: Tensor, axis: int, outer: int, count: int) -> Tensor:
        x = parts.unflatten(axis + 1, (outer, -(-count // self.team.size), -1))
        x = x.movedim(0, axis + 1).flatten(axis + 1, axis + 2).narrow(axis + 1, 0, count)
        return x.flatten(axis, axis + 2).contiguous()


def _rounds(source: TensorLayout, target: TensorLayout) -> int:
    if source is PARTIAL:
        return 1 if isinstance(target, TensorShard) else 2
    return int(isinstance(source, TensorShard))


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, exchange: Redistribute, outer: int, count: int) -> Tensor:
        ctx.exchange, ctx.sizes = exchange, (outer, count)
        return exchange.move(x, ctx.sizes, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return ctx.exchange.move(grad, ctx.sizes, backward=True), None, None, None


@dataclass(frozen=True)
class OwnRows(TensorCollective):
    """The two ends of a lookup in a table of which this rank has `count` rows."""

    count: int
    padding: int | None  # the id that gets no gradient

    def __call__(self, ids: Tensor, found: Tensor | None = None) -> Tensor:
        """The rows to look up; or given those, this rank's term of the result."""
        places, inside = self.team.own(ids, self.count)
        if found is None:
            return places
        if self.padding is not None:
            found = torch.where((ids == self.padding).unsqueeze(-1), found.detach(), found)
        return torch.where(inside.unsqueeze(-1), found, 0)


@dataclass(frozen=True)
class VocabParallelCrossEntropy(TensorCollective):
    """On logits that are split by class. Ranks exchange three numbers for each token."""

    ignore_index: int
    reduction: str
    dtype: torch.dtype

    def __call__(self, logits: Tensor, target: Tensor) -> Tensor:
        scored = target != self.ignore_index
        losses = _CrossEntropy.apply(logits.movedim(1, -1), (target * scored).long(), self.team)
        losses = torch.where(scored, losses, 0)
        return (losses.sum() if self.reduction == "sum" else losses).to(self.dtype)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, team: TensorGroup) -> Tensor:
        column, inside = team.own(target.unsqueeze(-1), logits.shape[-1])
        wide = torch.promote_types(logits.dtype, torch.float32)
        shifted = logits - team.total(logits.amax(-1, keepdim=True).to(wide), largest=True)
        chosen = torch.where(inside, shifted.gather(-1, column), 0)
        shares = shifted.exp_()
        total, chosen = team.total(torch.stack([shares.sum(-1, keepdim=True), chosen]))
        ctx.save_for_backward(shares, total, column, inside)
        return (total.log() - chosen).squeeze(-1).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        shares, total, column, inside = ctx.saved_tensors
        grad = grad.unsqueeze(-1)
        return (shares * (grad / total)).scatter_add_(-1, column, -grad * inside), None, None
