"""An optimizer's state under the names of the model's parameters, which no layout changes."""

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

Record = dict[str, Any]  # all of an optimizer but its tensors
_MEMBERS = ("params", "param_names")


@dataclass
class NamedOptimizer:
    optimizer: Optimizer
    prefix: str  # of the keys of its tensors
    groups: list[dict[str, Tensor]]

    @staticmethod
    def all(optimizers: Any, model: nn.Module) -> list[NamedOptimizer]:
        """From None, an optimizer, or a list of them."""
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
        states, groups = saved.pop("state"), saved.pop("param_groups")
        small, large, tensors = {}, {}, dict[str, Tensor]()
        for named, group in zip(self.groups, groups, strict=True):
            for (name, parameter), index in zip(named.items(), group["params"], strict=True):
                if index in states and not is_remote(parameter):
                    state = states[index]
                    large[name] = _large(state, parameter)
                    small[name] = {f: item for f, item in state.items() if f not in large[name]}
                    tensors |= {self._key(name, field): state[field] for field in large[name]}
        settings = [{k: v for k, v in group.items() if k not in _MEMBERS} for group in groups]
        record = dict(kind=type(self.optimizer).__name__, settings=settings, rest=saved)
        return record | dict(members=self.members, small=small, large=large), tensors

    def check(self, record: Record, members: dict[str, int]) -> None:
        """`members`: the group of each parameter that this optimizer has on any rank."""
        kind, saved = type(self.optimizer).__name__, record["members"]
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
        """The state of an `unplaced` parameter stays in its file until `settle` is called."""
        self.optimizer.state.clear()  # first, since two copies may not fit
        states, groups, waiting, indices = {}, [], {}, count()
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


def merged(records: Sequence[Record]) -> Record:
    """One record from every rank's."""
    parts = ("members", "small", "large")
    joined = {part: {k: v for r in reversed(records) for k, v in r[part].items()} for part in parts}
    return records[0] | joined


@torch.inference_mode(False)
def settle(optimizer: Optimizer) -> None:
    """Leaves state that was loaded before the placement only with its parameter, and like it."""
    for parameter, state in list(optimizer.state.items()):
        if is_remote(parameter):
            del optimizer.state[parameter]
            continue
        for field in _large(state, parameter):
            state[field] = _read_for(parameter, WeightFiles.of(state), field)
    optimizer.load_state_dict(optimizer.state_dict())  # It knows where its step counts belong.


def _read_for(parameter: Tensor, files: WeightFiles, key: str) -> Tensor:
    stored = files.describe(key)
    if stored.shape != parameter.shape:
        return files.read(key)
    state = empty_sharded_like(parameter, parameter.device, stored.dtype)
    files.copy(key, LocalShard.of(state))
    return state


def _large(state: dict[str, Any], parameter: Tensor) -> list[str]:
    """The fields that may be sharded with the parameter, as opposed to counts and the like."""
    return [
        field
        for field, item in state.items()
        if isinstance(item, Tensor) and item.layout == torch.strided
        if item.dim() or (not parameter.dim() and field != "step")
    ]
