"""A program, cut and compiled for its devices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import Node

from fxpipe.codegen import segments
from fxpipe.codegen.generated import GeneratedModule
from fxpipe.codegen.segments import Segment
from fxpipe.codegen.variables import VariableNames
from fxpipe.comm.backend import StridedSpec
from fxpipe.ir.graph import TensorMeta, info, value
from fxpipe.ir.layouts import MicrobatchInput
from fxpipe.ir.program import Program, has_effects
from fxpipe.ir.sizes import SizePoint, depends_on_data, evaluate
from fxpipe.opaque.module import OpaqueModule
from fxpipe.partition.schedule.actions import ActionKind
from fxpipe.runtime.token_masks import TokenMasks
from fxpipe.tracer.autograd_functions import AutogradFunctionCall

Links = Mapping[int, Sequence[Node]]  # what a stage exchanges with each other stage


@dataclass(eq=False)
class ProgramStage:
    """A stage, and the values that it exchanges with the others."""

    index: int
    rank: int
    segment: Segment
    receives: Links
    sends: Links
    joined: Sequence[Node]  # its outputs that the tail or the caller reads
    generate: Callable[[], GeneratedModule]

    def __post_init__(self) -> None:
        self.sends_back, returned = _with_gradients(self.receives), _with_gradients(self.sends)
        self._awaits = {ActionKind.FORWARD: self.receives, ActionKind.BACKWARD: returned}
        self._awaits[ActionKind.INPUT_GRAD] = returned
        self.differentiated = list(filter(_needs_grad, self.segment.inputs))

    @cached_property
    def code(self) -> GeneratedModule:
        """A process generates only the stages that it runs."""
        return self.generate()

    @cached_property
    def runs_user_code(self) -> bool:
        """Whether it calls an opaque module, a custom autograd function or a custom operator."""
        return any(map(_is_user_code, self.segment.nodes))

    def awaits(self, kind: ActionKind) -> Links:
        return self._awaits.get(kind, {})


class StagedProgram:
    def __init__(
        self,
        program: Program,
        cuts: Sequence[int],
        ranks: Sequence[int],
        devices: Sequence[torch.device],
        compile: bool = False,
    ) -> None:
        self.program, self.devices = program, [devices[rank] for rank in ranks]  # of each stage
        parts = segments.for_pipeline(program, cuts)
        self.prologue, self.tail = parts.prologue, parts.tail
        self.stores = {name for part in parts for name in part.stores}
        self._names = names = VariableNames(program.trace, parts)
        self._whole: dict[Segment, GeneratedModule] = {}
        self.weights: dict[str, TensorMeta] = {
            str(node.target): value(node) for node in program.trace.graph.find_nodes(op="get_attr")
        }

        self.feeds: dict[torch.device, list[MicrobatchInput]] = {}
        for device, stage in zip(self.devices, parts.stages, strict=True):
            self.feeds.setdefault(device, []).extend(stage.feeds)
        makers = {node: index for index, stage in enumerate(parts.stages) for node in stage.outputs}
        routes: dict[tuple[int, int], list[Node]] = {}
        for index, stage in enumerate(parts.stages):
            for node in stage.inputs:
                if isinstance(node, Node):
                    routes.setdefault((makers[node], index), []).append(node)
        self.stages = [
            ProgramStage(
                index,
                ranks[index],
                stage,
                receives={a: nodes for (a, b), nodes in routes.items() if b == index},
                sends={b: nodes for (a, b), nodes in routes.items() if a == index},
                joined=[node for node in program.joined if makers[node] == index],
                generate=partial(
                    GeneratedModule, stage, names, self.devices[index], compiled=compile
                ),
            )
            for index, stage in enumerate(parts.stages)
        ]
        # In the order in which a stage sends its messages.
        self.links = {
            (stage.index, other): nodes
            for stage in self.stages
            for other, nodes in (*stage.sends.items(), *stage.sends_back.items())
        }
        self.notes: dict[Any, Any] = {}  # what other parts of the runtime work out once

    @cached_property
    def has_effects(self) -> bool:
        """Whether a step that ends within its stages has changed anything."""
        return self.program.stateful or any(map(has_effects, self.prologue.nodes))

    @cached_property
    def loss(self) -> Segment:
        return segments.for_loss(self.program)

    @cached_property
    def token_masks(self) -> TokenMasks:
        return TokenMasks(self.program, self.prologue)

    def code(self, segment: Segment, device: torch.device) -> GeneratedModule:
        """For a segment that runs on the whole batch."""
        if segment not in self._whole:
            # It may be a piece of the prologue, whose ends the program's names do not cover.
            ends = [node for node in (*segment.reads, *segment.outputs) if node.op != "placeholder"]
            names = VariableNames(self.program.trace, [replace(segment, outputs=ends)])
            self._whole[segment] = GeneratedModule(segment, names, device)
        return self._whole[segment]

    def sizes(self, point: SizePoint, total: int) -> dict[str, int]:
        """The generated code's size arguments."""
        named = {name: point[symbol.name] for symbol, name in self._names.symbols.items()}
        return named | {"total_batch": total}


def spec_at(meta: TensorMeta, point: SizePoint) -> StridedSpec | None:
    """None if only the data can tell."""
    if depends_on_data((*meta.shape, *meta.stride)):
        return None
    shape, stride = (tuple(evaluate(d, point) for d in dims) for dims in (meta.shape, meta.stride))
    return StridedSpec(shape, stride, meta.dtype)


def _is_user_code(node: Node) -> bool:
    if isinstance(node.target, (OpaqueModule, AutogradFunctionCall)):
        return True
    op = info(node).op
    return op is not None and any(s.op.namespace not in ("aten", "prim") for s in op.steps or ())


def _needs_grad(key: Node | MicrobatchInput) -> bool:
    return value(key.node if isinstance(key, MicrobatchInput) else key).requires_grad


def _with_gradients(links: Links) -> Links:
    trained = {stage: list(filter(_needs_grad, nodes)) for stage, nodes in links.items()}
    return {stage: nodes for stage, nodes in trained.items() if nodes}
