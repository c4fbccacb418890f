"""Runs a stage in which rows mix, so that replicas get the whole batch's result.

The stage is divided into stretches. Most run on the replica's own rows. One that mixes rows, or has
effects, gathers what it reads, runs on the whole batch in every replica, and keeps its own rows of
the result. Batch normalisation exchanges only its statistics.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe import ops
from fxpipe.codegen.segments import Segment
from fxpipe.ir.layouts import MicrobatchInput
from fxpipe.runtime.replicas.batch_norm import SyncBatchNorm
from fxpipe.runtime.replicas.scopes import RowScope

if TYPE_CHECKING:
    from fxpipe.runtime.replicas.data_parallel import BatchShard


class CrossReplicaStage:
    """Stands in for a stage's generated code during one step."""

    def __init__(self, shard: BatchShard, segment: Segment, device: torch.device) -> None:
        self.segment, self._shard = segment, shard
        self._stretches = stretches = shard.scopes.stretches(segment)
        self._codes = [shard.compiled.code(stretch.segment, device) for stretch in stretches]
        self._last_reader = {key: s for s in stretches for key in s.segment.inputs}

    def bind(self, weights: Mapping[str, Tensor | None]) -> None:
        for code in self._codes:
            code.bind(weights)

    def __call__(self, inputs: Sequence[Any], sizes: Mapping[str, int]) -> tuple[Any, ...]:
        shard = self._shard
        own: dict[Any, Tensor] = dict(zip(self.segment.inputs, inputs, strict=True))
        whole: dict[Any, Tensor] = {}

        def read(key: Node | MicrobatchInput, everywhere: bool) -> Tensor:
            if everywhere and key not in whole:
                whole[key] = shard.all_rows(key, own[key])
            elif not everywhere and key not in own:
                own[key] = shard.own_rows(key, whole[key])
            return (whole if everywhere else own)[key]

        for stretch, code in zip(self._stretches, self._codes, strict=True):
            segment, everywhere = stretch.segment, stretch.scope is RowScope.ALL_ROWS
            given = [read(key, everywhere) for key in segment.inputs]
            with self._context(stretch.scope):
                results = code(given, shard.sizes if everywhere else sizes)
            (whole if everywhere else own).update(zip(segment.outputs, results, strict=True))
            for key in segment.inputs:
                if self._last_reader[key] is stretch and key not in self.segment.outputs:
                    own.pop(key, None)
                    whole.pop(key, None)
        return tuple(read(node, False) for node in self.segment.outputs)

    def _context(self, scope: RowScope) -> AbstractContextManager[Any]:
        if scope is RowScope.STATISTICS:
            return SyncBatchNorm(self._shard.stack)
        return _sharing_noise() if scope is RowScope.ALL_ROWS else nullcontext()


@contextmanager
def _sharing_noise() -> Iterator[None]:
    turn = ops.current_context()
    own, turn.seed = turn.seed, turn.seed.common
    try:
        yield
    finally:
        turn.seed = own
