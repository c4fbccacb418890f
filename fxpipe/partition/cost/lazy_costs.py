"""From a recorded graph to the chain of units that the search works on.

A call runs on the latest stage among its weights' and its inputs'. So a unit begins where a module
first reads its weights, and has every call for which those are the latest. A vision tower that runs
once for each image has one unit for each layer, with the work of all the images.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
from torch import nn

from fxpipe._text import format_seconds
from fxpipe._torch import compat
from fxpipe.ir.graph import op_name
from fxpipe.lazy.division.result import Division, LazyMicrobatch
from fxpipe.lazy.graph import Call, Value, calls_for
from fxpipe.partition.cost.chain import Chain, ChainEdge, ChainWeight
from fxpipe.partition.cost.chain_weights import list_weights
from fxpipe.partition.cost.lazy_calls import CallCost, CallCosts, Corrections, measure
from fxpipe.partition.cost.profile import DeviceProfile
from fxpipe.partition.cost.program_costs import bookkeeping_seconds
from fxpipe.partition.cost.timing import with_python
from fxpipe.partition.hardware.devices import Cluster, Device

_RECORDING = 60e-6  # Python's seconds to record a call
_SLICING = 10e-6  # and to find each micro-batch's part of it
_NOTICEABLE = 0.5  # seconds

_Output = tuple[Call, int]


@dataclass
class _Unit:
    """The calls for which some module's weights are the latest."""

    name: str
    module: str
    stage: int  # where those weights are, if they are placed
    modules: set[str] = field(default_factory=set)  # that begin here


