"""Divides a list of layers into stages by DeepSpeed's simple rules, which `partition=` names."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any

import numpy as np
from torch import nn

from fxpipe.layer_list import FunctionLayer
from fxpipe.partition.search.cuts import min_max_path


def stage_layers(
    model: nn.Module, partition: str | Sequence[int], ranks: int
) -> tuple[tuple[str, ...], ...]:
    """The names of each stage's layers, as `partition` divides them."""
    if not isinstance(model, nn.Sequential):
        raise TypeError(
            f"partition divides a list of layers or an nn.Sequential, not a "
            f"{type(model).__name__}. Name the modules that begin stages in split_at."
        )
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    names = [name for name in names if "." not in name]
    if len(names) < ranks:
        raise ValueError(f"{len(names)} layers cannot fill {ranks} stages. Use fewer devices.")
    bounds = _bounds(list(model), partition, ranks)
    return tuple(tuple(names[start:end]) for start, end in pairwise(bounds))


def _bounds(layers: list[nn.Module], partition: str | Sequence[int], ranks: int) -> list[int]:
    """The first layer of each stage, and then the number of layers."""
    method = partition.lower() if isinstance(partition, str) else ""
    if method == "uniform":
        each, extra = divmod(len(layers), ranks)
        return [stage * each + min(stage, extra) for stage in range(ranks + 1)]
    if method == "parameters":
        trained = [sum(p.numel() for p in m.parameters() if p.requires_grad) for m in layers]
        return _balanced(trained, ranks)
    if method.startswith("type:"):
        return _balanced(_of_type(layers, str(partition)[len("type:") :]), ranks)
    if not isinstance(partition, (list, tuple)):
        raise ValueError(
            f"partition={partition!r}: give 'uniform', 'parameters', 'type:<regex>', or a list "
            "with each stage's number of layers."
        )
    counts = all(isinstance(count, Integral) and int(count) > 0 for count in partition)
    if not counts or sum(partition) != len(layers) or len(partition) % ranks:
        raise ValueError(
            f"partition={partition!r} does not divide {len(layers)} layers over {ranks} devices. "
            f"Give {ranks} positive counts, or a multiple of {ranks}, that add up to {len(layers)}."
        )
    return [0, *accumulate(partition)]


def _of_type(layers: list[nn.Module], pattern: str) -> list[int]:
    """1 for each layer whose type's name matches `pattern`, and 0 for the others."""
    names = list(map(_type_name, layers))
    try:
        found = [int(bool(re.search(pattern, name, re.IGNORECASE))) for name in names]
    except re.error as error:
        raise ValueError(f"partition='type:{pattern}' is no regular expression: {error}.") from None
    if not any(found):
        raise ValueError(
            f"partition='type:{pattern}' matches no layer. Match some of: "
            f"{', '.join(dict.fromkeys(names))}."
        )
    return found


def _type_name(layer: Any) -> str:
    if isinstance(layer, FunctionLayer):
        layer = (*layer.modules_passed, layer.function)[0]
    return getattr(layer, "__name__", type(layer).__name__)


def _balanced(weights: Sequence[int], stages: int) -> list[int]:
    """Bounds that minimise the heaviest stage. A layer of weight 0 stays with the one before."""
    totals = np.cumsum([0, *weights], dtype=float)

    def cost(stage: int, start: np.ndarray, end: np.ndarray) -> np.ndarray:
        return np.where(start < end, totals[end] - totals[start], np.inf)

    inner = [np.arange(len(weights) - 1, 0, -1)] * (stages - 1)
    return min_max_path([np.array([0]), *inner, np.array([len(weights)])], cost)
