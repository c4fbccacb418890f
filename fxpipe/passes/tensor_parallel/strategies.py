"""Chooses how one node runs, given its operands' layouts: on which shards of them, or whole."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.axis_rules.size_comparer import SizeComparer
from fxpipe.ir.graph import CallSummary, attention_arguments, info, op_of, value
from fxpipe.ir.layouts import PARTIAL_SUM, REPLICATE, TensorLayout, TensorShard
from fxpipe.passes.tensor_parallel.propagation import NotShardable, ShardPropagator

_MAX_CANDIDATES = 64  # for one node

# These functions are told their result's shape. Each maps to the one that a rank calls in its
# place, with the local shape.
GIVEN_SHAPE: dict[Any, Any] = {
    **dict.fromkeys((Tensor.view, Tensor.reshape, torch.reshape), Tensor.reshape),
    **dict.fromkeys((Tensor.view_as, Tensor.reshape_as), Tensor.reshape),
    **dict.fromkeys((Tensor.unflatten, torch.unflatten), Tensor.reshape),
    **dict.fromkeys((Tensor.expand, Tensor.expand_as), Tensor.expand),
    **dict.fromkeys((Tensor.broadcast_to, torch.broadcast_to), Tensor.expand),
}
# The index of the operand whose values a function does not read, but only its dtype or its shape.
_UNREAD_OPERAND: dict[Any, int] = {
    **dict.fromkeys((Tensor.new_empty, Tensor.new_zeros, Tensor.new_ones, Tensor.new_full), 0),
    **dict.fromkeys((Tensor.type_as, Tensor.to, *GIVEN_SHAPE), 1),
}


@dataclass(frozen=True, eq=False)
class ShardingStrategy:
    """The layouts that a node's operands need, and those that its ATen calls then give."""

    operands: tuple[TensorLayout | None, ...]  # None: any layout, since its values go unread
    layouts: Mapping[int, TensorLayout]  # of the node's tensors that are not replicated, by id

    @property
    def is_sharded(self) -> bool:
        return bool(self.layouts)

    def output_layout(self, op: CallSummary, index: int) -> TensorLayout:
        return self.layouts.get(op.output_ids[index], REPLICATE) if self.layouts else REPLICATE


class StrategyChooser:
    """Tries layouts for a node's operands, and takes the first under which it runs on shards."""

    def __init__(self, sizes: SizeComparer, ranks: int, weights: Container[Node]) -> None:
        self._sizes = sizes
        self._ranks = ranks
        self._weights = weights
        self._propagator = ShardPropagator(sizes, ranks)
        self._known: dict[Hashable, ShardingStrategy] = {}  # repeated blocks share them

    def choose(self, node: Node, given: Sequence[TensorLayout]) -> ShardingStrategy:
        key = op_of(node), *given, *(operand in self._weights for operand in info(node).operands)
        if key not in self._known:
            unread = _UNREAD_OPERAND.get(node.target)
            try:
                operands, layouts = self._sharded(node, given, unread)
            except NotShardable:
                operands, layouts = [REPLICATE] * len(given), {}
            needs = tuple(None if i == unread else layout for i, layout in enumerate(operands))
            self._known[key] = ShardingStrategy(needs, layouts)
        return self._known[key]

    def _sharded(
        self, node: Node, given: Sequence[TensorLayout], unread: int | None
    ) -> tuple[Sequence[TensorLayout], dict[int, TensorLayout]]:
        """The operands' layouts and the inner tensors', such that no result is replicated."""
        op = op_of(node)
        if node.target is F.scaled_dot_product_attention:
            heads = self._by_heads(node, given[0])
            layouts = self._propagator.follow(op, heads, trusted=True)
            return heads, layouts | {op.output_ids[0]: heads[0]}
        if op.steps is None or op.effects:
            raise NotShardable
        results = [*op.output_ids, *(op.operand_ids[index] for index in op.writes)]
        read = [REPLICATE if i == unread else layout for i, layout in enumerate(given)]
        for operands in islice(self._candidates(node, read, unread), _MAX_CANDIDATES):
            with contextlib.suppress(NotShardable):
                layouts = self._propagator.follow(op, operands)
                found = [layouts.get(result, REPLICATE) for result in results]
                # A partial sum is reduced at once, which is arranged only for a single result.
                if REPLICATE not in found and not (PARTIAL_SUM in found and len(found) > 1):
                    return operands, layouts
        raise NotShardable

    def _candidates(
        self, node: Node, given: Sequence[TensorLayout], unread: int | None
    ) -> Iterator[tuple[TensorLayout, ...]]:
        """One sharded operand, the anchor, stays as it is, and the others are made to suit it.

        The anchor is a weight if possible, and in a write it is the tensor written.
        """
        operands, writes = info(node).operands, op_of(node).writes
        weights_first = sorted(range(len(given)), key=lambda i: operands[i] not in self._weights)
        for anchor in writes[:1] or weights_first:
            if isinstance(shard := given[anchor], TensorShard):
                options = (
                    [given[index]]
                    if index in (anchor, unread)
                    else self._options(operand, given[index], operands[anchor], shard)
                    for index, operand in enumerate(operands)
                )
                yield from product(*options)

    def _options(
        self, operand: Node, own: TensorLayout, anchor: Node, shard: TensorShard
    ) -> list[TensorLayout]:
        """The layouts to try for an operand, beside an anchor that is sharded like this."""
        shape, anchor_shape = value(operand).shape, value(anchor).shape
        is_weight = operand in self._weights
        if is_weight and own is REPLICATE and len(shape) == 2:
            return [REPLICATE]  # a shard of a whole matrix would have its gradient gathered
        aligned = shard.axis + len(shape) - len(anchor_shape)
        options: list[TensorLayout] = [
            replace(shard, axis=axis)
            for axis in sorted(range(len(shape)), key=lambda axis: axis != aligned)
            if self._sizes.equal(shape[axis], anchor_shape[shard.axis])
        ]
        options.append(REPLICATE)
        if is_weight:
            options.append(PARTIAL_SUM)  # a bias is added to a partial result on one rank only
        return options

    def _by_heads(self, node: Node, query: TensorLayout) -> list[TensorLayout]:
        """Attention keeps its heads apart. Keys and masks may have one head, or one per group."""
        operands = info(node).operands
        if operands[0] is not attention_arguments(node)["query"]:
            raise NotShardable
        if not isinstance(query, TensorShard) or query.count != self._ranks:
            raise NotShardable
        if query.axis != len(value(node).shape) - 3:
            raise NotShardable
        layouts: list[TensorLayout] = []
        for shape in (value(operand).shape for operand in operands):
            if len(shape) < 3 or shape[-3] == 1:
                layouts.append(REPLICATE)
            elif self._sizes.quotient(shape[-3], query.outer * query.count) is None:
                raise NotShardable
            else:
                layouts.append(replace(query, axis=len(shape) - 3))
        return layouts
