"""The torch calls that a model's Python made while it was traced, and the results that it got.

The graph is what those calls became after rewrites. The tape has them as the model spelt them, so
that a replay can tell whether the Python still makes the same ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fxpipe._torch import compat
from fxpipe.ir.graph import SourceLine, TensorMeta
from fxpipe.ir.pytree import (
    CONCRETE,
    PLAIN_TORCH,
    SYMBOLIC,
    Branch,
    KeyPath,
    Leaf,
    TreeSpec,
    flatten,
    paths,
    unflatten,
    with_constants,
)
from fxpipe.ir.sizes import Dim, SymbolicSize, expression
from fxpipe.state.call_monitor import ShadowedBuiltin
from fxpipe.state.guard import StateGuard
from fxpipe.tracer.proxy import Proxy

# What a tape has in place of a function, for events that are no torch call.
ASKS_IF_FAKE = "asks if fake"  # the model tests whether a tensor is a `FakeTensor`
CHECKPOINTS = "checkpoints"  # it enters a reentrant `torch.utils.checkpoint`
RETURNS = "returns"  # with the tensors of its output
KEEPS = "keeps"  # with the indices of the proxies that outlive the run

ArgumentSite = tuple[SourceLine | None, Any, int]  # a line, the function called, a leaf's index

_COMPARED_BY_VALUE = {type(None), type(...), bool, int, float, complex, str, bytes, *PLAIN_TORCH}


class CallSignature(NamedTuple):
    """A call, in a form that compares at C speed. `add_arguments` fills in the two lists."""

    func: Any
    modes: tuple[Any, ...]  # from `mode_reader`
    kinds: list[Any]  # the arguments' types, with the lengths and keys of containers
    values: list[Any]  # each leaf itself, a proxy's index, or `(id,)` for any other object

    @property
    def has_tensors(self) -> bool:
        return Proxy in self.kinds or Tensor in self.kinds

    def has_form_of(self, other: CallSignature) -> bool:
        """Whether the two differ at most in their values."""
        return self[:3] == other[:3]

    def repeats(self, previous: CallSignature) -> bool:
        """Whether it is a second `requires_grad_` in a row on one proxy, which a tape leaves out.

        Libraries register one more hook that makes this call whenever checkpointing is turned on.
        """
        return self.func is Tensor.requires_grad_ and Proxy in previous.kinds and self == previous


@dataclass(frozen=True)
class DynamicNumber:
    """A number that varies from call to call. The replay finds it, and the graph has a symbol."""

    symbol: str
    factor: Dim = 1  # the number is the symbol times this function of the sizes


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
        specs, containers = [flatten(arguments)[1]], []
        for spec in specs:  # which grows
            if isinstance(spec, Branch):
                containers.append((spec.kind, len(spec.children)))
                specs += (child for _, child in spec.children)
        return cls(id(callee), tuple(containers))


class ReturnedProxy(NamedTuple):
    """A result that is a proxy which the model has already."""

    position: int  # its `tape_index`
    meta: TensorMeta


class ReturnedArgument(NamedTuple):
    """A result that is a real tensor which the call was given."""

    position: int  # among the signature's values


@dataclass(eq=False, slots=True)
class TapedCall:
    """One entry of a tape: a call, where it was made, and how to build its result."""

    # Its values may also be a `SymbolicSize`, a `DynamicNumber` or a `CapturedTensor`.
    signature: CallSignature
    module: str
    line: SourceLine | None
    proxies_before: int  # how many the model had been given
    result: TreeSpec | None = None  # None for just one new proxy
    # Each is a `TensorMeta` for a new proxy, a `ReturnedProxy`, a `ReturnedArgument` or a size.
    leaves: tuple[Any, ...] = ()

    def site(self, index: int) -> ArgumentSite:
        return self.line, self.signature.func, index


@dataclass(eq=False)
class Tape:
    """The calls of one trace in order, and what a replay has to set up to see the same ones."""

    calls: list[TapedCall] = field(default_factory=list)
    objects: dict[int, Any] = field(default_factory=dict)  # the arguments that are given by id
    captured: dict[int, CapturedTensor] = field(default_factory=dict)  # by the tensor's id
    dynamic_numbers: dict[str, TapedCall] = field(default_factory=dict)  # by the symbol's name
    data_dependent: set[int] = field(default_factory=set)  # proxies whose shape depends on data
    tensorless: set[Any] = field(default_factory=set)  # functions that took and gave no tensor
    modules: set[str] = field(default_factory=set)  # the paths of those that were called
    opaque: set[int] = field(default_factory=set)  # ids of the opaque modules, or of `loss_fn`
    intercepted: list[nn.Module] = field(default_factory=list)  # those, and the compiled modules
    shadowed_builtins: list[ShadowedBuiltin] = field(default_factory=list)
    # For each opaque call or custom autograd function, the state that it can read.
    guards: dict[Any, StateGuard] = field(default_factory=dict)

    def has_shape_query(self, args: Sequence[Any]) -> bool:
        """Whether a query about the shape of `args[0]` belongs on the tape.

        A proxy answers by itself, unless its shape depends on data.
        """
        return bool(args) and getattr(args[0], "tape_index", None) in self.data_dependent


def add_arguments(
    items: Iterable[Any], kinds: list[Any], values: list[Any], objects: dict[int, Any]
) -> None:
    """Appends to a signature's lists, in the order of `map_leaves`. What goes in by its id is also
    put in `objects`."""
    for item in items:
        kind = type(item)
        if kind is Proxy:
            kinds.append(kind)
            values.append(item.tape_index)
        elif kind in _COMPARED_BY_VALUE:
            kinds.append(kind)
            values.append(item)
        elif issubclass(kind, (tuple, list)):
            kinds += kind, len(item)
            add_arguments(item, kinds, values, objects)
        elif kind is slice:
            kinds.append(kind)
            add_arguments((item.start, item.stop, item.step), kinds, values, objects)
        elif issubclass(kind, dict):
            kinds.append(tuple(item))
            add_arguments(item.values(), kinds, values, objects)
        elif kind in CONCRETE:
            kinds.append(CONCRETE[kind])
            values.append(SymbolicSize(expression(item)))
        elif issubclass(kind, (np.number, np.bool_)):
            add_arguments([item.item()], kinds, values, objects)
        else:
            kinds.append(Tensor if issubclass(kind, Tensor) else kind)
            values.append((id(item),))
            objects[id(item)] = item


def event_signature(event: str, values: Iterable[Any], objects: dict[int, Any]) -> CallSignature:
    """The signature of an event that has no result, such as `RETURNS`."""
    signature = CallSignature(event, (), [], [])
    add_arguments(values, signature.kinds, signature.values, objects)
    return signature


def mode_reader(device: torch.device) -> Callable[[], tuple[Any, ...]]:
    """Gives a function that reads the modes which decide how a call runs.

    Saved-tensor hooks and dispatch modes count only as far as they differ from the present ones.
    """
    device_type = device.type
    hooks, depth = compat.saved_tensor_hooks, compat.dispatch_depth
    outer_hooks, outer_depth = hooks(), depth()

    def read() -> tuple[Any, ...]:
        autocast = torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type)
        others = hooks() == outer_hooks, depth() - outer_depth, torch.get_default_dtype()
        return torch.is_grad_enabled(), autocast, others

    return read


def leaves_by_path(arguments: Any) -> dict[KeyPath, Any]:
    """All that is inside an opaque call's arguments, which may be objects of any kind."""
    leaves, spec = flatten(arguments)
    return {path: leaves[e.index] if isinstance(e, Leaf) else e.value for path, e in paths(spec)}


def with_symbols(arguments: Any, values: dict[KeyPath, Any]) -> Any:
    """The arguments, with the symbolic numbers that `values` has at their paths."""
    leaves, spec = flatten(arguments)
    symbolic = {path: item for path, item in values.items() if type(item) in SYMBOLIC}
    return unflatten(with_constants(spec, symbolic), leaves) if symbolic else arguments


def returned_tensors(leaves: Iterable[Any], loss: Any) -> list[Tensor]:
    """The values of the event `RETURNS`."""
    return [leaf for leaf in (*leaves, loss) if isinstance(leaf, Tensor)]
