"""Writes the lines of an exported `Model.forward`: check the call, run the stages, return."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch.fx import Node

from fxpipe.codegen import syntax
from fxpipe.codegen.export.objects import ObjectEmitter
from fxpipe.codegen.segments import Segment
from fxpipe.codegen.syntax import NotEmittable
from fxpipe.codegen.variables import VariableNames
from fxpipe.ir.graph import value
from fxpipe.ir.inputs import Inputs
from fxpipe.ir.pytree import (
    Attribute,
    Branch,
    Constant,
    KeyPath,
    Leaf,
    TreeSpec,
    children,
    format_path,
    paths,
)
from fxpipe.ir.trace import Trace


def read_arguments(
    inputs: Inputs, trace: Trace, names: VariableNames, objects: ObjectEmitter
) -> Iterator[str]:
    """Finds the tensors among the arguments, and checks that all else is as it was traced."""
    args, kwargs = (children(part) for part in [*children(inputs.spec).values()][:2])
    given = {inputs.argument_name(i): spec for i, spec in args.items()} | kwargs
    used = [i for i, name in enumerate(inputs.positional) if name in given] + [*args]
    positional = [inputs.argument_name(i) for i in range(max(used, default=-1) + 1)]
    yield f"given = bind(args, kwargs, positional={positional!r}, traced={list(given)!r})"
    for name, spec in given.items():
        for path, size in _lengths(spec, (name,)):
            code = syntax.follow_path("given", path, objects.require)
            yield _expect(f"len({code}) == {size}", f"{format_path(path)} has {size} items")
        for path, end in paths(spec, (name,)):
            code = syntax.follow_path("given", path, objects.require)
            if isinstance(end, Leaf):
                yield f"{names.shared[trace.placeholders[end.index]]} = {code}"
            elif isinstance(end, Constant):
                expected = objects.require(end.value)
                test = "is" if end.value is None else "=="
                yield _expect(f"{code} {test} {expected}", f"{format_path(path)} is {expected}")


def check_sizes(trace: Trace, names: VariableNames, any_batch: bool) -> Iterator[str]:
    """Reads the sizes from the tensors, and checks the shapes and the trace's guards on them."""
    sizes = trace.sizes
    tensors = [names.shared[node] for node in trace.placeholders]
    for symbol, name in names.symbols.items():
        index, axis = sizes.places(symbol)[0]
        yield f"{name} = {tensors[index]}.shape[{axis}]"
    for tensor, node in zip(tensors, trace.placeholders, strict=True):
        shape = names.shape(value(node).shape)
        yield f"expect_tensor({str(node.target)!r}, {tensor}, {shape}, {value(node).dtype})"
    guards = sizes.readable_guards(trace.batching.symbol if any_batch else None)
    for fact in dict.fromkeys(map(names.size, guards)):
        yield _expect(fact, fact)


def call_segment(member: str, segment: Segment, names: VariableNames, sizes: Sequence[str]) -> str:
    """Calls the submodule `member`, which holds a segment's code and takes these sizes."""
    given = [names.shared[node] for node in segment.reads] + [f"{name}={name}" for name in sizes]
    call = f"self.{member}({', '.join(given)})"
    results = syntax.tuple_of([names.shared[node] for node in segment.outputs])
    return f"{results} = {call}" if segment.outputs else call


def return_output(trace: Trace, names: VariableNames, objects: ObjectEmitter) -> Iterator[str]:
    """Repeats the model's writes to its inputs, and builds its output."""

    def emit_leaf(leaf: Any) -> str:
        if not isinstance(leaf, Node):
            return names.size(leaf.expr)
        return f"self.weights[{leaf.target!r}]" if leaf.op == "get_attr" else names.shared[leaf]

    def open_constructor(kind: type) -> str:
        return f"restore({f'{kind.__module__}:{kind.__qualname__}'!r}"

    def emit_constant(item: Any) -> str:
        try:
            code = objects.emit(item)
        except NotEmittable:
            return "None"
        imports = "find" in syntax.names_read(code)
        return f"optional(lambda: {code})" if imports else code

    for index, node in trace.updates.items():
        yield f"{emit_leaf(trace.placeholders[index])}.detach().copy_({emit_leaf(node)}.detach())"
    leaves = [emit_leaf(leaf) for leaf in trace.results]
    yield f"return {syntax.structure(trace.output, leaves, emit_constant, open_constructor)}"


def _expect(condition: str, assumption: str) -> str:
    return f"expect({condition}, {assumption!r})"


def _lengths(spec: TreeSpec, path: KeyPath) -> Iterator[tuple[KeyPath, int]]:
    """The number of items in each collection among the inputs."""
    parts = children(spec)
    if isinstance(spec, Branch) and issubclass(spec.kind, (tuple, list, dict)):
        yield path, sum(not isinstance(step, Attribute) for step in parts)
    for step, part in parts.items():
        yield from _lengths(part, (*path, step))
