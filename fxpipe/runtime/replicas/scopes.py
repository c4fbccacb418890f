"""Which nodes need all replicas' rows, and what the replicas exchange."""

from __future__ import annotations

import enum
from collections.abc import Container, Iterable
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe.codegen.segments import Segment
from fxpipe.ir.graph import ancestors, info, is_random_node, leaves_of, reachable, value, where
from fxpipe.ir.layouts import (
    PARTIAL_MEAN,
    PARTIAL_SUM,
    REPLICATE,
    BatchLayout,
    BatchShard,
    MicrobatchInput,
)
from fxpipe.ir.sizes import SizePoint, SymbolicSize, depends_on_data, numel, symbols_in
from fxpipe.ir.trace import Trace, ValueGuard
from fxpipe.runtime.consistency import text_digest
from fxpipe.runtime.replicas.lengths import arithmetic
from fxpipe.runtime.staged_program import StagedProgram, spec_at

_PARTIAL = PARTIAL_SUM, PARTIAL_MEAN


class JoinSpec(NamedTuple):
    """One replica's part of a value that all replicas need whole."""

    shape: tuple[int, ...] | None  # None if only the data can tell
    elements: int  # that it has read, if it is a mean


class RowScope(enum.Enum):
    """What a node runs on."""

    OWN_ROWS = "this replica's rows"
    ALL_ROWS = "the rows of all replicas"
    STATISTICS = "this replica's rows, normalised by the statistics of all"


class ScopedSegment(NamedTuple):
    """Neighbouring nodes of one scope."""

    segment: Segment
    scope: RowScope


def join_name(node: Node) -> str:
    """Names the join of a node's value, alike on replicas whose graphs differ elsewhere."""
    reader = info(next(iter(node.users), node))
    name = node.name.rstrip("_0123456789")
    return f"joins {name} of {value(node).dtype} for {where(reader.module, None)}"


