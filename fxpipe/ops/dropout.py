"""Dropout with a CPU generator for each call, so that no thread waits while another draws."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fxpipe._torch.rng import StepSeed
from fxpipe.opaque.constant_rng import ConstantRngMode
from fxpipe.ops.context import seeded

RngSite = tuple[int, bool]  # the arguments of `seeded`


def seeded_dropout(
    site: RngSite, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Takes a site, and then the arguments of a call to `F.dropout` that does drop something."""
    return apply_mask(input, draw_mask(site, input.shape, p, input.device), p, inplace)


def draw_mask(site: RngSite, shape: Sequence[int], p: float, device: torch.device) -> Tensor:
    """Bytes that are zero with probability `p`, and otherwise one."""
    mask = torch.empty(tuple(shape), dtype=torch.uint8, device=device)
    with seeded(*site) as mode:
        if device.type != "cpu" or isinstance(mode, ConstantRngMode):
            return mask.bernoulli_(1 - p)
        seed = StepSeed.draw()  # all that is drawn under the lock of the default generator
    return mask.bernoulli_(1 - p, generator=torch.Generator().manual_seed(seed))


def apply_mask(input: Tensor, mask: Tensor, p: float, inplace: bool) -> Tensor:
    """Zeroes what the mask drops, and scales the rest up."""
    factors = mask.to(input.dtype).div_(1 - p if p < 1 else math.inf)
    return input.mul_(factors) if inplace else input * factors
