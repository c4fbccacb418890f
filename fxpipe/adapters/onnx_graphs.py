"""Each stage of a program as one whole ONNX graph.

The first graph takes the model's tensors, and each later one takes the outputs of the one before,
by name. A graph reads the sizes that it needs from the shapes of its inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import Node

from fxpipe._torch import patches
from fxpipe.adapters.chain import SegmentModule, Values, crossing_values
from fxpipe.adapters.cutter import source_of
from fxpipe.adapters.onnx_guards import OnnxGuards
from fxpipe.codegen import segments
from fxpipe.codegen.segments import Segment, Segments
from fxpipe.codegen.variables import VariableNames
from fxpipe.ir.graph import has_effects, value
from fxpipe.ir.program import Program
from fxpipe.ir.pytree import format_path, leaf_paths
from fxpipe.ir.trace import Trace
from fxpipe.opaque.module import OpaqueModule

CPU = torch.device("cpu")
Ports = dict[Any, str]  # a graph's inputs or outputs: nodes and size symbols, with their names


class OnnxGraphs:
    """A program's stages, exported with `tensors` as the example.

    `any_batch` says that the program is known to hold for a batch of one row as well.
    """

    def __init__(
        self, program: Program, cuts: Sequence[int], tensors: Sequence[Tensor], any_batch: bool
    ) -> None:
        _check_expressible(program)
        trace = program.trace
        parts = _segments(program, cuts)
        names = VariableNames(trace, parts)
        stages = [[parts.prologue, parts.stages[0]], *([stage] for stage in parts.stages[1:])]
        modules = [[SegmentModule(part, names, CPU) for part in stage] for stage in stages]

        self.inputs: Ports = {node: str(node.target) for node in trace.placeholders}
        self.outputs = _name_results(trace, taken=[*self.inputs.values()])
        ends = [self.inputs]  # the ports before each stage, and after the last
        for cut, nodes in enumerate(crossing_values(stages, self.outputs, trace.placeholders), 1):
            wanted = {name for later in modules[cut:] for each in later for name in each.sizes}
            not_in_shapes = wanted - _size_sources(nodes, names).keys()
            ports = {node: names.shared[node] for node in nodes}
            ports |= {
                symbol: name for symbol, name in names.symbols.items() if name in not_in_shapes
            }
            ends.append({key: f"cut{cut}.{name}" for key, name in ports.items()})
        ends.append(self.outputs)

        self.programs = []  # torch's `ONNXProgram` of each stage
        self._only_shapes = None  # the example's, if the graphs hold for no others
        given = tuple(tensor.detach().to(CPU, copy=True) for tensor in tensors)
        for index, own in enumerate(modules):
            guards = OnnxGuards(trace, names, any_batch) if index == 0 else None
            stage = _OnnxStage(own, ends[index], ends[index + 1], names, guards)
            try:
                self.programs.append(stage.export(given, index, all_dynamic=True))
            except ValueError:  # the exporter fixes some sizes, such as a recurrent layer's length
                self.programs.append(stage.export(given, index, all_dynamic=False))
                self._only_shapes = [tensor.shape for tensor in tensors]
            given = stage(*given)[: len(stage.gives)]

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        """False if the exporter has fixed sizes in which these tensors differ from the example."""
        return self._only_shapes in (None, [tensor.shape for tensor in tensors])


class _OnnxStage(nn.Module):
    """One stage as the exporter needs it, with flat tuples of tensors in and out.

    A size that is in no value's shape travels as a tensor of that length.
    """

    def __init__(
        self,
        segments: list[SegmentModule],
        takes: Ports,
        gives: Ports,
        names: VariableNames,
        guards: OnnxGuards | None,
    ) -> None:
        super().__init__()
        self.links = nn.ModuleList(segments)
        self.takes = takes
        self.gives = gives
        self._names = names
        self._guards = guards
        self._size_sources = _size_sources([*takes], names)
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        known: Values = dict(zip(self.takes, tensors, strict=True))
        sizes = {name: known[key].shape[axis] for name, (key, axis) in self._size_sources.items()}
        for link in self.links:
            known = link(known, sizes)
        for symbol in self.gives.keys() - known.keys():
            known[symbol] = torch.zeros(sizes[self._names.symbols[symbol]], dtype=torch.uint8)
        # Copied, since a relayed value needs a new name.
        results = tuple(known[key].clone() for key in self.gives)
        return (*results, self._guards(known, sizes)) if self._guards else results

    def export(self, tensors: tuple[Tensor, ...], index: int, all_dynamic: bool) -> Any:
        """With `all_dynamic`, every size that varies in the trace must vary in the graph."""
        shapes = (enumerate(map(self._names.size, _shape(key))) for key in self.takes)
        dynamic = tuple(
            {axis: name if all_dynamic else Dim.AUTO for axis, name in shape if not name.isdigit()}
            for shape in shapes
        )
        output_names = list(self.gives.values())
        if self._guards:
            output_names.append("guards")
        try:
            with patches.ignore_warnings("# The axis name"):  # about axes that share a name
                program = torch.onnx.export(
                    self,
                    tensors,
                    dynamo=True,
                    dynamic_shapes=(dynamic,),
                    input_names=[*self.takes.values()],
                    output_names=output_names,
                    verbose=False,
                )
        except torch.onnx.OnnxExporterError as error:
            cause: BaseException = error
            while cause.__cause__:
                cause = cause.__cause__
            reason = str(cause).strip().partition("\n")[0]
            raise ValueError(f"ONNX cannot express stage {index}: {reason}") from error
        if program and self._guards and (check := program.model.graph.outputs[-1].producer()):
            check.name = str(self._guards)  # which a runtime's error quotes
        return program


def _segments(program: Program, cuts: Sequence[int]) -> Segments:
    """An export's segments, in which the prologue only hands on what the guards read."""
    parts = segments.for_export(program, cuts)
    reads = {guard.node for guard in program.trace.guards}
    early = [node for node in parts.prologue.nodes if node not in reads]
    parts = Segments(Segment("Prologue", early, program), parts.stages, parts.tail)
    wanted = {*parts.prologue.outputs, *(node for read in reads for node in read.all_input_nodes)}
    parts.prologue.outputs = [node for node in early if node in wanted]
    return parts


