"""The functions that compute token masks in the prologue. Each marks live tokens in a flat mask."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor

from fxpipe.ir.sizes import Dim, SymbolicSize


@dataclass(frozen=True)
class MaskCall:
    """A call to one of this module's functions. A set of them as an argument means their union."""

    func: Callable[..., Tensor]
    key: tuple[Any, ...]  # the arguments in a form that can be hashed
    args: tuple[Any, ...] = field(compare=False)

    @classmethod
    def of(cls, func: Callable[..., Tensor], *args: Any) -> MaskCall:
        key = ((a.start, a.stop, a.step) if isinstance(a, slice) else a for a in args)
        return cls(func, tuple(key), args)

    def __repr__(self) -> str:
        """The same in every process, as the order of a set is not."""
        args = [sorted(map(repr, a)) if isinstance(a, frozenset) else a for a in self.args]
        return f"{self.func.__name__}{args}"


def shape_argument(dims: Iterable[Dim]) -> tuple[Any, ...]:
    """A shape as an argument of a node."""
    return tuple(SymbolicSize(dim) if isinstance(dim, sympy.Basic) else dim for dim in dims)


def differs(tensor: Tensor, ignored: Any, shape: tuple[int, ...]) -> Tensor:
    """Marks the labels that are scored, or the gates that are not zero."""
    return (tensor != ignored).expand(shape).flatten()


def hiding_gap(dtype: torch.dtype) -> float:
    """How far below its row's highest an additive mask's entry must lie to hide a key.

    `dtype` is that of the queries. Scores can outweigh any smaller gap, such as 1e9 or float16's
    whole range, since attention computes them in at least float32. To outweigh this one, their
    difference would overflow.
    """
    return 0.99 * torch.finfo(torch.promote_types(dtype, torch.float32)).max


def visible_keys(
    mask: Tensor, true_hides: bool, dtype: torch.dtype, shape: tuple[int, int]
) -> Tensor:
    """Marks the keys that any query attends to. `shape` is [batch, key]."""
    return _attended(mask, true_hides, dtype).any(1).expand(shape).flatten()


def reachable_keys(
    mask: Tensor, true_hides: bool, dtype: torch.dtype, shape: tuple[int, int], queries: Tensor
) -> Tensor:
    """Marks the tokens that reach these queries through any number of layers of self-attention."""
    attended, tokens = _attended(mask, true_hides, dtype), queries.view(shape)
    once = tokens | (attended & tokens[..., None]).any(1)
    twice = (attended & once[..., None]).any(1)
    spreads = (twice & ~once).any(1, keepdim=True)  # as under a sliding window
    return (once | (spreads & attended.any(1))).flatten()


def _attended(mask: Tensor, true_hides: bool, dtype: torch.dtype) -> Tensor:
    """Whether a query attends to a key in any head, as [batch, query, key]."""
    mask = mask[(None,) * (4 - mask.dim())]
    if mask.dtype != torch.bool:
        highest = mask.amax(-1, keepdim=True).to(torch.promote_types(dtype, torch.float32))
        return ~(mask < highest - hiding_gap(dtype)).all(1)
    allowed = ~mask if true_hides else mask
    # A query from which every key is hidden may take their mean.
    return (allowed | ~allowed.any(-1, keepdim=True)).any(1)


def all_if_unbounded(bias_table: Tensor, shape: tuple[int, int]) -> Tensor:
    """Marks every key if a table of attention biases has an entry that could outweigh a mask."""
    is_small = bias_table.detach().abs().amax() <= torch.finfo(torch.float16).max
    return (~is_small).expand(shape).flatten()


def causal_keys(queries: Tensor, shape: tuple[int, int]) -> Tensor:
    """Marks the keys that causal attention shows to these queries."""
    return (queries.view(shape).flip(1).cumsum(1).flip(1) > 0).flatten()


def in_slice(
    inner: Tensor | None, shape: tuple[int, ...], axis: int, part: int | slice, device: torch.device
) -> Tensor:
    """Marks the tokens in a `part` of an axis, or those of them that `inner` marks."""
    mask = torch.zeros(shape, dtype=torch.bool, device=device)
    taken = mask[(*[slice(None)] * axis, part)]
    taken[...] = True if inner is None else inner.view(taken.shape)
    return mask.flatten()


def union(*masks: Tensor) -> Tensor:
    return functools.reduce(torch.logical_or, masks)
