"""Saves and loads an optimizer's state under the parameters' names, which no layout changes.

The state is divided into its large tensors, which are stored like weights, and a *record* of the
rest. A record is a dictionary, whose keys are a part of the checkpoint format:

    kind       the optimizer's class
    settings   each group's hyperparameters
    members    each parameter's group
    small      each parameter's step count and other small state
    large      each parameter's fields that are stored as tensors
    rest       whatever else the optimizer's `state_dict` has
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fxpipe._torch.remote_parameters import is_remote
from fxpipe.storage.local_shard import LocalShard, empty_sharded_like
from fxpipe.storage.named_tensors import format_names
from fxpipe.storage.weight_files import WeightFiles

Record = dict[str, Any]
_MEMBERS = ("params", "param_names")


@dataclass
class NamedOptimizer:
    """An optimizer, and the parameters of each of its groups by name."""

    optimizer: Optimizer
    prefix: str  # of the keys of its tensors
    groups: list[dict[str, Tensor]]

    @staticmethod
    def all(optimizers: Any, model: nn.Module) -> list[NamedOptimizer]:
        """Wraps the user's `optimizer=` argument: None, an optimizer, or a list of them."""
        if not isinstance(optimizers, (list, tuple)):
            optimizers = [] if optimizers is None else [optimizers]
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        outside = (f"<parameter {n} outside the model>" for n in count())
        found = []
        for index, optimizer in enumerate(optimizers):
            if not hasattr(optimizer, "param_groups"):
                raise TypeError(
                    f"optimizer is a {type(optimizer).__name__}. Pass a torch optimizer, or a list "
                    "of them. A scheduler's state_dict() goes in extra=."
                )
            groups = [group["params"] for group in optimizer.param_groups]
            if not any(id(parameter) in names for group in groups for parameter in group):
                raise ValueError(
                    f"This {type(optimizer).__name__} holds none of the pipeline's parameters. "
                    "Build it from pipe.parameters()."
                )
            named = [{names.get(id(p)) or next(outside): p for p in group} for group in groups]
            found.append(NamedOptimizer(optimizer, f"{index}.", named))
        return found

    @property
    def members(self) -> dict[str, int]:
        """The group of each parameter."""
        return {name: index for index, named in enumerate(self.groups) for name in named}

    def split(self) -> tuple[Record, dict[str, Tensor]]:
        """This rank's part of the record, and its tensors by key."""
        saved = dict(self.optimizer.state_dict())
        states = saved.pop("state")
        groups = saved.pop("param_groups")
        small = {}
        large = {}
        tensors: dict[str, Tensor] = {}
        for named, group in zip(self.groups, groups, strict=True):
            for (name, parameter), index in zip(named.items(), group["params"], strict=True):
                if index in states and not is_remote(parameter):
                    state = states[index]
                    large[name] = _large_fields(state, parameter)
                    small[name] = {f: item for f, item in state.items() if f not in large[name]}
                    tensors |= {self._key(name, field): state[field] for field in large[name]}
        settings = [{k: v for k, v in group.items() if k not in _MEMBERS} for group in groups]
        record = {
            "kind": type(self.optimizer).__name__,
            "settings": settings,
            "rest": saved,
            "members": self.members,
            "small": small,
            "large": large,
        }
        return record, tensors

    def check(self, record: Record, members: dict[str, int]) -> None:
        """Refuses another optimizer's record. `members` covers the parameters of all ranks."""
        kind = type(self.optimizer).__name__
        saved = record["members"]
        if kind != record["kind"]:
            fault = f"it is {record['kind']} there and {kind} here"
        elif len(self.groups) != len(record["settings"]):
            fault = f"it has {len(record['settings'])} groups there and {len(self.groups)} here"
        elif moved := [n for n in {**saved, **members} if saved.get(n) != members.get(n)]:
            fault = f"{format_names(moved)} should be in another group, or in none"
        else:
            return
        raise ValueError(
            f"The checkpoint is of another optimizer: {fault}. Nothing was loaded. Build it as the "
            "saved one was built, or leave optimizer= out to load only the weights."
        )

    def load(self, record: Record, files: WeightFiles, unplaced: Callable[[Tensor], bool]) -> None:
        """Replaces the optimizer's state.

        That of an `unplaced` parameter stays mapped from its file until `place_state` is called.
        """
        self.optimizer.state.clear()  # first, since two copies may not fit
        states = {}
        groups = []
        waiting = {}
        indices = count()
        for named, settings in zip(self.groups, record["settings"], strict=True):
            groups.append({**settings, "params": [next(indices) for _ in named]})
            for (name, parameter), index in zip(named.items(), groups[-1]["params"], strict=True):
                if name not in record["small"] or is_remote(parameter):
                    continue
                state = dict(record["small"][name])
                for field in record["large"][name]:
                    key = self._key(name, field)
                    lazy = unplaced(parameter)
                    state[field] = files.view(key) if lazy else _read_for(parameter, files, key)
                if unplaced(parameter):
                    waiting[parameter] = state
                else:
                    states[index] = state
        self.optimizer.load_state_dict({**record["rest"], "state": states, "param_groups": groups})
        self.optimizer.state.update(waiting)

    def _key(self, name: str, field: str) -> str:
        return f"{self.prefix}{name}.{field}"


def merge_records(records: Sequence[Record]) -> Record:
    """Joins the ranks' records. Where several have a parameter, the first rank's entry counts."""
    parts = ("members", "small", "large")
    joined = {part: {k: v for r in reversed(records) for k, v in r[part].items()} for part in parts}
    return records[0] | joined


@torch.inference_mode(False)
def place_state(optimizer: Optimizer) -> None:
    """Finishes a load that came before the weights were placed.

    It drops the state of other ranks' parameters, and gives the rest its parameter's device and
    sharding.
    """
    for parameter, state in list(optimizer.state.items()):
        if is_remote(parameter):
            del optimizer.state[parameter]
            continue
        for field in _large_fields(state, parameter):
            state[field] = _read_for(parameter, WeightFiles.of(state), field)
    move_state_to_parameters(optimizer)


def move_state_to_parameters(optimizer: Optimizer) -> None:
    """Moves the state to its parameters' devices. Only the optimizer knows where counts belong."""
    optimizer.load_state_dict(optimizer.state_dict())


def _read_for(parameter: Tensor, files: WeightFiles, key: str) -> Tensor:
    """Reads a state tensor, with the parameter's device and sharding if it has its shape."""
    stored = files.describe(key)
    if stored.shape != parameter.shape:
        return files.read(key)
    state = empty_sharded_like(parameter, parameter.device, stored.dtype)
    files.copy(key, LocalShard.of(state))
    return state


def _large_fields(state: dict[str, Any], parameter: Tensor) -> list[str]:
    """The fields that may be sharded with the parameter, as opposed to counts and the like."""
    return [
        field
        for field, item in state.items()
        if isinstance(item, Tensor) and item.layout == torch.strided
        if item.dim() or (not parameter.dim() and field != "step")
    ]
