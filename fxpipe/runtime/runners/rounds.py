"""The control messages that keep the processes of a job in step. A call has two rounds of them:

    opening round   Are the call, the batch, the graph and the plan the same? What do the replicas
                    hold? Messages have no headers, so none may be sent until that is known.
    commit          Has every rank finished, with no error on any link? Until all have, no rank
                    returns a result or adds to `.grad`.

A call that must first trace or plan needs a few more.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol, TypeVar

from torch import Tensor

from fxpipe._torch import compat, rng
from fxpipe._torch.devices import Readback
from fxpipe._torch.rng import StepSeed
from fxpipe.comm.distributed_group import MeshGroups
from fxpipe.comm.group import Group
from fxpipe.comm.mesh import DATA
from fxpipe.partition.plan import Plan
from fxpipe.runtime import consistency
from fxpipe.runtime.cached_program import PreparedCall
from fxpipe.runtime.call import PipelineCall
from fxpipe.runtime.params.distributed_placement import DistributedPlacement
from fxpipe.runtime.params.fetcher import ParameterFetcher
from fxpipe.runtime.replicas.averaging import GradientAverager, Irregular, find_buckets
from fxpipe.runtime.replicas.data_parallel import Replicas, ShardSummary
from fxpipe.runtime.runners.rollback import TensorRollback

T = TypeVar("T")


class StepWeights(Protocol):
    """The weights whose gradients a step hands to autograd, such as a `ParameterFetcher`'s."""

    @property
    def traced(self) -> Mapping[str, Tensor]: ...


class _Opening(NamedTuple):
    """What a process says in the opening round."""

    batch: int  # a digest
    seed: int
    has_drawn: bool  # from that seed, to check a guard
    has_stale_buffers: bool
    model_changed: bool  # it may have weights that the ranks have not compared
    step: Hashable  # digests of its graph, sizes and plan; None if it has yet to trace or to plan
    shard: ShardSummary | None
    generators: int | None  # a digest of the random generators, if the model's Python will draw


class _Vote(NamedTuple):
    """What a process says in a commit. In a plain step every field has its default."""

    has_drawn: bool = False
    needs_second_commit: bool = False  # more may fail after autograd has been given the gradients
    irregular: Irregular | None = None  # among the gradients that it has averaged
    unused: frozenset[str] | None = frozenset()  # sharded weights with no gradient; None: unknown


@dataclass
class _OpenCall:
    """A call, from its start to its commit."""

    what: str
    call: PipelineCall
    digests: consistency.TensorDigests  # of its inputs
    own_seed: int
    model_changed: bool
    generators_agree: bool = False
    is_committed: bool = False


