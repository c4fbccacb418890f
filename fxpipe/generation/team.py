"""The processes of one pipeline, as they take turns on each token."""

from __future__ import annotations

import ctypes
import os
import socket
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxpipe.comm import Manifest
from fxpipe.comm.backend import contiguous
from fxpipe.comm.port import Port
from fxpipe.comm.world import World

T = TypeVar("T")
Shape = tuple[int, ...]
_MOST_AXES = 8
_HEADER = contiguous([1 + _MOST_AXES], torch.int64)


class Team:
    def __init__(
        self, world: World, port: Port, peers: Sequence[int], device: torch.device
    ) -> None:
        """`peers` has the world's number for each of the pipeline's ranks."""
        self._world, self._port, self._peers, self.device = world, port, peers, device
        self.rank, self.ranks = peers.index(world.rank), range(len(peers))
        seat = socket.gethostname(), torch.get_num_threads()
        seats = world.gather("counts its cores", seat, peers)
        cores = sum(threads for host, threads in seats if host == seat[0] and device.type == "cpu")
        self.cores = Cores(cores)
        self._shapes: dict[Any, deque[Shape]] = defaultdict(lambda: deque(maxlen=2))

    def gather(self, what: str, item: T) -> list[T]:
        self.cores.give_back()
        return self._world.gather(what, item, self._peers)

    def send(self, topic: Hashable, tensor: Tensor, rank: int) -> None:
        """Returns at once, having copied the tensor. Its shape goes first, in the same message
        if it is the one that this topic has settled on."""
        self.cores.give_back()
        shape, peer = tuple(tensor.shape), self._peers[rank]
        expected = self._expect(topic, self.rank, rank)
        header = torch.tensor([len(shape), *shape] + [0] * (_MOST_AXES - len(shape)))
        guess = tensor if shape == expected else tensor.new_zeros(expected)
        self._port.send(peer, [header.to(self.device), guess], _manifest(expected, tensor.dtype))
        if shape != expected:
            self._port.send(peer, [header.to(self.device), tensor], _manifest(shape, tensor.dtype))
        self._shapes[topic, self.rank, rank].append(shape)

    def receive(self, topic: Hashable, dtype: torch.dtype, rank: int) -> Tensor:
        self.cores.give_back()

        def take(shape: Shape) -> Any:
            return self._port.receive(self._peers[rank], _manifest(shape, dtype))()

        header, tensor = take(expected := self._expect(topic, rank, self.rank))
        axes, *sizes = header.tolist()
        self._shapes[topic, rank, self.rank].append(shape := tuple(sizes[:axes]))
        return tensor if shape == expected else take(shape)[1]

    def _expect(self, *route: Any) -> Shape:
        latest = self._shapes[route]
        return latest[0] if len(latest) == 2 and latest[0] == latest[1] else (1,)


class Cores:
    """While one rank computes the others wait, so it may use their cores too."""

    def __init__(self, total: int) -> None:
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else total
        self._own, self._total, self._taken = torch.get_num_threads(), min(total, allowed), False
        self._dismiss = getattr(ctypes.CDLL(None), "omp_pause_resource_all", None)

    def take(self) -> None:
        if not self._taken and self._total > self._own:
            torch.set_num_threads(self._total)
            self._taken = True

    def give_back(self) -> None:
        if self._taken:
            torch.set_num_threads(self._own)
            self._taken = False
            if self._dismiss:  # idle OpenMP threads would spin on the cores of the next rank
                self._dismiss(1)


def _manifest(shape: Shape, dtype: torch.dtype) -> Manifest:
    return Manifest.of("activations", (_HEADER, contiguous(shape, dtype)))
