"""Generation across processes: each runs the model's `forward`, and skips the others' parts.

A part's result stays where it was computed, and every rank gets a `Remote` for it. Since all run
the same code, all see at the same moment who needs its values:

    another part takes it      it goes to that part's rank, if it is not there already
    other code touches it      it goes to every rank

So between two blocks of one rank nothing is sent.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxpipe import torch_internals as internals
from fxpipe.generation import caches
from fxpipe.generation.parts import Part, convert, convert_values, shelves
from fxpipe.generation.team import Team
from fxpipe.randomness import StepSeed, reseeded

_KNOWN = {Tensor.dtype.__get__, Tensor.device.__get__, Tensor.requires_grad.__get__}  # type: ignore[attr-defined]


class Remote(Tensor):
    """A tensor whose values some ranks have."""

    team: Team
    part: Part  # that computed it
    serial: int  # among that part's results
    holders: set[int]
    held: Any

    @classmethod
    def of(cls, team: Team, part: Part, serial: int, dtype: torch.dtype, held: Any) -> Remote:
        remote = internals.make_subclass(cls, torch.empty(0, dtype=dtype, device=team.device))
        vars(remote).update(team=team, part=part, serial=serial, holders={part.rank}, held=held)
        return remote

    def bring(self, ranks: Collection[int] | None = None) -> Any:
        """Gets the values to these ranks, or to all. Returns them, if this rank has them."""
        team, topic = self.team, (self.part, self.serial)
        if lacking := sorted({*(ranks or team.ranks)} - self.holders):
            self.holders.update(lacking)
            for rank in lacking if team.rank == self.part.rank else ():
                team.send(topic, self.held, rank)
            if team.rank in lacking:
                self.held = team.receive(topic, self.dtype, self.part.rank)
        return self.held

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _KNOWN:
            with internals.without_torch_function():
                return func(*args)
        return func(*convert(cls.bring, args, cls), **convert_values(cls.bring, kwargs or {}, cls))


@dataclass
class _Habit:
    """What a part did at its first call, which the ranks that skip it imitate from then on."""

    outline: Any  # of its result and of what it put on shelves, with a dtype for each tensor
    layers: list[int]  # of the cache, that it filled


class Relay:
    def __init__(self, team: Team) -> None:
        self._team = team
        self._habits: dict[Part, Any] = {}
        self._extent: tuple[int, int] = (0, 0)  # the rows and tokens that the blocks are working on
        self._seeds = itertools.count(StepSeed.peek())

    def __call__(
        self, part: Part, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        team, cache, shared = self._team, caches.find_cache(args, kwargs), shelves(args, kwargs)
        if cache is not None and part.path.endswith(".0"):
            hidden = next(item for item in (*args, *kwargs.values()) if isinstance(item, Tensor))
            self._extent = hidden.shape[0], hidden.shape[1]

        def fetch(remote: Remote) -> Any:
            return remote.bring([part.rank])

        args, kwargs = convert(fetch, args, Remote), convert_values(fetch, kwargs, Remote)
        stocks = [convert_values(fetch, shelf, Remote) for shelf in shared]
        found: list[Tensor] = []
        seen, is_new = None, part not in self._habits
        if part.rank == team.rank:
            before = caches.lengths(cache) if is_new else {}
            results = self._run(part, lambda: forward(*args, **kwargs), shared, stocks)
            convert(found.append, results)
            grown = caches.lengths(cache).items() - before.items() if is_new else ()
            outline = convert(lambda tensor: tensor.dtype, results)
            seen = _Habit(outline, sorted(index for index, _ in grown))
        if is_new:
            self._habits[part] = team.gather(f"runs {part.path}", seen)[part.rank]
        habit = self._habits[part]
        if seen and seen.outline != habit.outline:
            raise ValueError(
                f"{part.path} returns other things from one token to the next, so other processes "
                "cannot skip it. Generate in one process."
            )
        for index in habit.layers if part.rank != team.rank else ():
            caches.keep_pace(cache, index, *self._extent, team.device)

        held, serials = iter(found), itertools.count()
        result, *left = convert(
            lambda dtype: Remote.of(team, part, next(serials), dtype, next(held, None)),
            habit.outline,
            torch.dtype,
        )
        for shelf, items in zip(shared, left, strict=True):
            shelf.update(items)
        return result

    def _run(
        self, part: Part, call: Callable[[], Any], shared: list[Any], stocks: list[Any]
    ) -> Any:
        """The part's result, and then the items that it has put on each shelf."""
        remotes = [dict(shelf) for shelf in shared]
        for shelf, stock in zip(shared, stocks, strict=True):
            shelf.update(stock)
        self._team.cores.take()
        # Dropout must leave the generator alone, from which all ranks sample in step.
        noisy = part.module.training
        with (
            reseeded(self._team.device, next(self._seeds) + part.rank * 2**40)
            if noisy
            else nullcontext()
        ):
            results = [call()]
        for shelf, stock, earlier in zip(shared, stocks, remotes, strict=True):
            results.append([(k, item) for k, item in shelf.items() if item is not stock.get(k)])
            shelf.update(earlier)
        return results
