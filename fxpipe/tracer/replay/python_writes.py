"""Finds the writes to Python state that traced code makes, and that a replay would get wrong.

A replay makes every write before the step has computed anything. That gives the unsplit model's
result, unless something that runs during the step can see the write: an opaque module, a custom
autograd function, or a tensor that shares its memory with a NumPy array.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from fxpipe.ir.pytree import SYMBOLIC
from fxpipe.ir.sizes import depends_on_data, expression
from fxpipe.state.containers import MISSING, StateAddress, WatchedArray, WatchedRng
from fxpipe.state.sentinels import VolatileSentinel
from fxpipe.state.watcher import SavedContents, StateWatcher
from fxpipe.tracer.proxy import Proxy
from fxpipe.tracer.replay.tape import leaves_by_path
from fxpipe.tracer.special_functions import TENSOR_TEXT


class PythonWrites:
    """The writes of one tracing attempt, and the untraced calls that can read them."""

    def __init__(self, state: StateWatcher) -> None:
        self._state = state
        self._baseline: SavedContents = {}
        self.written: set[StateAddress] = set()
        self.holders: dict[int, set[StateAddress]] = {}  # of each proxy, by its index on the tape
        self.readers: dict[Any, set[int]] = {}  # the containers that each untraced call can reach
        # For each untraced call: those containers, and what had been written to them by then.
        self._seen_by_calls: list[tuple[set[int], dict[StateAddress, Any]]] = []

    def begin(self) -> None:
        """Counts writes from the present state."""
        self._baseline = self._state.snapshot()

    def so_far(self, among: Iterable[int] | None = None) -> set[StateAddress]:
        """The entries that have changed since `begin`, in all containers or in those `among`."""
        return self._state.changes(self._baseline, among)

    def undo(self) -> None:
        self._state.restore(self._baseline)

    def release(self) -> None:
        """Drops the snapshot that `begin` took, since it may refer to proxies."""
        self._baseline = {}

    def note_untraced_call(self, func: Any, *objects: Any) -> None:
        """Notes a call that will run during the step, and that is given these objects."""
        containers = self._state.reachable_from(*objects)
        self.readers.setdefault(func, set()).update(containers)
        self._seen_by_calls.append((containers, self._state.values_at(self.so_far(containers))))

    def finish(self, captured: Iterable[Tensor], is_shard: bool) -> set[StateAddress]:
        """Fills in `written` and `holders`, and returns the writes that a replay would get wrong.

        `captured` are the tensors that the graph holds, other than parameters. `is_shard` says
        whether other replicas have more rows of the batch.
        """
        final = self._state.values_at(self.so_far())
        seen_by_calls, self._seen_by_calls = self._seen_by_calls, []
        self.written = set(final).union(*(seen for _, seen in seen_by_calls))

        # A tensor that was made from an array has a storage that cannot be resized.
        shares_memory = any(not tensor.untyped_storage().resizable() for tensor in captured)
        unsafe = (WatchedRng, WatchedArray) if shares_memory else WatchedRng
        wrong = {a for a in final if isinstance(self._state.containers[a[0]], unsafe)}

        symbolic = set()  # entries that have no real value until the step has run
        for address, item in final.items():
            for part in leaves_by_path(item).values():
                if type(part) is Proxy:
                    self.holders.setdefault(part.tape_index, set()).add(address)
                if type(part) in (Proxy, *SYMBOLIC):
                    symbolic.add(address)
                if _is_unknown_in_replay(part, is_shard):
                    wrong.add(address)

        # An untraced call will find the final values, which have to be those that it found here.
        for containers, seen in seen_by_calls:
            for address in seen | final:
                changed_later = seen.get(address, MISSING) is not final.get(address, MISSING)
                if address[0] in containers and (changed_later or address in symbolic):
                    wrong.add(address)
        return wrong


def _is_unknown_in_replay(item: Any, is_shard: bool) -> bool:
    """Whether a replay could not store the value that the unsplit model would."""
    kind = type(item)
    if kind in SYMBOLIC:
        return is_shard or depends_on_data([expression(item)])
    if kind is Proxy:
        return isinstance(item, nn.Parameter)
    if issubclass(kind, nn.Module):
        return any(type(parameter) is Proxy for parameter in item.parameters())
    return kind is VolatileSentinel or (kind is str and TENSOR_TEXT in item)
