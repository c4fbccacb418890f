"""Carries a pipeline's messages while its processes take turns on each token."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from fxpipe.comm import MessageSpec
from fxpipe.comm.backend import contiguous_spec
from fxpipe.comm.channel import Channel
from fxpipe.comm.world import World
from fxpipe.generation.cores import Cores

T = TypeVar("T")
Shape = tuple[int, ...]
_MOST_AXES = 8


class GenerationChannel:
    def __init__(
        self, world: World, port: Channel, peers: Sequence[int], device: torch.device, cores: Cores
    ) -> None:
        """`peers` has the world's number for each of the pipeline's ranks."""
        self._world, self._port, self._peers = world, port, peers
        self.device, self.cores = device, cores
        self.rank, self.ranks = peers.index(world.rank), range(len(peers))
        self._shapes: dict[Any, deque[Shape]] = defaultdict(lambda: deque(maxlen=2))
        self._untold: list[Any] = []
        self._heard: dict[int, deque[Any]] = defaultdict(deque)

    def gather(self, what: str, item: T) -> list[T]:
        self._end_turn()
        return self._world.gather(what, item, self._peers)

    def announce(self, item: Any) -> None:
        """Every other rank is to `hear` the item, which leaves when this rank's turn ends."""
        self._untold.append(item)

    def hear(self, rank: int) -> Any:
        """That rank's next announcement."""
        self._end_turn()
        if not self._heard[rank]:
            self._heard[rank].extend(self._world.hear(self._peers[rank]))
        return self._heard[rank].popleft()

    def send(self, topic: Hashable, tensor: Tensor, rank: int) -> None:
        """Copies the tensor. Its shape goes first, in the same message if it is the one that this
        topic has settled on."""
        self._end_turn()
        shape, shapes = tuple(tensor.shape), self._shapes[topic, self.rank, rank]
        header, peer, expected = _header(shape, self.device), self._peers[rank], _settled(shapes)
        if shape != expected:
            filler = tensor.new_zeros(expected)
            self._port.send(peer, [header, filler], _manifest(expected, tensor.dtype))
        self._port.send(peer, [header, tensor], _manifest(shape, tensor.dtype))
        shapes.append(shape)

    def receive(self, topic: Hashable, dtype: torch.dtype, rank: int) -> Tensor:
        self._end_turn()

        def take(shape: Shape) -> Any:
            return self._port.receive(self._peers[rank], _manifest(shape, dtype))()

        shapes = self._shapes[topic, rank, self.rank]
        header, tensor = take(expected := _settled(shapes))
        axes, *sizes = header.tolist()
        shapes.append(shape := tuple(sizes[:axes]))
        return tensor if shape == expected else take(shape)[1]

    def _end_turn(self) -> None:
        self.cores.give_back()
        if self._untold:
            for peer in set(self._peers) - {self._world.rank}:
                self._world.tell(peer, self._untold)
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
