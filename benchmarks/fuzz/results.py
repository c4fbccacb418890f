"""Compares what two runs of a program gave."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

TOLERANCE = 1e-8  # in float64, relative to a tensor's largest element

Results = dict[str, Any]  # of one step, by name


def differences(
    found: list[Results], expected: list[Results], tolerance: float = TOLERANCE
) -> Iterator[str]:
    for step, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        gradients = (item for name, item in theirs.items() if name.startswith("gradient"))
        # A gradient that is zero but for rounding is judged against the others.
        floor = 0.01 * max(float(grad.norm()) for grad in gradients if grad is not None)
        for name, item in ours.items():
            least = max(floor, 1e-4) if name.startswith("gradient") else 1e-4
            if how := _difference(item, theirs[name], tolerance, least):
                yield f"step {step}: {name} {how}"


def _difference(found: Any, expected: Any, tolerance: float, floor: float) -> str | None:
    if not (isinstance(found, Tensor) and isinstance(expected, Tensor)):
        same = type(found) is type(expected) and found == expected
        return None if same else f"is {found}, not {expected}"
    found = found.to(expected.device)
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"is {found.dtype} {found.shape}, not {expected.dtype} {expected.shape}"
    if torch.equal(found, expected):
        return None
    if not expected.is_floating_point():
        return f"is {found}, not {expected}"
    # Equal infinities count as no error, and do not widen the limit.
    error = float(torch.where(found == expected, 0, found - expected).abs().max())
    limit = tolerance * max(float(expected.nan_to_num(0, 0, 0).abs().max()), floor)
    return None if error <= limit else f"is off by {error:.3g}, over {limit:.3g}"
