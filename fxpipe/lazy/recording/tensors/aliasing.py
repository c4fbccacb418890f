"""Follows tensors through views and writes in place, so that no call of the graph has to write.

Tensors that share memory share a `SharedMemory`, which has the latest values. Those that also share
their place in autograd's graph, as views do and as `detach()` does not, share a `SharedHistory`.
Each of the three notes how many writes it has seen, and catches up when it is next read.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fxpipe.lazy.graph import Value
from fxpipe.lazy.recording.builder import CallBuilder
from fxpipe.lazy.recording.operators import WITH_VALUES
from fxpipe.lazy.recording.signatures import interned_meta
from fxpipe.lazy.recording.tensors.strided import Geometry, StridedAccess

_STALE = -1


@dataclass(eq=False, slots=True)
class SharedMemory:
    """One storage, as a tensor that covers it."""

    geometry: Geometry
    value: Value
    version: int = 0
    is_leaf: bool = False  # it requires a gradient, and autograd would refuse a write to it


@dataclass(eq=False, slots=True)
class SharedHistory:
    """All of a memory, with the autograd history of some of its tensors."""

    memory: SharedMemory
    value: Value | None = None  # None if there is no history
    version: int = _STALE


@dataclass(eq=False, slots=True)
class TensorState:
    """One tensor of the running model. Most never get a view or a write, and so have no history."""

    value: Value | None
    history: SharedHistory | None = None
    geometry: Geometry | None = None  # set together with `history`
    version: int = 0

    @classmethod
    def within(cls, history: SharedHistory, geometry: Geometry) -> TensorState:
        """A view whose value is taken when it is first read."""
        return cls(None, history, geometry, _STALE)

    def shared(self, is_leaf: bool = False) -> tuple[SharedHistory, Geometry]:
        if self.history is None or self.geometry is None:
            assert self.value is not None
            self.geometry = Geometry.of(self.value.meta)
            memory = SharedMemory(self.geometry, self.value, is_leaf=is_leaf)
            self.history = SharedHistory(memory, self.value, 0)
        return self.history, self.geometry

    def view(self, value: Value, offset: int, keeps_history: bool) -> TensorState:
        """A view that has just been taken, `offset` bytes further on."""
        history, geometry = self.shared()
        if not keeps_history:
            history = SharedHistory(history.memory)
        geometry = Geometry.of(value.meta, geometry.offset + offset)
        return TensorState(value, history, geometry, history.memory.version)

    def needed_later(self) -> list[Value | None]:
        """The values that reading or writing this tensor, or a view of it, may yet call for."""
        if (history := self.history) is None:
            return [self.value]
        is_fresh = self.version == history.memory.version
        return [self.value if is_fresh else None, history.value, history.memory.value]


class Functionalizer:
    """Reads and writes `TensorState`s."""

    def __init__(self, builder: CallBuilder) -> None:
        self._builder = builder
        self._strided = StridedAccess(builder)

    def read(self, state: TensorState) -> Value:
        history = state.history
        if history is not None and state.version != history.memory.version:
            assert state.geometry is not None
            base = self._base(history)
            _refresh(state, self._strided.read(base, history.memory.geometry, state.geometry))
        return state.value  # type: ignore[return-value]

    def write(self, state: TensorState, new: Value, grad: bool) -> None:
        """Gives a tensor the values of `new`, which is of its shape and type and is no other's."""
        history, geometry = state.shared()
        memory, base = history.memory, self._base(history)
        has_history = base.meta.requires_grad
        if grad and has_history and memory.is_leaf:
            raise RuntimeError(
                "a leaf Variable that requires grad is being used in an in-place operation."
            )
        is_hidden = has_history and not grad
        if is_hidden and geometry != memory.geometry:
            base = self.detached(memory.value)
        memory.value = self._strided.write(base, memory.geometry, geometry, new)
        memory.version += 1
        if not is_hidden:
            history.value, history.version = memory.value, memory.version
            if new.meta.requires_grad == memory.value.meta.requires_grad:
                _refresh(state, new)

    def detached(self, value: Value) -> Value:
        if not value.meta.requires_grad:
            return value
        return self._builder.call(torch.ops.aten.detach.default, value)

    def with_history(self, history: Value | None, values: Value) -> Value:
        """`values`, whose gradient goes to `history`."""
        values = self.detached(values)
        if history is None or not history.meta.requires_grad:
            return values
        return self._builder.call(WITH_VALUES, history, values)

    def _base(self, history: SharedHistory) -> Value:
        memory = history.memory
        if history.value is None or history.version != memory.version:
            history.value = self.with_history(history.value, memory.value)
            history.version = memory.version
        return history.value


def _refresh(state: TensorState, value: Value) -> None:
    """Later calls take their strides from the value, so it gets those of its tensor."""
    assert state.history is not None and state.geometry is not None
    meta, stride = value.meta, state.geometry.stride
    if meta.stride != stride:
        value.meta = interned_meta(meta.shape, stride, meta.dtype, meta.requires_grad)
    state.value, state.version = value, state.history.memory.version
