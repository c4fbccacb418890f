"""The copies of a pipeline: data-parallel replicas, and tensor-parallel shares of each stage.

Devices are numbered as a mesh of (pipeline, data, tensor), so tensor peers are neighbours.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from fxpipe.partition.hardware.devices import Cluster, Device, Link, with_least_free


@dataclass(frozen=True)
class RingGroup:
    """Devices that take part in the same collectives."""

    size: int
    link: Link

    def sent(self, nbytes: float) -> float:
        """The bytes that each device sends to all-gather or to reduce-scatter a tensor."""
        return nbytes * (self.size - 1) / self.size

    def seconds(self, nbytes: float) -> float:
        """The time of an all-gather or a reduce-scatter. An all-reduce does both."""
        if not nbytes:
            return 0.0
        hops = (self.size - 1).bit_length()
        return hops * self.link.latency + self.sent(nbytes) / self.link.bandwidth


@dataclass(frozen=True)
class Parallelism:
    """The data-parallel and tensor-parallel sizes that go with a pipeline."""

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
        fsdp = " (FSDP2)" if self.fsdp else ""
        sequence = " (and sequence)" if self.sequence else ""
        return f"{self.data} data{fsdp} x {self.tensor} tensor{sequence}"

    @property
    def copies(self) -> int:
        """The devices that run each rank of the pipeline."""
        return self.data * self.tensor

    @property
    def replaces_parameters(self) -> bool:
        """Whether the model's parameters become shards of themselves."""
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


def check_sizes(pipeline: int | None, data: int | None, tensor: int | None) -> None:
    """Refuses a size that is given and is no positive integer."""
    sizes = {"pipeline_parallel": pipeline, "data_parallel": data, "tensor_parallel": tensor}
    for name, size in sizes.items():
        if size is not None and (type(size) is not int or size < 1):
            raise ValueError(f"{name}={size!r}: give a whole number, 1 or more.")


def mesh_shape(
    devices: int, pipeline: int | None, data: int | None, tensor: int | None
) -> tuple[int, int, int]:
    """The pipeline, data and tensor sizes, with those that are None filled in.

    The pipeline takes the devices that are left; if its size is given, the replicas do. The caller
    must check that the product is `devices`, and say in its own terms what to change.
    """
    check_sizes(pipeline, data, tensor)
    rest = max(devices // ((pipeline or 1) * (data or 1) * (tensor or 1)), 1)
    if pipeline is None:
        return rest, data or 1, tensor or 1
    return pipeline, data or rest, tensor or 1


def divide(
    cluster: Cluster, pipeline: int | None, data: int | None, tensor: int | None
) -> tuple[Cluster, Parallelism]:
    """Divides all the devices into the ranks of one pipeline, and the numbers of its copies.

    If there are only as many devices as the pipeline has ranks, they stand for each copy of it.
    """
    _, data, tensor = mesh_shape(len(cluster), pipeline, data, tensor)
    parallelism = Parallelism(data, tensor)
    if len(cluster) == pipeline:
        return cluster, parallelism
    if pipeline and len(cluster) != pipeline * parallelism.copies:
        raise ValueError(
            f"{parallelism} x {pipeline} pipeline is {pipeline * parallelism.copies} devices, not "
            f"{len(cluster)}. Change the sizes or the devices."
        )
    return parallelism.pipeline(cluster), parallelism


def _ring(device: Device, size: int, stride: int) -> RingGroup:
    """The group of `size` devices that are `stride` apart, with the link that limits it."""
    if size * stride <= device.per_host:
        return RingGroup(size, device.link)
    # The members in one host each carry a part of the ring's traffic over their own network port.
    ports = max(device.per_host // stride, 1)
    bandwidth = min(device.link.bandwidth, ports * device.network.bandwidth)
    return RingGroup(size, Link(bandwidth, device.network.latency))


def _weakest(devices: tuple[Device, ...]) -> Device:
    """One device for some that work in step: with the least speed and the least memory."""
    slowest = min(devices, key=lambda device: (max(device.flops.values()), device.bandwidth))
    smallest = replace(slowest, memory=min(device.memory for device in devices))
    return with_least_free(smallest, devices)
