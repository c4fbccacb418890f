"""Gets each weight to the code that reads it during one step, and each change back to its home."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property

from torch import Tensor, nn

from fxpipe import ops
from fxpipe._torch.devices import move
from fxpipe.comm.backend import StridedSpec
from fxpipe.ir.program import has_effects
from fxpipe.opaque.module import OpaqueModule
from fxpipe.runtime.params.gradients import ALL, GradientAccumulator
from fxpipe.runtime.params.transfers import Transfer
from fxpipe.runtime.runners.threads import ThreadRunner
from fxpipe.runtime.staged_program import ProgramStage, StagedProgram


class Loans:
    """Which ranks read weights that they do not hold. It is the same at every step."""

    def __init__(self, compiled: StagedProgram, runner: ThreadRunner) -> None:
        self._compiled, self.traced = compiled, compiled.program.trace.weights
        self._owners = runner.placement.owners
        self.holders = {n: runner.placement.holders(self.traced.whole(n)) for n in compiled.weights}
        self._everyone = range(len(runner.devices))
        results = (str(node.target) for node in compiled.program.results if node.op == "get_attr")
        self._outside = {*compiled.prologue.weights, *compiled.tail.weights, *results}
        reads = [(name, stage.rank) for stage in compiled.stages for name in stage.segment.weights]
        self.borrowed = [
            (n, rank) for n, rank in dict.fromkeys(reads) if rank not in self.holders[n]
        ]
        self.read_outside = set(map(self.traced.whole, self._outside))  # not just by stages
        self.read = self.read_outside | {self.traced.whole(name) for name, _ in reads}
        self.trained = [
            (name, rank) for name, rank in reads if compiled.weights[name].requires_grad
        ]

    @classmethod
    def of(cls, compiled: StagedProgram, runner: ThreadRunner) -> Loans:
        known = compiled.notes.get(cls)
        if known is None or known._owners is not runner.placement.owners:
            compiled.notes[cls] = cls(compiled, runner)
        return compiled.notes[cls]

    @cached_property
    def returned(self) -> list[tuple[str, int]]:
        """The gradients that a rank sends to others. One for a weight that it holds goes whole."""
        return list(
            dict.fromkeys(
                (self.traced.whole(name) if rank in self.holders[name] else name, rank)
                for name, rank in self.trained
                if any(holder != rank for holder in self.holders[name])
            )
        )

    def pairs(self) -> set[tuple[int, int]]:
        """Each rank that sends something in a step, with each rank that it sends to."""
        compiled, holders = self._compiled, self.holders
        ranks = [stage.rank for stage in compiled.stages]
        pairs = {(ranks[source], ranks[destination]) for source, destination in compiled.links}
        pairs.update((holders[name][0], rank) for name, rank in self.borrowed)
        pairs.update((rank, holder) for name, rank in self.returned for holder in holders[name])
        to_all = {stage.rank for stage in compiled.stages if stage.joined or stage.segment.stores}
        to_all.update(holders[name][0] for name in self._outside if len(holders[name]) == 1)
        return pairs | {(source, rank) for source in to_all for rank in self._everyone}

    def spec(self, name: str) -> StridedSpec:
        meta = self._compiled.weights[name]
        return StridedSpec(meta.shape, meta.stride, meta.dtype)  # type: ignore[arg-type]


class ParameterFetcher:
    def __init__(self, compiled: StagedProgram, runner: ThreadRunner) -> None:
        self._compiled, self._crew = compiled, runner
        self.weights, self.sharding = compiled.program.trace.weights, runner.placement.sharding
        self.loans = Loans.of(compiled, runner)
        if self.sharding:
            self.weights, self.usage = self.sharding.open(self.weights, compiled.stores)
        runner.save_buffers(self._written_buffers())
        self.gradients: dict[
            str, GradientAccumulator
        ] = {}  # of the weights held here, by whole name
        self._borrowed: dict[str, Tensor] = {}
        self._owed: dict[str, GradientAccumulator] = {}  # of borrowed weights

    def _written_buffers(self) -> Iterator[Tensor]:
        stored = (self.loans.traced[name] for name in self._compiled.stores)
        yield from (tensor for tensor in stored if not isinstance(tensor, nn.Parameter))
        yield from map(self._crew.placement.model.get_buffer, self._changed_by_opaque_calls)

    def _is_here(self, name: str) -> bool:
        return self._crew.ranks[0] in self.loans.holders[name]

    def _lend(self, name: str, destinations: Iterable[int]) -> Transfer:
        tensor = self.weights[name] if self._is_here(name) else None
        source, spec = self.loans.holders[name][0], self.loans.spec(name)
        return Transfer(name, source, list(destinations), spec, tensor)

    def for_everyone(self, names: Collection[str]) -> dict[str, Tensor]:
        """Weights for code that every process runs. Only the holder keeps their gradients."""
        everyone, holders = range(len(self._crew.devices)), self.loans.holders
        parcels = (self._lend(name, everyone) for name in names if len(holders[name]) == 1)
        lent = {
            name: tensor.clone().requires_grad_(self._compiled.weights[name].requires_grad)
            for name, tensor in self._crew.exchange("weights", parcels).items()
        }
        found = {name: lent[name] if name in lent else self.weights[name] for name in names}
        # FSDP2 may free what it has gathered before autograd is done with these.
        return {
            n: w.clone() if self.sharding and n in self.sharding.names else w
            for n, w in found.items()
        }

    def borrow_for_stages(self, backward: bool) -> None:
        parcels = (self._lend(name, [rank]) for name, rank in self.loans.borrowed)
        self._borrowed = self._crew.exchange("weights", parcels, wait=False)
        for name, _ in self.loans.trained if backward else ():
            if self._is_here(name) and (whole := self.weights.whole(name)) not in self.gradients:
                self.gradients[whole] = GradientAccumulator(self.weights[whole])

    def stand_ins(
        self, stage: ProgramStage, turn: ops.StageContext, backward: bool
    ) -> dict[str, Tensor]:
        found = {}
        for name in stage.segment.weights:
            borrowed = name in self._borrowed
            source = self._borrowed[name] if borrowed else self.weights[name]
            # A stage may read its weights again for the backward pass, after the tail has written.
            private = name in self._compiled.tail.stores
            found[name] = move(source.detach(), turn.device, copy=private)
            if backward and self._compiled.weights[name].requires_grad:
                leaf = found[name] = nn.Parameter(found[name])
                if borrowed:
                    self._owed.setdefault(name, GradientAccumulator(source)).add_reader(
                        turn, leaf, ALL
                    )
                else:
                    whole, rows = self.weights.parts.get(name, (name, ALL))
                    self.gradients[whole].add_reader(turn, leaf, rows)
        return found

    def begin_gradients(self, in_place: bool) -> None:
        for gradient in self._owed.values():
            gradient.begin(False)
        for name, gradient in self.gradients.items():
            # What a rank sends on to other holders must be this step's gradient alone.
            shared = len(self._crew.ranks) < len(self.loans.holders[name])
            gradient.begin(in_place and not shared)

    def return_gradients(self) -> None:
        """Afterwards each held weight's `GradientAccumulator` has every stage's part."""
        gradients, holders = self.gradients | self._owed, self.loans.holders
        for gradient in gradients.values():
            gradient.collect()

        def parcels() -> Iterator[Transfer]:
            for name, rank in self.loans.returned:
                total = gradients[name].total if rank in self._crew.ranks else None
                yield Transfer((name, rank), rank, holders[name], self.loans.spec(name), total)

        for (name, _), grad in self._crew.exchange("weight gradients", parcels(), True).items():
            if grad is not None:
                whole, rows = self.weights.parts.get(name, (name, ALL))
                self.gradients[whole].add(rows, grad)
        for gradient in self._owed.values():
            gradient.finish()

    def unused_sharded(self) -> frozenset[str] | None:
        """The sharded weights that got no gradient. None if code outside the stages reads one."""
        assert self.sharding
        names = self.sharding.trained()
        if not self.loans.read_outside.isdisjoint(names):
            return None
        used = {name for name, gradient in self.gradients.items() if gradient.total is not None}
        return frozenset(names - used)

    def keep(self, names: Iterable[str], copies: Mapping[str, Tensor]) -> None:
        """Passes on what code has stored in weights that were copies."""
        for name in names:
            if self._is_here(name) and self.weights[name].data_ptr() != copies[name].data_ptr():
                self.weights[name].detach().copy_(copies[name].detach())

    def keep_from_stages(self, stand_ins: Mapping[int, Mapping[str, Tensor]]) -> None:
        """`stand_ins` has the weights of each stage of this process."""
        stages, holders = self._compiled.stages, self.loans.holders
        for index, copies in stand_ins.items():
            self.keep(stages[index].segment.stores, copies)
        parcels = (
            Transfer(
                name,
                s.rank,
                holders[name],
                self.loans.spec(name),
                stand_ins.get(s.index, {}).get(name),
            )
            for s in stages
            for name in sorted(s.segment.stores)
        )
        stored = self._crew.exchange("buffers", parcels)
        self.keep(stored, stored)
        changed, placement = self._changed_by_opaque_calls, self._crew.placement
        placement.share_buffers(changed)
        stored_by_stages = (name for stage in stages for name in stage.segment.stores)
        if replicas := self._crew.replicas:
            names = {*changed, *stored_by_stages}
            replicas.align_buffers(placement.model, names, may_resize=bool(changed))

    @property
    def _changed_by_opaque_calls(self) -> dict[str, int]:
        notes = self._compiled.notes
        if OpaqueModule not in notes:
            notes[OpaqueModule] = {
                name: stage.rank
                for stage in self._compiled.stages
                for node in stage.segment.nodes
                if isinstance(node.target, OpaqueModule) and has_effects(node)
                for name in node.target.buffers
            }
        return notes[OpaqueModule]
