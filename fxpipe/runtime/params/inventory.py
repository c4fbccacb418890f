"""Notices layers that are added to a wrapped model, and gives them one value in all processes.

Each process builds such a layer from its own seed. All take rank 0's values, and all go on holding
the layer: they get the same gradient for it, and so make the same update.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxpipe._torch import compat, remote_parameters
from fxpipe.runtime import consistency
from fxpipe.storage.named_tensors import named_tensors

if TYPE_CHECKING:
    from fxpipe.runtime.runners.processes import ProcessRunner


class ModelInventory:
    """The modules, parameters and buffers that a model has at one time."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.parameters = dict(model.named_parameters())
        self._members = [*model.modules(), *model.buffers()]  # kept, so that no id is reused
        self._outline = _outline(model)

    def is_current(self) -> bool:
        return _outline(self._model) == self._outline

    def newcomers(self) -> dict[str, Tensor]:
        """The tensors that the model has gained since, and the parameters that it has resized."""
        known = {id(member) for member in self._members}
        sizes = set(self._outline)
        added = {
            id(tensor)
            for module in self._model.modules()
            if id(module) not in known
            for tensor in vars(module).values()
        }
        added.update(id(buffer) for buffer in self._model.buffers() if id(buffer) not in known)
        added.update(id(p) for p in self._model.parameters() if _identify(p) not in sizes)
        return {name: t for name, t in named_tensors(self._model).items() if id(t) in added}


def _outline(model: nn.Module) -> list[Any]:
    """Buffers count by name, since a forward pass may replace them."""

    def entries() -> Iterator[Any]:
        for module in model.modules():
            parameters, buffers = compat.weight_tables(module)
            yield id(module), *compat.submodule_table(module), *parameters, *buffers
            yield from (_identify(p) for p in parameters.values() if p is not None)

    with compat.without_torch_function():
        return list(entries())


def _identify(parameter: Tensor) -> tuple[int, torch.Size | None]:
    return id(parameter), None if nn.parameter.is_lazy(parameter) else parameter.shape


def admit(runner: ProcessRunner, tensors: dict[str, Tensor]) -> dict[str, int]:
    """Gives all processes rank 0's values of those `tensors` that all of them hold.

    Returns the pipeline rank of each parameter that only one of them holds.
    """
    world, parameters = runner.world, dict(runner.placement.model.named_parameters())
    consistency.check_models(world.gather("has changed the model", consistency.outline(parameters)))
    held = {
        name for name, parameter in parameters.items() if not remote_parameters.is_remote(parameter)
    }
    whole = {name: list(tensor.shape) for name, tensor in tensors.items() if _is_whole(tensor)}
    helds, wholes = zip(*world.gather("lists its weights", (held, whole)), strict=True)
    common = (name for name in wholes[0] if all(w.get(name) == wholes[0][name] for w in wholes))
    consistency.broadcast_weights(world, runner.connect(), {name: tensors[name] for name in common})

    owners = {}
    for name in parameters:
        holders = [rank for rank, peer in enumerate(runner.peers) if name in helds[peer]]
        if len(holders) == 1:
            owners[name] = holders[0]
        elif len(holders) != len(runner.peers):
            raise ValueError(
                f"{name} has values on {len(holders)} of the pipeline's {len(runner.peers)} ranks. "
                "Make the same change to the model on every rank, with new parameters."
            )
    return owners


def _is_whole(tensor: Tensor) -> bool:
    return consistency.is_comparable(tensor) and remote_parameters.has_values(tensor)
