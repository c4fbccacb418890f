"""The instructions that a rank runs, and the `Executable` that holds every rank's list.

Instructions are plain data. `lower.py` makes them, and `execution/executor.py` runs them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from fxpipe.partition.plan import Plan
from fxpipe.partition.schedule.actions import Action, ActionKind
from fxpipe.runtime.lowering.mode import CallMode
from fxpipe.runtime.lowering.outline import Outline

_LISTED = 3  # names that a printed instruction shows


class Phase(Enum):
    """The sections of a rank's list, in the order in which they run. The values are headings.

    The calling thread runs the prologue and the tail between them, under ordinary autograd.
    """

    BEFORE_PROLOGUE = "before the prologue"
    BEFORE_SCHEDULE = "before the schedule"
    SCHEDULE = "schedule"
    AFTER_SCHEDULE = "after the schedule"
    AFTER_TAIL = "after the tail"
    BACKWARD_SCHEDULE = "schedule, in the backward pass"
    AFTER_BACKWARD = "at the end of the backward pass"

    @property
    def runs_stages(self) -> bool:
        return self in (Phase.SCHEDULE, Phase.BACKWARD_SCHEDULE)


class Route(NamedTuple):
    """Names one message between two stages. Gradients go from a later stage to an earlier one."""

    source: int
    destination: int
    microbatch: int

    @property
    def carries_gradients(self) -> bool:
        return self.source > self.destination

    def __str__(self) -> str:
        contents = "gradients" if self.carries_gradients else "activations"
        return f"{contents}, stage {self.source} -> {self.destination}, mb {self.microbatch}"


class WeightRoute(NamedTuple):
    """A weight, or its gradient, that one rank sends to others."""

    name: str
    source: int
    destinations: Sequence[int]

    def __str__(self) -> str:
        others = ", ".join(str(rank) for rank in self.destinations if rank != self.source)
        return f"{self.name} (rank {self.source} -> {others})"


class Keep(Enum):
    """What a forward pass keeps for the backward pass."""

    NOTHING = auto()
    INPUTS = auto()  # to recompute from
    GRAPH = auto()


@dataclass(frozen=True, slots=True)
class Compute:
    """Runs one of the plan's actions. Adjacent weight-gradient actions of a stage run as one."""

    action: Action  # the first of them
    microbatches: tuple[int, ...]
    keep: Keep = Keep.NOTHING

    def __str__(self) -> str:
        kind, stage, _ = self.action
        text = f"{kind.name} stage {stage}, mb {', '.join(map(str, self.microbatches))}"
        if kind is ActionKind.FORWARD and self.keep is not Keep.GRAPH:
            text += f" (keeps {self.keep.name.lower()})"
        return text


@dataclass(frozen=True, slots=True)
class PostRecv:
    """Starts to receive a message from the rank `peer`."""

    route: Route
    peer: int

    def __str__(self) -> str:
        return f"POST_RECV {self.route}, from rank {self.peer}"


@dataclass(frozen=True, slots=True)
class WaitRecv:
    """Waits for a message whose receive has been posted."""

    route: Route

    def __str__(self) -> str:
        return f"WAIT_RECV {self.route}"


@dataclass(frozen=True, slots=True)
class Send:
    """Starts to send a message to the rank `peer`."""

    route: Route
    peer: int

    def __str__(self) -> str:
        return f"SEND {self.route}, to rank {self.peer}"


@dataclass(frozen=True, slots=True)
class WaitSends:
    """Waits until everything that this rank has sent has left."""

    def __str__(self) -> str:
        return "WAIT_SENDS"


@dataclass(frozen=True, slots=True)
class RecvPythonState:
    """Applies what opaque modules on other ranks wrote to Python state before this action."""

    action: Action

    def __str__(self) -> str:
        return f"RECV_PYTHON_STATE stage {self.action.stage}"


@dataclass(frozen=True, slots=True)
class SendPythonState:
    """Passes on what opaque modules have written to Python state, up to this action."""

    action: Action

    def __str__(self) -> str:
        return f"SEND_PYTHON_STATE stage {self.action.stage}"


@dataclass(frozen=True, slots=True)
class Unshard:
    """All-gathers this rank's parameters from the replicas' shards (FSDP).

    `again`: for the backward pass, since another call's backward pass may have freed them.
    """

    again: bool = False

    def __str__(self) -> str:
        return "UNSHARD"


