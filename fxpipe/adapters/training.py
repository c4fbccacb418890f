"""The stages as modules that another engine trains, to the same loss as the unsplit model's.

Every rank gets the whole batch and computes the prologue for itself. So a message between two
stages is always the same three tensors, whatever crosses the cut:

    floats   the values that need gradients, end to end
    rest     the bytes of the other values
    index    the micro-batch's number, from which the receiver knows the shapes

An engine averages its micro-batches' losses. The last stage scales each one's totals so that, for a
loss that is linear in them, this average is the whole batch's loss.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.fx import Node

from fxpipe._torch.export_support import group_at
from fxpipe._torch.rng import StepSeed, reseeded
from fxpipe.adapters.cutter import ModelCutter, SegmentModule, Values, place, relayed
from fxpipe.codegen import segments
from fxpipe.codegen.variables import VariableNames
from fxpipe.ir import evaluator
from fxpipe.ir.graph import info, value
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.program import Program, has_effects
from fxpipe.ir.sizes import SizePoint, evaluate, numel
from fxpipe.runtime.consistency import batch_digest
from fxpipe.runtime.microbatches import Microbatches

Message = tuple[Tensor, ...]


class TrainingAdapter:
    """One rank's view of the chain. All ranks make it, and `load` each batch, together."""

    batch: CutBatch
    group: Any = None  # of this pipeline's ranks, if they are not all the job's

    def __init__(self, cutter: ModelCutter, device: torch.device) -> None:
        self.model, self.device, self._cutter = cutter.program_cache.model, device, cutter
        # Each rank has timed the model for itself, and all must cut it alike.
        agreed: list[Any] = [cutter.plan, torch.initial_seed()]
        dist.broadcast_object_list(agreed, 0, device=device)
        cutter.plan, self._seed = agreed
        self.plan, self._steps = cutter.plan, 0
        self._chains: weakref.WeakKeyDictionary[Any, CutProgram] = weakref.WeakKeyDictionary()

        self.weights = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        self._dtypes = {name: weight.dtype for name, weight in self.weights.items()}
        self.example, _ = self._chain(cutter.example, StepSeed())
        self.holders = self.example.readers()  # the stages that hold each weight
        for index, stage in enumerate(self.plan.stages):
            for name in (*stage.parameters, *stage.buffers):
                self.holders.setdefault(name, [index])

    def stage(self, index: int) -> EngineStage:
        """Moves a stage's weights to this rank's device, as the same objects."""
        held = {n: w for n, w in self.weights.items() if index in self.holders[n]}
        for weight in held.values():
            weight.data = weight.data.to(self.device)
        return EngineStage(self, index, held)

    @property
    def tied(self) -> dict[str, list[int]]:
        """The parameters that several stages hold, whose gradients the engine must add up."""
        names = (name for name, _ in self.model.named_parameters())
        return {name: self.holders[name] for name in names if len(self.holders[name]) > 1}

    def load(self, args: Any, kwargs: Any, target: Any, count: int) -> None:
        """Makes this the batch that the stages work on, in `count` micro-batches."""
        program_cache = self._cutter.program_cache
        if target is None and program_cache.needs_target:
            raise TypeError("loss_fn takes a target as well as the output: pass target=.")
        for name, dtype in self._dtypes.items():
            if self.weights[name].dtype != dtype:
                raise ValueError(
                    f"{name} was {dtype} when the model was split, and is now "
                    f"{self.weights[name].dtype}. Convert the model before you split it."
                )
        inputs, seed = program_cache.inputs(args, kwargs, target), StepSeed()
        for name, tensor in zip(inputs.names, inputs.tensors, strict=True):
            if tensor.requires_grad:
                raise ValueError(
                    f"{name} requires gradients, which another engine does not hand back. Detach "
                    "it, or make what computes it a part of the model."
                )
        self._compare(inputs)
        self._steps += 1
        first = dist.get_process_group_ranks(self.group or dist.group.WORLD)[0]
        # Noise in the prologue, such as a random mask, must come out the same on every rank.
        with reseeded(self.device, hash((self._seed, self._steps, first))):
            chain, point = self._chain(inputs, seed)
            self._check(chain, count)
            self.batch = CutBatch(chain, point, inputs.tensors, count, seed)

    def obstacle(self, program: Program) -> str | None:
        """Why another engine can give this program only one micro-batch, if so."""
        if program.obstacle and not (program.divisible and program.per_microbatch):
            return program.obstacle
        if stateful := next(filter(has_effects, program.tail), None):
            return f"{place(stateful)} updates its state from the whole batch"
        return None if program.linear else "the loss is no sum over rows, so it needs them all"

    def gather(self, ranks: Sequence[int]) -> dict[str, Any]:
        """Brings the whole model up to date on every rank. `ranks` has each stage's."""
        for name, weight in self.weights.items():
            latest = weight.detach().to(self.device).contiguous()
            dist.broadcast(latest, ranks[self.holders[name][0]], self.group)
            weight.detach().copy_(latest)
        state = self.model.state_dict()
        state.update({key: item.cpu() for key, item in state.items() if isinstance(item, Tensor)})
        return state

    def _chain(self, inputs: Inputs, seed: StepSeed) -> tuple[CutProgram, SizePoint]:
        variant, point = self._cutter.trace(inputs, seed)
        if variant not in self._chains:
            cuts = self._cutter.cuts(variant, point)
            self._chains[variant] = CutProgram(variant.program, cuts, self.device)
        return self._chains[variant], point

    def _compare(self, inputs: Inputs) -> None:
        digest = batch_digest(inputs)
        extremes = torch.tensor([digest, -digest], device=self.device)
        dist.all_reduce(extremes, dist.ReduceOp.MAX, self.group)
        if extremes.sum():
            raise ValueError(
                "The ranks of this pipeline were given different batches. An unseeded shuffle is "
                "the usual cause: call torch.manual_seed with one number on every rank."
            )

    def _check(self, chain: CutProgram, count: int) -> None:
        if count > 1 and (obstacle := self.obstacle(chain.program)):
            raise ValueError(
                f"{count} micro-batches would change the result on this engine: {obstacle}. Use "
                "one micro-batch, or auto_pipeline."
            )
        for name, readers in chain.readers().items():
            if name in self.weights and (strangers := set(readers) - set(self.holders[name])):
                raise ValueError(
                    f"For this batch, stage {min(strangers)} needs {name}, which it did not for "
                    "the example. Split the model with an example like this batch."
                )


