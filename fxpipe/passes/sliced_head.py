"""Breaks an output layer and its cross-entropy into slices of the vocabulary.

At a large vocabulary this one layer outweighs a rank's share, and no cut can balance it. The slices
pass on three numbers per token, as in an online softmax. So a cut can fall between them, and whole
logits never exist:

    loss = log(sum(exp(logits - highest))) + (highest - logits[target])

A running logsumexp would be one number less, but it is rounded at the size of the logits. Where
those are about -100, as in GPT-2, the probabilities would be a hundred times less exact.
"""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from fxpipe.ir.graph import LateBound, info, leaves_of, map_leaves, value
from fxpipe.ir.sizes import SymbolicSize
from fxpipe.passes.cse import is_overwritten
from fxpipe.passes.switches import Rewrite
from fxpipe.tracer.proxy import TrackedTensor

if TYPE_CHECKING:
    from fxpipe.tracer.recorder import Recorder

MIN_SLICE_ROWS = 8192  # of the weight, in one slice
_MOST_SLICES = 32
_RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.contiguous, torch.flatten}
_TRANSPOSES = {Tensor.transpose, Tensor.permute, Tensor.movedim, torch.transpose}
_ELEMENTWISE = {Tensor.float, Tensor.to, Tensor.mul, Tensor.div, Tensor.tanh, torch.tanh}


# For each token: the highest logit, sum(exp(logits - highest)), and the target's logit or zero.
Scores = tuple[Tensor, Tensor, Tensor]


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


class Head:
    """A linear layer, and the steps from it to the logits that a cross-entropy reads."""

    def __init__(self, recorder: Recorder, layer: Node, steps: list[Node]) -> None:
        self.recorder, self.layer, self.steps = recorder, layer, steps

    @classmethod
    def find(cls, recorder: Recorder, logits: Node) -> Head | None:
        if not Rewrite.SLICED_HEAD.enabled:
            return None
        steps: list[Node] = []
        node = logits
        while node.target is not F.linear:
            if len(node.all_input_nodes) != 1 or not _commutes(node, last=node is logits):
                return None
            steps.insert(0, node)
            node = node.all_input_nodes[0]
        x, *weights = node.all_input_nodes
        if node.kwargs or not weights or any(weight.op != "get_attr" for weight in weights):
            return None
        classes = value(weights[0]).shape[0]
        transposed = bool(steps) and steps[-1].target in _TRANSPOSES
        fits = (
            classes >= 2 * MIN_SLICE_ROWS and len(value(weights[0]).shape) == 2,
            all(value(bias).shape == (classes,) for bias in weights[1:]),
            len(value(logits).shape) == 2 or transposed,
            not is_overwritten(x),
            all(
                info(n).context.grad and info(n).context.checkpoint is None for n in (node, *steps)
            ),
        )
        return cls(recorder, node, steps) if all(fits) else None

    def must_stay_whole(self, needed: Container[Node]) -> bool:
        """Given the nodes that the loss needs, once the model has run to its end.

        The graph has no edge from a slice to a write to its weight, which could thus come first.
        """
        return self.layer in needed or any(map(is_overwritten, self.layer.all_input_nodes[1:]))

    def losses(self, target: Tensor) -> Tensor:
        """The loss of each target."""
        builder = self.recorder.builder
        x, *weights = self.layer.all_input_nodes
        classes = value(weights[0]).shape[0]
        count = min(classes // MIN_SLICE_ROWS, _MOST_SLICES)
        bounds = [classes * i // count // 64 * 64 for i in range(count)] + [classes]
        with self.recorder.aside():
            hidden = builder.handle(TrackedTensor(x))
        with self._like(self.layer):
            features = self._reshaped(hidden)
        scores = None
        for start, stop in itertools.pairwise(bounds):
            with self.recorder.aside():
                parts = [builder.part(weight, start, stop) for weight in weights]
            with self._like(self.layer):
                logits = F.linear(features, *parts)
            for step in (step for step in self.steps if step.target in _ELEMENTWISE):
                with self._like(step):
                    logits = self._again(step, logits)
            with self._like(self.layer, autocast=False), self.recorder.aside():
                scores = self.recorder.call(score, (logits, target, start, scores), {})
        assert scores is not None
        highest, total, chosen = scores
        return total.log() + (highest - chosen)

    def _reshaped(self, features: Tensor) -> Tensor:
        """Drops and flattens tokens before the layer, where the model did so after it."""
        for step in self.steps:
            if step.target is Tensor.__getitem__:
                features = self._again(step, features)
            elif step.target in _RESHAPES:
                tokens = map(self.recorder.symbols.symint, value(step).shape[:-1])
                features = features.reshape(*tokens, features.shape[-1])
        return features

    def _again(self, step: Node, tensor: Tensor) -> Tensor:
        def fill(leaf: Any) -> Any:
            if isinstance(leaf, SymbolicSize):
                return self.recorder.symbols.symbolic(leaf.expr)
            return (
                tensor
                if isinstance(leaf, Node)
                else self.recorder.device
                if leaf is LateBound.DEVICE
                else leaf
            )

        args, kwargs = map_leaves(fill, (step.args, step.kwargs))
        return step.target(*args, **kwargs)  # type: ignore[operator]

    @contextmanager
    def _like(self, node: Node, autocast: bool = True) -> Iterator[None]:
        """Records in the head's module, under the autocast that `node` ran under."""
        recorder, dtype = self.recorder, info(node).context.autocast
        outer, recorder.module = recorder.module, info(self.layer).module
        try:
            with torch.autocast(recorder.device.type, dtype, enabled=autocast and bool(dtype)):
                yield
        finally:
            recorder.module = outer


def _commutes(node: Node, last: bool) -> bool:
    """Whether a step treats every class alike, and so can be applied to a slice of them."""
    if not info(node).value or not info(source := node.all_input_nodes[0]).value:
        return False
    before, after = value(source), value(node)
    if node.target in _TRANSPOSES:  # to [batch, classes, length], which cross-entropy asks for
        moved = len(before.shape) == 3 and after.stride == tuple(
            before.stride[i] for i in (0, 2, 1)
        )
        return last and moved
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
