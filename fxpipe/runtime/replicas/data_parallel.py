"""Data parallelism: each replica takes a shard of one batch, and the answer is that batch's.

Replicas are to the whole batch what micro-batches are to a shard. Whatever needs all rows (a token
count, the loss's division, a contrastive term) gets them from every replica, so all compute the
same loss. The mean of their gradients is then exactly that loss's gradient.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from fxpipe import kernels
from fxpipe._torch.devices import move
from fxpipe.comm.backend import MessageSpec, contiguous_spec
from fxpipe.comm.distributed_group import DistributedGroup
from fxpipe.ir.sizes import SizePoint, evaluate
from fxpipe.kernels.packing import ALIGNMENT
from fxpipe.partition.plan import Plan
from fxpipe.partition.schedule.actions import recomputing_stages
from fxpipe.runtime.consistency import text_digest
from fxpipe.runtime.replicas.lengths import Lengths, lengths_of
from fxpipe.runtime.replicas.scopes import JoinSpec, RowScopes
from fxpipe.runtime.staged_program import StagedProgram

Buckets = dict[int, list[str]]  # names of weights whose gradients are averaged together, by stage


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
    """This process's part in data parallelism, for the life of a pipeline.

    Before each step the replicas exchange what `summarize` returns, and each passes the result to
    `adopt`. A `ReplicaBatch` then makes that step's exchanges.
    """

    def __init__(self, group: DistributedGroup) -> None:
        self.group = group
        self.in_no_sync = False
        self.unsynced = False  # `.grad` holds something that has not been averaged
        self._scopes_by_program: weakref.WeakKeyDictionary[StagedProgram, RowScopes]
        self._scopes_by_program = weakref.WeakKeyDictionary()
        # These are of the latest call.
        self.summaries: Sequence[ShardSummary] = ()
        self.scopes: RowScopes
        self.buckets: Buckets = {}
        self.same_exchanges = False  # all will make the same exchanges, whose shapes they know

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Steps inside it leave their gradients unaveraged."""
        outer, self.in_no_sync = self.in_no_sync, True
        try:
            yield
        finally:
            self.in_no_sync = outer

    def scopes_of(self, staged: StagedProgram) -> RowScopes:
        if staged not in self._scopes_by_program:
            self._scopes_by_program[staged] = RowScopes(staged)
        return self._scopes_by_program[staged]

    def summarize(
        self,
        staged: StagedProgram,
        plan: Plan,
        point: SizePoint,
        digests: Mapping[str, int],
        buckets: Buckets,
    ) -> ShardSummary:
        """Describes the step that this replica is about to run. `digests` are the inputs'."""
        program = staged.program
        self.scopes = scopes = self.scopes_of(staged)
        self.buckets = buckets
        if (symbol := program.batching.symbol) is None:
            raise ValueError(
                "Replicas cannot share this batch exactly, because "
                f"{program.obstacle or 'it has no batch axis'}. Give each replica at least one "
                "row, name the axis with batch_axes, or leave data_parallel out."
            )
        rows = point[symbol.name]
        sizes = program.trace.sizes

        def trace_holds(total: int) -> bool:
            whole = sizes.vary(point, {symbol.name: total})
            return not scopes.has_branches and all(evaluate(g, whole) for g in sizes.guards)

        # The total is not known yet. It is likely that of equal shards, or the previous step's.
        likely = {rows * self.group.size, sum(summary.rows for summary in self.summaries)} - {0}
        stage_exchanges = None
        if scopes.mixing:
            stage_exchanges = scopes.stage_exchanges, sorted(recomputing_stages(plan.actions))
        return ShardSummary(
            rows=rows,
            totals=frozenset(filter(trace_holds, likely)),
            exchanges=scopes.digest,
            stage_exchanges=text_digest(stage_exchanges),
            joins=tuple(scopes.join_spec(node, point, rows) for node in scopes.joined),
            shared={str(node.target): digests[str(node.target)] for node in scopes.shared_inputs},
            lengths=lengths_of(program.trace, point),
            arithmetic=scopes.arithmetic,
            in_no_sync=self.in_no_sync,
            buckets=text_digest(buckets),
        )

    def adopt(self, summaries: Sequence[Any]) -> None:
        """Takes every replica's `ShardSummary`, and refuses a step that they cannot share."""
        ours = summaries[self.group.rank]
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
        self.same_exchanges = all(theirs.exchanges == ours.exchanges for theirs in summaries)
        if any(theirs.buckets != ours.buckets for theirs in summaries):
            self.buckets = {}

    def align_buffers(self, model: nn.Module, names: Collection[str], may_resize: bool) -> None:
        """Gives every replica the first one's values, as DistributedDataParallel does."""
        buffers = [buffer for name, buffer in model.named_buffers() if name in names]
        shapes = None
        if self.same_exchanges and not may_resize:
            shapes = [[buffer.shape for buffer in buffers]] * self.group.size
        first = self.gather_tensors("aligns buffers", buffers, shapes)[0]
        for buffer, values in zip(buffers, first, strict=True):
            buffer.data = values.to(buffer.device, copy=True)

    def gather_tensors(
        self, what: str, tensors: Sequence[Any], shapes: Sequence[Sequence[Any]] | None = None
    ) -> list[list[Any]]:
        """Each replica's tensors, or None in place of one, in a single collective.

        Without each replica's `shapes`, a round of control messages comes first.
        """
        group = self.group
        if shapes is None:
            ours = [None if t is None else contiguous_spec(t.shape, t.dtype) for t in tensors]
            specs = group.all_gather_object(what, ours)
        else:
            dtypes = [tensor.dtype for tensor in tensors]
            specs = [list(map(contiguous_spec, theirs, dtypes)) for theirs in shapes]
        layouts = [MessageSpec.of(what, tuple(filter(None, theirs))).layout for theirs in specs]
        nbytes = max(ALIGNMENT, *(layout.nbytes for layout in layouts))

        packed = torch.empty(nbytes, dtype=torch.uint8, device=group.device)
        given = (tensor for tensor in tensors if tensor is not None)
        for slot, tensor in zip(kernels.unpack(packed, layouts[group.rank]), given, strict=True):
            slot.copy_(move(tensor.detach(), slot.device))
        everyones = packed.new_empty(group.size, nbytes)
        group.all_gather("gather from replicas", everyones, packed)

        gathered = []
        order = group.collective_order
        for rank, theirs, layout in zip(group.ranks, specs, layouts, strict=True):
            found = iter(kernels.unpack(everyones[order.index(rank)], layout))
            gathered.append([None if spec is None else next(found) for spec in theirs])
        return gathered
