"""Rewrites a loss's mean as a sum divided by a count.

The sum adds up over micro-batches, and the count needs only the labels, so the prologue computes it
for the whole batch. The loss is then exact however the scored tokens fall into micro-batches, and
each micro-batch can run backward at once.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.builder import GraphBuilder
from fxpipe.ir.graph import LateBound, bound_arguments, info, is_probed, value
from fxpipe.ir.trace import Trace
from fxpipe.passes.context import PassContext

# F.embedding's options, which its nodes always spell out.
_PLAIN_LOOKUP = dict(
    padding_idx=None, max_norm=None, norm_type=2.0, scale_grad_by_freq=False, sparse=False
)


def split_loss_means(trace: Trace, context: PassContext) -> Trace:
    """Rewrites `cross_entropy` and `nll_loss` with reduction "mean", `kl_div` with "batchmean"."""
    with GraphBuilder(trace, context.fakes) as builder:
        for node in list(trace.graph.nodes):
            if (loss := ClassificationLoss.match(node)) and loss.reduction == "mean":
                builder.replace(node, partial(loss.as_sum_over_count, builder))
            elif node.target is F.kl_div and _is_batch_mean(node):
                builder.replace(node, partial(_kl_div_over_rows, builder, node))
    return trace


class ClassificationLoss:
    """A call to `cross_entropy` or `nll_loss` whose targets are class indices."""

    def __init__(self, node: Node, arguments: dict[str, Any]) -> None:
        self.node = node
        self.logits: Node = arguments["input"]
        self.target: Node = arguments["target"]
        self.reduction: str = arguments["reduction"]
        self.label_smoothing: float = arguments.get("label_smoothing", 0.0)
        self._class_weights: Node | None = arguments["weight"]
        self._ignore_index: int = arguments["ignore_index"]

    @classmethod
    def match(cls, node: Node) -> ClassificationLoss | None:
        if node.target not in (F.cross_entropy, F.nll_loss) or is_probed(node):
            return None
        given = bound_arguments(node)
        has_legacy_reduction = given["size_average"] is not None or given["reduce"] is not None
        if has_legacy_reduction or value(given["target"]).dtype.is_floating_point:
            return None
        return cls(node, given)

    def as_sum_over_count(self, builder: GraphBuilder) -> Node:
        """Emits the mean as the same function's sum, divided by the targets' total weight."""
        call, dtype = builder.call, value(self.logits).dtype
        counts = scored = call(Tensor.ne, self.target, self._ignore_index)
        if self._class_weights is not None:
            counts = self._look_up(builder, self._class_weights, scored)
        wide = torch.promote_types(dtype, torch.float32)  # a sum in half precision would overflow
        if dtype == wide:
            total = self._with_reduction(builder, "sum")
        else:
            total = call(Tensor.sum, self._with_reduction(builder, "none"), dtype=wide)
        mean = call(Tensor.div, total, call(Tensor.sum, counts))
        return call(Tensor.to, mean, value(self.node).dtype)

    def reduce(self, builder: GraphBuilder, losses: Node) -> Node:
        """Emits this call's result, given each target's unweighted loss."""
        call, table = builder.call, self._class_weights
        scored = call(Tensor.ne, self.target, self._ignore_index)
        if table is None:  # the lookup is still made, since it refuses a label out of range
            classes = value(self.logits).shape[1]
            table = call(torch.ones, classes, dtype=torch.bool, device=LateBound.DEVICE)
        counts = self._look_up(builder, table, scored)
        result = call(torch.where, scored, call(Tensor.mul, losses, counts), 0)
        if self.reduction != "none":
            result = call(Tensor.sum, result)
        if self.reduction == "mean":
            result = call(Tensor.div, result, call(Tensor.sum, counts))
        return call(Tensor.to, result, value(self.node).dtype)

    def _look_up(self, builder: GraphBuilder, table: Node, scored: Node) -> Node:
        """Emits `table[target]`, with zero for the targets that are ignored."""
        call = builder.call
        classes = call(Tensor.mul, self.target, scored)
        column = call(Tensor.__getitem__, table, (slice(None), None))
        found = call(F.embedding, classes, column, **_PLAIN_LOOKUP)
        return call(Tensor.mul, call(Tensor.__getitem__, found, (..., 0)), scored)

    def _with_reduction(self, builder: GraphBuilder, reduction: str) -> Node:
        node = self.node
        return builder.call(node.target, *node.args, **{**node.kwargs, "reduction": reduction})


def _is_batch_mean(node: Node) -> bool:
    if node.kwargs.get("reduction") != "batchmean" or is_probed(node):
        return False
    return bool(value(info(node).operands[0]).shape)


def _kl_div_over_rows(builder: GraphBuilder, node: Node) -> Node:
    total = builder.call(F.kl_div, *node.args, **{**node.kwargs, "reduction": "sum"})
    return builder.call(Tensor.div, total, builder.size(value(info(node).operands[0]).shape[0]))
