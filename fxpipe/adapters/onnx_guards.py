"""Turns what a trace assumed into tensor operations, which an ONNX graph checks at each call."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from functools import reduce
from typing import Any

import sympy
import torch
from torch import Tensor

from fxpipe.adapters.chain import Values
from fxpipe.adapters.cutter import source_of
from fxpipe.codegen.variables import VariableNames
from fxpipe.ir.sizes import evaluate
from fxpipe.ir.trace import Trace, ValueGuard

_COMPARISONS = {
    "==": torch.eq,
    "!=": torch.ne,
    "<": torch.lt,
    "<=": torch.le,
    ">": torch.gt,
    ">=": torch.ge,
}


class OnnxGuards:
    """A trace's conditions on sizes and on values. It is false if there are none.

    ONNX has no assertion, so a call computes an index that is out of bounds unless all hold.
    """

    def __init__(self, trace: Trace, names: VariableNames, any_batch: bool) -> None:
        self._values = trace.guards
        self._names = names
        facts = trace.sizes.readable_guards(trace.batching.symbol if any_batch else None)
        self._facts = [fact for fact in facts if fact is not sympy.true]

    def __bool__(self) -> bool:
        return bool(self._facts or self._values)

    def __str__(self) -> str:
        reads = (f"{source_of(guard.node)} reads {guard.value!r:.40}" for guard in self._values)
        facts = dict.fromkeys([*map(self._names.size, self._facts), *reads])
        return f"This graph was exported for calls in which {' and '.join(facts)}"

    def __call__(self, known: Values, sizes: Mapping[str, int]) -> Tensor:
        point = {symbol.name: sizes[name] for symbol, name in self._names.symbols.items()}
        holds = [_size_holds(fact, point) for fact in self._facts]
        holds += [_value_holds(guard, known) for guard in self._values]
        return torch.ones(1).index_select(0, (~reduce(operator.and_, holds)).long().reshape(1))


def _size_holds(fact: Any, point: Mapping[str, int]) -> Tensor:
    """Evaluates a sympy condition as a boolean tensor."""
    if isinstance(fact, sympy.Rel):
        difference = torch.scalar_tensor(evaluate(fact.lhs - fact.rhs, point))
        return _COMPARISONS[fact.rel_op](difference, 0)
    join = operator.or_ if isinstance(fact, sympy.Or) else operator.and_
    joined = reduce(join, (_size_holds(part, point) for part in fact.args))
    return ~joined if isinstance(fact, sympy.Not) else joined


def _value_holds(guard: ValueGuard, known: Values) -> Tensor:
    """Whether the tensor that the model read in Python has the traced value."""
    name = guard.node.target.__name__  # type: ignore[union-attr]
    call: Any = torch.fx.map_arg((guard.node.args, guard.node.kwargs), known.__getitem__)
    args, kwargs = call
    if name in ("equal", "allclose"):
        found = (torch.eq if name == "equal" else torch.isclose)(*args, **kwargs).all()
    elif name == "__contains__":
        found = torch.eq(*args).any()
    else:
        found = args[0]
    expected = torch.tensor(guard.value)
    return (found.to(expected.dtype) == expected).all()
