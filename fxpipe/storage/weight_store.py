"""All that a pipeline does with weights on disk, before and after it has placed them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from fxpipe._torch.remote_parameters import is_remote
from fxpipe._torch.rng import StepSeed
from fxpipe.comm.group import Group
from fxpipe.layer_list import LayerList
from fxpipe.storage.checkpoint.named_optimizer import place_state
from fxpipe.storage.checkpoint.pretrained import GatherWeights, save_pretrained
from fxpipe.storage.checkpoint.save_load import CheckpointReader, TrainingState, save_checkpoint
from fxpipe.storage.loading.stored_weights import Weights, WeightSource
from fxpipe.storage.loading.weight_loader import WeightLoader, has_meta
from fxpipe.storage.local_shard import LocalShard
from fxpipe.storage.named_tensors import split_state_dict
from fxpipe.storage.weight_files import FILE_TIMEOUT

_CPU = torch.device("cpu")


class WeightStore:
    """Loads and saves one model's weights. All the processes of `group` call each method together.

    A meta parameter gets its values only when it is placed, so that no rank reads more than its
    share. Until then a save computes the values, and a load notes where they lie.
    """

    def __init__(
        self, model: nn.Module, weights: Weights | WeightSource | None, group: Group
    ) -> None:
        self._model = model
        self._group = group
        self._loader: WeightLoader | None = None  # for as long as parameters lack values
        self._unplaced_optimizers: list[Optimizer] = []  # were loaded before the placement

        def open_weights() -> None:
            self._loader = WeightLoader(model, weights, seed)

        if weights is not None or has_meta(model):
            own_seed = model.seed if isinstance(model, LayerList) else StepSeed.draw()
            seed = group.run_on_first("draws a seed", lambda: own_seed, FILE_TIMEOUT)
            group.run_on_each("opens the weights", open_weights, FILE_TIMEOUT)

    def fill(self, devices: Mapping[str, torch.device] | None = None) -> None:
        """Gives values to this process's meta parameters: on their `devices`, else on the CPU."""
        if loader := self._loader:
            empty = (name for name, p in self._model.named_parameters() if p.is_meta)
            loader.fill({name: devices[name] if devices else _CPU for name in empty})
            self._loader = None

    def place(self, devices: Mapping[str, torch.device]) -> None:
        """Ends the placement: fills the parameters, and moves loaded optimizer state to them."""
        self._group.run_on_each("loads its weights", lambda: self.fill(devices), FILE_TIMEOUT)
        while self._unplaced_optimizers:
            place_state(self._unplaced_optimizers.pop())

    def save(self, folder: Path, state: TrainingState, held: Collection[str], extra: Any) -> None:
        """Writes a checkpoint. `held` are the state dict's keys that this process keeps current."""
        weights = {n: t for n, t in split_state_dict(self._model).weights.items() if n in held}
        own = {name: tensor for name, tensor in weights.items() if not tensor.is_meta}
        empty = [name for name, tensor in weights.items() if tensor.is_meta]
        own |= self._future_values("reads its weights", empty[self._group.rank :: self._group.size])
        save_checkpoint(folder, self._group, state, own, extra)

    def load(self, folder: Path, state: TrainingState, is_placed: bool) -> Any:
        """Resumes from a checkpoint, and returns its extra state."""
        saved = CheckpointReader(folder, self._group, state)

        def is_unplaced(parameter: Tensor) -> bool:
            """Whether it has no memory yet, or may turn out to be another process's."""
            return parameter.is_meta or (self._group.size > 1 and not is_placed)

        def restore() -> None:
            self._restore_weights(saved)
            optimizers = saved.restore_optimizers(is_unplaced)
            if not is_placed:
                self._unplaced_optimizers += optimizers

        self._group.run_on_each("reads a checkpoint", restore, FILE_TIMEOUT)
        return saved.restore_others()

    def _restore_weights(self, saved: CheckpointReader) -> None:
        for name, tensor in split_state_dict(self._model).weights.items():
            if self._loader and tensor.is_meta:
                self._loader.restored[name] = saved.weights.view(saved.key(name))
            elif not is_remote(tensor):
                saved.weights.copy(saved.key(name), LocalShard.of(tensor))
        saved.weights.close()

    def save_pretrained(self, folder: Path, gather: GatherWeights | None, **options: Any) -> None:
        """Writes a folder for `from_pretrained`. `gather` is None until the weights are placed."""
        gather = gather or self._gather_unplaced
        save_pretrained(self._model, folder, self._group, gather, **options)

    def _gather_unplaced(self, names: list[str]) -> dict[str, Tensor]:
        state = self._model.state_dict()
        found = {name: state[name] for name in names} if self._group.rank == 0 else {}
        empty = [name for name, tensor in found.items() if tensor.is_meta]
        return found | self._future_values("reads weights", empty)

    def _future_values(self, what: str, names: list[str]) -> dict[str, Tensor]:
        """The values that these meta parameters will get. A rank's error is raised on all."""
        values: dict[str, Tensor] = {}

        def read() -> None:
            if self._loader:
                values.update(self._loader.values(names))

        self._group.run_on_each(what, read, FILE_TIMEOUT)
        return values
