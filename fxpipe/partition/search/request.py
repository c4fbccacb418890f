"""What the search is asked, and the micro-batch counts and placements that this leaves open."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from math import log
from numbers import Integral

from fxpipe._text import counted, parse_bytes
from fxpipe.partition.cost.chain import Chain
from fxpipe.partition.hardware.devices import Cluster
from fxpipe.partition.parallelism import Parallelism
from fxpipe.partition.schedule.actions import (
    ActionLists,
    Schedule,
    as_schedule,
    placement_and_microbatches,
)
from fxpipe.partition.schedule.named import (
    ANY_PLACEMENT,
    ANY_STAGES_PER_RANK,
    SCHEDULES,
    StagePlacement,
    canonical_name,
    looped,
)

ScheduleSpec = str | ActionLists | Callable[[Sequence[int], int], ActionLists]

HEADROOM = 0.1  # of a device's memory, left to the allocator, libraries and larger batches


@dataclass(frozen=True, kw_only=True)
class SearchOptions:
    """The user's options that the search reads as they are. None leaves a choice to the search."""

    microbatches: int | None = None
    schedule: ScheduleSpec | None = None
    memory_limit: int | str | None = None  # per rank
    recompute: bool | None = None
    optimizer_slots: int = 2  # state tensors per trainable parameter

    def __post_init__(self) -> None:
        if isinstance(self.schedule, str):
            object.__setattr__(self, "schedule", canonical_name(self.schedule))
        elif self.schedule is not None and not callable(self.schedule):
            object.__setattr__(self, "schedule", as_schedule(self.schedule))
        count = self.microbatches
        if count is not None and (
            isinstance(count, bool) or not isinstance(count, Integral) or count < 1
        ):
            raise ValueError(f"microbatches={count!r} is not a count: give an integer from 1 up.")
        if self.recompute not in (None, True, False):
            raise ValueError(f"recompute={self.recompute!r}: give True, False or None (planned).")
        if self.optimizer_slots < 0:
            raise ValueError(f"optimizer_slots={self.optimizer_slots}: give 0 or more.")

    @property
    def schedule_name(self) -> str:
        """One of `schedule_names`, or "custom" for action lists and functions."""
        if self.schedule is None:
            return "auto"
        return self.schedule if isinstance(self.schedule, str) else "custom"

    @property
    def actions(self) -> Schedule | None:
        """The user's own action lists, which also fix the placement and the micro-batch count."""
        return self.schedule if isinstance(self.schedule, tuple) else None


