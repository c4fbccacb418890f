"""Dropout on the CPU, with a generator for each call, so that no rank waits while another draws."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fxpipe._torch.rng import StepSeed
from fxpipe.opaque.constant_rng import ConstantRngMode
from fxpipe.ops import cpu
from fxpipe.ops.context import seeded

Site = tuple[int, bool]  # the arguments of `seeded`


def dropout(
    site: Site, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    factors = scaled(draw(site, input.shape, p, input.device), input.dtype, p)
    return input.mul_(factors) if inplace else input * factors


def draw(site: Site, shape: Sequence[int], p: float, device: torch.device) -> Tensor:
    """Bytes that are zero with probability `p`, and otherwise one."""
    kept = torch.empty(tuple(shape), dtype=torch.uint8, device=device)
    with seeded(*site) as mode:
        if device.type != "cpu" or isinstance(mode, ConstantRngMode):
            return kept.bernoulli_(1 - p)
        seed = StepSeed.draw()
    if not cpu.enabled():
        return kept.bernoulli_(1 - p, generator=torch.Generator().manual_seed(seed))
    # That kernel draws its numbers one at a time.
    words = np.random.SFC64(seed).random_raw(kept.numel() // 2 + 1).view(np.uint32)
    least = min(round(p * 2**32), 2**32 - 1)
    np.greater_equal(words[: kept.numel()], least, out=kept.view(-1).numpy().view(bool))
    return kept


def scaled(kept: Tensor, dtype: torch.dtype, p: float) -> Tensor:
    return kept.to(dtype).div_(1 - p if p < 1 else math.inf)


def attention(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The steps that torch takes on the CPU, where no fused kernel has dropout."""
    dtype = query.dtype
    if torch.is_autocast_enabled("cpu") and dtype != torch.float64:
        dtype = torch.get_autocast_dtype("cpu")
        if attn_mask is not None and attn_mask.is_floating_point():
            attn_mask = attn_mask.to(dtype)  # which turns float32's lowest into -inf
    query, key, value = (
        t.to(torch.promote_types(dtype, torch.float32)) for t in (query, key, value)
    )
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    if is_causal:
        attn_mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    with torch.autocast("cpu", enabled=False):
        scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
        if attn_mask is not None:
            if attn_mask.dtype == torch.bool:
                attn_mask = torch.where(attn_mask, 0.0, -math.inf)
            # A query that sees no key has no softmax, and its result is zero.
            blind = attn_mask.detach().amax(-1, keepdim=True) == -math.inf
            scores = scores + attn_mask.masked_fill(blind, 0)
        result = dropout(site, scores.softmax(-1), dropout_p) @ value
    return (result if attn_mask is None else result.masked_fill(blind, 0)).to(dtype)
