"""A `Division`, cut into stages: what each runs for each micro-batch, and what it exchanges."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn

from fxpipe.comm.backend import contiguous_spec
from fxpipe.ir.graph import TensorMeta
from fxpipe.kernels.signature import StridedSpec
from fxpipe.lazy.division.result import Division, LazyMicrobatch, SlicedStep
from fxpipe.lazy.graph import Call, Value
from fxpipe.lazy.regions import Region, shape_of, union, whole
from fxpipe.ops.generators import StageGenerators
from fxpipe.runtime.lazy.stages.assignment import StageAssigner
from fxpipe.runtime.lazy.stages.gradient_paths import GradientPaths
from fxpipe.runtime.lazy.stages.kinds import is_attention, is_foreign, is_opaque
from fxpipe.runtime.lazy.stages.layers import Substitutes
from fxpipe.runtime.lazy.stages.writer import DeferredRoutine, Piece, Script
from fxpipe.runtime.lowering.instructions import Route
from fxpipe.runtime.lowering.outline import Outline, StageOutline
from fxpipe.runtime.lowering.ports import Ports
from fxpipe.runtime.runners.runner import Runner


class Source(NamedTuple):
    """What is known of a source `Value` in every process."""

    meta: TensorMeta
    weight: str | None
    rank: int | None


class Feed(NamedTuple):
    """What one stage reads of one source, for one micro-batch."""

    stage: int
    microbatch: int
    source: int
    region: Region


class ResultPiece(NamedTuple):
    """One micro-batch's part of a joined value, and its key among the stage's outputs."""

    microbatch: int
    key: int
    region: Region


class StagePart(NamedTuple):
    """One stage's code for one micro-batch."""

    ports: Ports
    routine: DeferredRoutine
    keys: Mapping[int, int]  # among its inputs, of each source that it reads


@dataclass(frozen=True)
class LazyStage:
    """A `StageDefinition`."""

    outline: StageOutline
    always_needs_grad_mode: bool
    generators: StageGenerators
    stateful_modules: Collection[nn.Module] = ()


class StagedDivision:
    """The stages of one evaluation. Only those of this process get code.

    Sources and joined values are known by their indices in `sources` and `division.joined`.
    """

    def __init__(
        self,
        division: Division,
        sources: Sequence[Value],
        assigner: StageAssigner,
        runner: Runner,
        draws: Mapping[Call, int],
    ) -> None:
        needed = {step.call for microbatch in division.microbatches for step in microbatch.steps}
        calls = [call for call in division.body if call in needed]
        stage_of = assigner.assign(calls)
        self._ranks = ranks = assigner.plan.ranks
        self.devices = [runner.devices[rank] for rank in ranks]
        self.sources = [Source(value.meta, value.weight, value.rank) for value in sources]
        self.joined = [value.meta for value in division.joined]
        self.makers = [
            stage_of.get(v.call, len(ranks) - 1) if v.call else 0 for v in division.joined
        ]
        self.pieces: list[list[ResultPiece]] = [[] for _ in self.joined]  # of this process
        self.feeds: list[Feed] = []  # other than weights and constants
        self.parts: dict[tuple[int, int], StagePart] = {}  # by stage and micro-batch
        self.messages: dict[Route, tuple[StridedSpec, ...]] = {}

        router = _Router(self, division, sources, stage_of, draws)
        own_stages = [stage for stage, rank in enumerate(ranks) if rank in runner.ranks]
        for index, microbatch in enumerate(division.microbatches):
            router.route(index, microbatch, own_stages)
        self.stages = [
            self._stage(index, [call for call in calls if stage_of[call] == index], read, draws)
            for index, read in enumerate(router.read)
        ]
        read = {value for some in router.read for value in some}
        self.gradient_paths = GradientPaths(division, sources, needed, read)
        self.outline = self._outline(read)

    def _stage(
        self, index: int, calls: Sequence[Call], read: Iterable[Value], draws: Mapping[Call, int]
    ) -> LazyStage:
        device = self.devices[index]
        signatures = {call.signature for call in calls}
        foreign = set(filter(is_foreign, signatures))
        opaque = set(filter(is_opaque, foreign))
        random = {draws[call]: call.signature for call in calls if call.signature.random}
        generators = StageGenerators(
            device,
            draws=bool(random),
            has_opaque=bool(opaque),
            user_code={serial for serial, each in random.items() if each in foreign},
            attention={serial for serial, each in random.items() if is_attention(each)},
        )
        weights = sorted({value.weight for value in read if value.weight is not None})
        outline = StageOutline(index, self._ranks[index], device, weights, bool(foreign))
        needs_grad = any(call.signature in opaque and call.context.grad for call in calls)
        return LazyStage(outline, needs_grad, generators)

    def _outline(self, read: Iterable[Value]) -> Outline:
        fed = [(self.sources[feed.source], self._ranks[feed.stage]) for feed in self.feeds]
        return Outline(
            stages=[stage.outline for stage in self.stages],
            links=sorted({route[:2] for route in self.messages}),
            weights={value.weight: value.meta for value in read if value.weight is not None},
            feeds_need_gradients=any(source.meta.requires_grad for source, _ in fed),
            has_remote_feeds=any(source.rank not in (None, rank) for source, rank in fed),
        )


