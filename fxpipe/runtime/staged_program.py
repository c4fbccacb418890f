"""A program, cut into stages for its ranks, with the code that is generated for each part."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import nn
from torch.fx import Node

from fxpipe.codegen import segments
from fxpipe.codegen.generated import GeneratedModule
from fxpipe.codegen.segments import Segment
from fxpipe.codegen.variables import VariableNames
from fxpipe.ir.graph import AutogradFunctionCall, TensorMeta, has_effects, info, value
from fxpipe.ir.layouts import MicrobatchInput
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint, depends_on_data, evaluate
from fxpipe.kernels.signature import StridedSpec
from fxpipe.opaque.module import OpaqueModule
from fxpipe.ops.generators import StageGenerators
from fxpipe.runtime.lowering.outline import Outline, StageOutline
from fxpipe.runtime.lowering.ports import Links, Ports
from fxpipe.runtime.side_effects.watchlist import EffectWatchlist
from fxpipe.runtime.token_masks import TokenMasks


@dataclass(eq=False)
class ProgramStage:
    """One stage's nodes and code, and the values that it exchanges with the other stages."""

    index: int
    rank: int
    device: torch.device
    segment: Segment
    receives: Links
    sends: Links
    joined: Sequence[Node]  # its outputs that the tail or the caller reads
    generate: Callable[[], GeneratedModule]

    @cached_property
    def code(self) -> GeneratedModule:
        """A process generates only the stages that it runs."""
        return self.generate()

    @cached_property
    def ports(self) -> Ports:
        inputs, outputs = self.segment.inputs, self.segment.outputs
        trained = set(filter(_needs_gradient, (*inputs, *outputs)))
        return Ports(inputs, outputs, self.receives, self.sends, self.joined, trained)

    @cached_property
    def outline(self) -> StageOutline:
        return StageOutline(
            self.index,
            self.rank,
            self.device,
            self.segment.weights,
            self.runs_user_code,
            self.segment.stores,
            broadcasts_results=bool(self.joined),
        )

    @cached_property
    def runs_user_code(self) -> bool:
        """Whether it calls an opaque module, a custom autograd function or a custom operator."""
        return any(map(_is_user_code, self.segment.nodes))

    @cached_property
    def always_needs_grad_mode(self) -> bool:
        """An opaque module may ask whether gradients are on, or compute some of its own. It must
        find them as they were in tracing, even in a pass that keeps no graph."""
        return bool(self.segment.opaque) and self.segment.program.trace.context.grad

    @cached_property
    def effectful_calls(self) -> list[OpaqueModule]:
        """Its opaque calls that have side effects."""
        targets = (node.target for node in self.segment.nodes if has_effects(node))
        return [target for target in targets if isinstance(target, OpaqueModule)]

    @cached_property
    def stateful_modules(self) -> set[nn.Module]:
        """The modules whose tensors those calls may replace."""
        callees = (call.callee for call in self.effectful_calls)
        return {m for callee in callees if isinstance(callee, nn.Module) for m in callee.modules()}

    @cached_property
    def generators(self) -> StageGenerators:
        return StageGenerators.of(self.segment.nodes, self.device)


