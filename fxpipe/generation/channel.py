"""Carries a pipeline's messages while its processes take turns on each token."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxpipe.comm import MessageSpec
from fxpipe.comm.backend import contiguous_spec
from fxpipe.comm.distributed_group import DistributedGroup
from fxpipe.generation.cores import Cores

T = TypeVar("T")
Shape = tuple[int, ...]
_MOST_AXES = 8


class GenerationChannel:
    def __init__(self, group: DistributedGroup, cores: Cores) -> None:
        self._group, self.device, self.cores = group, group.device, cores
        self.rank, self.ranks = group.rank, range(group.size)
        self._shapes: dict[Any, deque[Shape]] = defaultdict(lambda: deque(maxlen=2))
        self._untold: list[Any] = []
        self._heard: dict[int, deque[Any]] = defaultdict(deque)

    def gather(self, what: str, item: T) -> list[T]:
        self._end_turn()
        return self._group.all_gather_object(what, item)

    def announce(self, item: Any) -> None:
        """Every other rank is to `hear` the item, which leaves when this rank's turn ends."""
        self._untold.append(item)

    def hear(self, rank: int) -> Any:
        """That rank's next announcement."""
        self._end_turn()
        if not self._heard[rank]:
            self._heard[rank].extend(self._group.recv_object(rank))
        return self._heard[rank].popleft()

    def send(self, topic: Hashable, tensor: Tensor, rank: int) -> None:
        """Copies the tensor. Its shape goes first, in the same message if it is the one that this
        topic has settled on."""
        self._end_turn()
        shape, shapes = tuple(tensor.shape), self._shapes[topic, self.rank, rank]
        header, peer, expected = _header(shape, self.device), rank, _settled(shapes)
        if shape != expected:
            filler = tensor.new_zeros(expected)
            self._group.send(peer, [header, filler], _manifest(expected, tensor.dtype))
        self._group.send(peer, [header, tensor], _manifest(shape, tensor.dtype))
        shapes.append(shape)

    def receive(self, topic: Hashable, dtype: torch.dtype, rank: int) -> Tensor:
        self._end_turn()

        def take(shape: Shape) -> Any:
            return self._group.recv(rank, _manifest(shape, dtype))()

        shapes = self._shapes[topic, rank, self.rank]
        header, tensor = take(expected := _settled(shapes))
        axes, *sizes = header.tolist()
        shapes.append(shape := tuple(sizes[:axes]))
        return tensor if shape == expected else take(shape)[1]

    def _end_turn(self) -> None:
        self.cores.give_back()
        if self._untold:
            for peer in set(self.ranks) - {self.rank}:
                self._group.send_object(peer, self._untold)
            self._untold = []


def _settled(latest: deque[Shape]) -> Shape:
    return latest[0] if len(latest) == 2 and latest[0] == latest[1] else (1,)


@lru_cache(256)
def _header(shape: Shape, device: torch.device) -> Tensor:
    return torch.tensor([len(shape), *shape] + [0] * (_MOST_AXES - len(shape)), device=device)


@lru_cache(256)
def _manifest(shape: Shape, dtype: torch.dtype) -> MessageSpec:
    header = contiguous_spec([1 + _MOST_AXES], torch.int64)
    return MessageSpec.of("activations", (header, contiguous_spec(shape, dtype)))
