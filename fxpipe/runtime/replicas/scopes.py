"""Which nodes need all replicas' rows, and what the replicas exchange."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator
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
from fxpipe.ir.trace import Trace
from fxpipe.runtime.consistency import text_digest
from fxpipe.runtime.replicas.lengths import arithmetic
from fxpipe.runtime.staged_program import StagedProgram, spec_at
from fxpipe.tracer.recorder import ValueGuard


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
    """The same on replicas whose graphs differ elsewhere."""
    reader, meta = info(next(iter(node.users), node)), value(node)
    name = node.name.rstrip("_0123456789")
    return f"joins {name} of {meta.dtype} for {where(reader.module, None)}"


class RowScopes:
    """The scope of each node of a program."""

    def __init__(self, compiled: StagedProgram) -> None:
        program = compiled.program
        self._program, self._stretches = program, dict[Segment, list[ScopedSegment]]()
        self._stages = [stage.segment for stage in compiled.stages]
        mixes = program.obstacle and not program.per_microbatch
        self.mixing = self._find_mixing() if mixes else {}  # in the stages
        self.row_indices = set(filter(self._only_picks_rows, program.prologue))
        groups = {info(node).group for node in program.prologue if self._needs_all_rows(node)}
        self.on_all_rows = {n for n in program.prologue if info(n).group in groups} | {
            *program.tail
        }
        layouts = program.batching.layouts
        # What the rest of a stage reads is the replica's own affair, so the search stops there.
        readers = [*program.tail, *self.mixing]
        read = reachable(
            readers, lambda n: (s for s in n.all_input_nodes if info(s).parameter_free)
        )
        self.shared_inputs = [
            n for n in program.trace.placeholders if n in read and layouts.get(n) is REPLICATE
        ]
        self.has_branches = bool(whole_batch_guards(program.trace))
        self.joined = {node: index for index, node in enumerate(self._find_joined(compiled))}
        joins = [(join_name(node), value(node).requires_grad) for node in self.joined]
        self.digest = text_digest((joins, program.linear, sorted(compiled.stores)))
        self.arithmetic = text_digest(arithmetic(program))
        self.stage_exchanges = [
            (stage.index, stretch.scope.name, info(stretch.segment.nodes[0]).module)
            for stage in (compiled.stages if self.mixing else ())
            for stretch in self.split(stage.segment)
            if stretch.scope is not RowScope.OWN_ROWS
        ]

    def layout(self, node: Node) -> BatchLayout | None:
        program = self._program
        if info(node).parameter_free or self.mixing:
            return program.batching.layouts.get(node)
        return program.layout(node)

    def is_joined(self, node: Node, everywhere: bool) -> bool:
        """Whether code on all rows, or on this replica's, needs every replica's value of a node."""
        layout = None if node in self.on_all_rows else self.layout(node)
        if isinstance(layout, BatchShard):
            return everywhere
        return (
            layout in (PARTIAL_SUM, PARTIAL_MEAN) and self.mixing.get(node) is not RowScope.ALL_ROWS
        )

    def _find_joined(self, compiled: StagedProgram) -> Iterable[Node]:
        def reads(segment: Segment) -> list[tuple[Node, bool]]:
            pairs = self.split(segment)
            return [
                (node, scope is RowScope.ALL_ROWS) for part, scope in pairs for node in part.reads
            ]

        fed = [(feed.node, False) for feeds in compiled.feeds.values() for feed in feeds]
        returned = [(node, False) for node in self._program.results if node.op != "get_attr"]
        everything = reads(compiled.prologue) + fed + reads(compiled.tail) + returned
        joined = (node for node, scope in everything if self.is_joined(node, scope))
        return dict.fromkeys([*joined, *self.joined_by_stages])

    @cached_property
    def joined_by_stages(self) -> list[Node]:
        read = (key for part in self._stage_segments_on_all_rows() for key in part.inputs)
        nodes = (
            key.node if isinstance(key, MicrobatchInput) else key
            for key in filter(self.is_divided, read)
        )
        return list(dict.fromkeys(nodes))

    def is_divided(self, key: Node | MicrobatchInput) -> bool:
        """Whether a replica has only its part of what a stage reads."""
        return (
            key.layout is not REPLICATE
            if isinstance(key, MicrobatchInput)
            else self.is_joined(key, True)
        )

    def _stage_segments_on_all_rows(self) -> Iterator[Segment]:
        for stage in self._stages if self.mixing else ():
            yield from (part for part, scope in self.split(stage) if scope is RowScope.ALL_ROWS)

    def join_spec(self, node: Node, point: SizePoint, rows: int) -> JoinSpec:
        layouts, spec = self._program.batching.layouts, spec_at(value(node), point)
        operands = (
            info(info(node).group or node).operands if layouts.get(node) is PARTIAL_MEAN else ()
        )
        divided = (n for n in operands if isinstance(layouts.get(n), BatchShard))
        count = max((numel(value(n).shape, point) for n in divided), default=rows)
        return JoinSpec(spec and spec.shape, count)

    def _find_mixing(self) -> dict[Node, RowScope]:
        found = {}
        for _, nodes in groupby(self._program.body, lambda node: info(node).group or node):
            group = list(nodes)
            if any(map(self._needs_other_rows, group)):
                scope = (
                    RowScope.STATISTICS
                    if any(map(self._is_batch_norm, group))
                    else RowScope.ALL_ROWS
                )
                found.update(dict.fromkeys(group, scope))
        return found

    def _needs_other_rows(self, node: Node) -> bool:
        """Each replica can do by itself a write that reads no rows, such as a count of steps."""
        batching = self._program.batching
        verdict = batching.verdicts.get(node)
        if info(node).stores and not (verdict and verdict.mixes):
            return batching.has_rows(node)
        return batching.is_cross_batch(node)

    def _is_batch_norm(self, node: Node) -> bool:
        """One in a checkpoint runs again in the backward pass, where it cannot be replaced."""
        if node.target is not F.batch_norm or info(node).context.checkpoint is not None:
            return False
        rows, *others = self._program.batching.verdicts[node].operands
        training = node.args[5] if len(node.args) > 5 else node.kwargs.get("training")
        in_channels = not isinstance(rows, BatchShard) or rows.axis == 1
        return bool(training) and not in_channels and all(other is REPLICATE for other in others)

    @cached_property
    def unshareable(self) -> Node | None:
        """The first node of a stage that needs all rows, and cannot be given them."""
        symbol, resolve = self._program.batching.symbol, self._program.trace.sizes.resolve
        sent = {node for stage in self._stages for node in stage.outputs}

        def is_awkward(key: Node | MicrobatchInput) -> bool:
            node = key.node if isinstance(key, MicrobatchInput) else key
            layout, shape = self.layout(node), value(node).shape
            if (
                isinstance(key, MicrobatchInput)
                and self.is_divided(key)
                and not _alike(key.layout, layout)
            ):
                return True
            if isinstance(layout, BatchShard):
                return depends_on_data(shape)
            # Messages are sized for a replica's own rows.
            return node in sent and symbol in symbols_in(map(resolve, shape))

        for part in self._stage_segments_on_all_rows():
            redrawn = (
                n
                for n in part.nodes
                if is_random_node(n) and info(n).context.checkpoint is not None
            )
            if any(redrawn) or any(map(is_awkward, (*part.inputs, *part.outputs))):
                return part.nodes[0]
        return None

    def _only_picks_rows(self, node: Node) -> bool:
        """As the numbers in `mask[arange(batch), ...]` do. Counted from the replica's first row
        they need no other replica's mask, which may have another length."""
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
        batching = self._program.batching
        if (verdict := batching.verdicts.get(node)) is None:
            return False
        sources = (n for n in node.all_input_nodes if n not in self.row_indices)
        layouts = (*verdict.outputs, *map(batching.layouts.get, sources))
        numbered = any(isinstance(layout, BatchShard) and layout.numbered for layout in layouts)
        shared_noise = is_random_node(node) and not batching.has_rows(node)
        return verdict.mixes or verdict.counts_rows or numbered or shared_noise

    def split(self, segment: Segment) -> list[ScopedSegment]:
        """A stretch ends where the scope changes, or where one of its totals is read."""
        if segment not in self._stretches:
            layouts, pieces = self._program.batching.layouts, list[list[Node]]()
            for node in segment.nodes:
                scope, last = self._scope(node), pieces[-1] if pieces else []
                totals = (
                    n for n in node.all_input_nodes if layouts.get(n) in (PARTIAL_SUM, PARTIAL_MEAN)
                )
                waits = scope is RowScope.OWN_ROWS and any(total in last for total in totals)
                if not last or scope is not self._scope(last[0]) or waits:
                    pieces.append([])
                pieces[-1].append(node)
            parts = [Segment(segment.name, ns, self._program, segment.divided) for ns in pieces]
            read = {*segment.outputs, *(node for part in parts for node in part.reads)}
            for part in parts:
                part.outputs = [node for node in part.nodes if node in read]
            self._stretches[segment] = [
                ScopedSegment(part, self._scope(part.nodes[0])) for part in parts
            ]
        return self._stretches[segment]

    def _scope(self, node: Node) -> RowScope:
        return (
            RowScope.ALL_ROWS
            if node in self.on_all_rows
            else self.mixing.get(node, RowScope.OWN_ROWS)
        )


def _alike(first: BatchLayout | None, second: BatchLayout | None) -> bool:
    both = isinstance(first, BatchShard) and isinstance(second, BatchShard)
    return both and replace(first, numbered=False) == replace(second, numbered=False)  # type: ignore[type-var]


def whole_batch_guards(trace: Trace) -> list[ValueGuard]:
    """Those that must be checked on all replicas' rows. A shortcut is right for a shard alone."""
    layouts = trace.batching.layouts

    def depends_on_batch(node: Node) -> bool:
        takes_size = bool(leaves_of((node.args, dict(node.kwargs)), SymbolicSize))
        return takes_size or isinstance(layouts.get(node), BatchShard)

    branches = (guard for guard in trace.guards if not guard.shortcut)
    return [guard for guard in branches if any(map(depends_on_batch, ancestors([guard.node])))]
