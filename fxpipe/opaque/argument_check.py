"""Checks that a probe's made-up arguments agree with each other as the real ones do.

torch raises an error for a size or an index that is out of place. A hand-written kernel reads out
of bounds, which ends the process or its use of the device.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate, combinations, product
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe._torch.remote_parameters import has_values
from fxpipe.ir.graph import leaves_of, value
from fxpipe.ir.sizes import (
    Dim,
    SizePoint,
    SizeSymbols,
    SymbolicSize,
    depends_on_data,
    evaluate,
    numel,
    symbols_in,
)

_INDEX_TYPES = (torch.int32, torch.int64)
_MAX_READ = 2**24  # elements; a larger value is a mask, which probes compute from their inputs
# A size up to this is allowed even if the real one is smaller, since a probe has to be able to tell
# sizes and rows apart even for a batch of two.
_ALWAYS_FITS = 4


class InconsistentArguments(Exception):
    """A probe was stopped before a kernel could see its arguments."""


class _Extent(NamedTuple):
    """The length of one axis of an operand, or of its leading axes once they are flattened."""

    axes: tuple[int, int]  # the first and the last
    dim: Dim
    real: int  # in the call that was traced
    probed: int


class ArgumentCheck:
    """Compares a probe's `inputs` at `point` with the call that was traced."""

    def __init__(
        self,
        arguments: Any,
        inputs: Mapping[Node, Tensor],
        point: SizePoint,
        sizes: SizeSymbols,
        real: Callable[[Node], Tensor | None],
    ) -> None:
        """`real` gives a node's true value, or None if that needs a parameter."""
        self._inputs = inputs
        self._point = point
        self._sizes = sizes
        self._real = real
        self._hints = sizes.point({})
        self._operands = [[*self._extents(node)] for node in inputs if node.op != "get_attr"]
        for dim in (sizes.resolve(size.expr) for size in leaves_of(arguments, SymbolicSize)):
            if symbols_in([dim]) & sizes.axes.keys():
                lengths = evaluate(dim, self._hints), evaluate(dim, point)
                self._operands.append([_Extent((-1, -1), dim, *lengths)])
        self._all_extents = [extent for extents in self._operands for extent in extents]
        self._integers = dict(self._real_integers())

    def fault(self) -> str | None:
        """What is wrong with the arguments, if anything is."""
        if self._invents_offsets():
            return "offsets or counts that a probe would have to make up"
        if not all(_equal_as_before(*pair) for pair in combinations(self._operands, 2)):
            return "operands of different lengths"
        grown = (
            s.name for s in symbols_in(e.dim for e in self._all_extents) & self._sizes.axes.keys()
        )
        if any(self._point[name] > max(self._hints[name], _ALWAYS_FITS) for name in grown):
            return "sizes beyond the real ones, which its tables may not cover"
        if any(int(self._inputs[node].max()) > limit for node, limit in self._index_limits()):
            return "indices beyond the end of an operand"
        if not all(map(self._adds_up_as_before, self._integers)):
            return "offsets or counts that do not add up to an operand's length"
        return None

    def clamped(self) -> dict[Node, Tensor]:
        """The inputs, with indices brought within whatever they may address."""
        within = {node: self._inputs[node].clamp(max=most) for node, most in self._index_limits()}
        return {**self._inputs, **within}

    def _extents(self, node: Node) -> Iterator[_Extent]:
        """An operand's lengths. A constant width is left out: it equals a length only by chance."""
        meta = value(node)
        dims = [self._sizes.resolve(dim) for dim in meta.shape]
        tensor = self._real(node) if depends_on_data(dims) else None
        real = [evaluate(dim, self._hints) for dim in dims] if tensor is None else tensor.shape
        axes = list(zip(dims, real, self._inputs[node].shape, strict=True))
        leading = list(accumulate(axes, lambda a, b: tuple(map(mul, a, b))))
        extents = [_Extent((i, i), *axis) for i, axis in enumerate(axes)]
        extents += [_Extent((0, i), *axis) for i, axis in enumerate(leading) if i]
        is_list = meta.dtype in _INDEX_TYPES and len(dims) == 1
        return (extent for extent in extents if is_list or symbols_in([extent.dim]))

    def _real_integers(self) -> Iterator[tuple[Node, Tensor]]:
        """The true values of the operands that may hold indices, offsets or counts.

        Quantised weights are integers too, so of the model's own tensors only vectors count.
        """
        for node, probed in self._inputs.items():
            if probed.dtype not in (*_INDEX_TYPES, torch.bool) or not probed.numel():
                continue
            is_matrix = node.op == "get_attr" and probed.dim() != 1
            if is_matrix or numel(value(node).shape, self._hints) > _MAX_READ:
                continue
            if probed.dtype == torch.bool and probed.dim() > 3:  # an attention mask, which is large
                continue
            if (real := self._real(node)) is not None and has_values(real) and real.numel():
                yield node, real

    def _invents_offsets(self) -> bool:
        """Whether the probe makes up a list of integers, or a data-dependent length that has to
        agree with other operands. It does so for whatever needs parameters."""

        def is_selection(node: Node) -> bool:
            return depends_on_data(value(node).shape)

        indices = [node for node in self._inputs if value(node).dtype in _INDEX_TYPES]
        if any(len(value(n).shape) == 1 and self._real(n) is None for n in indices):
            return True
        made_up = {self._real(node) is None for node in filter(is_selection, self._inputs)}
        return True in made_up and (False in made_up or bool(indices))

    def _index_limits(self) -> Iterator[tuple[Node, int]]:
        """The largest value that each integer operand may hold in the probe.

        An integer may address any axis that is long enough for it, or mark that axis's end.
        """
        for node, real in self._integers.items():
            if node.op != "get_attr" and (most := int(real.max())) > 1:
                limits = [e.probed - (e.real > most) for e in self._all_extents if e.real >= most]
                yield node, min(most, *limits) if limits else most

    def _adds_up_as_before(self, node: Node) -> bool:
        """Whether counts or offsets that added up to some operand's length still do."""
        pairs = zip(
            _described_lengths(self._integers[node]),
            _described_lengths(self._inputs[node]),
            strict=True,
        )
        return all(
            e.probed == now for was, now in pairs for e in self._all_extents if e.real == was
        )


def _described_lengths(tensor: Tensor) -> tuple[int, int | None]:
    """The length that a tensor describes if it holds counts, and if it holds offsets."""
    rises = tensor.dim() == 1 and tensor[0] < tensor[-1] and (tensor[:-1] <= tensor[1:]).all()
    return int(tensor.sum()), int(tensor[-1]) if rises else None


def _equal_as_before(first: list[_Extent], second: list[_Extent]) -> bool:
    """Whether lengths that two operands had in common still agree. Where a length has several
    equals, it belongs with the same expression, or else with the same axis, or else with any."""
    pairs = [(a, b) for a, b in product(first, second) if a.real == b.real]
    for a, b in pairs:
        others = [(c, d) for c, d in pairs if c is a or d is b]
        if a.probed == b.probed or any(c.dim == d.dim for c, d in others):
            continue
        if a.axes == b.axes or all(c.probed != d.probed for c, d in others):
            return False
    return True
