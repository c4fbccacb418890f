"""Follows the rows of the batch through code as it runs on real tensors."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fxpipe.opaque.taint.aten_mode import TaintDispatchMode
from fxpipe.opaque.taint.function_mode import TaintFunctionMode
from fxpipe.opaque.taint.observations import TaintObservations


class TaintTracker(TaintObservations):
    """Tracks one run: `label` its inputs, call it inside `watching`, and then read the results'
    taints from `memory`."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        self._entry = sys._getframe(2)  # beyond this generator and `contextmanager`
        try:
            with TaintDispatchMode(self), TaintFunctionMode(self):
                yield
        finally:
            self._entry = None
        for tensor, copy in self.exposed:  # a kernel may have written it
            self.untracked |= tensor.shape != copy.shape or not tensor.detach().equal(copy)
        # If every count that Python got was zero, what it does with another has not been seen.
        self.mixes |= bool(self.lost_counts) and not any(self.lost_counts)
