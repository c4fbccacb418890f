"""A model's parameters and buffers, as the search sees them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from fxpipe.partition.cost.chain import Chain, ChainWeight
from fxpipe.partition.hardware.devices import Device


def list_weights(
    model: nn.Module, readers: Mapping[str, Sequence[int]], modules: Sequence[str]
) -> tuple[ChainWeight, ...]:
    """Every parameter and buffer. One that zeros reads goes with its nearest relatives.

    `readers` gives the units that read each, and `modules` the module of each unit.
    """
    first_unit = {"": 0}
    for unit, path in enumerate(modules):
        while path not in first_unit:
            first_unit[path] = unit
            path = path.rpartition(".")[0]

    def nearest(path: str) -> int:
        while path not in first_unit:
            path = path.rpartition(".")[0]
        return first_unit[path]

    found = []
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        weight = chain_weight(
            name, tensor, readers.get(name) or [nearest(name)], tensor.requires_grad
        )
        found.append(weight if name in readers else replace(weight, read=False))
    return tuple(found)


def chain_weight(name: str, tensor: Tensor, readers: Sequence[int], trainable: bool) -> ChainWeight:
    return ChainWeight(
        name,
        shape=tuple(tensor.shape),
        nbytes=tensor.numel() * tensor.dtype.itemsize,
        trainable=trainable,
        is_buffer=not isinstance(tensor, nn.Parameter),
        readers=tuple(sorted(set(readers))),
    )


def chain_of_modules(model: nn.Module, devices: Sequence[Device]) -> Chain:
    """For a model that is not traced: its modules in order, each a pass over its weights."""
    owners = {path: m for path, m in model.named_modules() if list(m.parameters(recurse=False))}
    readers = {
        name: [unit]
        for unit, (path, module) in enumerate(owners.items())
        for name, _ in module.named_parameters(path, recurse=False)
    }
    modules = tuple(owners) or ("",)
    weights = list_weights(model, readers, modules)
    zeros = np.zeros(len(modules))
    nbytes = zeros.copy()
    for weight in weights:
        nbytes[weight.readers[0]] += weight.nbytes
    return Chain(
        names=tuple(f"{path}:module" for path in modules),
        modules=modules,
        seconds={d: np.outer(d.seconds(0, nbytes, "float32"), (1, 2, 0)) for d in devices},
        saved_bytes=zeros,
        deferred_bytes=zeros,
        scratch_bytes=zeros,
        edges=(),
        weights=weights,
    )
