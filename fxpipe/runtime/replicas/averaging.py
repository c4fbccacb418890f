"""Averages gradients over the replicas, once per step.

A stage's gradients are all-reduced as soon as it has done its last action, while other stages still
work. Tied weights follow when all stages have ended. The *late* gradients are all others, such as
those of weights that the caller's own code might read. They are averaged in `.grad` when the
backward pass ends. Averaging again what was averaged before leaves it as it is.

A replica may lack a gradient that others have, as with experts. It then adds zeros, and says so in
the commit, so that a gradient which all lack stays None.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

import torch
from torch import Tensor

from fxpipe._torch import compat, remote_parameters
from fxpipe.comm.distributed_group import DistributedGroup
from fxpipe.ops import to_dense
from fxpipe.runtime.params.dtensors import local_tensor
from fxpipe.runtime.params.fetcher import ParameterFetcher
from fxpipe.runtime.params.placement import ParameterPlacement
from fxpipe.runtime.replicas.data_parallel import Buckets, Replicas
from fxpipe.runtime.staged_program import StagedProgram
from fxpipe.storage.local_shard import sharded_like

_UNBUCKETED_BYTES = 2**20  # from which a gradient is reduced where it lies, and not in a copy
_ALL_STAGES = -1  # the key of the bucket that waits for every stage


class _Form(Enum):
    MISSING = auto()
    SPARSE = auto()


Irregular = dict[str, _Form]  # one replica's gradients that are not dense tensors


def find_buckets(
    staged: StagedProgram, replicas: Replicas, placement: ParameterPlacement, rank: int
) -> Buckets:
    """This rank's weights that only stages read, by the stage that completes their gradients.

    The buckets are in the order in which they are all-reduced.
    """
    traced, sharding = staged.program.trace.weights, placement.sharding
    reads = {
        stage: dict.fromkeys(map(traced.whole, stage.segment.weights)) for stage in staged.stages
    }
    readers = Counter(name for names in reads.values() for name in names)

    def can_go_early(name: str) -> bool:
        weight = traced[name]
        if placement.owners.get(name) != rank or not weight.requires_grad:
            return False
        if name in staged.outline.whole_outside_reads or (sharding and name in sharding.names):
            return False
        # To catch up on earlier steps, the mean replaces `.grad`, which a hook would not see.
        return not replicas.unsynced or (weight.is_leaf and not compat.has_gradient_hooks(weight))

    left = dict.fromkeys(filter(can_go_early, readers))
    buckets: Buckets = {}
    # An all-reduce may not overtake a stage's own collective, and replicas' schedules may differ.
    if not replicas.scopes_of(staged).mixing:
        for stage in reversed(staged.stages):
            if stage.rank == rank:
                buckets[stage.index] = [n for n in reads[stage] if n in left and readers[n] == 1]
                for name in buckets[stage.index]:
                    del left[name]
    return buckets | {_ALL_STAGES: list(left)}


class GradientAverager:
    """One step's averaging: `start`, `wait` and `finish`, then `average_late` and `finish_late`.

    A commit lies before each `finish`, and carries every replica's irregular gradients.
    `self_contained`: the backward pass covers nothing outside the pipeline.
    """

    def __init__(
        self, replicas: Replicas, parameters: ParameterFetcher, self_contained: bool
    ) -> None:
        self._replicas = replicas
        self._parameters = parameters
        self._self_contained = self_contained
        self._in_no_sync = replicas.in_no_sync
        self._buckets = replicas.buckets
        self._unstarted = list(self._buckets)
        self._finished_stages: set[int] = set()
        self._means: list[_PendingMean] = []

    def start(self, stage: int | None) -> None:
        """Starts the buckets that are ready now that a stage has finished. None: all have."""
        self._finished_stages.update(self._unstarted if stage is None else [stage])
        while self._unstarted and self._unstarted[0] in self._finished_stages:
            gradients = {}
            for name in self._buckets[self._unstarted.pop(0)]:
                accumulator = self._parameters.gradients[name]
                accumulator.collect()
                grad = accumulator.total
                if self._replicas.unsynced:  # Steps inside `no_sync` have left theirs in `.grad`.
                    grad = accumulator.total_with_earlier_steps()
                gradients[name] = accumulator.weight, grad
            self._means.append(_PendingMean(self._replicas.group, gradients))

    def wait(self) -> Irregular | None:
        """Waits for the all-reduces that have started."""
        irregular: Irregular = {}
        for mean in self._means:
            irregular |= mean.wait()
        return irregular or None

    def finish(self, irregular: Sequence[Irregular | None]) -> None:
        """Makes the means the stages' gradients, given what `wait` has returned on each replica."""
        while self._means:
            for name, mean in self._means.pop().results(irregular).items():
                self._parameters.gradients[name].total = mean
        if self._in_no_sync:
            self._replicas.unsynced = True
        elif not self.has_late_gradients:
            self._replicas.unsynced = False

    @property
    def has_late_gradients(self) -> bool:
        """Whether anything outside the buckets may need averaging when the backward pass ends."""
        if self._in_no_sync:
            return False
        if not self._self_contained:
            return True
        read, late = self._parameters.outline.whole_reads, self._late_weights()
        return any(name in read or weight.grad is not None for name, weight in late.items())

    def average_late(self) -> Irregular | None:
        """Averages the `.grad` of every weight that is in no bucket, and waits for that."""
        if not self._in_no_sync:
            with torch.no_grad():
                gradients = {
                    name: (local_tensor(w), None if w.grad is None else local_tensor(w.grad))
                    for name, w in self._late_weights().items()
                }
                self._means.append(_PendingMean(self._replicas.group, gradients))
        return self.wait()

    def finish_late(self, irregular: Sequence[Irregular | None]) -> None:
        if self._in_no_sync:
            return
        mean, weights = self._means.pop(), self._late_weights()
        for name, grad in mean.results(irregular).items():
            if grad is not None and grad is not mean.own[name]:
                weights[name].grad = sharded_like(weights[name], grad)
        self._replicas.unsynced = False

    def _late_weights(self) -> dict[str, Tensor]:
        placement = self._parameters.placement
        weights: dict[str, Tensor] = dict(placement.model.named_parameters())
        traced = self._parameters.traced  # has those of loss_fn too
        weights |= {name: w for name, w in traced.items() if name not in weights and w.is_leaf}
        done = {name for names in self._buckets.values() for name in names}
        if placement.sharding:
            done.update(placement.sharding.names)  # FSDP2 reduces these
        return {
            name: weight
            for name, weight in weights.items()
            if weight.requires_grad and name not in done and not remote_parameters.is_remote(weight)
        }


