"""Writes one segment as the source of an `nn.Module`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import NamedTuple

from torch import Tensor, nn
from torch.fx import Node

from fxpipe.codegen import syntax
from fxpipe.codegen.expressions import CodeTarget, ExpressionEmitter, opaque_path
from fxpipe.codegen.segments import Segment, is_weight, node_of
from fxpipe.codegen.variables import TOTAL_BATCH, LocalVariables, VariableNames
from fxpipe.ir.graph import base_of, info, is_probed, is_random_node, value, writable, written
from fxpipe.ir.pytree import Constant, paths
from fxpipe.partition.blocks import block_of

_STEP = 4  # columns of one indentation
_BODY = 2 * _STEP  # the indentation of the body of `forward`
# These copy or not according to strides, which differ for a micro-batch of one row.
_MAY_RETURN_A_VIEW = {"contiguous", "reshape", "reshape_as", "flatten", "ravel", "einsum", "to"}


@dataclass(frozen=True)
class SegmentSource:
    """The source of a segment's class."""

    text: str
    nodes: dict[int, Node]  # the node behind each line, by line number from 1
    sizes: list[str]  # the keyword arguments of `forward`


def write_segment(
    segment: Segment, names: VariableNames, target: CodeTarget, summary: str
) -> SegmentSource:
    """Writes a class whose `forward` takes the segment's inputs and returns its outputs."""
    variables = LocalVariables(names)
    for source in segment.inputs:
        variables.define_argument(source)
    writer = _BodyWriter(segment, names, target, variables)
    writer.write_forward()

    used = writer.expressions.used_names
    sizes = [name for name in (*names.symbols.values(), TOTAL_BATCH) if name in used]
    trace = segment.program.trace
    weights = {name: trace.weights[name] for name in segment.weights}
    lines = class_header(segment.name, summary, weights, list(segment.opaque))
    lines += ["    def forward(", "        self,"]
    for source in segment.inputs:
        lines.append(f"        {variables.of[source]},  {_shape_comment(node_of(source), names)}")
    if sizes:
        lines += [f"        {name}," for name in ("*", *sizes)]
    lines.append("    ):")
    if "device" in used:
        lines.append("        device = device_of(self)")
    nodes = {}
    for statement in writer.body:
        for line in statement.lines():
            lines.append(line)
            if statement.node:
                nodes[len(lines)] = statement.node
    return SegmentSource("\n".join(lines) + "\n", nodes, sizes)


def class_header(
    name: str, summary: str, weights: Mapping[str, Tensor], opaque: Sequence[str] = ()
) -> list[str]:
    """The lines of a `Stage` subclass that declare its weights and its opaque modules."""
    lines = [f"class {name}(Stage):", f'    """{summary}"""', ""]
    if weights:
        lines.append("    WEIGHTS = {")
        for key, tensor in weights.items():
            lines += syntax.wrapped(f"{key!r}: {_weight_declaration(tensor)},", _BODY)
        lines.append("    }")
    if opaque:
        called = syntax.tuple_of([repr(opaque_path(path)) for path in opaque])
        lines += syntax.wrapped(f"OPAQUE = {called}", _STEP)
    if weights or opaque:
        lines.append("")
    return lines


def _weight_declaration(tensor: Tensor) -> str:
    arguments = [str(tuple(tensor.shape)), str(tensor.dtype)]
    if not isinstance(tensor, nn.Parameter):
        arguments.append("'buffer'")
    elif not tensor.requires_grad:
        arguments.append("'frozen'")
    return f"Weight({', '.join(arguments)})"


def _shape_comment(node: Node, names: VariableNames) -> str:
    if not info(node).value:
        return ""
    meta = value(node)
    dtype = "" if meta.dtype.is_floating_point else f" {meta.dtype}".replace("torch.", "")
    return f"# [{', '.join(map(names.size, meta.shape))}]{dtype}"


class _Statement(NamedTuple):
    """One logical line. With no code it is a comment, or blank."""

    indent: int = 0
    code: str = ""
    comment: str = ""
    node: Node | None = None

    def lines(self) -> list[str]:
        if not self.code:
            return [(" " * self.indent + self.comment).rstrip()]
        lines = syntax.wrapped(self.code, self.indent, syntax.WIDTH - len(self.comment) - 2)
        if self.comment:
            lines[0] += f"  {self.comment}"
        return lines


