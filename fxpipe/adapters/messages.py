"""Packs all that crosses a cut into the fixed tuple of tensors that other engines can send.

A message between two stages is always the same three tensors:

    floats   an anchor, and then the values that need gradients, end to end
    rest     the bytes of the other values
    number   the micro-batch's number, from which the receiver knows the shapes

The anchor is a zero that passes through every stage and is added to the loss. So each stage's
output has a gradient, as the engines expect, even if all the weights before it are frozen.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from fxpipe.adapters.chain import Values
from fxpipe.ir.graph import value
from fxpipe.ir.sizes import SizePoint, evaluate, numel

EngineMessage = tuple[Tensor, ...]


class MessageFormat:
    """The layout of one cut's messages, for one batch.

    All are padded to the size of the `largest` micro-batch's, since torch's stages fix their
    shapes. `floats` has the given `dtype`.
    """

    def __init__(
        self, nodes: Sequence[Node], dtype: torch.dtype, whole: SizePoint, largest: SizePoint
    ) -> None:
        self._floats = [node for node in nodes if value(node).requires_grad]
        self._rest = [node for node in nodes if not value(node).requires_grad]
        self._dtype = dtype
        self._axis_orders = {node: _axis_order(node, whole) for node in nodes}
        self._float_count = 1 + sum(self._float_counts(largest))
        self._byte_count = 1 + sum(self._byte_counts(largest))  # no tensor may be empty

    def empty(self, device: torch.device | str = "meta") -> EngineMessage:
        return (
            torch.empty(self._float_count, dtype=self._dtype, device=device),
            torch.empty(self._byte_count, dtype=torch.uint8, device=device),
            torch.empty(1, dtype=torch.int64, device=device),
        )

    def pack(self, values: Values, anchor: Tensor, number: Tensor) -> EngineMessage:
        flat = {
            node: values[node].permute(axes).flatten() for node, axes in self._axis_orders.items()
        }
        floats = [anchor, *(flat[node].to(self._dtype) for node in self._floats)]
        rest = [anchor.new_empty(0, dtype=torch.uint8), *(_bytes(flat[n]) for n in self._rest)]
        return _padded(floats, self._float_count), _padded(rest, self._byte_count), number

    def unpack(self, message: EngineMessage, point: SizePoint) -> tuple[Values, Tensor]:
        """Returns the values of a micro-batch with these sizes, and the anchor."""
        anchor, *floats = _pieces(message[0], [1, *self._float_counts(point)])
        rest = _pieces(message[1], self._byte_counts(point))
        flat = {}
        for node, piece in zip(self._floats, floats, strict=True):
            flat[node] = piece.to(value(node).dtype)
        for node, piece in zip(self._rest, rest, strict=True):
            flat[node] = piece.clone().view(value(node).dtype)  # The copy is aligned for it.
        values = {}
        for node, axes in self._axis_orders.items():
            shape = [evaluate(value(node).shape[axis], point) for axis in axes]
            values[node] = flat[node].view(shape).movedim(list(range(len(axes))), axes)
        return values, anchor

    def _float_counts(self, point: SizePoint) -> list[int]:
        return [numel(value(node).shape, point) for node in self._floats]

    def _byte_counts(self, point: SizePoint) -> list[int]:
        return [value(node).nbytes(point) for node in self._rest]


def _axis_order(node: Node, point: SizePoint) -> list[int]:
    """A value's axes from outermost to innermost in memory, which a later view may rely on."""
    strides = [evaluate(stride, point) for stride in value(node).stride]
    axes = list(range(len(strides)))
    return axes if 0 in strides else sorted(axes, key=lambda axis: -strides[axis])


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _padded(pieces: Sequence[Tensor], length: int) -> Tensor:
    return torch.cat([*pieces, pieces[0].new_zeros(length - sum(map(len, pieces)))])


def _pieces(padded: Tensor, lengths: Iterable[int]) -> Sequence[Tensor]:
    lengths = list(lengths)
    return padded.split([*lengths, len(padded) - sum(lengths)])[:-1]
