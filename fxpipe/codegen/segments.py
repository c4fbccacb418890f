"""Cuts a program into segments, and works out what each takes and gives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise

from torch.fx import Node

from fxpipe.ir.graph import ancestors, info, written
from fxpipe.ir.layouts import MicrobatchInput
from fxpipe.ir.program import Program
from fxpipe.opaque.module import OpaqueModule


@dataclass(eq=False)
class Segment:
    """Nodes that become one generated module."""

    name: str
    nodes: list[Node]
    program: Program
    divided: bool = False  # runs on a micro-batch
    outputs: list[Node] = field(default_factory=list)

    def __post_init__(self) -> None:
        own = set(self.nodes)
        self.recipes = self._recipes()
        readers = [*self.nodes, *(node for part in self.recipes.values() for node in part.nodes)]
        computed = set(readers)
        read = (self.source(node, operand) for node in readers for operand in node.all_input_nodes)
        sources = [source for source in dict.fromkeys(read) if source not in computed]
        weights = [s for s in sources if isinstance(s, Node) and s.op == "get_attr"]
        taken = [s for s in sources if isinstance(s, MicrobatchInput) or s.op != "get_attr"]
        packed = self.program.packed if self.divided else {}
        self.packed = {node: packed[node] for node in self.nodes if node in packed}
        self.masks = list(dict.fromkeys(map(self.program.mask, self.packed)))
        self.inputs = [*taken, *self.masks]
        self.feeds = [source for source in self.inputs if isinstance(source, MicrobatchInput)]
        self.weights = list(dict.fromkeys(str(node.target) for node in weights))
        self.opaque = {
            n.target.path: n.target for n in self.nodes if isinstance(n.target, OpaqueModule)
        }
        self.stores = {str(info(n).stores) for n in own if n.target is written and info(n).stores}

    def _recipes(self) -> dict[Node, Segment]:
        """For each value that a stage rematerializes, the segment that computes it."""
        program = self.program
        readers = [node for node in self.nodes if self.divided and not info(node).parameter_free]
        values = dict.fromkeys(value for node in readers for value in program.rematerialized(node))
        return {
            node: Segment(self.name, program.recipes[node].nodes, program, True, outputs=[node])
            for node in values
        }

    def source(self, node: Node, operand: Node) -> Node | MicrobatchInput:
        return self.program.source(node, operand) if self.divided else operand

    @property
    def reads(self) -> list[Node]:
        return [
            source.node if isinstance(source, MicrobatchInput) else source for source in self.inputs
        ]


@dataclass
class Segments:
    prologue: Segment
    stages: list[Segment]
    tail: Segment

    def __post_init__(self) -> None:
        """A value goes straight from the segment that computes it to each one that reads it."""
        read = {*self.tail.program.results, *(node for part in self for node in part.reads)}
        for part in self:
            part.outputs = [node for node in part.nodes if node in read]

    def __iter__(self) -> Iterator[Segment]:
        return iter([self.prologue, *self.stages, self.tail])


def _stage_nodes(program: Program, cuts: Sequence[int]) -> list[list[Node]]:
    bounds = pairwise([0, *cuts, len(program.units)])
    return [list(chain.from_iterable(program.units[start:stop])) for start, stop in bounds]


def for_pipeline(program: Program, cuts: Sequence[int]) -> Segments:
    stages = [
        Segment(f"Stage{index}", nodes, program, divided=True)
        for index, nodes in enumerate(_stage_nodes(program, cuts))
    ]
    return Segments(
        Segment("Prologue", program.prologue, program),
        stages,
        Segment("Tail", program.tail, program),
    )


def for_export(program: Program, cuts: Sequence[int]) -> Segments:
    """The whole batch goes through at once, so the tail is simply the end of the last stage,
    and nothing is rematerialized."""
    parts = _stage_nodes(program, cuts)
    parts[-1] += program.tail
    needed = ancestors([*(guard.node for guard in program.trace.guards), *program.recipes])
    needed.update(program.prologue)
    prologue = sorted(node for node in needed if node.op == "call_function")
    stages = [Segment(f"Stage{index}", nodes, program) for index, nodes in enumerate(parts)]
    return Segments(Segment("Prologue", prologue, program), stages, Segment("Tail", [], program))


def for_loss(program: Program) -> Segment:
    """The part of the tail that turns the body's totals into the loss."""
    return Segment("Loss", program.loss_tail, program, outputs=program.loss_tail[-1:])
