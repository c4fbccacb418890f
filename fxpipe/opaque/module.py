"""A module that runs as it is, as one node of the graph."""

from __future__ import annotations

import contextvars
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxpipe._torch import compat
from fxpipe._torch.colocate import ColocateMode
from fxpipe.ir.graph import OpaqueTarget, Untraceable, leaves_of
from fxpipe.ir.pytree import Constant, TreeSpec, fingerprint, flatten, paths, unflatten
from fxpipe.opaque import autograd_use
from fxpipe.state.containers import StateAddress, WatchedContainer
from fxpipe.state.watcher import StateWatcher

_locks: weakref.WeakKeyDictionary[nn.Module, threading.RLock] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class ObservedEffects:
    """What a module has done in a step, though not in its probes."""

    what: str
    cells: Mapping[StateAddress, WatchedContainer] = field(
        default_factory=dict
    )  # Python state that it wrote
    mutated_tensors: frozenset[Hashable] = (
        frozenset()
    )  # tensors by their storage, weights by their name
    needs_parent: bool = False  # it is right only as a part of the module around it

    def joined(self, other: ObservedEffects) -> ObservedEffects:
        """This very object if `other` adds nothing, so that its traces still serve."""
        is_known = (
            other.cells.keys() <= self.cells.keys()
            and other.mutated_tensors <= self.mutated_tensors
        )
        if is_known and other.needs_parent <= self.needs_parent:
            return self
        cells, mutated_tensors = (
            {**self.cells, **other.cells},
            self.mutated_tensors | other.mutated_tensors,
        )
        return ObservedEffects(
            other.what, cells, mutated_tensors, self.needs_parent or other.needs_parent
        )


class OpaqueModule(OpaqueTarget):
    """The target of a node whose arguments are a call's tensors, and the module's parameters."""

    __name__ = "opaque"

    def __init__(
        self,
        path: str,
        callee: Callable[..., Any],
        arguments: TreeSpec,
        reason: str,
        names: Mapping[int, str],
        home: torch.device,
    ) -> None:
        self.path, self.callee, self.reason = path, callee, reason
        self.arguments = arguments  # the recipe for (args, kwargs)
        self.parameters: dict[str, Tensor] = {}  # by their names in the model
        self.buffers: list[str] = []
        self.probed_writes: dict[
            StateAddress, WatchedContainer
        ] = {}  # the Python state that its probes wrote
        self.mutated_tensors: set[Hashable] = set()  # and the tensors, as in `ObservedEffects`
        self._home = home  # where the user had the model, and so its loose tensors
        self._slots: list[tuple[dict[str, Any], str, str]] = []
        modules = list(callee.modules()) if isinstance(callee, nn.Module) else []
        self._encoders = [m for m in modules if isinstance(m, nn.TransformerEncoder)]
        self._locks = [_locks.setdefault(m, threading.RLock()) for m in sorted(modules, key=id)]
        for module in modules:
            parameters, buffers = compat.weight_tables(module)
            self.buffers += [names[id(b)] for b in buffers.values() if id(b) in names]
            for key, parameter in parameters.items():
                if id(parameter) in names:
                    self.parameters[names[id(parameter)]] = parameter
                    self._slots.append((parameters, key, names[id(parameter)]))

    def has_fast_path(self) -> bool:
        """Whether a function mode would make it compute its padding, instead of zeroing that."""
        return any(not encoder.training for encoder in self._encoders)

    def kind(self) -> Hashable:
        """Equal for modules that differ at most in their tensors and in whole numbers, such as
        their place in a stack."""
        if not isinstance(self.callee, nn.Module):
            return None
        settings = [
            (path, type(module), {k: v for k, v in vars(module).items() if _is_setting(k, v)})
            for path, module in self.callee.named_modules()
        ]
        ends = paths(flatten(settings)[1])
        return tuple((path, _class_if_module(end)) for path, end in ends)

    def __call__(self, leaves: Sequence[Any], parameters: Mapping[str, Tensor]) -> Any:
        """The call as a probe makes it. Its arguments are copies, so it may not change them."""
        call = unflatten(self.arguments, leaves)
        before = fingerprint(call)
        objects = StateWatcher(
            *(e.value for _, e in paths(self.arguments) if isinstance(e, Constant))
        )
        check = _AutogradCheck([*leaves_of(leaves, Tensor), *parameters.values()])
        try:
            args, kwargs = call
            result = contextvars.copy_context().run(self.invoke, parameters, args, kwargs, check)
            changed = bool(objects.changes(objects.initial))
        finally:
            objects.restore(objects.initial)
        if changed or fingerprint(call) != before:
            raise Untraceable("changes an object that it is passed")
        return result

    def invoke(
        self,
        parameters: Mapping[str, Tensor],
        args: Any,
        kwargs: Any,
        observer: AbstractContextManager[Any],
    ) -> Any:
        """Runs the module on stand-ins for its parameters, which collect this call's gradients."""
        buffers = self.callee.buffers() if isinstance(self.callee, nn.Module) else ()
        held = [*parameters.values(), *buffers, *flatten((args, kwargs))[0]]
        away = any(tensor.device != self._home for tensor in held)
        with self._swapped(parameters), ColocateMode() if away else ExitStack(), observer:
            if isinstance(self.callee, nn.Module):
                return compat.call_with_hooks(self.callee, *args, **kwargs)
            return self.callee(*args, **kwargs)

    @contextmanager
    def _swapped(self, parameters: Mapping[str, Tensor]) -> Iterator[None]:
        with ExitStack() as stack:
            for lock in self._locks:
                stack.enter_context(lock)
            for table, key, name in self._slots:
                stack.callback(table.__setitem__, key, table[key])
                table[key] = parameters[name]
            yield


class _AutogradCheck(TorchFunctionMode):
    def __init__(self, operands: Sequence[Tensor]) -> None:
        super().__init__()
        self._operands = operands

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        asks = not torch.compiler.is_compiling() and func in autograd_use.FUNCTIONS
        if asks and (objection := autograd_use.objection(func, args, kwargs, self._operands)):
            raise Untraceable(objection)
        return func(*args, **kwargs)


def _class_if_module(end: TreeSpec) -> Any:
    """A module that is kept in a plain container belongs to one owner, as a submodule does."""
    kind = type(end.value) if isinstance(end, Constant) else Tensor
    return kind if issubclass(kind, nn.Module) else end


def _is_setting(name: str, item: Any) -> bool:
    return name not in ("_modules", compat.CALL_OVERRIDE) and type(item) is not int
