"""Data parallelism: each replica takes a shard of one batch, and the answer is that batch's.

Replicas are to the whole batch what micro-batches are to a shard. Whatever needs all rows (a token
count, the loss's division, a contrastive term) gets them from every replica, so all compute the
same loss. The mean of their gradients is then exactly that loss's gradient.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe import kernels
from fxpipe._torch.devices import move
from fxpipe.codegen.segments import Segment
from fxpipe.comm.backend import MessageSpec, contiguous_spec
from fxpipe.comm.mesh import DATA
from fxpipe.ir.graph import info, where
from fxpipe.ir.layouts import PARTIAL_MEAN, REPLICATE, MicrobatchInput, is_numbered
from fxpipe.ir.layouts import BatchShard as Rows
from fxpipe.ir.sizes import SizePoint, evaluate
from fxpipe.kernels.packing import ALIGNMENT
from fxpipe.partition.schedule.actions import recomputing_stages
from fxpipe.runtime.consistency import text_digest
from fxpipe.runtime.microbatches import Microbatches
from fxpipe.runtime.params.fetcher import ParameterFetcher
from fxpipe.runtime.program_cache import PreparedCall
from fxpipe.runtime.replicas.averaging import Buckets, GradientAverager, find_buckets
from fxpipe.runtime.replicas.cross_replica_stage import CrossReplicaStage
from fxpipe.runtime.replicas.lengths import Lengths, check_length_branches, lengths_of, rows_differ
from fxpipe.runtime.replicas.scopes import JoinSpec, RowScope, RowScopes, join_name
from fxpipe.runtime.staged_program import StagedProgram

if TYPE_CHECKING:
    from fxpipe.runtime.runners.processes import ProcessRunner


class ShardSummary(NamedTuple):
    """What a replica tells the others before a step."""

    rows: int
    totals: frozenset[int]  # rows in all replicas, at which its trace holds with no further check
    exchanges: int  # a digest of what it will join and align, in order
    stage_exchanges: int  # the same for those that its stages make
    joins: tuple[JoinSpec, ...]
    shared: dict[str, int]  # a digest of each input that must be the same in all
    lengths: Lengths
    arithmetic: int  # a digest of the calls that its program makes
    in_no_sync: bool
    buckets: int  # a digest


class Replicas:
    def __init__(self, runner: ProcessRunner) -> None:
        self.runner, self.team, self.index = runner, runner.mesh.team(DATA), runner.mesh.index(DATA)
        self.in_no_sync = False  # inside `no_sync`
        self.behind = False  # `.grad` holds something that has not been averaged
        # These are of the latest call.
        self.summaries: Sequence[ShardSummary] = ()
        self.scopes: RowScopes
        self.buckets: Buckets = {}
        self.in_step = False  # all will make the same exchanges, whose shapes they know

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        outer, self.in_no_sync = self.in_no_sync, True
        try:
            yield
        finally:
            self.in_no_sync = outer

    def summarise(self, prepared: PreparedCall, digests: Mapping[str, int]) -> ShardSummary:
        """`digests` has one for each input, by name."""
        compiled, point = prepared.compiled, prepared.point
        program, plan = compiled.program, prepared.plan
        self.scopes = scopes = RowScopes.of(compiled)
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
        averages = prepared.alone and plan.backward and not self.in_no_sync
        self.buckets = find_buckets(self, compiled) if averages else {}
        return ShardSummary(
            rows,
            frozenset(filter(holds, likely)),
            scopes.digest,
            text_digest(
                scopes.mixing and (scopes.stage_exchanges, sorted(recomputing_stages(plan.actions)))
            ),
            tuple(scopes.describe(node, point, rows) for node in scopes.joined),
            {str(node.target): digests[str(node.target)] for node in scopes.shared_inputs},
            lengths_of(program.trace, point),
            scopes.arithmetic,
            self.in_no_sync,
            text_digest(self.buckets),
        )

    def adopt(self, summaries: Sequence[Any]) -> None:
        """Takes every replica's summary, and refuses a step that they cannot share."""
        ours = summaries[self.index]
        for theirs in summaries:
            if theirs.in_no_sync != ours.in_no_sync:
                raise ValueError("Only some replicas are inside no_sync(). Use it alike on all.")
            for name, digest in ours.shared.items():
                if theirs.shared.get(name, digest) != digest:
                    raise ValueError(
                        f"{name} differs between the replicas, but it has no batch axis, and code "
                        "that covers the whole batch reads it. Pass all of them the whole batch's "
                        "value, or if it has rows, name their axis in batch_axes."
                    )
        self.summaries = summaries
        self.in_step = all(theirs.exchanges == ours.exchanges for theirs in summaries)
        if any(theirs.buckets != ours.buckets for theirs in summaries):
            self.buckets = {}

    def averaging(self, supply: ParameterFetcher, alone: bool) -> GradientAverager:
        return GradientAverager(self, supply, alone)

    def gather(self, what: str, item: Any) -> list[Any]:
        return self.runner.world.gather(what, item, self.team)

    def gather_tensors(
        self, what: str, tensors: Sequence[Any], shapes: Sequence[Sequence[Any]] | None = None
    ) -> list[list[Any]]:
        """Each replica's tensors, or None in place of one, in a single collective.

        Without each replica's `shapes`, a round of control messages comes first.
        """
        if shapes is None:
            ours = [None if t is None else contiguous_spec(t.shape, t.dtype) for t in tensors]
            specs = self.gather(what, ours)
        else:
            dtypes = [tensor.dtype for tensor in tensors]
            specs = [list(map(contiguous_spec, theirs, dtypes)) for theirs in shapes]
        layouts = [MessageSpec.of(what, tuple(filter(None, theirs))).layout for theirs in specs]
        group, size = self.runner.group(DATA), max(ALIGNMENT, *(each.nbytes for each in layouts))
        part = torch.empty(size, dtype=torch.uint8, device=self.runner.device)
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