class _Router:
    """Fills a `StagedDivision`. A value goes straight from the stage that makes it to each that
    reads it, as the smallest region that covers what is read there."""

    def __init__(
        self,
        staged: StagedDivision,
        division: Division,
        sources: Sequence[Value],
        stage_of: Mapping[Call, int],
        draws: Mapping[Call, int],
    ) -> None:
        self.read: list[set[Value]] = [set() for _ in staged.devices]  # each stage's sources
        self._staged = staged
        self._stage_of = stage_of
        self._draws = draws
        self._substitutes = list(map(Substitutes, staged.devices))
        self._sources = {value: index for index, value in enumerate(sources)}
        self._joined = {value: index for index, value in enumerate(division.joined)}
        # A stage gets all of a weight or a constant, once for all micro-batches.
        self._given_whole = {
            value: whole(value.meta.shape)
            for value in sources
            if value.weight is not None or value.constant is not None
        }

    def route(self, index: int, microbatch: LazyMicrobatch, own_stages: Iterable[int]) -> None:
        staged = self._staged
        steps, inputs = self._by_stage(microbatch.steps)
        sent: dict[tuple[int, int], dict[Value, Region]] = {}
        for stage, needs in enumerate(inputs):
            for value, region in needs.items():
                if value.call:
                    sent.setdefault((self._stage_of[value.call], stage), {})[value] = region
                    continue
                self.read[stage].add(value)
                if value not in self._given_whole:
                    staged.feeds.append(Feed(stage, index, self._sources[value], region))
        for (source, destination), pieces in sent.items():
            staged.messages[Route(source, destination, index)] = _specs(pieces.items())
            if trained := [piece for piece in pieces.items() if piece[0].meta.requires_grad]:
                staged.messages[Route(destination, source, index)] = _specs(trained)

        for stage in own_stages:
            receives = {a: list(pieces) for (a, b), pieces in sent.items() if b == stage}
            sends = {b: list(pieces.items()) for (a, b), pieces in sent.items() if a == stage}
            results = [
                piece
                for piece in microbatch.results.items()
                if staged.makers[self._joined[piece[0]]] == stage
            ]
            outputs = [piece for pieces in (*sends.values(), results) for piece in pieces]
            device, substitutes = staged.devices[stage], self._substitutes[stage]
            script = Script(inputs[stage], steps[stage], outputs, self._draws, device, substitutes)
            keys = {value: key for key, value in enumerate(inputs[stage])}
            ports = _ports(keys, receives, sends, results)
            for (value, region), key in zip(results, ports.joined, strict=True):
                staged.pieces[self._joined[value]].append(ResultPiece(index, key, region))
            fed = {self._sources[value]: key for value, key in keys.items() if not value.call}
            staged.parts[stage, index] = StagePart(ports, DeferredRoutine(script), fed)

    def _by_stage(
        self, steps: Iterable[SlicedStep]
    ) -> tuple[list[list[SlicedStep]], list[dict[Value, Region]]]:
        """Each stage's steps, and what they read that they do not compute."""
        stage_of, given_whole = self._stage_of, self._given_whole
        own: list[list[SlicedStep]] = [[] for _ in self.read]
        inputs: list[dict[Value, Region]] = [{} for _ in self.read]
        for step in steps:
            stage = stage_of[step.call]
            own[stage].append(step)
            needs = inputs[stage]
            for value, region in zip(step.call.inputs, step.sliced.inputs, strict=True):
                if region is None or (value.call and stage_of[value.call] == stage):
                    continue
                needs[value] = given_whole.get(value) or union(needs.get(value), region) or ()
        return own, inputs


def _ports(
    inputs: Mapping[Value, int],
    receives: Mapping[int, Sequence[Value]],
    sends: Mapping[int, Sequence[Piece]],
    results: Sequence[Piece],
) -> Ports:
    """Numbers the outputs after the inputs: first those that are sent, and then the results."""
    values = list(inputs)

    def number(pieces: Sequence[Piece]) -> range:
        values.extend(value for value, _ in pieces)
        return range(len(values) - len(pieces), len(values))

    sent = {stage: number(pieces) for stage, pieces in sends.items()}
    joined = number(results)
    return Ports(
        inputs=range(len(inputs)),
        outputs=range(len(inputs), len(values)),
        receives={stage: [inputs[value] for value in some] for stage, some in receives.items()},
        sends=sent,
        joined=joined,
        trained={key for key, v in enumerate(values) if v.meta.requires_grad and not v.weight},
    )


def spec_of_piece(region: Region, dtype: torch.dtype) -> StridedSpec:
    return contiguous_spec(shape_of(region), dtype)


def _specs(pieces: Iterable[tuple[Value, Region]]) -> tuple[StridedSpec, ...]:
    return tuple(spec_of_piece(region, value.meta.dtype) for value, region in pieces)
