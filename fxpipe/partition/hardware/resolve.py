"""Reads the `devices=` option: a count, torch devices, a description like "8xH100", or a file."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch

from fxpipe.partition.hardware.devices import CATALOGUE, MOST_RANKS, Cluster, Device
from fxpipe.partition.hardware.hardware_file import load_devices
from fxpipe.partition.hardware.local import inspect_device, local_accelerators

Devices = int | str | torch.device | Device | Sequence[str | torch.device | Device] | Cluster | None


def resolve_cluster(devices: Devices = None, one_process: bool = True) -> Cluster:
    """The cluster that a user means by `devices`. Without `one_process`, each rank is a process."""
    if isinstance(devices, Cluster):
        return devices
    if devices is None or (isinstance(devices, int) and not isinstance(devices, bool)):
        devices = _first_devices(devices)
    if isinstance(devices, str) or not isinstance(devices, Sequence):
        devices = [devices]  # type: ignore[list-item]
    entries = [entry for given in devices for entry in _expand(given)]
    sharers = Counter(entry for entry in entries if isinstance(entry, torch.device))
    # A process has threads of its own, and threads divide theirs.
    threads = torch.get_num_threads() * (1 if one_process else sharers[torch.device("cpu")])
    shares = {d: _share(inspect_device(d, threads), count) for d, count in sharers.items()}
    resolved = tuple(shares[e] if isinstance(e, torch.device) else e for e in entries)
    present = sharers.total() == len(entries)
    hosts = (0,) * len(entries) if present else ()
    return Cluster(resolved, present=present, hosts=hosts, one_process=one_process)


def _first_devices(count: int | None) -> list[torch.device]:
    """That many of this machine's accelerators, by default all; without any, CPU workers."""
    if count is not None and count < 1:
        raise ValueError(f"devices={count} leaves nothing to run on: ask for at least 1.")
    found = local_accelerators()
    if not found:
        return [torch.device("cpu")] * (count or 2)
    if count is not None and count > len(found):
        raise ValueError(
            f"devices={count}, but this machine has {len(found)} {found[0].type} device(s). Ask "
            f"for fewer, or let ranks share one with devices=['{found[0]}'] * {count}."
        )
    return found[:count]


def _expand(entry: object) -> list[torch.device | Device]:
    """The ranks that one entry names: "4xA100+4xH100" names eight."""
    if isinstance(entry, Device):
        return [entry]
    if isinstance(entry, os.PathLike) or str(entry).lower().endswith(".json"):
        return [*load_devices(str(entry))]
    ranks: list[torch.device | Device] = []
    for part in re.split(r"[+,]", str(entry)):
        match = re.fullmatch(r"(?:([1-9]\d*)\s*[x*\xd7]\s*)?(.*)", part.strip().lower(), re.DOTALL)
        assert match
        count, name = int(match[1] or 1), match[2]
        if count > MOST_RANKS:
            raise ValueError(f"{part.strip()!r} is too many devices: the most is {MOST_RANKS:,}.")
        ranks += [CATALOGUE.get(name.upper()) or _torch_device(name)] * count
    return ranks


def _torch_device(name: str) -> torch.device:
    """The device of this machine that has this name."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise ValueError(
            f"Unknown device {name!r}. Name a torch device ('cpu', 'cuda:0'), describe hardware "
            f"from the catalogue ({', '.join(CATALOGUE)}) as in '8xH100', or pass a Device or a "
            "hardware file (.json)."
        ) from None
    if device.type == "cpu":
        return torch.device("cpu")
    device = torch.device(device.type, device.index or 0)
    found = local_accelerators()
    if device not in found:
        raise ValueError(
            f"Device {name!r} is not on this machine, which has "
            f"{', '.join(map(str, ['cpu', *found]))}. Use those, or plan for described hardware "
            "such as '8xH100'."
        )
    return device


def _share(device: Device, ranks: int) -> Device:
    """What each of the ranks that use one physical device gets of it."""
    return replace(
        device,
        memory=device.memory // ranks,
        flops={dtype: rate / ranks for dtype, rate in device.flops.items()},
        bandwidth=device.bandwidth / ranks,
    )