class BatchShard:
    """One replica's share of one batch."""

    def __init__(self, replicas: Replicas, compiled: StagedProgram, point: SizePoint) -> None:
        self._replicas, self.compiled, self._own_point = replicas, compiled, point
        program, self.index = compiled.program, replicas.index
        self._summaries, self._in_step = replicas.summaries, replicas.in_step
        rows, symbol = [summary.rows for summary in self._summaries], program.batching.symbol
        assert symbol is not None
        self.point = program.trace.sizes.vary(point, {symbol.name: sum(rows)})
        self.batches = Microbatches(program, self.point, rows)
        self.scopes, self.sizes = replicas.scopes, compiled.sizes(self.point, sum(rows))
        check_length_branches(replicas, program, point)
        self._check_exchanges()
        self._joined: dict[Node, tuple[Tensor, Tensor]] = {}

    def _check_exchanges(self) -> None:
        """Refuses a step whose stages need rows that the replicas cannot give each other."""
        scopes = self.scopes
        if node := scopes.unshareable:
            cause = "the replicas cannot exchange what it reads or returns"
        elif len({summary.stage_exchanges for summary in self._summaries}) > 1 or (
            scopes.mixing and not self._in_step
        ):
            node, cause = next(iter(scopes.mixing), None), "the replicas' graphs or plans differ"
        elif ragged := next(filter(self._is_ragged, scopes.joined_by_stages), None):
            node = next((user for user in ragged.users if user in scopes.mixing), ragged)
            cause = "their shards differ in length"
        else:
            return
        place = where(info(node).module, info(node).line) if node else "Another replica's stage"
        raise ValueError(
            f"{place} needs the rows of all replicas, but {cause}. Give all shards one shape, "
            "leave data_parallel out, or pass microbatches=N to let each micro-batch stand for the "
            "batch there."
        )

    def _is_ragged(self, node: Node) -> bool:
        if not isinstance(layout := self.scopes.layout(node), Rows):
            return False
        shapes = (
            summary.joins[self.scopes.joined[node]].shape or () for summary in self._summaries
        )
        return rows_differ(shapes, self.batches.rows, layout.axis)

    def stages(self) -> StagedProgram:
        """The program, with stages that exchange what they need with the other replicas'."""
        if not self.scopes.mixing:
            return self.compiled
        joined, mixing = copy.copy(self.compiled), self.scopes.mixing.keys()
        joined.stages = list(joined.stages)
        for stage, device in zip(self.compiled.stages, joined.devices, strict=True):
            if not mixing.isdisjoint(stage.segment.nodes):
                generate: Any = partial(CrossReplicaStage, self, stage.segment, device)
                joined.stages[stage.index] = replace(stage, generate=generate)
        return joined

    def runs(self, segment: Segment) -> list[tuple[Segment, bool]]:
        """Each stretch of the prologue or the tail, and whether it runs on all replicas' rows."""
        return [
            (part, scope is RowScope.ALL_ROWS) for part, scope in self.scopes.stretches(segment)
        ]

    def view(self, node: Node, tensor: Tensor, everywhere: bool) -> Tensor:
        """A value as code on all rows, or on this replica's, needs it. A total covers all rows."""
        if node in self.scopes.everywhere:
            return tensor if everywhere else self.own_rows(node, tensor)
        if self.scopes.is_joined(node, everywhere):
            if node not in self._joined or self._joined[node][0] is not tensor:
                self._joined[node] = tensor, self._join(node, tensor)
            return self._joined[node][1]
        return tensor

    def own_rows(self, node: Any, whole: Tensor) -> Tensor:
        if not isinstance(layout := self.scopes.layout(node), Rows):
            return whole
        feed = MicrobatchInput(node, replace(layout, numbered=node in self.scopes.row_indices))
        return self.batches.split({feed: whole})[feed][self.index]

    def all_rows(self, key: Node | MicrobatchInput, own: Tensor) -> Tensor:
        """The whole batch's value of what a stage reads."""
        if not self.scopes.is_divided(key):
            return own
        if not isinstance(key, MicrobatchInput):
            return self._join(key, own)
        return self._join(key.node, own + self.first_row if is_numbered(key.layout) else own)

    def stack(self, tensor: Tensor) -> Tensor:
        """Every replica's tensor, of one shape."""
        shapes = [tensor.shape] * len(self._summaries)
        return torch.stack(_Gather.apply(self._replicas, shapes, tensor))

    @property
    def first_row(self) -> int:
        return sum(self.batches.rows[: self.index])

    def _join(self, node: Node, tensor: Tensor) -> Tensor:
        reader = info(next(iter(node.users), node))
        place = where(reader.module, reader.line)
        batching = self.compiled.program.batching
        if batching.layouts.get(node, REPLICATE) is REPLICATE and node not in batching.weights:
            raise ValueError(
                f"{where(info(node).module, info(node).line)} makes a total in a way that cannot "
                "be followed, so the replicas' totals cannot be weighed against each other. "
                "Compute the loss outside that module, or leave data_parallel out."
            )
        joins = self._joins(node, tensor)
        parts = _Gather.apply(self._replicas, [join.shape for join in joins], tensor)
        try:
            if (
                batching.layouts.get(node) is PARTIAL_MEAN
            ):  # by elements, since lengths may differ too
                counts = [join.elements for join in joins]
                shares = [part * (n / sum(counts)) for part, n in zip(parts, counts, strict=True)]
                return torch.stack(shares).sum(0)
            return self.batches.join({node: parts})[node].to(tensor.device)
        except (RuntimeError, ValueError):
            raise ValueError(
                f"{place} needs the rows of all replicas, but their "
                f"shapes are {[list(part.shape) for part in parts]}. Pad all shards alike."
            ) from None

    def _joins(self, node: Node, tensor: Tensor) -> list[JoinSpec]:
        """Each replica's part. They are asked, unless their summaries have said it."""
        scopes = self.scopes
        if self._in_step:
            joins = [summary.joins[scopes.joined[node]] for summary in self._summaries]
            if all(join.shape is not None for join in joins):
                return joins
        ours = scopes.describe(node, self._own_point, self.batches.rows[self.index])
        # A replica on another branch would join something else, so the place goes with it.
        return self._replicas.gather(join_name(node), ours._replace(shape=tuple(tensor.shape)))


class _Gather(torch.autograd.Function):
    """Every replica's value. Its gradient is the sum of what all replicas find for it."""

    @staticmethod
    def forward(ctx: Any, replicas: Replicas, shapes: Any, tensor: Tensor) -> tuple[Tensor, ...]:
        ctx.replicas, ctx.device = replicas, tensor.device
        each = [[shape] for shape in shapes]
        return tuple(found for (found,) in replicas.gather_tensors("joins", [tensor], each))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        runner, index = ctx.replicas.runner, ctx.replicas.index
        total = torch.cat([grad.flatten() for grad in grads])
        with runner.guarded():
            runner.group(DATA).all_reduce("sum over replicas", total)()
        own = total.split([grad.numel() for grad in grads])[index]
        return None, None, own.view(grads[index].shape).to(ctx.device)