def _name_results(trace: Trace, taken: Sequence[str]) -> Ports:
    """Names each result by its path in the output, such as `logits`, or else as `output`."""
    ports: Ports = {}
    for path, leaf in zip(leaf_paths(trace.output), trace.results, strict=True):
        if isinstance(leaf, Node) and leaf.op != "get_attr":
            is_clear = format_path(path)[:1].isalpha() and format_path(path) not in taken
            ports.setdefault(leaf, format_path(path if is_clear else ("output", *path)))
    return ports


def _shape(key: Any) -> Sequence[Any]:
    return value(key).shape if isinstance(key, Node) else (key,)


def _size_sources(keys: Sequence[Any], names: VariableNames) -> dict[str, tuple[Any, int]]:
    """For each size that is a dimension of one of these values, that value and the axis."""
    axes = ((names.size(dim), (key, axis)) for key in keys for axis, dim in enumerate(_shape(key)))
    return {name: where for name, where in axes if name in names.symbols.values()}


def _check_expressible(program: Program) -> None:
    for node in (*program.prologue, *program.body, *program.tail):
        if isinstance(node.target, OpaqueModule):
            raise ValueError(
                f"ONNX needs every module as a graph, and {node.target.reason}. auto_pipeline can "
                "run it, and pipe.export can write it."
            )
        if has_effects(node):
            raise ValueError(
                f"{source_of(node)} updates its own state, which an ONNX graph cannot. If it "
                "does so only in training, call model.eval()."
            )
