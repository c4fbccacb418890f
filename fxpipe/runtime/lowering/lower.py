"""Lowers a plan to an `Executable`: one static list of instructions for each rank.

Each pass in `PASSES` adds one kind of instruction to the lists. The first adds the plan's compute
actions, and the others add what goes around them, where the deployment needs it. Threads of one
process share their memory, so their lists hold only computation and messages between stages.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from fxpipe.partition.plan import Plan
from fxpipe.partition.schedule.actions import Action, ActionKind, Schedule, recomputing_stages
from fxpipe.runtime.lowering import weight_routes
from fxpipe.runtime.lowering.instructions import (
    AlignBuffers,
    BroadcastInputGrads,
    BroadcastResults,
    Compute,
    Executable,
    FetchFeeds,
    FetchParams,
    Instruction,
    Keep,
    Phase,
    RecvPythonState,
    ReduceGrads,
    Reshard,
    ReturnGrads,
    Send,
    SendPythonState,
    SyncBuffers,
    SyncWeights,
    Unshard,
    WaitSends,
    WeightRoute,
)
from fxpipe.runtime.lowering.message_order import MessageOrder
from fxpipe.runtime.lowering.mode import CallMode
from fxpipe.runtime.lowering.outline import Outline


@dataclass(frozen=True)
class Deployment:
    """Where the ranks and the weights are, which decides what must be communicated."""

    holders: weight_routes.Holders
    processes: bool = False  # each rank is a process, and not a thread
    replicated: bool = False  # data parallelism
    sharded: bool = False  # FSDP


def lower(outline: Outline, plan: Plan, mode: CallMode, deployment: Deployment) -> Executable:
    """Every rank's instructions for one call. All processes of a pipeline get the same result."""
    lists = _Lists(outline, plan, mode, deployment)
    for add_instructions in PASSES:
        add_instructions(lists)
    actions = (action for rank in plan.actions for action in rank)
    return Executable(
        outline=outline,
        plan=plan,
        mode=mode,
        ranks=tuple(
            {phase: tuple(items) for phase, items in phases.items() if items}
            for phases in lists.ranks
        ),
        holders=deployment.holders,
        connections=weight_routes.connections(outline, deployment.holders, len(plan.actions)),
        recomputing_stages=recomputing_stages(plan.actions),
        deferring_stages=frozenset(a.stage for a in actions if a.kind is ActionKind.WEIGHT_GRAD),
    )


class _Lists:
    """The lists that the passes are building, and what they are built from."""

    def __init__(
        self, outline: Outline, plan: Plan, mode: CallMode, deployment: Deployment
    ) -> None:
        self.outline = outline
        self.plan = plan
        self.mode = mode
        self.deployment = deployment
        self.crosses_processes = deployment.processes and len(plan.actions) > 1
        self.schedules = _schedules_by_phase(plan.actions, mode)
        self.ranks: list[dict[Phase, list[Instruction]]] = [
            {phase: [] for phase in Phase} for _ in plan.actions
        ]

    def append(self, phase: Phase, instruction: Instruction) -> None:
        """Adds an instruction to every rank."""
        for phases in self.ranks:
            phases[phase].append(instruction)

    def append_transfers(
        self,
        phase: Phase,
        kind: Callable[[tuple[WeightRoute, ...]], Instruction],
        routes: Sequence[WeightRoute],
    ) -> None:
        """Adds an instruction to each rank that is at an end of a route, with those routes."""
        for rank, phases in enumerate(self.ranks):
            if own := tuple(r for r in routes if rank == r.source or rank in r.destinations):
                phases[phase].append(kind(own))

    def schedule_lists(self) -> Iterator[list[Instruction]]:
        """Each rank's list for each pass through the schedule."""
        return (phases[phase] for phases in self.ranks for phase in self.schedules)


def add_compute(lists: _Lists) -> None:
    """The plan's actions, in the phases where the mode runs them."""
    recomputing = recomputing_stages(lists.plan.actions)

    def keep(action: Action, phase: Phase) -> Keep:
        if action.kind is ActionKind.RECOMPUTE:
            return Keep.GRAPH
        is_first_of_two = lists.mode is CallMode.TWO_PASS and phase is Phase.SCHEDULE
        if action.kind is not ActionKind.FORWARD or is_first_of_two or not lists.mode.has_backward:
            return Keep.NOTHING
        return Keep.INPUTS if action.stage in recomputing else Keep.GRAPH

    for phase, schedule in lists.schedules.items():
        for phases, actions in zip(lists.ranks, schedule, strict=True):
            for run in _merge_weight_grads(actions):
                microbatches = tuple(action.microbatch for action in run)
                phases[phase].append(Compute(run[0], microbatches, keep(run[0], phase)))


def add_messages(lists: _Lists) -> None:
    """Activations and their gradients, in one order that all ranks share."""
    plan = lists.plan
    seconds = [stage.seconds for stage in plan.stages]
    for phase, schedule in lists.schedules.items():
        order = MessageOrder(schedule, plan.ranks, lists.outline.links, seconds)
        for rank, phases in enumerate(lists.ranks):
            phases[phase] = order.insert(rank, phases[phase])
        # A process goes on, and waits for its sends at its next transfer or at the commit.
        if not lists.deployment.processes:
            lists.append(phase, WaitSends())


def add_python_state_sync(lists: _Lists) -> None:
    """Side effects of opaque modules go from stage to stage, unless the stages overlap."""
    outline = lists.outline
    if not (lists.crosses_processes and outline.has_effects and lists.plan.microbatches == 1):
        return
    kinds = ActionKind.FORWARD, ActionKind.BACKWARD, ActionKind.INPUT_GRAD
    for items in lists.schedule_lists():
        for index, compute in reversed(_computes(items)):
            action = compute.action
            if action.kind in kinds and outline.stages[action.stage].runs_user_code:
                items.insert(_after_sends(items, index), SendPythonState(action))
                items.insert(index, RecvPythonState(action))