class StagedProgram:
    """A program's prologue, stages and tail. It serves every plan that has the same cuts.

    `ranks` has the rank of each stage, and `devices`, the device of each rank.
    """

    def __init__(
        self,
        program: Program,
        cuts: Sequence[int],
        ranks: Sequence[int],
        devices: Sequence[torch.device],
        compile: bool = False,
    ) -> None:
        parts = segments.for_pipeline(program, cuts)
        self.program = program
        self.devices = [devices[rank] for rank in ranks]  # of each stage
        self.prologue = parts.prologue
        self.tail = parts.tail
        self.stores = {name for part in parts for name in part.stores}  # the weights it writes
        self.weights: dict[str, TensorMeta] = {
            str(node.target): value(node) for node in program.trace.graph.find_nodes(op="get_attr")
        }
        self.names = VariableNames(program.trace, parts)
        self._whole_batch_code: dict[Segment, GeneratedModule] = {}

        # What the stages on each device read from the prologue.
        self.feeds: dict[torch.device, list[MicrobatchInput]] = {}
        for device, segment in zip(self.devices, parts.stages, strict=True):
            self.feeds.setdefault(device, []).extend(segment.feeds)
        self.stages = self._connect(parts.stages, ranks, compile)
        # The nodes whose values, or gradients, go from each source stage to each destination, in
        # the order in which a stage sends its messages.
        self.links = {
            (stage.index, other): nodes
            for stage in self.stages
            for other, nodes in (*stage.sends.items(), *stage.ports.sends_gradients.items())
        }

    def _connect(
        self, parts: Sequence[Segment], ranks: Sequence[int], compile: bool
    ) -> list[ProgramStage]:
        """The stages. A value goes straight from the stage that makes it to each that reads it."""
        makers = {node: index for index, segment in enumerate(parts) for node in segment.outputs}
        sent: dict[tuple[int, int], list[Node]] = {}
        for index, segment in enumerate(parts):
            for node in segment.inputs:
                if isinstance(node, Node):
                    sent.setdefault((makers[node], index), []).append(node)
        return [
            ProgramStage(
                index=index,
                rank=ranks[index],
                device=device,
                segment=segment,
                receives={a: nodes for (a, b), nodes in sent.items() if b == index},
                sends={b: nodes for (a, b), nodes in sent.items() if a == index},
                joined=[node for node in self.program.joined if makers[node] == index],
                generate=partial(GeneratedModule, segment, self.names, device, compiled=compile),
            )
            for index, (segment, device) in enumerate(zip(parts, self.devices, strict=True))
        ]

    def code(self, segment: Segment, device: torch.device) -> GeneratedModule:
        """The code of a segment that runs on the whole batch."""
        if segment not in self._whole_batch_code:
            # It may be a piece of the prologue, whose ends the program's names do not cover.
            ends = [node for node in (*segment.reads, *segment.outputs) if node.op != "placeholder"]
            names = VariableNames(self.program.trace, [replace(segment, outputs=ends)])
            self._whole_batch_code[segment] = GeneratedModule(segment, names, device)
        return self._whole_batch_code[segment]

    def sizes(self, point: SizePoint, total: int) -> dict[str, int]:
        """The generated code's size arguments. `total` is the number of rows in all replicas."""
        named = {name: point[symbol.name] for symbol, name in self.names.symbols.items()}
        return named | {"total_batch": total}

    @cached_property
    def loss(self) -> Segment:
        """The part of the tail that computes the loss from the body's totals."""
        return segments.for_loss(self.program)

    @cached_property
    def token_masks(self) -> TokenMasks:
        return TokenMasks(self.program, self.prologue)

    @cached_property
    def watchlist(self) -> EffectWatchlist:
        return EffectWatchlist(self.program, self.stores)

    @cached_property
    def outline(self) -> Outline:
        program = self.program
        returned = (str(node.target) for node in program.results if node.op == "get_attr")
        return Outline(
            stages=[stage.outline for stage in self.stages],
            links=list(self.links),
            weights=self.weights,
            feeds_need_gradients=any(
                _needs_gradient(feed) for feeds in self.feeds.values() for feed in feeds
            ),
            parts=program.trace.weights.parts,
            outside_reads={*self.prologue.weights, *self.tail.weights, *returned},
            stores=self.stores,
            tail_stores=self.tail.stores,
            has_effects=program.stateful or any(map(has_effects, self.prologue.nodes)),
            opaque_writes={
                name: stage.rank
                for stage in self.stages
                for call in stage.effectful_calls
                for name in call.buffers
            },
        )


def spec_at(meta: TensorMeta, point: SizePoint) -> StridedSpec | None:
    """A traced tensor's shape, strides and dtype at these sizes. None if only the data can tell."""
    if depends_on_data((*meta.shape, *meta.stride)):
        return None
    shape = tuple(evaluate(dim, point) for dim in meta.shape)
    stride = tuple(evaluate(dim, point) for dim in meta.stride)
    return StridedSpec(shape, stride, meta.dtype)


def _is_user_code(node: Node) -> bool:
    if isinstance(node.target, (OpaqueModule, AutogradFunctionCall)):
        return True
    op = info(node).op
    return op is not None and any(s.op.namespace not in ("aten", "prim") for s in op.steps or ())


def _needs_gradient(key: Node | MicrobatchInput) -> bool:
    return value(key.node if isinstance(key, MicrobatchInput) else key).requires_grad
