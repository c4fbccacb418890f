"""Spells the changes between a tensor's usual form and the one that holds only needed tokens."""

from __future__ import annotations

from collections.abc import Mapping

from torch.fx import Node

from fxpipe.codegen.segments import Segment
from fxpipe.codegen.variables import VariableNames
from fxpipe.ir.graph import value
from fxpipe.ir.layouts import MicrobatchInput


class PackingEmitter:
    """The variable of a packed node holds the packed form. `code` is a value as it is held."""

    def __init__(
        self,
        segment: Segment,
        names: VariableNames,
        variables: Mapping[Node | MicrobatchInput, str],
    ) -> None:
        self._segment, self._names, self._variables = segment, names, variables

    def as_read_by(self, reader: Node, operand: Node, code: str) -> str:
        made, wanted = map(self._segment.packed.get, (operand, reader))
        if wanted is None or operand not in wanted.operands:
            return self.unpacked(operand, code)
        axes = wanted.operands[operand]
        if made and (made.mask, made.axes) == (wanted.mask, axes):
            return code
        return f"{self._tokens(reader)}.pack({self.unpacked(operand, code)}, {axes})"

    def unpacked(self, node: Node, code: str) -> str:
        if (packing := self._segment.packed.get(node)) is None:
            return code
        tokens = self._names.shape(value(node).shape[: packing.axes])
        return f"{self._tokens(node)}.unpack({code}, {tokens})"

    def reshaped(self, node: Node, code: str) -> str:
        """In place of a reshape, whose own arguments count every token."""
        shape, axes = value(node).shape, self._segment.packed[node].axes
        tokens, rest = map(self._names.shape, (shape[:axes], shape[axes:]))
        return f"{self._tokens(node)}.reshape({code}, {tokens}, {rest})"

    def _tokens(self, node: Node) -> str:
        return self._variables[self._segment.program.mask(node)]
