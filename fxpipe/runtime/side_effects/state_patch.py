"""Changes to Python state, in a form that another process can apply to its own objects.

Python values are pickled. Tensors go beside the pickle as raw bytes. Modules, parameters and other
objects that both processes have already are sent by name, so that they keep their identity.
"""

from __future__ import annotations

import io
import operator
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxpipe.comm.backend import raw_bytes
from fxpipe.runtime.side_effects.tensor_backup import is_dense
from fxpipe.state.containers import WatchedSequence
from fxpipe.state.reachable import ReachableState, StateChange, StatePath

_NO_BYTES = torch.empty(0, dtype=torch.uint8, device="cpu")


class UnsharedState(ValueError):
    """What a module has written cannot be made the same in every process."""


class StateEdit(NamedTuple):
    place: StatePath
    name: str  # for messages
    apply: Callable[..., None]  # takes the reach, the place and the arguments
    arguments: tuple[Any, ...]


def edits_of(
    changes: Sequence[StateChange], written: Mapping[StatePath, Tensor]
) -> Iterator[StateEdit]:
    """`written` are the tensors that were changed in place."""
    for place, tensor in written.items():
        yield StateEdit(place, _name(place), _fill, (tensor.detach(),))
    for place, cell, old, new, keys in changes:
        if not isinstance(cell, WatchedSequence):
            for key in keys:
                name, entry = _name((place, key)), (key, new[key]) if key in new else (key,)
                yield StateEdit(place, name, _assign, entry)
        elif isinstance(cell.holder, set) and cell.holder.issuperset(old.values()):
            yield StateEdit(place, _name(place), _extend, ([*cell.holder - {*old.values()}],))
        elif len(new) > len(old) and all(map(operator.is_, old.values(), new.values())):
            yield StateEdit(place, _name(place), _extend, ([*new.values()][len(old) :],))
        else:
            yield StateEdit(place, _name(place), _refill, ([*new.values()],))


def _fill(reach: ReachableState, place: StatePath, values: Tensor) -> None:
    if (tensor := reach.tensors[place]).shape == values.shape:
        tensor.data.copy_(values)
    else:
        tensor.data = values


def _assign(reach: ReachableState, place: StatePath, key: Any, *item: Any) -> None:
    """Without an `item`, it deletes."""
    contents = reach.cells[place].read()
    contents.update([(key, *item)]) if item else contents.pop(key, None)
    reach.cells[place].write(contents)


def _extend(reach: ReachableState, place: StatePath, items: list[Any]) -> None:
    holder = reach.cells[place].holder
    (holder.update if isinstance(holder, set) else holder.extend)(items)


def _refill(reach: ReachableState, place: StatePath, items: list[Any]) -> None:
    reach.cells[place].write(dict(enumerate(items)))


def _name(place: StatePath) -> str:
    steps = []
    while place:
        place, step = place
        steps.append(str(step))
    return ".".join(step for step in reversed(steps) if step not in ("_modules", "_buffers"))


class _TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool
    start: int
    stop: int


@dataclass(frozen=True)
class StatePatch:
    data: bytes
    tensors: Sequence[_TensorSpec]
    payload: Tensor  # their bytes
    names: frozenset[str] = frozenset()  # of what it edits

    @classmethod
    def of(cls, item: Any, model: nn.Module, reach: ReachableState | None = None) -> StatePatch:
        pickler = _Pickler(data := io.BytesIO(), model, reach)
        pickler.dump(item)
        return cls(data.getvalue(), pickler.specs, torch.cat([_NO_BYTES, *pickler.parts]))

    @classmethod
    def of_edits(
        cls, edits: list[StateEdit], model: nn.Module, reach: ReachableState
    ) -> StatePatch:
        try:
            return replace(cls.of(edits, model, reach), names=frozenset(e.name for e in edits))
        except Exception:
            for edit in edits:
                _check_travels(edit, model, reach)
            raise

    def header(self) -> tuple[Any, ...]:
        return self.data, self.tensors, self.names

    @classmethod
    def received(cls, header: tuple[Any, ...], receive: Callable[[int], Tensor]) -> StatePatch:
        """`receive` gets a payload of the given size."""
        data, tensors, names = header
        size = tensors[-1].stop if tensors else 0
        return cls(data, tensors, receive(size).clone() if size else _NO_BYTES, names)

    def unpack(
        self, model: nn.Module, device: torch.device, reach: ReachableState | None = None
    ) -> Any:
        tensors = [
            self.payload[start:stop].clone().view(dtype).view(shape).to("cpu" if host else device)
            for shape, dtype, host, start, stop in self.tensors
        ]
        return _Unpickler(self.data, model, reach, tensors).load()

    def apply(self, model: nn.Module, device: torch.device, reach: ReachableState) -> None:
        """Leaves out what is for an object that only other processes have, such as a logger."""
        for edit in self.unpack(model, device, reach):
            if edit.place in (reach.tensors if edit.apply is _fill else reach.cells):
                edit.apply(reach, edit.place, *edit.arguments)


def _check_travels(edit: StateEdit, model: nn.Module, reach: ReachableState) -> None:
    try:
        StatePatch.of(edit, model, reach)
    except Exception as error:
        raise UnsharedState(
            f"A module has written to {edit.name} something that cannot be sent to the other "
            f"processes ({error}). Store plain values or dense tensors there."
        ) from None


def _members(model: nn.Module) -> dict[str, Any]:
    return dict(chain(model.named_modules(), model.named_parameters()))


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, model: nn.Module, reach: ReachableState | None) -> None:
        super().__init__(file)
        self.specs: list[_TensorSpec] = []
        self.parts: list[Tensor] = []
        self._model, self._reach = model, reach
        self._names: dict[int, str] | None = None
        self._tensors: dict[int, tuple[Tensor, int]] = {}

    def persistent_id(self, item: Any) -> Any:
        if isinstance(item, (nn.Module, nn.Parameter)):
            self._names = self._names or {id(v): k for k, v in _members(self._model).items()}
            if id(item) in self._names:
                return "member", self._names[id(item)]
        if isinstance(item, Tensor):
            if id(item) not in self._tensors:
                self._tensors[id(item)] = item, self._add(item)
            return "tensor", self._tensors[id(item)][1]
        place = self._reach and not isinstance(item, tuple) and self._reach.places.get(id(item))
        return ("object", place) if place else None

    def _add(self, tensor: Tensor) -> int:
        if not is_dense(tensor):
            raise TypeError(f"a {type(tensor).__name__} with layout {tensor.layout}")
        self.parts.append(raw_bytes(tensor).cpu())
        start = self.specs[-1].stop if self.specs else 0
        stop = start + len(self.parts[-1])
        self.specs.append(
            _TensorSpec(tuple(tensor.shape), tensor.dtype, tensor.is_cpu, start, stop)
        )
        return len(self.specs) - 1


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, data: bytes, model: nn.Module, reach: ReachableState | None, tensors: Sequence[Tensor]
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._model, self._reach, self._tensors = model, reach, tensors
        self._members: dict[str, Any] = {}

    def persistent_load(self, reference: Any) -> Any:
        kind, key = reference
        if kind == "tensor":
            return self._tensors[key]
        if kind == "member":
            self._members = self._members or _members(self._model)
            return self._members[key]
        if self._reach is None or key not in self._reach.objects:
            raise UnsharedState(
                f"A module in another process has stored {_name(key)}, which this process does not "
                "have. Give the model the same Python state in every process."
            )
        return self._reach.objects[key]
