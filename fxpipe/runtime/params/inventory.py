"""Notices layers that are added to a wrapped model, and gives them one value in all processes.

Each process builds such a layer from its own seed. All take rank 0's values, and all go on holding
the layer: they get the same gradient for it, and so make the same update.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import compat, remote_parameters
from fxpipe.comm.distributed_group import MeshGroups
from fxpipe.runtime import consistency
from fxpipe.storage.named_tensors import named_tensors


class ModelInventory:
    """A snapshot of which modules, parameters and buffers a model has."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.parameters = dict(model.named_parameters())
        self._members = [*model.modules(), *model.buffers()]  # kept, so that no id is reused
        self._structure = _structure(model)

    def is_current(self) -> bool:
        return _structure(self._model) == self._structure

    def new_tensors(self) -> dict[str, Tensor]:
        """The tensors that the model has gained since, and the parameters that it has resized."""
        known = {id(member) for member in self._members}
        structure = set(self._structure)
        added = {
            id(tensor)
            for module in self._model.modules()
            if id(module) not in known
            for tensor in vars(module).values()
        }
        added.update(id(buffer) for buffer in self._model.buffers() if id(buffer) not in known)
        added.update(id(p) for p in self._model.parameters() if _id_and_shape(p) not in structure)
        return {name: t for name, t in named_tensors(self._model).items() if id(t) in added}


def _structure(model: nn.Module) -> list[Any]:
    """An entry for each module and each parameter, which changes if it is replaced or resized.

    Buffers count only by name, since a forward pass may replace them.
    """
    entries: list[Any] = []
    with compat.without_torch_function():
        for module in model.modules():
            parameters, buffers = compat.weight_tables(module)
            entries.append((id(module), *compat.submodule_table(module), *parameters, *buffers))
            entries.extend(_id_and_shape(p) for p in parameters.values() if p is not None)
    return entries


def _id_and_shape(parameter: Tensor) -> tuple[int, torch.Size | None]:
    return id(parameter), None if nn.parameter.is_lazy(parameter) else parameter.shape


def broadcast_new_weights(
    model: nn.Module, groups: MeshGroups, tensors: Mapping[str, Tensor]
) -> dict[str, int]:
    """Gives all processes rank 0's values of those `tensors` that all of them hold.

    Returns the pipeline rank of each parameter that only one of the pipeline's ranks holds.
    """
    world = groups.world
    parameters = dict(model.named_parameters())
    descriptions = consistency.describe_weights(parameters)
    consistency.check_models(world.all_gather_object("has changed the model", descriptions))

    held = {name for name, p in parameters.items() if not remote_parameters.is_remote(p)}
    shapes = {
        name: list(tensor.shape)
        for name, tensor in tensors.items()
        if consistency.is_comparable(tensor) and remote_parameters.has_values(tensor)
    }
    gathered = world.all_gather_object("lists its weights", (held, shapes))
    held_by_rank, shapes_by_rank = zip(*gathered, strict=True)
    common = {
        name: tensors[name]
        for name, shape in shapes_by_rank[0].items()
        if all(theirs.get(name) == shape for theirs in shapes_by_rank)
    }
    groups.connect()
    consistency.broadcast_weights(world, common)

    owners = {}
    ranks = groups.pipeline.ranks
    for name in parameters:
        holders = [index for index, rank in enumerate(ranks) if name in held_by_rank[rank]]
        if len(holders) == 1:
            owners[name] = holders[0]
        elif len(holders) != len(ranks):
            raise ValueError(
                f"{name} has values on {len(holders)} of the pipeline's {len(ranks)} ranks. "
                "Make the same change to the model on every rank, with new parameters."
            )
    return owners
