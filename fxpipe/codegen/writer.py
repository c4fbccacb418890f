"""Writes one segment as the source of an `nn.Module`."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from fxpipe.codegen import syntax
from fxpipe.codegen.packed_tokens import PackingEmitter
from fxpipe.codegen.segments import Segment
from fxpipe.codegen.variables import VariableNames, fresh
from fxpipe.ir.graph import (
    LOSS,
    LateBound,
    info,
    is_probed,
    is_random_node,
    pick,
    value,
    writable,
    written,
)
from fxpipe.ir.layouts import MicrobatchInput
from fxpipe.ir.pytree import Constant, children, paths
from fxpipe.ir.sizes import SymbolicSize
from fxpipe.opaque.module import OpaqueModule
from fxpipe.ops.substitution import Substitute, substitute
from fxpipe.partition.blocks import block_of
from fxpipe.tracer.autograd_functions import AutogradFunctionCall
from fxpipe.tracer.recorder import as_leaf

# These copy or not according to strides, which differ for a micro-batch of one row.
_MAY_RETURN_A_VIEW = re.compile(r"contiguous|reshape|flatten|ravel|einsum|to(_\d+)?$")


@dataclass
class SegmentSource:
    lines: list[str] = field(default_factory=list)
    nodes: dict[int, Node] = field(default_factory=dict)  # by line number, from 1
    sizes: list[str] = field(default_factory=list)  # the keyword arguments of `forward`

    @property
    def text(self) -> str:
        return "\n".join(self.lines) + "\n"


def opaque_path(path: str) -> str:
    return "_loss_fn" if path == LOSS else path


class SegmentWriter:
    """`external` names an object that is no literal. Code for a `device` runs inside the pipeline:
    it seeds its random operations and calls our layers. Without one, it is plain torch.
    `compilable` is that module of the layers, for code that goes through `torch.compile`."""

    def __init__(
        self,
        segment: Segment,
        names: VariableNames,
        external: Callable[[Any], str],
        device: torch.device | None,
        compilable: ModuleType | None = None,
    ) -> None:
        self.segment, self.names, self._external = segment, names, external
        self.device, self.live = device, device is not None
        self._compilable = compilable
        self.trace = segment.program.trace
        self._body: list[tuple[int, str, str, Node | None]] = []  # indent, code, remark, node
        self._variables: dict[Node | MicrobatchInput, str] = {}
        self._packer = PackingEmitter(segment, names, self._variables)
        self._holders: dict[str, int] = {}  # the last position at which each variable is read
        self._position = {node: index for index, node in enumerate(segment.nodes)}
        self._guards = {guard.node: guard.value for guard in self.trace.guards}
        self._exported = {_owner(node) for node in segment.outputs}
        self._builders: dict[Node, str] = {}  # the functions that rematerialize values
        self._built: set[Node] = set()  # the values that the function being written has from them
        self._module: str | None = None
        self._node: Node

    def write(self, summary: str) -> SegmentSource:
        segment = self.segment
        for source in segment.inputs:
            name = self.names.shared[source.node if isinstance(source, MicrobatchInput) else source]
            self._variables[source] = fresh(name, self._holders)
            self._holders[self._variables[source]] = len(segment.nodes)
        maker = "compilable" if self._compilable else "layers"
        for mask in segment.masks:
            name, strict = self._variables[mask], mask.node in self.trace.needed.strict
            self._body.append((8, f"{name} = {maker}.Tokens({name}, device, {strict})", "", None))
        for node, recipe in segment.recipes.items():
            self._write_builder(node, recipe)
        for region, nodes in groupby(segment.nodes, lambda node: info(node).context.checkpoint):
            if region is None or not self.trace.context.grad:
                self._write_nodes(list(nodes), 8)
            else:
                self._write_checkpoint(list(nodes))
        results = [self._packer.unpacked(n, self._variables[n]) for n in segment.outputs]
        self._body.append((8, f"return {syntax.tuple_of(results)}", "", None))
        return self._assemble(summary)

    def _assemble(self, summary: str) -> SegmentSource:
        code = re.sub(
            r"'(?:[^'\\]|\\.)*'",
            "",
            " ".join(line for _, line, _, _ in self._body if line[:1] != "#"),
        )
        words = set(re.findall(r"(?<![\w.])\w+\b(?!=[^=])", code))
        source = SegmentSource(
            sizes=[n for n in (*self.names.symbols.values(), "total_batch") if n in words]
        )
        lines = source.lines
        lines += [f"class {self.segment.name}(Stage):", f'    """{summary}"""', ""]
        if self.segment.weights:
            declared = (self.declaration(n, self.trace.weights[n]) for n in self.segment.weights)
            lines += ["    WEIGHTS = {", *chain.from_iterable(declared), "    }"]
        if self.segment.opaque:
            called = syntax.tuple_of([repr(opaque_path(path)) for path in self.segment.opaque])
            lines += syntax.wrapped(f"OPAQUE = {called}", 4)
        lines += [""] * bool(self.segment.weights or self.segment.opaque)
        lines.append("    def forward(")
        lines.append("        self,")
        for taken in self.segment.inputs:
            shape = self._shape(taken.node if isinstance(taken, MicrobatchInput) else taken)
            lines.append(f"        {self._variables[taken]},  {shape}")
        lines += [f"        {name}," for name in ["*"] * bool(source.sizes) + source.sizes]
        lines.append("    ):")
        lines += ["        device = device_of(self)"] * ("device" in words)
        for indent, line, remark, node in self._body:
            room = syntax.WIDTH - len(remark) - 2
            parts = [" " * indent + line] if line[:1] == "#" else syntax.wrapped(line, indent, room)
            parts[0] += f"  {remark}" * bool(remark)
            if node:
                source.nodes.update(
                    dict.fromkeys(range(len(lines) + 1, len(lines) + len(parts) + 1), node)
                )
            lines += [part.rstrip() for part in parts]
        return source

    @staticmethod
    def declaration(name: str, tensor: Tensor) -> list[str]:
        kind = "" if tensor.requires_grad else ", 'frozen'"
        kind = kind if isinstance(tensor, nn.Parameter) else ", 'buffer'"
        return syntax.wrapped(f"{name!r}: Weight({tuple(tensor.shape)}, {tensor.dtype}{kind}),", 8)

    def _write_builder(self, node: Node, recipe: Segment) -> None:
        """A function of its own, so that its temporaries are freed when it returns."""
        name = fresh("rematerialize", self._holders.keys() | self.names.taken)
        self._builders[node], self._holders[name] = name, len(self.segment.nodes)
        writer = SegmentWriter(recipe, self.names, self._external, self.device, self._compilable)
        writer._variables.update(self._variables)
        writer._holders.update(dict.fromkeys(self._holders, len(recipe.nodes)))
        writer._write_nodes(recipe.nodes, 12)
        self._body += [(8, f"def {name}():", "", None), *writer._body]
        self._body += [(12, f"return {writer._variables[node]}", "", None), (8, "", "", None)]

    def _rematerialize(self, reader: Node, indent: int) -> None:
        """Calls the builders of those operands that are not at hand."""
        operands = self.segment.program.rematerialized(reader) if self._builders else []
        for node in operands:
            if node not in self._built:
                self._built.add(node)
                busy = _Busy(self._holders, self._position[reader] - 1, self.names.taken)
                name = self._variables[node] = fresh("rematerialized", busy)
                self._holders[name] = self._last_read(node)
                call = f"{name} = {self._builders[node]}()"
                depth = indent
                if info(reader).context.autocast is not None:  # The builder sets its own.
                    off = "with torch.autocast(device.type, enabled=False):"
                    self._body.append((indent, off, "", None))
                    depth += 4
                self._body.append((depth, call, self._shape(node), node))

    def _write_checkpoint(self, nodes: list[Node]) -> None:
        """The region runs again in the backward pass, so it takes what it reads as arguments.

        It rematerializes values for itself, or they would be kept until then.
        """
        inside, last = set(nodes), self._position[nodes[-1]]
        sources = (
            self.segment.source(n, s) for n in nodes for s in n.all_input_nodes if s not in inside
        )
        given = [
            s
            for s in dict.fromkeys(sources)
            if isinstance(s, MicrobatchInput) or s.op != "get_attr"
        ]
        given = [source for source in given if source not in self._builders]
        taken = list(dict.fromkeys(self._variables[source] for source in given))
        kept = [node for node in nodes if self._last_read(node) > last]
        name = fresh("recomputed", self._holders.keys() | self.names.taken)
        self._holders[name] = last
        self._body += [(8, "", "", None), (8, f"def {name}({', '.join(taken)}):", "", None)]
        outside, self._built = self._built, set()
        variables = [(node, self._variables[node]) for node in outside]
        self._write_nodes(nodes, 12)
        self._variables.update(variables)
        self._built = outside
        results = self._tuple(kept)
        options = ["use_reentrant=False"] + ["preserve_rng_state=False"] * self.live
        rerun = f"checkpoint({', '.join([name, *taken, *options])})"
        self._body += [(12, f"return {results}", "", None), (8, "", "", None)]
        self._body.append((8, f"{results} = {rerun}", "", None))

    def _write_nodes(self, nodes: list[Node], indent: int) -> None:
        for (grad, dtype), run in groupby(nodes, lambda node: info(node).context[:2]):
            modes = [f"torch.autocast(device.type, {dtype})"] * (dtype is not None)
            if grad != self.trace.context.grad:
                modes.append("torch.enable_grad()" if grad else "torch.no_grad()")
            start = len(self._body)
            for node in run:
                self._rematerialize(node, indent + 4 * bool(modes))
                self._write_node(node, indent + 4 * bool(modes))
            if modes and len(self._body) > start:
                self._body.insert(start, (indent, f"with {', '.join(modes)}:", "", None))

    def _write_node(self, node: Node, indent: int) -> None:
        self._node, about = node, info(node)
        if node.target is written or (node.target is writable and not self._must_copy(node)):
            self._alias(node, indent)
            return
        shared = self.segment.divided and not self.trace.batching.has_rows(node)
        code, seeds_itself = self._call(node, shared)
        # A line that reads a module's weights names it already, so only blocks get a heading.
        heading = block_of(about.module)
        if heading and heading != self._module:
            self._body += [(0, "", "", None)] * bool(self._body)
            self._body.append((indent, syntax.comment(heading), "", None))
            self._module = heading
        if is_random_node(node) and self.live and not seeds_itself:
            self._body.append(
                (indent, f"with seeded({about.serial}{', True' * shared}):", "", None)
            )
            indent += 4
        if node in self._guards:
            expected = self._spell(self._guards[node])
            code = f"expect(({code}) == {expected}, {f'{code} is {expected}'!r})"
        elif self._is_used(node) or is_probed(node):
            code = f"{self._define(node)} = {code}"
        self._body.append(
            (indent, code, self._shape(node) if node in self._variables else "", node)
        )
        self._check_probed(node, indent)

    def _call(self, node: Node, shared: bool) -> tuple[str, bool]:
        """The code of a node's call, and whether it seeds its own noise."""
        if not (self.device and self.segment.divided):
            return self._expression(node, None), False
        compilable = self._compilable
        if compilable and not compilable.is_compilable(node):
            site = (info(node).serial, shared) if is_random_node(node) else None
            layer = substitute(node, self.device, shared)
            site = None if layer and layer.seeds_itself else site
            return f"compilable.eagerly({site}, lambda: {self._expression(node, layer)})", True
        layer = (compilable.substitute if compilable else substitute)(node, self.device, shared)
        return self._expression(node, layer), bool(layer and layer.seeds_itself)

    def _check_probed(self, node: Node, indent: int) -> None:
        """A probe can only guess at shapes, so what later code relies on is checked."""
        about = info(node)
        if not is_probed(about.group or node):
            return
        checks = []
        if about.value and node in self._variables:
            checks.append((self._variables[node], self.names.shape(about.value.shape)))
        if about.op:
            absent = (path for path, end in paths(about.op.result) if isinstance(end, Constant))
            checks += [
                (syntax.reach(self._variables[node], p, self._spell), "None") for p in absent
            ]
        for result, shape in checks:
            self._body.append(
                (indent, f"check_shape({about.module!r}, {result}, {shape})", "", node)
            )

    def _alias(self, node: Node, indent: int) -> None:
        """A write that needs no copy keeps its tensor's variable."""
        target = self._spell(node.args[0])
        if node in self.segment.outputs:
            self._body.append((indent, f"{self._define(node)} = {target}", "", node))
        else:
            self._variables[node] = target
            self._holders[target] = max(self._holders.get(target, 0), self._last_read(node))

    def _must_copy(self, node: Node) -> bool:
        """A write is in place unless other code could see it: this tensor's memory is not ours."""
        if info(node).stores:
            return False
        source = node.all_input_nodes[0]
        maker = info(source).group or source
        unsure = is_probed(maker) or _MAY_RETURN_A_VIEW.match(maker.name)
        elsewhere = info(source).context.checkpoint != info(node).context.checkpoint
        shown = source in self._exported or source in self.segment.packed or info(source).read_late
        # A product copies a transposed view of several rows, but may keep that of one as it is.
        views = (user for user in source.users if info(user).base is source)
        kept = self.segment.divided and any(value(view).requires_grad for view in views)
        return bool(source not in self._position or shown or unsure or elsewhere or kept)

    def _expression(self, node: Node, layer: Substitute | None) -> str:
        target, args, spell = node.target, node.args, self._spell
        if target is writable:
            return f"{spell(args[0])}.clone()"
        if target is pick:
            return syntax.reach(spell(args[0]), args[1].steps, spell)  # type: ignore[union-attr]
        if target is as_leaf:
            return f"{spell(args[0])}.detach().requires_grad_({args[1]})"
        if isinstance(target, OpaqueModule):
            return self._opaque_call(target, args[0])
        if (packing := self.segment.packed.get(node)) and packing.reshapes:
            return self._packer.reshaped(node, spell(*packing.operands))
        if layer or isinstance(target, AutogradFunctionCall):
            kwargs = syntax.without_defaults(target, node.kwargs)
            named = {key: spell(item) for key, item in kwargs.items()}
            given = ", ".join(syntax.arguments([*map(spell, args)], named))
            if isinstance(target, AutogradFunctionCall):
                return f"{self._external(target.function)}.apply({given})"
            assert layer
            return f"{spell(layer.layer)}({', '.join([*map(spell, layer.first), given])})"
        return syntax.call(target, args, node.kwargs, spell)

    def _opaque_call(self, target: OpaqueModule, leaves: Any) -> str:
        texts = [self._spell(leaf) for leaf in leaves]
        args, kwargs = (
            {
                key: syntax.structure(spec, texts, self._spell, self._maker)
                for key, spec in children(part).items()
            }
            for part in children(target.arguments).values()
        )
        given = ", ".join(syntax.arguments(list(args.values()), kwargs))
        return f"{syntax.member('self', opaque_path(target.path))}({given})"

    def _maker(self, kind: type) -> str:
        return f"assemble({self._external(kind)}"

    def _spell(self, item: Any) -> str:
        return syntax.literal(item, self._spell_other)

    def _spell_other(self, item: Any) -> str:
        if isinstance(item, Node):
            if item.op == "get_attr":
                code = syntax.member("self", str(item.target))
            else:
                code = self._variables[self.segment.source(self._node, item)]
            return self._packer.as_read_by(self._node, item, code)
        if isinstance(item, SymbolicSize):
            verdict = self.trace.batching.verdicts.get(self._node)
            return self.names.size(
                item.expr, self.segment.divided and bool(verdict and verdict.counts_rows)
            )
        if item is LateBound.DEVICE or isinstance(item, torch.device):
            return "device"
        if self._compilable and item is self._compilable.Anchor:
            return "anchor"
        if inspect.isfunction(item) and item.__module__.startswith("fxpipe.ops."):
            owner = "compilable" if inspect.getmodule(item) is self._compilable else "layers"
            return f"{owner}.{item.__name__}"
        if isinstance(item, type) and getattr(torch, name := item.__name__, None) is item:
            return f"torch.{name}"
        return self._external(item)

    def _is_used(self, node: Node) -> bool:
        """A write's own result is not read: later nodes read the tensor that it wrote."""
        readers = (user for user in node.users if user in self._position)
        checked = is_probed(info(node).group or node)
        reads = (user.target is not written or user.args[0] is node for user in readers)
        return node.target is not Tensor.__setitem__ and (
            checked or node in self.segment.outputs or any(reads)
        )

    def _last_read(self, node: Node) -> int:
        if node in self.segment.outputs:
            return len(self._position)
        return max((self._position.get(user, 0) for user in node.users), default=0)

    def _define(self, node: Node) -> str:
        """Reuses the name of a value that is no longer needed, which also frees its memory."""
        now = self._position[node]
        busy = _Busy(self._holders, now, self.names.taken)
        name = (
            self.names.shared[node]
            if node in self.segment.outputs and node in self.names.shared
            else None
        )
        name = name or fresh(self.names.base(node), busy)
        self._variables[node], self._holders[name] = name, self._last_read(node)
        return name

    def _tuple(self, nodes: Sequence[Node]) -> str:
        return syntax.tuple_of([self._variables[node] for node in nodes])

    def _shape(self, node: Node) -> str:
        if not info(node).value:
            return ""
        meta = value(node)
        dtype = "" if meta.dtype.is_floating_point else f" {meta.dtype}".replace("torch.", "")
        return f"# [{', '.join(map(self.names.size, meta.shape))}]{dtype}"


@dataclass
class _Busy:
    """The names that cannot be given to a new value at some position."""

    holders: dict[str, int]
    now: int
    taken: set[str]

    def __contains__(self, name: object) -> bool:
        return name in self.taken or self.holders.get(str(name), -1) > self.now


def _owner(node: Node) -> Node:
    return info(node).base or node
