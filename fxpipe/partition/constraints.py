"""The choices that the user has made, and what they mean for one graph."""

from __future__ import annotations

import difflib
from bisect import bisect_left
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from torch import nn

from fxpipe.partition.cost.chain import Chain
from fxpipe.partition.hardware.resolve import Cluster
from fxpipe.partition.parallelism import Parallelism
from fxpipe.partition.plan import Plan
from fxpipe.partition.schedule.actions import forwards_first
from fxpipe.partition.search.request import ScheduleSpec, SearchRequest


@dataclass(frozen=True)
class Constraints:
    microbatches: int | None = None
    schedule: ScheduleSpec | None = None
    split_at: tuple[str, ...] = ()
    memory_limit: int | str | None = None
    recompute: bool | None = None
    optimizer_slots: int = 2
    plan: Plan | None = None  # its choices hold, except where one of the others is set
    layers: tuple[tuple[str, ...], ...] = ()  # of each stage, from a simple split of a layer list
    rowless: tuple[str, ...] = ()  # inputs that every micro-batch may be given whole

    def check(self, model: nn.Module, cluster: Cluster) -> None:
        """Refuses at once whatever is wrong for any batch."""
        self.request(cluster)
        paths = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
        for name in self.split_at:
            if name not in paths:
                near = difflib.get_close_matches(str(name), paths, n=1, cutoff=0)
                raise ValueError(
                    f"split_at names {name!r}, which is not a module of this model."
                    + "".join(f" Did you mean {match!r}?" for match in near)
                )
        if plan := self.plan:
            plan.check({name: tuple(p.shape) for name, p in model.named_parameters()})
            if len(plan.peak_bytes) != len(cluster):
                raise ValueError(
                    f"This plan is for {len(plan.peak_bytes)} devices, not {len(cluster)}. Pass "
                    "that many devices, or make a new plan."
                )

    def parallelism(self, asked: Parallelism | None) -> Parallelism:
        """A saved plan serves any number of replicas, but it has split its weights already."""
        saved = self.plan.parallelism if self.plan else Parallelism()
        asked = asked or saved
        if self.plan and saved.tensor != asked.tensor:
            raise ValueError(
                f"This plan is for tensor_parallel={saved.tensor}, not {asked.tensor}. Pass that "
                "size, or make a new plan."
            )
        fsdp = (asked.fsdp or saved.fsdp) and asked.data > 1
        sequence = (asked.sequence or saved.sequence) and asked.tensor > 1
        return replace(asked, fsdp=fsdp, sequence=sequence)

    def request(self, cluster: Cluster) -> SearchRequest:
        """A request with these pins, which has yet to be given its chain and rows."""
        microbatches, schedule = self.microbatches, self.schedule
        if plan := self.plan:
            if schedule is None and plan.schedule != "forward":
                own = plan.schedule == "custom" and microbatches is None
                schedule = plan.actions if own else plan.schedule.replace("custom", "auto")
            if microbatches is None:
                microbatches = plan.microbatches
        return SearchRequest(
            _no_chain,
            1,
            cluster,
            backward=schedule != "forward",
            microbatches=microbatches,
            schedule=schedule,
            memory_limit=self.memory_limit,
            recompute=self.recompute,
            optimizer_slots=self.optimizer_slots,
        )

    def ready_plan(self, request: SearchRequest, units: Sequence[str]) -> Plan | None:
        """The user's plan, if it can run this call just as it is."""
        if not (plan := self.plan):
            return None
        recomputes = any(stage.recompute for stage in plan.stages)
        starts = [units.index(stage.start) for stage in plan.stages if stage.start in units]
        suits = (
            len(starts) == len(plan.stages)
            and starts == sorted(starts)
            and plan.backward == request.backward
            and plan.parallelism == request.parallelism
            and request.microbatches == plan.microbatches <= request.rows
            and request.schedule_name in ("auto", plan.schedule)
            and request.actions in (None, plan.actions)
            and (forwards_first(plan.actions) or not request.barrier)
            and request.recompute in (None, recomputes)
            and (self.memory_limit is None or max(plan.peak_bytes) <= request.limits[0])
        )
        return plan if suits else None

    def microbatch_shortfall(self, count: int, obstacle: str | None) -> str | None:
        """If the user asked for more micro-batches than `count`, says so, and why."""
        if count >= (self.microbatches or 0):
            return None
        asked = f"though microbatches={self.microbatches}"
        if count > 1:
            return f"{count} micro-batches, {asked}: the batch has only {count} rows"
        cause = obstacle or "the batch has one row, or no axis of it divides the model's work"
        return f"one micro-batch, {asked}: {cause}"

    def cuts(self, model: nn.Module, contents: Sequence[Collection[str]]) -> tuple[int, ...]:
        """Each module in `split_at` begins a stage. `contents` has the modules of each unit."""
        paths = {module: path for path, module in model.named_modules()}
        cuts: dict[int, str] = {}
        starts = [_first_layer(model, names, paths, contents) for names in self.layers]
        for name in (*self.split_at, *starts[1:]):
            cut = _first_unit(paths[model.get_submodule(name)], contents)
            if cut is None:
                problem = "computes nothing on the stages, or lies inside a module that runs whole"
            elif cut == 0:
                problem = "is where the model begins, so the stage before it would be empty"
            elif cuts.setdefault(cut, name) != name:
                problem = f"begins where {cuts[cut]!r} does, so a stage would be empty"
            else:
                continue
            raise ValueError(f"split_at names {name!r}, which {problem}. Name another module.")
        return tuple(sorted(cuts))


def cuts_matching(placement: Plan, chain: Chain) -> tuple[int, ...]:
    """Cuts of another graph of the same model that keep each unit with its weights."""
    starts = {stage.start: index for index, stage in enumerate(placement.stages)}
    homes = {name: i for i, stage in enumerate(placement.stages) for name in stage.parameters}
    earliest = [starts.get(name, 0) for name in chain.names]
    for weight in chain.weights:
        if weight.name in homes and weight.read:
            unit = weight.readers[0]
            earliest[unit] = max(earliest[unit], homes[weight.name])
    stages = list(accumulate(earliest, max))
    return tuple(bisect_left(stages, stage) for stage in range(1, len(placement.stages)))


def _first_layer(
    model: nn.Module,
    names: Sequence[str],
    paths: dict[nn.Module, str],
    contents: Sequence[Collection[str]],
) -> str:
    """Passes over layers that only hand their input on, or that ran earlier under another name."""
    for name in names:
        if paths[model.get_submodule(name)] == name and _first_unit(name, contents) is not None:
            return name
    raise ValueError(
        f"partition gives a stage layers {names[0]} to {names[-1]}, which compute nothing of their "
        "own. Give other counts, or leave partition out."
    )


def _first_unit(module: str, contents: Sequence[Collection[str]]) -> int | None:
    for unit, paths in enumerate(contents):
        if any(f"{path}.".startswith(f"{module}.") for path in paths):
            return unit
    return None


def _no_chain(microbatches: int) -> Chain:
    raise NotImplementedError
