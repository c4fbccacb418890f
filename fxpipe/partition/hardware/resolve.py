"""Devices and the links between them, so that a plan can be made for hardware that is absent.

Peak rates and sizes in the catalogue are the makers' figures (docs/planner.md lists the sources).
Efficiencies, overheads and latencies are assumptions; measured costs replace them where they can.
"""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Link:
    bandwidth: float  # bytes per second, each way
    latency: float = 0.0  # seconds

    def __post_init__(self) -> None:
        if not (self.bandwidth > 0 and self.latency >= 0):
            raise ValueError(f"{self} is impossible: give bandwidth > 0 and latency >= 0.")

    def seconds(self, nbytes: Any) -> Any:
        return self.latency + nbytes / self.bandwidth


MOST_RANKS = 65_536
SAME_MEMORY = Link(float("inf"))
PCIE = Link(25e9, 10e-6)
_ACTION = 100e-6  # seconds that the executor spends around each action


@dataclass(frozen=True)
class Device:
    """What one rank computes on."""

    name: str
    memory: int  # bytes
    flops: Mapping[str, float] = field(hash=False)  # peak, by dtype name; others run as float32
    bandwidth: float  # of its memory, in bytes per second
    launch_overhead: float = 3e-6  # seconds per operation
    action_overhead: float = 20e-6  # seconds per action of a schedule
    efficiency: float = 0.8  # the share of a peak rate that a large operation reaches
    link: Link = PCIE  # to a device in the same host
    network: Link = Link(25e9, 20e-6)  # to a device in another host
    per_host: int = 8
    asynchronous: bool = True  # Python only queues its work, and goes on meanwhile
    # Bytes, where they were measured. Devices that differ only in this share their costs.
    free: int | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        rates = (self.memory, self.bandwidth, self.efficiency, self.per_host, *self.flops.values())
        if not self.flops or not all(rate > 0 for rate in rates):
            raise ValueError(
                f"Device {self.name!r} needs positive sizes and rates, and flops for at least one "
                f"dtype, such as flops={{'bfloat16': 300e12}}; got {self}."
            )

    @property
    def available(self) -> int:
        """The bytes that a plan starts from."""
        return self.memory if self.free is None else self.free

    def seconds(self, flops: Any, nbytes: Any, dtype: str) -> Any:
        """The time of one operation, or of an array of them, on a roofline."""
        peak = self.flops.get(dtype) or self.flops.get("float32") or min(self.flops.values())
        busy = np.maximum(flops / peak, nbytes / self.bandwidth) / self.efficiency
        # The root is the time spent filling and draining the device, which small sizes feel most.
        return self.launch_overhead + busy + np.sqrt(busy * self.launch_overhead)


