"""The memory model: which tensors a program holds and for how long, charged to its units."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np
import torch
from torch.fx import Node

from fxpipe.ir.graph import (
    InnerTensor,
    TensorMeta,
    attention_arguments,
    info,
    op_of,
    value,
    writable,
    written,
)
from fxpipe.ir.program import Program
from fxpipe.ir.sizes import SizePoint
from fxpipe.opaque.module import OpaqueModule
from fxpipe.partition.cost.chain import ChainEdge, ChainWeight
from fxpipe.partition.cost.roofline import data_of, has_backward, is_attention, total_bytes
from fxpipe.passes.layer_weights import deferrable_stack, deferrable_weight

Shaped = TensorMeta | InnerTensor


class ByteTally:
    """Sums the bytes of tensors by bin. Few shapes differ, so this is cheap at any new size."""

    def __init__(self, entries: Iterable[tuple[int, Shaped]], bins: int) -> None:
        forms: dict[InnerTensor, int] = {}
        rows = [
            (b, forms.setdefault(InnerTensor(0, t.shape, t.dtype), len(forms))) for b, t in entries
        ]
        self._bin, self._form = np.array(rows, int).reshape(-1, 2).T
        self._forms = list(forms)
        self._bins = bins

    def nbytes(self, point: SizePoint) -> np.ndarray:
        sizes = np.array([total_bytes([form], point) for form in self._forms], float)
        return np.bincount(self._bin, sizes[self._form], minlength=self._bins)


class MemoryModel:
    """The bytes of a program's units, at any size. `unit_of` gives each body node's unit.

    With `fused_attention`, attention is taken to run as one kernel, whatever the trace shows.
    """

    def __init__(
        self, program: Program, unit_of: Mapping[Node, int], fused_attention: bool
    ) -> None:
        self._program = program
        self._unit_of = unit_of
        self._units = len(program.units)
        self._calls = [node for node in program.body if info(node).op]
        # Calls whose inner tensors are unknown.
        self._black_boxes = {
            n
            for n in self._calls
            if op_of(n).steps is None or (fused_attention and is_attention(n))
        }
        self._saved_by: dict[Node, int] = {}
        self.saved = ByteTally(self._saved(), self._units)
        self.deferred = ByteTally(self._deferred(), self._units)
        moments = [
            (unit_of[node], tensors)
            for node in self._calls
            for tensors in _working_sets(node, node in self._black_boxes)
        ]
        moments += self._rematerializing()
        working = ((i, tensor) for i, (_, tensors) in enumerate(moments) for tensor in tensors)
        self._working = ByteTally(working, len(moments))
        self._working_units = np.array([unit for unit, _ in moments], int)
        self._crossing = {
            node: (tuple(sorted(readers)), self._saved_by.get(_storage_of(node)))
            for node, unit in unit_of.items()
            if (readers := self._readers(node) - {unit})
        }
        self._sent = ByteTally(enumerate(map(value, self._crossing)), len(self._crossing))

    def edges(self, point: SizePoint) -> tuple[ChainEdge, ...]:
        """The tensors that pass from one unit to another."""
        sizes = self._sent.nbytes(point).astype(int).tolist()
        return tuple(
            ChainEdge(self._unit_of[node], readers, nbytes, value(node).requires_grad, saver)
            for (node, (readers, saver)), nbytes in zip(self._crossing.items(), sizes, strict=True)
        )

    def whole_batch(self, batch: SizePoint) -> tuple[ChainWeight, ...]:
        """The tensors that stay for the whole step, each described as a buffer."""
        return tuple(
            ChainWeight(
                name="",
                shape=(),
                nbytes=total_bytes([tensor], batch),
                trainable=False,
                is_buffer=True,
                readers=tuple(sorted(units)),
            )
            for tensor, units in self._whole_batch_tensors()
            if tensor
        )

    def scratch(self, point: SizePoint) -> np.ndarray:
        """The most that any one call of each unit needs while it runs."""
        most = np.zeros(self._units)
        np.maximum.at(most, self._working_units, self._working.nbytes(point))
        return most

    def _rematerializing(self) -> Iterator[tuple[int, Sequence[Shaped]]]:
        """The temporaries of rematerializing a tensor, at each unit that may have to do it."""
        for result, recipe in self._program.recipes.items():
            tensors = [value(n) for n in recipe.nodes if info(n).value and _storage_of(n) is n]
            yield from ((unit, tensors) for unit in self._readers(result))

    def _saved(self) -> Iterator[tuple[int, Shaped]]:
        """What the backward pass keeps. Memory that several nodes keep counts once."""
        for node in self._calls:
            unit = self._unit_of[node]
            for item in _kept_by(node, node in self._black_boxes):
                if isinstance(item, InnerTensor):
                    yield unit, item
                elif (owner := _storage_of(item)) in self._unit_of and owner not in self._saved_by:
                    self._saved_by[owner] = unit
                    yield unit, value(owner)

    def _deferred(self) -> Iterator[tuple[int, Shaped]]:
        """A weight gradient that is deferred keeps its layer's input and its output's gradient."""
        seen: set[Node] = set()
        for node in self._calls:
            weight = deferrable_weight(node) or deferrable_stack(node)
            data = (operand for operand in info(node).operands if operand is not weight)
            for tensor in map(_storage_of, (node, *data) if weight else ()):
                if tensor in self._unit_of and (tensor is node or tensor not in seen):
                    if tensor is not node:
                        seen.add(tensor)
                    yield self._unit_of[node], value(tensor)
            if info(node).defers_weight_grad and (work := op_of(node).work):
                shape = *work.shape, round(work.deferred_bytes / work.elements)
                yield self._unit_of[node], InnerTensor(0, shape, torch.uint8)

    def _whole_batch_tensors(self) -> Iterator[tuple[Shaped | None, set[int]]]:
        """Each tensor that is held all step, with the units that need it.

        The prologue runs where the first unit does, and the tail where the last one does.
        """
        program = self._program
        last = max(self._units - 1, 0)
        given: dict[Node, set[int]] = {}
        for node in (*program.trace.placeholders, *program.prologue):
            if readers := self._readers(node):  # inputs, and what is made from them
                given.setdefault(_storage_of(node), {0}).update(readers)
        for result, recipe in program.recipes.items():
            for node in recipe.inputs:
                given.setdefault(_storage_of(node), {0}).update(self._readers(result))
        # A stage keeps one copy for each micro-batch in flight, which is all of them at most.
        for node in self._calls:
            for kept in self._saved_rematerialized(node):
                given.setdefault(_storage_of(kept), set()).add(self._unit_of[node])
        yield from ((info(n).value, units) for n, units in given.items() if n.op != "get_attr")
        for node in program.joined:
            yield value(node), {self._unit_of[node], last}  # the micro-batches' pieces
            yield value(node), {last}  # and their joined copy
        yield from ((info(n).value, {last}) for n in program.tail if _storage_of(n) is n)
        yield from ((_cast_weight(node), {self._unit_of[node]}) for node in self._calls)

    def _saved_rematerialized(self, node: Node) -> list[Node]:
        """The rematerialized operands that a call saves. A checkpointed region saves none."""
        operands = self._program.rematerialized(node)
        if not operands or info(node).context.checkpoint is not None:
            return []
        return [item for item in _kept_by(node, node in self._black_boxes) if item in operands]

    def _readers(self, node: Node) -> set[int]:
        return {self._unit_of[user] for user in node.users if user in self._unit_of}


def _working_sets(node: Node, is_black_box: bool) -> Iterator[Sequence[Shaped]]:
    """Tensors that a call needs at the same moment, or whose gradients its backward pass does."""
    about = info(node)
    steps = () if is_black_box else op_of(node).steps or ()
    if about.base is None:
        yield [*data_of(node), *_additive_mask(node).values()]
        if any(step.name == "convolution" for step in steps):
            # Its kernels copy data and weight to another layout, and the weight's gradient back.
            weights = [value(n) for n in about.operands if n.op == "get_attr"]
            yield 2 * data_of(node) + 3 * weights
        if len(steps) > 1 and all(operand.op != "get_attr" for operand in about.operands):
            yield from ((*step.inputs, *step.outputs) for step in steps if not step.op.is_view)


def _kept_by(node: Node, is_black_box: bool) -> Iterator[Node | InnerTensor]:
    """What a call saves for its backward pass: nodes of the graph, and tensors inside the call.

    A black box is taken to keep its inputs and outputs.
    """
    about, op = info(node), op_of(node)
    region = about.context.checkpoint
    if region is not None:  # It runs again, from what enters the region.
        yield from (n for n in about.operands if info(n).context.checkpoint != region)
    elif is_black_box and has_backward(node):
        copies = _additive_mask(node)
        yield from (copies.get(tensor, tensor) for tensor in (*about.operands, *_results(node)))
        if isinstance(node.target, OpaqueModule):
            yield from op.saved  # as its probe measured
    else:
        named = dict(zip(op.output_ids, _results(node), strict=False))
        named.update(zip(op.operand_ids, about.operands, strict=False))
        cast = _cast_weight(node)
        yield from (named.get(tensor.id, tensor) for tensor in op.saved if tensor is not cast)


def _additive_mask(node: Node) -> dict[Node, InnerTensor]:
    """Attention's boolean mask, if it has one, with the copy that its kernel reads in its place."""
    mask = attention_arguments(node).get("attn_mask") if is_attention(node) else None
    if mask is None or value(mask).dtype != torch.bool:
        return {}
    return {mask: InnerTensor(0, value(mask).shape, value(node).dtype)}


def _cast_weight(node: Node) -> InnerTensor | None:
    """Autocast's copy of a layer's weight, which all the micro-batches share."""
    weight = deferrable_weight(node) if info(node).context.autocast else None
    if weight is None or value(weight).dtype == value(node).dtype:
        return None
    shapes = value(weight).shape, value(weight).shape[::-1]
    return next((tensor for tensor in op_of(node).saved if tensor.shape in shapes), None)


def _results(node: Node) -> list[Node]:
    """The nodes that stand for a call's output tensors."""
    return [node] if info(node).value else [u for u in node.users if info(u).group is node]


def _storage_of(node: Node) -> Node:
    """The node whose memory this one is a view of, or writes to."""
    while True:
        writes = node.target in (writable, written)
        source = node.all_input_nodes[0] if writes else info(node).base
        if source is None:
            return node
        node = source
