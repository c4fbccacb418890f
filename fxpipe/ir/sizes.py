"""Sizes as expressions of the input sizes, and the guards under which a trace holds."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType
from typing import Any

import sympy
import torch

from fxpipe._torch import compat

Dim = Any  # an int, or a sympy expression
SizePoint = Mapping[str, int]  # a value for each size symbol, by its name

_MAX_EXPRESSION = 160  # characters
_MAX_GUARDS = 300


@dataclass(frozen=True)
class SymbolicSize:
    """An argument of a graph node that is computed from the input sizes."""

    expr: Dim


def expression(size: Any) -> Dim:
    """A `SymInt` or its like as a sympy expression, or as a number if it is constant."""
    if not isinstance(size, (torch.SymInt, torch.SymFloat, torch.SymBool)):
        return size
    expr = compat.symbolic_expression(size)
    if expr.free_symbols:
        return expr
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(size)](expr)


def symbols_in(dims: Iterable[Dim]) -> set[sympy.Symbol]:
    return set().union(*(dim.free_symbols for dim in dims if isinstance(dim, sympy.Basic)))


def depends_on_data(dims: Iterable[Dim]) -> bool:
    """Whether any size follows from tensors' values, as that of `x[mask]` does."""
    return any(map(compat.is_unbacked, symbols_in(dims)))


def python_source(expr: Dim) -> str:
    return compat.PythonPrinter().doprint(expr) if isinstance(expr, sympy.Basic) else repr(expr)


@lru_cache(maxsize=8192)
def _compiled(expr: Dim) -> CodeType:
    """Divides once and last, so that a whole number comes out exactly."""
    above, below = (
        sympy.fraction(sympy.together(expr)) if isinstance(expr, sympy.Expr) else (expr, 1)
    )
    text = (
        python_source(above)
        if below == 1
        else f"({python_source(above)}) / ({python_source(below)})"
    )
    return compile(text, "<size>", "eval")


def evaluate(expr: Dim, point: SizePoint) -> Any:
    """The value of a size, or the truth of a guard, at these sizes."""
    if not isinstance(expr, sympy.Basic):
        return expr
    return eval(_compiled(expr), {"math": math, "torch": torch}, point)


def numel(shape: Iterable[Dim], point: SizePoint) -> int:
    return math.prod(evaluate(dim, point) for dim in shape)


class SizesTooComplex(BaseException):
    """Size expressions are growing so fast that fixing some sizes will be quicker."""


