"""What the processes tell each other at the two ends of a call.

    opening round   Are the call, the batch, the graph and the plan the same? What do the replicas
                    hold? Messages have no headers, so none may be sent until that is known.
    commit          Has every rank finished, with no error on any link? Until all have, no rank
                    returns a result or adds to `.grad`.

A call whose trace and plan are known needs no other exchange between the hosts.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from fxpipe import torch_internals as internals
from fxpipe.randomness import StepSeed
from fxpipe.runtime.distributed import agreement
from fxpipe.runtime.mesh import DATA, PIPELINE, TENSOR
from fxpipe.tracer import Inputs
from fxpipe.transfers import Readback

if TYPE_CHECKING:
    from fxpipe.runtime.distributed.averaging import Averaging
    from fxpipe.runtime.distributed.processes import Processes
    from fxpipe.runtime.distributed.replicas import ShardSummary
    from fxpipe.runtime.planning import Prepared
    from fxpipe.runtime.supply import Supply


class _Opening(NamedTuple):
    batch: int  # a digest
    seed: int
    has_drawn: bool  # from that seed, to check a guard
    stale: bool  # some of this rank's buffers are out of date
    changed: bool  # its model may have weights that the ranks have not compared
    step: Any  # digests of its graph, sizes and plan; None if it has yet to trace or to plan
    shard: ShardSummary | None


class _Vote(NamedTuple):
    """Goes with a commit. In a plain step every field has its default."""

    has_drawn: bool = False
    goes_on: bool = False  # more may fail after the gradients are handed to autograd
    averaged: Any = None  # which averaged gradients this replica lacks, or has as sparse tensors
    unused: frozenset[str] | None = frozenset()  # sharded weights with no gradient; None: unknown


class Call:
    """One call of a pipeline, from its opening round to its commit."""

    def __init__(
        self,
        crew: Processes,
        what: str,
        inputs: Inputs,
        seed: StepSeed,
        readback: Readback,
        nested: bool,
    ) -> None:
        """A call that is `nested` in another operation may run on borrowed weights."""
        self._changed = not nested and (
            crew.residence.has_changed() or not crew.residence.is_placed
        )
        self._crew, self._what, self._inputs, self.seed = crew, what, inputs, seed
        self._digests = agreement.Digests(inputs.tensors, readback)
        self._own_seed = StepSeed.peek()
        seed.adopt(self._own_seed)  # for guards, until the opening round says otherwise
        self.is_committed = False

    def open(self, prepared: Prepared | None) -> bool:
        """The opening round. Returns whether every rank can go on with what it has prepared."""
        crew, mesh = self._crew, self._crew.mesh
        contents = agreement.batch_contents(self._inputs, self._digests.values)
        ours = _Opening(
            agreement.text_digest(contents),
            self._own_seed,
            self.seed.used,
            crew.residence.stale,
            self._changed,
            prepared and (prepared.digest, agreement.plan_digest(prepared.plan)),
            self.summarise(prepared) if prepared else None,
        )
        everyone = crew.world.gather(self._what, ours)
        team = mesh.team(PIPELINE, TENSOR)
        if len({everyone[rank].batch for rank in team}) > 1:
            agreement.explain_batches(crew.world, team, self._inputs, contents)
        seed = everyone[mesh.grid.flat[0]].seed
        self.seed.adopt(seed)
        crew.connect()
        if any(everyone[rank].stale for rank in team):
            crew.residence.refresh_buffers()
        if any(opening.changed for opening in everyone):
            crew.residence.admit_changes()
            return False

        if any(o.step is None or o.stale or (o.has_drawn and o.seed != seed) for o in everyone):
            return False
        replicas = [[everyone[r] for r in mesh.grid[:, d].flat] for d in range(mesh.size(DATA))]
        if any(len({opening.step for opening in replica}) > 1 for replica in replicas):
            return False
        if crew.replicas:
            shards: list[Any] = [replica[0].shard for replica in replicas]
            total = sum(shard.rows for shard in shards)
            if not all(total in opening.shard.totals for opening in everyone):  # type: ignore[union-attr]
                return False
            crew.replicas.adopt([everyone[rank].shard for rank in crew.replicas.team])
        return True

    def summarise(self, prepared: Prepared) -> ShardSummary | None:
        replicas = self._crew.replicas
        digests = dict(zip(self._inputs.names, self._digests.values, strict=True))
        return replicas.summarise(prepared, digests) if replicas else None


def commit(crew: Processes, vote: _Vote | None = None, wait: bool = True) -> list[_Vote]:
    """Returns each process's vote, once all have come this far. `wait`: for the device first."""
    call, vote = crew.call, vote or _Vote()
    if call and not call.is_committed:
        vote = vote._replace(has_drawn=call.seed.used)
    if wait:
        crew.synchronize()
    found = crew.world.gather("commits", None if vote == _Vote() else vote, purpose="commit")
    votes = [each or _Vote() for each in found]
    if any(each.has_drawn for each in votes):
        StepSeed.draw()  # on all ranks, or their next shuffles would differ
    if call:
        call.is_committed = True
    return votes


def commit_gradients(
    crew: Processes, supply: Supply, averaging: Averaging | None, alone: bool
) -> None:
    """Ends the stages' backward pass, before autograd is handed their gradients.

    Sometimes a part of the step follows that: FSDP2's scatter, averaging in `.grad`, or a hook. It
    then gets a commit of its own, and if it fails, the gradients are cleared.
    """
    sharded, weights = supply.sharding is not None, supply.loans.traced.values()
    goes_on = sharded or bool(averaging and averaging.has_rest)
    if crew.call:  # train_step, whose errors must reach all ranks
        goes_on |= not alone or any(map(internals.has_gradient_hooks, weights))
    vote = _Vote(goes_on=goes_on, averaged=averaging and averaging.wait())
    if sharded:
        vote = vote._replace(unused=supply.unused_sharded())
    votes = commit(crew, vote, wait=not sharded)  # FSDP2's turn to wait comes after its scatter
    replicas = _of_replicas(crew, votes)
    if averaging:
        averaging.deliver([each.averaged for each in replicas])
    unused: list[Any] = [each.unused for each in replicas]
    if sharded and None not in unused:
        supply.usage.unused = frozenset.intersection(*unused)
    if any(each.goes_on for each in votes):
        crew.uncommitted = supply.loans.traced
        # Queued from a callback, it runs after those that FSDP2 has yet to queue.
        finish = lambda: _commit_the_rest(crew, supply, averaging)  # noqa: E731
        internals.after_backward(lambda: internals.after_backward(finish))


def _commit_the_rest(crew: Processes, supply: Supply, averaging: Averaging | None) -> None:
    crew.uncommitted = supply.loans.traced  # the backward pass may have covered several calls
    with crew.guarded():
        votes = commit(crew, _Vote(averaged=averaging and averaging.average_the_rest()))
        if averaging:
            averaging.deliver_the_rest([each.averaged for each in _of_replicas(crew, votes)])
    crew.uncommitted = None


def _of_replicas(crew: Processes, votes: Sequence[_Vote]) -> list[_Vote]:
    return [votes[rank] for rank in crew.mesh.team(DATA)]
