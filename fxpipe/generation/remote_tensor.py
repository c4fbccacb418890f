"""A part's result stays where it was computed, and every rank gets a `RemoteTensor` for it.

Since all ranks run the same code, all see at the same moment who needs its values:

    another part takes it      it goes to that part's rank, if it is not there already
    other code touches it      it goes to every rank

So between two blocks of one rank nothing is sent.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.generation.block_arguments import convert, convert_values
from fxpipe.generation.channel import GenerationChannel
from fxpipe.generation.placed_blocks import PlacedBlock

_KNOWN = {Tensor.dtype.__get__, Tensor.device.__get__, Tensor.requires_grad.__get__}  # type: ignore[attr-defined]


class RemoteTensor(Tensor):
    """A tensor whose values some ranks have."""

    courier: GenerationChannel
    part: PlacedBlock  # that computed it
    serial: int  # among that part's results
    holders: set[int]
    held: Any

    @classmethod
    def of(
        cls,
        courier: GenerationChannel,
        part: PlacedBlock,
        serial: int,
        dtype: torch.dtype,
        held: Any,
    ) -> RemoteTensor:
        remote: RemoteTensor = compat.make_subclass(cls, _blank(dtype, courier.device))
        remote.courier, remote.part, remote.serial = courier, part, serial
        remote.holders, remote.held = {part.rank}, held
        return remote

    def bring(self, ranks: Collection[int] | None = None) -> Any:
        """Gets the values to these ranks, or to all. Returns them, if this rank has them."""
        courier, source, topic = self.courier, self.part.rank, (self.part, self.serial)
        for rank in ranks or courier.ranks:
            if rank not in self.holders:
                self.holders.add(rank)
                if courier.rank == source:
                    courier.send(topic, self.held, rank)
                elif courier.rank == rank:
                    self.held = courier.receive(topic, self.dtype, source)
        return self.held

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _KNOWN:
            with compat.without_torch_function():
                return func(*args)
        return func(*convert(cls.bring, args, cls), **convert_values(cls.bring, kwargs or {}, cls))


@cache
def _blank(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)
