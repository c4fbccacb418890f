"""Python integers that depend on the whole batch, and that report what is done with them."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, Protocol

from fxpipe.opaque.taint.bits import MIXED, existence_flag

_EQUALITIES = (operator.eq, operator.ne)


class CountListener(Protocol):
    """Hears of the branches on a count, and of its escape into a float."""

    def branch(self, answer: bool, taint: int) -> bool: ...

    def note_untracked(self) -> None: ...


class BatchCount(int):
    """The size of an axis along which rows lie, or a count such as that of an expert's tokens.

    Integer arithmetic gives another `BatchCount`, and a comparison is a branch on the batch.
    """

    listener: CountListener
    data_dependent: bool  # as opposed to a function of the batch size alone
    exact: bool  # it is zero only if there is nothing to count

    def __new__(
        cls, value: int, listener: CountListener, data_dependent: bool, exact: bool = True
    ) -> BatchCount:
        count = super().__new__(cls, value)
        count.listener = listener
        count.data_dependent = data_dependent
        count.exact = exact
        return count

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (plain(self),)

    def __hash__(self) -> int:
        return hash(plain(self))

    def __bool__(self) -> bool:
        return self._compare(operator.ne if self.data_dependent else operator.gt, 0)

    def __neg__(self) -> BatchCount:
        return BatchCount(-plain(self), self.listener, self.data_dependent, exact=False)

    def _compare(self, compare: Callable[[Any, Any], bool], other: Any) -> bool:
        if not isinstance(other, (int, float)):
            return NotImplemented
        answer = compare(plain(self), plain(other))
        is_equality = compare in _EQUALITIES
        is_simple = self.exact and not isinstance(other, BatchCount)
        taint = existence_flag(lambda count: compare(count, other)) if is_simple else MIXED
        if not self.data_dependent and not getattr(other, "data_dependent", False):
            # A batch is never empty, and the numeric comparison tries a batch of one row.
            is_harmless = is_equality or (is_simple and other <= 1)
        else:
            is_harmless = taint == MIXED and is_equality and self.exact  # a check of shapes
        return answer if is_harmless else self.listener.branch(answer, taint)

    def _compute(self, function: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
        if not all(isinstance(number, (int, float)) for number in (left, right)):
            return NotImplemented
        result = function(plain(left), plain(right))
        if not isinstance(result, int):
            self.listener.note_untracked()
            return result
        counts = [number for number in (left, right) if isinstance(number, BatchCount)]
        constants = [number for number in (left, right) if not isinstance(number, BatchCount)]
        adds = function in (operator.add, operator.sub) and not any(constants)
        exact = (adds or function is operator.mul) and all(count.exact for count in counts)
        data_dependent = any(count.data_dependent for count in counts)
        return BatchCount(result, self.listener, data_dependent, exact)


def plain(number: Any) -> Any:
    """The ordinary `int` of a count. Anything else is returned as it is."""
    return int(number) if isinstance(number, BatchCount) else number


def _define_operators() -> None:
    for name in ("eq", "ne", "lt", "le", "gt", "ge"):
        compare = getattr(operator, name)
        setattr(BatchCount, f"__{name}__", lambda a, b, f=compare: a._compare(f, b))
    for name in ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "lshift", "rshift"):
        function = getattr(operator, name)
        setattr(BatchCount, f"__{name}__", lambda a, b, f=function: a._compute(f, a, b))
        setattr(BatchCount, f"__r{name}__", lambda a, b, f=function: a._compute(f, b, a))


_define_operators()
