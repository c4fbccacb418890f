"""Data parallelism: each replica takes a shard of one batch, and the answer is that batch's.

Replicas are to the whole batch what micro-batches are to a shard. Whatever needs all rows (a token
count, the loss's division, a contrastive term) gets them from every replica, so all compute the
same loss. The mean of their gradients is then exactly that loss's gradient.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe.codegen.segments import Segment
from fxpipe.runtime.batches import Microbatches
from fxpipe.runtime.compiled import Compiled
from fxpipe.runtime.distributed.agreement import digest
from fxpipe.runtime.distributed.averaging import Averaging
from fxpipe.runtime.mesh import DATA
from fxpipe.runtime.supply import Supply
from fxpipe.tracer import Feed, Program
from fxpipe.tracer.graph import info, is_noisy, reachable, value, where
from fxpipe.tracer.layouts import MEAN, SHARED, SUM, Rows
from fxpipe.tracer.program import has_effects
from fxpipe.tracer.sizes import Point, numel

if TYPE_CHECKING:
    from fxpipe.runtime.distributed.processes import Processes


class Replicas:
    def __init__(self, crew: Processes) -> None:
        self.crew, self.team, self.index = crew, crew.mesh.team(DATA), crew.mesh.index(DATA)
        self.deferring = False  # inside `no_sync`
        self.behind = False  # `.grad` holds something that has not been averaged

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        outer, self.deferring = self.deferring, True
        try:
            yield
        finally:
            self.deferring = outer

    def averaging(self, compiled: Compiled, supply: Supply) -> Averaging:
        return Averaging(self, compiled, supply)

    def gather(self, what: str, item: Any) -> list[Any]:
        return self.crew.world.gather(what, item, self.team)

    def gather_tensors(self, what: str, tensors: Sequence[Tensor | None]) -> list[list[Any]]:
        return self.crew.world.gather_tensors(what, tensors, self.team, self.crew.device)


class Stretch(NamedTuple):
    segment: Segment
    everywhere: bool  # on the rows of all replicas, and not on this one's


class BatchShard:
    """One replica's share of one batch."""

    def __init__(self, replicas: Replicas, compiled: Compiled, point: Point) -> None:
        self._replicas, self._compiled, self._own_point = replicas, compiled, point
        program, self.index = compiled.program, replicas.index
        if (symbol := program.batching.symbol) is None:
            raise ValueError(
                "Replicas cannot share this batch exactly, because "
                f"{program.obstacle or 'it has no batch axis'}. Give each replica at least one "
                "row, name the axis with batch_axes, or leave data_parallel out."
            )
        rows = replicas.gather("counts its rows", point[symbol.name])
        self.point = program.trace.sizes.vary(point, {symbol.name: sum(rows)})
        self.batches = Microbatches(program, self.point, rows)
        if BatchShard not in compiled.notes:
            compiled.notes[BatchShard] = _Scopes(program)
        self._scopes: _Scopes = compiled.notes[BatchShard]
        self._joined: dict[Node, tuple[Tensor, Tensor]] = {}

    def check_shared(self, values: Mapping[Node, Tensor]) -> None:
        """An input with no batch axis stands for all replicas', so it must be the same in all."""
        ours = {str(node.target): digest(values[node]) for node in self._scopes.shared_inputs}
        for theirs in self._replicas.gather("compares its inputs", ours):
            for name in (name for name in ours if theirs.get(name, ours[name]) != ours[name]):
                raise ValueError(
                    f"{name} differs between the replicas, but it has no batch axis, and the loss "
                    "reads it. Pass all of them the whole batch's value, or if it has rows, name "
                    "their axis in batch_axes."
                )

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
        program = self._compiled.program
        layout = program.batching.layouts.get(node) if info(node).free else program.layout(node)
        if node in self._scopes.everywhere:
            if everywhere or not isinstance(layout, Rows):
                return tensor
            feed = Feed(node, replace(layout, numbered=node in self._scopes.row_indices))
            return self.batches.split({feed: tensor})[feed][self.index]
        if layout in (SUM, MEAN) or (everywhere and isinstance(layout, Rows)):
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
        # A replica on another branch would join something else, so the place goes with it.
        what = f"joins {node.name.rstrip('_0123456789')} for {where(reader.module, None)}"
        batching = self._compiled.program.batching
        if batching.layouts.get(node, SHARED) is SHARED and node not in batching.weights:
            raise ValueError(
                f"{where(info(node).module, info(node).line)} makes a total in a way that cannot "
                "be followed, so the replicas' totals cannot be weighed against each other. "
                "Compute the loss outside that module, or leave data_parallel out."
            )
        parts = _Gather.apply(self._replicas, what, tensor)
        try:
            if batching.layouts.get(node) is MEAN:  # by elements, since lengths may differ too
                counts = self._replicas.gather(what, self._averaged(node))
                shares = [part * (n / sum(counts)) for part, n in zip(parts, counts, strict=True)]
                return torch.stack(shares).sum(0)
            return self.batches.join({node: parts})[node].to(tensor.device)
        except (RuntimeError, ValueError):
            raise ValueError(
                f"{place} needs the rows of all replicas, but their "
                f"shapes are {[list(part.shape) for part in parts]}. Pad all shards alike."
            ) from None

    def _averaged(self, node: Node) -> int:
        """How many elements a mean has read here."""
        layouts = self._compiled.program.batching.layouts
        operands = info(info(node).group or node).operands
        sizes = (
            numel(value(n).shape, self._own_point)
            for n in operands
            if isinstance(layouts.get(n), Rows)
        )
        return max(sizes, default=self.batches.rows[self.index])


class _Scopes:
    """Which nodes outside the stages run on all rows."""

    def __init__(self, program: Program) -> None:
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


class _Gather(torch.autograd.Function):
    """Every replica's value. Its gradient is the sum of what all replicas find for it."""

    @staticmethod
    def forward(ctx: Any, replicas: Replicas, what: str, tensor: Tensor) -> tuple[Tensor, ...]:
        ctx.replicas, ctx.device = replicas, tensor.device
        return tuple(found for (found,) in replicas.gather_tensors(what, [tensor]))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        replicas = ctx.replicas
        with replicas.crew.guarded():
            found = replicas.gather_tensors("back-propagates through a join", grads)
        return (
            None,
            None,
            torch.stack([theirs[replicas.index] for theirs in found]).sum(0).to(ctx.device),
        )
