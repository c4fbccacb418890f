"""Chooses the nodes that run packed, on live tokens only, and makes the nodes of their masks."""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from fxpipe.ir.annotations import Batching, PackedNode, TokenPacking
from fxpipe.ir.axis_rules.reshape import Reshape
from fxpipe.ir.axis_rules.size_comparer import SizeComparer
from fxpipe.ir.axis_rules.table import rule_for
from fxpipe.ir.graph import ExecutionContext, NodeInfo, TensorMeta, info, op_of, pick, value
from fxpipe.ir.layouts import PARTIAL_MEAN, PARTIAL_SUM, REPLICATE, BatchLayout, BatchShard
from fxpipe.ir.rematerialization import Rematerialization
from fxpipe.ir.sizes import Dim
from fxpipe.passes.unpad import masks
from fxpipe.passes.unpad.chunked_masks import ChunkedMaskReader
from fxpipe.passes.unpad.graph_liveness import GraphLiveness
from fxpipe.passes.unpad.liveness import LiveTokens
from fxpipe.passes.unpad.masks import MaskCall
from fxpipe.passes.unpad.zeroed_tokens import is_safe_on_zeros

_Mask = MaskCall | frozenset[MaskCall]  # a set stands for its union


class PackingChooser:
    """Fills `packing`. Packing begins at a large layer, and lasts while calls are tokenwise."""

    def __init__(
        self,
        liveness: GraphLiveness,
        large_layers: Container[Node],
        batching: Batching,
        sizes: SizeComparer,
        rematerialization: Rematerialization,
    ) -> None:
        self.packing = TokenPacking()
        self._liveness = liveness
        self._large_layers = large_layers
        self._batching = batching
        self._sizes = sizes
        self._rematerialization = rematerialization
        self._mask_graph = Graph()
        self._mask_nodes: dict[_Mask, Node] = {}

    def choose(self, nodes: Sequence[Node]) -> set[Node]:
        """Packing leaves zeros, which a call such as a division must not read.

        Such a call is packed too. Returns those that cannot be.
        """
        packed = self.packing.packed
        unsafe: set[Node] = set()
        zeroed_by: dict[Node, set[Node]] = {}  # the masks that may have left zeros in each value
        for node in filter(self._liveness.is_read, nodes):
            zeroed = [source for source in node.all_input_nodes if source in zeroed_by]
            causes = {mask for source in zeroed for mask in zeroed_by[source]}
            is_safe = not zeroed or is_safe_on_zeros(node, zeroed)
            if node.target is pick and (call := packed.get(node.all_input_nodes[0])):
                packed[node] = call._replace(operands={node.all_input_nodes[0]: call.axes})
            elif own := self._packed(node, forced=not is_safe):
                packed[node] = own
                if not is_safe and causes - {own.mask}:
                    self.packing.strict.add(own.mask)
                causes.add(own.mask)
            elif not is_safe:
                unsafe.add(node)
            if causes and self._liveness.may_have_dead_tokens(node):
                zeroed_by[node] = causes
        # A reshape is worth packing only on the way to another packed node.
        for node in reversed(nodes):
            if node in packed and packed[node].reshapes and packed.keys().isdisjoint(node.users):
                del packed[node]
        return unsafe

    def _packed(self, node: Node, forced: bool) -> PackedNode | None:
        """How a node runs packed, if it can, and if that is `forced` or worth while."""
        if node not in self._liveness.tokenwise:
            return None
        live, found = self._liveness.tokenwise[node]
        about, op = info(node), op_of(node)
        if not (forced or node in self._large_layers or self._continues_packing(node, live)):
            return None
        operands = {about.operands[index]: own for index, own in found.operands.items() if own}
        if op.writes or not operands or len(found.operands) < len(about.operands):
            return None

        tensors = [(meta, live) for meta in op.outputs]
        tensors += [(value(operand), own) for operand, own in operands.items()]
        if not all(_tokens_lead(meta, own) and own.masks == live.masks for meta, own in tensors):
            return None
        reshapes = self._only_reshapes(node)
        if not reshapes and (op.aliases or any(own.axes != live.axes for _, own in tensors)):
            return None
        verdict = self._batching.verdicts.get(node)
        layout = verdict.outputs[0] if verdict else REPLICATE
        if layout in (PARTIAL_SUM, PARTIAL_MEAN) or not all(map(self._is_contiguous, op.outputs)):
            return None

        tokens = op.outputs[0].shape[: live.axes[-1] + 1]
        return PackedNode(
            mask=self._mask_node(live.masks, sympy.Mul(*tokens), about.context),
            layout=_flattened(layout, tokens),
            axes=len(tokens),
            operands={operand: own.axes[-1] + 1 for operand, own in operands.items()},
            reshapes=reshapes,
        )

    def _continues_packing(self, node: Node, live: LiveTokens) -> bool:
        """Whether an operand is already packed by the mask that this node would use."""
        packed, mask = self.packing.packed, self._mask_nodes.get(live.masks)
        return any(each in packed and packed[each].mask is mask for each in info(node).operands)

    def _only_reshapes(self, node: Node) -> bool:
        op, operands = op_of(node), info(node).operands
        keeps_order = all(
            isinstance(rule_for(call.op), Reshape) or call.name in ("alias", "clone", "slice")
            for call in op.steps or ()
        )
        if len(operands) != 1 or not keeps_order:
            return False
        return self._sizes.numel(op.outputs[0].shape) == self._sizes.numel(value(operands[0]).shape)

    def _is_contiguous(self, meta: TensorMeta) -> bool:
        numel, shape = self._sizes.numel, meta.shape
        return all(
            shape[axis] == 1 or numel([stride]) == numel(shape[axis + 1 :])
            for axis, stride in enumerate(meta.stride)
        )

    def _mask_node(self, mask: _Mask, tokens: Dim, context: ExecutionContext) -> Node:
        """The node that computes a mask, made after the nodes of the masks that it reads."""
        if mask in self._mask_nodes:
            return self._mask_nodes[mask]
        if isinstance(mask, MaskCall):
            node = self._add_mask_call(mask.func, mask.args, tokens, context)
        elif len(mask) == 1:
            node = self._mask_node(next(iter(mask)), tokens, context)
        else:
            node = self._add_mask_call(masks.union, sorted(mask, key=repr), tokens, context)
        self._mask_nodes[mask] = node
        return node

    def _add_mask_call(
        self, func: Any, given: Sequence[Any], tokens: Dim, context: ExecutionContext
    ) -> Node:
        args = tuple(
            self._mask_node(arg, tokens, context) if isinstance(arg, (frozenset, MaskCall)) else arg
            for arg in given
        )
        if func in (masks.visible_keys, masks.reachable_keys):
            func = ChunkedMaskReader(func, args[0], self._rematerialization, self._batching)
            args = func.arguments(), *args[1:]
        node = self._mask_graph.create_node("call_function", func, args, name="tokens")
        # Only a mask that a stage reads has its shape looked at, and that one has `tokens` entries.
        node.meta["info"] = NodeInfo(
            module="",
            context=ExecutionContext(context.grad, autocast=None, checkpoint=None),
            value=TensorMeta((tokens,), (1,), torch.bool, requires_grad=False),
            parameter_free=True,
            group=node,
        )
        self.packing.masks.append(node)
        return node


def _tokens_lead(meta: TensorMeta, live: LiveTokens) -> bool:
    """Whether the token axes come first, apart from axes of size 1."""
    return all(axis in live.axes or meta.shape[axis] == 1 for axis in range(live.axes[-1]))


def _flattened(layout: BatchLayout, tokens: Sequence[Dim]) -> BatchLayout:
    """The layout of a flat mask of a value's token axes, which have these sizes."""
    if not isinstance(layout, BatchShard) or layout.axis >= len(tokens):
        return REPLICATE
    outer = sympy.Mul(*tokens[: layout.axis], layout.outer)
    return BatchShard(0, 1 if outer == 1 else outer)
