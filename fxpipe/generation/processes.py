"""Keeps the processes' runs of `generate` in step, so that all return the same tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe.comm.world import Disagreement
from fxpipe.generation.parts import Part, convert_values, redirected
from fxpipe.generation.relay import Relay, Remote
from fxpipe.generation.team import Team


def across_processes(
    model: nn.Module, parts: list[Part], team: Team, args: Any, kwargs: dict[str, Any]
) -> Any:
    if _setting(model, kwargs, "output_attentions"):
        raise ValueError(
            "output_attentions=True: each process sees only its own layers' attention. Generate "
            "in one process, or pass the finished sequences to the pipeline itself."
        )
    kwargs = kwargs | _common_criteria(model, team, kwargs)
    _sample_alike(team)
    try:
        with redirected(parts, Relay(team)):
            result = model.generate(*args, **kwargs)  # type: ignore[operator]
    finally:
        team.cores.give_back()
    if isinstance(result, Mapping):
        for key, item in convert_values(Remote.bring, result, Remote).items():
            result[key] = item  # type: ignore[index]
    tokens = getattr(result, "sequences", result)
    found = team.gather("has generated", tokens.tolist() if isinstance(tokens, Tensor) else None)
    if any(theirs != found[0] for theirs in found):
        raise Disagreement(
            "The ranks chose different tokens. Give each the same logits processors, and let "
            "those draw only from torch's generator."
        )
    return result


class _AnyRank:
    """Stops a row when any rank would: clocks differ, and so may what a user's criterion reads."""

    def __init__(self, team: Team, criteria: Any) -> None:
        self._team, self._criteria = team, criteria

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        mine = self._criteria(input_ids, scores, **kwargs).tolist()
        votes = self._team.gather("asks whether to stop", mine)
        return torch.tensor(votes, device=input_ids.device).any(0)


def _common_criteria(model: nn.Module, team: Team, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments to change, so that criteria that do not depend on the tokens alone vote."""
    given, seconds = kwargs.get("stopping_criteria") or (), _setting(model, kwargs, "max_time")
    if not any(team.gather("has criteria", bool(given) or seconds is not None)):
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
    vote = _AnyRank(team, StoppingCriteriaList(fickle))
    return changes | {"stopping_criteria": StoppingCriteriaList([*steady, vote])}


def _sample_alike(team: Team) -> None:
    """Every rank goes on from the first one's random state."""
    module = torch if team.device.type == "cpu" else torch.get_device_module(team.device)
    state = team.gather("shares its random state", module.get_rng_state().numpy())[0]
    module.set_rng_state(torch.from_numpy(state))


def _setting(model: nn.Module, kwargs: Mapping[str, Any], name: str) -> Any:
    configs = kwargs.get("generation_config"), getattr(model, "generation_config", None)
    found = (getattr(config, name, None) for config in configs)
    return kwargs.get(name, next((item for item in found if item is not None), None))
