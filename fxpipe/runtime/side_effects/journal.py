"""Catches the side effects of opaque calls that no probe foresaw, as on a branch that none took.

Micro-batches and recomputation would repeat them, and traced code would not see them in time. So a
step keeps a journal of what the user's code writes. After an unforeseen write the step is undone,
and the call is traced and run again with that write known.

    Python state     is compared with a snapshot after each pass through the schedule
    a tensor         is copied just before the first torch call that writes it (`call_observer`)
    prints and logs  are dropped from a try that will be repeated, so that each appears once
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from types import FrameType
from typing import Any

from torch import Tensor

from fxpipe._torch import patches
from fxpipe._torch.compat import storage_of
from fxpipe.codegen import generated
from fxpipe.comm import Aborted
from fxpipe.comm.channel import PeerTimeout
from fxpipe.opaque.module import ObservedEffects, OpaqueModule
from fxpipe.runtime.side_effects.call_observer import UserCodeObserver, active_observer
from fxpipe.runtime.side_effects.findings import EffectFinding, EffectFindings, UnforeseenEffect
from fxpipe.runtime.side_effects.tensor_writes import TensorWriteLog
from fxpipe.runtime.side_effects.watchlist import EffectWatchlist
from fxpipe.state.call_stack import is_user_output
from fxpipe.state.reachable import StateChange


class EffectJournal:
    """What the user's code writes during one try of one step.

    `traced_writes` are the tensors that traced code writes. `shown` counts what each module has
    printed or logged in earlier tries of this call.
    """

    def __init__(
        self,
        watchlist: EffectWatchlist,
        traced_writes: Iterable[Tensor],
        shown: Counter[str | None],
    ) -> None:
        self.watchlist = watchlist
        self.pure = watchlist.pure
        self.findings = EffectFindings()
        self.tensor_writes = TensorWriteLog(watchlist, traced_writes)
        self.is_complete = True  # `undo` will leave nothing behind
        self._shown = shown
        self._printed: Counter[str | None] = Counter()  # in this try
        self._take_snapshots()

    def _take_snapshots(self) -> None:
        self._modules, self.effectful = self.watchlist.refresh()
        self.tensor_writes.watch(self._modules, self.effectful.reachable)

    def close(self) -> None:
        """Says that the call has returned, and will not be undone."""
        self.tensor_writes.close()

    @property
    def is_late(self) -> bool:
        """Whether the call has returned, so that only a later backward pass is left to watch."""
        return self.tensor_writes.is_closed

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Observes the opaque calls made in this thread, or with its `CallerContext`."""
        token = generated.opaque_call_observer.set(self._observing_call)
        try:
            with patches.filter_output(_is_output_suppressed):
                yield
        finally:
            generated.opaque_call_observer.reset(token)

    def _observing_call(
        self, opaque: OpaqueModule, parameters: Mapping[str, Tensor], arguments: Any
    ) -> AbstractContextManager[None]:
        if opaque.has_fast_path():  # a torch function mode would turn that off
            return nullcontext()
        return self._observer(opaque, parameters, arguments).observing()

    def observing_backward(self) -> AbstractContextManager[None]:
        """Observes the hooks and custom autograd functions of a backward pass in this thread."""
        return self._observer().observing()

    def _observer(self, *call: Any) -> UserCodeObserver:
        return UserCodeObserver(self.tensor_writes, self.findings, self._suppresses_output, *call)

    def _suppresses_output(self, module: str | None) -> bool:
        """A pure module's output waits for the next try. Any other is shown only once."""
        if module is not None and module in self.pure:
            self.findings.add(module, "prints or logs")
            return True
        self._printed[module] += 1
        is_repeated = self._printed[module] <= self._shown[module]
        self._shown[module] = max(self._shown[module], self._printed[module])
        return is_repeated

    @contextmanager
    def reopened(self, recomputes: bool) -> Iterator[None]:
        """Surrounds a backward pass that the caller starts after the call has returned.

        If it `recomputes` modules, their attributes, such as `training`, are meanwhile set back to
        what the forward pass saw.
        """
        changes = self._changes_to_rewind() if recomputes else []
        for change in changes:
            change.container.write(change.old)
        try:
            self._take_snapshots()
            yield
        finally:
            self.close()
            for change in changes:
                change.container.write(change.new)

    def _changes_to_rewind(self) -> list[StateChange]:
        """The attributes that have changed, other than those that effectful code reaches.

        Per-thread values are left to `CallerContext`, which can tell the two passes apart.
        """
        effectful = self._effectful_containers()
        changes = []
        for snapshot in self._modules.values():
            for change in snapshot.changes():
                owner = snapshot.reachable.objects.get(change.path)
                if isinstance(owner, (threading.local, ContextVar)):
                    continue
                if change.container.by_key and id(change.container.holder) not in effectful:
                    changes.append(change)
        return changes

    def _effectful_containers(self) -> set[int]:
        return {id(container.holder) for container in self.effectful.reachable.containers.values()}

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Checks after a pass through the schedule, even a failed one: an effect may be why."""
        try:
            yield
        except (Aborted, PeerTimeout):  # Another process has failed, and will not try again.
            raise
        except (Exception, SystemExit):
            self.check()
            raise
        self.check()

    def check(self) -> None:
        """Compares the state with its snapshots, and raises `UnforeseenEffect` for any finding."""
        for module, snapshot in self._modules.items():
            for change in snapshot.changes():
                if keys := self._unforeseen_keys(change):
                    finding = self.findings.add(module, change.container.describe_write(keys[0]))
                    finding.entries |= {
                        (change.path, key if change.container.by_key else 0) for key in keys
                    }
        for module, path in self.tensor_writes.unobserved_writes():
            self.findings.add_tensor_write(module, path)
            self.is_complete = False
        for module, finding in self.findings.items():
            raise UnforeseenEffect(module, finding.what)

    def _unforeseen_keys(self, change: StateChange) -> list[Any]:
        holder = id(change.container.holder)
        probed = self.watchlist.probed_writes
        # Effectful code may be given new containers at every step, which no trace could follow.
        is_new = holder not in self.watchlist.initial_containers
        if holder in self._effectful_containers() and (self.is_late or is_new):
            return []
        if not change.container.by_key and any(holder == known for known, _ in probed):
            return []
        return [
            key
            for key in change.keys
            if (holder, key) not in probed
            and not _is_device_move(change.old.get(key), change.new.get(key))
        ]

    def undo(self) -> None:
        """Puts back the tensors and the Python state."""
        self.tensor_writes.restore()
        for snapshot in (*self._modules.values(), self.effectful):
            snapshot.restore()

    def effects(self, module: str, finding: EffectFinding) -> ObservedEffects:
        """Translates a finding of any process into this process's objects, for the next trace."""
        reachable = self._modules[module].reachable
        containers = {}
        for path, key in finding.entries:
            if container := reachable.containers.get(path):
                containers[id(container.holder), key] = container
        tensors = (reachable.tensors[path] for path in finding.tensors if path in reachable.tensors)
        mutated = frozenset({*finding.weights, *map(storage_of, tensors)})
        return ObservedEffects(finding.what, containers, mutated, finding.needs_parent)


def _is_output_suppressed(frame: FrameType) -> bool:
    """Whether to drop what this thread is printing or logging from `frame`."""
    observer = active_observer()
    if observer is None or not is_user_output(frame):
        return False
    return observer.suppresses_output(observer.module)


def _is_device_move(old: Any, new: Any) -> bool:
    """Detects `self.mask = self.mask.to(x.device)`, which a probe on another device misses."""
    both = isinstance(old, Tensor) and isinstance(new, Tensor)
    return both and old.shape == new.shape and old.device != new.device
