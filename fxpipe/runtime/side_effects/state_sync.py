"""Makes what opaque modules write to Python state on one rank appear on the others.

The changes are passed from stage to stage, forwards and then backwards, so each module sees what it
would in the unsplit model. At the end of a pass through the schedule, all ranks get the rest. With
several micro-batches the stages overlap, so only that last exchange is made.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch

from fxpipe.comm import MessageSpec
from fxpipe.comm.backend import contiguous_spec
from fxpipe.comm.mesh import DATA
from fxpipe.partition.schedule.actions import Action, ActionKind, Schedule
from fxpipe.runtime.side_effects.journal import EffectJournal
from fxpipe.runtime.side_effects.state_patch import StatePatch, UnsharedState, edits_of
from fxpipe.runtime.staged_program import StagedProgram
from fxpipe.state.containers import WatchedContainer

if TYPE_CHECKING:
    from fxpipe.runtime.runners.processes import ProcessRunner

_PHASES = {ActionKind.FORWARD: 0, ActionKind.BACKWARD: 1, ActionKind.INPUT_GRAD: 1}
SyncPoint = tuple[int, int]  # a phase, and a number that orders the stages or the ranks within it


@contextmanager
def aligned_generators(
    runner: ProcessRunner, generators: Sequence[WatchedContainer]
) -> Iterator[None]:
    """Every rank of a replica starts from the first one's state, since each runs the tail.

    Replicas whose modules run on the whole batch all borrow the first replica's.
    """
    own = _copy_from_first(runner, runner.groups.replica.ranks, generators)
    borrows = runner.replicas and runner.replicas.scopes.mixing
    if borrows:
        _copy_from_first(runner, runner.groups.data.ranks, generators)
    try:
        yield
    finally:
        if borrows and runner.mesh.index(DATA):
            for cell, state in zip(generators, own, strict=True):
                cell.write(state)


def _copy_from_first(
    runner: ProcessRunner, team: Sequence[int], cells: Sequence[WatchedContainer]
) -> list[Any]:
    model = runner.placement.model
    if runner.world.rank == team[0]:
        states = [cell.read() for cell in cells]
        _send(runner, team[1:], {0: StatePatch.of(states, model)})
        return states
    states = _receive(runner, team[0])[0].unpack(model, runner.device)
    for cell, state in zip(cells, states, strict=True):
        cell.write(state)
    return states


class PythonStateSync:
    """For one pass through a schedule."""

    def __init__(
        self,
        runner: ProcessRunner,
        compiled: StagedProgram,
        schedule: Schedule,
        journal: EffectJournal,
    ) -> None:
        self._crew, self._journal, self._model = runner, journal, runner.placement.model
        actions = [action for rank in schedule for action in rank if action.kind in _PHASES]
        overlap = any(action.microbatch for action in actions)
        self._turns = turns = {  # and the process that takes each
            _turn(action): runner.peers[stage.rank]
            for action in actions
            if not overlap and (stage := compiled.stages[action.stage]).runs_user_code
        }
        hops = [(a, b) for a, b in pairwise(sorted(turns)) if turns[a] != turns[b]]
        self._next = {a: turns[b] for a, b in hops}
        self._previous = {b: turns[a] for a, b in hops}
        self._applied: dict[SyncPoint, StatePatch] = {}
        self._own: dict[SyncPoint, StatePatch] = {}
        self._snapshot = journal.effectful
        self._renew()

    @contextmanager
    def taking_turn(self, action: Action) -> Iterator[None]:
        self.receive_before(action)
        yield
        self.send_after(action)

    def receive_before(self, action: Action) -> None:
        """Applies the changes of the stages that have run before this action, on other ranks."""
        turn = _turn(action) if action.kind in _PHASES else None
        if turn in self._previous:
            self._apply(_receive(self._crew, self._previous[turn]))

    def send_after(self, action: Action) -> None:
        """Records what the action has changed, and passes all changes so far to the next rank."""
        turn = _turn(action) if action.kind in _PHASES else None
        if turn in self._turns:
            self._record(turn)
        if turn in self._next:
            _send(self._crew, [self._next[turn]], self._applied)

    def exchange(self) -> None:
        """Ends the pass."""
        runner = self._crew
        others = [peer for peer in runner.peers if peer != runner.world.rank]
        if not self._turns:
            self._record((0, runner.rank))
        _send(runner, others, self._own)
        patches = {turn: p for peer in others for turn, p in _receive(runner, peer).items()}
        runner.world.host.flush()
        if not self._turns:
            _check_apart([*self._own.values(), *patches.values()])
        self._apply(patches)

    def _record(self, turn: SyncPoint) -> None:
        edits = edits_of(self._snapshot.changes(), self._journal.tensor_writes.take_written())
        patch = StatePatch.of_edits(list(edits), self._model, self._snapshot.reach)
        self._own[turn] = self._applied[turn] = patch
        self._renew()

    def _apply(self, patches: dict[SyncPoint, StatePatch]) -> None:
        for turn in sorted(patches.keys() - self._applied.keys()):
            self._applied[turn] = patches[turn]
            patches[turn].apply(self._model, self._crew.device, self._snapshot.reach)
            self._renew()

    def _renew(self) -> None:
        self._snapshot = self._snapshot.refreshed()
        self._journal.tensor_writes.expect_writes(self._snapshot.reach)


def _turn(action: Action) -> SyncPoint:
    phase = _PHASES[action.kind]
    return phase, -action.stage if phase else action.stage


def _check_apart(patches: Sequence[StatePatch]) -> None:
    seen: set[str] = set()
    for patch in patches:
        if twice := seen & patch.names:
            raise UnsharedState(
                f"Modules in several processes write {min(twice)} while their micro-batches "
                "overlap, so it has no one value. Leave microbatches out, or give each its own."
            )
        seen |= patch.names


def _send(runner: ProcessRunner, peers: Sequence[int], patches: dict[Any, StatePatch]) -> None:
    headers = {key: patch.header() for key, patch in patches.items()}
    for peer in peers:
        runner.world.send_object(peer, headers)
        for patch in patches.values():
            if size := len(patch.payload):
                runner.world.host.send(peer, [patch.payload], _manifest(size))


def _receive(runner: ProcessRunner, peer: int) -> dict[Any, StatePatch]:
    def payload(size: int) -> Any:
        return runner.world.host.recv(peer, _manifest(size))()[0]

    return {
        key: StatePatch.received(h, payload) for key, h in runner.world.recv_object(peer).items()
    }


def _manifest(size: int) -> MessageSpec:
    return MessageSpec.of("Python state", (contiguous_spec([size], torch.uint8),))