class RowScopes:
    """The scope of each node of a program, and what the replicas must exchange for it."""

    def __init__(self, staged: StagedProgram) -> None:
        program = staged.program
        self._program = program
        self._stages = [stage.segment for stage in staged.stages]
        self._parts: dict[Segment, list[ScopedSegment]] = {}

        # The nodes of the stages that need other replicas' rows.
        self.mixing: dict[Node, RowScope] = {}
        if program.obstacle and not program.per_microbatch:
            self.mixing = self._find_mixing()
        # Row numbers that are counted from this replica's first row.
        self.row_indices = set(filter(self._only_picks_rows, program.prologue))
        # The nodes outside the stages that every replica runs on the whole batch.
        groups = {info(node).group for node in program.prologue if self._needs_all_rows(node)}
        self.on_all_rows = {node for node in program.prologue if info(node).group in groups}
        self.on_all_rows.update(program.tail)
        self.shared_inputs = self._find_shared_inputs()
        self.has_branches = bool(whole_batch_guards(program.trace))
        # The values that the replicas all-gather, each with its index in that order.
        self.joined = {node: index for index, node in enumerate(self._find_joined(staged))}

        # The replicas compare these, to see whether they will make the same exchanges.
        joins = [(join_name(node), value(node).requires_grad) for node in self.joined]
        self.digest = text_digest((joins, program.linear, sorted(staged.stores)))
        self.arithmetic = text_digest(arithmetic(program))
        self.stage_exchanges = [
            (index, part.scope.name, info(part.segment.nodes[0]).module)
            for index, part in self._stage_parts()
            if part.scope is not RowScope.OWN_ROWS
        ]

    def _find_shared_inputs(self) -> list[Node]:
        """The inputs without rows that code on the whole batch reads. They must be equal on all."""

        def sources(node: Node) -> Iterable[Node]:
            # What the rest of a stage reads may differ between replicas, so the search stops there.
            return (source for source in node.all_input_nodes if info(source).parameter_free)

        program = self._program
        read = reachable([*program.tail, *self.mixing], sources)
        layouts = program.batching.layouts
        return [n for n in program.trace.placeholders if n in read and layouts.get(n) is REPLICATE]

    def layout(self, node: Node) -> BatchLayout | None:
        """How a node's value is divided between the replicas."""
        program = self._program
        if info(node).parameter_free or self.mixing:
            return program.batching.layouts.get(node)
        return program.layout(node)

    def is_joined(self, node: Node, all_rows: bool) -> bool:
        """Whether code on all rows, or on this replica's, needs every replica's value of a node."""
        layout = None if node in self.on_all_rows else self.layout(node)
        if isinstance(layout, BatchShard):
            return all_rows
        return layout in _PARTIAL and self.mixing.get(node) is not RowScope.ALL_ROWS

    def _find_joined(self, staged: StagedProgram) -> Iterable[Node]:
        """The nodes whose values a step joins, in a fixed order."""

        def reads(segment: Segment) -> list[tuple[Node, bool]]:
            parts = self.split(segment)
            return [(n, scope is RowScope.ALL_ROWS) for part, scope in parts for n in part.reads]

        fed = [(feed.node, False) for feeds in staged.feeds.values() for feed in feeds]
        returned = [(node, False) for node in self._program.results if node.op != "get_attr"]
        all_reads = reads(staged.prologue) + fed + reads(staged.tail) + returned
        joined = (node for node, all_rows in all_reads if self.is_joined(node, all_rows))
        return dict.fromkeys([*joined, *self.joined_by_stages])

    @cached_property
    def joined_by_stages(self) -> list[Node]:
        """The nodes whose values are joined inside a stage."""
        read = (key for segment in self._stage_segments_on_all_rows() for key in segment.inputs)
        return list(dict.fromkeys(_node_of(key) for key in read if self.is_divided(key)))

    def is_divided(self, key: Node | MicrobatchInput) -> bool:
        """Whether a replica has only its part of what a stage reads."""
        if isinstance(key, MicrobatchInput):
            return key.layout is not REPLICATE
        return self.is_joined(key, all_rows=True)

    def _stage_parts(self) -> list[tuple[int, ScopedSegment]]:
        """Each stage's parts, with the stage's index. There are none unless rows mix in a stage."""
        if not self.mixing:
            return []
        return [(i, part) for i, stage in enumerate(self._stages) for part in self.split(stage)]

    def _stage_segments_on_all_rows(self) -> list[Segment]:
        return [part.segment for _, part in self._stage_parts() if part.scope is RowScope.ALL_ROWS]

    def join_spec(self, node: Node, point: SizePoint, rows: int) -> JoinSpec:
        """Describes the part of a node's value in a replica that has these sizes and rows."""
        layouts = self._program.batching.layouts
        elements = rows
        if layouts.get(node) is PARTIAL_MEAN:
            operands = info(info(node).group or node).operands
            divided = (n for n in operands if isinstance(layouts.get(n), BatchShard))
            elements = max((numel(value(n).shape, point) for n in divided), default=rows)
        spec = spec_at(value(node), point)
        return JoinSpec(spec.shape if spec else None, elements)

    def _find_mixing(self) -> dict[Node, RowScope]:
        """The scope of each node of the body that cannot run on one replica's rows alone."""
        found = {}
        for _, nodes in groupby(self._program.body, lambda node: info(node).group or node):
            group = list(nodes)
            if any(map(self._needs_other_rows, group)):
                is_batch_norm = any(map(self._is_batch_norm, group))
                scope = RowScope.STATISTICS if is_batch_norm else RowScope.ALL_ROWS
                found.update(dict.fromkeys(group, scope))
        return found

    def _needs_other_rows(self, node: Node) -> bool:
        """Whether a node of the body needs the rows of other replicas."""
        batching = self._program.batching
        verdict = batching.verdicts.get(node)
        if info(node).stores and not (verdict and verdict.mixes):
            # Each replica can do by itself a write that reads no rows, such as a count of steps.
            return batching.has_rows(node)
        return batching.is_cross_batch(node)

    def _is_batch_norm(self, node: Node) -> bool:
        """Whether `SyncBatchNorm` can replace a node.

        It cannot inside a checkpoint, which runs again in the backward pass.
        """
        if node.target is not F.batch_norm or info(node).context.checkpoint is not None:
            return False
        rows, *others = self._program.batching.verdicts[node].operands
        training = node.args[5] if len(node.args) > 5 else node.kwargs.get("training")
        in_channels = not isinstance(rows, BatchShard) or rows.axis == 1
        return bool(training) and not in_channels and all(other is REPLICATE for other in others)

    @cached_property
    def unshareable(self) -> Node | None:
        """The first node of a stage that needs all rows, and cannot be given them."""
        sent = {node for stage in self._stages for node in stage.outputs}
        for segment in self._stage_segments_on_all_rows():
            # A checkpoint would draw its random numbers again, from this replica's own seed.
            redraws = any(
                is_random_node(node) and info(node).context.checkpoint is not None
                for node in segment.nodes
            )
            keys = *segment.inputs, *segment.outputs
            if redraws or not all(self._can_exchange(key, sent) for key in keys):
                return segment.nodes[0]
        return None

    def _can_exchange(self, key: Node | MicrobatchInput, sent: Container[Node]) -> bool:
        """Whether code on all rows can read or return a value. `sent` are the stages' outputs."""
        node = _node_of(key)
        layout = self.layout(node)
        shape = value(node).shape
        if (
            isinstance(key, MicrobatchInput)
            and self.is_divided(key)
            and not _same_rows(key.layout, layout)
        ):
            return False
        if isinstance(layout, BatchShard):
            return not depends_on_data(shape)
        # Messages are sized for a replica's own rows.
        sizes = map(self._program.trace.sizes.resolve, shape)
        return node not in sent or self._program.batching.symbol not in symbols_in(sizes)

    def _only_picks_rows(self, node: Node) -> bool:
        """Whether a node holds row numbers that serve only as in `mask[arange(batch), ...]`.

        Counted from the replica's first row, they need no other replica's mask, which may have
        another length.
        """
        layouts = self._program.batching.layouts

        def picks(user: Node) -> bool:
            if user.target is not Tensor.__getitem__ or not info(user).parameter_free:
                return False
            source, index = user.args
            first, *rest = index if isinstance(index, tuple) and index else [index]
            return first is node and node not in rest and layouts.get(source) == BatchShard(0)  # type: ignore[arg-type]

        numbered = isinstance(layout := layouts.get(node), BatchShard) and layout.numbered
        return numbered and node not in self._program.results and all(map(picks, node.users))

    def _needs_all_rows(self, node: Node) -> bool:
        """Whether a node of the prologue must run on the whole batch."""
        batching = self._program.batching
        if (verdict := batching.verdicts.get(node)) is None:
            return False
        sources = (n for n in node.all_input_nodes if n not in self.row_indices)
        layouts = (*verdict.outputs, *map(batching.layouts.get, sources))
        numbered = any(isinstance(layout, BatchShard) and layout.numbered for layout in layouts)
        draws_for_all_rows = is_random_node(node) and not batching.has_rows(node)
        return verdict.mixes or verdict.counts_rows or numbered or draws_for_all_rows

    def split(self, segment: Segment) -> list[ScopedSegment]:
        """Divides a segment into parts that each have one scope."""
        if segment not in self._parts:
            parts = [
                Segment(segment.name, nodes, self._program, segment.divided)
                for nodes in self._group_by_scope(segment.nodes)
            ]
            read = {*segment.outputs, *(node for part in parts for node in part.reads)}
            for part in parts:
                part.outputs = [node for node in part.nodes if node in read]
            self._parts[segment] = [ScopedSegment(p, self._scope(p.nodes[0])) for p in parts]
        return self._parts[segment]

    def _group_by_scope(self, nodes: Iterable[Node]) -> list[list[Node]]:
        """A run of nodes ends where the scope changes, or where one of its totals is read."""
        layouts = self._program.batching.layouts
        runs: list[list[Node]] = []
        for node in nodes:
            scope = self._scope(node)
            run = runs[-1] if runs else []
            totals = (n for n in node.all_input_nodes if layouts.get(n) in _PARTIAL)
            needs_join = scope is RowScope.OWN_ROWS and any(total in run for total in totals)
            if not run or scope is not self._scope(run[0]) or needs_join:
                runs.append([])
            runs[-1].append(node)
        return runs

    def _scope(self, node: Node) -> RowScope:
        if node in self.on_all_rows:
            return RowScope.ALL_ROWS
        return self.mixing.get(node, RowScope.OWN_ROWS)


def _node_of(key: Node | MicrobatchInput) -> Node:
    return key.node if isinstance(key, MicrobatchInput) else key


def _same_rows(first: BatchLayout | None, second: BatchLayout | None) -> bool:
    """Whether two layouts divide a tensor alike, be its values row numbers or not."""
    if not (isinstance(first, BatchShard) and isinstance(second, BatchShard)):
        return False
    return replace(first, numbered=False) == replace(second, numbered=False)


def whole_batch_guards(trace: Trace) -> list[ValueGuard]:
    """The guards to check on all replicas' rows. That of a shortcut holds for a shard alone."""
    layouts = trace.batching.layouts

    def depends_on_batch(node: Node) -> bool:
        takes_size = bool(leaves_of((node.args, dict(node.kwargs)), SymbolicSize))
        return takes_size or isinstance(layouts.get(node), BatchShard)

    branches = (guard for guard in trace.guards if not guard.shortcut)
    return [guard for guard in branches if any(map(depends_on_batch, ancestors([guard.node])))]
