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

# What a segment reads: another segment's value, or a micro-batch's part of one of the prologue's.
SegmentInput = Node | MicrobatchInput


def node_of(source: SegmentInput) -> Node:
    return source.node if isinstance(source, MicrobatchInput) else source


def is_weight(source: SegmentInput) -> bool:
    return isinstance(source, Node) and source.op == "get_attr"


@dataclass(eq=False)
class Segment:
    """Nodes that become one generated module: the prologue, a stage or the tail.

    It works out these attributes from its nodes:

    - `inputs`: the arguments of its `forward`. `feeds` are those cut from the prologue's values.
    - `weights`: the names of the weights that it reads. `stores`: of those that it writes.
    - `opaque`: the opaque modules that it calls, by path.
    - `recipes`: for each value that it rematerializes, the segment that computes it.
    - `packed`: the nodes that run on the needed tokens only. `masks` say which those are.
    """

    name: str
    nodes: list[Node]
    program: Program
    divided: bool = False  # it runs on a micro-batch
    outputs: list[Node] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.recipes = self._recipes()
        packed = self.program.packed if self.divided else {}
        self.packed = {node: packed[node] for node in self.nodes if node in packed}
        self.masks = list(dict.fromkeys(map(self.program.mask, self.packed)))

        sources = self._outside_sources()
        self.inputs = [*(source for source in sources if not is_weight(source)), *self.masks]
        self.feeds = [source for source in self.inputs if isinstance(source, MicrobatchInput)]
        self.weights = list(dict.fromkeys(str(node_of(s).target) for s in sources if is_weight(s)))
        writes = (node for node in self.nodes if node.target is written)
        self.stores = {name for node in writes if (name := info(node).stores)}
        targets = (node.target for node in self.nodes)
        self.opaque = {each.path: each for each in targets if isinstance(each, OpaqueModule)}

    @property
    def reads(self) -> list[Node]:
        """The nodes behind `inputs`."""
        return [node_of(source) for source in self.inputs]

    def source(self, node: Node, operand: Node) -> SegmentInput:
        """Where `node` gets one of its operands from."""
        return self.program.source(node, operand) if self.divided else operand

    def counts_whole_batch(self, node: Node) -> bool:
        """Whether the batch size in a node's arguments must be the whole batch's."""
        verdict = self.program.trace.batching.verdicts.get(node)
        return self.divided and bool(verdict and verdict.counts_rows)

    def _recipes(self) -> dict[Node, Segment]:
        if not self.divided:
            return {}
        program = self.program
        readers = [node for node in self.nodes if not info(node).parameter_free]
        values = dict.fromkeys(value for node in readers for value in program.rematerialized(node))
        return {
            node: Segment(
                self.name, program.recipes[node].nodes, program, divided=True, outputs=[node]
            )
            for node in values
        }

    def _outside_sources(self) -> list[SegmentInput]:
        """What the nodes and recipes read and do not compute, in the order of first use."""
        readers = [*self.nodes, *(node for part in self.recipes.values() for node in part.nodes)]
        computed = set(readers)
        read = (self.source(node, operand) for node in readers for operand in node.all_input_nodes)
        return [source for source in dict.fromkeys(read) if source not in computed]


@dataclass
class Segments:
    """All of a program's segments. A value goes straight from its maker to each of its readers."""

    prologue: Segment
    stages: list[Segment]
    tail: Segment

    def __post_init__(self) -> None:
        read = {*self.tail.program.results, *(node for part in self for node in part.reads)}
        for part in self:
            part.outputs = [node for node in part.nodes if node in read]

    def __iter__(self) -> Iterator[Segment]:
        return iter([self.prologue, *self.stages, self.tail])


def for_pipeline(program: Program, cuts: Sequence[int]) -> Segments:
    """The segments that the runtime runs. A stage begins at each of the units in `cuts`."""
    stages = [
        Segment(f"Stage{index}", nodes, program, divided=True)
        for index, nodes in enumerate(_stage_nodes(program, cuts))
    ]
    prologue = Segment("Prologue", program.prologue, program)
    return Segments(prologue, stages, Segment("Tail", program.tail, program))


def for_export(program: Program, cuts: Sequence[int]) -> Segments:
    """Segments that take the whole batch at once.

    So the tail is simply the end of the last stage, and nothing is rematerialized.
    """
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


def _stage_nodes(program: Program, cuts: Sequence[int]) -> list[list[Node]]:
    bounds = pairwise([0, *cuts, len(program.units)])
    return [list(chain.from_iterable(program.units[start:stop])) for start, stop in bounds]
