"""The torch calls that a model's Python made while it was traced, and the answers that it got.

The graph is what those calls became after rewrites. The tape has them as the model spelt them, so
that `replay` can tell whether the Python still makes the same ones.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe.ir.graph import SourceLine, TensorMeta, map_leaves, value
from fxpipe.ir.pytree import (
    CONCRETE,
    PLAIN_TORCH,
    SYMBOLIC,
    Branch,
    Leaf,
    TreeSpec,
    flatten,
    paths,
    unflatten,
    with_constants,
)
from fxpipe.ir.sizes import Dim, SizeSymbols, SymbolicSize, depends_on_data, expression
from fxpipe.state.call_monitor import current_line
from fxpipe.state.watcher import StateGuard
from fxpipe.tracer.autograd_functions import AutogradFunctionCall
from fxpipe.tracer.proxy import Proxy, ProxyTracker
from fxpipe.tracer.replay.overrides import Override

# What a tape has in place of a function, for events that are no torch call.
ASKS_IF_FAKE, CHECKPOINTS, RETURNS, KEEPS = "asks if fake", "checkpoints", "returns", "keeps"

ArgumentSite = tuple[
    SourceLine | None, Any, int
]  # a line, the function that it calls, and an argument's index

_COMPARABLE = {type(None), type(...), bool, int, float, complex, str, bytes, *PLAIN_TORCH}


class CallSignature(NamedTuple):
    """A call, in a form that compares at C speed."""

    func: Any
    modes: tuple[Any, ...]
    kinds: list[Any]  # the arguments' types, with the lengths and keys of containers
    values: list[Any]  # each leaf itself, a handle's index, or `(id,)` for any other object


@dataclass(frozen=True)
class DynamicNumber:
    """A number that the graph takes as it comes."""

    symbol: str
    factor: Dim = 1  # the part that follows from the sizes


@dataclass(frozen=True, eq=False)
class CapturedTensor:
    """A tensor that is neither an input nor a parameter. Another like it may take its place."""

    name: str  # among the trace's weights
    tensor: Tensor


class OpaqueCallKey(NamedTuple):
    """Stands for the function of an opaque call, which need not be hashable."""

    callee: int  # its id
    containers: tuple[Any, ...]  # among its arguments, each with its type and length

    @classmethod
    def of(cls, callee: Any, arguments: Any) -> OpaqueCallKey:
        pending, containers = [flatten(arguments)[1]], []
        for spec in pending:
            if isinstance(spec, Branch):
                containers.append((spec.kind, len(spec.children)))
                pending += (child for _, child in spec.children)
        return cls(id(callee), tuple(containers))


class ReturnedProxy(NamedTuple):
    """A result that is a handle which the model has already."""

    position: int
    meta: TensorMeta


class ReturnedArgument(NamedTuple):
    """A result that is a real tensor which the call was given."""

    position: int


@dataclass(eq=False, slots=True)
class TapedCall:
    signature: CallSignature  # whose values may also be a `SymbolicSize`, a `DynamicNumber` or a `CapturedTensor`
    module: str
    line: SourceLine | None
    handles: int  # how many the model had been given before
    result: TreeSpec | None = None  # None for just one new handle
    leaves: tuple[Any, ...] = ()  # a `TensorMeta` for each new handle

    def site(self, index: int) -> ArgumentSite:
        return self.line, self.signature.func, index


@dataclass(eq=False)
class Tape:
    calls: list[TapedCall] = field(default_factory=list)
    objects: dict[int, Any] = field(default_factory=dict)  # the arguments that are given by id
    captured: dict[int, CapturedTensor] = field(default_factory=dict)
    variables: dict[str, TapedCall] = field(default_factory=dict)
    data_dependent: set[int] = field(default_factory=set)  # handles of unknown shape
    tensorless: set[Any] = field(default_factory=set)  # functions that took and gave no tensor
    modules: set[str] = field(default_factory=set)  # that were called
    opaque: set[int] = field(default_factory=set)  # ids of the modules, or loss_fn, not looked into
    intercepted: list[nn.Module] = field(default_factory=list)  # those, and the compiled modules
    overrides: list[Override] = field(default_factory=list)
    guards: dict[Any, StateGuard] = field(default_factory=dict)  # of what an untraced call can read

    def needs(self, args: Sequence[Any]) -> bool:
        """Whether a question about a shape is on the tape. Most handles answer by themselves."""
        return bool(args) and getattr(args[0], "tape_index", None) in self.data_dependent


def describe(
    items: Iterable[Any], kinds: list[Any], values: list[Any], objects: dict[int, Any]
) -> None:
    """Adds to a signature. The values come in the order in which `map_leaves` visits them."""
    for item in items:
        kind = type(item)
        if kind is Proxy:
            kinds.append(kind)
            values.append(item.tape_index)
        elif kind in _COMPARABLE:
            kinds.append(kind)
            values.append(item)
        elif issubclass(kind, (tuple, list)):
            kinds += kind, len(item)
            describe(item, kinds, values, objects)
        elif kind is slice:
            kinds.append(kind)
            describe((item.start, item.stop, item.step), kinds, values, objects)
        elif issubclass(kind, dict):
            kinds.append(tuple(item))
            describe(item.values(), kinds, values, objects)
        elif kind in CONCRETE:
            kinds.append(CONCRETE[kind])
            values.append(SymbolicSize(expression(item)))
        elif issubclass(kind, (np.number, np.bool_)):
            describe([item.item()], kinds, values, objects)
        else:
            kinds.append(Tensor if issubclass(kind, Tensor) else kind)
            values.append((id(item),))
            objects[id(item)] = item


def mode_reader(device: torch.device) -> Callable[[], tuple[Any, ...]]:
    """Gives a function that reads the modes which decide how a call runs."""
    kind, hooks, depth = device.type, compat.saved_tensor_hooks, compat.dispatch_depth
    outer_hooks, outer_depth = hooks(), depth()

    def read() -> tuple[Any, ...]:
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        others = hooks() == outer_hooks, depth() - outer_depth, torch.get_default_dtype()
        return torch.is_grad_enabled(), autocast, others

    return read


def leaves_by_path(arguments: Any) -> dict[Any, Any]:
    """All that is inside an opaque call's arguments, which may be objects of any kind."""
    leaves, spec = flatten(arguments)
    return {path: leaves[e.index] if isinstance(e, Leaf) else e.value for path, e in paths(spec)}


