"""Gives each call of a lazy graph a stage, by the fixed placement of the weights.

Values flow only from earlier stages to later ones. So a call goes to the latest stage among its
weights' and its inputs', and fetches any weight that lies elsewhere.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from fxpipe.lazy.graph import Call
from fxpipe.partition.plan import Plan

_ANYWHERE = -1  # the earliest stage of a call that depends on no placed weight


class StageAssigner:
    """Assigns calls to the stages of one plan."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._ranks = plan.ranks
        self._of_weight = {
            name: index for index, stage in enumerate(plan.stages) for name in stage.parameters
        }
        self._of_module: dict[str, int] = {}  # the first stage that has a parameter of it
        for name, index in self._of_weight.items():
            while (name := name.rpartition(".")[0]) and name not in self._of_module:
                self._of_module[name] = index

    def assign(self, calls: Sequence[Call]) -> dict[Call, int]:
        """The stage of each call. They come in order, with all that they need to have run."""
        wanted, views = self._stages_of_weights(calls)
        layers = {call: stage for call, stage in wanted.items() if call not in views}
        earliest = _earliest(calls, layers)
        # A weight that is read long before its stage would drag all later layers there.
        if (displaced := _displaced(layers, earliest)) > 1:
            other = _earliest(calls, _brought_forward(calls, layers))
            if _displaced(layers, other) < displaced:
                earliest = other

        stages: dict[Call, int] = {}
        first_readers: dict[Call | None, int] = {}
        for call in reversed(calls):
            stage, reader = earliest[call], first_readers.get(call)
            if stage == _ANYWHERE:
                stage = self._home(call, wanted) if reader is None else reader
            elif reader is not None and reader > stage and call not in layers:
                # A norm's arithmetic goes with its weight, so that only its input is sent.
                stage = max(stage, min(self._of_module.get(call.module, 0), reader))
            stages[call] = stage
            for value in call.inputs:
                if stage <= first_readers.get(value.call, stage):
                    first_readers[value.call] = stage
        return stages

    def _stages_of_weights(self, calls: Sequence[Call]) -> tuple[dict[Call, int], set[Call]]:
        """The latest stage among each call's weights, and the calls that count as weights."""
        wanted: dict[Call, int] = {}
        views: set[Call] = set()
        for call in calls:
            stage = _ANYWHERE
            for value in call.inputs:
                if value.weight is not None:
                    stage = max(stage, self._of_weight.get(value.weight, _ANYWHERE))
                elif value.call in views:
                    stage = max(stage, wanted[value.call])
            if stage != _ANYWHERE:
                wanted[call] = stage
                if _restates_its_input(call):
                    views.add(call)
        return wanted, views

    def _home(self, call: Call, wanted: Mapping[Call, int]) -> int:
        """For a call that no layer leads to or follows: where its inputs are."""
        if call in wanted:
            return wanted[call]
        held = (value.rank for value in call.inputs if value.rank is not None)
        return max(map(self._ranks.index, held), default=len(self._ranks) - 1)


def _restates_its_input(call: Call) -> bool:
    """Whether a call is like a transpose or a cast. Its result is then no cheaper to send for each
    micro-batch than the weight is to fetch once, so it goes with its reader."""
    signature = call.signature
    if len(call.inputs) != 1 or signature.aten is None or signature.random:
        return False
    size = sum(math.prod(meta.shape) for meta in signature.outputs)
    return size >= math.prod(signature.inputs[0].shape)


def _earliest(calls: Sequence[Call], layers: Mapping[Call, int]) -> dict[Call | None, int]:
    """The first stage in which each call can run, if no layer runs before its own."""
    found: dict[Call | None, int] = {}
    for call in calls:
        stage = layers.get(call, _ANYWHERE)
        for value in call.inputs:
            if (other := found.get(value.call, _ANYWHERE)) > stage:
                stage = other
        found[call] = stage
    return found


def _brought_forward(calls: Sequence[Call], layers: Mapping[Call, int]) -> dict[Call, int]:
    """Each layer's stage, or an earlier one if a layer that follows it has that."""
    latest: dict[Call | None, int] = {}
    for call in reversed(calls):
        if call in layers:
            latest[call] = min(layers[call], latest.get(call, layers[call]))
        if (stage := latest.get(call)) is not None:
            for value in call.inputs:
                latest[value.call] = min(stage, latest.get(value.call, stage))
    return {call: latest[call] for call in layers}


def _displaced(layers: Mapping[Call, int], stages: Mapping[Call | None, int]) -> int:
    """The number of layers that would run away from their weights."""
    return sum(stages[call] != stage for call, stage in layers.items())
