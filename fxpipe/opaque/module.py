"""A module that runs as it is, as one node of the graph."""

from __future__ import annotations

import contextvars
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe._torch.colocate import ColocateMode
from fxpipe._torch.functional_call import swapped_slots
from fxpipe.ir.graph import OpaqueTarget, Untraceable, leaves_of
from fxpipe.ir.pytree import Constant, TreeSpec, fingerprint, flatten, paths, unflatten
from fxpipe.opaque.autograd_use import AutogradUseCheck
from fxpipe.state.containers import StateAddress, WatchedContainer
from fxpipe.state.watcher import StateWatcher

# A call swaps the module's parameters, so two threads may not be inside one module at once.
_locks: weakref.WeakKeyDictionary[nn.Module, threading.RLock] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class ObservedEffects:
    """The side effects that a module has had in a real step, though not in its probes."""

    what: str  # completes a message that begins with the module's name
    state_writes: Mapping[StateAddress, WatchedContainer] = field(default_factory=dict)
    # Weights by their name, and other tensors by their storage.
    mutated_tensors: frozenset[Hashable] = frozenset()
    needs_parent: bool = False  # the module around it has to be opaque too

    def joined(self, other: ObservedEffects) -> ObservedEffects:
        """The union. It is this very object if `other` adds nothing, so that traces stay valid."""
        if (
            other.state_writes.keys() <= self.state_writes.keys()
            and other.mutated_tensors <= self.mutated_tensors
            and other.needs_parent <= self.needs_parent
        ):
            return self
        return ObservedEffects(
            other.what,
            state_writes={**self.state_writes, **other.state_writes},
            mutated_tensors=self.mutated_tensors | other.mutated_tensors,
            needs_parent=self.needs_parent or other.needs_parent,
        )


class ReboundWeight(RuntimeError):
    """A module has assigned to a buffer that it was only lent for the call."""


class OpaqueModule(OpaqueTarget):
    """The target of a node that calls a module, or `loss_fn`, without looking into it.

    The node's two arguments are the tensors of the call and the module's parameters.
    """

    __name__ = "opaque"

    def __init__(
        self,
        path: str,
        callee: Callable[..., Any],
        arguments: TreeSpec,
        reason: str,
        names: Mapping[int, str],
        original_device: torch.device,
        takes_buffers: bool = False,
    ) -> None:
        """`arguments` rebuilds `(args, kwargs)` from their tensors, `reason` says why the module
        is not traced, and `names` has the model's weights by their ids. `original_device` is where
        the user had the model, and so where its tensors other than weights still are. With
        `takes_buffers`, its buffers are passed to each call among the parameters."""
        self.path = path
        self.callee = callee
        self.reason = reason
        self.arguments = arguments
        self.parameters: dict[str, Tensor] = {}  # by their names in the model
        self.buffers: list[str] = []
        # What its probes wrote: Python state, and tensors as in `ObservedEffects`.
        self.probed_writes: dict[StateAddress, WatchedContainer] = {}
        self.mutated_tensors: set[Hashable] = set()
        self._original_device = original_device
        self._takes_buffers = takes_buffers
        self._slots: list[tuple[dict[str, Any], str, str]] = []  # (table, key, parameter's name)
        modules = list(callee.modules()) if isinstance(callee, nn.Module) else []
        self._encoders = [m for m in modules if isinstance(m, nn.TransformerEncoder)]
        self._locks = [_locks.setdefault(m, threading.RLock()) for m in sorted(modules, key=id)]
        for module in modules:
            parameters, buffers = compat.weight_tables(module)
            self.buffers += [names[id(b)] for b in buffers.values() if id(b) in names]
            for table in (parameters, buffers) if takes_buffers else (parameters,):
                for key, weight in table.items():
                    if id(weight) in names:
                        self.parameters[names[id(weight)]] = weight
                        self._slots.append((table, key, names[id(weight)]))

    def has_fast_path(self) -> bool:
        """Whether it has an `nn.TransformerEncoder` in inference, which zeroes its padding only
        if no torch function mode is on."""
        return any(not encoder.training for encoder in self._encoders)

    def kind(self) -> Hashable:
        """A key that is equal for modules which differ at most in their tensors and in integers,
        such as their index in a stack. None if the callee is no module."""
        if not isinstance(self.callee, nn.Module):
            return None
        settings = [
            (path, type(module), {k: v for k, v in vars(module).items() if _is_setting(k, v)})
            for path, module in self.callee.named_modules()
        ]
        leaves = paths(flatten(settings)[1])
        return tuple((path, _class_if_module(leaf)) for path, leaf in leaves)

    def numbers(self) -> tuple[int, ...] | None:
        """The integers that `kind` leaves out. None if it holds tensors other than parameters."""
        modules = self.callee.modules() if isinstance(self.callee, nn.Module) else ()
        items = [item for module in modules for item in vars(module).values()]
        if any(not isinstance(tensor, nn.Parameter) for tensor in flatten(items)[0]):
            return None
        return tuple(item for item in items if type(item) is int)

    def __call__(self, leaves: Sequence[Any], parameters: Mapping[str, Tensor]) -> Any:
        """Makes the call for a probe. Raises `Untraceable` if the module changes an object that it
        is passed, since a stage will give it a copy."""
        call = unflatten(self.arguments, leaves)
        before = fingerprint(call)
        constants = (leaf.value for _, leaf in paths(self.arguments) if isinstance(leaf, Constant))
        objects = StateWatcher(*constants)
        check = AutogradUseCheck([*leaves_of(leaves, Tensor), *parameters.values()])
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
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        observer: AbstractContextManager[Any],
    ) -> Any:
        """Runs the module inside `observer`, with `parameters` in place of its own, so that those
        collect this call's gradients."""
        buffers = self.callee.buffers() if isinstance(self.callee, nn.Module) else ()
        tensors = [*parameters.values(), *buffers, *flatten((args, kwargs))[0]]
        has_moved = any(tensor.device != self._original_device for tensor in tensors)
        with self._swapped(parameters), ColocateMode() if has_moved else nullcontext(), observer:
            if isinstance(self.callee, nn.Module):
                return compat.call_with_hooks(self.callee, *args, **kwargs)
            return self.callee(*args, **kwargs)

    @contextmanager
    def _swapped(self, parameters: Mapping[str, Tensor]) -> Iterator[None]:
        with ExitStack() as locks:
            for lock in self._locks:
                locks.enter_context(lock)
            with swapped_slots(
                ((table, key), parameters[name]) for table, key, name in self._slots
            ):
                yield
                for table, key, name in self._slots if self._takes_buffers else ():
                    if table.get(key) is not parameters[name]:
                        raise ReboundWeight(f"assigns to {name}")


def _class_if_module(leaf: TreeSpec) -> Any:
    """A module that is kept in a plain container counts by its class, as a submodule does."""
    if isinstance(leaf, Constant) and issubclass(type(leaf.value), nn.Module):
        return type(leaf.value)
    return leaf


def _is_setting(name: str, item: Any) -> bool:
    return name not in (compat.SUBMODULES, compat.CALL_OVERRIDE) and type(item) is not int
