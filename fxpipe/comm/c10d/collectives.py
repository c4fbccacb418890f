"""Collectives on a process group, which time out and are logged as messages are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fxpipe.comm.c10d import process_groups
from fxpipe.comm.c10d.process_groups import TorchGroup
from fxpipe.comm.channel import WaitTracker

# Torch has renamed these two.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Collectives:
    """Implements the collectives of a `DistributedGroup`. For gloo it copies through the host.

    `ranks` has each member's number in the job. `after_wait` is as in `Channel`.
    """

    def __init__(
        self,
        process_group: TorchGroup,
        ranks: Sequence[int],
        tracker: WaitTracker,
        after_wait: Callable[[int], None] | None,
    ) -> None:
        self.process_group = process_group
        self.on_host = process_groups.is_gloo(process_group)
        self._size = len(ranks)
        self._index = ranks.index(tracker.rank)
        self.neighbour = ranks[self._index - 1]  # is blamed if a collective does not end
        self._tracker = tracker
        self._after_wait = after_wait

    def all_reduce(self, what: str, tensor: Tensor, largest: bool = False) -> Callable[[], None]:
        op = dist.ReduceOp.MAX if largest else dist.ReduceOp.SUM
        return self._start(what, partial(dist.all_reduce, op=op), tensor)

    def all_gather(self, what: str, output: Tensor, tensor: Tensor) -> None:
        self._start(what, _all_gather, output.view(-1), tensor.view(-1))()

    def reduce_scatter(self, what: str, output: Tensor, tensor: Tensor) -> None:
        if not self.on_host:
            self._start(what, _reduce_scatter, output.view(-1), tensor.view(-1))()
            return
        total = tensor.clone()  # gloo's reduce-scatter is an all-reduce anyway
        self.all_reduce(what, total)()
        output.view(-1).copy_(total.view(self._size, -1)[self._index])

    def abort(self) -> None:
        process_groups.abort(self.process_group)

    def _start(
        self, what: str, collective: Callable[..., Any], *tensors: Tensor
    ) -> Callable[[], None]:
        """Starts a collective whose result goes to the first tensor. Returns the wait for it."""
        tracker = self._tracker
        output = tensors[0]
        staged = [tensor.cpu() if self.on_host else tensor for tensor in tensors]
        launch = partial(collective, *staged, group=self.process_group, async_op=True)
        work = tracker.timed_call(what, self.neighbour, None, launch)

        def wait() -> None:
            # On an accelerator only the stream waits; given a timeout, the host would too.
            limit = [process_groups.as_timedelta(tracker.timeout)] if self.on_host else []
            tracker.timed_call(what, self.neighbour, output.nbytes, work.wait, *limit)
            if staged[0] is not output:
                with torch.no_grad():
                    output.copy_(staged[0])
            if self._after_wait:
                self._after_wait(self.neighbour)

        return wait
