"""Makes what opaque modules write to Python state in one process appear in the others.

The changes are passed from stage to stage, forwards and then backwards, so each module sees what it
would in the unsplit model. At the end of a pass through the schedule, all ranks get the rest. With
several micro-batches the stages overlap, so only that last exchange is made.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from torch import nn

from fxpipe.comm.distributed_group import DistributedGroup, MeshGroups
from fxpipe.partition.schedule.actions import Action, ActionKind, Schedule
from fxpipe.runtime.side_effects.journal import EffectJournal
from fxpipe.runtime.side_effects.state_patch import (
    StatePatch,
    UnsharedState,
    edits_of,
    recv_patches,
    send_patches,
)
from fxpipe.state.containers import WatchedContainer

# A stage's forward or backward pass. These sort in the order in which the unsplit model runs them.
SyncPoint = tuple[int, int]


class PythonStateSync:
    """Exchanges the state's changes among a pipeline's ranks, for one pass through a schedule.

    `user_code_ranks` maps each stage that runs the user's code to its rank in `group`.
    """

    def __init__(
        self,
        group: DistributedGroup,
        model: nn.Module,
        schedule: Schedule,
        user_code_ranks: Mapping[int, int],
        journal: EffectJournal,
    ) -> None:
        self._group = group
        self._model = model
        self._tensor_writes = journal.tensor_writes
        actions = [(action, _sync_point(action)) for rank in schedule for action in rank]
        self._ranks: dict[SyncPoint, int] = {}  # empty if the stages overlap
        if not any(action.microbatch for action, point in actions if point):
            for action, point in actions:
                if point and action.stage in user_code_ranks:
                    self._ranks[point] = user_code_ranks[action.stage]
        self._send_to: dict[SyncPoint, int] = {}
        self._receive_from: dict[SyncPoint, int] = {}
        for earlier, later in pairwise(sorted(self._ranks)):
            if self._ranks[earlier] != self._ranks[later]:
                self._send_to[earlier] = self._ranks[later]
                self._receive_from[later] = self._ranks[earlier]
        self._applied: dict[SyncPoint, StatePatch] = {}  # every rank's, so far
        self._own: dict[SyncPoint, StatePatch] = {}
        self._snapshot = journal.effectful
        self._refresh()

    def receive_before(self, action: Action) -> None:
        """Applies the changes of the stages that have run before this action, on other ranks."""
        point = _sync_point(action)
        if point in self._receive_from:
            self._apply(recv_patches(self._group, self._receive_from[point]))

    def send_after(self, action: Action) -> None:
        """Records what the action has changed, and passes all changes so far to the next rank."""
        point = _sync_point(action)
        if point in self._ranks:
            self._record(point)
        if point in self._send_to:
            send_patches(self._group, [self._send_to[point]], self._applied)

    def exchange(self) -> None:
        """Ends the pass: every rank gets the changes that it has not yet applied."""
        group = self._group
        overlapped = not self._ranks
        if overlapped:
            self._record((0, group.rank))
        others = [peer for peer in range(group.size) if peer != group.rank]
        send_patches(group, others, self._own)
        patches: dict[SyncPoint, StatePatch] = {}
        for peer in others:
            patches |= recv_patches(group, peer)
        group.host.flush()
        if overlapped:
            _check_disjoint([*self._own.values(), *patches.values()])
        self._apply(patches)

    def _record(self, point: SyncPoint) -> None:
        edits = edits_of(self._snapshot.changes(), self._tensor_writes.take_written())
        patch = StatePatch.of_edits(list(edits), self._model, self._snapshot.reachable)
        self._own[point] = self._applied[point] = patch
        self._refresh()

    def _apply(self, patches: Mapping[SyncPoint, StatePatch]) -> None:
        for point in sorted(patches.keys() - self._applied.keys()):
            self._applied[point] = patches[point]
            patches[point].apply(self._model, self._group.device, self._snapshot.reachable)
            self._refresh()

    def _refresh(self) -> None:
        self._snapshot = self._snapshot.refreshed()
        self._tensor_writes.expect_writes(self._snapshot.reachable)


def _sync_point(action: Action) -> SyncPoint | None:
    if action.kind is ActionKind.FORWARD:
        return 0, action.stage
    if action.kind in (ActionKind.BACKWARD, ActionKind.INPUT_GRAD):
        return 1, -action.stage
    return None


def _check_disjoint(patches: Sequence[StatePatch]) -> None:
    seen: set[str] = set()
    for patch in patches:
        if twice := seen & patch.names:
            raise UnsharedState(
                f"Modules in several processes write {min(twice)} while their micro-batches "
                "overlap, so it has no one value. Leave microbatches out, or give each its own."
            )
        seen |= patch.names


@contextmanager
def aligned_generators(
    groups: MeshGroups,
    model: nn.Module,
    generators: Sequence[WatchedContainer],
    across_replicas: bool,
) -> Iterator[None]:
    """Gives a replica's ranks its first rank's Python and NumPy RNG states: each runs the tail.

    Modules that run on all the replicas' rows need one state `across_replicas` too. The replicas
    then use the first one's inside this, and afterwards get their own back.
    """
    own = _broadcast_states(groups.replica, model, generators)
    if across_replicas:
        _broadcast_states(groups.data, model, generators)
    try:
        yield
    finally:
        if across_replicas and groups.data.rank != 0:
            for generator, state in zip(generators, own, strict=True):
                generator.write(state)


def _broadcast_states(
    group: DistributedGroup, model: nn.Module, generators: Sequence[WatchedContainer]
) -> list[Any]:
    """Sets the generators to their states on the group's first rank, and returns those."""
    if group.rank == 0:
        states = [generator.read() for generator in generators]
        send_patches(group, range(1, group.size), {0: StatePatch.of(states, model)})
        return states
    states = recv_patches(group, 0)[0].unpack(model, group.device)
    for generator, state in zip(generators, states, strict=True):
        generator.write(state)
    return states
