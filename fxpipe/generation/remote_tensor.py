"""A block's result stays where it was computed, and every rank gets a `RemoteTensor` for it.

Since all ranks run the same code, all see at the same moment who needs its values:

    another block takes it     it goes to that block's rank, if it is not there already
    other code touches it      it goes to every rank

So nothing is sent between two blocks of one rank, and all ranks meet the messages in one order.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import cache
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.comm import MessageSpec
from fxpipe.comm.backend import contiguous_spec
from fxpipe.comm.distributed_group import DistributedGroup
from fxpipe.generation.block_arguments import map_tensors, map_values

# What can be read without the values.
_METADATA = {Tensor.dtype.__get__, Tensor.device.__get__, Tensor.requires_grad.__get__}  # type: ignore[attr-defined]


class RemoteTensor(Tensor):
    """A tensor whose values only some ranks have. Any torch function on it fetches them."""

    _group: DistributedGroup
    _source: int  # the rank that computed it
    _holders: set[int]  # the ranks that have its values
    _local: Tensor | None  # those values, if this is such a rank

    @classmethod
    def of(
        cls, group: DistributedGroup, source: int, dtype: torch.dtype, local: Tensor | None
    ) -> RemoteTensor:
        remote: RemoteTensor = compat.make_subclass(cls, _empty(dtype, group.device))
        remote._group = group
        remote._source = source
        remote._holders = {source}
        remote._local = local
        return remote

    def fetch(self, ranks: Collection[int] | None = None) -> Tensor | None:
        """Gets the values to these ranks, or to all, and returns them if this rank has them."""
        group = self._group
        for rank in ranks or range(group.size):
            if rank in self._holders:
                continue
            self._holders.add(rank)
            if group.rank == self._source:
                assert self._local is not None
                _send(group, rank, self._local)
            elif group.rank == rank:
                self._local = _receive(group, self._source, self.dtype)
        return self._local

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            with compat.without_torch_function():
                return func(*args)
        return func(*map_tensors(cls.fetch, args, cls), **map_values(cls.fetch, kwargs or {}, cls))


def _send(group: DistributedGroup, peer: int, tensor: Tensor) -> None:
    """Sends the shape, and then a copy: the model may write the tensor before it has left."""
    shape = tuple(tensor.shape)
    group.send_object(peer, shape)
    copy = tensor.detach().clone(memory_format=torch.contiguous_format)
    group.send(peer, [copy], _message_spec(shape, tensor.dtype))


def _receive(group: DistributedGroup, peer: int, dtype: torch.dtype) -> Tensor | None:
    shape = group.recv_object(peer)
    return group.recv(peer, _message_spec(shape, dtype))()[0]


def _message_spec(shape: tuple[int, ...], dtype: torch.dtype) -> MessageSpec:
    return MessageSpec.of("activations", (contiguous_spec(shape, dtype),))


@cache
def _empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, dtype=dtype, device=device)
