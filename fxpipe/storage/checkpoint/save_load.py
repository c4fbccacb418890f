"""Saves a training run from any layout, and resumes it on any other."""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import rng
from fxpipe.storage.checkpoint.dcp_writer import write_pieces
from fxpipe.storage.checkpoint.folder import CheckpointSnapshot
from fxpipe.storage.checkpoint.named_optimizer import NamedOptimizer, merged
from fxpipe.storage.named_tensors import format_names, format_tensor_type, split_state_dict
from fxpipe.storage.ranks import Ranks


@dataclass
class TrainingState:
    """What this rank has of a training run."""

    model: nn.Module
    optimizer: Any
    scaler: Any
    replica: int
    devices: Sequence[torch.device]  # that this process drives


def save(
    folder: Path, ranks: Ranks, run: TrainingState, weights: Mapping[str, Tensor], extra: Any
) -> None:
    """`weights`: those that this rank answers for. Of equal ones, the first rank's is written."""
    states, own = dict[str, Tensor](), io.BytesIO()

    def describe() -> dict[str, Any]:
        records = []
        for optimizer in NamedOptimizer.all(run.optimizer, run.model):
            record, tensors = optimizer.split()
            records.append(record)
            states.update(tensors)
        _, aliases, others = split_state_dict(run.model)
        modules = tuple(name.rpartition(".")[0] for name in weights)
        state = {
            "aliases": aliases,
            "others": others,
            "claimed": [k for k in others if any(_within(m, k) for m in modules)],
            "optimizers": records,
            "scaler": None if run.scaler is None else run.scaler.state_dict(),
            "replica": run.replica,
        }
        _serialise(extra, "extra")
        torch.save({"random": rng.get_state(run.devices), "extra": extra}, own)
        # Read back, so that every tensor that travels is on the CPU.
        return _serialise(state, "The state of the optimizer, the scaler or a module")

    parts = ranks.each("describes a run", describe)
    snapshot = CheckpointSnapshot(
        ranks.decide("begins a checkpoint", lambda: CheckpointSnapshot.begin(folder).path)
    )
    try:
        written = write_pieces(snapshot.path / "model", weights, ranks)
        written += write_pieces(snapshot.path / "optimizer", states, ranks)

        def finish() -> dict[str, Any]:
            written.append(snapshot.path / f"rank-{ranks.rank}.pt")
            written[-1].write_bytes(own.getbuffer())
            if ranks.rank == 0:
                written.append(snapshot.path / "common.pt")
                torch.save(_common(parts), written[-1])
            return snapshot.seal(path.relative_to(snapshot.path).as_posix() for path in written)

        sealed = ranks.each("finishes a checkpoint", finish)
    except BaseException:
        if ranks.rank == 0:  # Only it knows that there will be no commit.
            snapshot.discard()
        raise
    digests = {name: digest for part in sealed for name, digest in part.items()}
    ranks.decide("commits a checkpoint", lambda: snapshot.commit(digests))


