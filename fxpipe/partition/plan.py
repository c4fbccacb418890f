"""The planner's answer: what runs where and in what order, and what that should cost."""

from __future__ import annotations

import json
import os
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from fxpipe._torch.patches import paused_garbage_collection
from fxpipe.partition.hardware.devices import MOST_RANKS
from fxpipe.partition.json_files import parse_json, read_json
from fxpipe.partition.parallelism import Parallelism
from fxpipe.partition.plan_reader import ROUNDING, PlanFieldError, reader
from fxpipe.partition.schedule.actions import F, Schedule, recomputing_stages
from fxpipe.partition.schedule.validation import validate

FORMAT_VERSION = 2
_MOST_STAGES = 4_096


@dataclass(frozen=True)
class PlanStage:
    """One stage of a plan: a run of the model's units on one rank."""

    rank: int
    device: str
    start: str  # the name of its first unit; an empty stage has the next stage's, or "" at the end
    modules: str  # such as "transformer.h.0-3"; a block that a cut divides shows the part it holds
    parameters: list[str] = field(hash=False)  # a tied parameter is listed only where it lives
    buffers: list[str] = field(hash=False)
    recompute: bool
    seconds: float  # of computing, per micro-batch
    memory_bytes: int  # its weights and their state, and its activations at their most
    sent_bytes: int  # to other ranks, per micro-batch
    tensor_bytes: int = 0  # sent to its tensor peers, per micro-batch
    replica_bytes: int = 0  # sent to other replicas, per step


@dataclass(frozen=True)
class BlockCost:
    """As much of a block, or of a module outside the blocks, as lies in one stage."""

    module: str
    stage: int
    seconds: float  # per micro-batch
    resident_bytes: int  # weights, their gradients and state, and buffers


@dataclass(frozen=True)
class Forecast:
    """The detail behind a plan's figures, which its pictures are drawn from."""

    parts: tuple[BlockCost, ...]  # in the order in which they run
    limits: tuple[int, ...]  # the bytes that each rank may hold
    # Per rank, flat: each action's start and end in nanoseconds, and the most bytes held meanwhile.
    log: tuple[tuple[int, ...], ...]