class _BodyWriter:
    """Writes the statements of one function: `forward`, or one that rematerializes a value."""

    def __init__(
        self, segment: Segment, names: VariableNames, target: CodeTarget, variables: LocalVariables
    ) -> None:
        self.body: list[_Statement] = []
        self.expressions = ExpressionEmitter(segment, names, target, variables.of)
        self._segment = segment
        self._names = names
        self._target = target
        self._variables = variables
        self._trace = segment.program.trace
        self._position = {node: index for index, node in enumerate(segment.nodes)}
        self._guards = {guard.node: guard.value for guard in self._trace.guards}
        self._output_bases = set(map(base_of, segment.outputs))
        self._builders: dict[Node, str] = {}  # the functions that rematerialize values
        self._built: set[Node] = set()  # the values that the current function has from them
        self._heading: str | None = None  # the block that the last comment named

    def write_forward(self) -> None:
        segment = self._segment
        packer = "ops.compilable.Tokens" if self._target.compiled else "ops.Tokens"
        for mask in segment.masks:
            name, strict = self._variables.of[mask], mask.node in self._trace.needed.strict
            self._add(_BODY, f"{name} = {packer}({name}, {self.expressions.device()}, {strict})")
        for node, recipe in segment.recipes.items():
            self._write_builder(node, recipe)
        for region, nodes in groupby(segment.nodes, lambda node: info(node).context.checkpoint):
            if region is None or not self._trace.context.grad:
                self.write_nodes(list(nodes), _BODY)
            else:
                self._write_checkpoint(list(nodes))
        results = [self.expressions.unpacked(n, self._variables.of[n]) for n in segment.outputs]
        self._add(_BODY, f"return {syntax.tuple_of(results)}")

    def write_nodes(self, nodes: list[Node], indent: int) -> None:
        """Writes each run of nodes under the grad mode and autocast in which it was traced."""
        for (grad, dtype), run in groupby(nodes, lambda node: info(node).context[:2]):
            changes_grad = grad != self._trace.context.grad
            has_modes = changes_grad or dtype is not None
            inner = indent + _STEP if has_modes else indent
            start = len(self.body)
            for node in run:
                self._rematerialize_operands(node, inner)
                self._write_node(node, inner)
            if has_modes and len(self.body) > start:
                modes = []
                if dtype is not None:
                    modes.append(f"torch.autocast({self.expressions.device()}.type, {dtype})")
                if changes_grad:
                    modes.append("torch.enable_grad()" if grad else "torch.no_grad()")
                self.body.insert(start, _Statement(indent, f"with {', '.join(modes)}:"))

    def _add(self, indent: int, code: str, node: Node | None = None, comment: str = "") -> None:
        self.body.append(_Statement(indent, code, comment, node))

    def _add_blank(self) -> None:
        self.body.append(_Statement())

    def _write_builder(self, node: Node, recipe: Segment) -> None:
        """Writes a function that computes `node`. Its temporaries are freed when it returns."""
        name = self._builders[node] = self._variables.name_function("rematerialize")
        variables = self._variables.enclosed()
        writer = _BodyWriter(recipe, self._names, self._target, variables)
        writer.write_nodes(recipe.nodes, _BODY + _STEP)
        self.expressions.used_names |= writer.expressions.used_names
        self._add(_BODY, f"def {name}():")
        self.body += writer.body
        self._add(_BODY + _STEP, f"return {variables.of[node]}")
        self._add_blank()

    def _rematerialize_operands(self, reader: Node, indent: int) -> None:
        """Calls the builders of those operands that are not at hand."""
        if not self._builders:
            return
        for node in self._segment.program.rematerialized(reader):
            if node in self._built:
                continue
            self._built.add(node)
            now = self._position[reader] - 1
            name = self._variables.define(node, "rematerialized", now, self._last_read(node))
            depth = indent
            if info(reader).context.autocast is not None:  # The builder sets its own.
                device = self.expressions.device()
                self._add(indent, f"with torch.autocast({device}.type, enabled=False):")
                depth += _STEP
            call = f"{name} = {self._builders[node]}()"
            self._add(depth, call, node, _shape_comment(node, self._names))

    def _write_checkpoint(self, nodes: list[Node]) -> None:
        """Writes a region that runs again in the backward pass, as a function of what it reads.

        It rematerializes values for itself, or they would be kept until then.
        """
        variables = self._variables.of
        inside, last = set(nodes), self._position[nodes[-1]]
        sources = (
            self._segment.source(node, operand)
            for node in nodes
            for operand in node.all_input_nodes
            if operand not in inside
        )
        given = (s for s in sources if not is_weight(s) and s not in self._builders)
        arguments = list(dict.fromkeys(variables[source] for source in given))
        name = self._variables.name_function("recomputed", last_read=last)
        self._add_blank()
        self._add(_BODY, f"def {name}({', '.join(arguments)}):")

        built_outside = {node: variables[node] for node in self._built}
        self._built = set()
        self.write_nodes(nodes, _BODY + _STEP)
        variables.update(built_outside.items())
        self._built = set(built_outside)

        results = syntax.tuple_of([variables[n] for n in nodes if self._last_read(n) > last])
        options = ["use_reentrant=False"]
        if self._target.device is not None:  # Its random calls seed themselves.
            options.append("preserve_rng_state=False")
        self._add(_BODY + _STEP, f"return {results}")
        self._add_blank()
        self._add(_BODY, f"{results} = checkpoint({', '.join([name, *arguments, *options])})")

    def _write_node(self, node: Node, indent: int) -> None:
        if node.target is written or (node.target is writable and not self._must_copy(node)):
            self._write_alias(node, indent)
            return
        shared = self._segment.divided and not self._trace.batching.has_rows(node)
        code, seeds_itself = self.expressions.call(node, shared)
        self._write_heading(node, indent)
        if is_random_node(node) and self._target.device is not None and not seeds_itself:
            site = f"{info(node).serial}, True" if shared else info(node).serial
            self._add(indent, f"with seeded({site}):")
            indent += _STEP
        if node in self._guards:
            expected = self.expressions.argument(node, self._guards[node])
            code = f"expect(({code}) == {expected}, {f'{code} is {expected}'!r})"
        elif self._is_used(node) or is_probed(node):
            code = f"{self._define(node)} = {code}"
        comment = _shape_comment(node, self._names) if node in self._variables.of else ""
        self._add(indent, code, node, comment)
        if is_probed(info(node).group or node):
            self._write_shape_checks(node, indent)

    def _write_heading(self, node: Node, indent: int) -> None:
        """Names each block in a comment. A line that reads a layer's weights names the layer."""
        heading = block_of(info(node).module)
        if heading and heading != self._heading:
            if self.body:
                self._add_blank()
            self._add(indent, "", comment=syntax.comment(heading))
            self._heading = heading

    def _write_shape_checks(self, node: Node, indent: int) -> None:
        """Checks what later code assumes about a probed call, since a probe can only guess."""
        about, variables = info(node), self._variables.of
        checks = []
        if about.value and node in variables:
            checks.append((variables[node], self.expressions.shape(about.value.shape)))
        if about.op:
            emit = partial(self.expressions.argument, node)
            for path, end in paths(about.op.result):
                if isinstance(end, Constant):
                    checks.append((syntax.follow_path(variables[node], path, emit), "None"))
        for result, shape in checks:
            self._add(indent, f"check_shape({about.module!r}, {result}, {shape})", node)

    def _write_alias(self, node: Node, indent: int) -> None:
        """A write that needs no copy keeps its tensor's variable, unless it is an output."""
        code = self.expressions.argument(node, node.args[0])
        if node in self._segment.outputs:
            self._add(indent, f"{self._define(node)} = {code}", node)
        else:
            self._variables.assign(node, code, self._last_read(node))

    def _must_copy(self, node: Node) -> bool:
        """Whether a write must go to a copy, because other code might see the tensor's memory."""
        if info(node).stores:
            return False
        source = node.all_input_nodes[0]
        if source not in self._position:
            return True
        about = info(source)
        maker = about.group or source
        function = getattr(maker.target, "__name__", "").partition(".")[0]
        if is_probed(maker) or function in _MAY_RETURN_A_VIEW:
            return True
        if source in self._output_bases or source in self._segment.packed or about.read_late:
            return True
        if about.context.checkpoint != info(node).context.checkpoint:
            return True
        # A product copies a transposed view of several rows, but may keep that of one as it is.
        views = (user for user in source.users if info(user).base is source)
        return self._segment.divided and any(value(view).requires_grad for view in views)

    def _is_used(self, node: Node) -> bool:
        """Whether a result needs a variable. After a write, readers read the tensor instead."""
        if node.target is Tensor.__setitem__:
            return False
        if is_probed(info(node).group or node) or node in self._segment.outputs:
            return True
        readers = (user for user in node.users if user in self._position)
        return any(user.target is not written or user.args[0] is node for user in readers)

    def _last_read(self, node: Node) -> int:
        if node in self._segment.outputs:
            return len(self._position)
        return max((self._position.get(user, 0) for user in node.users), default=0)

    def _define(self, node: Node) -> str:
        """Gives a node its variable. An output has the name by which other segments know it."""
        last_read = self._last_read(node)
        if node in self._segment.outputs and node in self._names.shared:
            return self._variables.assign(node, self._names.shared[node], last_read)
        return self._variables.define(node, self._names.base(node), self._position[node], last_read)