@dataclass(frozen=True)
class SearchRequest(SearchOptions):
    """One search's problem: the options, the costs of one call, and the ranks to run it on."""

    chain: Callable[[int], Chain]  # one micro-batch's costs, with the batch cut into that many
    rows: int  # the batch size, and so the most micro-batches
    cluster: Cluster
    _: KW_ONLY
    backward: bool = True
    loss_mixes_rows: bool = False  # so forwards come first, or an extra forward pass does
    barrier: bool = False  # the caller starts the backward pass, so forwards must come first
    cuts: tuple[int, ...] | None = None  # that the plan must include
    ranks: tuple[int, ...] | None = None  # of each stage; with it, `cuts` are complete
    headroom: float = HEADROOM  # without a limit, the share of the available memory to leave free
    reserve: float = 0.0  # the share of either limit to leave free
    small_peak: float = 0.0  # up to this share of a limit, a smaller peak is worth no time
    tolerance: float = 0.008  # a more complicated plan must be faster by this share
    notes: tuple[str, ...] = ()  # for the plan
    suggests_limit: bool = True  # if nothing fits, search on for a limit that would
    parallelism: Parallelism = field(default_factory=Parallelism)

    def __post_init__(self) -> None:
        super().__post_init__()
        named = SCHEDULES.get(self.schedule_name)
        if self.backward and named and not named.backward:
            raise ValueError(
                f"schedule={self.schedule!r} has no backward pass, but this call needs gradients. "
                "Choose another schedule, or call the model under torch.no_grad()."
            )

    @property
    def chooses_all_cuts(self) -> bool:
        """Whether every cut, and the placement, is the search's to choose."""
        return not self.cuts and self.actions is None

    @cached_property
    def limits(self) -> tuple[int, ...]:
        """The bytes that each rank may hold."""
        if self.memory_limit is not None:
            whole = [float(parse_bytes(self.memory_limit))] * len(self.cluster)
        else:
            whole = [device.available * (1 - self.headroom) for device in self.cluster.devices]
        return tuple(max(int(nbytes * (1 - self.reserve)), 1) for nbytes in whole)

    def counts(self) -> list[int]:
        """The micro-batch counts worth trying, each about twice the one before."""
        rows = max(self.rows, 1)
        if self.actions is not None and self.backward:
            _, covered = placement_and_microbatches(self.actions)
            if (self.microbatches or covered) > covered:
                raise ValueError(
                    f"microbatches={self.microbatches}, but the schedule's actions cover only "
                    f"{covered}. Leave microbatches out, or pass the schedule as a function."
                )
            return [min(self.microbatches or covered, rows)]
        if self.microbatches is not None:
            return [min(int(self.microbatches), rows)]
        counts = {rows}
        for target in (2**power for power in range(rows.bit_length())):
            # Equal micro-batches waste least, so a divisor nearby is better than the power itself.
            near = range(-(-2 * target // 3), min(3 * target // 2, rows) + 1)
            divisors = [count for count in near if rows % count == 0]
            counts.add(_nearest(divisors, target) if divisors else target)
        return sorted(counts)

    def representative_counts(self) -> list[int]:
        """The likeliest count, and a smaller one: timing these tells enough about the others."""
        counts, ranks = self.counts(), len(self.cluster)
        return list(dict.fromkeys([_nearest(counts, 4 * ranks), _nearest(counts, ranks)]))

    def check_enough_units(self, units: int, stages: int | None = None) -> None:
        """Refuses a model that cannot be cut into that many stages, or one for each rank."""
        ranks = len(self.cluster)
        needed = stages or ranks
        if needed <= units:
            return
        if not units:
            raise ValueError(
                "This model can be cut into at most 0 stages: nothing that it returns depends on "
                "a parameter, so there is nothing to pipeline. Call the model itself."
            )
        raise ValueError(
            f"This model can be cut into at most {counted(units, 'stage')}, but {needed} "
            f"are needed for {ranks} devices. Use at most {counted(units, 'device')}."
        )

    def placements(self, units: int) -> list[tuple[int, ...]]:
        """The ways to give stages to ranks, simplest first. Each lists the rank of every stage."""
        self._check_cuts(units)
        if self.ranks is not None:
            placements = [tuple(self.ranks)]
        elif self.actions is not None:
            placements = [placement_and_microbatches(self.actions)[0]]
        else:
            stages_per_rank, shapes = self._layouts_of_schedule()
            sizes = self._stage_counts(units, stages_per_rank)
            every = (shape(stages, len(self.cluster)) for stages in sizes for shape in shapes)
            placements = list(dict.fromkeys(every))
        for placement in placements:
            self._check_placement(placement, units)
        return placements

    def _layouts_of_schedule(self) -> tuple[Sequence[int], Sequence[StagePlacement]]:
        """The numbers of stages per rank, and the placements, that suit the schedule."""
        if named := SCHEDULES.get(self.schedule_name):
            return named.stages_per_rank, named.placements
        if self.schedule_name == "custom":
            return (1,), (looped,)
        return ANY_STAGES_PER_RANK, ANY_PLACEMENT

    def _stage_counts(self, units: int, stages_per_rank: Sequence[int]) -> list[int]:
        ranks = len(self.cluster)
        given = len(self.cuts or ()) + 1
        allows_uneven = 1 not in stages_per_rank or self.schedule_name in ("searched", "custom")
        if given > ranks and given % ranks and not allows_uneven:
            raise ValueError(
                f"The cuts make {given} stages, which is too many for {ranks} devices. Use "
                f"{given} devices, make a multiple of {ranks} stages, or pass "
                "schedule='interleaved'."
            )
        if given >= ranks and (self.cuts or ranks == 1):
            return [given]
        if self.cuts and 1 in stages_per_rank:
            return [ranks]
        return [each * ranks for each in stages_per_rank if each * ranks <= units] or [ranks]

    def _check_cuts(self, units: int) -> None:
        cuts = list(self.cuts or ())
        if self.ranks is None:
            valid = len(set(cuts)) == len(cuts) and all(0 < cut < units for cut in cuts)
        else:  # The weights are placed already, and this graph may leave a stage empty.
            valid = len(cuts) + 1 == len(self.ranks) and all(0 <= cut <= units for cut in cuts)
        if not valid or cuts != sorted(cuts):
            raise ValueError(
                f"cuts={tuple(cuts)} do not divide {units} units into stages. Give cuts in rising "
                "order, inside the model, and one fewer than the stages."
            )

    def _check_placement(self, placement: tuple[int, ...], units: int) -> None:
        ranks, stages = len(self.cluster), len(placement)
        if set(placement) != set(range(ranks)):
            raise ValueError(
                f"The stages are on ranks {sorted(set(placement))}, but the {ranks} devices are "
                f"ranks 0 to {ranks - 1}, and each needs a stage. Change devices or the placement."
            )
        if self.ranks is None:
            self.check_enough_units(units, stages)
        if len(self.cuts or ()) >= stages:
            raise ValueError(
                f"The cuts make {len(self.cuts or ()) + 1} stages, but the schedule runs {stages}. "
                "Remove cuts, or add stages to the schedule."
            )


def _nearest(counts: Sequence[int], target: int) -> int:
    """By ratio."""
    return min(counts, key=lambda count: abs(log(count / target)))
