"""The copies of a pipeline: data-parallel replicas, and tensor-parallel shares of each stage.

Devices are numbered as a mesh of (pipeline, data, tensor), so tensor peers are neighbours.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from fxpipe.partition.hardware.free_memory import with_least_free
from fxpipe.partition.hardware.resolve import Cluster, Device, Link


@dataclass(frozen=True)
class RingGroup:
    """Devices that take part in the same collectives."""

    size: int
    link: Link

    def sent(self, nbytes: Any) -> Any:
        """By each device, to gather or to reduce-scatter a tensor. An all-reduce does both."""
        return nbytes * (self.size - 1) / self.size

    def seconds(self, nbytes: float) -> float:
        hops = (self.size - 1).bit_length()
        return nbytes and hops * self.link.latency + self.sent(nbytes) / self.link.bandwidth


@dataclass(frozen=True)
class Parallelism:
    data: int = 1
    tensor: int = 1
    fsdp: bool = False  # replicas divide weights, gradients and optimizer state between them
    sequence: bool = False  # tensor peers divide the tokens between their matrix products

    def __post_init__(self) -> None:
        check_sizes(None, self.data, self.tensor)
        for name, flag in (("fsdp", self.fsdp), ("sequence_parallel", self.sequence)):
            if type(flag) is not bool:
                raise ValueError(f"{name}={flag!r}: give True or False.")

    def __str__(self) -> str:
        return (
            f"{self.data} data{' (FSDP2)' * self.fsdp} x "
            f"{self.tensor} tensor{' (and sequence)' * self.sequence}"
        )

    @property
    def copies(self) -> int:
        """The devices that run each rank of the pipeline."""
        return self.data * self.tensor

    @property
    def replaces_parameters(self) -> bool:
        return self.tensor > 1 or self.fsdp

    def pipeline(self, cluster: Cluster) -> Cluster:
        """The ranks of one pipeline, out of all the devices."""
        if len(cluster) % self.copies:
            raise ValueError(
                f"data_parallel={self.data} and tensor_parallel={self.tensor} need a multiple of "
                f"{self.copies} devices, not {len(cluster)}. Change the sizes or the devices."
            )
        if self.copies == 1:
            return cluster
        starts = range(0, len(cluster), self.copies)
        groups = (cluster.devices[start : start + self.copies] for start in starts)
        return replace(
            cluster,
            devices=tuple(map(_weakest, groups)),
            hosts=cluster.hosts[:: self.copies],
            one_process=False,
        )

    def tensor_ring(self, device: Device) -> RingGroup:
        return _ring(device, self.tensor, stride=1)

    def data_ring(self, device: Device) -> RingGroup:
        return _ring(device, self.data, stride=self.tensor)


def check_sizes(pipeline: Any, data: Any, tensor: Any) -> None:
    sizes = {"pipeline_parallel": pipeline, "data_parallel": data, "tensor_parallel": tensor}
    for name, size in sizes.items():
        if size is not None and (type(size) is not int or size < 1):
            raise ValueError(f"{name}={size!r}: give a whole number, 1 or more.")


def divide(
    cluster: Cluster, pipeline: int | None, data: int | None, tensor: int | None
) -> tuple[Cluster, Parallelism]:
    """The pipeline takes the devices that are left; if its size is given, the replicas do.

    As many devices as the pipeline has ranks stand for each copy of it.
    """
    check_sizes(pipeline, data, tensor)
    rest = max(len(cluster) // (tensor or 1) // pipeline, 1) if pipeline else 1
    parallelism = Parallelism(data or rest, tensor or 1)
    if len(cluster) == pipeline:
        return cluster, parallelism
    if pipeline and len(cluster) != pipeline * parallelism.copies:
        raise ValueError(
            f"{parallelism} x {pipeline} pipeline is {pipeline * parallelism.copies} devices, not "
            f"{len(cluster)}. Change the sizes or the devices."
        )
    return parallelism.pipeline(cluster), parallelism


def _ring(device: Device, size: int, stride: int) -> RingGroup:
    if size * stride <= device.per_host:
        return RingGroup(size, device.link)
    # The members in one host each carry a part of the ring's traffic over their own network port.
    ports = max(device.per_host // stride, 1)
    bandwidth = min(device.link.bandwidth, ports * device.network.bandwidth)
    return RingGroup(size, Link(bandwidth, device.network.latency))


def _weakest(devices: tuple[Device, ...]) -> Device:
    """Devices that work in step go at the slowest one's pace, and fill the smallest one first."""
    slowest = min(devices, key=lambda device: (max(device.flops.values()), device.bandwidth))
    smallest = replace(slowest, memory=min(device.memory for device in devices))
    return with_least_free(smallest, devices)
