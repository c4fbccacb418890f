"""Maps the model's tensors, lazy or real, to the values of the graph, and back."""

from __future__ import annotations

import gc
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from fxpipe.lazy.graph import Value
from fxpipe.lazy.recording.builder import CallBuilder
from fxpipe.lazy.recording.tensors.aliasing import Functionalizer, TensorState
from fxpipe.lazy.recording.tensors.lazy import LazyTensor, PostponedTensor
from fxpipe.lazy.recording.tensors.real import RealTensors


class ValueTracker:
    """Knows what each tensor stands for, and which values Python can still reach."""

    def __init__(self, model: nn.Module, builder: CallBuilder) -> None:
        self.builder = builder
        self.states = Functionalizer(builder)
        self.real = RealTensors(model, builder, self.states)
        self._tensors: list[weakref.ref[LazyTensor]] = []
        self._set_aside: list[list[weakref.ref[LazyTensor]]] = []  # by `noting_new_tensors`
        self._has_collected = False

    def is_lazy(self, tensor: Tensor) -> bool:
        return isinstance(tensor, LazyTensor) or self.real.is_lazy(tensor)

    def value_of(self, tensor: Tensor) -> Value:
        if type(tensor) is PostponedTensor:
            self.adopt(tensor)
        if type(tensor) is LazyTensor:
            return self.states.read(tensor.lazy_state)
        return self.real.value_of(tensor)

    def state_of(self, tensor: Tensor) -> TensorState:
        return tensor.lazy_state if type(tensor) is LazyTensor else self.real.state_of(tensor)

    def device_of(self, tensor: Tensor) -> torch.device:
        """Where Python believes a tensor to be. Weights are all on the recording's device."""
        is_elsewhere = tensor.is_meta or id(tensor) in self.real.weights
        return self.builder.device if is_elsewhere else tensor.device

    def new_tensor(self, state: TensorState, device: torch.device) -> LazyTensor:
        tensor = LazyTensor.of(state, self.states.read(state).meta, device)
        self._tensors.append(weakref.ref(tensor))
        return tensor

    def adopt(self, tensor: LazyTensor) -> None:
        """Takes over a tensor that an earlier recording has postponed."""
        tensor.__class__ = LazyTensor
        self._tensors.append(weakref.ref(tensor))

    def postpone(self, tensor: LazyTensor) -> None:
        self.value_of(tensor)  # a view catches up with the writes to its memory
        tensor.postpone()

    def detach(self, tensor: LazyTensor) -> None:
        """Drops a tensor's history in place."""
        if (value := self.value_of(tensor)).meta.requires_grad:
            detached = self.states.detached(value)
            tensor.lazy_state = tensor.lazy_state.view(detached, 0, keeps_history=False)
            if tensor.is_leaf:
                tensor.requires_grad = False

    @contextmanager
    def noting_new_tensors(self) -> Iterator[list[LazyTensor]]:
        """Gives a list that afterwards has the tensors which were made meanwhile and still live."""
        survivors: list[LazyTensor] = []
        self._set_aside.append(self._tensors)
        self._tensors = []
        try:
            yield survivors
        finally:
            survivors += _living(self._tensors)
            self._tensors = self._set_aside.pop()
            self._tensors += map(weakref.ref, survivors)

    def write(self, tensor: Tensor, new: Value, grad: bool) -> None:
        """Gives a tensor the values of `new`, which is of its shape and type and is no other's."""
        self.states.write(self.state_of(tensor), new, grad)
        if new.meta.requires_grad and type(tensor) is LazyTensor and not tensor.requires_grad:
            tensor.requires_grad = True

    def covers_history(self, tensor: Tensor) -> bool:
        """Whether a tensor is all of a memory that requires a gradient."""
        state = self.state_of(tensor)
        is_whole = tensor.numel() == math.prod(state.shared()[0].memory.geometry.shape)
        return is_whole and self.states.read(state).meta.requires_grad

    def collect_garbage(self, is_last: bool = False) -> None:
        """Frees the tensors that only cycles hold, at the same point in every process.

        The collector is paused while recording, so they are all in its youngest generations.
        """
        gc.collect(1 if is_last and self._has_collected else 0)
        self._has_collected = True

    def lazy_tensors(self) -> list[LazyTensor]:
        """Those that Python still holds, oldest first."""
        for references in (*self._set_aside, self._tensors):
            references[:] = map(weakref.ref, _living(references))
        return _living(itertools.chain(*self._set_aside, self._tensors))

    def reachable(self) -> list[Value | None]:
        """All that the rest of the model's Python could read, by a write to a view too."""
        self.collect_garbage()
        states = [tensor.lazy_state for tensor in self.lazy_tensors()]
        states += self.real.written_states()
        return [value for state in states for value in state.needed_later()]


def _living(references: Iterable[weakref.ref[LazyTensor]]) -> list[LazyTensor]:
    return [tensor for each in references if type(tensor := each()) is LazyTensor]