class SizeSymbols:
    """Hands out one symbol per input axis, and follows what tracing learns about them.

    It wraps torch's `ShapeEnv`. `finish` turns what it knows into a `TraceSizes`.
    """

    def __init__(self, limited: bool) -> None:
        self.env = compat.ShapeEnv(duck_shape=False, allow_scalar_outputs=False)
        self.fake_mode = compat.FakeTensorMode(shape_env=self.env)
        self.axes: dict[sympy.Symbol, tuple[int, int]] = {}  # (input, axis)
        self.numbers: list[sympy.Symbol] = []
        self.hints: dict[str, int] = {}
        self.kernel_choices: list[Dim] = []  # the guards by which torch chose a convolution kernel
        self.limited = limited  # whether `check_complexity` may raise

    def new(self, size: int, input_index: int, axis: int) -> torch.SymInt:
        """The symbol for one axis of an input, which is `size` long in the traced call."""
        source = compat.ConstantSource(f"input{input_index}_{axis}")
        symbol = next((s for s, place in self.axes.items() if place == (input_index, axis)), None)
        if symbol is None:
            symbol = self.env.create_symbol(size, source, compat.DimDynamic.DYNAMIC)
        self.axes[symbol], self.hints[symbol.name] = (input_index, axis), size
        return self.symint(symbol)

    def new_number(self, number: float) -> Any:
        """For a Python number, which unlike a size may be zero or negative."""
        source = compat.ConstantSource(f"number{len(self.numbers)}")
        symbol = self.env.create_unspecified_symbol(number, source, compat.DimDynamic.DYNAMIC)
        self.numbers.append(symbol)
        self.hints[symbol.name] = number  # type: ignore[assignment]
        return self.symbolic(symbol)

    def symint(self, dim: Dim) -> Any:
        """A size as a fake tensor takes it: a `SymInt`, or an int."""
        dim = self.resolve(dim)
        if isinstance(dim, int):
            return dim
        hint = None if depends_on_data([dim]) else evaluate(dim, self.hints)
        return self.env.create_symintnode(dim, hint=hint)

    def symbolic(self, expr: Dim) -> Any:
        """The symbolic int, float or bool that stands for an expression."""
        if expr.is_integer:
            return self.symint(expr)
        if isinstance(expr, sympy.Expr):
            return self.env.create_symfloatnode(expr, hint=float(evaluate(expr, self.hints)))
        return self.env.create_symboolnode(expr)

    def check_complexity(self, dims: Iterable[Dim]) -> None:
        """Raises `SizesTooComplex` if these sizes are very long, or the guards very many."""
        too_long = any(len(str(dim)) > _MAX_EXPRESSION for dim in dims)
        if self.limited and (too_long or self.guard_count > _MAX_GUARDS):
            raise SizesTooComplex

    def resolve(self, dim: Dim) -> Dim:
        """`dim` after everything learnt so far, such as that two axes are equal."""
        if not isinstance(dim, sympy.Basic):
            return dim
        dim = self.env.replace(dim)
        return int(dim) if dim.is_Integer else dim

    def point(self, changes: SizePoint) -> SizePoint:
        """The traced sizes with some changed, and those that are tied to them following."""
        moved = {symbol.name: 2 for symbol in self.env.var_to_range} | self.hints | dict(changes)
        return moved | {s.name: evaluate(self.resolve(s), moved) for s in self.axes}

    @property
    def first_axis_is_symbolic(self) -> bool:
        """Whether the first input's first axis, which is usually the batch, is still symbolic."""
        leading = next((symbol for symbol, place in self.axes.items() if place == (0, 0)), None)
        return leading is not None and not self.env.replacements.get(leading, leading).is_number

    def fixed_rows(self) -> set[int]:
        """The inputs whose first axis is as long as the first input's, and is now a constant."""
        leading = {index: symbol for symbol, (index, axis) in self.axes.items() if axis == 0}
        if 0 not in leading or not self.env.replacements:
            return set()
        rows = self.hints[leading[0].name]
        return {i for i, symbol in leading.items() if self.env.replacements.get(symbol) == rows}

    @property
    def guard_count(self) -> int:
        return len(self.env.guards)

    def are_equal(self, a: Dim, b: Dim) -> bool:
        """Whether two sizes are known to be equal. It adds no guard."""
        return a == b or sympy.expand(self.resolve(a) - self.resolve(b)) == 0

    def equate(self, a: Dim, b: Dim) -> None:
        """Assumes from now on that two sizes are equal, which adds a guard."""
        compat.assume(self.symint(a) == self.symint(b))

    def _unify_factors(self) -> None:
        """Pairs up equal axes that met only inside a product, as flattened labels and logits do."""
        for guard in list(self.env.guards):
            for division in self.env.replace(guard.expr).atoms(compat.FloorDiv):
                self._pair_up(*division.args)  # as in `flat.reshape(batch, -1)`
            fact = self.env.replace(guard.expr)
            if not isinstance(fact, sympy.Eq):
                continue
            self._pair_up(*fact.args)
            fact = self.env.replace(fact)
            for symbol in filter(fact.free_symbols.__contains__, self.axes):
                if self._is_fixed_by(fact, symbol):
                    self.equate(symbol, self.hints[symbol.name])

    def _is_fixed_by(self, fact: Dim, symbol: sympy.Symbol) -> bool:
        """Whether an equation decides one axis whatever the others are, as `16 * batch == length *
        batch` decides the length."""
        size, others = self.hints[symbol.name], sorted(fact.free_symbols - {symbol}, key=str)
        point = {other.name: self.hints[other.name] * n for n, other in enumerate(others, start=2)}
        holds = [evaluate(fact, point | {symbol.name: size * n}) for n in (1, 2, 3)]
        return holds == [True, False, False]

    def _pair_up(self, first: Dim, second: Dim) -> None:
        """Equates each axis that only one size has with an equally long one of the other."""
        left, right = (
            [symbol for symbol in self.axes if symbol in a.free_symbols - b.free_symbols]
            for a, b in ((first, second), (second, first))
        )
        for symbol in left:
            matches = [s for s in right if self.hints[s.name] == self.hints[symbol.name]]
            if matches:
                right.remove(matches[0])
                self.equate(symbol, matches[0])

    def _unify_bounded(self) -> None:
        """Pairs up axes of which each is guarded to be no larger than the other."""
        facts = [self.env.replace(guard.expr) for guard in self.env.guards]
        for first, second in itertools.combinations(self.axes, 2):
            size = self.hints[first.name]
            if size != self.hints[second.name]:
                continue
            about_both = [fact for fact in facts if fact.free_symbols == {first, second}]
            unequal = ({first.name: size, second.name: size + step} for step in (-1, 1, size))
            if not any(all(evaluate(fact, point) for fact in about_both) for point in unequal):
                self.equate(first, second)

    def _unify_rows(self, places: Sequence[tuple[int, int]]) -> None:
        """Equates these axes with the first, if they are as long and equal no other axis."""
        dims = {place: self.resolve(symbol) for symbol, place in self.axes.items()}
        taken = {dim for place, dim in dims.items() if place not in places}
        first, *others = (dims.get(place) for place in places)
        if first not in self.axes:
            return
        for dim in others:
            if dim in self.axes.keys() - taken and self.hints[dim.name] == self.hints[first.name]:  # type: ignore[union-attr]
                self.equate(first, dim)

    def finish(self, rows: Sequence[tuple[int, int]] = ()) -> TraceSizes:
        """Pairs up axes that must be equal, and returns what is known.

        `rows` has each input's batch axis, where those must be paired even if they never meet.
        """
        self._unify_factors()
        self._unify_bounded()
        if rows:
            self._unify_rows(rows)
        resolved = {symbol: self.resolve(symbol) for symbol in self.axes}
        facts = [self.env.replace(guard.expr) for guard in self.env.guards]
        # Tracing assumes that a symbolic size is neither 0 nor 1.
        floors = [sympy.Ge(symbol, 2) for symbol, dim in resolved.items() if dim == symbol]
        guards = [fact for fact in dict.fromkeys(floors + facts) if fact is not sympy.true]
        fixed = [sympy.Eq(s, self.resolve(s)) for s in self.numbers if self.resolve(s) != s]
        return TraceSizes(
            axes=self.axes,
            numbers=self.numbers,
            resolved=resolved,
            guards=(*guards, *fixed),
            hints=self.point({}),
            kernel_choices=frozenset(map(self.env.replace, self.kernel_choices)),
        )


