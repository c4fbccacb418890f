"""What every adapter begins with: tracing a model as one graph, and deciding where to cut it."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, TypedDict

import torch
from torch import nn
from torch.fx import Node

from fxpipe import api
from fxpipe._torch.rng import StepSeed
from fxpipe.ir.graph import info, where
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.sizes import SizePoint
from fxpipe.ir.trace import Untraced
from fxpipe.options import Options
from fxpipe.partition.constraints import Constraints, cuts_matching
from fxpipe.partition.hardware.resolve import resolve_cluster
from fxpipe.partition.plan import Plan
from fxpipe.runtime.cached_program import CachedProgram
from fxpipe.runtime.call import explaining_batch_mismatch
from fxpipe.runtime.program_cache import ProgramCache

_DEFAULT_STAGES = 2


class CutOptions(TypedDict, total=False):
    """What every adapter shares with `auto_pipeline`."""

    split_at: str | Sequence[str] | None
    plan: Plan | str | os.PathLike[str] | None
    batch_axes: Mapping[str, int | None] | None


class ModelCutter:
    """Decides once where a model is cut, and cuts every later trace in the same places.

    `example` holds the example's args and kwargs. `for_loss` plans for training, and otherwise for
    inference.
    """

    def __init__(
        self,
        model: nn.Module,
        example: tuple[Any, Mapping[str, Any] | None],
        stages: int | None,
        device: torch.device,
        options: CutOptions,
        *,
        for_loss: bool = False,
        loss_fn: Callable[..., Any] | None = None,
        microbatches: int | None = None,
    ) -> None:
        self.model = api.as_module(model)
        self._for_loss = for_loss
        if unknown := options.keys() - CutOptions.__annotations__.keys():
            raise TypeError(f"An adapter has no option {min(unknown)!r}. See its signature.")
        if example[0] is None and example[1] is None:
            raise ValueError("An adapter needs a batch: pass example_args or example_kwargs.")
        # These engines have one stage a rank, and neither our recomputation nor our memory model.
        chosen = Options(
            loss_fn=loss_fn,
            microbatches=microbatches,
            schedule="1f1b" if for_loss else None,
            memory_limit=2**62,
            recompute=False,
            **options,
        )
        cluster = resolve_cluster([device] * _rank_count(chosen.constraints, stages))
        batch_axes = dict(chosen.batch_axes or {})
        self.cache = ProgramCache(self.model, cluster, chosen.constraints, loss_fn, batch_axes)
        self.example, _ = api.example_call(self.cache, *example)
        if not for_loss:
            self.example = self.example.without_target()
        self.plan = chosen.constraints.plan or self._plan()

    def _plan(self) -> Plan:
        cached, point = self.trace(self.example, StepSeed())
        return self.cache.plan(cached, point, barrier=False)

    def trace(self, inputs: Inputs, seed: StepSeed) -> tuple[CachedProgram, SizePoint]:
        """A program that holds for this call in the model's present mode, and the call's sizes."""
        cache = self.cache
        with explaining_batch_mismatch(inputs):
            trace, point = cache.traces.get(inputs, cache.loss_fn, seed, for_export=True)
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
        return cache.program_for(trace, self._for_loss), point

    def cuts(self, cached: CachedProgram, point: SizePoint) -> tuple[int, ...]:
        """The plan's cuts, as positions among this program's units."""
        return cuts_matching(self.plan, cached.costs.chain(point, 1))


def _rank_count(constraints: Constraints, stages: int | None) -> int:
    """How many ranks to plan for. `stages` is the number that the engine needs, if any."""
    if plan := constraints.plan:
        option, given, ranks = "plan", len(plan.stages), len(plan.peak_bytes)
    elif constraints.split_at:
        option = "split_at"
        given = ranks = len(constraints.split_at) + 1
    else:
        return stages or _DEFAULT_STAGES
    if stages not in (None, given):
        raise ValueError(
            f"{option} gives {given} stages, and {stages} are needed. Give it that many, or leave "
            "it out."
        )
    return ranks


def source_of(node: Node) -> str:
    """The module and the line that a node came from, for messages."""
    return where(info(node).module, info(node).line)


def require(module: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or says which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise ImportError(f"This adapter needs {module}: pip install 'fxpipe[{extra}]'") from None
