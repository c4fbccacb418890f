"""Sorts what traced Python writes into what a replay gets right, and what it does not.

A replay makes every write before the step has computed anything. That is the unsplit model's
order, unless code that runs during the step, an opaque module or a custom function, can see it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn
from torch.fx import Graph

from fxpipe.tracer.builder import Handle
from fxpipe.tracer.cells import MISSING, Address, Contents, Poison, RandomSource
from fxpipe.tracer.functions import Apply
from fxpipe.tracer.opaque import Opaque
from fxpipe.tracer.recorder import TEXT
from fxpipe.tracer.sizes import depends_on_data, expression
from fxpipe.tracer.state import State
from fxpipe.tracer.structure import SYMBOLIC, Constant, paths
from fxpipe.tracer.tape import by_path

Snapshot = Mapping[int, Contents]


class Writes:
    """The writes of one attempt. `for_export`, there will be no replay to make any."""

    def __init__(self, state: State, for_export: bool) -> None:
        self._state, self._for_export = state, for_export
        self._at_opaque_calls: list[dict[Address, Any]] = []
        self.written: set[Address] = set()
        self.shared: set[int] = set()  # the cells that code which runs during the step can reach
        self.leaves_tensors = False

    def note_opaque_call(self, start: Snapshot) -> None:
        self._at_opaque_calls.append(self._writes(start))

    def finish(self, start: Snapshot, graph: Graph, is_shard: bool) -> set[Address]:
        """The addresses that a replay would get wrong."""
        final, earlier, self._at_opaque_calls = self._writes(start), self._at_opaque_calls, []
        targets = {node.target for node in graph.nodes if isinstance(node.target, (Opaque, Apply))}
        if any(isinstance(target, Apply) for target in targets):
            earlier.append({})
        if targets:
            self.shared = self._state.reachable_from(*(x for t in targets for x in _roots(t)))
        self.written = set(final).union(*earlier)
        traced = {address for address, item in final.items() if _is_traced(item)}
        self.leaves_tensors = bool(traced)
        if self._for_export:
            return self.written
        early = traced | {
            address
            for then in earlier
            for address in then.keys() | final.keys()
            if then.get(address, MISSING) is not final.get(address, MISSING)
        }
        wrong = {address for address, item in final.items() if _is_unknowable(item, is_shard)}
        draws = {a for a in final if isinstance(self._state.cells[a[0]], RandomSource)}
        return wrong | draws | {address for address in early if address[0] in self.shared}

    def _writes(self, start: Snapshot) -> dict[Address, Any]:
        changes, cells = self._state.changes(start), self._state.cells
        contents = {key: cells[key].read() for key, _ in changes}
        return {(key, name): contents[key].get(name) for key, name in changes}


def _roots(target: Opaque | Apply) -> Iterator[Any]:
    if isinstance(target, Opaque):
        yield target.callee
        yield from (end.value for _, end in paths(target.arguments) if isinstance(end, Constant))


def _is_traced(item: Any) -> bool:
    return any(type(part) in (Handle, *SYMBOLIC) for part in by_path(item).values())


def _is_unknowable(item: Any, is_shard: bool) -> bool:
    """Whether a value has something in it that a replay could not give."""
    for part in by_path(item).values():
        kind = type(part)
        if kind is Poison or (kind is str and TEXT in part):
            return True
        if kind in SYMBOLIC and (is_shard or depends_on_data([expression(part)])):
            return True
        if kind is Handle and isinstance(part, nn.Parameter):
            return True
        if issubclass(kind, nn.Module) and any(type(p) is Handle for p in part.parameters()):
            return True
    return False