@dataclass(frozen=True, repr=False)
class Plan:
    """How to run one model as a pipeline: its stages, their schedule, and the predicted costs.

    It prints as a table and saves as JSON. The fields' names are the JSON's keys.
    """

    stages: tuple[PlanStage, ...]
    microbatches: int
    schedule: str  # its name, or "custom"
    actions: Schedule
    step_seconds: float
    bubble: float  # the share of the step for which the average rank is idle
    peak_bytes: tuple[int, ...]  # per rank
    shapes: dict[str, tuple[int, ...]] = field(hash=False)  # of the model's parameters
    even_split_seconds: float | None = None  # the step with equally many blocks per rank, and 1F1B
    even_split_fits: bool = True
    one_rank_seconds: float | None = None  # the step on the fastest rank added, were memory no bar
    notes: tuple[str, ...] = ()
    version: int = FORMAT_VERSION
    forecast: Forecast | None = field(default=None, compare=False)  # for the pictures
    parallelism: Parallelism = field(default_factory=Parallelism)
    split_axes: dict[str, int] = field(default_factory=dict, hash=False)  # over the tensor ranks

    def __repr__(self) -> str:
        return self._draw("table")

    def _repr_html_(self) -> str:
        return self._draw("figure")

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes the table and its pictures as one self-contained page."""
        Path(path).write_text(self._draw("page"), encoding="utf-8")

    def _draw(self, form: Literal["table", "figure", "page"]) -> str:
        from fxpipe.viz import page, table  # not at the top, since they import this module

        if form == "table":
            return table.render(self)
        return page.figure(self) if form == "figure" else page.page(self)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The rank of each stage."""
        return tuple(stage.rank for stage in self.stages)

    @property
    def weight_stages(self) -> dict[str, int]:
        """The stage of each parameter."""
        return {name: i for i, stage in enumerate(self.stages) for name in stage.parameters}

    @property
    def data_parallel(self) -> int:
        return self.parallelism.data

    @property
    def tensor_parallel(self) -> int:
        return self.parallelism.tensor

    @property
    def pipeline_parallel(self) -> int:
        return len(self.peak_bytes)

    @property
    def fsdp(self) -> bool:
        return self.parallelism.fsdp

    @property
    def sequence_parallel(self) -> bool:
        return self.parallelism.sequence

    @property
    def backward(self) -> bool:
        """Whether the plan trains, as opposed to running forward passes only."""
        return any(action.kind is not F for actions in self.actions for action in actions)

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuses a model whose parameters are not the ones this plan was made for."""
        for name in {**self.shapes, **shapes}:
            if name not in shapes:
                difference = f"the model has no parameter {name!r}"
            elif name not in self.shapes:
                difference = f"the plan has no parameter {name!r}"
            elif tuple(shapes[name]) != self.shapes[name]:
                planned, found = list(self.shapes[name]), list(shapes[name])
                difference = f"{name!r} is {planned} in the plan and {found} in the model"
            else:
                continue
            raise ValueError(f"This plan is for another model: {difference}. Make a new plan.")

    def to_dict(self) -> dict[str, Any]:
        return json.loads(self.to_json())

    def to_json(self) -> str:
        """JSON with a line for each field, stage and rank, so that two plans can be compared."""
        lines = []
        for key, value in {"version": self.version, **asdict(self)}.items():
            text = json.dumps(value)
            if key in ("stages", "actions"):
                text = "[\n" + ",\n".join(f"    {json.dumps(row)}" for row in value) + "\n  ]"
            lines.append(f'  "{key}": {text}')
        return "{\n" + ",\n".join(lines) + "\n}\n"

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def from_dict(cls, data: Any) -> Plan:
        """Reads any released format. Raises ValueError for a plan that is damaged or newer."""
        version = data.get("version") if isinstance(data, dict) else None
        if type(version) is not int:
            cause = (
                "it has no version"
                if version is None
                else f"its version, {reprlib.repr(version)}, is no integer"
            )
            raise ValueError(f"This is not a plan: {cause}. Write one with Plan.save.")
        if version > FORMAT_VERSION:
            raise ValueError(
                f"This plan has format version {version}, and this fxpipe reads up to "
                f"{FORMAT_VERSION}. Upgrade fxpipe, or make the plan again."
            )
        if isinstance(stages := data.get("stages"), list) and len(stages) > _MOST_STAGES:
            raise ValueError(f"This plan has too many stages: the most is {_MOST_STAGES:,}.")
        try:
            plan: Plan = reader(cls)({"forecast": None, **_upgraded(data)})  # type: ignore[arg-type]
            plan._check_consistent()
        except PlanFieldError as error:
            raise ValueError(f"This plan is damaged; make it again. plan{error}") from None
        except ValueError as error:
            raise ValueError(f"This plan is damaged; make it again. {error}") from None
        return plan

    @classmethod
    def from_json(cls, text: str | bytes) -> Plan:
        return cls._from_source(parse_json, text)

    @classmethod
    @paused_garbage_collection()  # which would double the time for a large plan
    def _from_source(cls, parse: Callable[[Any], Any], source: Any) -> Plan:
        try:
            data = parse(source)
        except ValueError as error:
            raise ValueError(f"This is not a plan: {error}. Write one with Plan.save.") from None
        return cls.from_dict(data)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Plan:
        try:
            return cls._from_source(read_json, path)
        except ValueError as error:
            raise ValueError(f"{path}: {error}") from None

    def _check_consistent(self) -> None:
        """Refuses a plan whose fields disagree, as they may after editing by hand."""
        ranks = range(len(self.actions))
        if not self.stages or set(self.ranks) != set(ranks) or len(self.peak_bytes) != len(ranks):
            raise ValueError("Its stages, actions and peak_bytes disagree about the ranks.")
        if self.microbatches < 1:
            raise ValueError(f"It has {self.microbatches} micro-batches.")
        if self.parallelism.copies * len(ranks) > MOST_RANKS:
            raise ValueError(f"It is for too many devices: the most is {MOST_RANKS:,}.")
        if self.bubble > 1 + ROUNDING:
            raise ValueError(f"Its bubble, {self.bubble}, is more than the whole step.")
        forecast = self.forecast
        if forecast and len(forecast.log) == len(ranks):  # Otherwise the pictures ignore it.
            in_stages = all(part.stage in range(len(self.stages)) for part in forecast.parts)
            if len(forecast.limits) != len(ranks) or not in_stages:
                raise ValueError("Its forecast is for other stages or ranks.")
        validate(self.actions, self.ranks, self.microbatches, self.backward)
        if recomputing_stages(self.actions) != {
            s for s, st in enumerate(self.stages) if st.recompute
        }:
            raise ValueError("Its stages and actions disagree about which stages recompute.")
        placed = [name for stage in self.stages for name in stage.parameters]
        if sorted(placed) != sorted(self.shapes):
            raise ValueError("Its stages do not list each parameter in its shapes exactly once.")
        for name, axis in self.split_axes.items():
            shape = self.shapes.get(name, ())
            if not 0 <= axis < len(shape) or shape[axis] % self.tensor_parallel:
                raise ValueError(f"{name!r} cannot be split evenly along axis {axis}.")
        if bool(self.split_axes) != (self.tensor_parallel > 1):
            raise ValueError("Its split_axes and its tensor size disagree.")


def _upgraded(data: dict[str, Any]) -> dict[str, Any]:
    """`data` in the current format. Format 1 had no data or tensor parallelism."""
    if data["version"] < 1:
        raise ValueError(f"There is no format version {data['version']}.")
    if data["version"] == FORMAT_VERSION or not isinstance(data.get("stages"), list):
        return data
    added = {"tensor_bytes": 0, "replica_bytes": 0}
    return data | {
        "version": FORMAT_VERSION,
        "stages": [stage | added if isinstance(stage, dict) else stage for stage in data["stages"]],
        "parallelism": asdict(Parallelism()),
        "split_axes": {},
    }
