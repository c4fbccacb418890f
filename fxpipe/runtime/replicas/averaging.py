"""Averages gradients over the replicas, once per step.

A stage's gradients set out as soon as it has done its last action, while other stages still work.
Tied weights follow when all stages have ended. *The rest*, such as a weight that the caller's own
code might read, are averaged in `.grad` when the backward pass ends. Averaging again what was
averaged before leaves it as it is.

A replica may lack a gradient that others have, as with experts. It then adds zeros, and says so
with its commit, so that a gradient which all lack stays None.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fxpipe._torch import compat, remote_parameters
from fxpipe.ops import to_dense
from fxpipe.runtime.params.dtensors import local_tensor
from fxpipe.runtime.params.fetcher import Loans, ParameterFetcher
from fxpipe.runtime.params.gradients import GradientAccumulator
from fxpipe.runtime.params.placement import ParameterPlacement
from fxpipe.runtime.replicas.data_parallel import Buckets, Replicas
from fxpipe.runtime.staged_program import StagedProgram
from fxpipe.storage.local_shard import sharded_like

_ALONE = 2**20  # bytes from which a gradient is reduced where it lies, and not in a bucket
_ALL_STAGES = -1

Exceptions = dict[str, bool | None]  # gradients that are missing (None) or sparse (True)


def find_buckets(
    replicas: Replicas,
    compiled: StagedProgram,
    loans: Loans,
    placement: ParameterPlacement,
    rank: int,
) -> Buckets:
    """This process's weights that only stages read, so that they alone give the gradient."""
    traced, sharding = loans.traced, placement.sharding
    reads = {
        stage: dict.fromkeys(map(traced.whole, stage.segment.weights)) for stage in compiled.stages
    }
    readers = Counter(name for names in reads.values() for name in names)

    def suits(name: str) -> bool:
        weight = traced[name]
        if placement.owners.get(name) != rank or not weight.requires_grad:
            return False
        if name in loans.read_outside or (sharding and name in sharding.names):
            return False
        # To catch up on earlier steps, the mean replaces `.grad`, which a hook would not see.
        return not replicas.unsynced or (weight.is_leaf and not compat.has_gradient_hooks(weight))

    left = dict.fromkeys(filter(suits, readers))
    buckets: Buckets = {}
    # A mean may not overtake a stage's own collective, and replicas' schedules may differ.
    for stage in () if replicas.scopes_of(compiled).mixing else reversed(compiled.stages):
        if stage.rank == rank:
            buckets[stage.index] = [n for n in reads[stage] if n in left and readers[n] == 1]
            for name in buckets[stage.index]:
                del left[name]
    return buckets | {_ALL_STAGES: list(left)}


