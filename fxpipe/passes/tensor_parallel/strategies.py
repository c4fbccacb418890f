"""Decides how one call runs, given how its operands lie: on which parts of them, or whole."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.graph import CallSummary, info, value
from fxpipe.partition.cost.roofline import op_of
from fxpipe.passes.tensor_parallel.propagation import (
    PARTIAL,
    WHOLE,
    Algebra,
    Stuck,
    TensorLayout,
    TensorShard,
    follow,
)

_MOST_TRIES = 64  # for one call

# These are told their result's shape, so the local call is told the local one.
SHAPED_LIKE: dict[Any, Any] = {
    **dict.fromkeys((Tensor.view, Tensor.reshape, torch.reshape), Tensor.reshape),
    **dict.fromkeys((Tensor.view_as, Tensor.reshape_as), Tensor.reshape),
    **dict.fromkeys((Tensor.unflatten, torch.unflatten), Tensor.reshape),
    **dict.fromkeys((Tensor.expand, Tensor.expand_as), Tensor.expand),
    **dict.fromkeys((Tensor.broadcast_to, torch.broadcast_to), Tensor.expand),
}
# The operand of which these read only the type.
_TYPED_LIKE: dict[Any, int] = {
    **dict.fromkeys((Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full), 0),
    **dict.fromkeys((Tensor.type_as, Tensor.to), 1),
}


@dataclass(frozen=True, eq=False)
class Arrangement:
    operands: tuple[TensorLayout | None, ...]  # None: however it lies, since its values go unread
    slots: Mapping[int, TensorLayout]  # of the tensors in the call that are not whole

    def result(self, op: CallSummary, index: int) -> TensorLayout:
        return self.slots.get(op.output_ids[index], WHOLE) if self.slots else WHOLE


class Chooser:
    def __init__(self, algebra: Algebra, weights: Collection[Node]) -> None:
        self._algebra, self._weights = algebra, weights
        self._known: dict[Any, Arrangement] = {}

    def choose(self, node: Node, given: Sequence[TensorLayout]) -> Arrangement:
        key = op_of(node), *given, *(operand in self._weights for operand in info(node).operands)
        if key not in self._known:
            self._known[key] = self._decide(node, given)
        return self._known[key]

    def _decide(self, node: Node, given: Sequence[TensorLayout]) -> Arrangement:
        op = op_of(node)
        unread = 1 if node.target in SHAPED_LIKE else _TYPED_LIKE.get(node.target)
        read = [WHOLE if i == unread else placement for i, placement in enumerate(given)]

        def choice(
            operands: Sequence[TensorLayout], slots: Mapping[int, TensorLayout]
        ) -> Arrangement:
            return Arrangement(
                tuple(None if i == unread else p for i, p in enumerate(operands)), slots
            )

        if node.target is F.scaled_dot_product_attention:
            with contextlib.suppress(Stuck):
                heads = self._by_heads(node, given)
                slots = follow(op, heads, self._algebra, trusted=True)
                return choice(heads, slots | {op.output_ids[0]: heads[0]})
        elif op.steps is not None and not op.effects:
            results = [*op.output_ids, *(op.operand_ids[index] for index in op.writes)]
            for operands in islice(self._candidates(node, read, unread), _MOST_TRIES):
                with contextlib.suppress(Stuck):
                    slots = follow(op, operands, self._algebra)
                    partial = PARTIAL in map(slots.get, results)
                    if all(i in slots for i in results) and not (partial and results[1:]):
                        return choice(operands, slots)
        return choice([WHOLE] * len(given), {})

    def _candidates(
        self, node: Node, given: Sequence[TensorLayout], unread: int | None
    ) -> Iterator[tuple[TensorLayout, ...]]:
        """One split operand stays as it is, and the others are made to suit it.

        That is a weight if possible, and in a write it is the tensor written.
        """
        operands, writes = info(node).operands, op_of(node).writes
        order = sorted(range(len(given)), key=lambda index: operands[index] not in self._weights)
        for anchor in writes[:1] or order:
            if isinstance(split := given[anchor], TensorShard):
                options = (
                    [given[index]]
                    if index in (anchor, unread)
                    else self._options(operand, given[index], operands[anchor], split)
                    for index, operand in enumerate(operands)
                )
                yield from product(*options)

    def _options(
        self, node: Node, own: TensorLayout, anchor: Node, split: TensorShard
    ) -> list[TensorLayout]:
        shape, like = value(node).shape, value(anchor).shape
        is_weight = node in self._weights
        if is_weight and own is WHOLE and len(shape) == 2:
            return [WHOLE]  # a part of a whole matrix would have its gradient gathered each time
        aligned = split.axis + len(shape) - len(like)
        axes = sorted(range(len(shape)), key=lambda axis: axis != aligned)
        alike = (a for a in axes if self._algebra.equal(shape[a], like[split.axis]))
        # A bias is added to a partial result on one rank only.
        return [*(replace(split, axis=a) for a in alike), WHOLE, *[PARTIAL] * is_weight]

    def _by_heads(self, node: Node, given: Sequence[TensorLayout]) -> list[TensorLayout]:
        """Attention keeps its heads apart. Keys and masks may have one head, or one per group."""
        operands, query = info(node).operands, given[0]
        is_first = operands[0] is (node.args[0] if node.args else node.kwargs["query"])
        if not (is_first and isinstance(query, TensorShard)):
            raise Stuck
        if query.axis != len(value(node).shape) - 3 or query.count != self._algebra.ranks:
            raise Stuck
        placements: list[TensorLayout] = []
        for shape in (value(operand).shape for operand in operands):
            if len(shape) < 3 or shape[-3] == 1:
                placements.append(WHOLE)
            elif self._algebra.quotient(shape[-3], query.outer * query.count) is None:
                raise Stuck
            else:
                placements.append(replace(query, axis=len(shape) - 3))
        return placements
