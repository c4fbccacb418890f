"""Devices and the links between them, as data, so that a plan can be made for absent hardware.

Peak rates and sizes in the catalogue are the makers' figures (docs/planner.md lists the sources).
Efficiencies, overheads and latencies are assumptions; measured costs replace them where they can.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

MOST_RANKS = 65_536


@dataclass(frozen=True)
class Link:
    """A connection between two devices."""

    bandwidth: float  # bytes per second, each way
    latency: float = 0.0  # seconds

    def __post_init__(self) -> None:
        if not (self.bandwidth > 0 and self.latency >= 0):
            raise ValueError(f"{self} is impossible: give bandwidth > 0 and latency >= 0.")

    def seconds(self, nbytes: Any) -> Any:
        """The time of one message, or of an array of them."""
        return self.latency + nbytes / self.bandwidth


SAME_MEMORY = Link(float("inf"))
PCIE = Link(25e9, 10e-6)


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
    def has_absent_accelerators(self) -> bool:
        return not self.present and all(device.asynchronous for device in self.devices)

    @property
    def threaded(self) -> bool:
        """Whether the ranks are threads, which share one address space and one interpreter."""
        return self.present and self.one_process

    @cached_property
    def uses_communicators(self) -> bool:
        """Whether messages go by NCCL or the like, which needs an accelerator for each process."""
        physical = set(zip(self.hosts, self.devices, strict=True))
        shared = self.present and len(physical) < len(self)
        return not self.threaded and not shared and all(d.asynchronous for d in self.devices)

    def threads(self, device: Device) -> int:
        """The CPU threads with which a rank on `device` computes."""
        sharers = self.devices.count(device) if self.one_process else 1
        return max(torch.get_num_threads() // sharers, 1)

    def shares_memory(self, a: int, b: int) -> bool:
        """Whether rank `b` can read rank `a`'s tensors where they are."""
        same_device = self.devices[a].name == self.devices[b].name
        return a == b or (self.threaded and same_device)

    def link(self, a: int, b: int) -> Link:
        """The connection between two ranks: the slower of its two ends."""
        if self.shares_memory(a, b):
            return SAME_MEMORY
        same_host = self.hosts[a] == self.hosts[b]
        ends = (d.link if same_host else d.network for d in (self.devices[a], self.devices[b]))
        return min(ends, key=lambda end: end.bandwidth)


def with_least_free(device: Device, copies: Iterable[Device]) -> Device:
    """`device`, with no more free memory than any of the devices that run the same stages."""
    if device.free is None:
        return device
    return replace(device, free=min(copy.available for copy in copies))


def _fill_hosts(devices: Sequence[Device]) -> tuple[int, ...]:
    """The host of each rank. A new one begins when the last is full, or the kind changes."""
    hosts: list[int] = []
    for rank, device in enumerate(devices):
        host = hosts[-1] if hosts else 0
        other_kind = rank > 0 and device.name != devices[rank - 1].name
        full = rank >= device.per_host and hosts[-device.per_host] == host
        hosts.append(host + 1 if other_kind or full else host)
    return tuple(hosts)


def _gpu(
    name: str, *, gib: int, fp32: float, half: float, hbm: float, nvlink: float, network: float
) -> Device:
    """`fp32` and `half` are dense TFLOP/s, and the bandwidths GB/s each way."""
    return Device(
        name,
        memory=gib * 2**30,
        flops={"float32": fp32 * 1e12, "bfloat16": half * 1e12, "float16": half * 1e12},
        bandwidth=hbm * 1e9,
        link=Link(nvlink * 1e9, 5e-6),
        network=Link(network * 1e9, 15e-6),
    )


CATALOGUE = {  # the SXM parts
    "A100": _gpu("A100", gib=80, fp32=19.5, half=312, hbm=2000, nvlink=300, network=25),
    "H100": _gpu("H100", gib=80, fp32=67, half=989, hbm=3350, nvlink=450, network=50),
    "H200": _gpu("H200", gib=141, fp32=67, half=989, hbm=4800, nvlink=450, network=50),
}