class GradientAverager:
    def __init__(
        self,
        replicas: Replicas,
        placement: ParameterPlacement,
        supply: ParameterFetcher,
        alone: bool,
    ) -> None:
        """`alone`: the backward pass covers nothing outside the pipeline."""
        self._replicas, self._supply, self._alone = replicas, supply, alone
        self._placement = placement
        self._deferred, self._buckets = replicas.in_no_sync, replicas.buckets
        self._waiting, self._done = list(self._buckets), set[int]()
        self._means: list[_Mean] = []

    def stage_finished(self, stage: int) -> None:
        """Is told when a stage has done its last action."""
        gradients = self._supply.gradients
        self._done.add(stage)
        while self._waiting and self._waiting[0] in self._done:
            names = self._buckets[self._waiting.pop(0)]
            for name in names:
                gradients[name].collect()
            pairs = {name: (gradients[name].weight, self._owed(gradients[name])) for name in names}
            self._means.append(_Mean(self._replicas, pairs))

    def _owed(self, gradient: GradientAccumulator) -> Tensor | None:
        """Includes what steps inside `no_sync` have left in `.grad`."""
        total, catches_up = gradient.total, self._replicas.unsynced and not gradient.in_place
        if not catches_up or (earlier := gradient.weight.grad) is None:
            return total
        gradient.replaces = True
        if total is None:
            return earlier.clone()
        return earlier + total if total.is_sparse else total.add_(earlier)

    def wait(self) -> Exceptions | None:
        """Once every stage's part of each gradient has come home. The result is for `deliver`."""
        for stage in [*self._waiting]:
            self.stage_finished(stage)
        return self._wait()

    def _wait(self) -> Exceptions | None:
        exceptions: Exceptions = {}
        for mean in self._means:
            exceptions |= mean.wait()
        return exceptions or None

    def deliver(self, exceptions: Sequence[Exceptions | None]) -> None:
        """Makes the means the stages' gradients, given what `wait` has returned on each replica."""
        while self._means:
            for name, mean in self._means.pop().results(exceptions).items():
                self._supply.gradients[name].total = mean
        if self._deferred:
            self._replicas.unsynced = True
        elif not self.has_rest:
            self._replicas.unsynced = False

    @property
    def has_rest(self) -> bool:
        """Whether any of the rest may have a gradient when the backward pass ends."""
        if self._deferred or not self._alone:
            return not self._deferred
        read = self._supply.loans.read
        return any(name in read or weight.grad is not None for name, weight in self._rest().items())

    def _rest(self) -> dict[str, Tensor]:
        placement = self._placement
        weights: dict[str, Tensor] = dict(placement.model.named_parameters())
        traced = self._supply.loans.traced.items()  # has those of loss_fn too
        weights |= {name: w for name, w in traced if name not in weights and w.is_leaf}
        done = {name for names in self._buckets.values() for name in names}
        done.update(placement.sharding.names if placement.sharding else ())  # FSDP2 reduces these
        return {
            name: weight
            for name, weight in weights.items()
            if weight.requires_grad and name not in done and not remote_parameters.is_remote(weight)
        }

    def average_the_rest(self) -> Exceptions | None:
        if not self._deferred:
            with torch.no_grad():
                pairs = {
                    name: (
                        local_tensor(weight),
                        None if weight.grad is None else local_tensor(weight.grad),
                    )
                    for name, weight in self._rest().items()
                }
                self._means.append(_Mean(self._replicas, pairs))
        return self._wait()

    def deliver_the_rest(self, exceptions: Sequence[Exceptions | None]) -> None:
        if self._deferred:
            return
        mean, weights = self._means.pop(), self._rest()
        for name, grad in mean.results(exceptions).items():
            if grad is not None and grad is not mean.own[name]:
                weights[name].grad = sharded_like(weights[name], grad)
        self._replicas.unsynced = False


class _Mean:
    """All-reduces under way, of each named weight's gradient."""

    def __init__(self, replicas: Replicas, pairs: dict[str, tuple[Tensor, Any]]) -> None:
        self.own = {name: grad for name, (_, grad) in pairs.items()}
        self._dense = {
            name: torch.zeros_like(weight, requires_grad=False) if grad is None else to_dense(grad)
            for name, (weight, grad) in pairs.items()
        }
        buckets: dict[Any, list[Tensor]] = {}
        for name, grad in self._dense.items():
            buckets.setdefault(name if grad.nbytes >= _ALONE else grad.dtype, []).append(grad)
        group, self._works = replicas.group, []
        for grads in buckets.values():
            here = [grad.to(group.device) for grad in grads]  # loss_fn's weights are never placed
            in_place = len(grads) == 1 and here[0] is grads[0] and grads[0].is_contiguous()
            flat = grads[0] if in_place else torch.cat([grad.flatten() for grad in here])
            flat.div_(group.size)  # first, so that the sum cannot overflow
            wait = group.all_reduce("average gradients", flat)
            self._works.append((wait, flat, [] if in_place else grads))

    @torch.no_grad()
    def wait(self) -> Exceptions:
        while self._works:
            wait, flat, grads = self._works.pop(0)
            wait()
            pieces = flat.split([grad.numel() for grad in grads]) if grads else ()
            for grad, piece in zip(grads, pieces, strict=True):
                grad.copy_(piece.view(grad.shape))
        return {
            name: None if grad is None else True
            for name, grad in self.own.items()
            if grad is None or grad.is_sparse
        }

    def results(self, exceptions: Sequence[Exceptions | None]) -> dict[str, Tensor | None]:
        means: dict[str, Tensor | None] = {}
        for name, mean in self._dense.items():
            sparse = [(theirs or {}).get(name, False) for theirs in exceptions]
            means[name] = mean if False in sparse else mean.to_sparse(1) if True in sparse else None
        return means
