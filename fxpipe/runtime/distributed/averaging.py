"""Averages gradients over the replicas, once per step.

A stage's gradients set out as soon as it has done its last action, while other stages still work.
Those that may not be complete by then (a tied weight, one that the caller's own code might read)
are averaged in `.grad` when the backward pass ends. Averaging again what was averaged before leaves
it as it is.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxpipe import absent
from fxpipe import torch_internals as internals
from fxpipe.comm.groups import span
from fxpipe.runtime.compiled import Compiled
from fxpipe.runtime.distributed.dtensors import local
from fxpipe.runtime.gradients import Gradient
from fxpipe.runtime.mesh import DATA
from fxpipe.runtime.supply import Supply
from fxpipe.storage.shards import laid_out_like

if TYPE_CHECKING:
    from fxpipe.runtime.distributed.replicas import Replicas

_ALONE = 2**20  # bytes from which a gradient is reduced where it lies, and not in a bucket


class Averaging:
    def __init__(self, replicas: Replicas, compiled: Compiled, supply: Supply) -> None:
        self._replicas, self._compiled, self._supply = replicas, compiled, supply
        self._deferred = replicas.deferring
        sharding = replicas.crew.residence.sharding
        self._sharded = sharding.names if sharding else set()  # FSDP2 reduces these
        self._early: dict[int, list[str]] = {}  # by stage, in the order in which they set out
        self._started: list[tuple[list[str], _Mean]] = []

    @property
    def _catches_up(self) -> bool:
        """Whether this step also averages what earlier ones left in `.grad`."""
        return self._replicas.behind and not self._deferred

    def begin(self, whole: bool) -> Callable[[int], None]:
        """Returns what to call when a stage has done its last action. `whole`: the backward pass
        covers nothing outside the pipeline."""
        replicas, gradients = self._replicas, self._supply.gradients
        early = dict(self._complete_by_stage()) if whole and not self._deferred else {}
        notes = replicas.gather("begins backward", (self._deferred, early))
        if any(deferred != self._deferred for deferred, _ in notes):
            raise ValueError("Only some replicas are inside no_sync(). Use it alike on all.")
        self._early = early if all(theirs == early for _, theirs in notes) else {}
        waiting, done = list(self._early), set()

        def finished(stage: int) -> None:
            done.add(stage)
            while waiting and waiting[0] in done:
                names = self._early[waiting.pop(0)]
                for name in names:
                    gradients[name].collect()
                pairs = [(gradients[name].weight, self._owed(gradients[name])) for name in names]
                self._started.append((names, _Mean(replicas, pairs)))

        return finished

    def _owed(self, gradient: Gradient) -> Tensor | None:
        total, catches_up = gradient.total, self._catches_up and not gradient.in_place
        if not catches_up or (earlier := gradient.weight.grad) is None:
            return total
        gradient.replaces = True
        if total is None:
            return earlier.clone()
        return earlier + total if total.is_sparse else total.add_(earlier)

    def _complete_by_stage(self) -> Iterator[tuple[int, list[str]]]:
        compiled, supply, crew = self._compiled, self._supply, self._replicas.crew
        parts = (compiled.prologue, compiled.tail, *(stage.segment for stage in compiled.stages))
        reads = {part: dict.fromkeys(map(supply.weights.whole, part.weights)) for part in parts}
        readers = Counter(name for names in reads.values() for name in names)
        readers.update(str(n.target) for n in compiled.program.results if n.op == "get_attr")

        def is_complete(name: str) -> bool:
            gradient = supply.gradients.get(name)
            if not gradient or readers[name] > 1 or name not in crew.residence.owners:
                return False
            in_time = not self._catches_up or gradient.can_add_in_place
            return in_time and name not in self._sharded

        for stage in reversed(compiled.stages):
            if stage.rank == crew.rank:
                yield stage.index, list(filter(is_complete, reads[stage.segment]))

    def finish(self) -> None:
        gradients, started, self._started = self._supply.gradients, self._started, []
        for names, mean in started:
            for name, total in zip(names, mean.wait(), strict=True):
                gradients[name].total = total
        if self._deferred:
            self._replicas.behind = True
        else:
            internals.after_backward(self._average_the_rest)

    def _average_the_rest(self) -> None:
        replicas, crew = self._replicas, self._replicas.crew
        weights: dict[str, Tensor] = dict(crew.residence.model.named_parameters())
        traced = self._compiled.program.trace.weights.items()  # has those of loss_fn too
        weights |= {n: w for n, w in traced if n not in weights and w.is_leaf}
        done = {
            *self._sharded,
            *(name for names in self._early.values() for name in names),
        }
        rest = [
            weight
            for name, weight in weights.items()
            if weight.requires_grad and name not in done and not absent.is_absent(weight)
        ]
        with crew.guarded(), torch.no_grad():
            pairs = [(local(w), None if w.grad is None else local(w.grad)) for w in rest]
            for weight, (_, own), mean in zip(
                rest, pairs, _Mean(replicas, pairs).wait(), strict=True
            ):
                if mean is not None and mean is not own:
                    weight.grad = laid_out_like(weight, mean)
        replicas.behind = False


class _Mean:
    """All-reduces under way. A replica may lack a gradient that others have, as with experts."""

    def __init__(self, replicas: Replicas, pairs: Sequence[tuple[Tensor, Tensor | None]]) -> None:
        crew, self._replicas = replicas.crew, replicas
        self._own = [grad for _, grad in pairs]
        self._dense = [
            torch.zeros_like(weight, requires_grad=False) if grad is None else grad.to_dense()
            for weight, grad in pairs
        ]
        buckets: dict[Any, list[Tensor]] = {}
        for index, grad in enumerate(self._dense):
            buckets.setdefault(index if grad.nbytes >= _ALONE else grad.dtype, []).append(grad)
        group, count = crew.group(DATA), len(replicas.team)
        self._works = []
        for grads in buckets.values():
            here = [grad.to(crew.device) for grad in grads]  # loss_fn's weights are never placed
            in_place = len(grads) == 1 and here[0] is grads[0] and grads[0].is_contiguous()
            flat = grads[0] if in_place else torch.cat([grad.flatten() for grad in here])
            work = group.allreduce([flat.div_(count)])  # divided first, so that it cannot overflow
            self._works.append((work, flat, [] if in_place else grads))

    def wait(self) -> list[Tensor | None]:
        replicas, operator = self._replicas, self._replicas.crew.world.operator
        kinds = [grad if grad is None else grad.is_sparse for grad in self._own]
        found = replicas.gather("averages gradients", kinds)
        peer = replicas.team[replicas.index - 1]
        for work, flat, grads in self._works:
            limit = [span(operator.timeout)] if flat.is_cpu else []
            operator.attend("average gradients", peer, flat.nbytes, work.wait, *limit)
            pieces = flat.split([grad.numel() for grad in grads]) if grads else ()
            for grad, piece in zip(grads, pieces, strict=True):
                grad.copy_(piece.view(grad.shape))
        means: list[Tensor | None] = []
        for mean, *sparse in zip(self._dense, *found, strict=True):
            means.append(mean if False in sparse else mean.to_sparse(1) if True in sparse else None)
        return means
