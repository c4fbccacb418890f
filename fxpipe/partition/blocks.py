"""The repeated blocks of a model, read from the numbers in its module paths (`layers.3.mlp`).

They give a stage a short name, and they are what people count when they split a model by hand.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import groupby

_BLOCK = re.compile(r"(?:[^.]*\.)*?\d+(?=\.|$)")
_MOST_NAMES = 4  # in one stage's description


class Blocks:
    """Groups a chain's units by block. `modules` has the path of each unit's module."""

    def __init__(self, modules: Sequence[str]) -> None:
        self._modules = modules
        owners = {path: block_of(path) or path for path in set(modules)}
        self._owners = [owners[path] for path in modules]  # a block, or a module outside them all
        self._first: dict[str, int] = {}
        self._last: dict[str, int] = {}
        for unit, owner in enumerate(self._owners):
            self._first.setdefault(owner, unit)
            self._last[owner] = unit
        self._starts = [unit for owner, unit in self._first.items() if block_of(owner)]

    def even_cuts(self, stages: int) -> tuple[int, ...]:
        """Equally many blocks per stage; what precedes or follows them joins the nearest stage.

        Where there are too few blocks, modules are counted, and failing that, units.
        """
        units = range(len(self._modules))
        modules = [0, *(u for u in units[1:] if self._modules[u] != self._modules[u - 1])]
        starts = next((s for s in (self._starts, modules) if len(s) >= stages), units)
        # Rounding up gives the spare blocks to stages before the last, which has the head.
        picks = (-(-len(starts) * stage // stages) for stage in range(1, stages))
        return tuple(starts[pick] if pick < len(starts) else len(units) for pick in picks)

    def describe(self, start: int, end: int) -> str:
        """The modules of units `start` to `end`, such as "wte, h.0-2, h.3 (to attn.c_proj)"."""
        owners = [owner for owner in dict.fromkeys(self._owners[start:end]) if owner]
        # A container's own operations, between its blocks, are not worth a name.
        owners = [o for o in owners if not any(other.startswith(f"{o}.") for other in owners)]
        names = merge_runs([owner + self._part(owner, start, end) for owner in owners])
        if len(names) > _MOST_NAMES:
            names = [names[0], "...", *names[2 - _MOST_NAMES :]]
        return ", ".join(names) or ("(root)" if start < end else "(empty)")

    def labels(self) -> list[str]:
        """Each unit's block or module. A container's own operations count with the child before."""
        parents = {o[:i] for o in set(self._owners) for i, c in enumerate(o) if c == "."}
        containers = parents | {""}
        label = next((owner for owner in self._owners if owner not in containers), "")
        labels = []
        for owner in self._owners:
            if owner not in containers:
                label = owner
            labels.append(label)
        return labels

    def _part(self, owner: str, start: int, end: int) -> str:
        """Which part of `owner` lies between two cuts; nothing, if all of it does."""
        begins_before = self._first[owner] < start
        ends_after = self._last[owner] >= end
        if not (begins_before or ends_after):
            return ""
        paths = (self._modules[u] for u in range(start, end) if self._owners[u] == owner)
        inner = [path[len(owner) + 1 :] for path in paths if path != owner]
        if not inner:
            return " (part)"
        limits = []
        if begins_before:
            limits.append(f"from {inner[0]}")
        if ends_after:
            limits.append(f"to {inner[-1]}")
        return f" ({' '.join(limits)})"


def block_of(path: str) -> str | None:
    """The path up to its first number, as `layers.3` of `layers.3.mlp`; None if it has none."""
    match = _BLOCK.match(path)
    return match.group() if match else None


def merge_runs(names: Sequence[str]) -> list[str]:
    """Writes h.0, h.1, h.2 as h.0-2, and likewise h.0.mlp, h.1.mlp as h.0-1.mlp."""

    def run(item: tuple[int, str]) -> object:
        index, name = item
        block = block_of(name)
        if block is None or " " in name:
            return index
        parent, _, number = block.rpartition(".")
        return parent, int(number) - index, name.removeprefix(block)

    def merged(first: str, last: str) -> str:
        block = block_of(last)
        if first == last or block is None:
            return first
        return f"{block_of(first)}-{block.rpartition('.')[2]}{last.removeprefix(block)}"

    runs = ([name for _, name in items] for _, items in groupby(enumerate(names), run))
    return [merged(each[0], each[-1]) for each in runs]
