"""Data parallelism: each replica takes a shard of one batch, and the answer is that batch's.

Replicas are to the whole batch what micro-batches are to a shard. Whatever needs all rows (a token
count, the loss's division, a contrastive term) gets them from every replica, so all compute the
same loss. The mean of their gradients is then exactly that loss's gradient.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe import kernels
from fxpipe.codegen.segments import Segment
from fxpipe.comm.backend import Manifest, contiguous
from fxpipe.kernels.packing import ALIGNMENT
from fxpipe.runtime.batches import Microbatches
from fxpipe.runtime.compiled import Compiled, spec_at
from fxpipe.runtime.distributed.agreement import text_digest
from fxpipe.runtime.distributed.averaging import Averaging, Buckets, find_buckets
from fxpipe.runtime.mesh import DATA
from fxpipe.runtime.planning import Prepared
from fxpipe.runtime.supply import Supply
from fxpipe.tracer import Feed, Trace
from fxpipe.tracer.graph import ancestors, info, is_noisy, leaves_of, reachable, value, where
from fxpipe.tracer.layouts import MEAN, SHARED, SUM, Layout, Rows
from fxpipe.tracer.program import has_effects
from fxpipe.tracer.recorder import ValueGuard
from fxpipe.tracer.sizes import Point, Size, evaluate, numel
from fxpipe.transfers import move

if TYPE_CHECKING:
    from fxpipe.runtime.distributed.processes import Processes


class Join(NamedTuple):
    """One replica's part of a value that all replicas need whole."""

    shape: tuple[int, ...] | None  # None if only the data can tell
    elements: int  # that it has read, if it is a mean


class ShardSummary(NamedTuple):
    """What a replica tells the others before a step."""

    rows: int
    totals: frozenset[int]  # rows in all replicas, at which its trace holds with no further check
    exchanges: int  # a digest of what it will join and align, in order
    joins: tuple[Join, ...]
    shared: dict[str, int]  # a digest of each input that must be the same in all
    deferring: bool
    buckets: int  # a digest


