"""Changes to Python state, in a form that another process can apply to its own objects.

Python values are pickled. Tensors go beside the pickle as raw bytes. Modules, parameters and other
objects that both processes have already are sent by name, so that they keep their identity.
"""

from __future__ import annotations

import io
import operator
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe.comm import MessageSpec
from fxpipe.comm.backend import contiguous_spec, raw_bytes
from fxpipe.comm.distributed_group import DistributedGroup
from fxpipe.runtime.side_effects.tensor_backup import is_dense
from fxpipe.state.containers import WatchedSequence
from fxpipe.state.reachable import ReachableState, StateChange, StatePath

_NO_BYTES = torch.empty(0, dtype=torch.uint8, device="cpu")


class UnsharedState(ValueError):
    """What a module has written cannot be made the same in every process."""


class StateEdit(NamedTuple):
    """One change to the container or tensor at `path`, as a function that repeats it."""

    path: StatePath
    name: str  # for messages
    apply: Callable[..., None]  # takes the reachable state, the path and the arguments
    arguments: tuple[Any, ...]


def edits_of(
    changes: Sequence[StateChange], written: Mapping[StatePath, Tensor]
) -> Iterator[StateEdit]:
    """Describes changed containers, and the tensors that were `written` in place, as edits."""
    for path, tensor in written.items():
        yield StateEdit(path, _name(path), _copy_tensor, (tensor.detach(),))
    for path, container, old, new, keys in changes:
        if not isinstance(container, WatchedSequence):
            for key in keys:
                if key in new:
                    yield StateEdit(path, _name((path, key)), _assign, (key, new[key]))
                else:
                    yield StateEdit(path, _name((path, key)), _delete, (key,))
        elif isinstance(container.holder, set) and container.holder.issuperset(old.values()):
            yield StateEdit(path, _name(path), _extend, ([*container.holder - {*old.values()}],))
        elif len(new) > len(old) and all(map(operator.is_, old.values(), new.values())):
            yield StateEdit(path, _name(path), _extend, ([*new.values()][len(old) :],))
        else:
            yield StateEdit(path, _name(path), _replace_items, ([*new.values()],))


def _copy_tensor(reachable: ReachableState, path: StatePath, values: Tensor) -> None:
    if (tensor := reachable.tensors[path]).shape == values.shape:
        tensor.data.copy_(values)
    else:
        tensor.data = values


def _assign(reachable: ReachableState, path: StatePath, key: Any, item: Any) -> None:
    contents = reachable.containers[path].read()
    contents[key] = item
    reachable.containers[path].write(contents)


def _delete(reachable: ReachableState, path: StatePath, key: Any) -> None:
    contents = reachable.containers[path].read()
    contents.pop(key, None)
    reachable.containers[path].write(contents)


def _extend(reachable: ReachableState, path: StatePath, items: list[Any]) -> None:
    holder = reachable.containers[path].holder
    if isinstance(holder, set):
        holder.update(items)
    else:
        holder.extend(items)


def _replace_items(reachable: ReachableState, path: StatePath, items: list[Any]) -> None:
    reachable.containers[path].write(dict(enumerate(items)))


def _name(path: StatePath) -> str:
    """The path as the user would write it, such as `blocks.0.log`."""
    steps = []
    while path:
        path, step = path
        steps.append(str(step))
    hidden = (compat.SUBMODULES, compat.BUFFERS)
    return ".".join(step for step in reversed(steps) if step not in hidden)


