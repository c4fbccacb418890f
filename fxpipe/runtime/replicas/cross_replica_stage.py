"""Runs a stage in which rows mix, so that replicas get the whole batch's result.

The stage is divided into segments. Most run on the replica's own rows. One that mixes rows, or has
effects, gathers what it reads, runs on the whole batch in every replica, and keeps its own rows of
the result. Batch normalisation exchanges only its statistics.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe import ops
from fxpipe.codegen.segments import Segment
from fxpipe.ir.layouts import MicrobatchInput
from fxpipe.runtime.replicas.batch_norm import SyncBatchNorm
from fxpipe.runtime.replicas.replica_batch import ReplicaBatch
from fxpipe.runtime.replicas.scopes import RowScope


def cross_replica_code(
    batch: ReplicaBatch, segment: Segment, device: torch.device
) -> CrossReplicaStage | None:
    """What to run in place of a stage's generated module, or None if no rows mix in the stage."""
    mixing = batch.scopes.mixing
    if not mixing or mixing.keys().isdisjoint(segment.nodes):
        return None
    return CrossReplicaStage(batch, segment, device)


class CrossReplicaStage:
    """Has the interface of a stage's `GeneratedModule`, and replaces it for one step."""

    def __init__(self, batch: ReplicaBatch, segment: Segment, device: torch.device) -> None:
        self.segment = segment
        self._batch = batch
        self._parts = batch.scopes.split(segment)
        self._modules = [batch.staged.code(part.segment, device) for part in self._parts]
        self._last_reader = {key: part for part in self._parts for key in part.segment.inputs}

    def bind(self, weights: Mapping[str, Tensor | None]) -> None:
        for module in self._modules:
            module.bind(weights)

    def __call__(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> tuple[Any, ...]:
        """Runs the stage's parts in turn. The inputs and the results have this replica's rows."""
        batch = self._batch
        # The values so far: this replica's parts, and the whole batch's.
        own: dict[Any, Tensor] = dict(zip(self.segment.inputs, inputs, strict=True))
        whole: dict[Any, Tensor] = {}

        def read(key: Node | MicrobatchInput, all_rows: bool) -> Tensor:
            if all_rows and key not in whole:
                whole[key] = batch.all_rows(key, own[key])
            elif not all_rows and key not in own:
                own[key] = batch.own_rows(key, whole[key])
            return whole[key] if all_rows else own[key]

        for part, module in zip(self._parts, self._modules, strict=True):
            all_rows = part.scope is RowScope.ALL_ROWS
            arguments = [read(key, all_rows) for key in part.segment.inputs]
            with self._context(part.scope):
                results = module(arguments, batch.sizes if all_rows else sizes)
            values = whole if all_rows else own
            values.update(zip(part.segment.outputs, results, strict=True))
            for key in part.segment.inputs:
                if self._last_reader[key] is part and key not in self.segment.outputs:
                    own.pop(key, None)
                    whole.pop(key, None)
        return tuple(read(node, all_rows=False) for node in self.segment.outputs)

    def _context(self, scope: RowScope) -> AbstractContextManager[Any]:
        if scope is RowScope.STATISTICS:
            return SyncBatchNorm(self._batch.stack)
        return _common_seed() if scope is RowScope.ALL_ROWS else nullcontext()


@contextmanager
def _common_seed() -> Iterator[None]:
    """Inside it, random operations draw the same numbers in all replicas."""
    context = ops.current_context()
    own, context.seed = context.seed, context.seed.common
    try:
        yield
    finally:
        context.seed = own