class Replicas:
    def __init__(self, crew: Processes) -> None:
        self.crew, self.team, self.index = crew, crew.mesh.team(DATA), crew.mesh.index(DATA)
        self.deferring = False  # inside `no_sync`
        self.behind = False  # `.grad` holds something that has not been averaged
        # These are of the latest call.
        self.summaries: Sequence[ShardSummary] = ()
        self.buckets: Buckets = {}
        self.in_step = False  # all will make the same exchanges, whose shapes they know

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        outer, self.deferring = self.deferring, True
        try:
            yield
        finally:
            self.deferring = outer

    def summarise(self, prepared: Prepared, digests: Mapping[str, int]) -> ShardSummary:
        """`digests` has one for each input, by name."""
        compiled, point = prepared.compiled, prepared.point
        program, scopes = compiled.program, _Scopes.of(compiled)
        if (symbol := program.batching.symbol) is None:
            raise ValueError(
                "Replicas cannot share this batch exactly, because "
                f"{program.obstacle or 'it has no batch axis'}. Give each replica at least one "
                "row, name the axis with batch_axes, or leave data_parallel out."
            )
        rows, sizes = point[symbol.name], program.trace.sizes

        def holds(total: int) -> bool:
            whole = sizes.vary(point, {symbol.name: total})
            return not scopes.branches and all(evaluate(guard, whole) for guard in sizes.guards)

        likely = {rows * len(self.team), sum(summary.rows for summary in self.summaries)} - {0}
        averages = prepared.alone and prepared.plan.backward and not self.deferring
        self.buckets = find_buckets(self, compiled) if averages else {}
        return ShardSummary(
            rows,
            frozenset(filter(holds, likely)),
            scopes.digest,
            tuple(scopes.describe(node, point, rows) for node in scopes.joined),
            {str(node.target): digests[str(node.target)] for node in scopes.shared_inputs},
            self.deferring,
            text_digest(self.buckets),
        )

    def adopt(self, summaries: Sequence[Any]) -> None:
        """Takes every replica's summary, and refuses a step that they cannot share."""
        ours = summaries[self.index]
        for theirs in summaries:
            if theirs.deferring != ours.deferring:
                raise ValueError("Only some replicas are inside no_sync(). Use it alike on all.")
            for name, digest in ours.shared.items():
                if theirs.shared.get(name, digest) != digest:
                    raise ValueError(
                        f"{name} differs between the replicas, but it has no batch axis, and the "
                        "loss reads it. Pass all of them the whole batch's value, or if it has "
                        "rows, name their axis in batch_axes."
                    )
        self.summaries = summaries
        self.in_step = all(theirs.exchanges == ours.exchanges for theirs in summaries)
        if any(theirs.buckets != ours.buckets for theirs in summaries):
            self.buckets = {}

    def averaging(self, supply: Supply, alone: bool) -> Averaging:
        return Averaging(self, supply, alone)

    def gather(self, what: str, item: Any) -> list[Any]:
        return self.crew.world.gather(what, item, self.team)

    def gather_tensors(
        self, what: str, tensors: Sequence[Any], shapes: Sequence[Sequence[Any]] | None = None
    ) -> list[list[Any]]:
        """Each replica's tensors, or None in place of one, in a single collective.

        Without each replica's `shapes`, a round of control messages comes first.
        """
        if shapes is None:
            ours = [None if t is None else contiguous(t.shape, t.dtype) for t in tensors]
            specs = self.gather(what, ours)
        else:
            dtypes = [tensor.dtype for tensor in tensors]
            specs = [list(map(contiguous, theirs, dtypes)) for theirs in shapes]
        layouts = [Manifest.of(what, tuple(filter(None, theirs))).layout for theirs in specs]
        group, size = self.crew.group(DATA), max(ALIGNMENT, *(each.nbytes for each in layouts))
        part = torch.empty(size, dtype=torch.uint8, device=self.crew.device)
        given = (tensor for tensor in tensors if tensor is not None)
        for place, tensor in zip(kernels.unpack(part, layouts[self.index]), given, strict=True):
            place.copy_(move(tensor.detach(), place.device))
        whole = part.new_empty(len(self.team), size)
        group.all_gather("gather from replicas", whole, part)
        gathered = []
        for rank, theirs, layout in zip(self.team, specs, layouts, strict=True):
            found = iter(kernels.unpack(whole[group.ranks.index(rank)], layout))
            gathered.append([None if spec is None else next(found) for spec in theirs])
        return gathered


class Stretch(NamedTuple):
    segment: Segment
    everywhere: bool  # on the rows of all replicas, and not on this one's