class _TensorSpec(NamedTuple):
    """A tensor whose bytes lie from `start` to `stop` in a payload."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool
    start: int
    stop: int


@dataclass(frozen=True)
class StatePatch:
    """A serialised object, usually a list of edits."""

    data: bytes  # the pickle
    tensors: Sequence[_TensorSpec]
    payload: Tensor  # their bytes
    names: frozenset[str] = frozenset()  # of what it edits

    @classmethod
    def of(cls, item: Any, model: nn.Module, reachable: ReachableState | None = None) -> StatePatch:
        pickler = _Pickler(data := io.BytesIO(), model, reachable)
        pickler.dump(item)
        return cls(data.getvalue(), pickler.specs, torch.cat([_NO_BYTES, *pickler.parts]))

    @classmethod
    def of_edits(
        cls, edits: list[StateEdit], model: nn.Module, reachable: ReachableState
    ) -> StatePatch:
        """Raises `UnsharedState`, with the name of what was written, if that cannot be sent."""
        try:
            return replace(cls.of(edits, model, reachable), names=frozenset(e.name for e in edits))
        except Exception:
            for edit in edits:
                _check_serialisable(edit, model, reachable)
            raise

    def unpack(
        self, model: nn.Module, device: torch.device, reachable: ReachableState | None = None
    ) -> Any:
        tensors = [
            self.payload[start:stop].clone().view(dtype).view(shape).to("cpu" if host else device)
            for shape, dtype, host, start, stop in self.tensors
        ]
        return _Unpickler(self.data, model, reachable, tensors).load()

    def apply(self, model: nn.Module, device: torch.device, reachable: ReachableState) -> None:
        """Makes the edits, except to objects that only other processes have, such as a logger."""
        for edit in self.unpack(model, device, reachable):
            if edit.path in (
                reachable.tensors if edit.apply is _copy_tensor else reachable.containers
            ):
                edit.apply(reachable, edit.path, *edit.arguments)


def send_patches(
    group: DistributedGroup, peers: Iterable[int], patches: Mapping[Any, StatePatch]
) -> None:
    """Sends the pickles as one object, and then each payload as a tensor in host memory."""
    headers = {key: (patch.data, patch.tensors, patch.names) for key, patch in patches.items()}
    for peer in peers:
        group.send_object(peer, headers)
        for patch in patches.values():
            if size := len(patch.payload):
                group.host.send(peer, [patch.payload], _payload_spec(size))


def recv_patches(group: DistributedGroup, peer: int) -> dict[Any, StatePatch]:
    patches = {}
    for key, (data, tensors, names) in group.recv_object(peer).items():
        payload = _NO_BYTES
        if size := tensors[-1].stop if tensors else 0:
            (received,) = group.host.recv(peer, _payload_spec(size))()
            assert received is not None
            payload = received.clone()
        patches[key] = StatePatch(data, tensors, payload, names)
    return patches


def _payload_spec(size: int) -> MessageSpec:
    return MessageSpec.of("Python state", (contiguous_spec([size], torch.uint8),))


def _check_serialisable(edit: StateEdit, model: nn.Module, reachable: ReachableState) -> None:
    try:
        StatePatch.of(edit, model, reachable)
    except Exception as error:
        raise UnsharedState(
            f"A module has written to {edit.name} something that cannot be sent to the other "
            f"processes ({error}). Store plain values or dense tensors there."
        ) from None


def _members(model: nn.Module) -> dict[str, Any]:
    return dict(chain(model.named_modules(), model.named_parameters()))


class _Pickler(pickle.Pickler):
    """Sets tensors aside as bytes, and refers by name to objects that every process has."""

    def __init__(
        self, file: io.BytesIO, model: nn.Module, reachable: ReachableState | None
    ) -> None:
        super().__init__(file)
        self.specs: list[_TensorSpec] = []
        self.parts: list[Tensor] = []
        self._model = model
        self._reachable = reachable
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
        if self._reachable is None or isinstance(item, tuple):
            return None
        path = self._reachable.paths.get(id(item))
        return ("object", path) if path else None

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
        self,
        data: bytes,
        model: nn.Module,
        reachable: ReachableState | None,
        tensors: Sequence[Tensor],
    ) -> None:
        super().__init__(io.BytesIO(data))
        self._model = model
        self._reachable = reachable
        self._tensors = tensors
        self._members: dict[str, Any] = {}

    def persistent_load(self, reference: Any) -> Any:
        kind, key = reference
        if kind == "tensor":
            return self._tensors[key]
        if kind == "member":
            self._members = self._members or _members(self._model)
            return self._members[key]
        if self._reachable is None or key not in self._reachable.objects:
            raise UnsharedState(
                f"A module in another process has stored {_name(key)}, which this process does not "
                "have. Give the model the same Python state in every process."
            )
        return self._reachable.objects[key]
