"""Reads the arguments of `train_steps`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

from fxpipe._text import counted
from fxpipe._torch import compat
from fxpipe.ir.graph import leaves_of
from fxpipe.ir.inputs import Inputs
from fxpipe.runtime.call import PipelineCall, WeightedBatch
from fxpipe.runtime.program_cache import ProgramCache


def call_of_batches(
    cache: ProgramCache,
    batches: Iterable[Any],
    weights: Iterable[Any] | None,
    loss_scale: float | Tensor,
) -> PipelineCall:
    """Several batches as one call. Its `inputs` hold them all, for the processes to compare."""
    if isinstance(batches, (Mapping, Tensor)) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches is a {type(batches).__name__}. Pass a list of batches, or give a single one "
            "to train_step."
        )
    each, versions = [], []
    for index, batch in enumerate(batches):
        each.append(_inputs(cache, index, batch))
        versions.append(_versions(each[-1]))
    if not each:
        raise ValueError("train_steps needs at least one batch.")
    if stale := [
        index for index, inputs in enumerate(each) if _versions(inputs) != versions[index]
    ]:
        raise ValueError(
            f"batches[{stale[0]}] was overwritten while the later ones were made. train_steps "
            "holds them all at once, so give each its own tensors."
        )
    factors = [1 / len(each)] * len(each) if weights is None else _factors(weights, len(each))
    arguments = {"batches": [inputs.call() for inputs in each], "weights": factors}
    return PipelineCall(
        Inputs.of(cache.model.forward, (), arguments),
        for_loss=True,
        loss_scale=loss_scale,
        batches=tuple(map(WeightedBatch, each, factors)),
    )


def _inputs(cache: ProgramCache, index: int, batch: Any) -> Inputs:
    args: tuple[Any, ...]
    match batch:
        case Mapping():
            args, kwargs = (), dict(batch)
        case [tuple() as args, Mapping() as keywords]:
            kwargs = dict(keywords)
        case tuple() | list():
            args, kwargs = tuple(batch), {}
        case Tensor():
            args, kwargs = (batch,), {}
        case _:
            raise TypeError(
                f"batches[{index}] is a {type(batch).__name__}. Pass a mapping of train_step's "
                "keyword arguments, a tuple of its positional ones, or a pair of the two."
            )
    try:
        target = kwargs.pop("target", None)
        return cache.training_inputs(args, kwargs, target)
    except TypeError as error:
        error.add_note(f"This is batches[{index}]. Give its target as in ((x,), dict(target=y)).")
        raise


def _versions(inputs: Inputs) -> list[int]:
    return compat.versions(leaves_of(inputs.call(), Tensor))


def _factors(weights: Any, count: int) -> list[float]:
    is_ordered = isinstance(weights, Iterable) and not isinstance(
        weights, (Mapping, set, frozenset)
    )
    if not is_ordered or getattr(weights, "ndim", 1) != 1:
        raise TypeError(f"weights={weights!r:.60}: pass a number for each batch, in a list.")
    factors = []
    for index, weight in enumerate(weights):
        is_scalar = isinstance(weight, Tensor) and weight.numel() == 1 and not weight.requires_grad
        if not (is_scalar or isinstance(weight, Real)) or not math.isfinite(float(weight)):
            raise ValueError(
                f"weights[{index}] is {weight!r:.60}. Pass a finite number that needs no gradient."
            )
        factors.append(float(weight))
    if len(factors) != count:
        raise ValueError(
            f"Got {counted(len(factors), 'weight')} for {counted(count, 'batch', 'es')}. "
            "Pass one for each batch."
        )
    return factors
