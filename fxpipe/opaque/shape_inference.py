"""Finds the shapes that a call returns, as symbolic expressions, by probing it at several sizes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

import sympy
from torch.fx import Node

from fxpipe.ir.graph import leaves_of, value
from fxpipe.ir.pytree import KeyPath, flatten, paths
from fxpipe.ir.sizes import Dim, SizePoint, SizeSymbols, SymbolicSize, evaluate, symbols_in
from fxpipe.opaque.probe import Arguments, ProbeRun

TiedSymbols = tuple[sympy.Symbol, ...]  # sizes that the call needs to be equal


class ResultForm(NamedTuple):
    """What a run returned, apart from its values."""

    paths: list[KeyPath]
    shapes: list[tuple[int, ...]]

    @classmethod
    def of(cls, run: ProbeRun) -> ResultForm:
        tensors, spec = flatten(run.result)
        return cls([path for path, _ in paths(spec)], [tuple(tensor.shape) for tensor in tensors])


class InferredShapes(NamedTuple):
    """The shapes of a call's results, and the conditions on sizes under which they hold."""

    shapes: Sequence[tuple[Dim, ...]]
    varied: Sequence[TiedSymbols] = ()  # the sizes that it was seen to generalise over
    fixed: Sequence[sympy.Symbol] = ()  # and the others, which have to keep their traced values


class ShapeInference:
    """Varies each size of one call's inputs in turn, and fits expressions to the results."""

    def __init__(
        self,
        arguments: Arguments,
        operands: Sequence[Node],
        sizes: SizeSymbols,
        probe: Callable[[SizePoint], ProbeRun],
    ) -> None:
        """`probe` runs the call with some of the symbols at other values."""
        self._sizes = sizes
        self._probe = probe
        self._operands = operands
        self._input_dims = [sizes.resolve(dim) for node in operands for dim in value(node).shape]
        self._input_dims += [sizes.resolve(s.expr) for s in leaves_of(arguments, SymbolicSize)]
        used = symbols_in(self._input_dims)
        self.symbols = [symbol for symbol in sizes.axes if symbol in used]

    def infer(self, run: ProbeRun, base: SizePoint) -> InferredShapes:
        """Generalises a run at the sizes `base`: over every symbol if possible, else over the
        first alone, else over none."""
        if not any(shapes := ResultForm.of(run).shapes):  # only scalars, as from a loss
            return InferredShapes(shapes)
        hints = self._sizes.hints
        for wanted in (self.symbols, self.symbols[:1], []):
            real = {s.name: hints[s.name] for s in self.symbols if s not in wanted}
            if not real.items() <= base.items():
                base = {**base, **real}
                run = self._probe(base)
            varied = dict(self._variations(run, base, wanted))
            fixed = [s for s in self.symbols if not any(s in group for group in varied)]
            fitted = self._fit_shapes([run, *varied.values()], [group[0] for group in varied])
            if fitted is not None and all(base[s.name] == hints[s.name] for s in fixed):
                return InferredShapes(fitted, list(varied), fixed)
        raise AssertionError("the shapes of a single run can always be fitted")

    def _variations(
        self, run: ProbeRun, base: SizePoint, wanted: Sequence[sympy.Symbol]
    ) -> Iterator[tuple[TiedSymbols, ProbeRun]]:
        """Changes one size at a time, with those of equal length if it cannot change alone."""
        unvaried = list(self.symbols)
        for symbol in wanted:
            if symbol not in unvaried:
                continue
            size = base[symbol.name]
            larger = size + 3, size * 2
            smaller = [n for n in (size // 2, size - 1) if n > 1]
            groups = self._candidate_groups(symbol, unvaried)
            for group, new_size in (*product(groups, larger), *product(groups, smaller)):
                try:
                    changed = self._probe({**base, **{s.name: new_size for s in group}})
                except Exception:
                    continue
                if ResultForm.of(changed).paths == ResultForm.of(run).paths:
                    unvaried = [s for s in unvaried if s not in group]
                    yield group, changed
                    break

    def _candidate_groups(
        self, symbol: sympy.Symbol, others: Sequence[sympy.Symbol]
    ) -> list[TiedSymbols]:
        """The sets of sizes that may have to change with `symbol`, in the order to try them."""
        hints, axes = self._sizes.hints, self._sizes.axes
        equal = [s for s in others if s != symbol and hints[s.name] == hints[symbol.name]]
        same_axis = [s for s in equal if axes[s][1] == axes[symbol][1]]
        # A list of lengths that is too short may raise no error, so vectors are tied first.
        vectors = [s for s in same_axis if self._is_vector(s) or self._is_vector(symbol)]
        choices = [vectors, [], same_axis, *([s] for s in equal), equal]
        return list(dict.fromkeys((symbol, *tied) for tied in choices))

    def _is_vector(self, symbol: sympy.Symbol) -> bool:
        """Whether it is the length of a one-dimensional operand."""
        shapes = (tuple(map(self._sizes.resolve, value(node).shape)) for node in self._operands)
        return (symbol,) in shapes

    def _fit_shapes(
        self, runs: list[ProbeRun], varied: Sequence[sympy.Symbol]
    ) -> list[tuple[Dim, ...]] | None:
        """An expression for every size of every result; None if there is one that nothing fits."""
        observed = [ResultForm.of(run).shapes for run in runs]
        if len({tuple(map(len, shapes)) for shapes in observed}) > 1:
            return None
        points = [run.point for run in runs]
        fitted = [
            tuple(self._fit_size(sizes, points, varied) for sizes in zip(*shapes, strict=True))
            for shapes in zip(*observed, strict=True)
        ]
        return None if any(None in shape for shape in fitted) else fitted

    def _fit_size(
        self, sizes: tuple[int, ...], points: list[SizePoint], varied: Sequence[sympy.Symbol]
    ) -> Dim | None:
        """Explains one size as a constant, one of the inputs' sizes, or a product of symbols."""
        observations = list(zip(points, sizes, strict=True))
        factors = [
            symbol
            for symbol in varied
            for point, size in observations
            if point[symbol.name] != points[0][symbol.name] and size != sizes[0]
        ]
        monomial = sympy.Mul(*factors)
        monomial *= sizes[0] // evaluate(monomial, points[0])
        for dim in (sizes[0], *self._input_dims, monomial):
            if all(evaluate(dim, point) == size for point, size in observations):
                return dim
        return None
