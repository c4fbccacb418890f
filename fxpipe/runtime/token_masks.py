"""Brings a step's token masks to the host in the same wait as its guards.

Python must count the needed tokens before it can pack them. The prologue would compute the masks
only once the guards had been read, and the host would wait a second time.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe._torch.devices import Readback
from fxpipe._torch.rng import StepSeed
from fxpipe.codegen.segments import Segment
from fxpipe.comm.world import process_count
from fxpipe.ir.evaluator import NodeEvaluator, best_device
from fxpipe.ir.graph import ancestors, info, is_probed, is_random_node
from fxpipe.ir.layouts import PARTIAL_MEAN, PARTIAL_SUM
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.passes.unpad.chunked_masks import ChunkedMaskReader
from fxpipe.tracer.replay.value_guards import cannot_fail


class TokenMasks:
    """The token masks of a program's prologue, which can be computed ahead of it.

    `rest_of_prologue` is the segment to run in place of the prologue when they have been.
    """

    def __init__(self, program: Program, prologue: Segment) -> None:
        self._program = program
        computed = set(prologue.nodes)
        self._masks = [node for node in program.trace.needed.masks if node in computed]
        self._outputs = [node for node in self._masks if node in prologue.outputs]
        operands = [source for mask in self._masks for source in mask.all_input_nodes]
        self._sources = [source for source in operands if source not in self._masks]
        dense = [m.target.mask for m in self._masks if isinstance(m.target, ChunkedMaskReader)]
        self._roots = [*self._sources, *dense]  # all that the masks are computed from
        self._is_rowwise = all(map(self._follows_from_own_rows, ancestors(self._roots)))
        others = [node for node in prologue.nodes if node not in self._masks]
        outputs = [node for node in prologue.outputs if node not in self._masks]
        self.rest_of_prologue = Segment(prologue.name, others, program, outputs=outputs)

    def start(
        self,
        inputs: Sequence[Tensor],
        point: SizePoint,
        device: torch.device,
        readback: Readback,
        speculative: bool,
    ) -> dict[Node, Tensor]:
        """Starts copying the masks to the host, where they are valid after `readback.wait()`.

        An empty result leaves them to the prologue. If `speculative`, the guards may yet show that
        the model takes another branch, so only operations that cannot fail may run.
        """
        if not self._masks or not self._is_rowwise or device.type == "cpu":
            return {}
        if speculative and not all(map(cannot_fail, self._roots)):
            return {}
        trace = self._program.trace
        device = best_device(self._roots, inputs, point, device)
        values = NodeEvaluator(trace.weights, point, device, StepSeed())
        values.known.update(zip(trace.placeholders, inputs, strict=True))
        # The masks are no part of the graph, so each needs what it reads to be known already.
        for node in (*self._sources, *self._masks):
            values.known[node] = values.of(node)
        return {mask: readback.start(values.of(mask)) for mask in self._outputs}

    def _follows_from_own_rows(self, node: Node) -> bool:
        """Whether a node has the same value here as in the prologue, whatever replicas hold."""
        if not info(node).parameter_free and process_count() > 1:
            return False  # it reads a weight, which another process may hold
        batching = self._program.batching
        verdict = batching.verdicts.get(node)
        if verdict and (verdict.mixes or verdict.counts_rows or verdict.reads_row_numbers):
            return False
        is_total = batching.layouts.get(node) in (PARTIAL_SUM, PARTIAL_MEAN)
        return not (is_total or is_random_node(node) or is_probed(node) or info(node).stores)
