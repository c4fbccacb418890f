"""Emits a node's call, and its arguments, as a Python expression."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from fxpipe import ops
from fxpipe.codegen import syntax
from fxpipe.codegen.segments import Segment, SegmentInput
from fxpipe.codegen.variables import VariableNames
from fxpipe.ir.graph import (
    LOSS,
    AutogradFunctionCall,
    LateBound,
    as_leaf,
    info,
    is_random_node,
    pick,
    value,
    writable,
)
from fxpipe.ir.pytree import children
from fxpipe.ir.sizes import Dim, SymbolicSize
from fxpipe.opaque.declared.declaration import Declaration
from fxpipe.opaque.module import OpaqueModule
from fxpipe.ops.substitution import ANCHOR, Substitute, substitute


@dataclass(frozen=True)
class CodeTarget:
    """What generated code is written for."""

    emit_object: Callable[[Any], str]  # gives an expression for an object that is no literal
    # Code for a device runs in the pipeline: it seeds its random calls, and uses `fxpipe.ops`.
    # With None it is plain torch.
    device: torch.device | None = None
    compiled: bool = False  # it goes through `torch.compile`


def opaque_path(path: str) -> str:
    """Where a generated module holds the opaque module that the model has at `path`."""
    return "_loss_fn" if path == LOSS else path


class ExpressionEmitter:
    """Emits the expressions of one function, and notes which sizes and device they read.

    `variables` names the values that are at hand. A node from which tokens are left out is held
    packed, and is packed anew or unpacked for a reader that wants another form.
    """

    def __init__(
        self,
        segment: Segment,
        names: VariableNames,
        target: CodeTarget,
        variables: Mapping[SegmentInput, str],
    ) -> None:
        self._segment = segment
        self._names = names
        self._target = target
        self._variables = variables
        self.used_names: set[str] = set()  # of sizes, and "device"

    def call(self, node: Node, shared: bool) -> tuple[str, bool]:
        """The code of a node's call, and whether it seeds its own random numbers.

        `shared`: those are the same for every micro-batch.
        """
        device = self._target.device
        if device is None or not self._segment.divided:
            return self._call(node, None), False
        chosen = substitute(node, device, shared)
        if self._target.compiled:
            from fxpipe.ops import compilable

            if not compilable.is_compilable(node):
                needs_seed = is_random_node(node) and not (chosen and chosen.seeds_itself)
                site = (info(node).serial, shared) if needs_seed else None
                return f"ops.compilable.eagerly({site}, lambda: {self._call(node, chosen)})", True
            chosen = compilable.compilable_form(node, chosen, shared)
        return self._call(node, chosen), chosen is not None and chosen.seeds_itself

    def argument(self, reader: Node, item: Any) -> str:
        """The code of one of `reader`'s arguments, which may be nested."""
        return syntax.literal(item, partial(self._nonliteral, reader))

    def device(self) -> str:
        self.used_names.add("device")
        return "device"

    def size(self, dim: Dim, total: bool = False) -> str:
        self.used_names.update(self._names.names_in(dim, total))
        return self._names.size(dim, total)

    def shape(self, dims: Iterable[Dim]) -> str:
        return syntax.tuple_of([self.size(dim) for dim in dims])

    def unpacked(self, node: Node, code: str) -> str:
        """A node's value with all its tokens in place. `code` is the value as it is held."""
        if (packing := self._segment.packed.get(node)) is None:
            return code
        tokens = self.shape(value(node).shape[: packing.axes])
        return f"{self._packer(node)}.unpack({code}, {tokens})"

    def _call(self, node: Node, chosen: Substitute | None) -> str:
        target, args = node.target, node.args
        emit = partial(self.argument, node)
        if target is writable:
            return f"{emit(args[0])}.clone()"
        if target is pick:
            return syntax.follow_path(emit(args[0]), args[1].steps, emit)  # type: ignore[union-attr]
        if target is as_leaf:
            return f"{emit(args[0])}.detach().requires_grad_({args[1]})"
        if isinstance(target, OpaqueModule):
            return self._opaque_call(target, args[0], emit)
        if (packing := self._segment.packed.get(node)) and packing.reshapes:
            # The call's own arguments count every token.
            code, shape = emit(*packing.operands), value(node).shape
            tokens, rest = self.shape(shape[: packing.axes]), self.shape(shape[packing.axes :])
            return f"{self._packer(node)}.reshape({code}, {tokens}, {rest})"
        if isinstance(target, AutogradFunctionCall):
            function, given = target.function, ", ".join(self._arguments(node))
            if isinstance(function, Declaration) and not function.first_result:
                return f"{self._target.emit_object(function.function)}({given})"
            return f"{self._target.emit_object(function)}.apply({given})"
        if chosen:
            given = ", ".join([*map(emit, chosen.first), *self._arguments(node)])
            return f"{emit(chosen.layer)}({given})"
        return syntax.call(target, args, node.kwargs, emit)

    def _arguments(self, node: Node) -> list[str]:
        kwargs = syntax.without_defaults(node.target, node.kwargs)
        named = {key: self.argument(node, item) for key, item in kwargs.items()}
        return syntax.arguments([self.argument(node, item) for item in node.args], named)

    def _opaque_call(self, target: OpaqueModule, leaves: Any, emit: Callable[[Any], str]) -> str:
        def open_constructor(kind: type) -> str:
            return f"assemble({self._target.emit_object(kind)}"

        texts = [emit(leaf) for leaf in leaves]
        args, kwargs = (
            {
                key: syntax.structure(spec, texts, emit, open_constructor)
                for key, spec in children(part).items()
            }
            for part in children(target.arguments).values()
        )
        given = ", ".join(syntax.arguments(list(args.values()), kwargs))
        return f"{syntax.member('self', opaque_path(target.path))}({given})"

    def _nonliteral(self, reader: Node, item: Any) -> str:
        if isinstance(item, Node):
            return self._operand(reader, item)
        if isinstance(item, SymbolicSize):
            return self.size(item.expr, total=self._segment.counts_whole_batch(reader))
        if item is LateBound.DEVICE or isinstance(item, torch.device):
            return self.device()
        if item is ANCHOR:
            return "anchor"
        if inspect.isfunction(item) and item.__module__.startswith(f"{ops.__name__}."):
            if item.__name__ in ops.__all__:
                return f"ops.{item.__name__}"
            return f"ops.{item.__module__.rpartition('.')[2]}.{item.__name__}"
        if isinstance(item, type) and getattr(torch, name := item.__name__, None) is item:
            return f"torch.{name}"
        return self._target.emit_object(item)

    def _operand(self, reader: Node, operand: Node) -> str:
        """An operand in the form that its reader wants: packed by the reader's mask, or not."""
        if operand.op == "get_attr":
            code = syntax.member("self", str(operand.target))
        else:
            code = self._variables[self._segment.source(reader, operand)]
        held, wanted = self._segment.packed.get(operand), self._segment.packed.get(reader)
        if wanted is None or operand not in wanted.operands:
            return self.unpacked(operand, code)
        axes = wanted.operands[operand]
        if held and (held.mask, held.axes) == (wanted.mask, axes):
            return code
        return f"{self._packer(reader)}.pack({self.unpacked(operand, code)}, {axes})"

    def _packer(self, node: Node) -> str:
        """The variable that holds the `ops.Tokens` of a packed node."""
        return self._variables[self._segment.program.mask(node)]
