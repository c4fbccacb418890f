"""The groups of one pipeline whose ranks are processes: one for each set of the mesh's axes."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor

from fxpipe.comm import objects
from fxpipe.comm.c10d.collectives import Collectives
from fxpipe.comm.channel import Channel
from fxpipe.comm.connections import ConnectionOptions, Connections
from fxpipe.comm.group import SETUP_TIMEOUT, Group
from fxpipe.comm.mesh import AXES, DATA, PIPELINE, TENSOR, Mesh
from fxpipe.comm.world import Disagreement, World

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


class DistributedGroup(Group):
    """The processes that differ from this one only along some axes of the mesh.

    All communication must be inside `guarded`. Collectives on tensors exist for the data axis and
    the tensor axis, and take contiguous tensors; their `what` names them in the log.
    """

    def __init__(self, groups: MeshGroups, axes: tuple[str, ...], ranks: Sequence[int]) -> None:
        super().__init__(ranks, ranks.index(groups.mesh.rank), groups.device)
        self._groups = groups
        self._axes = axes
        self._world = groups.job

    @property
    def _channel(self) -> Channel:
        return self._groups.connections.channel

    @cached_property
    def host(self) -> Group:
        """The same ranks, for tensors in host memory. They travel in order with the objects."""
        return _HostGroup(self._groups, self._axes, self.ranks)

    def send_object(self, peer: int, item: Any) -> None:
        objects.send_object(self._world.control, [self.ranks[peer]], item)

    def recv_object(self, peer: int) -> Any:
        return objects.recv_objects(self._world.control, [self.ranks[peer]])()[0]

    def all_gather_object(self, what: str, item: T, purpose: str = "control") -> list[T]:
        return self._world.all_gather_object(what, item, self.ranks, purpose)

    def run_on_each(
        self, what: str, work: Callable[[], T], timeout: float = SETUP_TIMEOUT
    ) -> list[T]:
        with self.guarded(begins=True), self.extended_timeout(timeout):
            result, error = None, None
            try:
                result = work()
            except (ValueError, TypeError, OSError) as raised:
                if not objects.survives_pickling(raised):
                    raise
                error = raised
            results, errors = zip(*self.all_gather_object(what, (result, error)), strict=True)
            if error := error or next(filter(None, errors), None):
                if self.size == self._world.size:
                    self._world.mark_raised_everywhere(error)
                raise error
            return list(results)

    def all_reduce(self, what: str, tensor: Tensor, largest: bool = False) -> Callable[[], None]:
        """Starts a sum or a maximum in place, and returns the function that waits for it."""
        return self._collectives.all_reduce(what, tensor, largest)

    def all_gather(self, what: str, output: Tensor, tensor: Tensor) -> None:
        """Fills `output` with the members' tensors, in `collective_order`."""
        self._collectives.all_gather(what, output, tensor)

    def reduce_scatter(self, what: str, output: Tensor, tensor: Tensor) -> None:
        """Sums `tensor` over the members, and gives each one chunk, in `collective_order`."""
        self._collectives.reduce_scatter(what, output, tensor)

    @property
    def collective_order(self) -> Sequence[int]:
        """`ranks`, as the collectives arrange them.

        FSDP2 numbers the replicas as torch's own groups do: by rank, whatever the mesh's order.
        """
        return sorted(self.ranks) if self._axes == (DATA,) else self.ranks

    @property
    def _collectives(self) -> Collectives:
        (axis,) = self._axes
        return self._groups.connections.collectives[axis]

    def device_mesh(self) -> DeviceMesh:
        """The same ranks, for DTensors. All ranks of the job must ask for it together."""
        (axis,) = self._axes
        return self._groups.device_mesh()[axis]

    def guarded(self, begins: bool = False) -> AbstractContextManager[None]:
        """See `MeshGroups.guarded`."""
        return self._groups.guarded(begins)

    def synchronize(self) -> None:
        """See `MeshGroups.synchronize`."""
        self._groups.synchronize()

    def extended_timeout(self, seconds: float = SETUP_TIMEOUT) -> AbstractContextManager[None]:
        return self._world.extended_timeout(seconds)


class _HostGroup(DistributedGroup):
    """A group whose tensors take the control channel."""

    @property
    def _channel(self) -> Channel:
        return self._world.control