def with_symbols(arguments: Any, values: dict[Any, Any]) -> Any:
    """The arguments, with the symbolic numbers that `values` has at their paths."""
    leaves, spec = flatten(arguments)
    symbolic = {path: item for path, item in values.items() if type(item) in SYMBOLIC}
    return unflatten(with_constants(spec, symbolic), leaves) if symbolic else arguments


class TapeWriter:
    """Writes the tape of one attempt, and makes a symbol of each number at a `varying` site."""

    def __init__(
        self,
        builder: ProxyTracker,
        symbols: SizeSymbols,
        device: torch.device,
        varying: Container[ArgumentSite],
    ) -> None:
        self.tape, self._modes = Tape(), mode_reader(device)
        self._builder, self._symbols, self._varying = builder, symbols, varying
        self._handles = 0
        self.scales_sizes = True  # whether the sizes in a replay are the whole batch's

    def number(self, handle: Proxy) -> TensorMeta:
        """Notes that the model is given a new handle."""
        handle.tape_index, self._handles = self._handles, self._handles + 1
        meta = self._meta(handle)
        if depends_on_data(meta.shape):
            self.tape.data_dependent.add(handle.tape_index)
        return meta

    def begin(self, func: Any, args: Any, kwargs: Any, module: str) -> tuple[TapedCall, Any, Any]:
        """The entry for a call, and the arguments that the call is to be recorded with."""
        signature = CallSignature(func, self._modes(), [], [])
        arguments = (*args, kwargs) if kwargs else args
        describe(arguments, signature.kinds, signature.values, self.tape.objects)
        call = TapedCall(signature, module, current_line(), self._handles)
        positions, given = itertools.count(), list(signature.values)

        def generalise(leaf: Any) -> Any:
            index = next(positions)
            if type(leaf) is not Proxy and call.site(index) in self._varying:
                leaf = self._variable(call, index, leaf)
            elif type(leaf) is np.ndarray and is_torch_function(func):
                leaf = torch.from_numpy(leaf.copy())
                signature.values[index], self.tape.objects[id(leaf)] = (id(leaf),), leaf
            return leaf

        generalised = map_leaves(generalise, (args, kwargs))
        args, kwargs = (args, kwargs) if signature.values == given else generalised
        return call, args, kwargs

    def _variable(self, call: TapedCall, index: int, leaf: Any) -> Any:
        given = call.signature.values[index]
        if type(given) in (int, float):
            factor, result = 1, (symbol := self._symbols.new_number(given))
        elif type(leaf) is torch.SymFloat and self.scales_sizes:  # as in `beta / len(x)`
            factor, result = given.expr, leaf * (symbol := self._symbols.new_number(1.0))
        else:
            return leaf
        call.signature.values[index] = DynamicNumber(expression(symbol).name, factor)
        self.tape.variables[expression(symbol).name] = call
        return result

    def end(self, call: TapedCall, result: Any) -> None:
        leaves, spec = flatten(result)
        values = call.signature.values
        tensorless = not (has_tensors(call.signature) or any(isinstance(x, Tensor) for x in leaves))
        if tensorless and is_torch_function(call.signature.func):
            self.tape.tensorless.add(call.signature.func)  # such as a change of mode
            return
        if self.tape.calls and repeats(self.tape.calls[-1].signature, call.signature):
            return
        call.leaves = tuple(self._answer(leaf, values) for leaf in leaves)
        is_new_handle = isinstance(spec, Leaf) and isinstance(call.leaves[0], TensorMeta)
        call.result = None if is_new_handle else spec
        values[:] = map(self._capture, values)
        self.tape.calls.append(call)

    def note(self, event: str, values: Iterable[Any], module: str) -> None:
        """Adds an event that has no answer."""
        signature = CallSignature(event, (), [], [])
        describe(values, signature.kinds, signature.values, self.tape.objects)
        signature.values[:] = map(self._capture, signature.values)
        self.tape.calls.append(TapedCall(signature, module, None, self._handles))

    def _answer(self, leaf: Any, values: list[Any]) -> Any:
        if type(leaf) is Proxy:
            is_new = leaf.tape_index < 0
            return self.number(leaf) if is_new else ReturnedProxy(leaf.tape_index, self._meta(leaf))
        if isinstance(leaf, Tensor):
            return ReturnedArgument(values.index((id(leaf),)))
        return leaf if depends_on_data([expression(leaf)]) else SymbolicSize(expression(leaf))

    def _meta(self, handle: Proxy) -> TensorMeta:
        return value(self._builder.track(handle).node)

    def _capture(self, token: Any) -> Any:
        tensor = self.tape.objects[token[0]] if type(token) is tuple else None
        if not isinstance(tensor, Tensor) or isinstance(tensor, nn.Parameter):
            return token
        if id(tensor) not in self.tape.captured:
            name = str(self._builder.track(tensor).weight)
            self.tape.captured[id(tensor)] = CapturedTensor(name, tensor)
        return self.tape.captured[id(tensor)]


def returned_tensors(leaves: Iterable[Any], loss: Any) -> list[Any]:
    """What a tape has of a call's results."""
    return [leaf for leaf in (*leaves, loss) if isinstance(leaf, Tensor)]


def repeats(last: CallSignature, signature: CallSignature) -> bool:
    """Whether a call adds nothing to the last. Libraries register one more hook that makes this
    call whenever checkpointing is turned on."""
    return signature.func is Tensor.requires_grad_ and Proxy in last.kinds and signature == last


def is_torch_function(func: Any) -> bool:
    """The others run the user's code, which gets its arguments as they are."""
    return not isinstance(func, (AutogradFunctionCall, OpaqueCallKey))


def has_tensors(signature: CallSignature) -> bool:
    return Proxy in signature.kinds or Tensor in signature.kinds