@dataclass(frozen=True)
class TraceSizes:
    """The symbols of one trace, and the sizes for which it holds."""

    axes: Mapping[sympy.Symbol, tuple[int, int]]  # the (input, axis) that each stands for
    numbers: Sequence[sympy.Symbol]  # Python numbers that may take any value
    resolved: Mapping[sympy.Symbol, Dim]  # each symbol in terms of the independent ones
    guards: tuple[Dim, ...]  # conditions on the symbols
    hints: SizePoint  # the sizes that were traced, and a placeholder for those that depend on data
    limits: tuple[Dim, ...] = ()  # beyond these the graph holds, but what is known of rows may not
    kernel_choices: frozenset[Dim] = frozenset()  # the guards that only chose a convolution kernel

    @property
    def independent(self) -> list[sympy.Symbol]:
        """The symbols that follow from no other, in the order of the inputs' axes."""
        found = (dim for dim in self.resolved.values() if dim in self.axes)
        return list(dict.fromkeys(found))

    @property
    def stretched(self) -> SizePoint:
        """A second point, at which sizes that were equal by chance differ."""
        factors = enumerate(self.independent, start=2)
        return self.vary(self.hints, {s.name: self.hints[s.name] * n for n, s in factors})

    def places(self, symbol: Dim) -> list[tuple[int, int]]:
        """Each (input, axis) that has this size."""
        return [place for size, place in self.axes.items() if self.resolved[size] == symbol]

    def resolve(self, dim: Dim) -> Dim:
        """`dim` in terms of the independent symbols."""
        return dim.xreplace(self.resolved) if isinstance(dim, sympy.Basic) else dim

    def readable_guards(self, may_be_one: sympy.Symbol | None) -> list[Dim]:
        """The guards, less those that the others imply, as `batch * length != 1` is implied."""
        large = {s: sympy.Symbol(s.name, integer=True, positive=True) + 1 for s in self.independent}
        floors = [sympy.Ge(symbol, 1 if symbol == may_be_one else 2) for symbol in self.independent]
        guards = (guard for guard in map(self.resolve, self.guards) if not depends_on_data([guard]))
        facts = (fact for guard in guards for fact in sympy.And.make_args(guard))
        return floors + [f for f in facts if not _is_true(f.xreplace(large))]

    def bind(self, tensors: Sequence[torch.Tensor]) -> SizePoint | None:
        """The sizes of these inputs, or None if the trace does not hold for them."""
        sizes = {s.name: tensors[i].shape[axis] for s, (i, axis) in self.axes.items()}
        return point if self.hold_at(point := {**self.hints, **sizes}) else None

    def hold_at(self, point: SizePoint) -> bool:
        """Whether these sizes meet every guard and limit."""
        return all(evaluate(guard, point) for guard in self.guards + self.limits) and all(
            evaluate(dim, point) == point[symbol.name] for symbol, dim in self.resolved.items()
        )

    def vary(self, point: SizePoint, changes: SizePoint) -> SizePoint:
        """`point` with some independent sizes changed, and the others following them."""
        moved = {**point, **changes}
        return moved | {s.name: evaluate(dim, moved) for s, dim in self.resolved.items()}


def _is_true(fact: Dim) -> bool:
    return (fact.expand() if isinstance(fact, sympy.Rel) else fact) == sympy.true