@dataclass(frozen=True)
class Cluster:
    """The ranks of one pipeline."""

    devices: tuple[Device, ...]
    present: bool = False  # real hardware, as opposed to a description
    hosts: tuple[int, ...] = ()  # the host of each rank; by default, hosts fill up in rank order
    one_process: bool = True  # False under torchrun, where even ranks on one device send copies

    def __post_init__(self) -> None:
        object.__setattr__(self, "devices", tuple(self.devices))
        object.__setattr__(self, "hosts", tuple(self.hosts) or _fill_hosts(self.devices))
        if not self.devices:
            raise ValueError("devices is empty: give at least one device.")
        if len(self.hosts) != len(self.devices):
            raise ValueError(f"hosts={self.hosts} must name one host for each of the devices.")

    def __len__(self) -> int:
        return len(self.devices)

    @property
    def threaded(self) -> bool:
        """Whether the ranks are threads, which share one address space and one interpreter."""
        return self.present and self.one_process

    @cached_property
    def uses_communicators(self) -> bool:
        """Whether messages go by NCCL or the like, which needs an accelerator for each process."""
        seats = set(zip(self.hosts, self.devices, strict=True))
        shares = self.present and len(seats) < len(self)
        return not self.threaded and not shares and all(d.asynchronous for d in self.devices)

    def threads(self, device: Device) -> int:
        """The CPU threads with which a rank on `device` computes."""
        sharers = self.devices.count(device) if self.one_process else 1
        return max(torch.get_num_threads() // sharers, 1)

    def shares_memory(self, a: int, b: int) -> bool:
        """Whether rank `b` can read rank `a`'s tensors where they are."""
        same_device = self.devices[a].name == self.devices[b].name
        return a == b or (self.threaded and same_device)

    def link(self, a: int, b: int) -> Link:
        if self.shares_memory(a, b):
            return SAME_MEMORY
        inside = self.hosts[a] == self.hosts[b]
        ends = (self.devices[rank] for rank in (a, b))
        return min((d.link if inside else d.network for d in ends), key=lambda end: end.bandwidth)


def _gpu(name: str, gib: int, single: float, half: float, rates: tuple[float, ...]) -> Device:
    memory, nvlink, network = (rate * 1e9 for rate in rates)
    flops = {"float32": single * 1e12, "bfloat16": half * 1e12, "float16": half * 1e12}
    inside, between = Link(nvlink, 5e-6), Link(network, 15e-6)
    return Device(name, gib * 2**30, flops, memory, link=inside, network=between)


# The SXM parts: dense TFLOP/s, then GB/s of memory, of NVLink each way, and of the network.
CATALOGUE = {
    "A100": _gpu("A100", 80, 19.5, 312, (2000, 300, 25)),
    "H100": _gpu("H100", 80, 67, 989, (3350, 450, 50)),
    "H200": _gpu("H200", 141, 67, 989, (4800, 450, 50)),
}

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
    return Cluster(resolved, present, (0,) * len(entries) if present else (), one_process)


def parse_bytes(size: str | int | float) -> int:
    """Bytes from a number or from text such as "80GB" (powers of 1000) or "80 GiB" (of 1024)."""
    match = re.fullmatch(
        r"((?:\d{1,30}(?:\.\d*)?|\.\d+)(?:e\+?\d\d?)?)\s*(?:([kmgt])(i?))?b?",
        str(size).strip().lower(),
    )
    if match:
        number, prefix, binary = match.groups()
        power = " kmgt".index(prefix or " ")
        if nbytes := round(float(number) * (1024 if binary else 1000) ** power):
            return nbytes
    raise ValueError(
        f"{size!r} is not a size: give a positive number of bytes, '80GB' or '80 GiB'."
    )


def _fill_hosts(devices: Sequence[Device]) -> tuple[int, ...]:
    hosts: list[int] = []
    for rank, device in enumerate(devices):
        host = hosts[-1] if hosts else 0
        other_kind = rank > 0 and device.name != devices[rank - 1].name
        full = rank >= device.per_host and hosts[-device.per_host] == host
        hosts.append(host + (other_kind or full))
    return tuple(hosts)


def _accelerators() -> list[torch.device]:
    kind = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if kind else 0
    return [torch.device(kind.type, index) for index in range(count) if kind]


def _first_devices(count: int | None) -> list[torch.device]:
    if count is not None and count < 1:
        raise ValueError(f"devices={count} leaves nothing to run on: ask for at least 1.")
    found = _accelerators()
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
        from fxpipe.partition.hardware.hardware_file import (
            load_devices,  # which builds on this module
        )

        return [*load_devices(str(entry))]
    ranks: list[torch.device | Device] = []
    for part in re.split(r"[+,]", str(entry)):
        match = re.fullmatch(r"(?:([1-9]\d*)\s*[x*\xd7]\s*)?(.*)", part.strip().lower(), re.DOTALL)
        assert match
        count, name = match.groups()
        if int(count or 1) > MOST_RANKS:
            raise ValueError(f"{part.strip()!r} is too many devices: the most is {MOST_RANKS:,}.")
        ranks += [CATALOGUE.get(name.upper()) or _torch_device(name)] * int(count or 1)
    return ranks


def _torch_device(name: str) -> torch.device:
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
    device, found = torch.device(device.type, device.index or 0), _accelerators()
    if device not in found:
        raise ValueError(
            f"Device {name!r} is not on this machine, which has "
            f"{', '.join(map(str, ['cpu', *found]))}. Use those, or plan for described hardware "
            "such as '8xH100'."
        )
    return device


def inspect_device(device: torch.device, threads: int) -> Device:
    """A first guess at a device that is present. `threads` matter only to a CPU."""
    if device.type == "cpu":
        return Device(
            "cpu",
            _host_memory(),
            {"float64": 35e9 * threads, "float32": 70e9 * threads},
            bandwidth=20e9 * threads,
            launch_overhead=2e-6,
            action_overhead=_ACTION,
            link=Link(2e9, 100e-6),
            network=Link(1e9, 200e-6),
            asynchronous=False,
        )
    like = next((d for name, d in CATALOGUE.items() if name in product_name(device)), None)
    like = like or replace(CATALOGUE["A100"], link=PCIE)
    memory = getattr(_properties(device), "total_memory", None) or _host_memory()
    return replace(like, name=str(device), memory=memory, action_overhead=_ACTION)


def product_name(accelerator: torch.device) -> str:
    return getattr(_properties(accelerator), "name", "")


def _properties(accelerator: torch.device) -> object:
    query = getattr(torch.get_device_module(accelerator), "get_device_properties", None)
    return query(accelerator) if query else None


def _share(device: Device, ranks: int) -> Device:
    return replace(
        device,
        memory=device.memory // ranks,
        flops={dtype: rate / ranks for dtype, rate in device.flops.items()},
        bandwidth=device.bandwidth / ranks,
    )


def _host_memory() -> int:
    if not hasattr(os, "sysconf"):
        return 16 * 2**30
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    try:  # A container may be allowed less than its host has.
        return min(memory, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    except (OSError, ValueError):
        return memory
