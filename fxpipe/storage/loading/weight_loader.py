"""Gives values to a model on the meta device: its buffers at once, its parameters where placed."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe.layer_list import LayerList
from fxpipe.storage import hugging_face
from fxpipe.storage.loading.constructors import lost_initialisation
from fxpipe.storage.loading.initialisers import initial_values
from fxpipe.storage.loading.stored_weights import StoredWeights, Weights, WeightSource
from fxpipe.storage.local_shard import LocalShard, empty_sharded_like
from fxpipe.storage.named_tensors import (
    format_names,
    group_by_size,
    matches,
    named_tensors,
    nbytes,
    tensor_slots,
)

# Initialisers make whole tensors on the CPU, so they run in batches, which bounds the memory.
_MOST_BATCHES = 10
_LEAST_BATCH_BYTES = 2**24


class WeightLoader:
    """Fills a model's tensors from a checkpoint, else from `weights`, else from its initialisers.

    The constructor fills all but the meta parameters, since tracing reads the buffers. Those
    parameters wait for `fill`, so that a rank reads only its own.
    """

    def __init__(self, model: nn.Module, weights: Weights | WeightSource | None, seed: int) -> None:
        hugging_face.retie(model)
        self._model = model
        self._seed = seed
        if weights is not None and not isinstance(weights, Weights):
            weights = Weights(weights)
        self._stored = None if weights is None else StoredWeights(model, weights)
        self._fresh = weights.fresh if weights else ()
        self.restored: dict[str, Tensor] = {}  # a checkpoint's values, which take precedence
        _check_reachable(model)
        now = {}
        for name, tensor in named_tensors(self._model).items():
            if not tensor.is_meta and self._is_stored(name):
                now[name] = tensor.device
            elif tensor.is_meta and not isinstance(tensor, nn.Parameter):
                now[name] = torch.device("cpu")
        self.fill(now)

    def fill(self, devices: Mapping[str, torch.device]) -> None:
        """Gives the named tensors their values, on these devices.

        Each stays the same object. No meta tensor changes unless all get values.
        """
        tensors = named_tensors(self._model)
        with torch.inference_mode(False):
            allocated = {
                name: empty_sharded_like(tensors[name], device)
                for name, device in devices.items()
                if tensors[name].is_meta
            }
            self._write({name: allocated.get(name, tensors[name]) for name in devices})
            for name, values in allocated.items():
                _materialise(tensors[name], values)

    def values(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Returns the values that these parameters will get, without giving them to the model."""
        tensors = named_tensors(self._model)
        allocated = {name: empty_sharded_like(tensors[name], "cpu") for name in names}
        self._write(allocated)
        return allocated

    def _write(self, targets: Mapping[str, Tensor]) -> None:
        shards = {name: LocalShard.of(tensor) for name, tensor in targets.items()}
        for name in shards.keys() & self.restored.keys():
            shards.pop(name).take_from(self.restored[name])
        sizes = {name: nbytes(targets[name]) for name in shards if not self._is_stored(name)}
        limit = max(sum(sizes.values()) / _MOST_BATCHES, _LEAST_BATCH_BYTES)
        for batch in group_by_size(sizes, limit):
            for name, values in self._initial(batch):
                shards.pop(name).take_from(values)
        if self._stored:
            self._stored.fill(shards)

    def _initial(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        """Yields initial values: from a `LayerSpec`'s constructor, or else from initialisers."""
        others = set(names)
        if isinstance(self._model, LayerList):
            for index in dict.fromkeys(name.partition(".")[0] for name in names):
                layer = self._model.build(index, self._seed)
                if layer is None:
                    continue
                for name, table, key in tensor_slots(layer):
                    if (name := f"{index}.{name}") in others and not table[key].is_meta:
                        others.remove(name)
                        yield name, table[key]
                del layer  # before the next one is built
        if others:
            names = [name for name in names if name in others]
            self._check_constructors(names)
            yield from initial_values(self._model, names, self._seed).items()

    def _check_constructors(self, names: list[str]) -> None:
        """Refuses to initialise what a constructor has set, unless the user has named it fresh."""
        lost = lost_initialisation(self._model, names)
        refused = [name for name in lost if not matches(name, self._fresh)]
        if refused:
            raise ValueError(
                f"{lost[refused[0]]} initialises weights, which is lost on the meta device, so "
                f"{format_names(refused)} may start from other values than it gives. Move that "
                "code into an init_weights() method of the model, or pass weights. To accept "
                "the layers' defaults, name them as fresh: weights=fxpipe.Weights({}, fresh='*')."
            )
        for cause in dict.fromkeys(lost.values()):
            warnings.warn(f"{cause} initialises weights, and fresh ones lack that.", stacklevel=2)

    def _is_stored(self, name: str) -> bool:
        return self._stored is not None and name in self._stored.origins


def _materialise(tensor: Any, values: Any) -> None:
    """Moves `values` into a meta tensor, which an assignment to `.data` cannot do."""
    if compat.is_dtensor(tensor):
        compat.set_local(tensor, values)
    compat.swap_contents(tensor, values.requires_grad_(tensor.requires_grad))


def has_meta(model: nn.Module) -> bool:
    return any(table[key].is_meta for _, table, key in tensor_slots(model))


def _check_reachable(model: nn.Module) -> None:
    """Refuses meta tensors in lists and dictionaries, which have no name to be loaded by."""
    known = {id(table[key]) for _, table, key in tensor_slots(model)}
    lost = [
        f"{path}.{key}".lstrip(".")
        for path, module in model.named_modules()
        for key, items in vars(module).items()
        if isinstance(items, (list, tuple, dict))
        and any(
            isinstance(item, Tensor) and item.is_meta and id(item) not in known
            for item in (items.values() if isinstance(items, dict) else items)
        )
    ]
    if lost:
        raise ValueError(
            f"Nothing gives values to the tensors in {format_names(lost)}, which were built on "
            "the meta device. Create them with device='cpu', or register them as buffers."
        )
