"""Keeps the processes' runs of `generate` in step, so that all return the same tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import rng
from fxpipe.comm.distributed_group import DistributedGroup
from fxpipe.comm.world import Disagreement
from fxpipe.generation.block_arguments import map_output
from fxpipe.generation.placed_blocks import PlacedBlock, replaced_forwards
from fxpipe.generation.remote_forward import RemoteForward
from fxpipe.generation.remote_tensor import RemoteTensor


def across_processes(
    model: nn.Module,
    blocks: list[PlacedBlock],
    group: DistributedGroup,
    args: Any,
    kwargs: dict[str, Any],
) -> Any:
    """Calls `model.generate` on every rank of `group`, each of which runs only its own blocks."""
    if _setting(model, kwargs, "output_attentions"):
        raise ValueError(
            "output_attentions=True: each process sees only its own layers' attention. Generate "
            "in one process, or pass the finished sequences to the pipeline itself."
        )
    kwargs = kwargs | _common_criteria(model, group, kwargs)
    rng.align(group.all_gather_object, group.device)  # so that all sample alike
    with replaced_forwards(blocks, RemoteForward(group)):
        result = model.generate(*args, **kwargs)  # type: ignore[operator]
    result = map_output(RemoteTensor.fetch, result, RemoteTensor)
    tokens = getattr(result, "sequences", result)
    chosen = tokens.tolist() if isinstance(tokens, Tensor) else None
    _check_tokens(group.all_gather_object("has generated", chosen))
    return result


def _check_tokens(chosen: Sequence[Any]) -> None:
    if any(theirs != chosen[0] for theirs in chosen):
        raise Disagreement(
            "The ranks chose different tokens. Give each the same logits processors, and let "
            "those draw only from torch's generator."
        )


class _StopIfAnyRankDoes:
    """Stops a row when any rank would: clocks differ, and so may what a user's criterion reads."""

    def __init__(self, group: DistributedGroup, criteria: Any) -> None:
        self._group = group
        self._criteria = criteria

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        mine = self._criteria(input_ids, scores, **kwargs).tolist()
        latest = input_ids[:, -1].tolist()
        found = self._group.all_gather_object("asks whether to stop", (mine, latest))
        votes, chosen = zip(*found, strict=True)
        _check_tokens(chosen)  # or a rank that met the end of its text would leave the rest waiting
        return torch.tensor(votes, device=input_ids.device).any(0)


def _common_criteria(
    model: nn.Module, group: DistributedGroup, kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments to change, so that the ranks compare each token if they could diverge.

    They could if any of them has a time limit, or its own stopping criteria or logits processors.
    """
    given = kwargs.get("stopping_criteria") or ()
    seconds = _setting(model, kwargs, "max_time")
    processors = kwargs.get("logits_processor") or kwargs.get("prefix_allowed_tokens_fn")
    may_diverge = bool(given or processors) or seconds is not None
    if not any(group.all_gather_object("has criteria", may_diverge)):
        return {}
    from transformers import MaxTimeCriteria, StoppingCriteriaList

    changes = {}
    per_rank = [
        criterion
        for criterion in given
        if isinstance(criterion, MaxTimeCriteria)
        or not type(criterion).__module__.startswith("transformers.")
    ]
    if seconds is not None:
        per_rank.append(MaxTimeCriteria(seconds))
        changes["max_time"] = math.inf
    deterministic = (criterion for criterion in given if criterion not in per_rank)
    vote = _StopIfAnyRankDoes(group, StoppingCriteriaList(per_rank))
    return changes | {"stopping_criteria": StoppingCriteriaList([*deterministic, vote])}


def _setting(model: nn.Module, kwargs: Mapping[str, Any], name: str) -> Any:
    """An option of `generate`, from the call, the call's configuration or the model's."""
    configs = kwargs.get("generation_config"), getattr(model, "generation_config", None)
    found = (getattr(config, name, None) for config in configs)
    return kwargs.get(name, next((item for item in found if item is not None), None))