def add_parameter_fetch(lists: _Lists) -> None:
    """Weights go to the other processes that read them, and their gradients come back."""
    if not lists.crosses_processes:
        return
    outline, holders = lists.outline, lists.deployment.holders
    fetches = weight_routes.fetches(outline, holders)
    lists.append_transfers(Phase.BEFORE_SCHEDULE, FetchParams, fetches)
    if lists.mode.has_backward:
        returns = weight_routes.gradient_returns(outline, holders)
        lists.append_transfers(Phase.AFTER_BACKWARD, ReturnGrads, returns)


def add_feed_fetch(lists: _Lists) -> None:
    """What an earlier evaluation of a lazy call has left on one rank goes to those that read it."""
    if lists.crosses_processes and lists.outline.has_remote_feeds:
        lists.append(Phase.BEFORE_SCHEDULE, FetchFeeds())


def add_buffer_sync(lists: _Lists) -> None:
    """What the stages have written reaches the other processes and replicas."""
    outline = lists.outline
    by_opaque_modules = outline.opaque_writes
    if lists.crosses_processes:
        writes = weight_routes.write_backs(outline, lists.deployment.holders)
        lists.append_transfers(Phase.AFTER_SCHEDULE, SyncWeights, writes)
        if by_opaque_modules:
            lists.append(Phase.AFTER_SCHEDULE, SyncBuffers(by_opaque_modules))
    written = frozenset(by_opaque_modules).union(*(s.stores for s in outline.stages))
    if lists.deployment.replicated and written:
        may_resize = bool(by_opaque_modules)
        lists.append(Phase.AFTER_SCHEDULE, AlignBuffers(written, may_resize))


def add_broadcasts(lists: _Lists) -> None:
    """Every process runs the prologue and the tail, and so needs what the stages give them."""
    if not lists.crosses_processes:
        return
    if stages := tuple(stage.index for stage in lists.outline.stages if stage.broadcasts_results):
        lists.append(Phase.AFTER_SCHEDULE, BroadcastResults(stages))
    if lists.mode.has_backward and lists.outline.feeds_need_gradients:
        lists.append(Phase.AFTER_BACKWARD, BroadcastInputGrads())


def add_gradient_reduction(lists: _Lists) -> None:
    """A stage's gradients are averaged as soon as it has finished, while other stages work."""
    if not (lists.deployment.replicated and lists.mode.has_backward):
        return
    phase = Phase.SCHEDULE if lists.mode is CallMode.FUSED else Phase.BACKWARD_SCHEDULE
    for phases in lists.ranks:
        items = phases[phase]
        last = {compute.action.stage: index for index, compute in _computes(items)}
        for stage in sorted(last, key=last.__getitem__, reverse=True):
            items.insert(_after_sends(items, last[stage]), ReduceGrads(stage))
    lists.append(Phase.AFTER_BACKWARD, ReduceGrads())


def add_unsharding(lists: _Lists) -> None:
    """Under FSDP the parameters are gathered for the step. FSDP2 scatters their gradients."""
    if not lists.deployment.sharded:
        return
    lists.append(Phase.BEFORE_PROLOGUE, Unshard())
    if not lists.mode.has_backward:
        lists.append(Phase.AFTER_TAIL, Reshard())
    if Phase.BACKWARD_SCHEDULE in lists.schedules:
        for phases in lists.ranks:
            phases[Phase.BACKWARD_SCHEDULE].insert(0, Unshard(again=True))


# Instructions of one phase run in the order of their passes, unless a pass places them otherwise.
PASSES = (
    add_compute,
    add_messages,
    add_python_state_sync,
    add_parameter_fetch,
    add_feed_fetch,
    add_buffer_sync,
    add_broadcasts,
    add_gradient_reduction,
    add_unsharding,
)


def _schedules_by_phase(schedule: Schedule, mode: CallMode) -> dict[Phase, Schedule]:
    """The table in `mode.py`."""
    if mode in (CallMode.FORWARD, CallMode.FUSED):
        return {Phase.SCHEDULE: schedule}
    forward = tuple(tuple(a for a in rank if a.kind is ActionKind.FORWARD) for rank in schedule)
    if mode is CallMode.TWO_PASS:
        return {Phase.SCHEDULE: forward, Phase.BACKWARD_SCHEDULE: schedule}
    rest = tuple(tuple(a for a in rank if a.kind is not ActionKind.FORWARD) for rank in schedule)
    return {Phase.SCHEDULE: forward, Phase.BACKWARD_SCHEDULE: rest}


def _merge_weight_grads(actions: Iterable[Action]) -> Iterator[list[Action]]:
    """Each action by itself, except that adjacent weight-gradient actions of a stage are one."""

    def key(action: Action) -> object:
        return action.stage if action.kind is ActionKind.WEIGHT_GRAD else action

    return (list(run) for _, run in groupby(actions, key))


def _computes(items: Sequence[Instruction]) -> list[tuple[int, Compute]]:
    return [(index, item) for index, item in enumerate(items) if isinstance(item, Compute)]


def _after_sends(items: Sequence[Instruction], compute: int) -> int:
    """The position just after the instruction at `compute` and the sends of its results.

    Anything that may block belongs there, since other ranks are waiting for those results.
    """
    end = compute + 1
    for index in range(compute + 1, len(items)):
        if isinstance(items[index], Compute):
            break
        if isinstance(items[index], (Send, SendPythonState)):
            end = index + 1
    return end
