"""Why a token may be needed. Each function gives a flat mask, and runs before the step."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import sympy
import torch
from torch import Tensor

from fxpipe.ir.graph import LateBound
from fxpipe.ir.sizes import Dim, SymbolicSize

HERE = LateBound.DEVICE


@dataclass(frozen=True)
class Reason:
    """A call to one of these functions. A set of reasons as an argument stands for their union."""

    func: Callable[..., Tensor]
    key: tuple[Any, ...]
    args: tuple[Any, ...] = field(compare=False)

    @classmethod
    def of(cls, func: Callable[..., Tensor], *args: Any) -> Reason:
        key = ((a.start, a.stop, a.step) if isinstance(a, slice) else a for a in args)
        return cls(func, tuple(key), args)

    def __repr__(self) -> str:
        """The same in every process, as the order of a set is not."""
        args = [sorted(map(repr, a)) if isinstance(a, frozenset) else a for a in self.args]
        return f"{self.func.__name__}{args}"


def sized(dims: Iterable[Dim]) -> tuple[Any, ...]:
    """A shape as an argument of a node."""
    return tuple(SymbolicSize(dim) if isinstance(dim, sympy.Basic) else dim for dim in dims)


def differs(tensor: Tensor, ignored: Any, shape: tuple[int, ...]) -> Tensor:
    """Labels that are scored, or weights that are not zero."""
    return (tensor != ignored).expand(shape).flatten()


def hiding_gap(dtype: torch.dtype) -> float:
    """How far below its row's highest a mask's entry must lie to hide a key from such queries.

    Scores can outweigh any smaller gap, such as 1e9 or float16's whole range, since attention
    computes them in at least float32. To outweigh this one, their difference would overflow.
    """
    return 0.99 * torch.finfo(torch.promote_types(dtype, torch.float32)).max


def visible(mask: Tensor, bars: bool, dtype: torch.dtype, shape: tuple[int, int]) -> Tensor:
    """The keys that some query attends to. `bars`: the mask is true where attention is barred."""
    return _attended(mask, bars, dtype).any(1).expand(shape).flatten()


def reached(
    mask: Tensor, bars: bool, dtype: torch.dtype, shape: tuple[int, int], queries: Tensor
) -> Tensor:
    """The tokens that reach these queries through any number of layers of self-attention."""
    attended, tokens = _attended(mask, bars, dtype), queries.view(shape)
    once = tokens | (attended & tokens[..., None]).any(1)
    twice = (attended & once[..., None]).any(1)
    spreads = (twice & ~once).any(1, keepdim=True)  # as under a sliding window
    return (once | (spreads & attended.any(1))).flatten()


def _attended(mask: Tensor, bars: bool, dtype: torch.dtype) -> Tensor:
    """[batch, query, key], in any head."""
    mask = mask[(None,) * (4 - mask.dim())]
    if mask.dtype != torch.bool:
        highest = mask.amax(-1, keepdim=True).to(torch.promote_types(dtype, torch.float32))
        return ~(mask < highest - hiding_gap(dtype)).all(1)
    allowed = ~mask if bars else mask
    # A query that is barred from every key may take their mean.
    return (allowed | ~allowed.any(-1, keepdim=True)).any(1)


def unbounded(table: Tensor, shape: tuple[int, int]) -> Tensor:
    """Every key, if a table of attention biases has an entry that could outweigh a mask."""
    is_small = table.detach().abs().amax() <= torch.finfo(torch.float16).max
    return (~is_small).expand(shape).flatten()


def earlier(queries: Tensor, shape: tuple[int, int]) -> Tensor:
    """The keys that causal attention shows to these queries."""
    return (queries.view(shape).flip(1).cumsum(1).flip(1) > 0).flatten()


def within(
    inner: Tensor | None, shape: tuple[int, ...], axis: int, part: Any, device: torch.device
) -> Tensor:
    """The tokens in a slice, or those of them that `inner` marks."""
    mask = torch.zeros(shape, dtype=torch.bool, device=device)
    taken = mask[(*[slice(None)] * axis, part)]
    taken[...] = True if inner is None else inner.view(taken.shape)
    return mask.flatten()


def union(*masks: Tensor) -> Tensor:
    return functools.reduce(torch.logical_or, masks)
