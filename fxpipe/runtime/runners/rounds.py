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

from fxpipe._torch import compat
from fxpipe._torch.devices import Readback
from fxpipe._torch.rng import StepSeed
from fxpipe.comm.mesh import DATA
from fxpipe.ir.inputs import Inputs
from fxpipe.runtime import consistency
from fxpipe.runtime.params.fetcher import Loans
from fxpipe.runtime.replicas.averaging import find_buckets

if TYPE_CHECKING:
    from fxpipe.runtime.params.fetcher import ParameterFetcher
    from fxpipe.runtime.program_cache import PreparedCall
    from fxpipe.runtime.replicas.averaging import GradientAverager
    from fxpipe.runtime.replicas.data_parallel import ShardSummary
    from fxpipe.runtime.runners.processes import ProcessRunner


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
        runner: ProcessRunner,
        what: str,
        inputs: Inputs,
        seed: StepSeed,
        readback: Readback,
        nested: bool,
    ) -> None:
        """A call that is `nested` in another operation may run on borrowed weights."""
        self._changed = not nested and (
            runner.placement.has_changed() or not runner.placement.is_placed
        )
        self._crew, self._what, self._inputs, self.seed = runner, what, inputs, seed
        self._digests = consistency.TensorDigests(inputs.tensors, readback)
        self._own_seed = StepSeed.peek()
        seed.adopt(self._own_seed)  # for guards, until the opening round says otherwise
        self.is_committed = False

    def open(self, prepared: PreparedCall | None) -> bool:
        """The opening round. Returns whether every rank can go on with what it has prepared."""
        runner, mesh = self._crew, self._crew.mesh
        contents = consistency.batch_contents(self._inputs, self._digests.values)
        ours = _Opening(
            consistency.text_digest(contents),
            self._own_seed,
            self.seed.used,
            runner.placement.stale,
            self._changed,
            prepared and (prepared.digest, consistency.plan_digest(prepared.plan)),
            self.summarise(prepared) if prepared else None,
        )
        everyone = runner.world.all_gather_object(self._what, ours)
        team = runner.groups.replica.ranks
        if len({everyone[rank].batch for rank in team}) > 1:
            consistency.explain_batches(runner.groups.replica, self._inputs, contents)
        seed = everyone[mesh.grid.flat[0]].seed
        self.seed.adopt(seed)
        runner.groups.connect()
        if any(everyone[rank].stale for rank in team):
            runner.placement.refresh_buffers()
        if any(opening.changed for opening in everyone):
            runner.placement.sync_changes()
            return False

        if any(o.step is None or o.stale or (o.has_drawn and o.seed != seed) for o in everyone):
            return False
        replicas = [[everyone[r] for r in mesh.ranks_at(DATA, d)] for d in range(mesh.size(DATA))]
        if any(len({opening.step for opening in replica}) > 1 for replica in replicas):
            return False
        if runner.replicas:
            shards: list[Any] = [replica[0].shard for replica in replicas]
            total = sum(shard.rows for shard in shards)
            if not all(total in opening.shard.totals for opening in everyone):  # type: ignore[union-attr]
                return False
            runner.replicas.adopt([everyone[rank].shard for rank in runner.groups.data.ranks])
        return True

    def summarise(self, prepared: PreparedCall) -> ShardSummary | None:
        runner, replicas, staged = self._crew, self._crew.replicas, prepared.compiled
        if not replicas:
            return None
        digests = dict(zip(self._inputs.names, self._digests.values, strict=True))
        buckets = {}
        if prepared.alone and prepared.plan.backward and not replicas.in_no_sync:
            loans = Loans.of(staged, runner)
            buckets = find_buckets(replicas, staged, loans, runner.placement, runner.rank)
        return replicas.summarize(staged, prepared.plan, prepared.point, digests, buckets)


def commit(runner: ProcessRunner, vote: _Vote | None = None, wait: bool = True) -> list[_Vote]:
    """Returns each process's vote, once all have come this far. `wait`: for the device first."""
    call, vote = runner.call, vote or _Vote()
    if call and not call.is_committed:
        vote = vote._replace(has_drawn=call.seed.used)
    if wait:
        runner.groups.synchronize()
    found = runner.world.all_gather_object(
        "commits", None if vote == _Vote() else vote, purpose="commit"
    )
    votes = [each or _Vote() for each in found]
    if any(each.has_drawn for each in votes):
        StepSeed.draw()  # on all ranks, or their next shuffles would differ
    if call:
        call.is_committed = True
    return votes


def commit_gradients(
    runner: ProcessRunner, supply: ParameterFetcher, averaging: GradientAverager | None, alone: bool
) -> None:
    """Ends the stages' backward pass, before autograd is handed their gradients.

    Sometimes a part of the step follows that: FSDP2's scatter, averaging in `.grad`, or a hook. It
    then gets a commit of its own, and if it fails, the gradients are cleared.
    """
    sharded, weights = supply.sharding is not None, supply.loans.traced.values()
    goes_on = sharded or bool(averaging and averaging.has_rest)
    if runner.call:  # train_step, whose errors must reach all ranks
        goes_on |= not alone or any(map(compat.has_gradient_hooks, weights))
    vote = _Vote(goes_on=goes_on, averaged=averaging and averaging.wait())
    if sharded:
        vote = vote._replace(unused=supply.unused_sharded())
    votes = commit(runner, vote, wait=not sharded)  # FSDP2's turn to wait comes after its scatter
    replicas = _of_replicas(runner, votes)
    if averaging:
        averaging.deliver([each.averaged for each in replicas])
    unused: list[Any] = [each.unused for each in replicas]
    if sharded and None not in unused:
        supply.usage.unused = frozenset.intersection(*unused)
    if any(each.goes_on for each in votes):
        runner.uncommitted = supply.loans.traced
        # Queued from a callback, it runs after those that FSDP2 has yet to queue.
        finish = lambda: _commit_the_rest(runner, supply, averaging)  # noqa: E731
        compat.after_backward(lambda: compat.after_backward(finish))


def _commit_the_rest(
    runner: ProcessRunner, supply: ParameterFetcher, averaging: GradientAverager | None
) -> None:
    runner.uncommitted = supply.loans.traced  # the backward pass may have covered several calls
    with runner.groups.guarded():
        votes = commit(runner, _Vote(averaged=averaging and averaging.average_the_rest()))
        if averaging:
            averaging.deliver_the_rest([each.averaged for each in _of_replicas(runner, votes)])
    runner.uncommitted = None


def _of_replicas(runner: ProcessRunner, votes: Sequence[_Vote]) -> list[_Vote]:
    return [votes[rank] for rank in runner.groups.data.ranks]
