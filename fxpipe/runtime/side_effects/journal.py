"""Catches the side effects of opaque calls that no probe foresaw, as on a branch that none took.

Micro-batches and recomputation would repeat them, and traced code would not see them in time. So a
step keeps a journal of what the user's code writes. After an unforeseen write the step is undone,
and the call is traced and run again with that write known.

    Python state   is compared with a snapshot after each pass through the schedule
    a tensor       is copied just before the first torch call that writes it
    output         is held back: see `patches.intercepting`
"""

from __future__ import annotations

import functools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxpipe._torch import compat, patches
from fxpipe.codegen import generated
from fxpipe.comm import Aborted
from fxpipe.comm.channel import PeerTimeout
from fxpipe.ir.graph import info, leaves_of, where
from fxpipe.ir.program import has_effects
from fxpipe.ir.pytree import flatten
from fxpipe.opaque import autograd_use
from fxpipe.opaque.module import ObservedEffects, OpaqueModule
from fxpipe.opaque.periodic_weights import storage_of
from fxpipe.runtime.side_effects.tensor_backup import TensorBackup, is_dense, view_key
from fxpipe.runtime.staged_program import StagedProgram
from fxpipe.state.call_monitor import is_user_output
from fxpipe.state.containers import StateAddress, WatchedContainer, WatchedRng
from fxpipe.state.reachable import ReachableState, StateChange, StatePath, StateSnapshot
from fxpipe.tracer.autograd_functions import AutogradFunctionCall


class UnforeseenEffect(RuntimeError):
    def __init__(self, module: str, what: str) -> None:
        super().__init__(
            f"{where(module, None)} {what}, which it did not do when it was probed, so this step "
            "was not planned for that."
        )
        self.module = module


@dataclass
class EffectFinding:
    """What one module has done, in terms that every process understands."""

    what: str
    entries: set[tuple[StatePath, Any]] = field(default_factory=set)  # of Python state
    tensors: set[StatePath] = field(default_factory=set)
    weights: set[str] = field(default_factory=set)
    needs_parent: bool = False  # it is right only as a part of the module around it


class EffectWatchlist:
    """The user's code in a program, and a snapshot of what it can reach, kept from step to step."""

    def __init__(self, compiled: StagedProgram) -> None:
        program, body = compiled.program, set(compiled.program.body)
        roots: dict[str, dict[str, Any]] = {}  # by the module's path
        self.pure: set[str] = set()  # those that may run several times in a step
        effectful: dict[str, Any] = {}
        self.probed_writes: dict[
            StateAddress, WatchedContainer
        ] = {}  # what probes have seen written, if only a cache
        self.mutated_tensors: set[Hashable] = set()  # the same for tensors
        self.weights = program.trace.weights
        self.writes_inputs: set[str] = set()
        self.stores = compiled.stores  # the weights that the graph knows to be written
        self.stages_have_effects = False
        for node in (*program.body, *program.tail):
            about = info(node)
            if isinstance(node.target, OpaqueModule):
                code = {about.module: node.target.callee}
                self.probed_writes |= node.target.probed_writes
                self.mutated_tensors |= node.target.mutated_tensors
            elif isinstance(node.target, AutogradFunctionCall):
                code = {node.target.function.__qualname__: node.target.function}
            else:
                continue
            roots.setdefault(about.module, {}).update(code)
            if node in body and not has_effects(node):
                self.pure.add(about.module)
            else:
                effectful |= code
                self.stages_have_effects |= node in body
            if about.op and about.op.writes:
                self.writes_inputs.add(about.module)
        self.generators = [c for c in self.probed_writes.values() if isinstance(c, WatchedRng)]
        effectful |= {f"generator {i}": cell.holder for i, cell in enumerate(self.generators)}
        self.modules = {path: StateSnapshot(ReachableState(code)) for path, code in roots.items()}
        self.effectful = StateSnapshot(ReachableState(effectful))
        self.at_first = {id(c.holder): c for c in self.effectful.reach.cells.values()}

    @classmethod
    def of(cls, compiled: StagedProgram) -> EffectWatchlist:
        if cls not in compiled.notes:
            compiled.notes[cls] = cls(compiled)
        return compiled.notes[cls]

    def renew(self) -> tuple[dict[str, StateSnapshot], StateSnapshot]:
        self.modules = {path: snapshot.refreshed() for path, snapshot in self.modules.items()}
        self.effectful = self.effectful.refreshed()
        return self.modules, self.effectful