class LazyCosts:
    """The cost model of one recorded graph: gives its `Chain` for any micro-batch count.

    `divide` divides the graph of `results`. `stages` has the stage of each weight that is placed.
    """

    def __init__(
        self,
        results: Sequence[Value],
        divide: Callable[[int], Division],
        model: nn.Module,
        cluster: Cluster,
        profiles: Mapping[Device, DeviceProfile],
        corrections: Corrections,
        call_costs: CallCosts,
        stages: Mapping[str, int],
    ) -> None:
        self._calls = calls_for(results)
        self._divide = cache(divide)
        self._model = model
        self._cluster = cluster
        self._profiles = profiles
        self._corrections = corrections
        self._call_costs = call_costs
        self._views: dict[Call | None, str] = {}  # the calls that only view or cast a weight
        self._units, homes = self._find_units(stages)
        self._unit_of: dict[Call, int] = {}
        for call in self._calls:
            units = (
                self._unit_of[value.call] if value.call else homes.get(value.weight, 0)
                for value in call.inputs
            )
            self._unit_of[call] = max(units, default=0)

    @property
    def names(self) -> tuple[str, ...]:
        """The units' names, such as `h.3.mlp.c_fc:addmm`, which other batches mostly share."""
        return tuple(unit.name for unit in self._units)

    @property
    def unit_modules(self) -> list[set[str]]:
        return [unit.modules for unit in self._units]

    def measure(self) -> None:
        """Learns the real times of the calls that matter."""
        measure(self._costs.values(), self._profiles, self._corrections)

    def chain(self, count: int) -> Chain:
        """The mean time and the most bytes of a micro-batch, with the batch cut in `count`."""
        division, devices, units = self._divide(count), list(self._profiles), len(self._units)
        tallies = [self._tally(microbatch) for microbatch in division.microbatches]
        tallies = tallies or [_Tally(units, len(devices))]
        busy = np.mean([tally.seconds for tally in tallies], axis=0)
        python = np.mean([tally.python for tally in tallies], axis=0)
        sent: Counter[ChainEdge] = Counter()
        for tally in tallies:
            sent |= tally.sent
        chain = Chain(
            names=self.names,
            modules=tuple(unit.module for unit in self._units),
            seconds={d: with_python(busy[:, i], python, d) for i, d in enumerate(devices)},
            saved_bytes=np.max([tally.saved for tally in tallies], axis=0),
            deferred_bytes=np.max([tally.deferred for tally in tallies], axis=0),
            scratch_bytes=np.max([tally.scratch for tally in tallies], axis=0),
            edges=tuple(replace(edge, nbytes=nbytes) for edge, nbytes in sent.items()),
            weights=self._weights,
            batch=tuple(self._whole_batch(division)),
            python_seconds=tuple(python.sum(axis=0).tolist()),
            serial_seconds=self._serial_seconds(division),
        )
        if self._cluster.threaded:
            return chain
        return replace(  # Every process has the constants, receives the results, and runs the tail.
            chain,
            batch=(),
            replicated_bytes=sum(tensor.nbytes for tensor in chain.batch),
            result_gradient_bytes=sum(_nbytes(v) for v in division.joined if v.meta.requires_grad),
            broadcasters=tuple(sorted({self._unit_of[v.call] for v in division.joined if v.call})),
        )

    def notes(self, count: int, step_seconds: float) -> Iterator[str]:
        """Explains a step that is mostly the host's work."""
        seconds = self._recording_seconds(self._divide(count))
        if seconds > max(step_seconds / 2, _NOTICEABLE):
            yield (
                f"The devices wait {format_seconds(seconds)} while {len(self._calls):,} calls are "
                "recorded. A loop over images or windows makes many calls, where "
                "variable-length flash attention makes one."
            )

    def _find_units(self, stages: Mapping[str, int]) -> tuple[list[_Unit], dict[str | None, int]]:
        """The units in the order of their stages, and the unit that each weight begins in."""
        units: list[_Unit] = []
        homes: dict[str, _Unit] = {}
        begun: set[str] = set()
        waiting: set[str] = set()  # modules that have begun since the latest unit did
        seen: Counter[str] = Counter()
        for call in self._calls:
            if call.module not in begun:
                begun.add(call.module)
                waiting.add(call.module)
            if len(call.inputs) == 1 and (viewed := self._weight(call.inputs[0])) and _views(call):
                self._views[call] = viewed
            for weight in (v.weight for v in call.inputs if v.weight and v.weight not in homes):
                stage = stages.get(weight, units[-1].stage if units else 0)
                if not units or (units[-1].module, units[-1].stage) != (call.module, stage):
                    name = f"{call.module}:{_name_of(call)}"
                    seen[name] += 1
                    name = name if seen[name] == 1 else f"{name}#{seen[name]}"
                    units.append(_Unit(name, call.module, stage, waiting))
                    waiting = set()
                homes[weight] = units[-1]
        units = sorted(units, key=lambda unit: unit.stage) or [_Unit(":module", "", stage=0)]
        index = {unit.name: position for position, unit in enumerate(units)}
        return units, {weight: index[unit.name] for weight, unit in homes.items()}

    def _weight(self, value: Value) -> str | None:
        """The weight that a value is, or is a view of."""
        return value.weight or self._views.get(value.call)

    @cached_property
    def _costs(self) -> dict[Call, CallCost]:
        return {
            call: self._call_costs.of(call, tuple(bool(self._weight(v)) for v in call.inputs))
            for call in self._calls
        }

    @cached_property
    def _weights(self) -> tuple[ChainWeight, ...]:
        readers = defaultdict(list)
        for call, unit in self._unit_of.items():
            for name in filter(None, map(self._weight, call.inputs)):
                readers[name].append(unit)
        return list_weights(self._model, readers, [unit.module for unit in self._units])

    @cached_property
    def _later_readers(self) -> dict[_Output, tuple[int, ...]]:
        """The other units that read each output, if any do."""
        readers: dict[_Output, set[int]] = defaultdict(set)
        for call, unit in self._unit_of.items():
            for value in call.inputs:
                if value.call and not self._weight(value) and self._unit_of[value.call] != unit:
                    readers[value.call, value.index].add(unit)
        return {output: tuple(sorted(units)) for output, units in readers.items()}

    def _tally(self, microbatch: LazyMicrobatch) -> _Tally:
        devices = list(self._profiles)
        tally = _Tally(len(self._units), len(devices))
        storages: dict[_Output, _Storage | None] = {}  # None for a view of a source
        crossing: list[tuple[ChainEdge, _Storage | None]] = []
        for call, sliced, _ in microbatch.steps:
            cost, unit = self._costs[call], self._unit_of[call]
            piece = cost.piece(sliced, devices, self._corrections)
            tally.seconds[unit] += piece.seconds
            tally.python[unit] += cost.python
            inputs = [storages.get((v.call, v.index)) if v.call else None for v in call.inputs]
            outputs = [
                inputs[cost.aliases[index]] if index in cost.aliases else _Storage(nbytes)
                for index, nbytes in enumerate(piece.output_bytes)
            ]
            for index, (meta, storage) in enumerate(
                zip(call.signature.outputs, outputs, strict=True)
            ):
                storages[call, index] = storage
                if readers := self._later_readers.get((call, index)):
                    edge = ChainEdge(unit, readers, piece.output_bytes[index], meta.requires_grad)
                    crossing.append((edge, storage))

            if (region := call.context.checkpoint) is None:
                kept = [inputs[i] for i in cost.saved_inputs]
                kept += [outputs[i] for i in cost.saved_outputs]
                tally.saved[unit] += piece.inner_bytes
            else:  # It runs again, from what enters the region.
                pairs = zip(call.inputs, inputs, strict=True)
                kept = [s for v, s in pairs if v.call and v.call.context.checkpoint != region]
                tally.seconds[unit, :, 1] += piece.seconds[:, 0] * (piece.seconds[:, 1] > 0)
            for storage in kept:
                if storage and storage.saved_by is None:
                    storage.saved_by = unit
                    tally.saved[unit] += storage.nbytes

            if not cost.aliases:
                sizes = zip(piece.input_bytes, cost.is_weight, strict=True)
                data = sum(piece.output_bytes) + sum(n for n, weight in sizes if not weight)
                tally.scratch[unit] = max(tally.scratch[unit], data + piece.inner_bytes)
                tally.deferred[unit] += data if cost.defers else 0
        for edge, storage in crossing:
            saved_by = storage.saved_by if storage else None
            tally.sent[replace(edge, nbytes=0, saved_by=saved_by)] += edge.nbytes
        return tally

    def _whole_batch(self, division: Division) -> Iterator[ChainWeight]:
        """The tensors that stay for the whole step, each described as a buffer."""
        last = len(self._units) - 1
        constants: dict[int, tuple[int, set[int]]] = {}  # by storage: its bytes and its readers
        for call in division.body:
            for tensor in (v.tensor for v in call.inputs if not v.weight and v.tensor is not None):
                nbytes = tensor.untyped_storage().nbytes()
                _, units = constants.setdefault(compat.storage_id(tensor), (nbytes, {0}))
                units.add(self._unit_of[call])
        held: Counter[tuple[int, ...]] = Counter()
        for nbytes, units in constants.values():
            held[tuple(sorted(units))] += nbytes
        for value in division.joined:  # the micro-batches' pieces, and their joined copy
            assert value.call
            held[self._unit_of[value.call],] += 2 * _nbytes(value)
        for call in division.tail:
            if not self._costs[call].aliases:
                held[last,] += sum(meta.nbytes({}) for meta in call.signature.outputs)
        for readers, nbytes in held.items():
            yield ChainWeight("", (), nbytes, trainable=False, is_buffer=True, readers=readers)

    def _recording_seconds(self, division: Division) -> float:
        steps = sum(len(microbatch.steps) for microbatch in division.microbatches)
        return _RECORDING * len(self._calls) + _SLICING * steps

    def _serial_seconds(self, division: Division) -> float:
        """Recording, dividing, the joining of results and the tail, during which no stage runs."""
        devices = list(self._profiles)
        seconds = self._recording_seconds(division)
        seconds += 2 * sum(map(_nbytes, division.joined)) / devices[0].bandwidth
        for cost in map(self._costs.__getitem__, division.tail):
            seconds += (cost.piece(None, devices, self._corrections).seconds[0] + cost.python).sum()
        trains = any(value.meta.requires_grad for value in division.joined)
        return float(seconds + bookkeeping_seconds(self._cluster, self._weights, trains))


class _Tally:
    """One micro-batch's costs. Arrays have a row for each unit."""

    def __init__(self, units: int, devices: int) -> None:
        self.seconds = np.zeros((units, devices, 3))
        self.python = np.zeros((units, 3))
        self.saved = np.zeros(units)
        self.deferred = np.zeros(units)
        self.scratch = np.zeros(units)
        self.sent: Counter[ChainEdge] = Counter()  # bytes, by an edge that has none


@dataclass(eq=False, slots=True)
class _Storage:
    """The memory of a piece and its views."""

    nbytes: int
    saved_by: int | None = None  # the first unit that keeps it for the backward pass


def _views(call: Call) -> bool:
    aten = call.signature.aten
    return aten is not None and (aten.op.is_view or aten.name == "to_copy")


def _name_of(call: Call) -> str:
    target = call.signature.target
    return op_name(target) if isinstance(target, compat.OpOverload) else "call"


def _nbytes(value: Value) -> int:
    return value.meta.nbytes({})
