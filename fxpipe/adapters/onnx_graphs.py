"""Each stage of a program as one whole ONNX graph.

The first graph takes the model's tensors, and each later one takes the outputs of the one before,
by name. A graph reads the sizes that it needs from the shapes of its inputs.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.fx import Node

from fxpipe.adapters.cutter import SegmentModule, Values, place, relayed
from fxpipe.codegen import segments
from fxpipe.codegen.segments import Segment, Segments
from fxpipe.codegen.variables import VariableNames
from fxpipe.ir.graph import value
from fxpipe.ir.program import Program, has_effects
from fxpipe.ir.pytree import format_path, leaf_paths
from fxpipe.ir.sizes import evaluate
from fxpipe.ir.trace import Trace
from fxpipe.opaque.module import OpaqueModule
from fxpipe.tracer.recorder import ValueGuard

CPU = torch.device("cpu")
_COMPARISONS = {
    "==": torch.eq,
    "!=": torch.ne,
    "<": torch.lt,
    "<=": torch.le,
    ">": torch.gt,
    ">=": torch.ge,
}
Ports = dict[Any, str]  # a graph's inputs or outputs: nodes and size symbols, with their names


class OnnxGraphs:
    def __init__(
        self, program: Program, cuts: Sequence[int], tensors: Sequence[Tensor], any_batch: bool
    ) -> None:
        """`any_batch`: the program is known to hold for a batch of one row as well."""
        _check_expressible(program)
        trace, parts = program.trace, _segments(program, cuts)
        names = VariableNames(trace, parts)
        stages = [[parts.prologue, parts.stages[0]], *([stage] for stage in parts.stages[1:])]
        links = [[SegmentModule(part, names, CPU) for part in stage] for stage in stages]

        self.inputs: Ports = {node: str(node.target) for node in trace.placeholders}
        self.outputs = _name_results(trace, taken=[*self.inputs.values()])
        ends = [self.inputs]
        for cut, nodes in enumerate(relayed(stages, self.outputs, trace.placeholders), 1):
            wanted = {name for later in links[cut:] for link in later for name in link.sizes}
            unseen = wanted - _rulers(nodes, names).keys()
            ports = {node: names.shared[node] for node in nodes}
            ports |= {symbol: name for symbol, name in names.symbols.items() if name in unseen}
            ends.append({key: f"cut{cut}.{name}" for key, name in ports.items()})
        ends.append(self.outputs)

        self.programs, self._only_shapes = [], None
        given = tuple(tensor.detach().to(CPU, copy=True) for tensor in tensors)
        for index, own in enumerate(links):
            guards = _Guards(trace, names, any_batch) if index == 0 else None
            stage = _Stage(own, ends[index], ends[index + 1], names, guards)
            try:
                self.programs.append(stage.export(given, index, insist=True))
            except ValueError:  # the exporter fixes some sizes, such as a recurrent layer's length
                self.programs.append(stage.export(given, index, insist=False))
                self._only_shapes = [tensor.shape for tensor in tensors]
            given = stage(*given)[: len(stage.gives)]

    def fit(self, tensors: Sequence[Tensor]) -> bool:
        return self._only_shapes in (None, [tensor.shape for tensor in tensors])


class _Stage(nn.Module):
    """Flat tuples in and out. A size that no value shows travels as a tensor of that length."""

    def __init__(
        self,
        links: list[SegmentModule],
        takes: Ports,
        gives: Ports,
        names: VariableNames,
        guards: _Guards | None,
    ) -> None:
        super().__init__()
        self.links, self.takes, self.gives = nn.ModuleList(links), takes, gives
        self._names, self._guards, self._rulers = names, guards, _rulers([*takes], names)
        self.eval()

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        known: Values = dict(zip(self.takes, tensors, strict=True))
        sizes = {name: known[key].shape[axis] for name, (key, axis) in self._rulers.items()}
        for link in self.links:
            known = link(known, sizes)
        for symbol in self.gives.keys() - known.keys():
            known[symbol] = torch.zeros(sizes[self._names.symbols[symbol]], dtype=torch.uint8)
        results = tuple(known[key].clone() for key in self.gives)  # even a relay needs its own name
        return (*results, self._guards(known, sizes)) if self._guards else results

    def export(self, tensors: tuple[Tensor, ...], index: int, insist: bool) -> Any:
        """`insist`: every size that varies in the trace must vary in the graph."""
        shapes = (enumerate(map(self._names.size, _shape(key))) for key in self.takes)
        dynamic = tuple(
            {axis: name if insist else Dim.AUTO for axis, name in shape if not name.isdigit()}
            for shape in shapes
        )
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "# The axis name")  # of axes that share theirs
                program = torch.onnx.export(
                    self,
                    tensors,
                    dynamo=True,
                    dynamic_shapes=(dynamic,),
                    input_names=[*self.takes.values()],
                    output_names=[*self.gives.values()] + ["guards"] * bool(self._guards),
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


class _Guards:
    """What the trace assumed. ONNX has no assertion, so a false one indexes out of bounds."""

    def __init__(self, trace: Trace, names: VariableNames, any_batch: bool) -> None:
        self._values, self._names = trace.guards, names
        facts = trace.sizes.readable_guards(trace.batching.symbol if any_batch else None)
        self._facts = [fact for fact in facts if fact is not sympy.true]

    def __bool__(self) -> bool:
        return bool(self._facts or self._values)

    def __str__(self) -> str:
        reads = (f"{place(guard.node)} reads {guard.value!r:.40}" for guard in self._values)
        facts = dict.fromkeys([*map(self._names.size, self._facts), *reads])
        return f"This graph was exported for calls in which {' and '.join(facts)}"

    def __call__(self, known: Values, sizes: Mapping[str, int]) -> Tensor:
        point = {symbol.name: sizes[name] for symbol, name in self._names.symbols.items()}
        holds = [_size_holds(fact, point) for fact in self._facts]
        holds += [_value_holds(guard, known) for guard in self._values]
        return torch.ones(1).index_select(0, (~reduce(operator.and_, holds)).long().reshape(1))


def _size_holds(fact: Any, point: Mapping[str, int]) -> Tensor:
    if isinstance(fact, sympy.Rel):
        difference = torch.scalar_tensor(evaluate(fact.lhs - fact.rhs, point))
        return _COMPARISONS[fact.rel_op](difference, 0)
    join = operator.or_ if isinstance(fact, sympy.Or) else operator.and_
    joined = reduce(join, (_size_holds(part, point) for part in fact.args))
    return ~joined if isinstance(fact, sympy.Not) else joined


def _value_holds(guard: ValueGuard, known: Values) -> Tensor:
    name = guard.node.target.__name__  # type: ignore[union-attr]
    call: Any = torch.fx.map_arg((guard.node.args, guard.node.kwargs), known.__getitem__)
    args, kwargs = call
    if name in ("equal", "allclose"):
        found = (torch.eq if name == "equal" else torch.isclose)(*args, **kwargs).all()
    elif name == "__contains__":
        found = torch.eq(*args).any()
    else:
        found = args[0]
    expected = torch.tensor(guard.value)
    return (found.to(expected.dtype) == expected).all()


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
    ports: Ports = {}
    for path, leaf in zip(leaf_paths(trace.output), trace.results, strict=True):
        if isinstance(leaf, Node) and leaf.op != "get_attr":
            is_clear = format_path(path)[:1].isalpha() and format_path(path) not in taken
            ports.setdefault(leaf, format_path(path if is_clear else ("output", *path)))
    return ports


def _shape(key: Any) -> Sequence[Any]:
    return value(key).shape if isinstance(key, Node) else (key,)


def _rulers(keys: Sequence[Any], names: VariableNames) -> dict[str, tuple[Any, int]]:
    """For each size that these values show, a value that has it and the axis."""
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
                f"{place(node)} updates its own state, which an ONNX graph cannot. If it does so "
                "only in training, call model.eval()."
            )