class BatchShard:
    """One replica's share of one batch."""

    def __init__(self, replicas: Replicas, compiled: Compiled, point: Point) -> None:
        self._replicas, self._compiled, self._own_point = replicas, compiled, point
        program, self.index = compiled.program, replicas.index
        self._summaries, self._in_step = replicas.summaries, replicas.in_step
        rows, symbol = [summary.rows for summary in self._summaries], program.batching.symbol
        assert symbol is not None
        self.point = program.trace.sizes.vary(point, {symbol.name: sum(rows)})
        self.batches = Microbatches(program, self.point, rows)
        self._scopes = _Scopes.of(compiled)
        self._joined: dict[Node, tuple[Tensor, Tensor]] = {}

    def check_rows_apart(self) -> None:
        """Batch norm is let through, since each replica's statistics are what DDP gives too."""
        program = self._compiled.program
        if program.obstacle and (node := self._scopes.mixing):
            raise ValueError(
                f"{where(info(node).module, info(node).line)} mixes the rows of the batch inside a "
                "stage, so replicas would change the result. Leave data_parallel out, or pass "
                "microbatches=N to let each micro-batch stand for the batch there."
            )

    def runs(self, segment: Segment) -> list[Stretch]:
        return self._scopes.runs(segment)

    def view(self, node: Node, tensor: Tensor, everywhere: bool) -> Tensor:
        """A value as code on all rows, or on this replica's, needs it. A total covers all rows."""
        layout = self._scopes.layout(node)
        if node in self._scopes.everywhere:
            if everywhere or not isinstance(layout, Rows):
                return tensor
            feed = Feed(node, replace(layout, numbered=node in self._scopes.row_indices))
            return self.batches.split({feed: tensor})[feed][self.index]
        if self._scopes.is_joined(node, everywhere):
            if node not in self._joined or self._joined[node][0] is not tensor:
                self._joined[node] = tensor, self._join(node, tensor)
            return self._joined[node][1]
        return tensor

    @property
    def first_row(self) -> int:
        return sum(self.batches.rows[: self.index])

    def _join(self, node: Node, tensor: Tensor) -> Tensor:
        reader = info(next(iter(node.users), node))
        place = where(reader.module, reader.line)
        batching = self._compiled.program.batching
        if batching.layouts.get(node, SHARED) is SHARED and node not in batching.weights:
            raise ValueError(
                f"{where(info(node).module, info(node).line)} makes a total in a way that cannot "
                "be followed, so the replicas' totals cannot be weighed against each other. "
                "Compute the loss outside that module, or leave data_parallel out."
            )
        joins = self._joins(node, tensor)
        parts = _Gather.apply(self._replicas, [join.shape for join in joins], tensor)
        try:
            if batching.layouts.get(node) is MEAN:  # by elements, since lengths may differ too
                counts = [join.elements for join in joins]
                shares = [part * (n / sum(counts)) for part, n in zip(parts, counts, strict=True)]
                return torch.stack(shares).sum(0)
            return self.batches.join({node: parts})[node].to(tensor.device)
        except (RuntimeError, ValueError):
            raise ValueError(
                f"{place} needs the rows of all replicas, but their "
                f"shapes are {[list(part.shape) for part in parts]}. Pad all shards alike."
            ) from None

    def _joins(self, node: Node, tensor: Tensor) -> list[Join]:
        """Each replica's part. They are asked, unless their summaries have said it."""
        scopes = self._scopes
        if self._in_step:
            joins = [summary.joins[scopes.joined[node]] for summary in self._summaries]
            if all(join.shape is not None for join in joins):
                return joins
        ours = scopes.describe(node, self._own_point, self.batches.rows[self.index])
        # A replica on another branch would join something else, so the place goes with it.
        return self._replicas.gather(_join_name(node), ours._replace(shape=tuple(tensor.shape)))


def _join_name(node: Node) -> str:
    """The same on replicas whose graphs differ elsewhere."""
    reader, meta = info(next(iter(node.users), node)), value(node)
    name = node.name.rstrip("_0123456789")
    return f"joins {name} of {meta.dtype} for {where(reader.module, None)}"


class _Scopes:
    """Which nodes outside the stages run on all rows."""

    @classmethod
    def of(cls, compiled: Compiled) -> _Scopes:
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
        joins = [(_join_name(node), value(node).requires_grad) for node in self.joined]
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


class _Gather(torch.autograd.Function):
    """Every replica's value. Its gradient is the sum of what all replicas find for it."""

    @staticmethod
    def forward(ctx: Any, replicas: Replicas, shapes: Any, tensor: Tensor) -> tuple[Tensor, ...]:
        ctx.replicas, ctx.device = replicas, tensor.device
        each = [[shape] for shape in shapes]
        return tuple(found for (found,) in replicas.gather_tensors("joins", [tensor], each))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        crew, index = ctx.replicas.crew, ctx.replicas.index
        total = torch.cat([grad.flatten() for grad in grads])
        with crew.guarded():
            crew.group(DATA).all_reduce("sum over replicas", total)()
        own = total.split([grad.numel() for grad in grads])[index]
        return None, None, own.view(grads[index].shape).to(ctx.device)
