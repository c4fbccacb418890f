"""The processes of one pipeline, as they take turns on each token."""

from __future__ import annotations

import ctypes
import os
import socket
from collections.abc import Collection, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxpipe.comm import Manifest
from fxpipe.comm.backend import contiguous
from fxpipe.comm.port import Port
from fxpipe.comm.world import World

T = TypeVar("T")
_MOST_AXES = 8
_HEADER = Manifest.of("shapes", (contiguous([1 + _MOST_AXES], torch.int64),))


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

    def gather(self, what: str, item: T) -> list[T]:
        self.cores.give_back()
        return self._world.gather(what, item, self._peers)

    def send(self, tensor: Tensor, ranks: Collection[int]) -> None:
        self.cores.give_back()
        shape = [tensor.dim(), *tensor.shape] + [0] * (_MOST_AXES - tensor.dim())
        header = torch.tensor(shape, device=self.device)
        for rank in ranks:
            self._port.send(self._peers[rank], [header], _HEADER)
            self._port.send(self._peers[rank], [tensor], _manifest(tensor.shape, tensor.dtype))
        self._port.flush()  # the model may go on to write to it

    def receive(self, dtype: torch.dtype, rank: int) -> Tensor:
        self.cores.give_back()
        axes, *shape = self._take(rank, _HEADER).tolist()
        return self._take(rank, _manifest(shape[:axes], dtype))

    def _take(self, rank: int, manifest: Manifest) -> Any:
        return self._port.receive(self._peers[rank], manifest)()[0]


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


def _manifest(shape: Sequence[int], dtype: torch.dtype) -> Manifest:
    return Manifest.of("activations", (contiguous(shape, dtype),))
