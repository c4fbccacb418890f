"""A model's parameters and buffers, as the search sees them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor, nn

from fxpipe.partition.cost.chain import ChainWeight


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
