"""What the batch-axis pass and the token-skipping pass record about a trace's nodes."""

from __future__ import annotations

from collections.abc import Collection, Container
from dataclasses import dataclass, field
from typing import NamedTuple

import sympy
from torch.fx import Node

from fxpipe.ir.axis_rules.table import rule_for
from fxpipe.ir.graph import OpaqueTarget, info, where
from fxpipe.ir.layouts import PARTIAL_MEAN, PARTIAL_SUM, BatchLayout, BatchShard
from fxpipe.ir.sizes import TraceSizes


@dataclass(frozen=True)
class BatchVerdict:
    """How one node runs on a micro-batch."""

    operands: tuple[BatchLayout, ...]  # what it needs; a value of the prologue is divided to suit
    outputs: tuple[BatchLayout, ...]
    mixes: bool = False  # a row of its results depends on other rows
    counts_rows: bool = False  # it uses the batch size as a number, which stays the whole batch's
    reads_row_numbers: bool = False  # as values, and not just to index the batch or to pass them on
    mixed_outputs: frozenset[int] = frozenset()  # where only some of an opaque call's results mix
    size_bound: bool = False  # it rests on a numeric test, which says nothing about a larger batch


@dataclass(eq=False)
class Batching:
    """How a trace divides into micro-batches: each value's layout, and each call's verdict."""

    sizes: TraceSizes
    symbol: sympy.Symbol | None = None  # the batch size; None if the graph cannot be divided
    layouts: dict[Node, BatchLayout] = field(default_factory=dict)
    verdicts: dict[Node, BatchVerdict] = field(default_factory=dict)
    weights: set[Node] = field(default_factory=set)  # parameters, and values made of them alone
    pinned: str | None = None  # why there is no symbol, if the model is to blame
    # The cross-batch nodes that come before a layer, and so cannot be left to the tail.
    cross_batch_nodes: list[Node] = field(default_factory=list)
    rival: tuple[str, int] | None = None  # another (input, axis) that may just as well be the batch

    def is_cross_batch(self, node: Node) -> bool:
        """Whether a node needs the whole batch.

        It does if it mixes rows, reads a partial value, or writes to a weight.
        """
        verdict = self.verdicts.get(node)
        sources = (source for source in node.all_input_nodes if not info(source).parameter_free)
        reads_partial = any(self.layouts.get(n) in (PARTIAL_SUM, PARTIAL_MEAN) for n in sources)
        return bool(reads_partial or info(node).stores or (verdict and verdict.mixes))

    def has_rows(self, node: Node) -> bool:
        """Whether a call reads or returns a value with a batch axis."""
        verdict = self.verdicts.get(node, BatchVerdict((), ()))
        return any(isinstance(layout, BatchShard) for layout in verdict.operands + verdict.outputs)

    def obstacle(self, live: Container[Node]) -> str | None:
        """Why micro-batches would change what the `live` nodes compute, if they would."""
        if not (nodes := [node for node in self.cross_batch_nodes if node in live]):
            return self.pinned
        node = next((n for n in nodes if not info(n).stores), nodes[0])
        about = info(node)
        if isinstance(node.target, OpaqueTarget) and about.op and about.op.effects:
            return f"{where(about.module, about.line)} has side effects"
        cause = "updates its own state" if about.stores else _why_rows_mix(node)
        return f"{where(about.module, about.line)} {cause}"


def _why_rows_mix(node: Node) -> str:
    summary = info(node).op
    for call in (summary and summary.steps) or ():
        if call.outputs and call.op.namespace == "aten" and rule_for(call.op) is None:
            return f"may mix the rows of the batch, as {call.op.name()} has no axis rule"
    return "mixes the rows of the batch"


class PackedNode(NamedTuple):
    """How one node runs on the live tokens only. Tokens lie along the first axes of its tensors."""

    mask: Node  # true for the live tokens
    layout: BatchLayout  # of the mask
    axes: int  # the number of token axes in the node's results
    operands: dict[Node, int]  # the same for each operand that holds tokens
    reshapes: bool  # whether the node does nothing but reshape


@dataclass
class TokenPacking:
    """Which nodes skip the tokens that no result depends on. By default, none does."""

    results: Collection[Node] = ()  # it holds only for a program with exactly these results
    packed: dict[Node, PackedNode] = field(default_factory=dict)
    masks: list[Node] = field(default_factory=list)  # calls that are no part of the trace's graph
    shares: dict[Node, float] = field(default_factory=dict)  # each mask's live share, as traced
    strict: set[Node] = field(default_factory=set)  # masks that must pack, however little it saves
