"""Runs a call once under taint tracking, and checks the taints of its results and gradients."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.fx import Node

from fxpipe.ir.graph import reachable
from fxpipe.ir.layouts import BatchLayout, BatchShard
from fxpipe.ir.pytree import flatten
from fxpipe.ir.sizes import evaluate
from fxpipe.opaque.row_experiment import RowExperiment
from fxpipe.opaque.taint.bits import (
    MIXED,
    POSITION,
    ROWS,
    STATISTIC,
    TOTAL,
    UNKNOWN,
    Taint,
    bits_of,
    of_rows,
    uniform,
)
from fxpipe.opaque.taint.observations import ForcedPath
from fxpipe.opaque.taint.tracker import TaintTracker


class TrackedRun:
    """One path through a call's code. The constructor makes the run."""

    def __init__(
        self, experiment: RowExperiment, inputs: dict[Node, Tensor], forced: ForcedPath
    ) -> None:
        self._experiment = experiment
        self.tracker = TaintTracker(forced)
        self.independent: list[bool] = []  # for each output
        # Copies of the outputs, and then of the written inputs and the gradients.
        self.results: list[tuple[Tensor, Taint]] = []
        self.error: BaseException | None = None
        run = experiment.run(inputs, wrapper=self._catching_errors)
        self.effects: set[Hashable] = {*run.state_writes, *run.mutated_tensors}
        if run.has_external_effects:
            self.effects.add("external")

    def _catching_errors(self, tensors: dict[Node, Tensor], call: Callable[[], Any]) -> None:
        try:
            self._track(tensors, call)
        except (Exception, SystemExit) as error:
            self.error = error

    def _track(self, tensors: dict[Node, Tensor], call: Callable[[], Any]) -> None:
        experiment, tracker = self._experiment, self.tracker
        operands = [(tensor, experiment.operands[node]) for node, tensor in tensors.items()]
        for tensor, layout in operands:
            if isinstance(layout, BatchShard):
                tracker.label(tensor, self._own_rows(tensor, layout))
        differentiated = experiment.differentiated(tensors)
        sources = [(tensor, layout) for tensor, layout in operands if tensor in differentiated]
        # Both are taken now, since the call may write its inputs in place.
        edges = [get_gradient_edge(tensor) for tensor, _ in sources]
        input_nodes = {tensor.grad_fn for tensor, _ in operands}

        with tracker.watching():
            result = call()
        outputs = list(zip(flatten(result)[0], experiment.outputs, strict=True))
        independent = [self._check(tensor, layout) for tensor, layout in outputs]
        # The inputs may have been written.
        others = [self._check(t, layout) for t, layout in operands if t in tracker.memory]

        roots = [out for out, ok in zip(outputs, independent, strict=True) if ok and out[0].grad_fn]
        is_custom = tracker.has_hooks or _has_custom_backward([t for t, _ in roots], input_nodes)
        if sources and roots and is_custom and not tracker.forced.selects_all:
            for gradient, (_, layout) in zip(self._backward(roots, edges), sources, strict=True):
                if gradient is not None:
                    others.append(self._check(gradient, layout, is_gradient=True))
        tracker.mixes |= not all(others)
        self.independent = independent

    def _backward(
        self, roots: Sequence[tuple[Tensor, BatchLayout]], edges: list[GradientEdge]
    ) -> Sequence[Tensor | None]:
        """Tracks the backward pass. Built-in derivatives treat rows as their operations do, but a
        custom one can do anything."""
        generator = torch.Generator().manual_seed(0)
        grad_outputs = []
        for output, layout in roots:
            grad = torch.randn(output.shape, generator=generator).to(output)
            has_rows = isinstance(layout, BatchShard)
            self.tracker.memory[grad] = self._own_rows(output, layout) if has_rows else TOTAL
            grad_outputs.append(grad)
        # Given edges for tensors, `grad` leaves torch function modes on.
        starts = [get_gradient_edge(output) for output, _ in roots]
        with self.tracker.watching():
            return torch.autograd.grad(starts, edges, grad_outputs, allow_unused=True)

    def _own_rows(self, tensor: Tensor, layout: BatchLayout) -> Taint:
        """For each element, the bit of the row that it belongs to."""
        if not isinstance(layout, BatchShard):
            return uniform(0, ())
        rows = self._experiment.rows
        outer = round(evaluate(layout.outer, self._experiment.point))
        inner = tensor.shape[layout.axis] // (outer * rows)
        line = np.tile(of_rows(rows).repeat(inner), outer)
        return line.reshape(-1, *[1] * (tensor.dim() - 1 - layout.axis))

    def _check(self, tensor: Tensor, layout: BatchLayout, is_gradient: bool = False) -> bool:
        """Adds a tensor to `results`. Returns whether each element depends on its own row alone."""
        if tensor.layout != torch.strided:
            self.tracker.untracked = True
            return True
        taint = self.tracker.memory[tensor]
        found, has_rows = bits_of(taint), isinstance(layout, BatchShard)
        self.results.append((tensor.detach().clone(), taint.copy()))
        # Rows that depend on nothing have been computed by untracked code.
        self.tracker.untracked |= bool(found & UNKNOWN or (has_rows and not found & ROWS))
        if is_gradient and not has_rows:
            return not found & (MIXED | POSITION)
        other_rows = taint & ROWS & ~self._own_rows(tensor, layout)
        return not (found & (STATISTIC | POSITION) or other_rows.any())


def _has_custom_backward(outputs: Sequence[Tensor], input_nodes: set[Any]) -> bool:
    """Whether a custom autograd function, in Python or C++, lies between inputs and outputs."""

    def sources(node: Any) -> list[Any]:
        if node in input_nodes:
            return []
        return [source for source, _ in node.next_functions if source]

    nodes: set[Any] = reachable((output.grad_fn for output in outputs), sources)
    return any(isinstance(node, BackwardCFunction) or "CppNode" in node.name() for node in nodes)
