"""The real tensors of a recording: as sources of the graph, and as what the model writes to."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe._torch.remote_parameters import has_values, is_plain
from fxpipe.lazy.graph import Value
from fxpipe.lazy.recording.builder import CallBuilder
from fxpipe.lazy.recording.signatures import describe
from fxpipe.lazy.recording.tensors.aliasing import (
    Functionalizer,
    SharedHistory,
    SharedMemory,
    TensorState,
)
from fxpipe.lazy.recording.tensors.strided import Geometry, geometry_of
from fxpipe.lazy.recording.tensors.undo import WriteLog


class WriteBack(NamedTuple):
    """A value that a real tensor is to get."""

    tensor: Tensor
    value: Value


class _Variable(NamedTuple):
    """A weight, or a tensor that requires a gradient. Its views are all lazy."""

    tensor: Tensor
    source: Value
    state: TensorState
    is_rebound: bool = False  # it was assigned other `.data`


@dataclass
class _PendingStorage:
    """A storage that a lazy value has been written to, so that its own contents are out of date."""

    memory: SharedMemory
    # By the id of each tensor that the others are views of.
    bases: dict[int, tuple[weakref.ref[Tensor], TensorState]] = field(default_factory=dict)


class RealTensors:
    """Says which real tensors make a call lazy, and keeps the graph safe from later writes."""

    def __init__(self, model: nn.Module, builder: CallBuilder, states: Functionalizer) -> None:
        self._builder = builder
        self._states = states
        without_values = ((name, each) for name, each in model.named_buffers() if each.is_meta)
        self._named = [*model.named_parameters(), *without_values]  # so that no id is reused
        self.weights = {id(tensor): name for name, tensor in self._named}
        self.log = WriteLog()
        self._variables: dict[int, _Variable] = {}
        self._pending: weakref.WeakKeyDictionary[torch.UntypedStorage, _PendingStorage]
        self._pending = weakref.WeakKeyDictionary()
        self._sources: defaultdict[int, dict[Hashable, Value]] = defaultdict(dict)  # by storage

    def is_lazy(self, tensor: Tensor) -> bool:
        if tensor.requires_grad or id(tensor) in self.weights or id(tensor) in self._variables:
            return True
        return self._is_pending(tensor)

    def _is_pending(self, tensor: Tensor) -> bool:
        if not self._pending or not compat.has_storage(tensor):
            return False
        return tensor.untyped_storage() in self._pending

    def value_of(self, tensor: Tensor) -> Value:
        if self.is_lazy(tensor):
            return self._states.read(self.state_of(tensor))
        return self._constant(tensor)

    def state_of(self, tensor: Tensor) -> TensorState:
        """For a tensor that is lazy, or that is about to get a lazy value."""
        if (variable := self._variables.get(id(tensor))) is not None:
            return variable.state
        self._check_kind(tensor)
        if tensor.requires_grad or id(tensor) in self.weights:
            return self._add_variable(tensor).state
        storage, base = tensor.untyped_storage(), compat.base_of(tensor)
        if (pending := self._pending.get(storage)) is None:
            pending = self._pending[storage] = _PendingStorage(self._take_over(base))
        known = pending.bases.get(id(base))
        if known is None or known[0]() is not base:
            state = TensorState.within(SharedHistory(pending.memory), geometry_of(base))
            known = pending.bases[id(base)] = weakref.ref(base), state
        history, geometry = known[1].shared()
        own = geometry_of(tensor)
        return known[1] if own == geometry else TensorState.within(history, own)

    def is_in_use(self, tensor: Tensor) -> bool:
        """Whether the graph depends on whether this tensor requires a gradient."""
        return id(tensor) in self._variables or self._is_pending(tensor)

    def rebind(self, tensor: Tensor, value: Value) -> None:
        """Parts a tensor from its views, and gives it a value, as assigning to `.data` does."""
        variable = self._variables.get(id(tensor)) or self._add_variable(tensor)
        self._variables[id(tensor)] = variable._replace(state=TensorState(value), is_rebound=True)

    def _add_variable(self, tensor: Tensor) -> _Variable:
        source = Value(describe(tensor), tensor=tensor, weight=self.weights.get(id(tensor)))
        if source.weight is None:
            self._sources[compat.storage_id(tensor)][id(tensor)] = source
        state = TensorState(source)
        state.shared(is_leaf=tensor.requires_grad and tensor.is_leaf)
        variable = self._variables[id(tensor)] = _Variable(tensor, source, state)
        return variable

    def _constant(self, tensor: Tensor) -> Value:
        self._check_kind(tensor)
        meta, storage = describe(tensor), tensor.untyped_storage()
        if tensor.is_meta:  # computed from a weight's device, in a model that is only planned
            return Value(meta, tensor=tensor, rank=0)
        sources = self._sources[compat.storage_id(tensor)]
        key = meta, tensor.storage_offset(), storage.resizable()
        source = sources.get(key)
        if storage.resizable():
            return source or sources.setdefault(key, Value(meta, tensor=tensor))
        # NumPy or another process shares this memory, and may write to it unseen.
        with self._builder.paused():
            if source is None or source.tensor is None or not torch.equal(source.tensor, tensor):
                source = sources[key] = Value(meta, tensor=tensor.clone())
        return source

    def _check_kind(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            raise self._builder.refusal("uses a sparse, nested or quantized tensor")
        kind = type(tensor)
        if kind is not Tensor and kind is not nn.Parameter:
            has_own_kernels = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
            if has_own_kernels or (id(tensor) in self.weights and not is_plain(tensor)):
                raise self._builder.refusal(f"uses a tensor of kind {kind.__name__}")

    # Writes

    def _take_over(self, base: Tensor) -> SharedMemory:
        """A memory with the present contents of a tensor's storage."""
        self._release(base)
        with self._builder.paused():
            cover = _covering(base)
            copy = cover.detach().clone()
            source = Value(describe(copy), tensor=copy, rank=0 if copy.is_meta else None)
            return SharedMemory(geometry_of(cover), source)

    def _release(self, tensor: Tensor) -> None:
        """Gives the graph copies of what it reads from a storage that is about to be changed."""
        storage = compat.storage_id(tensor) if compat.has_storage(tensor) else -1
        for source in self._sources.pop(storage, {}).values():
            assert source.tensor is not None
            variable = self._variables.get(id(source.tensor))
            if variable and not _is_written(variable):
                del self._variables[id(source.tensor)]
            with self._builder.paused():
                source.tensor = source.tensor.clone()

    def before_write(self, tensor: Tensor) -> None:
        """For a write that is made at once."""
        self._release(tensor)
        self.log.before_write(tensor)

    def before_rebinding(self, tensor: Tensor) -> None:
        """For a change of shape, strides or storage that is made at once."""
        self._release(tensor)
        self.log.before_rebinding(tensor)

    # Pending writes

    @property
    def writes_weights(self) -> bool:
        return any(each.source.weight and _is_written(each) for each in self._variables.values())

    def is_weight_as_it_was(self, memory: SharedMemory) -> bool:
        """Whether a memory is that of a weight which the recording has not changed."""
        if memory.value.weight is None:
            return False
        variable = self._variables.get(id(memory.value.tensor))
        return variable is None or not _is_written(variable)

    def written_states(self) -> Iterator[TensorState]:
        yield from (each.state for each in self._variables.values() if _is_written(each))
        for pending in list(self._pending.values()):
            yield TensorState(pending.memory.value)
            yield from (state for base, state in pending.bases.values() if base() is not None)

    def write_backs(self) -> list[WriteBack]:
        """The writes that real tensors are still to get, in order."""
        found = []
        for storage, pending in list(self._pending.items()):
            memory = pending.memory
            known = ((holder(), state) for holder, state in pending.bases.values())
            bases = [(base, state) for base, state in known if base is not None]
            if all(state.geometry != memory.geometry for _, state in bases):
                found.append(self._values_only(_tensor_on(storage, memory.geometry), memory))
            found += [WriteBack(base, self._states.read(state)) for base, state in bases]
        for tensor, _, state, is_rebound in filter(_is_written, list(self._variables.values())):
            if is_rebound or self._keeps_its_history(tensor):
                found.append(self._values_only(tensor, state.shared()[0].memory))
            else:
                found.append(WriteBack(tensor, self._states.read(state)))
        return found

    def _values_only(self, tensor: Tensor, memory: SharedMemory) -> WriteBack:
        memory.value = self._states.detached(memory.value)
        return WriteBack(tensor, memory.value)

    def _keeps_its_history(self, tensor: Tensor) -> bool:
        return id(tensor) in self.weights or (tensor.is_leaf and tensor.requires_grad)

    def write_back(self, tensor: Tensor, result: Tensor) -> None:
        if not has_values(tensor):
            return
        variable = self._variables.get(id(tensor))
        if variable and variable.is_rebound and variable.source.weight is None:
            self.before_rebinding(tensor)
            tensor.data = result.detach().clone()
            return
        self.before_write(tensor)
        # The version of `.data` is its own, so a backward pass through a weight may still come.
        target = tensor.data if self._keeps_its_history(tensor) else tensor
        with torch.inference_mode(tensor.is_inference()):
            target.copy_(result)

    def forget(self) -> None:
        for table in (self._variables, self._pending, self._sources):
            table.clear()


def _is_written(variable: _Variable) -> bool:
    return variable.is_rebound or variable.state.shared()[0].memory.version > 0


def _covering(tensor: Tensor) -> Tensor:
    """A dense tensor that covers all of this one's storage."""
    storage, geometry = tensor.untyped_storage(), geometry_of(tensor)
    if geometry.is_dense and tensor.nbytes == storage.nbytes():
        return tensor
    return _tensor_on(storage, Geometry((storage.nbytes() // tensor.itemsize,), (1,), tensor.dtype))


def _tensor_on(storage: torch.UntypedStorage, geometry: Geometry) -> Tensor:
    empty = torch.empty(0, dtype=geometry.dtype, device=storage.device)
    return empty.set_(storage, geometry.start, geometry.shape, geometry.stride)
