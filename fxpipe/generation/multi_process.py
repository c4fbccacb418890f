"""Keeps the processes' runs of `generate` in step, so that all return the same tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import rng
from fxpipe.comm.world import Disagreement
from fxpipe.generation.block_arguments import convert_output
from fxpipe.generation.channel import GenerationChannel
from fxpipe.generation.placed_blocks import PlacedBlock, redirected
from fxpipe.generation.remote_forward import RemoteForward
from fxpipe.generation.remote_tensor import RemoteTensor


def across_processes(
    model: nn.Module,
    parts: list[PlacedBlock],
    courier: GenerationChannel,
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    if _setting(model, kwargs, "output_attentions"):
        raise ValueError(
            "output_attentions=True: each process sees only its own layers' attention. Generate "
            "in one process, or pass the finished sequences to the pipeline itself."
        )
    kwargs = kwargs | _common_criteria(model, courier, kwargs)
    rng.align(courier.gather, courier.device)  # so that all sample alike
    try:
        with redirected(parts, RemoteForward(courier)):
            result = model.generate(*args, **kwargs)  # type: ignore[operator]
    finally:
        courier.cores.give_back()
    result = convert_output(RemoteTensor.bring, result, RemoteTensor)
    tokens = getattr(result, "sequences", result)
    chosen = tokens.tolist() if isinstance(tokens, Tensor) else None
    _check_tokens(courier.gather("has generated", chosen))
    return result


def _check_tokens(chosen: Sequence[Any]) -> None:
    if any(theirs != chosen[0] for theirs in chosen):
        raise Disagreement(
            "The ranks chose different tokens. Give each the same logits processors, and let "
            "those draw only from torch's generator."
        )


class _AnyRank:
    """Stops a row when any rank would: clocks differ, and so may what a user's criterion reads."""

    def __init__(self, courier: GenerationChannel, criteria: Any) -> None:
        self._courier, self._criteria = courier, criteria

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        mine = self._criteria(input_ids, scores, **kwargs).tolist()
        found = self._courier.gather("asks whether to stop", (mine, input_ids[:, -1].tolist()))
        votes, chosen = zip(*found, strict=True)
        _check_tokens(chosen)  # or a rank that met the end of its text would leave the rest waiting
        return torch.tensor(votes, device=input_ids.device).any(0)


def _common_criteria(
    model: nn.Module, courier: GenerationChannel, kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments to change, so that the ranks confer on each token if they might part ways."""
    given, seconds = kwargs.get("stopping_criteria") or (), _setting(model, kwargs, "max_time")
    steered = kwargs.get("logits_processor") or kwargs.get("prefix_allowed_tokens_fn")
    if not any(courier.gather("has criteria", bool(given or steered) or seconds is not None)):
        return {}
    from transformers import MaxTimeCriteria, StoppingCriteriaList

    changes = {}
    fickle = [
        criterion
        for criterion in given
        if isinstance(criterion, MaxTimeCriteria)
        or not type(criterion).__module__.startswith("transformers.")
    ]
    if seconds is not None:
        fickle.append(MaxTimeCriteria(seconds))
        changes["max_time"] = math.inf
    steady = (criterion for criterion in given if criterion not in fickle)
    vote = _AnyRank(courier, StoppingCriteriaList(fickle))
    return changes | {"stopping_criteria": StoppingCriteriaList([*steady, vote])}


def _setting(model: nn.Module, kwargs: Mapping[str, Any], name: str) -> Any:
    configs = kwargs.get("generation_config"), getattr(model, "generation_config", None)
    found = (getattr(config, name, None) for config in configs)
    return kwargs.get(name, next((item for item in found if item is not None), None))