class EffectJournal:
    """What the user's code writes during one step.

    `also` are tensors that traced code writes. `shown` counts what each module has printed or
    logged in earlier tries of this call.
    """

    def __init__(
        self, watchlist: EffectWatchlist, also: Iterable[Tensor], shown: Counter[str | None]
    ) -> None:
        self.watchlist, self.pure = watchlist, watchlist.pure
        self._shown, self._said = shown, Counter[str | None]()
        self.findings: dict[str, EffectFinding] = {}
        self.is_complete = True  # `undo` will leave nothing behind
        self.is_late = False  # the call has returned
        self._written: dict[StatePath, Tensor] = {}  # in place, by the code that has effects
        self._names: dict[tuple[int, ...], dict[int, str]] = {}
        self._traced = list(filter(is_dense, also))
        self._open()
        self._originals = {view_key(t): TensorBackup.of(t) for t in self._traced}

    def _open(self) -> None:
        self._modules, self.effectful = self.watchlist.renew()
        self.expect_writes(self.effectful.reach)
        self._exempt = {*self._expected, *map(compat.storage_id, self._traced)}
        self._held = {path: _by_storage(self._modules[path].reach) for path in self.pure}
        self._versions = [
            (path, place, tensor, compat.version(tensor))
            for path, held in self._held.items()
            for storage, (place, tensor) in held.items()
            if storage not in self._exempt and not tensor.is_inference()
        ]

    def close(self) -> None:
        """The call has returned, and will not be undone."""
        self.is_late, self._originals = True, {}

    def expect_writes(self, reach: ReachableState) -> None:
        self._expected = _by_storage(reach)

    def take_written(self) -> dict[StatePath, Tensor]:
        written, self._written = self._written, {}
        return written

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Surrounds code that makes opaque calls, in this thread or with its `CallerContext`."""
        token = generated.opaque_call_observer.set(self._observe)
        try:
            with patches.filter_output(_Observer.holds_back):
                yield
        finally:
            generated.opaque_call_observer.reset(token)

    @contextmanager
    def reopened(self, recomputes: bool) -> Iterator[None]:
        """Surrounds a backward pass that comes after the call, and after more of the caller's code.
        Modules that it `recomputes` must find their attributes as they were, such as `training`."""
        earlier, shared = self._modules.values() if recomputes else (), self._shared()
        changes = [c for s in earlier for c in s.changes() if _may_rewind(c, s.reach, shared)]
        for change in changes:
            change.cell.write(change.old)
        try:
            self._open()
            yield
        finally:
            self.close()
            for change in changes:
                change.cell.write(change.new)

    def _observe(
        self, opaque: OpaqueModule, parameters: Mapping[str, Tensor], arguments: Any
    ) -> AbstractContextManager[Any]:
        if opaque.has_fast_path():
            return nullcontext()
        return _Observer(self, opaque, parameters, arguments).observing()

    def observe_backward(self, function: Callable[..., Any], *args: Any) -> Any:
        with _Observer(self).observing():
            return function(*args)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Surrounds a pass through the schedule. A repeated effect may be why it fails."""
        try:
            yield
        except (Aborted, PeerTimeout):  # Another process has failed, and will not try again.
            raise
        except (Exception, SystemExit):
            self.check()
            raise
        self.check()

    def check(self) -> None:
        for path, snapshot in self._modules.items():
            for change in snapshot.changes():
                if keys := self._unforeseen(change):
                    finding = self.note(path, _describe(change.cell, keys[0]))
                    finding.entries |= {
                        (change.place, k if change.cell.by_key else 0) for k in keys
                    }
        saved = {compat.storage_id(original.view) for original in self._originals.values()}
        for path, place, tensor, version in self._versions:
            if compat.version(tensor) != version and compat.storage_id(tensor) not in saved:
                self.note(path, "changes one of its tensors").tensors.add(place)
                self.is_complete = False
        for path, finding in self.findings.items():
            raise UnforeseenEffect(path, finding.what)

    def _shared(self) -> set[int]:
        return {id(cell.holder) for cell in self.effectful.reach.cells.values()}

    def _unforeseen(self, change: StateChange) -> list[Any]:
        holder, probed_writes = id(change.cell.holder), self.watchlist.probed_writes
        # Code with effects may be given new containers at every step, which no trace could follow.
        if holder in self._shared() and (self.is_late or holder not in self.watchlist.at_first):
            return []
        if not change.cell.by_key and any(holder == known for known, _ in probed_writes):
            return []
        keys = (key for key in change.keys if (holder, key) not in probed_writes)
        return [key for key in keys if not _has_moved(change.old.get(key), change.new.get(key))]

    def note(self, path: str, what: str) -> EffectFinding:
        return self.findings.setdefault(path, EffectFinding(what))

    def holds_back(self, path: str | None) -> bool:
        """A pure module's output waits for the next try. Any other is shown only once."""
        if path is not None and path in self.pure:
            self.note(path, "prints or logs")
            return True
        self._said[path] += 1
        is_repeated = self._said[path] <= self._shown[path]
        self._shown[path] = max(self._shown[path], self._said[path])
        return is_repeated

    def keep(self, tensor: Tensor) -> TensorBackup:
        if (key := view_key(tensor)) not in self._originals:
            self._originals[key] = TensorBackup.of(tensor)
        return self._originals[key]

    def holders(self, storage: int, path: str | None) -> Iterator[tuple[str, StatePath]]:
        """The pure modules that reach this memory, unless it is known to be written: the one at
        `path`, or any."""
        for holder in self._held if path is None else self._held.keys() & {path}:
            if storage in self._held[holder] and storage not in self._exempt:
                yield holder, self._held[holder][storage][0]

    def parameter_names(self, parameters: Mapping[str, Tensor]) -> dict[int, str]:
        """By their memory, which is the same for every micro-batch."""
        if (key := tuple(map(id, parameters.values()))) not in self._names:
            dense = (entry for entry in parameters.items() if is_dense(entry[1]))
            self._names[key] = {compat.storage_id(tensor): name for name, tensor in dense}
        return self._names[key]

    def expects(self, storage: int) -> bool:
        """Notes a write, if it is to memory that the code with effects can reach."""
        if found := self._expected.get(storage):
            self._written[found[0]] = found[1]
        return bool(found)

    def read_too_soon(self, tensor: Tensor) -> str | None:
        """The tensor's name, if traced code reads it without knowing that it gets written."""
        name, mutated_tensors = (
            self._read.get(compat.storage_id(tensor)),
            self.watchlist.mutated_tensors,
        )
        return None if self.is_late or mutated_tensors & {name, storage_of(tensor)} else name

    @functools.cached_property
    def _read(self) -> dict[int, str]:
        weights = (e for e in self.watchlist.weights.items() if e[0] not in self.watchlist.stores)
        loose = (e for e in weights if not isinstance(e[1], nn.Parameter) and is_dense(e[1]))
        return {compat.storage_id(tensor): name for name, tensor in loose}

    def undo(self) -> None:
        with suppress(torch.AcceleratorError):  # the step's own error says more
            for original in reversed(self._originals.values()):
                original.restore()
        for snapshot in (*self._modules.values(), self.effectful):
            snapshot.restore()

    def effects(self, path: str, finding: EffectFinding) -> ObservedEffects:
        """A finding of any process, in terms of this one's objects."""
        reach = self._modules[path].reach
        cells = ((reach.cells.get(place), key) for place, key in finding.entries)
        tensors = (reach.tensors[place] for place in finding.tensors if place in reach.tensors)
        return ObservedEffects(
            finding.what,
            {(id(cell.holder), key): cell for cell, key in cells if cell},
            frozenset({*finding.weights, *map(storage_of, tensors)}),
            finding.needs_parent,
        )