class MeshGroups:
    """A pipeline's groups, and the connections under them, which it renews after a failure.

    Every process of the job makes its own at the same time. `describe` names a rank in error
    messages. `on_backward_failure` is explained at `guarded`.
    """

    def __init__(
        self,
        mesh: Mesh,
        device: torch.device,
        backend: str,
        timeout: float,
        describe: Callable[[int], str],
        on_backward_failure: Callable[[BaseException], None],
    ) -> None:
        self.mesh = mesh
        self.device = device
        self.timeout = timeout
        self.job = World.join(device)
        self.tracker = self.job.tracker
        self._describe = describe
        self._on_backward_failure = on_backward_failure
        self._process_id = os.getpid()
        self._connected_pairs: set[frozenset[tuple[int, int]]] = set()

        self.world = DistributedGroup(self, AXES, range(self.job.size))
        self.pipeline = self._group(PIPELINE)
        self.data = self._group(DATA)
        self.tensor = self._group(TENSOR)
        self.replica = self._group(PIPELINE, TENSOR)  # the ranks that get the same batch

        with self.job.collective_section():
            ours = (socket.gethostname(), _identify(device)), device, mesh.grid.tolist()
            gathered = self.world.all_gather_object("makes a pipeline", ours)
            locations, devices, grids = zip(*gathered, strict=True)
            _check_same(grids, "the mesh")
            _check_same([device.type for device in devices], "the kind of device")
            self.hosts: list[str] = [host for host, _ in locations]  # by rank in the job
            self.device_sharers: int = locations.count(locations[mesh.rank])  # this one included
            self._options = ConnectionOptions(
                backend=backend,
                devices=devices,
                own_devices=device.type != "cpu" and len(set(locations)) == len(locations),
                collective_ranks={
                    axis: group.collective_order
                    for axis, group in ((DATA, self.data), (TENSOR, self.tensor))
                    if group.size > 1
                },
            )
            self.connections: Connections = self.job.connect(self, self._options)

    def _group(self, *axes: str) -> DistributedGroup:
        return DistributedGroup(self, axes, self.mesh.ranks_along(*axes))

    def connect(self) -> None:
        """Renews the connections if a failure has closed them. That takes every process of the job.

        So it is only for the start of an operation: further in, aborted connections must fail.
        """
        if not self.connections.is_open:
            self.connections = self.job.connect(self, self._options)
            self._connected_pairs.clear()

    def connect_pairs(self, pairs: frozenset[tuple[int, int]]) -> None:
        """Makes a communicator for each source and destination in `pipeline`, if it has none.

        A step calls it before it begins, while there is memory for them.
        """
        if pairs not in self._connected_pairs:
            ranks = self.pipeline.ranks
            with self.job.extended_timeout():
                self.connections.connect_pairs((ranks[a], ranks[b]) for a, b in pairs)
            self._connected_pairs.add(pairs)

    def synchronize(self) -> None:
        """Waits until this rank's messages have arrived or left. Raises unless all of them have."""
        self.connections.synchronize()

    def device_mesh(self) -> DeviceMesh:
        """The whole mesh, for DTensors. All ranks must ask for it together."""
        transport = self._options.collective_transport(self.device)
        return self.job.device_mesh(transport, self.device.type, self.mesh.grid.tolist(), AXES)

    @property
    def is_busy(self) -> bool:
        """Whether the process is inside a `guarded` section, of this pipeline or another."""
        return self.job.is_busy

    @contextmanager
    def guarded(self, begins: bool = False) -> Iterator[None]:
        """Surrounds communication, so that a failure inside it reaches every rank. It may nest.

        A section that `begins` an operation exchanges control messages first, and then calls
        `connect` itself. Any other outermost section is a part of the user's backward pass. That
        may be the first thing to follow a failure, so it connects here; and if it fails, the error
        goes to `on_backward_failure` before it is raised.
        """
        check_not_forked(self._process_id)
        section = self.job.collective_section(self.timeout, self._describe)
        if begins or self.is_busy:
            with section:
                yield
            return
        try:
            with section:
                self.connect()
                yield
        except BaseException as error:
            self._on_backward_failure(error)
            raise


def check_not_forked(process_id: int) -> None:
    """Raises unless this is the process that made the pipeline."""
    if os.getpid() != process_id:
        raise RuntimeError(
            f"This pipeline belongs to process {process_id}, and its threads and connections do "
            "not survive a fork. Make a new pipeline in this process, or call it from its own."
        )


def _identify(device: torch.device) -> str:
    """A name that is equal in two processes of a host if they use the same physical device."""
    get_properties = getattr(torch.get_device_module(device), "get_device_properties", None)
    properties = get_properties(device) if get_properties else None
    return str(getattr(properties, "uuid", device))


def _check_same(items: Sequence[object], what: str) -> None:
    for rank, item in enumerate(items):
        if item != items[0]:
            raise Disagreement(
                f"Ranks 0 and {rank} disagree on {what}: {items[0]} against {item}. Pass the same "
                "options to auto_pipeline on every rank."
            )
