"""Runs one batch's micro-batches through chained stages, to the unsplit model's loss.

Every rank gets the whole batch, and runs the prologue and divides its results as the runtime does.
The last stage also runs the tail, once for each micro-batch. An engine averages the micro-batches'
losses, so each one's totals are scaled such that, for a loss that is linear in them, this average
is the whole batch's loss.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
from torch import Tensor

from fxpipe import ops
from fxpipe._torch.devices import device_guard
from fxpipe._torch.rng import StepSeed
from fxpipe.adapters.chain import SegmentModule, Values, crossing_values
from fxpipe.adapters.cutter import source_of
from fxpipe.adapters.messages import EngineMessage, MessageFormat
from fxpipe.ir.graph import has_effects, value
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.runtime.microbatches import Microbatches
from fxpipe.runtime.staged_program import StagedProgram


class ChainedProgram:
    """A program, cut into stages of which each gets all its values from the one before."""

    def __init__(self, program: Program, cuts: Sequence[int], device: torch.device) -> None:
        if stateful := next(filter(has_effects, program.prologue), None):
            raise ValueError(
                f"{source_of(stateful)} updates its own state once a step, which another engine "
                "has no place for. auto_pipeline can train it."
            )
        assert program.loss
        self.program = program
        self.device = device
        self.staged = StagedProgram(program, cuts, [0] * (len(cuts) + 1), [device])
        self.stages = [[stage.segment] for stage in self.staged.stages]
        self.stages[-1].append(self.staged.tail)
        self.crossing = crossing_values(self.stages, [program.loss])
        metas = [value(node) for nodes in self.crossing for node in nodes]
        dtypes = {meta.dtype for meta in metas if meta.requires_grad} or {torch.float32}
        self.message_dtype = reduce(torch.promote_types, dtypes)
        self.loss_dtype = value(program.loss).dtype
        self._modules: dict[int, list[SegmentModule]] = {}

    def readers(self) -> dict[str, list[int]]:
        """The stages that read each weight."""
        found: dict[str, list[int]] = {}
        for index, parts in enumerate(self.stages):
            for name in dict.fromkeys(name for part in parts for name in part.weights):
                found.setdefault(name, []).append(index)
        return found

    def modules(self, stage: int) -> list[SegmentModule]:
        """A stage's code, and after the last stage's, the tail's. A rank generates only its own."""
        if stage not in self._modules:
            self._modules[stage] = [
                SegmentModule(part, self.staged.names, self.device) for part in self.stages[stage]
            ]
        return self._modules[stage]


class ChainedBatch:
    """One step's `count` micro-batches. If rows are too few, the first repeats, with weight 0."""

    def __init__(
        self,
        chain: ChainedProgram,
        point: SizePoint,
        tensors: Sequence[Tensor],
        count: int,
        seed: StepSeed,
    ) -> None:
        rows = Microbatches.even(chain.program, point, 1).total
        if rows < count and chain.program.stateful:
            raise ValueError(
                f"A batch of {rows} rows cannot fill {count} micro-batches. Drop the last batch of "
                "each epoch, or use fewer micro-batches."
            )
        self.chain = chain
        self._count = count
        self._point = point
        self._microbatches = Microbatches.even(chain.program, point, min(count, rows))
        self.formats = [  # of each cut
            MessageFormat(nodes, chain.message_dtype, point, self._microbatches.points[0])
            for nodes in chain.crossing
        ]
        whole = self._run_prologue(tensors, seed)
        feeds = {feed: whole[feed.node] for parts in chain.stages for feed in parts[0].feeds}
        self._feeds = self._microbatches.split(feeds)
        self._tail_inputs = {node: whole[node] for node in chain.staged.tail.reads if node in whole}

    def _run_prologue(self, tensors: Sequence[Tensor], seed: StepSeed) -> Values:
        """The inputs and the prologue's results, for the whole batch."""
        staged, device = self.chain.staged, self.chain.device
        trace = staged.program.trace
        # A copy has no gaps, as the trace assumed.
        copies = (tensor.to(device, copy=True) for tensor in tensors)
        values: Values = dict(zip(trace.placeholders, copies, strict=True))
        prologue = staged.prologue
        code = staged.code(prologue, device)
        with (
            code.bound({name: trace.weights[name].to(device) for name in prologue.weights}),
            device_guard(device),
            torch.autocast(device.type, enabled=False),
            ops.use_context(ops.StageContext(seed, device)),
        ):
            results = code([values[node] for node in prologue.reads], self._sizes(self._point))
        return values | dict(zip(prologue.outputs, results, strict=True))

    def run(self, stage: int, message: EngineMessage) -> EngineMessage | Tensor:
        """Runs a stage's forward pass. Returns the next stage's message, or at last the loss."""
        chain = self.chain
        number = int(message[-1])
        is_repeat = number >= self._microbatches.count
        index = 0 if is_repeat else number
        point = self._microbatches.points[index]
        values: Values = {feed: pieces[index] for feed, pieces in self._feeds.items()}
        if stage == 0:
            anchor = torch.zeros(1, dtype=chain.message_dtype, device=chain.device)
            anchor.requires_grad_()
        else:
            received, anchor = self.formats[stage - 1].unpack(message, point)
            values |= received
        body, *tail = chain.modules(stage)
        values = body(values, self._sizes(point))
        if not tail:
            return self.formats[stage].pack(values, anchor, message[-1])
        if self._count > 1:
            for node in chain.program.loss_terms:
                weights = self._microbatches.weights(chain.program.layout(node))
                values[node] = values[node] * (0 if is_repeat else weights[index] * self._count)
        loss = tail[0](values | self._tail_inputs, self._sizes(self._point))[chain.program.loss]
        return (loss + anchor.to(loss.dtype)).reshape(())

    def _sizes(self, point: SizePoint) -> dict[str, int]:
        return self.chain.staged.sizes(point, self._microbatches.total)
