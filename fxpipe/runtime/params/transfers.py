"""What travels between processes outside a schedule: weights, results and gradients."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from fxpipe.comm.backend import StridedSpec


class Transfer(NamedTuple):
    """A tensor that some ranks need from another. Every rank lists the same parcels."""

    key: Hashable
    source: int
    destinations: Sequence[int]
    spec: StridedSpec | None  # None: only the source knows the shape
    tensor: Tensor | None = None  # on the source
