"""Finds a replica's trace: one that takes the branches that the whole batch would take.

A replica traces its own shard, and then checks that trace's guards on all replicas' rows. Only the
inputs that the guards read travel for that. Where one fails, it traces the joined batch instead.

Shards of different lengths form no one tensor. There each shard is evaluated by itself up to the
reduction that a guard reads, such as `any`, and the reduction covers the elements of all.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe._torch.devices import Readback
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.evaluator import NodeEvaluator
from fxpipe.ir.fake_tensors import memory_order
from fxpipe.ir.graph import ancestors, descendants, info, leaves_of, where
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.layouts import PARTIAL_MEAN, PARTIAL_SUM, BatchShard
from fxpipe.ir.sizes import SizePoint, SymbolicSize, evaluate
from fxpipe.ir.trace import Trace, Untraced, ValueGuard
from fxpipe.runtime.replicas.data_parallel import Replicas
from fxpipe.runtime.replicas.lengths import rows_differ
from fxpipe.runtime.replicas.one_row import with_one_row, with_two_rows
from fxpipe.runtime.replicas.scopes import whole_batch_guards
from fxpipe.tracer.replay.value_guards import failed_guard

Traced = tuple[Trace | Untraced, SizePoint]

# With no axis named, these give the same for a tensor's elements in any arrangement.
_REDUCTIONS = {"any", "all", "sum", "mean", "max", "min", "amax", "amin", "count_nonzero"}
_COMPARISONS = {Tensor.__contains__, Tensor.equal, Tensor.allclose, torch.equal, torch.allclose}


def trace_shard(
    replicas: Replicas, inputs: Inputs, seed: StepSeed, get: Callable[[Inputs], Traced]
) -> Traced:
    """A trace that holds for the whole batch, with the sizes of this replica's own shard.

    `get` finds or makes the trace of some inputs. All replicas call this together.
    """
    traceable = with_two_rows(inputs)
    trace, point = get(traceable)
    if isinstance(trace, Trace) and traceable is not inputs:
        point = with_one_row(trace, point)
    if isinstance(trace, Untraced) or trace.batching.symbol is None:
        return trace, point  # to be refused
    batch = _WholeBatch(replicas, inputs, seed, trace, point)
    fits = batch.fits(trace, point)
    failed = batch.failed_guard(trace, point) if fits else None
    holds = fits and failed is None
    if all(replicas.group.all_gather_object("checks its branches", holds)):
        return trace, point
    batch.share(inputs.names)
    if holds:
        return trace, point
    example = batch.joined()
    trace, point = get(replace(inputs, tensors=example, given=None))
    if isinstance(trace, Untraced) or trace.batching.symbol is None:
        return trace, point
    point = _point_of(trace, point, inputs.tensors)
    if batch.is_ragged and (
        _fixes_a_difference(trace, example, inputs.tensors)
        or not batch.fits(trace, point)
        or batch.failed_guard(trace, point)
    ):  # The example's padding has left its mark on the trace.
        raise _needs_padding(failed.node if failed else None)
    return trace, point


class _WholeBatch:
    """The inputs of all replicas, as far as they have shared them. All replicas ask together."""

    def __init__(
        self, replicas: Replicas, inputs: Inputs, seed: StepSeed, trace: Trace, point: SizePoint
    ) -> None:
        self._replicas = replicas
        self._inputs = inputs
        self._seed = seed
        layouts = trace.batching.layouts
        symbol = trace.batching.symbol
        assert symbol is not None
        nodes = dict(zip(inputs.names, trace.placeholders, strict=True))
        # The batch axis of each input that has one.
        self._axes = {
            n: x.axis for n in nodes if isinstance(x := layouts.get(nodes[n]), BatchShard)
        }
        sources = ancestors(guard.node for guard in whole_batch_guards(trace))
        ours = point[symbol.name], [name for name in self._axes if nodes[name] in sources]
        self._rows, read = zip(
            *replicas.group.all_gather_object("has traced its shard", ours), strict=True
        )
        self._parts: dict[str, list[Tensor]] = {}  # every replica's, of each shared input
        self.share(name for names in read for name in names)

    def share(self, names: Iterable[str]) -> None:
        """All-gathers the rows of the named inputs."""
        names = sorted(set(names))
        if not names:
            return
        own = dict(zip(self._inputs.names, self._inputs.tensors, strict=True))
        ours = [own.get(name) if name in self._axes else None for name in names]
        found = self._replicas.gather_tensors("shares its inputs", ours)
        for name, *parts in zip(names, *found, strict=True):
            if name in self._axes:
                if any(part is None for part in parts):
                    raise ValueError(
                        f"Only some replicas pass rows in {name}. Pass it alike on all."
                    )
                self._parts[name] = parts

    @property
    def is_ragged(self) -> bool:
        """Whether the shards of a shared input differ in length."""
        return any(
            self._rows_differ(parts, self._axes[name]) for name, parts in self._parts.items()
        )

    def _rows_differ(self, parts: Sequence[Tensor], axis: int) -> bool:
        return rows_differ([part.shape for part in parts], self._rows, axis)

    def joined(self) -> list[Tensor]:
        """The call's tensors, with every replica's rows in those that are shared.

        A short shard repeats its last entries, which brings in no value that the batch lacks.
        """
        wholes = {}
        for name, own in zip(self._inputs.names, self._inputs.tensors, strict=True):
            if parts := self._parts.get(name):
                whole = torch.cat(_padded(parts, self._axes[name]), self._axes[name])
                order = memory_order(own)
                like = torch.empty_permuted(whole.shape, order, dtype=own.dtype, device=own.device)
                wholes[id(own)] = like.copy_(whole).requires_grad_(own.requires_grad)
        return [wholes.get(id(tensor), tensor) for tensor in self._inputs.tensors]

    def _whole_batch_point(self, trace: Trace, point: SizePoint) -> SizePoint:
        assert trace.batching.symbol is not None
        return trace.sizes.vary(point, {trace.batching.symbol.name: sum(self._rows)})

    def fits(self, trace: Trace, point: SizePoint) -> bool:
        """Whether a trace's conditions on sizes hold for the whole batch's number of rows."""
        whole = self._whole_batch_point(trace, point)
        return all(evaluate(guard, whole) for guard in trace.sizes.guards)

    def failed_guard(self, trace: Trace, point: SizePoint) -> ValueGuard | None:
        """The first branch that the whole batch would take the other way."""
        guards = whole_batch_guards(trace)
        if not self.is_ragged:
            whole = self._evaluator(trace, self._whole_batch_point(trace, point), self.joined())
            return failed_guard(guards, whole, Readback())
        failed = (g for g in guards if self._read_ragged(trace, point, g.node) != g.value)
        return next(failed, None)

    def _evaluator(
        self, trace: Trace, point: SizePoint, tensors: Iterable[Tensor]
    ) -> NodeEvaluator:
        values = NodeEvaluator(trace.weights, point, self._replicas.group.device, self._seed)
        values.known.update(zip(trace.placeholders, tensors, strict=True))
        return values

    def _read_ragged(self, trace: Trace, point: SizePoint, read: Node) -> object:
        """What Python would read, if the rows of all shards were one batch with no padding."""
        batching = trace.batching
        own = self._inputs.tensors
        shards, points = [], []
        for index in range(len(self._rows)):
            pairs = zip(self._inputs.names, own, strict=True)
            tensors = [self._parts[n][index] if n in self._parts else t for n, t in pairs]
            rows = {str(batching.symbol): self._rows[index]}
            at = trace.sizes.vary(_point_of(trace, point, tensors), rows)
            shards.append(self._evaluator(trace, at, tensors))
            points.append(self._whole_batch_point(trace, at))

        def combines_rows(node: Node) -> bool:
            verdict = batching.verdicts.get(node)
            if verdict is None:
                return False
            uses_numbers = verdict.counts_rows or verdict.reads_row_numbers
            return (
                verdict.mixes
                or uses_numbers
                or not {PARTIAL_SUM, PARTIAL_MEAN}.isdisjoint(verdict.outputs)
            )

        # Everything up to these nodes is evaluated for each shard by itself.
        nodes = ancestors([read])
        combined = descendants([read, *filter(combines_rows, nodes)]) & nodes
        whole = self._evaluator(trace, points[self._replicas.group.rank], own)
        for node in combined:
            sizes = leaves_of((node.args, dict(node.kwargs)), SymbolicSize)
            if any(len({evaluate(size.expr, at) for at in points}) > 1 for size in sizes):
                raise _needs_padding(node)
            for operand in set(node.all_input_nodes) - combined:
                parts = [shard.of(operand) for shard in shards]
                layout = batching.layouts.get(operand)
                if not isinstance(layout, BatchShard):
                    if len({part.shape for part in parts}) > 1:
                        raise _needs_padding(node)
                elif (
                    layout.outer == 1
                    and not layout.numbered
                    and not self._rows_differ(parts, layout.axis)
                ):
                    whole.known[operand] = torch.cat(parts, layout.axis)
                elif _ignores_arrangement(node) and not layout.numbered:
                    whole.known[operand] = torch.cat([part.flatten() for part in parts])
                else:
                    raise _needs_padding(node)
        return whole.of(read)


def _point_of(trace: Trace, point: SizePoint, tensors: Sequence[Tensor]) -> SizePoint:
    """`point`, with the sizes of other inputs."""
    places = {symbol.name: trace.sizes.places(symbol)[0] for symbol in trace.sizes.independent}
    return trace.sizes.vary(point, {s: tensors[i].shape[axis] for s, (i, axis) in places.items()})


def _fixes_a_difference(trace: Trace, traced: Sequence[Tensor], given: Sequence[Tensor]) -> bool:
    """Whether two calls differ in a size that is a constant of the trace."""
    free = {place for symbol in trace.sizes.independent for place in trace.sizes.places(symbol)}
    return any(
        size != given[index].shape[axis] and (index, axis) not in free
        for index, tensor in enumerate(traced)
        for axis, size in enumerate(tensor.shape)
    )


def _padded(parts: Sequence[Tensor], rows_axis: int) -> list[Tensor]:
    """The parts, made equal in every other axis by repeating their last entries."""
    padded = list(parts)
    for axis, sizes in enumerate(zip(*(part.shape for part in parts), strict=True)):
        if axis != rows_axis and len(set(sizes)) > 1:
            places = torch.arange(max(sizes), device=parts[0].device)
            padded = [p.index_select(axis, places.clamp(max=p.shape[axis] - 1)) for p in padded]
    return padded


def _ignores_arrangement(node: Node) -> bool:
    """Whether a node gives the same result for its operand's elements in any shape."""
    op = info(node).op
    if node.target in _COMPARISONS or op is None or not op.steps:
        return node.target in _COMPARISONS
    return all(step.name in _REDUCTIONS and not step.named_axes for step in op.steps)


def _needs_padding(node: Node | None) -> ValueError:
    place = where(info(node).module, info(node).line) if node else "The model"
    return ValueError(
        f"{place} decides a branch by the whole batch, but the replicas' shards differ in length, "
        "and the answer depends on how they would be padded. Pad all shards alike."
    )
