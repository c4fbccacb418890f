"""Sorts what traced Python writes into what a replay gets right, and what it does not.

A replay makes every write before the step has computed anything. That is the unsplit model's
order, unless something that runs during the step can see it: an opaque module, a custom autograd
function, or a tensor that shares its memory with a NumPy array.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from fxpipe.ir.pytree import SYMBOLIC
from fxpipe.ir.sizes import depends_on_data, expression
from fxpipe.state.containers import (
    MISSING,
    Contents,
    StateAddress,
    VolatileSentinel,
    WatchedArray,
    WatchedRng,
)
from fxpipe.state.watcher import StateWatcher
from fxpipe.tracer.proxy import Proxy
from fxpipe.tracer.replay.tape import leaves_by_path
from fxpipe.tracer.special_functions import TENSOR_TEXT


class PythonWrites:
    """Those of one attempt."""

    def __init__(self, state: StateWatcher) -> None:
        self._state = state
        self.start: Mapping[int, Contents] = {}  # the state from which they are counted
        self.written: set[StateAddress] = set()
        self.holders: dict[int, set[StateAddress]] = {}  # of each handle, by its index on the tape
        self.readers: dict[Any, set[int]] = {}  # the cells that each untraced function can reach
        self._seen_by_readers: list[tuple[set[int], dict[StateAddress, Any]]] = []

    def note_untraced_call(self, func: Any, *objects: Any) -> None:
        cells = self._state.reachable_from(*objects)
        self.readers.setdefault(func, set()).update(cells)
        self._seen_by_readers.append((cells, self._values(cells)))

    def finish(self, tensors: Iterable[Tensor], is_shard: bool) -> set[StateAddress]:
        """The addresses that a replay would get wrong. `tensors` are those that the graph holds."""
        final, seen, self._seen_by_readers = self._values(), self._seen_by_readers, []
        self.written = set(final).union(*(then for _, then in seen))
        shares_memory = any(not tensor.untyped_storage().resizable() for tensor in tensors)
        kinds = (WatchedRng, WatchedArray) if shares_memory else WatchedRng
        wrong = {address for address in final if isinstance(self._state.cells[address[0]], kinds)}
        traced = set()
        for address, item in final.items():
            for part in leaves_by_path(item).values():
                if type(part) is Proxy:
                    self.holders.setdefault(part.tape_index, set()).add(address)
                if type(part) in (Proxy, *SYMBOLIC):
                    traced.add(address)
                if _is_unknowable(part, is_shard):
                    wrong.add(address)
        for cells, then in seen:
            for address in (address for address in then | final if address[0] in cells):
                if address in traced or then.get(address, MISSING) is not final.get(
                    address, MISSING
                ):
                    wrong.add(address)
        return wrong

    def _values(self, among: Collection[int] | None = None) -> dict[StateAddress, Any]:
        changes, cells = self._state.changes(self.start, among), self._state.cells
        contents = {key: cells[key].read() for key, _ in changes}
        return {(key, name): contents[key].get(name) for key, name in changes}


def _is_unknowable(item: Any, is_shard: bool) -> bool:
    """Whether a replay could not give this value."""
    kind = type(item)
    if kind in SYMBOLIC:
        return is_shard or depends_on_data([expression(item)])
    if kind is Proxy:
        return isinstance(item, nn.Parameter)
    if issubclass(kind, nn.Module):
        return any(type(parameter) is Proxy for parameter in item.parameters())
    return kind is VolatileSentinel or (kind is str and TENSOR_TEXT in item)
