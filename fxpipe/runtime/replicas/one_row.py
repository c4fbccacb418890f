"""Traces a replica's shard of one row as if it had two."""

from __future__ import annotations

from dataclasses import replace

import torch

from fxpipe.ir.inputs import Inputs
from fxpipe.ir.sizes import SizePoint
from fxpipe.ir.trace import Trace


def with_two_rows(inputs: Inputs) -> Inputs:
    """The inputs with their row repeated, if they have only one.

    A batch of one row is traced with fixed sizes, which hides how it combines with other rows.
    """
    first = next((tensor for tensor in inputs.tensors if tensor.dim()), None)
    if first is None or len(first) != 1:
        return inputs
    doubled = {id(t): torch.cat([t, t]) if t.shape[:1] == (1,) else t for t in inputs.tensors}
    return replace(inputs, tensors=[doubled[id(t)] for t in inputs.tensors], given=None)


def with_one_row(trace: Trace, point: SizePoint) -> SizePoint:
    """The true sizes of a call that was traced `with_two_rows`."""
    symbol = trace.batching.symbol
    if symbol is None or point[symbol.name] != 2:
        raise ValueError(
            "This replica's first input has one row, and its batch axis cannot be told from that. "
            "Give each replica two rows or more."
        )
    return trace.sizes.vary(point, {symbol.name: 1})