@dataclass(frozen=True, slots=True)
class Reshard:
    """Frees the gathered parameters. After a backward pass, FSDP2 does so by itself."""

    def __str__(self) -> str:
        return "RESHARD"


@dataclass(frozen=True, slots=True)
class FetchParams:
    """Sends and receives the weights that a stage reads but its rank does not hold."""

    routes: tuple[WeightRoute, ...]

    def __str__(self) -> str:
        return f"FETCH_PARAMS {_abridged(self.routes)}"


@dataclass(frozen=True, slots=True)
class FetchFeeds:
    """Sends and receives what the stages read of results that earlier steps left on one rank."""

    def __str__(self) -> str:
        return "FETCH_FEEDS"


@dataclass(frozen=True, slots=True)
class SyncWeights:
    """Sends the weights that traced code has written in a stage to all ranks that hold them."""

    routes: tuple[WeightRoute, ...]

    def __str__(self) -> str:
        return f"SYNC_WEIGHTS {_abridged(self.routes)}"


@dataclass(frozen=True, slots=True)
class SyncBuffers:
    """Broadcasts the buffers that opaque modules may have written or resized."""

    sources: Mapping[str, int]  # the rank that writes each

    def __str__(self) -> str:
        return f"SYNC_BUFFERS {_abridged(self.sources)}"


@dataclass(frozen=True, slots=True)
class AlignBuffers:
    """Gives every replica the first one's values of written buffers, as DDP does."""

    names: frozenset[str]
    may_resize: bool

    def __str__(self) -> str:
        return f"ALIGN_BUFFERS {_abridged(sorted(self.names))}"


@dataclass(frozen=True, slots=True)
class BroadcastResults:
    """Gives every rank the stages' results, since each process runs the tail."""

    stages: tuple[int, ...]

    def __str__(self) -> str:
        stages = (f"stage {stage}" for stage in self.stages)
        return f"BROADCAST_RESULTS of {_abridged(stages)}"


@dataclass(frozen=True, slots=True)
class BroadcastInputGrads:
    """Gives the feeds' gradients to the ranks that hold them. All hold the prologue's values."""

    def __str__(self) -> str:
        return "BROADCAST_INPUT_GRADS"


@dataclass(frozen=True, slots=True)
class ReturnGrads:
    """Sends each weight's gradient to the other ranks that hold it, which add it to theirs."""

    routes: tuple[WeightRoute, ...]

    def __str__(self) -> str:
        return f"RETURN_GRADS {_abridged(self.routes)}"


@dataclass(frozen=True, slots=True)
class ReduceGrads:
    """Starts to average gradients over the replicas: one finished stage's, or all that are left."""

    stage: int | None = None

    def __str__(self) -> str:
        return "REDUCE_GRADS " + ("that are left" if self.stage is None else f"stage {self.stage}")


Instruction = (
    Compute
    | PostRecv
    | WaitRecv
    | Send
    | WaitSends
    | RecvPythonState
    | SendPythonState
    | Unshard
    | Reshard
    | FetchParams
    | FetchFeeds
    | SyncWeights
    | SyncBuffers
    | AlignBuffers
    | BroadcastResults
    | BroadcastInputGrads
    | ReturnGrads
    | ReduceGrads
)


@dataclass(frozen=True, eq=False, repr=False)
class Executable:
    """A plan, lowered for one mode of call. Printed, it is each rank's list of instructions."""

    outline: Outline
    plan: Plan
    mode: CallMode
    ranks: tuple[Mapping[Phase, tuple[Instruction, ...]], ...]  # without the empty phases
    holders: Mapping[str, Sequence[int]]  # the ranks that have each weight without a fetch
    connections: frozenset[tuple[int, int]]  # each source rank, with each rank that it sends to
    recomputing_stages: frozenset[int]
    deferring_stages: frozenset[int]  # whose weight gradients are separate actions

    def __repr__(self) -> str:
        lines = [f"Mode {self.mode.name}, {self.plan.microbatches} micro-batch(es) (mb)"]
        for rank, phases in enumerate(self.ranks):
            lines.append(f"rank {rank}")
            for phase, instructions in phases.items():
                lines.append(f"  {phase.value}")
                lines += [f"    {instruction}" for instruction in instructions]
        return "\n".join(lines)


def _abridged(items: Iterable[object]) -> str:
    texts = list(map(str, items))
    if len(texts) > _LISTED:
        texts[_LISTED:] = [f"and {len(texts) - _LISTED} more"]
    return ", ".join(texts)
