"""Generation across processes: each runs the model's `forward`, and skips the others' parts."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch.rng import StepSeed, reseeded
from fxpipe.generation import kv_cache
from fxpipe.generation.block_arguments import convert, convert_values, find_cache, shelves
from fxpipe.generation.channel import GenerationChannel
from fxpipe.generation.placed_blocks import PlacedBlock
from fxpipe.generation.remote_tensor import RemoteTensor


@dataclass
class _Habit:
    """What a part did at its first call, which the ranks that skip it imitate from then on."""

    outline: Any  # of its result and of what it put on shelves, with a dtype for each tensor
    layers: list[int]  # of the cache, that it filled


class RemoteForward:
    """Stands in for the `forward` of every part."""

    def __init__(self, courier: GenerationChannel) -> None:
        self._courier = courier
        self._habits: dict[PlacedBlock, _Habit] = {}
        self._extent: tuple[int, int] = (0, 0)  # the rows and tokens that the blocks are working on
        self._seeds = itertools.count(StepSeed.peek())

    def __call__(
        self, part: PlacedBlock, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        arguments = (*args, *kwargs.values())
        cache, shared = find_cache(arguments), shelves(arguments)
        if cache is not None and part.path.endswith(".0"):
            hidden = next(item for item in arguments if isinstance(item, Tensor))
            self._extent = hidden.shape[0], hidden.shape[1]

        fetch = partial(RemoteTensor.bring, ranks=[part.rank])
        args, kwargs = (
            convert(fetch, args, RemoteTensor),
            convert_values(fetch, kwargs, RemoteTensor),
        )
        stocked = [(shelf, convert_values(fetch, shelf, RemoteTensor)) for shelf in shared]
        if part.rank == self._courier.rank:
            result, *left = self._run(part, partial(forward, *args, **kwargs), cache, stocked)
        else:
            result, *left = self._skip(part, cache)
        for shelf, items in zip(shared, left, strict=True):
            shelf.update(items)
        return result

    def _run(
        self, part: PlacedBlock, call: Callable[[], Any], cache: Any, stocked: list[Any]
    ) -> Any:
        """The part's result, and then the items that it has put on each shelf."""
        courier, is_new = self._courier, part not in self._habits
        before = kv_cache.lengths(cache) if is_new else {}
        remotes = [dict(shelf) for shelf, _ in stocked]
        for shelf, stock in stocked:
            shelf.update(stock)
        courier.cores.take()
        if part.module.training:  # Dropout must leave alone the generator that all sample from.
            with reseeded(courier.device, next(self._seeds) + part.rank * 2**40):
                results = [call()]
        else:
            results = [call()]
        for (shelf, stock), earlier in zip(stocked, remotes, strict=True):
            results.append([(k, item) for k, item in shelf.items() if item is not stock.get(k)])
            shelf.update(earlier)

        outline = convert(lambda tensor: tensor.dtype, results)
        if is_new:
            grown = kv_cache.lengths(cache).items() - before.items()
            self._habits[part] = _Habit(outline, sorted(index for index, _ in grown))
            courier.announce(self._habits[part])
        elif outline != self._habits[part].outline:
            raise ValueError(
                f"{part.path} returns other things from one token to the next, so other processes "
                "cannot skip it. Generate in one process."
            )
        serials = itertools.count()
        return convert(
            lambda held: RemoteTensor.of(courier, part, next(serials), held.dtype, held), results
        )

    def _skip(self, part: PlacedBlock, cache: Any) -> Any:
        """What `_run` returns on the part's own rank, without the values."""
        courier, serials = self._courier, itertools.count()
        if part not in self._habits:
            self._habits[part] = courier.hear(part.rank)
        for index in self._habits[part].layers:
            kv_cache.keep_pace(cache, index, *self._extent, courier.device)
        return convert(
            lambda dtype: RemoteTensor.of(courier, part, next(serials), dtype, None),
            self._habits[part].outline,
            torch.dtype,
        )
