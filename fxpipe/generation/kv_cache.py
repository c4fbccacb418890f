"""Keeps a cache's lengths right in the layers that another rank computes.

Masks and positions ask one fixed layer for the length. So where a rank skips a block, it stores one
number for each token in place of that block's keys and values.
"""

from __future__ import annotations

from typing import Any

import torch


def lengths(cache: Any) -> dict[int, int]:
    """The number of tokens in each layer of the cache that holds any."""
    layers = enumerate(getattr(cache, "layers", ()))
    found = (
        (i, int(layer.get_seq_length())) for i, layer in layers if hasattr(layer, "get_seq_length")
    )
    return {index: length for index, length in found if length}


def append_placeholders(
    cache: Any, index: int, rows: int, tokens: int, device: torch.device
) -> None:
    """Makes a layer of the cache longer by `tokens`, with zeros that are as narrow as it allows."""
    layer = cache.layers[index] if index < len(cache.layers) else None

    def zeros(held: Any) -> torch.Tensor:
        if held is None or held.dim() < 4:
            return torch.zeros(rows, 1, tokens, 1, device=device)
        return held.new_zeros(rows, held.shape[1], tokens, held.shape[3])  # the caller filled it

    if layer is None or hasattr(layer, "keys"):
        cache.update(*(zeros(getattr(layer, name, None)) for name in ("keys", "values")), index)
    for state, held in getattr(layer, "conv_states", {}).items():
        width = 1 if held is None else held.shape[1]
        cache.update_conv_state(torch.zeros(rows, width, tokens, device=device), index, state)
