"""The stages as modules that another engine trains: what torch's and DeepSpeed's adapters share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from fxpipe._torch.export_support import group_at
from fxpipe._torch.rng import StepSeed, reseeded
from fxpipe.adapters.chained_batch import ChainedBatch, ChainedProgram
from fxpipe.adapters.cutter import ModelCutter, source_of
from fxpipe.adapters.messages import EngineMessage
from fxpipe.ir.graph import has_effects
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.runtime.cached_program import CachedProgram
from fxpipe.runtime.consistency import batch_digest


class TrainingAdapter:
    """One rank's view of a cut model, and of the batch that its stages are working on.

    All ranks construct it together, and call `set_batch` together before each step. Each keeps the
    whole model, and trains only its own stages' weights. A `group` argument is the process group of
    one pipeline's ranks; None means the whole job.
    """

    batch: ChainedBatch

    def __init__(self, cutter: ModelCutter, device: torch.device) -> None:
        self.model = cutter.model
        self.device = device
        self._cutter = cutter
        # Each rank has timed the model for itself, and all must cut it alike.
        shared: list[Any] = [cutter.plan, torch.initial_seed()]
        dist.broadcast_object_list(shared, 0, device=device)
        cutter.plan, self._seed = shared
        self.plan = cutter.plan
        self._steps = 0
        self._chains: WeakKeyDictionary[CachedProgram, ChainedProgram] = WeakKeyDictionary()

        self.weights = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        self._dtypes = {name: weight.dtype for name, weight in self.weights.items()}
        example, _ = self._chain(cutter.example, StepSeed())
        self.microbatch_obstacle = _microbatch_obstacle(example.program)  # for the example
        self.holders = example.readers()  # the stages that hold each weight
        for index, stage in enumerate(self.plan.stages):
            for name in (*stage.parameters, *stage.buffers):
                self.holders.setdefault(name, [index])

    def stage(self, index: int) -> EngineStage:
        """Makes a stage's module. Its weights move to this rank's device, as the same objects."""
        held = {name: w for name, w in self.weights.items() if index in self.holders[name]}
        for weight in held.values():
            weight.data = weight.data.to(self.device)
        return EngineStage(self, index, held)

    @property
    def tied(self) -> dict[str, list[int]]:
        """The parameters that several stages hold, whose gradients the engine must add up."""
        names = (name for name, _ in self.model.named_parameters())
        return {name: self.holders[name] for name in names if len(self.holders[name]) > 1}

    def set_batch(
        self,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        target: Any,
        count: int,
        group: dist.ProcessGroup | None = None,
    ) -> None:
        """Makes this the batch that the stages work on, in `count` micro-batches."""
        inputs = self._cutter.cache.training_inputs(args, kwargs, target)
        seed = StepSeed()
        self._check_dtypes()
        self._check_inputs(inputs, group)
        self._steps += 1
        first_rank = dist.get_process_group_ranks(group or dist.group.WORLD)[0]
        # A random operation in the prologue, such as a mask, must be the same on all these ranks.
        with reseeded(self.device, hash((self._seed, self._steps, first_rank))):
            chain, point = self._chain(inputs, seed)
            self._check_chain(chain, count)
            self.batch = ChainedBatch(chain, point, inputs.tensors, count, seed)

    def full_state_dict(
        self, stage_ranks: Sequence[int], group: dist.ProcessGroup | None = None
    ) -> dict[str, Any]:
        """Brings the whole model up to date on every rank, and returns its state on the CPU."""
        for name, weight in self.weights.items():
            latest = weight.detach().to(self.device).contiguous()
            dist.broadcast(latest, stage_ranks[self.holders[name][0]], group)
            weight.detach().copy_(latest)
        state = self.model.state_dict()
        state.update({key: item.cpu() for key, item in state.items() if isinstance(item, Tensor)})
        return state

    def _chain(self, inputs: Inputs, seed: StepSeed) -> tuple[ChainedProgram, SizePoint]:
        cached, point = self._cutter.trace(inputs, seed)
        if cached not in self._chains:
            cuts = self._cutter.cuts(cached, point)
            self._chains[cached] = ChainedProgram(cached.program, cuts, self.device)
        return self._chains[cached], point

    def _check_dtypes(self) -> None:
        for name, dtype in self._dtypes.items():
            if self.weights[name].dtype != dtype:
                raise ValueError(
                    f"{name} was {dtype} when the model was split, and is now "
                    f"{self.weights[name].dtype}. Convert the model before you split it."
                )

    def _check_inputs(self, inputs: Inputs, group: dist.ProcessGroup | None) -> None:
        for name, tensor in zip(inputs.names, inputs.tensors, strict=True):
            if tensor.requires_grad:
                raise ValueError(
                    f"{name} requires gradients, which another engine does not hand back. Detach "
                    "it, or make what computes it a part of the model."
                )
        digest = batch_digest(inputs)
        extremes = torch.tensor([digest, -digest], device=self.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, group)
        if extremes.sum():  # the largest digest less the smallest
            raise ValueError(
                "The ranks of this pipeline were given different batches. An unseeded shuffle is "
                "the usual cause: call torch.manual_seed with one number on every rank."
            )

    def _check_chain(self, chain: ChainedProgram, count: int) -> None:
        if count > 1 and (obstacle := _microbatch_obstacle(chain.program)):
            raise ValueError(
                f"{count} micro-batches would change the result on this engine: {obstacle}. Use "
                "one micro-batch, or auto_pipeline."
            )
        for name, readers in chain.readers().items():
            if name in self.weights and (lacking := set(readers) - set(self.holders[name])):
                raise ValueError(
                    f"For this batch, stage {min(lacking)} needs {name}, which it did not for "
                    "the example. Split the model with an example like this batch."
                )


class EngineStage(nn.Module):
    """The module that an engine runs for one stage. Its weights have the model's own names."""

    def __init__(self, adapter: TrainingAdapter, index: int, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._adapter = adapter
        self._index = index
        for name, weight in weights.items():
            path, _, key = name.rpartition(".")
            if isinstance(weight, nn.Parameter):
                group_at(self, path).register_parameter(key, weight)
            else:
                group_at(self, path).register_buffer(key, weight)

    def forward(self, *message: Any) -> EngineMessage | Tensor:
        """Takes a message as several arguments or as one tuple, since engines differ."""
        message = message[0] if isinstance(message[0], tuple) else message
        # Generated code turns autocast on just where it was on during tracing.
        with torch.autocast(self._adapter.device.type, enabled=False):
            return self._adapter.batch.run(self._index, message)


def _microbatch_obstacle(program: Program) -> str | None:
    """Why another engine can give this program only one micro-batch, or None."""
    if program.obstacle and not (program.divisible and program.per_microbatch):
        return program.obstacle
    if stateful := next(filter(has_effects, program.tail), None):
        return f"{source_of(stateful)} updates its state from the whole batch"
    return None if program.linear else "the loss is no sum over rows, so it needs them all"
