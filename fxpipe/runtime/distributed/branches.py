"""Finds a replica's trace: one that takes the branches that the whole batch would take.

A replica traces its own shard, and then checks that trace's guards on all replicas' rows. Only the
inputs that the guards read travel for that. Where one fails, it traces the joined batch instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxpipe.randomness import StepSeed
from fxpipe.runtime.distributed.replicas import Replicas
from fxpipe.runtime.distributed.scopes import whole_batch_guards
from fxpipe.runtime.one_row import with_one_row, with_two_rows
from fxpipe.tracer import Inputs, Trace, Untraced
from fxpipe.tracer.graph import ancestors, info, where
from fxpipe.tracer.guards import failed_guard
from fxpipe.tracer.layouts import Rows
from fxpipe.tracer.ops import memory_order
from fxpipe.tracer.sizes import Point, evaluate
from fxpipe.tracer.values import Values
from fxpipe.transfers import Readback

Traced = tuple[Trace | Untraced, Point]


class _Note(NamedTuple):
    """What a replica tells the others."""

    rows: int
    read: dict[str, list[tuple[str, Any]]]  # by input with rows, each guard's place and answer


def trace_shard(
    replicas: Replicas, inputs: Inputs, seed: StepSeed, get: Callable[[Inputs], Traced]
) -> Traced:
    """The trace, with the sizes of this replica's own shard."""
    trace, point = get(traceable := with_two_rows(inputs))
    if isinstance(trace, Trace) and traceable is not inputs:
        point = with_one_row(trace, point)
    if isinstance(trace, Untraced) or (symbol := trace.batching.symbol) is None:
        return trace, point  # to be refused
    batch = _WholeBatch(replicas, inputs, trace, point[symbol.name])
    holds = batch.suits(trace, trace.sizes.vary(point, {symbol.name: batch.rows}), seed)
    if all(replicas.gather("checks its branches", holds)):
        return trace, point
    tensors = batch.joined(sorted(inputs.names))
    if holds:
        return trace, point
    trace, point = get(replace(inputs, tensors=tensors, given=None))
    if isinstance(trace, Trace) and (symbol := trace.batching.symbol) is not None:
        index, axis = trace.sizes.axes[symbol]
        point = trace.sizes.vary(point, {symbol.name: inputs.tensors[index].shape[axis]})
    return trace, point


class _WholeBatch:
    def __init__(self, replicas: Replicas, inputs: Inputs, trace: Trace, rows: int) -> None:
        self._replicas, self._own = replicas, dict(zip(inputs.names, inputs.tensors, strict=True))
        nodes, layouts = zip(inputs.names, trace.placeholders, strict=True), trace.batching.layouts
        divided = {name: node for name, node in nodes if isinstance(layouts.get(node), Rows)}
        self._axes: Mapping[str, int] = {n: layouts[node].axis for n, node in divided.items()}  # type: ignore[union-attr]
        note = _Note(rows, {})
        for guard in whole_batch_guards(trace):
            sources, about = ancestors([guard.node]), info(guard.node)
            branch = where(about.module, about.line), guard.value
            for name in (name for name, node in divided.items() if node in sources):
                note.read.setdefault(name, []).append(branch)
        self._notes: list[_Note] = replicas.gather("has traced its shard", note)
        self.rows, self._own_rows = sum(theirs.rows for theirs in self._notes), rows

    def suits(self, trace: Trace, point: Point, seed: StepSeed) -> bool:
        tensors = self.joined(sorted({name for note in self._notes for name in note.read}))
        if not all(evaluate(guard, point) for guard in trace.sizes.guards):
            return False
        values = Values(trace.weights, point, self._replicas.crew.device, seed)
        values.known.update(zip(trace.placeholders, tensors, strict=True))
        return failed_guard(whole_batch_guards(trace), values, Readback()) is None

    def joined(self, names: Sequence[str]) -> list[Tensor]:
        """The call's tensors, with every replica's rows in these. All replicas ask together."""
        ours = [self._own.get(name) if name in self._axes else None for name in names]
        found = self._replicas.gather_tensors("shares its inputs", ours) if names else []
        wholes = {
            id(own): self._join(name, parts)
            for name, own, *parts in zip(names, ours, *found, strict=True)
            if own is not None
        }
        return [wholes.get(id(tensor), tensor) for tensor in self._own.values()]

    def _join(self, name: str, parts: Iterable[Tensor]) -> Tensor:
        own, axis = self._own[name], self._axes[name]
        try:
            whole = torch.cat(list(parts), axis)
        except (RuntimeError, TypeError):  # Shards of other lengths: only their rows count.
            self._check_branches(name)
            count = own.shape[axis] * self.rows // self._own_rows
            repeated = torch.arange(count, device=own.device) % own.shape[axis]
            whole = own.detach().index_select(axis, repeated)
        order = memory_order(own)
        like = torch.empty_permuted(whole.shape, order, dtype=own.dtype, device=own.device)
        return like.copy_(whole).requires_grad_(own.requires_grad)

    def _check_branches(self, name: str) -> None:
        """Masks and token ids may differ: a branch on those picks a shortcut for the padding."""
        first, *others = (note.read.get(name, []) for note in self._notes)
        for theirs in others if self._own[name].is_floating_point() else ():
            for (place, answer), (_, other) in zip(first, theirs, strict=False):
                if answer != other:
                    raise ValueError(
                        f"{place} takes another branch on each replica, and their shards of {name} "
                        "differ in shape, so they form no batch to decide by. Pad all shards alike."
                    )