class _Observer(TorchFunctionMode):
    """Watches the torch calls of one opaque call, or of a backward pass."""

    _running = threading.local()

    def __init__(
        self,
        journal: EffectJournal,
        opaque: OpaqueModule | None = None,
        parameters: Mapping[str, Tensor] | None = None,
        arguments: Any = (),
    ) -> None:
        super().__init__()
        self._journal, self._opaque, self._path = journal, opaque, opaque.path if opaque else None
        self._parameters, self._arguments = parameters or {}, arguments
        self._suspects: list[
            tuple[TensorBackup, Callable[[], Any]]
        ] = []  # each with its accusation

    @contextmanager
    def observing(self) -> Iterator[None]:
        outer, self._running.observer = getattr(self._running, "observer", None), self
        try:
            with self:
                yield
        finally:
            self._running.observer = outer
            for original, accuse in self._suspects:
                if not original.is_intact:
                    accuse()

    @classmethod
    def holds_back(cls, frame: Any) -> bool:
        """Whether to drop what this thread prints or logs."""
        self = getattr(cls._running, "observer", None)
        return bool(self and is_user_output(frame) and self._journal.holds_back(self._path))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and (kwargs or _is_notable(func)):
            self._inspect(func, args, kwargs)
        try:
            return func(*args, **kwargs)
        except (RuntimeError, IndexError):
            # As `x[mask].max()` does, though the whole batch may have something to select.
            is_empty = any(not tensor.numel() for tensor in leaves_of(args, Tensor))
            if is_empty and self._path in self._journal.pure:
                self._journal.note(self._path, "fails on a micro-batch in which it selects nothing")
            raise

    def _inspect(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if func in autograd_use.FUNCTIONS:
            if self._path in self._journal.pure:
                operands = [*self._inputs, *self._parameters.values()]
                if objection := autograd_use.objection(func, args, kwargs, operands):
                    self._refuse(objection)
            return
        in_place = _is_notable(func) or (kwargs.get("inplace") and kwargs.get("training", True))
        if (targets := kwargs.get("out", args[:1] if in_place else None)) is not None:
            for tensor in filter(is_dense, leaves_of(targets, Tensor)):
                self._before_write(tensor, only_exposed=func in _EXPOSES)

    def _before_write(self, tensor: Tensor, only_exposed: bool) -> None:
        journal, path, storage = self._journal, self._path, compat.storage_id(tensor)
        if journal.expects(storage):
            journal.keep(tensor)
            if path and (read := journal.read_too_soon(tensor)):
                self._suspect(tensor, lambda: self._changed().weights.add(read))
            return
        for holder, place in journal.holders(storage, path):
            self._suspect(tensor, functools.partial(self._accuse, holder, place))
        if only_exposed or not self._opaque:
            return
        if name := journal.parameter_names(self._parameters).get(storage):
            if is_dense(weight := self._opaque.parameters[name]):
                journal.keep(weight)  # which follows its stand-in to any other memory
            if path in journal.pure and name not in journal.watchlist.stores:
                self._suspect(tensor, lambda: self._changed().weights.add(name))
        elif path in journal.pure and storage in self._input_storages:
            self._suspect(tensor, lambda: self._refuse("changes one of its inputs"))

    def _suspect(self, tensor: Tensor, accuse: Callable[[], Any]) -> None:
        self._suspects.append((self._journal.keep(tensor)._replace(tensor=tensor), accuse))

    def _accuse(self, holder: str, place: StatePath) -> None:
        self._journal.note(holder, "changes one of its tensors").tensors.add(place)

    def _changed(self) -> EffectFinding:
        return self._journal.note(str(self._path), "changes one of its weights")

    def _refuse(self, what: str) -> None:
        finding = self._journal.note(str(self._path), what)
        finding.what, finding.needs_parent = what, True

    @functools.cached_property
    def _inputs(self) -> list[Tensor]:
        return flatten(self._arguments)[0]

    @functools.cached_property
    def _input_storages(self) -> set[int]:
        """Those that it is not known to write."""
        is_known = self._path in self._journal.watchlist.writes_inputs
        return set(map(compat.storage_id, filter(is_dense, () if is_known else self._inputs)))


_EXPOSES = {Tensor.numpy, Tensor.__array__}
_ASSIGNS = {Tensor.data.__set__, Tensor.__setitem__}  # type: ignore[attr-defined]
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in _OPERATORS.split()}
_KEEP_VALUES = ("requires_grad_", "detach_", "share_memory_")


