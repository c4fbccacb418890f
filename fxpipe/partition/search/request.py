"""What the planner is asked, and the choices that the user's pins leave open."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import log
from numbers import Integral
from typing import Any

from fxpipe.partition.cost.chain import Chain
from fxpipe.partition.hardware.resolve import Cluster, parse_bytes
from fxpipe.partition.parallelism import Parallelism
from fxpipe.partition.schedule.actions import Schedule, as_schedule, placement_and_microbatches
from fxpipe.partition.schedule.named import canonical_name, looped, v_shaped

ActionLists = Iterable[Iterable[Any]]
ScheduleSpec = str | ActionLists | Callable[[Sequence[int], int], ActionLists]

HEADROOM = 0.1  # of a device's memory, left to the allocator, libraries and larger batches
LAPS = (1, 2, 3, 4)  # stages per rank
_SHAPES = {"interleaved": [looped], "zb-v": [v_shaped], "custom": [looped]}
_SEVERAL_LAPS = ("interleaved", "zb-v")
_ONE_LAP = ("fthenb", "1f1b", "zb-h1", "custom")


@dataclass(frozen=True)
class SearchRequest:
    chain: Callable[[int], Chain]  # one micro-batch's costs, with the batch cut into that many
    rows: int  # the batch size, and so the most micro-batches
    cluster: Cluster
    backward: bool = True
    joins: bool = False  # the loss mixes rows: forwards come first, or an extra forward pass does
    barrier: bool = False  # the caller starts the backward pass, so forwards must come first
    microbatches: int | None = None
    schedule: ScheduleSpec | None = None
    cuts: tuple[int, ...] | None = None
    ranks: tuple[int, ...] | None = None  # of each stage; with it, `cuts` are complete
    memory_limit: int | str | None = None  # per rank
    headroom: float = HEADROOM  # without a limit, the share of the available memory to leave free
    spare: float = 0.0  # the share of either limit to leave free
    small_peak: float = 0.0  # up to this share of a limit, a smaller peak is worth no time
    recompute: bool | None = None
    optimizer_slots: int = 2  # state tensors per trainable parameter
    tolerance: float = 0.008  # a more complicated plan must be faster by this share
    notes: tuple[str, ...] = ()
    advises: bool = True  # if nothing fits, search on for a limit that would
    parallelism: Parallelism = field(default_factory=Parallelism)

    def __post_init__(self) -> None:
        if not (self.schedule is None or isinstance(self.schedule, str) or callable(self.schedule)):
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
        if self.schedule_name == "forward" and self.backward:
            raise ValueError(
                "schedule='forward' has no backward pass, but this call needs gradients. "
                "Choose another schedule, or call the model under torch.no_grad()."
            )

    @cached_property
    def schedule_name(self) -> str:
        if self.schedule is None or isinstance(self.schedule, str):
            return canonical_name("auto" if self.schedule is None else self.schedule)
        return "custom"

    @property
    def actions(self) -> Schedule | None:
        """The user's own action lists, which also fix the placement and the micro-batch count."""
        return self.schedule if isinstance(self.schedule, tuple) else None

    @property
    def free_layout(self) -> bool:
        """Whether every cut, and the placement, is the planner's to choose."""
        return not self.cuts and self.actions is None

    @cached_property
    def limits(self) -> tuple[int, ...]:
        """The bytes that each rank may hold."""
        if self.memory_limit is not None:
            whole = [float(parse_bytes(self.memory_limit))] * len(self.cluster)
        else:
            whole = [device.available * (1 - self.headroom) for device in self.cluster.devices]
        return tuple(max(int(nbytes * (1 - self.spare)), 1) for nbytes in whole)

    def counts(self) -> list[int]:
        """The micro-batch counts worth trying, each about twice the one before."""
        rows = max(self.rows, 1)
        if self.actions is not None and self.backward:
            covered = placement_and_microbatches(self.actions)[1]
            if (self.microbatches or covered) > covered:
                raise ValueError(
                    f"microbatches={self.microbatches}, but the schedule's actions cover only "
                    f"{covered}. Leave microbatches out, or pass the schedule as a function."
                )
            rows = min(rows, covered)
            return [min(self.microbatches or rows, rows)]
        if self.microbatches is not None:
            return [min(int(self.microbatches), rows)]
        counts = {rows}
        for target in (2**power for power in range(rows.bit_length())):
            # Equal micro-batches waste least, so a divisor nearby is better than the power itself.
            near = range(-(-2 * target // 3), min(3 * target // 2, rows) + 1)
            divisors = [count for count in near if rows % count == 0]
            counts.add(min(divisors, key=lambda count: abs(log(count / target)), default=target))
        return sorted(counts)

    def representative_counts(self) -> list[int]:
        """The likeliest count, and a smaller one: timing these tells enough about the others."""
        ranks = len(self.cluster)
        nearest = (min(self.counts(), key=lambda c: abs(log(c / n))) for n in (4 * ranks, ranks))
        return list(dict.fromkeys(nearest))

    def check_enough(self, units: int, stages: int | None = None) -> None:
        """Refuses a model that cannot be cut into that many stages, or one for each rank."""
        ranks = len(self.cluster)
        if (needed := stages or ranks) <= units:
            return
        if not units:
            raise ValueError(
                "This model can be cut into at most 0 stages: nothing that it returns depends on "
                "a parameter, so there is nothing to pipeline. Call the model itself."
            )
        raise ValueError(
            f"This model can be cut into at most {units} stage{'s' * (units != 1)}, but {needed} "
            f"are needed for {ranks} devices. Use at most {units} device{'s' * (units != 1)}."
        )

    def placements(self, units: int) -> list[tuple[int, ...]]:
        """The ways to give stages to ranks, simplest first."""
        self._check_cuts(units)
        if self.ranks is not None:
            return [self._checked(tuple(self.ranks), units)]
        if self.actions is not None:
            return [self._checked(placement_and_microbatches(self.actions)[0], units)]
        shapes = _SHAPES.get(self.schedule_name, [v_shaped, looped])
        sizes = self._stage_counts(units)
        placements = (shape(stages, len(self.cluster)) for stages in sizes for shape in shapes)
        return [self._checked(placement, units) for placement in dict.fromkeys(placements)]

    def _stage_counts(self, units: int) -> list[int]:
        ranks, pinned, name = len(self.cluster), len(self.cuts or ()) + 1, self.schedule_name
        if pinned > ranks and pinned % ranks and name not in (*_SEVERAL_LAPS, "searched", "custom"):
            raise ValueError(
                f"The cuts make {pinned} stages, which is too many for {ranks} devices. Use "
                f"{pinned} devices, make a multiple of {ranks} stages, or pass "
                "schedule='interleaved'."
            )
        if pinned >= ranks and (self.cuts or ranks == 1):
            return [pinned]
        several = [laps * ranks for laps in LAPS[1:] if laps * ranks <= units]
        if name in _SEVERAL_LAPS:
            return several[: 1 if name == "zb-v" else None] or [ranks]
        return [ranks] if name in _ONE_LAP or self.cuts else [ranks, *several]

    def _check_cuts(self, units: int) -> None:
        cuts = list(self.cuts or ())
        if self.ranks is None:
            valid = len(set(cuts)) == len(cuts) and all(0 < cut < units for cut in cuts)
        else:
            valid = len(cuts) + 1 == len(self.ranks) and all(0 <= cut <= units for cut in cuts)
        if not valid or cuts != sorted(cuts):
            raise ValueError(
                f"cuts={tuple(cuts)} do not divide {units} units into stages. Give cuts in rising "
                "order, inside the model, and one fewer than the stages."
            )

    def _checked(self, placement: tuple[int, ...], units: int) -> tuple[int, ...]:
        ranks, stages = len(self.cluster), len(placement)
        if set(placement) != set(range(ranks)):
            raise ValueError(
                f"The stages are on ranks {sorted(set(placement))}, but the {ranks} devices are "
                f"ranks 0 to {ranks - 1}, and each needs a stage. Change devices or the placement."
            )
        if self.ranks is None:
            self.check_enough(units, stages)
        if len(self.cuts or ()) >= stages:
            raise ValueError(
                f"The cuts make {len(self.cuts or ()) + 1} stages, but the schedule runs {stages}. "
                "Remove cuts, or add stages to the schedule."
            )
        return placement
