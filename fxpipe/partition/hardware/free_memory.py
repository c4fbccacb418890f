"""How much of each present accelerator's memory a model's plan may count on."""

from __future__ import annotations

import gc
from collections import Counter
from dataclasses import replace

import torch
from torch import nn

from fxpipe._torch import remote_parameters
from fxpipe.partition.hardware.devices import Cluster

_STEPS = 100  # Free memory counts in hundredths of the whole, so that runs get the same plan.
_LARGE = 0.05  # a share of the memory that is worth a garbage collection


def with_free_memory(cluster: Cluster, model: nn.Module) -> Cluster:
    """`cluster`, with what is free on each accelerator now.

    Asking a device creates a context on it, so under torchrun pass only the process's own.
    """
    if not cluster.present:
        return cluster
    free = {}
    for device, sharers in Counter(cluster.devices).items():
        place = torch.device(device.name)
        if hasattr(torch.get_device_module(place), "mem_get_info"):
            unclaimed, reusable = _unclaimed_and_reusable(place, model)
            share = unclaimed // sharers + (
                reusable // sharers if cluster.one_process else reusable
            )
            hundredths = min(share * _STEPS // device.memory, _STEPS)
            free[device] = device.memory * hundredths // _STEPS
    return replace(cluster, devices=tuple(replace(d, free=free.get(d)) for d in cluster.devices))


def _unclaimed_and_reusable(device: torch.device, model: nn.Module) -> tuple[int, int]:
    """The bytes that no process holds, and those that this one has cached or holds for `model`."""
    module = torch.get_device_module(device)
    weights = _bytes_on(device, model)
    unclaimed, total = module.mem_get_info(device)
    if module.memory_allocated(device) - weights > _LARGE * total:
        gc.collect()  # A model that was dropped may linger in reference cycles.
        unclaimed, _ = module.mem_get_info(device)
    return unclaimed, module.memory_reserved(device) - module.memory_allocated(device) + weights


def _bytes_on(device: torch.device, model: nn.Module) -> int:
    """The bytes of the model's weights, gradients and buffers, which a plan counts by itself."""
    held = [t for t in (*model.parameters(), *model.buffers()) if remote_parameters.has_values(t)]
    gradients = [t.grad for t in held if t.is_leaf and t.grad is not None]
    return sum(t.numel() * t.element_size() for t in (*held, *gradients) if t.device == device)
