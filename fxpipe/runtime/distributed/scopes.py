"""Which nodes outside the stages need all replicas' rows, and what the replicas exchange."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe.codegen.segments import Segment
from fxpipe.runtime.compiled import Compiled, spec_at
from fxpipe.runtime.distributed.agreement import text_digest
from fxpipe.tracer import Trace
from fxpipe.tracer.graph import ancestors, info, is_noisy, leaves_of, reachable, value, where
from fxpipe.tracer.layouts import MEAN, SHARED, SUM, Layout, Rows
from fxpipe.tracer.program import has_effects
from fxpipe.tracer.recorder import ValueGuard
from fxpipe.tracer.sizes import Point, Size, numel


class Join(NamedTuple):
    """One replica's part of a value that all replicas need whole."""

    shape: tuple[int, ...] | None  # None if only the data can tell
    elements: int  # that it has read, if it is a mean


class Stretch(NamedTuple):
    segment: Segment
    everywhere: bool  # on the rows of all replicas, and not on this one's


def join_name(node: Node) -> str:
    """The same on replicas whose graphs differ elsewhere."""
    reader, meta = info(next(iter(node.users), node)), value(node)
    name = node.name.rstrip("_0123456789")
    return f"joins {name} of {meta.dtype} for {where(reader.module, None)}"


class Scopes:
    """Which nodes outside the stages run on all rows."""

    @classmethod
    def of(cls, compiled: Compiled) -> Scopes:
        if cls not in compiled.notes:
            compiled.notes[cls] = cls(compiled)
        return compiled.notes[cls]

    def __init__(self, compiled: Compiled) -> None:
        program = compiled.program
        self._program, self._runs = program, dict[Segment, list[Stretch]]()
        self.row_indices = set(filter(self._only_picks_rows, program.prologue))
        groups = {info(node).group for node in program.prologue if self._needs_all_rows(node)}
        self.everywhere = {n for n in program.prologue if info(n).group in groups} | {*program.tail}
        layouts = program.batching.layouts
        # What a stage reads is the replica's own affair, so the search stops at the stages.
        read = reachable(program.tail, lambda n: (s for s in n.all_input_nodes if info(s).free))
        self.shared_inputs = [
            n for n in program.trace.placeholders if n in read and layouts.get(n) is SHARED
        ]
        self.branches = bool(whole_batch_guards(program.trace))
        self.joined = {node: index for index, node in enumerate(self._find_joined(compiled))}
        joins = [(join_name(node), value(node).requires_grad) for node in self.joined]
        self.digest = text_digest((joins, program.linear, sorted(compiled.stores)))

    def layout(self, node: Node) -> Layout | None:
        program = self._program
        return program.batching.layouts.get(node) if info(node).free else program.layout(node)

    def is_joined(self, node: Node, everywhere: bool) -> bool:
        """Whether code on all rows, or on this replica's, needs every replica's value of a node."""
        layout = None if node in self.everywhere else self.layout(node)
        return layout in (SUM, MEAN) or (everywhere and isinstance(layout, Rows))

    def _find_joined(self, compiled: Compiled) -> Iterable[Node]:
        """In the order in which a step reads them."""

        def reads(segment: Segment) -> list[tuple[Node, bool]]:
            runs = self.runs(segment)
            return [(node, run.everywhere) for run in runs for node in run.segment.reads]

        fed = [(feed.node, False) for feeds in compiled.feeds.values() for feed in feeds]
        returned = [(node, False) for node in self._program.results if node.op != "get_attr"]
        everything = reads(compiled.prologue) + fed + reads(compiled.tail) + returned
        return dict.fromkeys(node for node, scope in everything if self.is_joined(node, scope))

    def describe(self, node: Node, point: Point, rows: int) -> Join:
        layouts, spec = self._program.batching.layouts, spec_at(value(node), point)
        operands = info(info(node).group or node).operands if layouts.get(node) is MEAN else ()
        divided = (n for n in operands if isinstance(layouts.get(n), Rows))
        count = max((numel(value(n).shape, point) for n in divided), default=rows)
        return Join(spec and spec.shape, count)

    @cached_property
    def mixing(self) -> Node | None:
        """The first node of the stages that needs all rows, outside the modules that keep state."""
        body, middle = self._program.body, set(self._program.batching.middle)
        stateful = {info(n).module for n in body if has_effects(n) or n.target is F.batch_norm}
        return next((n for n in body if n in middle and info(n).module not in stateful), None)

    def _only_picks_rows(self, node: Node) -> bool:
        """As the numbers in `mask[arange(batch), ...]` do. Counted from the replica's first row
        they need no other replica's mask, which may have another length."""
        layouts = self._program.batching.layouts

        def picks(user: Node) -> bool:
            if user.target is not Tensor.__getitem__ or not info(user).free:
                return False
            source, index = user.args
            first, *rest = index if isinstance(index, tuple) and index else [index]
            return first is node and node not in rest and layouts.get(source) == Rows(0)  # type: ignore[arg-type]

        numbered = isinstance(layout := layouts.get(node), Rows) and layout.numbered
        return numbered and node not in self._program.results and all(map(picks, node.users))

    def _needs_all_rows(self, node: Node) -> bool:
        batching = self._program.batching
        if (verdict := batching.verdicts.get(node)) is None:
            return False
        sources = (n for n in node.all_input_nodes if n not in self.row_indices)
        layouts = (*verdict.outputs, *map(batching.layouts.get, sources))
        numbered = any(isinstance(layout, Rows) and layout.numbered for layout in layouts)
        shared_noise = is_noisy(node) and not batching.has_rows(node)
        return verdict.mixes or verdict.counts_rows or numbered or shared_noise

    def runs(self, segment: Segment) -> list[Stretch]:
        """A run ends where the scope changes, or where one of its totals is read."""
        if segment not in self._runs:
            layouts, pieces = self._program.batching.layouts, list[list[Node]]()
            for node in segment.nodes:
                everywhere, last = node in self.everywhere, pieces[-1] if pieces else []
                totals = (n for n in node.all_input_nodes if layouts.get(n) in (SUM, MEAN))
                waits = not everywhere and any(total in last for total in totals)
                if not last or everywhere != (last[0] in self.everywhere) or waits:
                    pieces.append([])
                pieces[-1].append(node)
            parts = [Segment(segment.name, nodes, self._program) for nodes in pieces]
            read = {*segment.outputs, *(node for part in parts for node in part.reads)}
            for part in parts:
                part.outputs = [node for node in part.nodes if node in read]
            self._runs[segment] = [
                Stretch(part, part.nodes[0] in self.everywhere) for part in parts
            ]
        return self._runs[segment]


def whole_batch_guards(trace: Trace) -> list[ValueGuard]:
    """Those that must be checked on all replicas' rows. A shortcut is right for a shard alone."""
    layouts = trace.batching.layouts

    def depends_on_batch(node: Node) -> bool:
        takes_size = bool(leaves_of((node.args, dict(node.kwargs)), Size))
        return takes_size or isinstance(layouts.get(node), Rows)

    branches = (guard for guard in trace.guards if not guard.shortcut)
    return [guard for guard in branches if any(map(depends_on_batch, ancestors([guard.node])))]
