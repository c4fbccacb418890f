"""The decisions that the user has made for the planner, and what they mean for one graph."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields, replace
from itertools import accumulate

from torch import nn

from fxpipe._text import did_you_mean
from fxpipe.partition.cost.chain import Chain
from fxpipe.partition.hardware.devices import Cluster
from fxpipe.partition.parallelism import Parallelism
from fxpipe.partition.plan import Plan
from fxpipe.partition.schedule.actions import forwards_first, placement_and_microbatches
from fxpipe.partition.schedule.named import canonical_name
from fxpipe.partition.search.request import ScheduleSpec, SearchOptions, SearchRequest


@dataclass(frozen=True, kw_only=True)
class Constraints(SearchOptions):
    """All the options that constrain a plan: the search's own, and those that name model parts."""

    split_at: tuple[str, ...] = ()  # modules that each begin a stage
    plan: Plan | None = None  # its decisions hold, except where another option is set
    layers: tuple[tuple[str, ...], ...] = ()  # of each stage, from `partition=` on a layer list
    rowless: tuple[str, ...] = ()  # inputs that every micro-batch may be given whole

    @property
    def count(self) -> int | None:
        """The number of micro-batches, if an option or the saved plan has fixed it."""
        if self.microbatches or not (self.plan or self.actions):
            return self.microbatches
        if self.plan:
            return self.plan.microbatches
        return placement_and_microbatches(self.actions or ())[1]

    def check(self, model: nn.Module, cluster: Cluster) -> None:
        """Refuses at once whatever is wrong for any batch."""
        paths = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
        for name in self.split_at:
            if name not in paths:
                raise ValueError(
                    f"split_at names {name!r}, which is not a module of this model."
                    + did_you_mean(str(name), paths, cutoff=0)
                )
        if plan := self.plan:
            if isinstance(schedule := self._schedule(), str):
                canonical_name(schedule)  # The plan may name one that this version lacks.
            plan.check({name: tuple(p.shape) for name, p in model.named_parameters()})
            if plan.pipeline_parallel != len(cluster):
                raise ValueError(
                    f"This plan is for {plan.pipeline_parallel} devices, not {len(cluster)}. Pass "
                    "that many devices, or make a new plan."
                )

    def parallelism(self, asked: Parallelism | None) -> Parallelism:
        """Combines the sizes that were asked for with those of the saved plan, if there is one.

        A saved plan serves any number of replicas, but it has sharded its weights already.
        """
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

    def request(
        self, chain: Callable[[int], Chain], rows: int, cluster: Cluster, backward: bool
    ) -> SearchRequest:
        """The search for one call. A saved plan fills in the schedule and the micro-batch count."""
        options = {option.name: getattr(self, option.name) for option in fields(SearchOptions)}
        options["schedule"] = self._schedule() if backward else None
        if self.plan and self.microbatches is None:
            options["microbatches"] = self.plan.microbatches
        return SearchRequest(chain, rows, cluster, backward=backward, **options)

    def reusable_plan(self, request: SearchRequest, units: Sequence[str]) -> Plan | None:
        """The saved plan, if it can run this call just as it is. `units` are the graph's names."""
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
            return f"{count} micro-batches, {asked}: the batch has only {count} rows or documents"
        cause = obstacle or (
            "the batch has one row with no documents that the model keeps apart, or no axis of it "
            "divides the model's work"
        )
        return f"one micro-batch, {asked}: {cause}"

    def cuts(self, model: nn.Module, unit_modules: Sequence[Collection[str]]) -> tuple[int, ...]:
        """The cuts that `split_at` and `layers` ask for, given the modules of each unit."""
        paths = {module: path for path, module in model.named_modules()}
        first_layers = [_first_layer(model, names, paths, unit_modules) for names in self.layers]
        cuts: dict[int, str] = {}
        for name in (*self.split_at, *first_layers[1:]):
            cut = _first_unit(paths[model.get_submodule(name)], unit_modules)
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

    def _schedule(self) -> ScheduleSpec | None:
        """The schedule for a training step: the user's, or else the saved plan's."""
        plan = self.plan
        if self.schedule is not None or plan is None or plan.schedule == "forward":
            return self.schedule
        if plan.schedule != "custom":
            return plan.schedule
        return plan.actions if self.microbatches is None else "auto"


def cuts_matching(placement: Plan, chain: Chain) -> tuple[int, ...]:
    """Cuts of another graph of the same model that keep each unit with its weights."""
    starts = {stage.start: index for index, stage in enumerate(placement.stages)}
    owners = placement.weight_stages
    earliest = [starts.get(name, 0) for name in chain.names]  # stage, for each unit
    for weight in chain.weights:
        if weight.name in owners and weight.read:
            unit = weight.readers[0]
            earliest[unit] = max(earliest[unit], owners[weight.name])
    stages = list(accumulate(earliest, max))
    return tuple(bisect_left(stages, stage) for stage in range(1, len(placement.stages)))


def _first_layer(
    model: nn.Module,
    names: Sequence[str],
    paths: dict[nn.Module, str],
    unit_modules: Sequence[Collection[str]],
) -> str:
    """The first of `names` that computes something, and did not run earlier under another name."""
    for name in names:
        if paths[model.get_submodule(name)] == name and _first_unit(name, unit_modules) is not None:
            return name
    raise ValueError(
        f"partition gives a stage layers {names[0]} to {names[-1]}, which compute nothing of their "
        "own. Give other counts, or leave partition out."
    )


def _first_unit(module: str, unit_modules: Sequence[Collection[str]]) -> int | None:
    """The first unit that runs inside `module`."""
    for unit, paths in enumerate(unit_modules):
        if any(f"{path}.".startswith(f"{module}.") for path in paths):
            return unit
    return None
