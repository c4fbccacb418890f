"""Collectives that wait, time out and are logged as messages are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fxpipe.comm.c10d import process_groups
from fxpipe.comm.channel import WaitTracker

Wait = Callable[[], None]
# Torch has renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Collectives:
    """The ranks along one axis of the mesh. All tensors are contiguous; `what` is for the log."""

    def __init__(
        self,
        backend: Any,
        ranks: Sequence[int],
        operator: WaitTracker,
        on_wait: Callable[[int], None] | None,
    ) -> None:
        self.backend, self.ranks, self.index = backend, ranks, ranks.index(operator.rank)
        self.neighbour = ranks[self.index - 1]  # is blamed if a collective does not end
        self.on_host = process_groups.is_gloo(backend)
        self._operator, self._on_wait = operator, on_wait

    def all_reduce(self, what: str, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Wait:
        """Starts reducing `tensor` in place, and returns the function that waits for that."""
        return self._start(what, partial(dist.all_reduce, op=op), tensor)

    def all_gather(self, what: str, whole: Tensor, part: Tensor) -> None:
        self._start(what, _all_gather, whole.view(-1), part.view(-1))()

    def reduce_scatter(self, what: str, part: Tensor, whole: Tensor) -> None:
        """Sums `whole` over the ranks, and gives each its part."""
        if not self.on_host:
            self._start(what, _reduce_scatter, part.view(-1), whole.view(-1))()
            return
        total = whole.clone()  # gloo's reduce-scatter is an all-reduce anyway
        self.all_reduce(what, total)()
        part.view(-1).copy_(total.view(len(self.ranks), -1)[self.index])

    def _start(self, what: str, collective: Callable[..., Any], *tensors: Tensor) -> Wait:
        """The first tensor gets the result."""
        operator, peer, result = self._operator, self.neighbour, tensors[0]
        staged = [tensor.cpu() if self.on_host else tensor for tensor in tensors]
        launch = partial(collective, *staged, group=self.backend, async_op=True)
        work = operator.attend(what, peer, None, launch)

        def wait() -> None:
            # On an accelerator only the stream waits; given a timeout, the host would too.
            limit = [process_groups.as_timedelta(operator.timeout)] if self.on_host else []
            operator.attend(what, peer, result.nbytes, work.wait, *limit)
            if staged[0] is not result:
                with torch.no_grad():
                    result.copy_(staged[0])
            if self._on_wait:
                self._on_wait(peer)

        return wait