@functools.lru_cache(4096)
def _is_notable(func: Any) -> bool:
    """Whether a torch function may write its first argument, or concerns autograd."""
    if func in _EXPOSES or func in _ASSIGNS or func in autograd_use.FUNCTIONS:
        return True
    name = getattr(func, "__name__", "").partition(".")[0]
    if name.endswith("__"):
        return name in _IN_PLACE_OPERATORS
    return name.endswith("_") and name not in _KEEP_VALUES


def _by_storage(reach: ReachableState) -> dict[int, tuple[StatePath, Tensor]]:
    dense = (entry for entry in reach.tensors.items() if is_dense(entry[1]))
    return {compat.storage_id(tensor): (place, tensor) for place, tensor in dense}


def _has_moved(old: Any, new: Any) -> bool:
    """As by `self.mask = self.mask.to(x.device)`, which a probe on another device does not see."""
    both = isinstance(old, Tensor) and isinstance(new, Tensor)
    return both and old.shape == new.shape and old.device != new.device


def _may_rewind(change: StateChange, reach: ReachableState, shared: set[int]) -> bool:
    """Per-thread values are left to `CallerContext`, which can tell the two passes apart."""
    per_thread = isinstance(reach.objects.get(change.place), (threading.local, ContextVar))
    return change.cell.by_key and not per_thread and id(change.cell.holder) not in shared


def _describe(cell: Any, key: Any) -> str:
    if isinstance(cell, WatchedRng):
        return "draws random numbers in Python"
    return f"writes {key!r}" if cell.by_key else f"changes a {type(cell.holder).__name__}"
