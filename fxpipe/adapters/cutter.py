"""A model as a chain of stages, for engines that pass values only between neighbours.

Our own runtime sends a value straight to each stage that reads it. Here the stages in between
relay it.
"""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.fx import Node

from fxpipe import api
from fxpipe._torch.rng import StepSeed
from fxpipe.codegen.generated import GeneratedModule
from fxpipe.codegen.segments import Segment
from fxpipe.codegen.variables import VariableNames
from fxpipe.ir.graph import info, where
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.sizes import SizePoint
from fxpipe.ir.trace import Untraced
from fxpipe.options import Options
from fxpipe.partition.constraints import cuts_matching
from fxpipe.partition.hardware.resolve import resolve_cluster
from fxpipe.partition.plan import Plan
from fxpipe.runtime.cached_program import CachedProgram
from fxpipe.runtime.call import explaining_batch_mismatch
from fxpipe.runtime.program_cache import ProgramCache

Values = dict[Any, Tensor]  # by the node or the feed that a segment knows each as


class CutOptions(TypedDict, total=False):
    """What every adapter shares with `auto_pipeline`."""

    split_at: str | Sequence[str] | None
    plan: Plan | str | os.PathLike[str] | None
    batch_axes: Mapping[str, int | None] | None


class ModelCutter:
    """Decides once where a model is cut, and cuts every later trace in the same places."""

    def __init__(
        self,
        model: nn.Module,
        example: tuple[Any, Mapping[str, Any] | None],
        stages: int | None,
        device: torch.device,
        options: CutOptions,
        for_loss: bool = False,
        loss_fn: Callable[..., Any] | None = None,
        microbatches: int | None = None,
    ) -> None:
        model = api.as_module(model)
        if unknown := options.keys() - CutOptions.__annotations__.keys():
            raise TypeError(f"An adapter has no option {min(unknown)!r}. See its signature.")
        if example[0] is None and example[1] is None:
            raise ValueError("An adapter needs a batch: pass example_args or example_kwargs.")
        # These engines have one stage a rank, and neither our recomputation nor our memory model.
        schedule = "1f1b" if for_loss else None
        fixed: Any = dict(schedule=schedule, memory_limit=2**62, recompute=False)
        chosen = Options(loss_fn=loss_fn, microbatches=microbatches, **fixed, **options)
        constraints = chosen.constraints
        pinned = (
            len(constraints.plan.stages)
            if constraints.plan
            else constraints.split_at and len(constraints.split_at) + 1
        )
        if pinned and stages not in (None, pinned):
            raise ValueError(
                f"{'plan' if constraints.plan else 'split_at'} gives {pinned} stages, and {stages} are "
                "needed. Give it that many, or leave it out."
            )
        ranks = len(constraints.plan.peak_bytes) if constraints.plan else pinned or stages or 2
        cluster = resolve_cluster([device] * ranks)
        program_cache = ProgramCache(
            model, cluster, constraints, loss_fn, dict(chosen.batch_axes or {})
        )
        self.program_cache, self._for_loss = program_cache, for_loss
        self.example = api.example_call(program_cache, *example)[0]
        if not for_loss:
            self.example = self.example.without_target()
        self.plan = constraints.plan or program_cache.plan(
            *self.trace(self.example, StepSeed()), barrier=False
        )

    def trace(self, inputs: Inputs, seed: StepSeed) -> tuple[CachedProgram, SizePoint]:
        """A program that holds for this call in the model's present mode, and the call's sizes."""
        program_cache = self.program_cache
        with explaining_batch_mismatch(inputs):
            trace, point = program_cache.traces.get(
                inputs, program_cache.loss_fn, seed, for_export=True
            )
        if isinstance(trace, Untraced):
            raise ValueError(
                f"Another engine needs the model as a graph, and there is none: {trace.reason}. "
                "auto_pipeline can run it."
            )
        if self._for_loss and trace.loss is None:
            raise ValueError(
                "The model's output is no scalar and has no `loss`. Pass labels to the model, or "
                "loss_fn to the adapter."
            )
        if trace.updates:
            raise ValueError(
                f"The model writes to its input {inputs.names[min(trace.updates)]}, which another "
                "engine cannot hand back. Clone it in the model, or use auto_pipeline."
            )
        return program_cache.program_for(trace, self._for_loss), point

    def cuts(self, variant: CachedProgram, point: SizePoint) -> tuple[int, ...]:
        return cuts_matching(self.plan, variant.costs.chain(point, 1))


class SegmentModule(nn.Module):
    """Generated code that runs on ordinary autograd, with the model's own weights."""

    def __init__(self, segment: Segment, names: VariableNames, device: torch.device) -> None:
        super().__init__()
        self._code, self._names = GeneratedModule(segment, names, device, live=False), names
        self.segment, self.stage = segment, self._code.module
        weights = segment.program.trace.weights
        self._code.bind({name: weights[name].to(device) for name in segment.weights})

    @property
    def sizes(self) -> list[str]:
        """The names of the sizes that it reads."""
        return self._code.source.sizes

    def forward(self, values: Values, sizes: Mapping[str, int]) -> Values:
        """The values that it was given, and those that it computes."""
        results = self._code([values[key] for key in self.segment.inputs], sizes)
        return values | dict(zip(self.segment.outputs, results, strict=True))


def relayed(
    stages: Sequence[Sequence[Segment]], results: Collection[Node], given: Sequence[Node] = ()
) -> list[list[Node]]:
    """For each cut, every value that exists before it and is read after it."""
    last_read = {key: i for i, parts in enumerate(stages) for part in parts for key in part.inputs}
    last_read |= dict.fromkeys(results, len(stages))
    crossing, alive = [], list(given)
    for index, parts in enumerate(stages[:-1]):
        alive += [node for part in parts for node in part.outputs]
        alive = [node for node in alive if last_read.get(node, 0) > index]
        crossing.append([*alive])
    return crossing


def place(node: Node) -> str:
    return where(info(node).module, info(node).line)


def require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ImportError(f"This adapter needs {module}: pip install 'fxpipe[{extra}]'") from None
