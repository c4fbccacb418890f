"""A torch function mode that watches the user's code for in-place writes and uses of autograd."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxpipe._torch import compat
from fxpipe.ir.graph import leaves_of
from fxpipe.ir.pytree import flatten
from fxpipe.opaque import autograd_use
from fxpipe.opaque.module import OpaqueModule
from fxpipe.runtime.side_effects.findings import EffectFindings
from fxpipe.runtime.side_effects.tensor_backup import TensorBackup, is_dense
from fxpipe.runtime.side_effects.tensor_writes import TensorWriteLog

_EXPOSES_MEMORY = {Tensor.numpy, Tensor.__array__}  # NumPy may then write it unobserved
_ASSIGNMENTS = {Tensor.data.__set__, Tensor.__setitem__}  # type: ignore[attr-defined]
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in _OPERATORS.split()}
_KEEP_VALUES = ("requires_grad_", "detach_", "share_memory_")

_thread = threading.local()


def active_observer() -> UserCodeObserver | None:
    """The innermost observer that is watching this thread."""
    return getattr(_thread, "observer", None)


class UserCodeObserver(TorchFunctionMode):
    """Watches the torch calls of one opaque call, or without `opaque`, of a backward pass.

    It backs up each watched tensor before a call that may write it. When the code ends, a write
    that was not allowed becomes a finding, but only if the values have really changed.
    `suppresses_output(module)` says whether to drop what the code prints or logs.
    """

    def __init__(
        self,
        writes: TensorWriteLog,
        findings: EffectFindings,
        suppresses_output: Callable[[str | None], bool],
        opaque: OpaqueModule | None = None,
        parameters: Mapping[str, Tensor] | None = None,
        arguments: Any = (),
    ) -> None:
        super().__init__()
        self.module = opaque.path if opaque else None
        self.suppresses_output = suppresses_output
        self._writes = writes
        self._watchlist = writes.watchlist
        self._findings = findings
        self._opaque = opaque
        self._parameters = parameters or {}  # the tensors that the stage passes for the module's
        self._arguments = arguments
        self._pending_reports: list[tuple[TensorBackup, Callable[[], None]]] = []

    @contextmanager
    def observing(self) -> Iterator[None]:
        outer = active_observer()
        _thread.observer = self
        try:
            with self:
                yield
        finally:
            _thread.observer = outer
            for backup, report in self._pending_reports:
                if not backup.is_intact:
                    report()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and (kwargs or _writes_or_uses_autograd(func)):
            self._inspect(func, args, kwargs)
        try:
            return func(*args, **kwargs)
        except (RuntimeError, IndexError):
            # `x[mask].max()` can fail on a micro-batch, though it succeeds on the whole batch.
            is_empty = any(not tensor.numel() for tensor in leaves_of(args, Tensor))
            if is_empty and self.module in self._watchlist.pure:
                what = "fails on a micro-batch in which it selects nothing"
                self._findings.add(self.module, what)
            raise

    def _inspect(self, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if func in autograd_use.FUNCTIONS:
            if self.module in self._watchlist.pure:
                operands = [*self._inputs, *self._parameters.values()]
                if objection := autograd_use.objection(func, args, kwargs, operands):
                    self._findings.add_outside_effect(self.module, objection)
            return
        if "out" in kwargs:
            targets = kwargs["out"]
        elif _writes_or_uses_autograd(func) or (
            kwargs.get("inplace") and kwargs.get("training", True)
        ):
            targets = args[:1]
        else:
            return
        for tensor in filter(is_dense, leaves_of(targets, Tensor)):
            self._before_write(tensor, only_exposed=func in _EXPOSES_MEMORY)

    def _before_write(self, tensor: Tensor, only_exposed: bool) -> None:
        """Backs the tensor up if it outlives the call, and decides what a change would mean."""
        writes, findings = self._writes, self._findings
        storage = compat.storage_id(tensor)
        if writes.record_if_expected(storage):
            writes.back_up(tensor)
            if self.module and (name := writes.name_if_read_as_constant(tensor)):
                self._report_if_changed(tensor, findings.add_weight_write, self.module, name)
            return
        for holder, path in writes.pure_holders(storage, self.module):
            self._report_if_changed(tensor, findings.add_tensor_write, holder, path)
        if only_exposed or not self._opaque:
            return
        is_pure = self.module in self._watchlist.pure
        if name := writes.parameter_names(self._parameters).get(storage):
            # The model's own parameter follows the stage's tensor if `.data` is assigned.
            if is_dense(parameter := self._opaque.parameters[name]):
                writes.back_up(parameter)
            if is_pure and name not in self._watchlist.stores:
                self._report_if_changed(tensor, findings.add_weight_write, self.module, name)
        elif is_pure and storage in self._read_only_input_storages:
            what = "changes one of its inputs"
            self._report_if_changed(tensor, findings.add_outside_effect, self.module, what)

    def _report_if_changed(self, tensor: Tensor, report: Callable[..., None], *args: Any) -> None:
        # The backup may have been made for another tensor object with the same memory.
        backup = self._writes.back_up(tensor)._replace(tensor=tensor)
        self._pending_reports.append((backup, partial(report, *args)))

    @cached_property
    def _inputs(self) -> list[Tensor]:
        return flatten(self._arguments)[0]

    @cached_property
    def _read_only_input_storages(self) -> set[int]:
        if self.module in self._watchlist.writes_inputs:
            return set()
        return {compat.storage_id(tensor) for tensor in self._inputs if is_dense(tensor)}


@lru_cache(4096)
def _writes_or_uses_autograd(func: Any) -> bool:
    """Whether a torch function may write its first argument, or concerns autograd."""
    if func in _EXPOSES_MEMORY or func in _ASSIGNMENTS or func in autograd_use.FUNCTIONS:
        return True
    name = getattr(func, "__name__", "").partition(".")[0]
    if name.endswith("__"):
        return name in _IN_PLACE_OPERATORS
    return name.endswith("_") and name not in _KEEP_VALUES
