"""Saves a training run from any layout, and resumes it on any other.

`folder.py` describes the files. The keys of the dictionaries in `common.pt` and `rank-N.pt` are a
part of the checkpoint format.
"""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fxpipe._torch import rng
from fxpipe.comm.group import Group
from fxpipe.storage.checkpoint.dcp_writer import write_pieces
from fxpipe.storage.checkpoint.folder import CheckpointSnapshot
from fxpipe.storage.checkpoint.named_optimizer import NamedOptimizer, merge_records
from fxpipe.storage.named_tensors import format_mismatch, format_names, split_state_dict
from fxpipe.storage.weight_files import FILE_TIMEOUT


@dataclass
class TrainingState:
    """What this rank has of a training run."""

    model: nn.Module
    optimizer: Optimizer | Sequence[Optimizer] | None
    scaler: torch.amp.GradScaler | None
    replica: int  # this rank's index along the data axis
    devices: Sequence[torch.device]  # that this process drives


def save_checkpoint(
    folder: Path, group: Group, state: TrainingState, weights: Mapping[str, Tensor], extra: Any
) -> None:
    """Writes a new snapshot in `folder`, and commits it once every rank has written its part.

    `weights` are those that this rank holds. Where several ranks hold one, the first writes it.
    """
    optimizer_tensors: dict[str, Tensor] = {}
    rank_file = io.BytesIO()

    def describe() -> dict[str, Any]:
        records = []
        for optimizer in NamedOptimizer.all(state.optimizer, state.model):
            record, tensors = optimizer.split()
            records.append(record)
            optimizer_tensors.update(tensors)
        _reloaded(extra, "extra")
        torch.save({"random": rng.get_state(state.devices), "extra": extra}, rank_file)
        # Reloading also puts every tensor on the CPU, before it goes to the other ranks.
        part = _part_of_common_state(state, records, weights)
        return _reloaded(part, "The state of the optimizer, the scaler or a module")

    parts = group.run_on_each("describes a run", describe, FILE_TIMEOUT)
    snapshot = group.run_on_first(
        "begins a checkpoint", lambda: CheckpointSnapshot.begin(folder), FILE_TIMEOUT
    )
    try:
        written = write_pieces(snapshot.path / "model", weights, group)
        written += write_pieces(snapshot.path / "optimizer", optimizer_tensors, group)

        def finish() -> dict[str, Any]:
            written.append(snapshot.path / f"rank-{group.rank}.pt")
            written[-1].write_bytes(rank_file.getbuffer())
            if group.rank == 0:
                written.append(snapshot.path / "common.pt")
                torch.save(_common_state(parts), written[-1])
            return snapshot.flush(path.relative_to(snapshot.path).as_posix() for path in written)

        flushed = group.run_on_each("finishes a checkpoint", finish, FILE_TIMEOUT)
    except BaseException:
        if group.rank == 0:  # Only the rank that commits knows that there will be no commit.
            snapshot.discard()
        raise
    digests = {name: digest for part in flushed for name, digest in part.items()}
    group.run_on_first("commits a checkpoint", lambda: snapshot.commit(digests), FILE_TIMEOUT)


def _part_of_common_state(
    state: TrainingState, optimizers: list[Any], weights: Mapping[str, Tensor]
) -> dict[str, Any]:
    """What this rank contributes to `common.pt`."""
    _, aliases, others = split_state_dict(state.model)
    # A module's extra state is up to date on the rank that has its weights.
    modules = [f"{name.rpartition('.')[0]}." for name in weights]
    up_to_date = [
        key
        for key in others
        if any(module.startswith(key.removesuffix("_extra_state")) for module in modules)
    ]
    return {
        "aliases": aliases,
        "others": others,
        "up_to_date": up_to_date,
        "optimizers": optimizers,
        "scaler": None if state.scaler is None else state.scaler.state_dict(),
        "replica": state.replica,
    }