class _AllReduce(NamedTuple):
    wait: Callable[[], None]
    flat: Tensor
    parts: Sequence[Tensor]  # that `flat` is a copy of; none if it is the gradient itself


class _PendingMean:
    """All-reduces that are under way. `gradients` has each weight, with its gradient, by name."""

    def __init__(
        self, group: DistributedGroup, gradients: Mapping[str, tuple[Tensor, Tensor | None]]
    ) -> None:
        self.own = {name: grad for name, (_, grad) in gradients.items()}
        self._dense = {
            name: torch.zeros_like(weight, requires_grad=False) if grad is None else to_dense(grad)
            for name, (weight, grad) in gradients.items()
        }
        together: dict[Hashable, list[Tensor]] = {}
        for name, grad in self._dense.items():
            key = name if grad.nbytes >= _UNBUCKETED_BYTES else grad.dtype
            together.setdefault(key, []).append(grad)
        self._pending: list[_AllReduce] = []
        for grads in together.values():
            here = [grad.to(group.device) for grad in grads]  # loss_fn's weights are never placed
            in_place = len(grads) == 1 and here[0] is grads[0] and grads[0].is_contiguous()
            flat = grads[0] if in_place else torch.cat([grad.flatten() for grad in here])
            flat.div_(group.size)  # first, so that the sum cannot overflow
            wait = group.all_reduce("average gradients", flat)
            self._pending.append(_AllReduce(wait, flat, [] if in_place else grads))

    @torch.no_grad()
    def wait(self) -> Irregular:
        while self._pending:
            wait, flat, parts = self._pending.pop(0)
            wait()
            if parts:
                pieces = flat.split([part.numel() for part in parts])
                for part, piece in zip(parts, pieces, strict=True):
                    part.copy_(piece.view(part.shape))
        return {
            name: _Form.MISSING if grad is None else _Form.SPARSE
            for name, grad in self.own.items()
            if grad is None or grad.is_sparse
        }

    def results(self, irregular: Sequence[Irregular | None]) -> dict[str, Tensor | None]:
        """Each mean: dense if any replica's gradient is, else sparse if any is, else None."""
        means: dict[str, Tensor | None] = {}
        for name, mean in self._dense.items():
            forms = {theirs.get(name) if theirs else None for theirs in irregular}
            if None in forms:
                means[name] = mean
            else:
                means[name] = mean.to_sparse(1) if _Form.SPARSE in forms else None
        return means
