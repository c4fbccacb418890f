"""Runs a block's `forward` on its own rank, and skips it on the others."""

from __future__ import annotations

import itertools
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch.rng import StepSeed, reseeded
from fxpipe.comm.distributed_group import DistributedGroup
from fxpipe.generation import kv_cache
from fxpipe.generation.block_arguments import find_cache, map_tensors, map_values, shared_dicts
from fxpipe.generation.placed_blocks import PlacedBlock
from fxpipe.generation.remote_tensor import RemoteTensor

# A dictionary that the blocks share, and its contents with their values fetched.
_SharedDict = tuple[MutableMapping[Any, Any], dict[Any, Any]]


@dataclass
class _OutputSpec:
    """What a block did at its first call. The ranks that skip it repeat that at every call."""

    outputs: list[Any]  # as `RemoteForward._run` returns them, with a dtype for each tensor
    cache_layers: list[int]  # that it filled


class RemoteForward:
    """Replaces the `forward` of every block for one call of `generate`. Results are remote tensors.

    After a block's first call, its rank sends the others the structure of what it returned.
    """

    def __init__(self, group: DistributedGroup) -> None:
        self._group = group
        self._specs: dict[PlacedBlock, _OutputSpec] = {}
        self._rows_and_tokens = (0, 0)  # that the blocks are working on
        self._seeds = itertools.count(StepSeed.peek())

    def __call__(
        self, block: PlacedBlock, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        arguments = (*args, *kwargs.values())
        cache = find_cache(arguments)
        if cache is not None and block.path.endswith(".0"):
            hidden = next(item for item in arguments if isinstance(item, Tensor))
            self._rows_and_tokens = hidden.shape[0], hidden.shape[1]

        fetch = partial(RemoteTensor.fetch, ranks=[block.rank])
        args = map_tensors(fetch, args, RemoteTensor)
        kwargs = map_values(fetch, kwargs, RemoteTensor)
        shared = [(each, map_values(fetch, each, RemoteTensor)) for each in shared_dicts(arguments)]
        if block.rank == self._group.rank:
            result, *additions = self._run(block, partial(forward, *args, **kwargs), cache, shared)
        else:
            result, *additions = self._skip(block, cache)
        for (dictionary, _), entries in zip(shared, additions, strict=True):
            dictionary.update(entries)
        return result

    def _run(
        self, block: PlacedBlock, call: Callable[[], Any], cache: Any, shared: list[_SharedDict]
    ) -> list[Any]:
        """Returns the block's result, then the entries that it put in each shared dictionary."""
        is_first_call = block not in self._specs
        lengths_before = kv_cache.lengths(cache) if is_first_call else {}
        originals = [dict(dictionary) for dictionary, _ in shared]
        for dictionary, fetched in shared:
            dictionary.update(fetched)
        if block.module.training:  # Dropout must not advance the generator that all sample from.
            with reseeded(self._group.device, next(self._seeds) + block.rank * 2**40):
                outputs = [call()]
        else:
            outputs = [call()]
        for (dictionary, fetched), original in zip(shared, originals, strict=True):
            outputs.append([(k, v) for k, v in dictionary.items() if v is not fetched.get(k)])
            dictionary.update(original)

        dtypes = map_tensors(lambda tensor: tensor.dtype, outputs)
        if is_first_call:
            grown = kv_cache.lengths(cache).items() - lengths_before.items()
            self._share_spec(block, _OutputSpec(dtypes, sorted(index for index, _ in grown)))
        elif dtypes != self._specs[block].outputs:
            raise ValueError(
                f"{block.path} returns other things from one token to the next, so other processes "
                "cannot skip it. Generate in one process."
            )
        return map_tensors(lambda t: RemoteTensor.of(self._group, block.rank, t.dtype, t), outputs)

    def _share_spec(self, block: PlacedBlock, spec: _OutputSpec) -> None:
        self._specs[block] = spec
        for peer in range(self._group.size):
            if peer != self._group.rank:
                self._group.send_object(peer, spec)

    def _skip(self, block: PlacedBlock, cache: Any) -> list[Any]:
        """Returns what `_run` does on the block's own rank, without the values."""
        if block not in self._specs:
            self._specs[block] = self._group.recv_object(block.rank)
        spec = self._specs[block]
        for index in spec.cache_layers:
            kv_cache.append_placeholders(cache, index, *self._rows_and_tokens, self._group.device)
        remote = partial(RemoteTensor.of, self._group, block.rank, local=None)
        return map_tensors(remote, spec.outputs, torch.dtype)