class ControlRounds:
    """One process's side of the control messages of one pipeline."""

    def __init__(
        self, groups: MeshGroups, placement: DistributedPlacement, rollback: TensorRollback
    ) -> None:
        self.groups = groups
        self._placement = placement
        self._rollback = rollback
        self._current: _OpenCall | None = None
        self._opened_at = time.monotonic()  # when the ranks began their latest operation

    @contextmanager
    def operation(self, what: str) -> Iterator[None]:
        """Surrounds something that has no batch, such as saving, with a round at each end."""
        groups, world = self.groups, self.groups.world
        is_nested = groups.is_busy  # The model may then be running on gathered weights.
        with self._guarded_from_the_start():
            changes = world.all_gather_object(what, not is_nested and self._placement.has_changed())
            self._opened_at = time.monotonic()
            groups.connect()
            if any(changes):
                self._placement.sync_changes()
            yield
            with world.extended_timeout():
                groups.synchronize()
                world.all_gather_object(f"ends: {what}", None)

    @contextmanager
    def calling(self, what: str, call: PipelineCall, readback: Readback) -> Iterator[None]:
        """Surrounds a call, which must `open` once `readback` has ended. It commits at the end."""
        placement, outer = self._placement, self._current
        is_nested = self.groups.is_busy
        with self._guarded_from_the_start():
            changed = not is_nested and (placement.has_changed() or not placement.is_placed)
            digests = consistency.TensorDigests(call.inputs.tensors, readback)
            current = self._current = _OpenCall(what, call, digests, StepSeed.peek(), changed)
            call.seed.adopt(current.own_seed)  # for guards, until the opening round says otherwise
            try:
                yield
                if not current.is_committed:
                    self._commit(_Vote())
            finally:
                self._current = outer

    def open(
        self, prepared: PreparedCall | None, replicas: Replicas | None, lazily: bool = False
    ) -> bool:
        """The opening round. It checks the batch, and gives all ranks one seed.

        Returns whether every rank can go on with what it has prepared, and need not trace or plan.
        """
        groups, placement, current = self.groups, self._placement, self._current
        assert current
        inputs, seed = current.call.inputs, current.call.seed
        contents = consistency.batch_contents(inputs, current.digests.values)
        own = _Opening(
            batch=consistency.text_digest(contents),
            seed=current.own_seed,
            has_drawn=seed.used,
            has_stale_buffers=placement.stale,
            model_changed=current.model_changed,
            step=prepared and (prepared.identity, consistency.plan_digest(prepared.plan)),
            shard=self._summarize(prepared, replicas) if prepared and replicas else None,
            generators=consistency.generators_digest(groups.device) if lazily else None,
        )
        openings = groups.world.all_gather_object(current.what, own)
        in_replica = [openings[rank] for rank in groups.replica.ranks]
        if len({opening.batch for opening in in_replica}) > 1:
            consistency.explain_batches(groups.replica, inputs, contents)
        common_seed = openings[groups.mesh.grid.flat[0]].seed
        seed.adopt(common_seed)
        current.generators_agree = lazily and len({o.generators for o in openings}) == 1
        groups.connect()
        if any(opening.has_stale_buffers for opening in in_replica):
            placement.refresh_buffers()
        if any(opening.model_changed for opening in openings):
            placement.sync_changes()
            all_ready = False
        else:
            all_ready = self._are_all_ready(openings, common_seed, replicas)
        if all_ready and replicas:
            replicas.adopt([openings[rank].shard for rank in groups.data.ranks])
        self._opened_at = time.monotonic()
        return all_ready

    def _are_all_ready(
        self, openings: Sequence[_Opening], seed: int, replicas: Replicas | None
    ) -> bool:
        """Whether what each rank has prepared is valid, and is the same within each replica."""
        for opening in openings:
            drew_from_wrong_seed = opening.has_drawn and opening.seed != seed
            if opening.step is None or opening.has_stale_buffers or drew_from_wrong_seed:
                return False
        mesh = self.groups.mesh
        by_replica = [[openings[r] for r in mesh.ranks_at(DATA, d)] for d in range(mesh.size(DATA))]
        if any(len({opening.step for opening in replica}) > 1 for replica in by_replica):
            return False
        if not replicas:
            return True
        total = sum(replica[0].shard.rows for replica in by_replica if replica[0].shard)
        return all(opening.shard and total in opening.shard.totals for opening in openings)

    def align_generators(self) -> None:
        """Gives all ranks the first one's random state, unless they opened with the same.

        They then draw the same masks in the model's Python, and so stay alike from call to call.
        """
        if not (self._current and self._current.generators_agree):
            rng.align(self.gather, self.groups.device)

    def gather(self, what: str, item: T) -> list[T]:
        """An item from each process, once all have done what this one has just done."""
        return self._gather_after_work(self.groups.world, what, item)

    def wait_for_all(self, what: str) -> None:
        """Waits until the other processes have done what this one has just done."""
        self.gather(what, None)

    def agree_on_plan(
        self, program: Hashable, known: Plan | None, make: Callable[[], Plan]
    ) -> Plan:
        """One plan for a replica's ranks, which must all have traced the same `program`."""
        replica = self.groups.replica
        own = program, known and consistency.plan_digest(known)
        programs, plans = zip(*self._gather_after_work(replica, "has traced", own), strict=True)
        consistency.check_programs(programs, replica.ranks)
        if known and len(set(plans)) == 1:
            return known
        return replica.run_on_first("plans", lambda: known or make())

    def compare_shards(self, prepared: PreparedCall, replicas: Replicas) -> None:
        """Tells the replicas what the opening round would have, had they all been prepared."""
        own = self._summarize(prepared, replicas)
        replicas.adopt(self._gather_after_work(replicas.group, "has planned", own))

    def _summarize(self, prepared: PreparedCall, replicas: Replicas) -> ShardSummary:
        assert self._current
        staged, plan, current = prepared.staged, prepared.plan, self._current
        digests = dict(zip(current.call.inputs.names, current.digests.values, strict=True))
        buckets = {}
        if prepared.is_self_contained and plan.backward and not replicas.in_no_sync:
            buckets = find_buckets(staged, replicas, self._placement, self.groups.pipeline.rank)
        return replicas.summarize(staged, plan, prepared.point, digests, buckets)

    def _gather_after_work(self, group: Group, what: str, item: T) -> list[T]:
        """All-gathers `item`. The timeout grows by the time that this rank spent, as on tracing."""
        with group.extended_timeout(self.groups.timeout + time.monotonic() - self._opened_at):
            return group.all_gather_object(what, item)

    @contextmanager
    def backward(self, grads: Sequence[Tensor | None]) -> Iterator[None]:
        """Surrounds the stages' backward pass. `grads` must be the same on a replica's ranks."""
        with self.groups.guarded():
            if self._current is None:  # The caller has computed them, outside any call.
                replica, own = self.groups.replica, consistency.gradient_fingerprints(grads)
                found = replica.all_gather_object("runs backward", own)
                consistency.check_gradient_fingerprints(found, replica.ranks)
            yield

    def commit_gradients(
        self, parameters: StepWeights, averager: GradientAverager | None, self_contained: bool
    ) -> None:
        """Ends the stages' backward pass, before autograd is given their gradients.

        Sometimes a part of the step follows that: FSDP2's scatter, averaging in `.grad`, or a hook.
        It then gets a second commit, and if it fails, the gradients are cleared.
        """
        fetcher = parameters if isinstance(parameters, ParameterFetcher) else None
        weights, usage = parameters.traced, fetcher.usage if fetcher else None
        goes_on = usage is not None or bool(averager and averager.has_late_gradients)
        if self._current:  # a train_step, whose errors must reach all ranks
            goes_on |= not self_contained or any(map(compat.has_gradient_hooks, weights.values()))
        vote = _Vote(needs_second_commit=goes_on, irregular=averager.wait() if averager else None)
        if fetcher and usage:
            vote = vote._replace(unused=fetcher.unused_sharded())
        # Under FSDP2, the step's wait for the device comes after its scatter.
        votes = self._commit(vote, wait_for_device=usage is None)
        of_replicas = [votes[rank] for rank in self.groups.data.ranks]
        if averager:
            averager.finish([each.irregular for each in of_replicas])
        unused = [each.unused for each in of_replicas if each.unused is not None]
        if usage and len(unused) == len(of_replicas):
            usage.unused = frozenset.intersection(*unused)
        if any(each.needs_second_commit for each in votes):
            self._rollback.mark_uncommitted(weights)
            # Queued from a callback, it runs after those that FSDP2 has yet to queue.
            second_commit = partial(self._commit_after_backward, parameters, averager)
            compat.after_backward(partial(compat.after_backward, second_commit))

    def _commit_after_backward(
        self, parameters: StepWeights, averager: GradientAverager | None
    ) -> None:
        # The backward pass may have covered several calls, of which another has just committed.
        self._rollback.mark_uncommitted(parameters.traced)
        with self.groups.guarded():
            votes = self._commit(_Vote(irregular=averager.average_late() if averager else None))
            if averager:
                averager.finish_late([votes[rank].irregular for rank in self.groups.data.ranks])
        self._rollback.mark_committed()

    def _commit(self, vote: _Vote, wait_for_device: bool = True) -> list[_Vote]:
        """Returns each process's vote, once all have come this far without an error."""
        current = self._current
        if current and not current.is_committed:
            vote = vote._replace(has_drawn=current.call.seed.used)
        if wait_for_device:
            self.groups.synchronize()
        message = None if vote == _Vote() else vote
        found = self.groups.world.all_gather_object("commits", message, purpose="commit")
        votes = [each or _Vote() for each in found]
        if any(each.has_drawn for each in votes):
            StepSeed.draw()  # on all ranks, or their next shuffles would differ
        if current:
            current.is_committed = True
        return votes

    @contextmanager
    def _guarded_from_the_start(self) -> Iterator[None]:
        """Surrounds an operation that begins with a round, so that a failure reaches every rank."""
        if self.groups.is_busy:
            with self.groups.guarded(begins=True):
                yield
            return
        self._rollback.mark_committed()  # after a backward pass that the user's own code has ended
        with self._rollback.clearing_gradients(), self.groups.guarded(begins=True):
            yield
