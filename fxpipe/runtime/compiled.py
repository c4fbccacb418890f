"""A program, cut and compiled for its devices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch.fx import Node

from fxpipe.codegen import segments
from fxpipe.codegen.loader import Generated
from fxpipe.codegen.names import Names
from fxpipe.codegen.segments import Segment
from fxpipe.comm.backend import Spec
from fxpipe.partition.schedule import Kind
from fxpipe.runtime.token_masks import TokenMasks
from fxpipe.tracer import Feed, Program
from fxpipe.tracer.functions import Apply
from fxpipe.tracer.graph import Meta, info, value
from fxpipe.tracer.opaque import Opaque
from fxpipe.tracer.program import has_effects
from fxpipe.tracer.sizes import Point, depends_on_data, evaluate

Links = Mapping[int, Sequence[Node]]  # what a stage exchanges with each other stage


@dataclass(eq=False)
class Wiring:
    """A stage, and the values that it exchanges with the others."""

    index: int
    rank: int
    segment: Segment
    receives: Links
    sends: Links
    joined: Sequence[Node]  # its outputs that the tail or the caller reads
    generate: Callable[[], Generated]

    def __post_init__(self) -> None:
        self.sends_back, returned = _with_gradients(self.receives), _with_gradients(self.sends)
        self._awaits = {Kind.FORWARD: self.receives, Kind.BACKWARD: returned}
        self._awaits[Kind.INPUT_GRAD] = returned
        self.differentiated = list(filter(_needs_grad, self.segment.inputs))

    @cached_property
    def code(self) -> Generated:
        """A process generates only the stages that it runs."""
        return self.generate()

    @cached_property
    def runs_user_code(self) -> bool:
        """Whether it calls an opaque module, a custom autograd function or a custom operator."""
        return any(map(_is_user_code, self.segment.nodes))

    def awaits(self, kind: Kind) -> Links:
        return self._awaits.get(kind, {})


class Compiled:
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
        self._names = names = Names(program.trace, parts)
        self._whole: dict[Segment, Generated] = {}
        self.weights: dict[str, Meta] = {
            str(node.target): value(node) for node in program.trace.graph.find_nodes(op="get_attr")
        }

        self.feeds: dict[torch.device, list[Feed]] = {}
        for device, stage in zip(self.devices, parts.stages, strict=True):
            self.feeds.setdefault(device, []).extend(stage.feeds)
        makers = {node: index for index, stage in enumerate(parts.stages) for node in stage.outputs}
        routes: dict[tuple[int, int], list[Node]] = {}
        for index, stage in enumerate(parts.stages):
            for node in stage.inputs:
                if isinstance(node, Node):
                    routes.setdefault((makers[node], index), []).append(node)
        self.stages = [
            Wiring(
                index,
                ranks[index],
                stage,
                receives={a: nodes for (a, b), nodes in routes.items() if b == index},
                sends={b: nodes for (a, b), nodes in routes.items() if a == index},
                joined=[node for node in program.joined if makers[node] == index],
                generate=partial(Generated, stage, names, self.devices[index], compiled=compile),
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

    def code(self, segment: Segment, device: torch.device) -> Generated:
        """For a segment that runs on the whole batch."""
        if segment not in self._whole:
            # It may be a piece of the prologue, whose ends the program's names do not cover.
            ends = [node for node in (*segment.reads, *segment.outputs) if node.op != "placeholder"]
            names = Names(self.program.trace, [replace(segment, outputs=ends)])
            self._whole[segment] = Generated(segment, names, device)
        return self._whole[segment]

    def sizes(self, point: Point, total: int) -> dict[str, int]:
        """The generated code's size arguments."""
        named = {name: point[symbol.name] for symbol, name in self._names.symbols.items()}
        return named | {"total_batch": total}


def spec_at(meta: Meta, point: Point) -> Spec | None:
    """None if only the data can tell."""
    if depends_on_data((*meta.shape, *meta.stride)):
        return None
    shape, stride = (tuple(evaluate(d, point) for d in dims) for dims in (meta.shape, meta.stride))
    return Spec(shape, stride, meta.dtype)


def _is_user_code(node: Node) -> bool:
    if isinstance(node.target, (Opaque, Apply)):
        return True
    op = info(node).op
    return op is not None and any(s.op.namespace not in ("aten", "prim") for s in op.steps or ())


def _needs_grad(key: Node | Feed) -> bool:
    return value(key.node if isinstance(key, Feed) else key).requires_grad


def _with_gradients(links: Links) -> Links:
    trained = {stage: list(filter(_needs_grad, nodes)) for stage, nodes in links.items()}
    return {stage: nodes for stage, nodes in trained.items() if nodes}
