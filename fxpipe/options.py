"""The options that `auto_pipeline` and `make_plan` share. docs/reference.md says more of each."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

from fxpipe._text import did_you_mean
from fxpipe.partition.constraints import Constraints
from fxpipe.partition.hardware.resolve import Devices
from fxpipe.partition.plan import Plan
from fxpipe.partition.search.request import ScheduleSpec
from fxpipe.passes.tensor_parallel.tp_plan import TensorPlan
from fxpipe.storage.loading.stored_weights import Weights, WeightSource

PlanSource = Plan | Mapping[str, Any] | str | os.PathLike[str]  # or its dictionary, JSON or file


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of the entry points. Comments give the meaning or the default."""

    devices: Devices = None  # every accelerator; the ranks under torchrun; else two CPU workers
    loss_fn: Callable[..., Any] | None = None  # the output's `loss`, or a scalar output
    batch_axes: Mapping[str, int | None] | None = None  # inferred
    weights: Weights | WeightSource | None = None  # the model's own, or else its initialisers'

    # Each of these pins one choice, and the planner makes the others.
    microbatches: int | None = None
    schedule: ScheduleSpec | None = None
    split_at: str | Sequence[str] | None = None
    partition: str | Sequence[int] | None = None  # for a list of layers
    recompute: bool | None = None
    memory_limit: int | str | None = None
    optimizer_slots: int = 2  # tensors of optimizer state per trained weight
    plan: PlanSource | None = None

    # How the processes of a job are arranged. By default they form one pipeline.
    pipeline_parallel: int | None = None
    data_parallel: int | None = None
    tensor_parallel: int | None = None
    mesh: Any = None  # a DeviceMesh, in place of the three sizes
    fsdp: bool = False  # replicas share out the weights, gradients and optimizer state
    tp_plan: TensorPlan = None  # module patterns and their styles; the model's own
    sequence_parallel: bool = False  # tensor ranks also divide the tokens, around the norms

    compile: bool = False  # run each stage through torch.compile
    timeout: float = 600.0  # seconds for which a rank waits on a silent peer
    backend: str | None = None  # "in-process", or "processes" under torchrun
    copy_at_cuts: bool = False  # copy what crosses a cut even within one device

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        """Like `Options(**given)`, with a helpful error for a misspelt name."""
        names = [field.name for field in fields(cls)]
        for name in given.keys() - names:
            hint = did_you_mean(name, names, show=str) or f" The options are {', '.join(names)}."
            raise TypeError(f"There is no option {name!r}.{hint}")
        return cls(**given)

    def __post_init__(self) -> None:
        if not self.timeout > 0:
            raise ValueError(f"timeout={self.timeout!r}: give a positive number of seconds.")
        if self.loss_fn is not None and not callable(self.loss_fn):
            raise TypeError(
                f"loss_fn={self.loss_fn!r} is no function. Pass one that takes the output."
            )
        if not isinstance(self.compile, bool):
            raise TypeError(f"compile={self.compile!r}: pass True or False.")
        if self.mesh is not None and any(self.sizes):
            raise ValueError("mesh and the parallel sizes both arrange the ranks. Pass only one.")

    @property
    def sizes(self) -> tuple[int | None, int | None, int | None]:
        """The pipeline, data and tensor sizes. If none is given, they are the saved plan's."""
        given = self.pipeline_parallel, self.data_parallel, self.tensor_parallel
        plan = None if any(given) or self.mesh is not None else self.constraints.plan
        if plan and plan.parallelism.copies > 1:
            return plan.pipeline_parallel, plan.data_parallel, plan.tensor_parallel
        return given

    @cached_property
    def constraints(self) -> Constraints:
        """The choices that the user has made for the planner."""
        plan = _read_plan(self.plan)
        names = (self.split_at,) if isinstance(self.split_at, str) else tuple(self.split_at or ())
        cut_options = {"plan": plan, "split_at": names, "partition": self.partition is not None}
        given = [name for name, item in cut_options.items() if item]
        if len(given) > 1:
            raise ValueError(f"{given[0]} and {given[1]} both say where to cut. Pass one of them.")
        rowless = [name for name, axis in (self.batch_axes or {}).items() if axis is None]
        return Constraints(
            microbatches=self.microbatches,
            schedule=self.schedule,
            memory_limit=self.memory_limit,
            recompute=self.recompute,
            optimizer_slots=self.optimizer_slots,
            split_at=names,
            plan=plan,
            rowless=tuple(rowless),
        )


def _read_plan(source: PlanSource | None) -> Plan | None:
    if source is None or isinstance(source, Plan):
        return source
    if isinstance(source, Mapping):
        return Plan.from_dict(dict(source))
    if isinstance(source, str) and source.lstrip().startswith("{"):
        return Plan.from_json(source)
    return Plan.load(source)
