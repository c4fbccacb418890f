"""Converts one step's values between this replica's rows and the rows of all replicas."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe.codegen.segments import Segment
from fxpipe.ir.graph import info, where
from fxpipe.ir.layouts import PARTIAL_MEAN, REPLICATE, BatchShard, MicrobatchInput, is_numbered
from fxpipe.ir.sizes import SizePoint
from fxpipe.runtime.microbatches import Microbatches
from fxpipe.runtime.replicas.data_parallel import Replicas
from fxpipe.runtime.replicas.lengths import check_length_branches, rows_differ
from fxpipe.runtime.replicas.scopes import JoinSpec, RowScope, join_name
from fxpipe.runtime.staged_program import StagedProgram

JoinedValues = dict[Node, tuple[Tensor, Tensor]]  # this replica's part, and the joined value


class ReplicaBatch:
    """One replica's share of one batch. It refuses a step that the replicas cannot run exactly.

    To "join" a value is to all-gather the replicas' parts, and to combine them as those of
    micro-batches are: rows are concatenated, and partial sums and means are reduced.
    """

    def __init__(self, replicas: Replicas, staged: StagedProgram, point: SizePoint) -> None:
        program = staged.program
        symbol = program.batching.symbol
        assert symbol is not None
        self.staged = staged
        self.index = replicas.group.rank
        self._replicas = replicas
        self._own_point = point
        # Another call may replace these on `replicas` before this one's backward pass.
        self.scopes = replicas.scopes
        self._summaries = replicas.summaries
        self._same_exchanges = replicas.same_exchanges

        rows = [summary.rows for summary in self._summaries]
        self.first_row = sum(rows[: self.index])
        # These are of the whole batch, with the replicas' shards in the place of micro-batches.
        self.point = program.trace.sizes.vary(point, {symbol.name: sum(rows)})
        self.batches = Microbatches(program, self.point, rows)
        self.sizes = staged.sizes(self.point, sum(rows))

        self._check_lengths()
        self._check_stage_exchanges()

    def _check_lengths(self) -> None:
        """The replicas talk only if their summaries show other lengths and other arithmetic."""
        lengths = [summary.lengths for summary in self._summaries]
        arithmetic = {summary.arithmetic for summary in self._summaries}
        if len(arithmetic) > 1 and any(theirs != lengths[0] for theirs in lengths):
            program = self.staged.program
            check_length_branches(self._replicas.group, program, self._own_point, lengths)

    def _check_stage_exchanges(self) -> None:
        """Refuses a step whose stages need rows that the replicas cannot give each other."""
        scopes = self.scopes
        stages_differ = len({summary.stage_exchanges for summary in self._summaries}) > 1
        if node := scopes.unshareable:
            cause = "the replicas cannot exchange what it reads or returns"
        elif stages_differ or (scopes.mixing and not self._same_exchanges):
            node = next(iter(scopes.mixing), None)
            cause = "the replicas' graphs or plans differ"
        elif ragged := next(filter(self._is_ragged, scopes.joined_by_stages), None):
            node = next((user for user in ragged.users if user in scopes.mixing), ragged)
            cause = "their shards differ in length"
        else:
            return
        location = _location(node) if node else "Another replica's stage"
        raise ValueError(
            f"{location} needs the rows of all replicas, but {cause}. Give all shards one shape, "
            "leave data_parallel out, or pass microbatches=N to let each micro-batch stand for the "
            "batch there."
        )

    def _is_ragged(self, node: Node) -> bool:
        """Whether the shape of one row of a joined node differs between the replicas."""
        if not isinstance(layout := self.scopes.layout(node), BatchShard):
            return False
        index = self.scopes.joined[node]
        shapes = (summary.joins[index].shape or () for summary in self._summaries)
        return rows_differ(shapes, self.batches.rows, layout.axis)

    def segments(self, segment: Segment) -> list[tuple[Segment, bool]]:
        """Each part of the prologue or the tail, and whether it runs on all replicas' rows."""
        return [(part, scope is RowScope.ALL_ROWS) for part, scope in self.scopes.split(segment)]

    def read(self, node: Node, tensor: Tensor, all_rows: bool, joined: JoinedValues) -> Tensor:
        """A node's value, for code on all rows or on this replica's. A total covers all rows.

        The caller keeps `joined`. The autograd graph of those values holds this object, and a
        cycle through that graph would never be collected.
        """
        if node in self.scopes.on_all_rows:
            return tensor if all_rows else self.own_rows(node, tensor)
        if self.scopes.is_joined(node, all_rows):
            if node not in joined or joined[node][0] is not tensor:
                joined[node] = tensor, self._join(node, tensor)
            return joined[node][1]
        return tensor

    def own_rows(self, node: Any, whole: Tensor) -> Tensor:
        """This replica's part of a value that was computed on the whole batch."""
        if not isinstance(layout := self.scopes.layout(node), BatchShard):
            return whole
        key = MicrobatchInput(node, replace(layout, numbered=node in self.scopes.row_indices))
        return self.batches.split({key: whole})[key][self.index]

    def all_rows(self, key: Node | MicrobatchInput, own: Tensor) -> Tensor:
        """The whole batch's value of what a stage reads."""
        if not self.scopes.is_divided(key):
            return own
        if not isinstance(key, MicrobatchInput):
            return self._join(key, own)
        return self._join(key.node, own + self.first_row if is_numbered(key.layout) else own)

    def stack(self, tensor: Tensor) -> Tensor:
        """Every replica's tensor, which all have one shape, along a new first axis."""
        shapes = [tensor.shape] * len(self._summaries)
        return torch.stack(_AllGather.apply(self._replicas, shapes, tensor))

    def _join(self, node: Node, tensor: Tensor) -> Tensor:
        """The whole batch's value of a node, given this replica's. It has a gradient."""
        batching = self.staged.program.batching
        layout = batching.layouts.get(node, REPLICATE)
        if layout is REPLICATE and node not in batching.weights:
            raise ValueError(
                f"{_location(node)} makes a total in a way that cannot be followed, so the "
                "replicas' totals cannot be weighed against each other. Compute the loss outside "
                "that module, or leave data_parallel out."
            )
        specs = self._join_specs(node, tensor)
        parts = _AllGather.apply(self._replicas, [spec.shape for spec in specs], tensor)
        try:
            if layout is PARTIAL_MEAN:  # weighted by elements, since lengths may differ too
                counts = [spec.elements for spec in specs]
                terms = [part * (n / sum(counts)) for part, n in zip(parts, counts, strict=True)]
                return torch.stack(terms).sum(0)
            return self.batches.join({node: parts})[node].to(tensor.device)
        except (RuntimeError, ValueError):
            raise ValueError(
                f"{_location(next(iter(node.users), node))} needs the rows of all replicas, but "
                f"their shapes are {[list(part.shape) for part in parts]}. Pad all shards alike."
            ) from None

    def _join_specs(self, node: Node, tensor: Tensor) -> list[JoinSpec]:
        """Describes each replica's part of a value. It asks them, unless their summaries say it."""
        scopes = self.scopes
        if self._same_exchanges:
            specs = [summary.joins[scopes.joined[node]] for summary in self._summaries]
            if all(spec.shape is not None for spec in specs):
                return specs
        ours = scopes.join_spec(node, self._own_point, self.batches.rows[self.index])
        ours = ours._replace(shape=tuple(tensor.shape))
        # A replica on another branch would join something else, which the name reveals.
        return self._replicas.group.all_gather_object(join_name(node), ours)


def _location(node: Node) -> str:
    return where(info(node).module, info(node).line)


class _AllGather(torch.autograd.Function):
    """Every replica's value. Its gradient is the sum of what all replicas find for it."""

    @staticmethod
    def forward(ctx: Any, replicas: Replicas, shapes: Any, tensor: Tensor) -> tuple[Tensor, ...]:
        ctx.group = replicas.group
        ctx.device = tensor.device
        gathered = replicas.gather_tensors("joins", [tensor], [[shape] for shape in shapes])
        return tuple(found for (found,) in gathered)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        group = ctx.group
        total = torch.cat([grad.flatten() for grad in grads])
        with group.guarded():
            group.all_reduce("sum over replicas", total)()
        own = total.split([grad.numel() for grad in grads])[group.rank]
        return None, None, own.view(grads[group.rank].shape).to(ctx.device)
