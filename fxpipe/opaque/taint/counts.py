"""Python integers that depend on the whole batch, and that report what is done with them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Protocol

from fxpipe.opaque.taint.bits import MIXED
from fxpipe.opaque.taint.propagation import existence


class CountListener(Protocol):
    def ask(self, answer: bool, taint: int) -> bool: ...

    def lose_sight(self) -> None: ...


class BatchCount(int):
    """The size of an axis along which rows lie, or the number of tokens that an expert has."""

    listener: CountListener
    selected: bool  # it depends on the data, and not just on the size of the batch
    exact: bool  # it is zero only if there is nothing to count

    def __new__(
        cls, value: int, listener: CountListener, selected: bool, exact: bool = True
    ) -> BatchCount:
        count = super().__new__(cls, value)
        count.listener, count.selected, count.exact = listener, selected, exact
        return count

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (plain(self),)

    def __hash__(self) -> int:
        return hash(plain(self))

    def __bool__(self) -> bool:
        return self._compare(operator.ne if self.selected else operator.gt, 0)

    def _compare(self, compare: Callable[[Any, Any], bool], other: Any) -> bool:
        if not isinstance(other, (int, float)):
            return NotImplemented
        answer, is_equality = compare(plain(self), plain(other)), compare in _EQUALITIES
        is_simple = self.exact and not isinstance(other, BatchCount)
        taint = existence(lambda count: compare(count, other)) if is_simple else MIXED
        if not self.selected and not getattr(other, "selected", False):
            # A batch is never empty, and the comparison in parts has a batch of one row.
            is_settled = is_equality or (is_simple and other <= 1)
        else:
            is_settled = taint == MIXED and is_equality and self.exact  # a check of shapes
        return answer if is_settled else self.listener.ask(answer, taint)

    def _compute(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        if not all(isinstance(number, (int, float)) for number in (left, right)):
            return NotImplemented
        result = function(plain(left), plain(right))
        if not isinstance(result, int):
            self.listener.lose_sight()
            return result
        counts = [number for number in (left, right) if isinstance(number, BatchCount)]
        constants = [number for number in (left, right) if not isinstance(number, BatchCount)]
        adds = function in (operator.add, operator.sub) and not any(constants)
        exact = (adds or function is operator.mul) and all(count.exact for count in counts)
        return BatchCount(result, self.listener, any(count.selected for count in counts), exact)

    def __neg__(self) -> Any:
        return BatchCount(-plain(self), self.listener, self.selected, exact=False)


def plain(number: Any) -> Any:
    return int(number) if isinstance(number, BatchCount) else number


def _define_operators() -> None:
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        compare = getattr(operator, name)
        setattr(BatchCount, f"__{name}__", lambda a, b, f=compare: a._compare(f, b))
    for name in ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "lshift", "rshift"):
        function = getattr(operator, name)
        setattr(BatchCount, f"__{name}__", lambda a, b, f=function: a._compute(f, a, b))
        setattr(BatchCount, f"__r{name}__", lambda a, b, f=function: a._compute(f, b, a))


_EQUALITIES = (operator.eq, operator.ne)
_define_operators()
