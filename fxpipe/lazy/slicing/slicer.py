"""`Slicer`: what a rule tells the division about one call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxpipe.lazy.graph import Signature
from fxpipe.lazy.regions import Region, whole

Regions = tuple[Region | None, ...]  # one for each input or output of a call; None for no part


class SlicedCall(NamedTuple):
    """A call on pieces. `run` takes those of `inputs`, and returns those of `outputs`.

    Where a region is None, so is the piece. A piece may have any strides.
    """

    inputs: Regions
    outputs: Regions
    run: Callable[[Sequence[Any], torch.device], Sequence[Tensor | None]]


class Documents(NamedTuple):
    """Where a call's first output can be cut within rows, so that no part reads another's keys."""

    row_axis: int | None  # None if all rows lie along the token axis
    token_axis: int
    offsets: Sequence[np.ndarray]  # for each row: 0, where each later document starts, the length
    is_attention: bool = True  # or else the call only suggests that these are documents


class Slicer:
    """Computes parts of a call's outputs. This base class can only compute all of them.

    Only `slice` and `partial` bear on the result. The rest helps to choose the micro-batches.
    """

    def __init__(self, signature: Signature) -> None:
        self.signature = signature

    def slice(self, wanted: Regions) -> SlicedCall:
        """A call that computes at least these regions of the outputs, and reads as little as it
        can. At least one of them is not None."""
        signature = self.signature
        inputs = tuple(whole(meta.shape) for meta in signature.inputs)
        outputs = tuple(whole(meta.shape) for meta in signature.outputs)
        return SlicedCall(inputs, outputs, signature.run)

    def image(self, owned: Regions) -> Regions | None:
        """The regions of the outputs that belong with these regions of the inputs.

        None as a region says nothing about that input, and an empty region says that none of it is
        owned. Returns None if the call mixes along an axis that is divided.
        """
        return None

    def partial(self, owned: Regions) -> SlicedCall | None:
        """For a call that sums or averages over the divided axes: the term for these regions.

        Over any partition of the inputs, the terms add up to the outputs. `owned` is as in `image`.
        """
        return None

    def documents(self) -> Documents | None:
        """For attention whose mask or offsets are constants, and for a `cat` of documents."""
        return None