class CutProgram:
    """One program, cut into stages. The last one goes on to compute the loss."""

    def __init__(self, program: Program, cuts: Sequence[int], device: torch.device) -> None:
        if upkeep := next(filter(has_effects, program.prologue), None):
            raise ValueError(
                f"{place(upkeep)} updates its own state once a step, which another engine has no "
                "place for. auto_pipeline can train it."
            )
        assert program.loss
        parts = segments.for_pipeline(program, cuts)
        self.program, self.device, self.names = program, device, VariableNames(program.trace, parts)
        self.stages = [[stage] for stage in parts.stages]
        self.stages[-1].append(parts.tail)
        self.crossing = relayed(self.stages, [program.loss])
        dtypes = (value(node).dtype for nodes in self.crossing for node in nodes if _trains(node))
        self.dtype = reduce(torch.promote_types, {*dtypes} or {torch.float32})
        self.loss_dtype = value(program.loss).dtype
        self._links: dict[int, list[SegmentModule]] = {}

    def readers(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index, parts in enumerate(self.stages):
            for name in dict.fromkeys(name for part in parts for name in part.weights):
                found.setdefault(name, []).append(index)
        return found

    def links(self, stage: int) -> list[SegmentModule]:
        if stage not in self._links:
            self._links[stage] = [
                SegmentModule(s, self.names, self.device) for s in self.stages[stage]
            ]
        return self._links[stage]


class CutBatch:
    """One step's micro-batches. With fewer rows than those, the first repeats, at no weight."""

    def __init__(
        self,
        chain: CutProgram,
        point: SizePoint,
        tensors: Sequence[Tensor],
        count: int,
        seed: StepSeed,
    ) -> None:
        program, trace = chain.program, chain.program.trace
        rows = Microbatches.even(program, point, 1).total
        if rows < count and program.stateful:
            raise ValueError(
                f"A batch of {rows} rows cannot fill {count} micro-batches. Drop the last batch of "
                "each epoch, or use fewer micro-batches."
            )
        self.chain, self.count, self._point = chain, count, point
        self._parts = Microbatches.even(program, point, min(count, rows))
        prologue = evaluator.NodeEvaluator(trace.weights, point, chain.device, seed)
        given = (tensor.to(chain.device, copy=True) for tensor in tensors)  # a copy has no gaps
        prologue.known.update(zip(trace.placeholders, given, strict=True))
        feeds = {feed: prologue.of(feed.node) for parts in chain.stages for feed in parts[0].feeds}
        self._feeds = self._parts.split(feeds)
        self._whole = {
            n: prologue.of(n) for n in chain.stages[-1][-1].reads if info(n).parameter_free
        }

    def blank(self, cut: int, device: torch.device | str = "meta") -> Message:
        """A message's shapes, which are those of the largest micro-batch for all of them."""
        floats, rest = self._extents(cut, self._parts.points[0])
        # No tensor is ever empty, and `floats` always has a gradient, as the engines expect.
        return (
            torch.empty(sum(floats.values()) + 1, dtype=self.chain.dtype, device=device),
            torch.empty(sum(rest.values()) + 1, dtype=torch.uint8, device=device),
            torch.empty(1, dtype=torch.int64, device=device),
        )

    def run(self, stage: int, message: Message) -> Message | Tensor:
        """The message for the next stage, or from the last stage the loss."""
        chain, number = self.chain, int(message[-1])
        index = number if number < self._parts.count else 0
        point = self._parts.points[index]
        known: Values = {feed: pieces[index] for feed, pieces in self._feeds.items()}
        thread = torch.zeros(1, dtype=chain.dtype, device=chain.device, requires_grad=True)
        if stage:
            thread = self._unpack(stage - 1, point, message, known)
        body, *tail = chain.links(stage)
        known = body(known, self._sizes(point))
        if not tail:
            return (*self._pack(stage, known, thread), message[-1])
        for node in chain.program.loss_terms if self.count > 1 else ():
            share = self._parts.weights(chain.program.layout(node))[index] * (number == index)
            known[node] = known[node] * (share * self.count)
        loss = tail[0](known | self._whole, self._sizes(self._point))[chain.program.loss]
        return (loss + thread.to(loss.dtype)).reshape(())

    def _sizes(self, point: SizePoint) -> dict[str, int]:
        named = {name: point[symbol.name] for symbol, name in self.chain.names.symbols.items()}
        return named | {"total_batch": self._parts.total}

    def _extents(self, cut: int, point: SizePoint) -> tuple[dict[Node, int], dict[Node, int]]:
        nodes = self.chain.crossing[cut]
        floats = {node: numel(value(node).shape, point) for node in nodes if _trains(node)}
        return floats, {node: value(node).nbytes(point) for node in nodes if not _trains(node)}

    def _pack(self, cut: int, known: Values, thread: Tensor) -> Message:
        """`thread` is a zero that passes through every stage, and so ties each to the loss."""
        nodes, (floats, rest, _) = self.chain.crossing[cut], self.blank(cut)
        flat = {node: known[node].permute(self._order(node)).flatten() for node in nodes}
        trained = [flat[node].to(floats.dtype) for node in nodes if _trains(node)]
        others = [_bytes(flat[node]) for node in nodes if not _trains(node)]
        nothing = thread.new_empty(0, dtype=torch.uint8)
        return _joined([thread, *trained], len(floats)), _joined([nothing, *others], len(rest))

    def _unpack(self, cut: int, point: SizePoint, message: Message, known: Values) -> Tensor:
        floats, rest = self._extents(cut, point)
        thread, *trained = _parted(message[0], [1, *floats.values()])
        others = (piece.clone() for piece in _parted(message[1], rest.values()))  # to align them
        for node, piece in zip([*floats, *rest], [*trained, *others], strict=True):
            meta, order = value(node), self._order(node)
            piece = piece.to(meta.dtype) if node in floats else piece.view(meta.dtype)
            piece = piece.view([evaluate(meta.shape[axis], point) for axis in order])
            known[node] = piece.movedim(list(range(len(order))), order)
        return thread

    def _order(self, node: Node) -> list[int]:
        """A value's axes from outermost to innermost, which a later view of it may rely on."""
        strides = [evaluate(stride, self._point) for stride in value(node).stride]
        return sorted(range(len(strides)), key=lambda axis: 0 if 0 in strides else -strides[axis])


class EngineStage(nn.Module):
    """What an engine runs. It holds its weights under the model's own names."""

    def __init__(self, training: TrainingAdapter, index: int, weights: dict[str, Any]) -> None:
        super().__init__()
        self._training, self._index = training, index
        for name, weight in weights.items():
            path, _, key = name.rpartition(".")
            owner = group_at(self, path)
            is_parameter = isinstance(weight, nn.Parameter)
            (owner.register_parameter if is_parameter else owner.register_buffer)(key, weight)

    def forward(self, *message: Any) -> Message | Tensor:
        """Takes a message as several arguments or as one tuple, since engines differ."""
        message = message[0] if isinstance(message[0], tuple) else message
        # Generated code turns autocast on just where it was on when traced.
        with torch.autocast(self._training.device.type, enabled=False):
            return self._training.batch.run(self._index, message)


def _trains(node: Node) -> bool:
    return value(node).requires_grad


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _joined(pieces: Sequence[Tensor], length: int) -> Tensor:
    return torch.cat([*pieces, pieces[0].new_zeros(length - sum(map(len, pieces)))])


def _parted(flat: Tensor, lengths: Iterable[int]) -> Sequence[Tensor]:
    lengths = list(lengths)
    return flat.split([*lengths, len(flat) - sum(lengths)])[:-1]
