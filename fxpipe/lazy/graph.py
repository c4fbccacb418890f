"""The graph of one lazy call: values with concrete shapes, and the calls that compute them.

No call writes to its inputs. Edges point only backward, so what the model drops is freed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, wraps
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from fxpipe._torch import compat
from fxpipe.ir.fake_tensors import bind_arguments
from fxpipe.ir.graph import (
    AtenCall,
    ExecutionContext,
    InnerTensor,
    LateBound,
    SourceLine,
    TensorMeta,
    leaves_of,
    map_leaves,
    where,
)

T = TypeVar("T")

_serials = itertools.count()


@dataclass(frozen=True, eq=False)
class Signature:
    """A function, its arguments, and its tensors' shapes. Calls that look alike share one.

    Each place that holds a tensor has an `InnerTensor`, whose id is its index in `inputs`.
    """

    target: Callable[..., Any]  # an operator; or a custom autograd function or an opaque module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: tuple[TensorMeta, ...]
    outputs: tuple[TensorMeta, ...]  # the tensors of its result, in order
    random: bool = False
    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def aten(self) -> AtenCall | None:
        """The call as the axis rules take it, if its target is an operator."""
        if not isinstance(self.target, compat.OpOverload):
            return None
        arguments = bind_arguments(self.target, self.args, self.kwargs)
        numbered = enumerate(self.outputs, start=len(self.inputs))
        outputs = tuple(InnerTensor(index, meta.shape, meta.dtype) for index, meta in numbered)
        return AtenCall(self.target, arguments, tuple(leaves_of(arguments, InnerTensor)), outputs)

    def run(self, tensors: Sequence[Any], device: torch.device) -> Sequence[Tensor]:
        """Makes the call with these inputs, and returns its outputs."""

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, InnerTensor):
                return tensors[leaf.id]
            return device if leaf is LateBound.DEVICE else leaf

        args, kwargs = map_leaves(fill, (self.args, self.kwargs))
        return leaves_of(self.target(*args, **kwargs), Tensor)


def per_signature(function: Callable[[Signature], T]) -> Callable[[Signature], T]:
    """Caches results on the signature. A global cache would keep opaque modules alive."""

    @wraps(function)
    def cached(signature: Signature) -> T:
        if function not in signature.memo:
            signature.memo[function] = function(signature)
        return signature.memo[function]

    return cached


@dataclass(eq=False, slots=True)
class Value:
    """A tensor of the graph: the output of a `call`, or else a *source*, which has its `tensor`.

    A source is a parameter, a constant that the model's Python has computed without parameters, or
    a result of an earlier evaluation.
    """

    meta: TensorMeta
    call: Call | None = None
    index: int = 0  # among the call's outputs
    tensor: Tensor | None = None
    weight: str | None = None  # the name of the parameter that it is
    rank: int | None = None  # of an earlier result: the rank that holds it; None if all do

    @property
    def constant(self) -> Tensor | None:
        """Its values, if every process has them and they need no gradient. Rules may read these."""
        is_shared = self.call is None and self.weight is None and self.rank is None
        return self.tensor if is_shared and not self.meta.requires_grad else None


@dataclass(eq=False, slots=True)
class Call:
    """One recorded call. It does not hold its outputs: `(call, index)` names each."""

    signature: Signature
    inputs: tuple[Value, ...]
    module: str  # the path of the module that made it
    context: ExecutionContext
    line: SourceLine | None = None
    serial: int = field(default_factory=_serials.__next__)  # orders the calls

    @property
    def place(self) -> str:
        return where(self.module, self.line)


class Evaluator(Protocol):
    """Computes recorded values. Under torchrun, all processes make the same calls to it."""

    def compute(self, values: Sequence[Value]) -> None:
        """Turns each value into a source, whose tensor has its place in autograd's graph."""

    def fetch(self, source: Value) -> Tensor:
        """A source's tensor, with its values in this process."""


def calls_for(values: Iterable[Value]) -> list[Call]:
    """The calls that these values depend on, in the order in which they were made."""
    found: set[Call] = set()
    pending = [value.call for value in values]
    while pending:
        if (call := pending.pop()) is not None and call not in found:
            found.add(call)
            pending += [value.call for value in call.inputs]
    return sorted(found, key=lambda call: call.serial)
