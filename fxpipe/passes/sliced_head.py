"""Breaks an output layer (the LM head) and its cross-entropy into slices of the vocabulary.

At a large vocabulary this one layer outweighs a rank's share, and no cut can balance it. The slices
pass on three numbers per token, as in an online softmax. So a cut can fall between them, and whole
logits never exist:

    loss = log(sum(exp(logits - highest))) + (highest - logits[target])

A running logsumexp would be one number less, but it is rounded at the size of the logits. Where
those are about -100, as in GPT-2, the probabilities would be a hundred times less exact.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node, map_arg

from fxpipe.ir.builder import CallOrigin, GraphBuilder
from fxpipe.ir.graph import info, is_overwritten, leaves_of, reachable, value
from fxpipe.ir.trace import Trace
from fxpipe.passes.context import PassContext
from fxpipe.passes.loss_means import ClassificationLoss

MIN_SLICE_ROWS = 8192  # of the weight
_MAX_SLICES = 32
_RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.contiguous, torch.flatten}
_TRANSPOSES = {Tensor.transpose, Tensor.permute, Tensor.movedim, torch.transpose}
_ELEMENTWISE = {Tensor.float, Tensor.to, Tensor.mul, Tensor.div, Tensor.tanh, torch.tanh}

# For each token: the highest logit, sum(exp(logits - highest)), and the target's logit or zero.
Scores = tuple[Tensor, Tensor, Tensor]


def slice_heads(trace: Trace, context: PassContext) -> Trace:
    """Slices each large head, if the caller reads only the loss and nothing else needs logits."""
    if not trace.loss_only:
        return trace
    heads = [
        head
        for head in map(_Head.match, trace.graph.nodes)
        if head and not any(weight.target in context.split_weights for weight in head.weights)
    ]
    if heads and _can_slice(trace, heads):
        with GraphBuilder(trace, context.fakes) as builder:
            for head in heads:
                builder.replace(head.loss.node, partial(head.emit_sliced, builder))
    return trace


def _can_slice(trace: Trace, heads: list[_Head]) -> bool:
    """Whether slicing would leave every whole layer unused, and its weights are never written.

    The graph would have no edge from a slice to a write to its weight, which could thus come first.
    """
    by_loss = {head.loss.node: head for head in heads}

    def sources_when_sliced(node: Node) -> Iterable[Node]:
        if (head := by_loss.get(node)) is None:
            return node.all_input_nodes
        others = [source for source in node.all_input_nodes if source is not head.loss.logits]
        return [head.features, *others]

    needed = reachable(trace.outputs, sources_when_sliced)
    return not any(head.layer in needed or any(map(is_overwritten, head.weights)) for head in heads)


@dataclass(frozen=True)
class _Head:
    """A linear layer, a cross-entropy, and the steps that lead from one to the other."""

    layer: Node
    steps: list[Node]
    loss: ClassificationLoss

    @property
    def features(self) -> Node:
        return self.layer.all_input_nodes[0]

    @property
    def weights(self) -> list[Node]:
        """The weight, and the bias if there is one."""
        return self.layer.all_input_nodes[1:]

    @classmethod
    def match(cls, node: Node) -> _Head | None:
        """The head that ends in `node`, if it is large enough and of a form that can be sliced."""
        loss = ClassificationLoss.match(node) if node.target is F.cross_entropy else None
        if loss is None or loss.label_smoothing or not info(node).context.grad:
            return None
        steps: list[Node] = []
        layer = loss.logits
        while layer.target is not F.linear:
            if len(layer.all_input_nodes) != 1 or not _commutes(layer, last=not steps):
                return None
            steps.insert(0, layer)
            layer = layer.all_input_nodes[0]
        head = cls(layer, steps, loss)
        return head if head._has_large_plain_weights() and head._has_plain_steps() else None

    def _has_large_plain_weights(self) -> bool:
        if self.layer.kwargs or not self.weights or any(w.op != "get_attr" for w in self.weights):
            return False
        matrix, *biases = (value(weight).shape for weight in self.weights)
        is_large = len(matrix) == 2 and matrix[0] >= 2 * MIN_SLICE_ROWS
        return is_large and all(bias == matrix[:1] for bias in biases)

    def _has_plain_steps(self) -> bool:
        is_transposed = bool(self.steps) and self.steps[-1].target in _TRANSPOSES
        contexts = [info(node).context for node in (self.layer, *self.steps)]
        return (
            (len(value(self.loss.logits).shape) == 2 or is_transposed)
            and not is_overwritten(self.features, before=self.loss.node)
            and all(context.grad and context.checkpoint is None for context in contexts)
        )

    def emit_sliced(self, builder: GraphBuilder) -> Node:
        """Emits the slices, and the loss from their scores."""
        call = builder.call
        layer_autocast = info(self.layer).context.autocast
        with builder.attributed_to(self._origin(layer_autocast)):
            features = self._emit_features(builder)
        scores = None
        for start, stop in itertools.pairwise(self._bounds()):
            parts = [builder.weight_rows(weight, start, stop) for weight in self.weights]
            with builder.attributed_to(self._origin(layer_autocast)):
                logits = call(F.linear, features, *parts)
            for step in self.steps:
                if step.target in _ELEMENTWISE:
                    with builder.attributed_to(self._origin(info(step).context.autocast)):
                        logits = _repeat(builder, step, logits)
            with builder.attributed_to(self._origin(autocast=None)):
                scores = call(score, logits, self.loss.target, start, scores)
        assert scores is not None
        highest, total, chosen = scores
        losses = call(Tensor.add, call(Tensor.log, total), call(Tensor.sub, highest, chosen))
        return self.loss.reduce(builder, losses)

    def _bounds(self) -> list[int]:
        """The first class of each slice, a multiple of 64, and then the number of classes."""
        classes = value(self.weights[0]).shape[0]
        count = min(classes // MIN_SLICE_ROWS, _MAX_SLICES)
        return [classes * index // count // 64 * 64 for index in range(count)] + [classes]

    def _emit_features(self, builder: GraphBuilder) -> Node:
        """Drops and flattens tokens before the layer, where the model did so after it."""
        features = self.features
        for step in self.steps:
            if step.target is Tensor.__getitem__:
                features = _repeat(builder, step, features)
            elif step.target in _RESHAPES:
                shape = *value(step).shape[:-1], value(features).shape[-1]
                features = builder.call(Tensor.reshape, features, *map(builder.size, shape))
        return features

    def _origin(self, autocast: torch.dtype | None) -> CallOrigin:
        """Slices belong to the layer's module, which names their units, and to the loss's line."""
        loss = info(self.loss.node)
        context = loss.context._replace(autocast=autocast)
        return CallOrigin(info(self.layer).module, loss.line, context)


def _repeat(builder: GraphBuilder, step: Node, operand: Node) -> Node:
    """Emits a call that has one tensor operand again, on another."""
    args, kwargs = map_arg((step.args, step.kwargs), lambda _: operand)
    return builder.call(step.target, *args, **kwargs)


def _commutes(node: Node, last: bool) -> bool:
    """Whether a step treats every class alike, and so can be applied to a slice of them."""
    if not info(node).value or not info(source := node.all_input_nodes[0]).value:
        return False
    before, after = value(source), value(node)
    if node.target in _TRANSPOSES:  # to [batch, classes, length], which cross-entropy asks for
        if not last or len(before.shape) != 3:
            return False
        return after.stride == tuple(before.stride[axis] for axis in (0, 2, 1))
    if node.target in _ELEMENTWISE:
        return len(leaves_of(node.args, Node)) == 1 and after.dtype.is_floating_point
    if node.target is Tensor.__getitem__:
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        reaches_classes = ... in index or len(index) >= len(before.shape)
        plain = all(part is ... or isinstance(part, (slice, int)) for part in index)
        return plain and (not reaches_classes or index[-1] == slice(None))
    return (
        node.target in _RESHAPES
        and after.shape[-1:] == before.shape[-1:]
        and after.dtype == before.dtype
    )


def score(logits: Tensor, target: Tensor, start: int, earlier: Scores | None) -> Scores:
    """The scores of the `earlier` slices together with logits that begin at class `start`."""
    wide = torch.promote_types(logits.dtype, torch.float32)
    own = logits.detach().amax(-1).to(wide)
    # Where every logit so far is -inf, subtracting the highest would give NaN.
    highest = own.clamp(min=torch.finfo(wide).min if earlier is None else earlier[0])
    total, chosen = _Score.apply(logits, (own - highest).exp(), target - start)
    if earlier is None:
        return highest, total, chosen
    return highest, total + earlier[1] * (earlier[0] - highest).exp(), chosen + earlier[2]


class _Score(torch.autograd.Function):
    """A slice's sum of exponentials, given the `largest` of them, and its target's logit.

    It adds their two gradients in one tensor, where autograd would make three.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, largest: Tensor, column: Tensor) -> tuple[Tensor, Tensor]:
        # On the CPU, `exp` is ten times slower than `softmax` where it underflows. A slice of -inf
        # has no softmax, but its total is zero whatever stands in for one.
        shares = logits.softmax(-1, dtype=largest.dtype).nan_to_num_(1)
        total = largest / shares.amax(-1)
        inside = _holds(column, logits.shape[-1]).unsqueeze(-1)
        column = column.unsqueeze(-1) * inside
        ctx.save_for_backward(shares, total, column, inside)
        chosen = torch.where(inside, logits.gather(-1, column), 0).squeeze(-1)
        return total, chosen.to(largest.dtype)

    @staticmethod
    def backward(ctx: Any, of_total: Tensor, of_chosen: Tensor) -> Any:  # type: ignore[override]
        shares, total, column, inside = ctx.saved_tensors
        grad = shares * (of_total * total).unsqueeze(-1)
        return grad.scatter_add_(-1, column, of_chosen.unsqueeze(-1) * inside), None, None


def _holds(column: Tensor, size: int) -> Tensor:
    return (column >= 0) & (column < size)