def _common_state(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The contents of `common.pt`, from every rank's part."""
    first = parts[0]
    latest = {key: part["others"][key] for part in reversed(parts) for key in part["up_to_date"]}
    records = zip(*(part["optimizers"] for part in parts), strict=True)
    return {
        "aliases": first["aliases"],
        "others": first["others"] | latest,
        "optimizers": list(map(merge_records, records)),
        "scaler": first["scaler"],
        "replicas": [part["replica"] for part in parts],
    }


def _reloaded(item: Any, what: str) -> Any:
    """Saves and loads `item` in memory, so that what could not be loaded later is refused now."""
    try:
        torch.save(item, buffer := io.BytesIO())
        return torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise TypeError(
            f"{what} cannot be loaded safely, because of {found[1] if found else error}. Nothing "
            "was saved. Use tensors, numbers, text, lists and dictionaries, such as a state_dict()."
        ) from None


class CheckpointReader:
    """An open checkpoint. The constructor raises on every rank if it is damaged or does not fit.

    The caller then reads `weights`, and calls `restore_optimizers` and `restore_others`.
    """

    def __init__(self, folder: Path, group: Group, state: TrainingState) -> None:
        self._folder = folder
        self._group = group
        self._state = state
        self._snapshot = group.run_on_first(
            "finds a checkpoint", lambda: CheckpointSnapshot.open(folder), FILE_TIMEOUT
        )
        members = group.run_on_each("verifies a checkpoint", self._verify, FILE_TIMEOUT)
        group.run_on_each("compares a checkpoint", lambda: self._open(members), FILE_TIMEOUT)

    def key(self, name: str) -> str:
        """The key in `weights` of one of the model's tensors, which may be tied to another."""
        return self._common["aliases"].get(name, name)

    def restore_optimizers(self, unplaced: Callable[[Tensor], bool]) -> list[Optimizer]:
        """Loads and returns the optimizers. `NamedOptimizer.load` explains `unplaced`."""
        for optimizer, record in zip(self._optimizers, self._common["optimizers"], strict=False):
            optimizer.load(record, self._optimizer_files, unplaced)
        return [named.optimizer for named in self._optimizers]

    def restore_others(self) -> Any:
        """Restores the modules' extra state, the loss scale and the RNGs, and returns `extra`."""
        state = self._state
        if others := self._common["others"]:
            state.model.load_state_dict(others, strict=False)
        if state.scaler is not None:
            state.scaler.load_state_dict(self._common["scaler"])
        rng.set_state(self._own["random"], state.devices)
        return self._own["extra"]

    def _verify(self) -> list[dict[str, int]]:
        """Checks this rank's share of the files, and returns its optimizers' parameters."""
        self._snapshot.verify(self._group.rank, self._group.size)
        self._optimizers = NamedOptimizer.all(self._state.optimizer, self._state.model)
        return [optimizer.members for optimizer in self._optimizers]

    def _open(self, members: Sequence[list[dict[str, int]]]) -> None:
        """Reads the small files, and compares them with the model, optimizers and scaler."""
        self._common = self._snapshot.read("common.pt")
        self._own = self._snapshot.read(f"rank-{self._saved_rank()}.pt")
        self.weights = self._snapshot.files("model")
        self._optimizer_files = self._snapshot.files("optimizer")
        if faults := self._missing_names() or self._mismatched_tensors():
            raise ValueError(
                f"The checkpoint in {self._folder} is of another model: {format_names(faults)}. "
                "Nothing was loaded. Build the model as the saved one was built, or start a new "
                "run from this folder with auto_pipeline(model, weights=)."
            )
        records = self._common["optimizers"]
        if self._optimizers and len(self._optimizers) != len(records):
            raise self._lacks(f"{len(records)} optimizers, not {len(self._optimizers)}")
        for index, optimizer in enumerate(self._optimizers):
            on_any_rank = {name: group for rank in members for name, group in rank[index].items()}
            optimizer.check(records[index], on_any_rank)
        scaler = self._state.scaler
        if scaler is not None and scaler.is_enabled() and not self._common["scaler"]:
            raise self._lacks("no loss scale")

    def _missing_names(self) -> list[str]:
        """Describes each key that only the checkpoint or only the model has."""
        weights, aliases, others = split_state_dict(self._state.model)
        ours = dict.fromkeys([*weights, *aliases, *others])
        their_tensors = dict.fromkeys([*self.weights.locations, *self._common["aliases"]])
        their_others = self._common["others"]
        lacking = [name for name in (*weights, *aliases) if name not in their_tensors]
        lacking += [name for name in others if name not in their_others]
        faults = [f"it has no {name}" for name in lacking]
        faults += [f"the model has no {n}" for n in their_tensors | their_others if n not in ours]
        return faults

    def _mismatched_tensors(self) -> list[str]:
        """Describes each difference in shape, dtype or tying."""
        weights, aliases, _ = split_state_dict(self._state.model)
        faults = []
        for name, tensor in weights.items():
            saved = self.weights.describe(self.key(name))
            if (saved.shape, saved.dtype) != (tensor.shape, tensor.dtype):
                faults.append(format_mismatch(name, saved, tensor))
        for name, first in aliases.items():
            if self.key(name) != self.key(first):
                faults.append(f"{name} is tied in the model and not there")
        return faults

    def _saved_rank(self) -> int:
        """The rank whose RNG and extra state this one takes: itself, or its replica's first."""
        replicas = self._common["replicas"]
        rank, replica = self._group.rank, self._state.replica
        if len(replicas) == self._group.size and replicas[rank] == replica:
            return rank
        return replicas.index(replica % (max(replicas) + 1))

    def _lacks(self, what: str) -> ValueError:
        return ValueError(
            f"The checkpoint in {self._folder} holds {what}. Nothing was loaded. Give load what "
            "save was given, or less."
        )
