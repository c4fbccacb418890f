"""The calls through which tensor ranks work together. They are nodes of each rank's graph."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from fxpipe.ir.layouts import (
    PARTIAL_SUM,
    REPLICATE,
    REPLICATE_PARTIAL_GRAD,
    TensorLayout,
    TensorShard,
)

_GRADIENT_LAYOUTS: dict[TensorLayout, TensorLayout] = {
    REPLICATE_PARTIAL_GRAD: PARTIAL_SUM,
    PARTIAL_SUM: REPLICATE,
}


@dataclass(frozen=True)
class TensorGroup:
    """The ranks that share each stage's layers. The runtime's subclass supplies the collectives."""

    size: int
    rank: int

    def all_reduce(self, x: Tensor, largest: bool = False) -> Tensor:
        """The sum of the ranks' tensors, or their maximum."""
        raise NotImplementedError

    def all_gather(self, x: Tensor) -> Tensor:
        """[...] to [rank, ...]."""
        raise NotImplementedError

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """[rank, ...] to this rank's part of the sum."""
        raise NotImplementedError

    def local_ids(self, ids: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Where ids fall among this rank's `count` entries of a table, and whether they do."""
        # This lookup refuses an id out of range, as the whole table would.
        every = torch.arange(self.size * count, device=ids.device)
        places = every.index_select(0, ids.flatten()).view(ids.shape) - self.rank * count
        inside = (places >= 0) & (places < count)
        return places * inside, inside


@dataclass(frozen=True)
class TensorCollective:
    """The target of a node that needs the rank's `TensorGroup`."""

    # Stored plans may name a unit after the node, so these names must not change.
    node_name: ClassVar[str]
    group: TensorGroup

    @property
    def __name__(self) -> str:
        return self.node_name


@dataclass(frozen=True)
class Redistribute(TensorCollective):
    """Takes a value from one layout to another, and its gradient back. At most one is a shard."""

    node_name = "exchange"
    source: TensorLayout
    target: TensorLayout
    memory_order: tuple[int, ...]  # of the value's axes, which is kept since later views rely on it

    def __call__(self, x: Tensor, outer: int = 1, count: int = 1) -> Tensor:
        """`outer` and `count` are the values that the shard's symbolic ones have in this call."""
        return _Redistribute.apply(x, self, outer, count)

    @property
    def shard(self) -> TensorShard | None:
        layouts = self.source, self.target
        return next((layout for layout in layouts if isinstance(layout, TensorShard)), None)

    def rounds(self) -> tuple[int, int]:
        """How often each pass, forward and backward, gathers or reduce-scatters the whole value."""
        return _rounds(self.source, self.target), _rounds(*self._of_gradient())

    def run(self, x: Tensor, outer: int, count: int, backward: bool) -> Tensor:
        """Redistributes the value, or its gradient, outside autograd."""
        source, target = self._of_gradient() if backward else (self.source, self.target)
        group, shard = self.group, self.shard
        if shard is None:
            if source is PARTIAL_SUM:
                return group.all_reduce(x)
            return torch.zeros_like(x) if target is PARTIAL_SUM and group.rank else x.detach()
        x = x.permute(self.memory_order)
        axis = self.memory_order.index(shard.axis)
        if shard is source:
            x = self._join(group.all_gather(x), axis, outer, count)
        else:
            parts = self._split(x, axis, outer, count, pad_with_zeros=backward)
            x = group.reduce_scatter(parts) if source is PARTIAL_SUM else parts[group.rank]
            x = x.flatten(axis, axis + 2).contiguous()
        # Autograd refuses writes to a view that was made inside a function.
        return x.permute([self.memory_order.index(axis) for axis in range(x.dim())]).detach()

    def _of_gradient(self) -> tuple[TensorLayout, TensorLayout]:
        """The source and the target of the gradient."""
        source, target = (_GRADIENT_LAYOUTS.get(each, each) for each in (self.target, self.source))
        return source, target

    def _split(self, x: Tensor, axis: int, outer: int, count: int, pad_with_zeros: bool) -> Tensor:
        """[..., outer * count * inner, ...] to [rank, ..., outer, run, inner, ...]."""
        x = x.unflatten(axis, (outer, count, x.shape[axis] // (outer * count)))
        if missing := -count % self.group.size:
            last = x.narrow(axis + 1, count - 1, 1)
            padding = torch.zeros_like(last) if pad_with_zeros else last
            x = torch.cat([x, *[padding] * missing], axis + 1)
        return x.unflatten(axis + 1, (self.group.size, -1)).movedim(axis + 1, 0)

    def _join(self, parts: Tensor, axis: int, outer: int, count: int) -> Tensor:
        """[rank, ..., outer * run * inner, ...] to [..., outer * count * inner, ...]."""
        x = parts.unflatten(axis + 1, (outer, -(-count // self.group.size), -1))
        x = x.movedim(0, axis + 1).flatten(axis + 1, axis + 2).narrow(axis + 1, 0, count)
        return x.flatten(axis, axis + 2).contiguous()


def _rounds(source: TensorLayout, target: TensorLayout) -> int:
    """An all-reduce counts as a reduce-scatter and an all-gather."""
    if source is PARTIAL_SUM:
        return 1 if isinstance(target, TensorShard) else 2
    return 1 if isinstance(source, TensorShard) else 0


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, collective: Redistribute, outer: int, count: int) -> Tensor:
        ctx.collective = collective
        ctx.sizes = outer, count
        return collective.run(x, outer, count, backward=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        return ctx.collective.run(grad, *ctx.sizes, backward=True), None, None, None


@dataclass(frozen=True)
class VocabParallelLookup(TensorCollective):
    """The calls before and after a lookup in an embedding of which this rank has `count` rows."""

    node_name = "ownrows"
    count: int
    padding: int | None  # the id that gets no gradient

    def __call__(self, ids: Tensor, found: Tensor | None = None) -> Tensor:
        """The local rows to look up; or, given what was `found` there, this rank's partial sum."""
        places, inside = self.group.local_ids(ids, self.count)
        if found is None:
            return places
        if self.padding is not None:
            found = torch.where((ids == self.padding).unsqueeze(-1), found.detach(), found)
        return torch.where(inside.unsqueeze(-1), found, 0)


@dataclass(frozen=True)
class VocabParallelCrossEntropy(TensorCollective):
    """Cross-entropy of logits that are sharded by class. Ranks reduce three numbers per token."""

    node_name = "crossentropy"
    ignore_index: int
    reduction: str
    dtype: torch.dtype

    def __call__(self, logits: Tensor, target: Tensor) -> Tensor:
        scored = target != self.ignore_index
        losses = _CrossEntropy.apply(logits.movedim(1, -1), (target * scored).long(), self.group)
        losses = torch.where(scored, losses, 0)
        return (losses.sum() if self.reduction == "sum" else losses).to(self.dtype)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, group: TensorGroup) -> Tensor:
        column, inside = group.local_ids(target.unsqueeze(-1), logits.shape[-1])
        wide = torch.promote_types(logits.dtype, torch.float32)
        shifted = logits - group.all_reduce(logits.amax(-1, keepdim=True).to(wide), largest=True)
        chosen = torch.where(inside, shifted.gather(-1, column), 0)
        exps = shifted.exp_()
        total, chosen = group.all_reduce(torch.stack([exps.sum(-1, keepdim=True), chosen]))
        ctx.save_for_backward(exps, total, column, inside)
        return (total.log() - chosen).squeeze(-1).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        exps, total, column, inside = ctx.saved_tensors
        grad = grad.unsqueeze(-1)
        return (exps * (grad / total)).scatter_add_(-1, column, -grad * inside), None, None
