"""All that a pipeline does with weights on disk, before and after it has placed them."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch.remote_parameters import is_remote
from fxpipe._torch.rng import StepSeed
from fxpipe.layer_list import LayerList
from fxpipe.storage.checkpoint import named_optimizer, pretrained, save_load
from fxpipe.storage.checkpoint.save_load import CheckpointReader, TrainingState
from fxpipe.storage.loading.stored_weights import Weights, WeightSource
from fxpipe.storage.loading.weight_loader import WeightLoader, has_meta
from fxpipe.storage.local_shard import LocalShard
from fxpipe.storage.named_tensors import split_state_dict
from fxpipe.storage.ranks import Ranks

_CPU = torch.device("cpu")


class WeightStore:
    def __init__(
        self, model: nn.Module, weights: Weights | WeightSource | None, ranks: Ranks
    ) -> None:
        self._model, self._ranks = model, ranks
        self._placed = False
        self._waiting: list[torch.optim.Optimizer] = []  # were loaded before the placement
        self._loader: WeightLoader | None = None  # for as long as parameters lack values

        def begin() -> None:
            self._loader = WeightLoader(model, weights, seed)

        if weights is not None or has_meta(model):
            drawn = model.seed if isinstance(model, LayerList) else StepSeed.draw()
            seed = ranks.decide("draws a seed", lambda: drawn)
            ranks.each("opens the weights", begin)

    def fill(self, devices: Mapping[str, torch.device] | None = None) -> None:
        """Gives values to this process's meta parameters: on their `devices`, else on the CPU."""
        if loader := self._loader:
            empty = (name for name, p in self._model.named_parameters() if p.is_meta)
            loader.fill({name: devices[name] if devices else _CPU for name in empty})
            self._loader = None

    def place(self, devices: Mapping[str, torch.device]) -> None:
        """The last step of placing the weights."""
        self._ranks.each("loads its weights", lambda: self.fill(devices))
        while self._waiting:
            named_optimizer.settle(self._waiting.pop())
        self._placed = True

    def save(self, folder: Path, run: TrainingState, held: Collection[str], extra: Any) -> None:
        """`held`: the keys of the state dict that this process keeps up to date."""
        weights = {name: t for name, t in split_state_dict(self._model)[0].items() if name in held}
        empty = [name for name, tensor in weights.items() if tensor.is_meta]
        own = {name: tensor for name, tensor in weights.items() if not tensor.is_meta}
        share = empty[self._ranks.rank :: self._ranks.size]
        self._ranks.each("reads its weights", lambda: own.update(self._values(share)))
        save_load.save(folder, self._ranks, run, own, extra)

    def load(self, folder: Path, run: TrainingState) -> Any:
        saved = CheckpointReader(folder, self._ranks, run)
        self._ranks.each("reads a checkpoint", lambda: self._restore(saved))
        return saved.restore_others()

    def save_pretrained(self, folder: Path, collect: pretrained.Collect, **options: Any) -> None:
        def collect_unplaced(names: list[str]) -> dict[str, Tensor]:
            state = self._model.state_dict()
            found = {name: state[name] for name in names if self._ranks.rank == 0}
            empty = [name for name, tensor in found.items() if tensor.is_meta]
            self._ranks.each("reads weights", lambda: found.update(self._values(empty)))
            return found

        collect = collect if self._placed else collect_unplaced
        pretrained.save_pretrained(self._model, folder, self._ranks, collect, **options)

    def _values(self, names: list[str]) -> dict[str, Tensor]:
        return self._loader.values(names) if self._loader else {}

    def _restore(self, saved: CheckpointReader) -> None:
        for name, tensor in split_state_dict(self._model)[0].items():
            if self._loader and tensor.is_meta:
                self._loader.restored[name] = saved.weights.view(saved.key(name))
            elif not is_remote(tensor):
                saved.weights.copy(saved.key(name), LocalShard.of(tensor))
        saved.weights.close()
        for optimizer, record in zip(saved.optimizers, saved.records, strict=False):
            optimizer.load(record, saved.states, self._is_unplaced)
            if not self._placed:
                self._waiting.append(optimizer.optimizer)

    def _is_unplaced(self, parameter: Tensor) -> bool:
        """Whether this process may turn out not to hold it, or has no memory for it yet."""
        return parameter.is_meta or (self._ranks.size > 1 and not self._placed)
