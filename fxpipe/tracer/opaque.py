"""A module that runs as it is, as one node of the graph."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe import torch_internals as internals
from fxpipe.colocate import Colocate
from fxpipe.tracer.graph import Untraceable
from fxpipe.tracer.state import State
from fxpipe.tracer.structure import Constant, Spec, build, fingerprint, flatten, paths

_locks: weakref.WeakKeyDictionary[nn.Module, threading.RLock] = weakref.WeakKeyDictionary()


class Opaque:
    """The target of a node whose arguments are a call's tensors, and the module's parameters."""

    __name__ = "opaque"

    def __init__(
        self,
        path: str,
        callee: Callable[..., Any],
        arguments: Spec,
        reason: str,
        names: Mapping[int, str],
        home: torch.device,
    ) -> None:
        self.path, self.callee, self.reason = path, callee, reason
        self.arguments = arguments  # the recipe for (args, kwargs)
        self.parameters: dict[str, Tensor] = {}  # by their names in the model
        self.buffers: list[str] = []
        self._home = home  # where the user had the model, and so its loose tensors
        self._slots: list[tuple[dict[str, Any], str, str]] = []
        modules = list(callee.modules()) if isinstance(callee, nn.Module) else []
        self._locks = [_locks.setdefault(m, threading.RLock()) for m in sorted(modules, key=id)]
        for module in modules:
            parameters, buffers = internals.weight_tables(module)
            self.buffers += [names[id(b)] for b in buffers.values() if id(b) in names]
            for key, parameter in parameters.items():
                if id(parameter) in names:
                    self.parameters[names[id(parameter)]] = parameter
                    self._slots.append((parameters, key, names[id(parameter)]))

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
        call = build(self.arguments, leaves)
        before = fingerprint(call)
        objects = State(*(e.value for _, e in paths(self.arguments) if isinstance(e, Constant)))
        try:
            result = self.invoke(parameters, *call)
            changed = bool(objects.changes(objects.initial))
        finally:
            objects.restore(objects.initial)
        if changed or fingerprint(call) != before:
            raise Untraceable("changes an object that it is passed")
        return result

    def invoke(self, parameters: Mapping[str, Tensor], args: Any, kwargs: Any) -> Any:
        """Runs the module on stand-ins for its parameters, which collect this call's gradients."""
        buffers = self.callee.buffers() if isinstance(self.callee, nn.Module) else ()
        held = [*parameters.values(), *buffers, *flatten((args, kwargs))[0]]
        away = any(tensor.device != self._home for tensor in held)
        with self._swapped(parameters), Colocate() if away else ExitStack():
            if isinstance(self.callee, nn.Module):
                return internals.call_with_hooks(self.callee, *args, **kwargs)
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


def _class_if_module(end: Spec) -> Any:
    """A module that is kept in a plain container belongs to one owner, as a submodule does."""
    kind = type(end.value) if isinstance(end, Constant) else Tensor
    return kind if issubclass(kind, nn.Module) else end


def _is_setting(name: str, item: Any) -> bool:
    return name not in ("_modules", internals.CALL_OVERRIDE) and type(item) is not int