class CheckpointReader:
    """A checkpoint that every rank has found to be whole, and to fit the run."""

    def __init__(self, folder: Path, ranks: Ranks, run: TrainingState) -> None:
        self._folder, self._ranks, self._run = folder, ranks, run
        self._snapshot = ranks.decide("finds a checkpoint", lambda: CheckpointSnapshot.open(folder))
        members = ranks.each("verifies a checkpoint", self._open)
        ranks.each("compares a checkpoint", lambda: self._check(members))

    def restore_others(self) -> Any:
        """Restores all but weights and optimizers, and returns the extra state."""
        run = self._run
        if others := self._common["others"]:
            run.model.load_state_dict(others, strict=False)
        if run.scaler is not None:
            run.scaler.load_state_dict(self._common["scaler"])
        rng.set_state(self._own["random"], run.devices)
        return self._own["extra"]

    def key(self, name: str) -> str:
        return self._common["aliases"].get(name, name)

    def _open(self) -> list[dict[str, int]]:
        run, snapshot = self._run, self._snapshot
        snapshot.verify(self._ranks.rank, self._ranks.size)
        self.optimizers = NamedOptimizer.all(run.optimizer, run.model)
        return [optimizer.members for optimizer in self.optimizers]

    def _check(self, members: Sequence[list[dict[str, int]]]) -> None:
        run, snapshot = self._run, self._snapshot
        self._common = snapshot.read("common.pt")
        self._own = snapshot.read(f"rank-{self._predecessor()}.pt")
        self.weights, self.states = snapshot.files("model"), snapshot.files("optimizer")
        self.records = self._common["optimizers"]
        self._check_model()
        if self.optimizers and len(self.optimizers) != len(self.records):
            raise self._lacks(f"{len(self.records)} optimizers, not {len(self.optimizers)}")
        for index, optimizer in enumerate(self.optimizers):
            everyone = {name: group for rank in members for name, group in rank[index].items()}
            optimizer.check(self.records[index], everyone)
        if run.scaler is not None and run.scaler.is_enabled() and not self._common["scaler"]:
            raise self._lacks("no loss scale")

    def _check_model(self) -> None:
        weights, aliases, others = split_state_dict(self._run.model)
        ours = dict.fromkeys([*weights, *aliases, *others])
        theirs = dict.fromkeys([*self.weights.homes, *self._common["aliases"]])
        faults = [f"it has no {name}" for name in (*weights, *aliases) if name not in theirs]
        faults += [f"it has no {name}" for name in others if name not in self._common["others"]]
        faults += [
            f"the model has no {n}" for n in theirs | self._common["others"] if n not in ours
        ]
        if not faults:
            for name, tensor in weights.items():
                saved = self.weights.describe(self.key(name))
                if (saved.shape, saved.dtype) != (tensor.shape, tensor.dtype):
                    faults.append(
                        f"{name} is {format_tensor_type(saved)} there and {format_tensor_type(tensor)} in the model"
                    )
            untied = (name for name, first in aliases.items() if self.key(name) != self.key(first))
            faults += [f"{name} is tied in the model and not there" for name in untied]
        if faults:
            raise ValueError(
                f"The checkpoint in {self._folder} is of another model: {format_names(faults)}. Nothing "
                "was loaded. Build the model as the saved one was built, or start a new run from "
                "this folder with auto_pipeline(model, weights=)."
            )

    def _predecessor(self) -> int:
        """The saved rank whose random and extra state this one takes: itself, or its replica's."""
        replicas, ranks = self._common["replicas"], self._ranks
        if len(replicas) == ranks.size and replicas[ranks.rank] == self._run.replica:
            return ranks.rank
        return replicas.index(self._run.replica % (max(replicas) + 1))

    def _lacks(self, what: str) -> ValueError:
        return ValueError(
            f"The checkpoint in {self._folder} holds {what}. Nothing was loaded. Give load what "
            "save was given, or less."
        )


def _common(parts: Sequence[dict[str, Any]]) -> dict[str, Any]:
    first = parts[0]
    claimed = {key: part["others"][key] for part in reversed(parts) for key in part["claimed"]}
    return {
        "aliases": first["aliases"],
        "others": first["others"] | claimed,
        "optimizers": list(map(merged, zip(*(part["optimizers"] for part in parts), strict=True))),
        "scaler": first["scaler"],
        "replicas": [part["replica"] for part in parts],
    }


def _within(module: str, key: str) -> bool:
    """A module's extra state is up to date on the rank that has its weights."""
    return f"{module}.".startswith(key.removesuffix("_extra_state"))


def _serialise(item: Any, what: str) -> Any:
    """`item` as a load will find it. What could not be loaded is refused now."""
    try:
        torch.save(item, buffer := io.BytesIO())
        return torch.load(io.BytesIO(buffer.getvalue()), "cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        found = re.search(r"GLOBAL (\S+)", str(error))
        raise TypeError(
            f"{what} cannot be loaded safely, because of {found[1] if found else error}. Nothing "
            "was saved. Use tensors, numbers, text, lists and dictionaries, such as a state_dict()."
        ) from None
