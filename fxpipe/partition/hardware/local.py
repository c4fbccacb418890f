"""This machine's own devices, described from what torch and the operating system say of them."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

import torch

from fxpipe.partition.hardware.devices import CATALOGUE, PCIE, Device, Link

_ACTION_OVERHEAD = 100e-6  # seconds that the executor spends around each action


def local_accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None:
        return []
    return [torch.device(kind.type, index) for index in range(torch.accelerator.device_count())]


def inspect_device(device: torch.device, threads: int) -> Device:
    """A first guess at a device's speed, for profiling to correct. `threads` matter to a CPU."""
    if device.type == "cpu":
        return Device(
            "cpu",
            memory=_host_memory(),
            flops={"float64": 35e9 * threads, "float32": 70e9 * threads},
            bandwidth=20e9 * threads,
            launch_overhead=2e-6,
            action_overhead=_ACTION_OVERHEAD,
            link=Link(2e9, 100e-6),
            network=Link(1e9, 200e-6),
            asynchronous=False,
        )
    like = next((d for name, d in CATALOGUE.items() if name in product_name(device)), None)
    like = like or replace(CATALOGUE["A100"], link=PCIE)
    memory = getattr(_properties(device), "total_memory", None) or _host_memory()
    return replace(like, name=str(device), memory=memory, action_overhead=_ACTION_OVERHEAD)


def product_name(accelerator: torch.device) -> str:
    """Such as "NVIDIA H100 80GB HBM3", or "" if the backend does not say."""
    return getattr(_properties(accelerator), "name", "")


def _properties(accelerator: torch.device) -> object:
    query = getattr(torch.get_device_module(accelerator), "get_device_properties", None)
    return query(accelerator) if query else None


def _host_memory() -> int:
    if not hasattr(os, "sysconf"):
        return 16 * 2**30
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:  # A container may be allowed less than its host has.
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return memory
