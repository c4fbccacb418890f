"""The run of the model's Python that belongs to a call.

Tracing or replaying runs the model's `forward` on proxies. That run writes the model's Python
state, and builds the output's objects, but its tensors get their values only after the step.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node

from fxpipe.ir.pytree import leaf_paths, unflatten, with_constants
from fxpipe.ir.sizes import SizePoint, SymbolicSize, evaluate
from fxpipe.ir.trace import Trace
from fxpipe.tracer.replay.lookup import TraceMatch


class PythonRun:
    """Holds a call's trace or replay. As a context, it undoes that run's writes on an error."""

    def __init__(self) -> None:
        self.match: TraceMatch | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: type | None, *details: object) -> None:
        if kind:
            self.undo()

    def undo(self) -> None:
        if self.match:
            self.match.undo()
            self.match = None

    def finish(self, kept: Iterable[Tensor]) -> None:
        """Gives their values to the proxies that the model has stored, and runs its prints."""
        assert self.match
        for proxy, tensor in zip(self.match.kept, kept, strict=True):
            proxy.become(tensor)
        for action in self.match.deferred:
            action()

    def output(self, trace: Trace, results: Mapping[Node, Tensor], point: SizePoint) -> Any:
        """What the model returned, with the step's results in it."""
        assert self.match and self.match.output
        sizes = {}
        if point != self.match.point:  # a replica has been replayed with other rows than its own
            leaves = zip(leaf_paths(trace.output), trace.results, strict=True)
            sizes = {
                path: evaluate(x.expr, point) for path, x in leaves if isinstance(x, SymbolicSize)
            }
        tensors = [results[leaf] for leaf in trace.results if isinstance(leaf, Node)]
        return unflatten(with_constants(self.match.output, sizes), tensors)
